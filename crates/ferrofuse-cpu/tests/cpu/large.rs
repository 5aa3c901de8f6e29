//! Shapes past this back end's own blocks, tiles and tasks.

use ferrofuse_ir::conformance::cases::{
    AttentionShape, ConvolutionForm, ConvolutionShape, DeltaRuleShape, matmul_case, packed_matmul_case, softmax,
};
use ferrofuse_ir::conformance::{Builder, Case, Fill, check};
use ferrofuse_ir::{Anchor, DType, Format, Layout, ParamId, ReduceOp};

use crate::launch::{backends, run};

fn bodies() -> Vec<Case> {
    let over = |dims: &[usize], strides: &[i64], row_axes, write: &dyn Fn(&Builder, ferrofuse_ir::Value)| {
        let b = Builder::over(dims, row_axes);
        write(&b, b.view(DType::F32, 0, strides, Fill::uniform(0.0, 1.0)));
        b.map(format!("{dims:?} with strides {strides:?}"))
    };
    let mut cases = Vec::new();
    for (dims, strides) in [([2, 70_001], [70_001, 1]), ([37, 2_500], [1, 37]), ([6, 12_000], [1, 6])] {
        cases.push(over(&dims, &strides, 1, &|b, x| b.emit(softmax(b, x))));
        cases.push(over(&dims, &strides, 1, &|b, x| b.emit_rows(b.reduce(ReduceOp::Sum, x))));
    }
    cases.push(over(&[70, 2, 272], &[1, 70, 140], 0, &|b, x| b.emit(x)));
    cases.push(over(&[3, 20, 300], &[6_000, 1, 20], 0, &|b, x| b.emit(b.add(x, b.read(DType::F32, Fill::random())))));
    cases
}

fn products(dtype: DType) -> Vec<Case> {
    let stored = |rows, columns, by_rows| match by_rows {
        true => Layout::contiguous(&[rows, columns]),
        false => Layout::contiguous(&[columns, rows]).select([1, 0]),
    };
    let mut cases = Vec::new();
    // The last has few rows and whole vectors of columns, which in `f32` are read without packing.
    for [m, k, n] in [[13, 1_601, 101], [270, 9, 600], [13, 801, 112]] {
        for [lhs, rhs] in [[true, false], [true, true], [false, true]] {
            cases.push(matmul_case(dtype, &stored(m, k, lhs), &stored(k, n, rhs), false));
        }
    }
    cases
}

/// Several tasks, and several parts of the depth, with the rows in panels and with the columns.
fn convolutions(dtype: DType) -> Vec<Case> {
    use ConvolutionForm::*;
    let shapes: [(&[usize], _, _); 6] = [
        (&[1, 5, 4], [1, 190, 100], Residual),
        (&[2, 19, 17], [1, 3, 70], Interleaved),
        (&[1, 4, 3], [1, 180, 270], Transposed),
        (&[1, 41, 40], [1, 5, 50], FilterGradient),
        (&[1, 9, 9], [530, 1, 1], Residual),
        (&[2, 12, 12], [70, 1, 1], FilterGradient),
    ];
    let case = |(image, channels, form)| ConvolutionShape { dtype, image, channels, window: [3, 1, 1, 1], form }.case();
    shapes.map(case).into()
}

fn packed_products() -> Vec<Case> {
    let case = |dtype, format, lhs: [usize; 2]| packed_matmul_case(dtype, format, &Layout::contiguous(&lhs), 103, None);
    let formats = [Format::Q6_K, Format::Affine { bits: 4, group: 128 }];
    let deep =
        formats.into_iter().flat_map(|format| [DType::BF16, DType::F32].map(|dtype| case(dtype, format, [11, 1_792])));
    // Among so many results, some are small enough for quantisation noise to dominate. These rows quantise exactly.
    let mut tall = case(DType::BF16, Format::Q5_1, [150, 96]);
    let lhs = operands(&tall)[0];
    tall.fills[lhs] = Fill::each(|_, rng| rng.uniform(-1.0, 1.0).round());
    deep.chain([tall]).collect()
}

/// The parameters of a packed product's rows and of its matrix.
fn operands(case: &Case) -> [ParamId; 2] {
    let Anchor::Product(op) = &case.kernel.anchor else { panic!("{} is no product", case.name) };
    [op.input.param, op.weights[0].matrix.param]
}

#[test]
fn large_shapes_equal_the_interpreter() {
    let cases = [bodies(), products(DType::F32), products(DType::BF16), packed_products()].concat();
    backends().for_each(|cpu| check(&*cpu, &cases));
}

#[test]
fn large_convolutions_equal_the_interpreter() {
    check(&*ferrofuse_cpu::open().unwrap(), &[DType::F32, DType::BF16].map(convolutions).concat());
}

#[test]
fn the_largest_codes_and_inputs_overflow_no_integer_sum() {
    for (bits, rows) in [4, 5, 6, 8].into_iter().flat_map(|bits| [(bits, 1), (bits, 9)]) {
        let format = Format::Affine { bits, group: 64 };
        let mut case = packed_matmul_case(DType::BF16, format, &Layout::contiguous(&[rows, 128]), 5, None);
        let [lhs, matrix] = operands(&case);
        case.fills[matrix] = Fill::cycle([f64::from(u32::MAX)]);
        case.fills[lhs] = Fill::cycle([1.0]);
        backends().for_each(|cpu| check(&*cpu, std::slice::from_ref(&case)));
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let attention = [1, 100].map(|queries| AttentionShape::plain(DType::F32, queries, 700).case());
    let delta_rule = vec![DeltaRuleShape::new(DType::F32, 9).case()];
    let cases = [bodies(), products(DType::F32), convolutions(DType::F32), attention.into(), delta_rule];
    let values: Vec<f32> = (0..1009).map(|i| (i as f32).sin().abs() / -16.0).collect();
    let cpu = ferrofuse_cpu::open().unwrap();
    for Case { name, kernel, .. } in cases.concat() {
        let [alone, shared @ ..] = [1, 2, 7, 0].map(|threads| {
            ferrofuse_cpu::set_threads(threads);
            run(&*cpu, &kernel, &values)
        });
        assert!(shared.iter().all(|result| *result == alone), "{name} depends on the number of threads");
    }
}
