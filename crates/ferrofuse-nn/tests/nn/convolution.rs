//! Convolution and upsampling layers against what `scripts/make_convolution_fixture.py` recorded of PyTorch.

use ferrofuse::{Array, ConvOptions, DType, Device, ErrorKind, Tree, compile, eval, io, random, vjp};
use ferrofuse_nn::activations::relu;
use ferrofuse_nn::{BatchNorm, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Layer, Upsample};

use crate::pytorch::assert_near;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/convolution.safetensors");

/// Loads the weights as PyTorch stores them, and checks the value and the gradient of the input.
#[track_caller]
fn check(name: &str, mut layer: impl Layer) {
    let prefix = format!("{name}.module.");
    let report =
        layer.load_pretrained_with(PATH, |name, tensor| Some((name.strip_prefix(&prefix)?.to_owned(), tensor)));
    report.unwrap().require_complete().unwrap();
    let all = io::load_safetensors(PATH).unwrap();
    let recorded = |part: &str| &all[&format!("{name}.{part}")];
    let (y, gradient) = vjp(|x: &Array| layer.forward(x), recorded("x"), recorded("cotangent"));
    assert_near(name, &y, recorded("y"));
    assert_near(&format!("the gradient of {name}"), &gradient, recorded("gradient"));
}

#[test]
fn transposed_and_three_axes() {
    let options = ConvOptions::new().stride([1, 2, 1]).padding([1, 0, 1]);
    check("conv3d", Conv3d::zeros(2, 3, [2, 2, 3], true, DType::F32).options(options));
    let options = ConvOptions::new().stride([4]).padding([2]).groups(2);
    check("transposed1d", ConvTranspose1d::zeros(2, 6, [8], true, DType::F32).options(options));
    let options = ConvOptions::new().stride([2, 2]).padding([1, 1]).output_padding([1, 0]);
    check("transposed2d", ConvTranspose2d::zeros(3, 3, [3, 3], true, DType::F32).options(options));
    let options = ConvOptions::new().stride([2, 2, 2]).groups(2);
    check("transposed3d", ConvTranspose3d::zeros(1, 2, [2, 2, 2], false, DType::F32).options(options));
}

#[test]
fn a_compiled_convolution_with_its_batch_norm_and_activation_is_one_kernel() {
    let stream = Device::cpu().new_stream();
    stream.scope(|| {
        let conv = Conv2d::random(&random::key(0), 8, 8, [3, 3], true, DType::F32);
        let block = (conv.options(ConvOptions::new().padding([1, 1])), BatchNorm::new(8, 1e-5, 0.1, DType::F32));
        let (block, x) = (block.map_arrays(Array::copy), random::normal(&random::key(1), &[2, 30, 30, 8], DType::F32));
        eval(&(&block, &x)).unwrap();
        let compiled = compile(|x: &Array| relu(&(block.1.forward(&block.0.forward(x)) + x)));
        eval(&compiled.call(&x)).unwrap();
        let before = stream.counters().launches;
        eval(&compiled.call(&x)).unwrap();
        assert_eq!(stream.counters().launches - before, 1);
    });
}

#[test]
fn upsampling() {
    check("nearest", Upsample::nearest([2.0, 1.7]));
    check("linear", Upsample::linear([2.5]));
    check("bilinear", Upsample::linear([2.0, 1.5]).align_corners());
    check("trilinear", Upsample::linear([2.0, 0.5, 1.5]));
    check("bicubic", Upsample::cubic([1.5, 2.0]));
    check("aligned_bicubic", Upsample::cubic([2.0, 0.3]).align_corners());

    let kind = |layer: Upsample<1>| layer.forward(&Array::ones(&[1, 3, 2], DType::F32)).check().unwrap_err().kind();
    for factor in [0.0, 0.3, -1.0, 1e30, f64::NAN] {
        assert_eq!(kind(Upsample::linear([factor])), ErrorKind::Value);
    }
    // As in PyTorch, an axis that keeps its size is not resampled.
    let ramp = Array::arange(5).astype(DType::F32).reshape(&[1, 5, 1]);
    assert_eq!(Upsample::linear([1.1]).forward(&ramp).to_vec::<f32>().unwrap(), [0.0, 1.0, 2.0, 3.0, 4.0]);
    assert_eq!(kind(Upsample::nearest([2.0]).align_corners()), ErrorKind::Value);
}
