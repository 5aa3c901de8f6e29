//! Convolutions that take the larger tiles, or split their depth.

use ferrofuse_ir::DType;
use ferrofuse_ir::conformance::cases::{ConvolutionForm, ConvolutionShape};
use ferrofuse_ir::conformance::{Case, check};

use crate::offline;

fn large() -> Vec<Case> {
    use ConvolutionForm::*;
    let shapes: [(_, &[usize], _, _); 8] = [
        (DType::BF16, &[2, 95, 93], [1, 8, 104], Residual),
        (DType::F16, &[2, 95, 93], [1, 16, 24], Transposed),
        (DType::BF16, &[2, 95, 93], [1, 3, 16], Interleaved),
        (DType::BF16, &[1, 7, 7], [1, 256, 72], Residual),
        (DType::F32, &[1, 7, 7], [1, 256, 72], Residual),
        (DType::BF16, &[4, 40, 40], [2, 8, 16], FilterGradient),
        (DType::F32, &[4, 40, 40], [1, 3, 16], FilterGradient),
        (DType::BF16, &[4, 40, 40], [32, 1, 1], FilterGradient),
    ];
    let case = |(dtype, image, channels, form)| ConvolutionShape { dtype, image, channels, window: [3, 1, 1, 1], form };
    shapes.map(case).map(ConvolutionShape::case).into()
}

#[test]
#[ignore = "needs a CUDA device"]
fn large_convolutions() {
    check(&*crate::open(0).unwrap(), &large());
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_convolutions() {
    let kernels: Vec<_> = large().into_iter().map(|case| (case.name, case.kernel)).collect();
    for (first, arch) in [(0, 90), (1, 80), (2, 75)] {
        offline::compile(&kernels.iter().skip(first).step_by(3).cloned().collect::<Vec<_>>(), arch);
    }
}
