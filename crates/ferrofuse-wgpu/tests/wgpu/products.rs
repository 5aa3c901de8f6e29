//! Packed and routed products on the paths that the conformance suite's shapes do not reach.

use ferrofuse_ir::DType::{BF16, F16, F32};
use ferrofuse_ir::conformance::cases::{self, Epilogue, ExpertLayer, MatvecShape, Prologue, RoutedShape};
use ferrofuse_ir::conformance::{Builder, Case, Fill, check, check_area};
use ferrofuse_ir::{Anchor, Format, Layout, Product, Weight};

use crate::open;

const AFFINE: Format = Format::Affine { bits: 4, group: 64 };

#[test]
#[ignore = "needs an adapter"]
fn weights_of_one_epilogue_may_differ_in_format_and_be_deep() {
    let shape = |rows, depth, prologue, epilogue| MatvecShape {
        dtype: F32,
        rows,
        depth,
        width: 20,
        padding: 0,
        prologue,
        epilogue,
    };
    let cases = [
        shape(1, 1024, Prologue::Norm, Epilogue::GateUp).packed_case(&[Some(Format::Q4_K), Some(Format::Q6_K)]),
        shape(8, 512, Prologue::None, Epilogue::GateUp).packed_case(&[Some(Format::Q8_0), Some(Format::Q4_K)]),
        shape(1, 14_336, Prologue::None, Epilogue::Residual).packed_case(&[Some(Format::Q6_K)]),
        shape(8, 256, Prologue::None, Epilogue::Plain).packed_case(&[Some(Format::Q5_K)]),
        shape(2, 256, Prologue::StoredNorm, Epilogue::Interleaved).packed_case(&[Some(AFFINE)]),
        cases::packed_matmul_case(F32, Format::Q4_0, &Layout::contiguous(&[9, 32_768]), 3, None),
    ];
    check(&*open(""), &cases);
}

#[test]
#[ignore = "needs an adapter"]
fn a_token_sums_over_any_number_of_experts() {
    let down = |format, tokens, active, depth| {
        let (experts, layer) = ([active, 20], ExpertLayer::Down);
        RoutedShape { dtype: F32, format, tokens, experts, depth, width: 43, layer }.case()
    };
    let (q4, q6) = (Some(Format::Q4_K), Some(Format::Q6_K));
    let cases =
        [down(q6, 1, 8, 768), down(q4, 3, 10, 2048), down(None, 2, 6, 100), down(q4, 2, 1, 256), down(q4, 1, 17, 256)];
    check(&*open(""), &cases);
}

/// Experts without rows, experts with several tiles of them, and matrices of the batch that need no grouping.
#[test]
#[ignore = "needs an adapter"]
fn rows_are_grouped_by_expert_however_they_are_spread() {
    let routed = |dtype, lhs: &[usize], width, experts| {
        cases::packed_matmul_case(dtype, Format::Q4_0, &Layout::contiguous(lhs), width, Some(experts))
    };
    let dense = RoutedShape {
        dtype: BF16,
        format: None,
        tokens: 150,
        experts: [2, 3],
        depth: 43,
        width: 70,
        layer: ExpertLayer::Down,
    };
    let cases = [
        routed(F32, &[600, 1, 32], 9, 7),
        routed(BF16, &[128, 3, 64], 130, 2),
        routed(F16, &[3, 70, 32], 9, 4),
        routed(F32, &[2, 3, 2, 64], 9, 4),
        cases::packed_matmul_case(F32, Format::Q8_0, &Layout::contiguous(&[1030, 32]), 2050, None),
        dense.case(),
    ];
    check(&*open(""), &cases);
}

/// A bf16 product with an affine matrix, in which the sizes of the rows, and of the lines, cycle through these.
fn product_of_sizes(row_sizes: [f64; 3], line_sizes: [f64; 3]) -> Case {
    let (b, [rows, width, depth]) = (Builder::default(), [12, 48, 128]);
    let sized =
        |length: usize, sizes: [f64; 3]| Fill::each(move |at, rng| rng.uniform(-1.0, 1.0) * sizes[at / length % 3]);
    let (matrix, mut packing) = b.packed(AFFINE, BF16, &[width], depth);
    // Neighbouring results share a tolerance, so many neighbouring lines share a size.
    packing.scales_and_biases = (0..2).map(|_| b.dense(BF16, &[width, 2], sized(2 * width / 3, line_sizes))).collect();
    let input = b.dense(BF16, &[rows, depth], sized(depth, row_sizes));
    let weight = Weight { matrix, packing: Some(packing), result: b.output(BF16, rows * width) };
    let op = Product::plain(input, None, weight);
    b.finish(format!("rows of {row_sizes:?} by lines of {line_sizes:?}"), Anchor::Product(Box::new(op)))
}

#[test]
#[ignore = "needs an adapter"]
fn bf16_operands_keep_the_range_that_half_floats_lack() {
    let cases =
        [product_of_sizes([1e30, 1e-30, 0.0], [0.01; 3]), product_of_sizes([1.0, 1e6, 1e-9], [1e-12, 1e9, 0.0])];
    check(&*open(""), &cases);
}

#[test]
#[ignore = "needs an adapter"]
fn packed_and_routed_products_fit_tiny_bindings() {
    let backend = open("binding=4K,buffers=8,groups=3");
    check_area(&*backend, cases::routed);
    let packed = |format, lhs: &[usize], width, experts| {
        cases::packed_matmul_case(BF16, format, &Layout::contiguous(lhs), width, experts)
    };
    let cases = [
        packed(Format::Q6_K, &[40, 256], 200, None),
        packed(AFFINE, &[2, 3, 1, 256], 50, Some(6)),
        packed(Format::IQ2_XS, &[3, 30, 1, 256], 100, Some(4)),
    ];
    check(&*backend, &cases);
}
