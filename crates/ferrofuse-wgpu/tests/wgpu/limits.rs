//! Kernels on an adapter whose limits are forced down, and kernels beyond one workgroup's or one dispatch's reach.

use ferrofuse_ir::DType::{BF16, F16, F32, I32, U8};
use ferrofuse_ir::conformance::cases::{
    self, AttentionShape, ConvolutionForm, ConvolutionShape, DeltaRuleShape, Epilogue, Mask, MatvecShape, Prologue,
    matmul_case,
};
use ferrofuse_ir::conformance::{Builder, Case, Fill, check, check_area};
use ferrofuse_ir::{Access, Anchor, BackendError, DType, Format, Layout, ReduceOp, Scan, Scatter, Sort};

use crate::open;

const TINY: &str = "binding=4K,buffers=8,groups=3";
const SMALL: &str = "binding=32K,buffers=8,groups=7";

fn transposed(rows: usize, columns: usize) -> Layout {
    Layout::contiguous(&[columns, rows]).select([1, 0])
}

#[test]
#[ignore = "needs an adapter"]
fn bodies_and_products_fit_tiny_bindings() {
    let backend = open(TINY);
    for area in [cases::maps, cases::indirect, cases::rows, cases::matmul, cases::matvec, cases::scatter] {
        check_area(&*backend, area);
    }
}

#[test]
#[ignore = "needs an adapter"]
fn an_image_larger_than_all_bindings_is_convolved() {
    let shape =
        |form| ConvolutionShape { dtype: F32, image: &[1, 36, 32], channels: [1, 8, 5], window: [3, 2, 1, 1], form };
    check(&*open(TINY), &[ConvolutionForm::Plain, ConvolutionForm::FilterGradient].map(|form| shape(form).case()));
}

/// Rows of a table, copied by indices of which some are out of range.
fn table_rows(dtype: DType, [extent, width]: [usize; 2], stores: bool) -> Case {
    let indices = [0.0, extent as f64 - 1.0, -3.0, (extent / 2) as f64, 1e9, 1023.0, 1024.0];
    let b = Builder::over(&[indices.len(), width], 0);
    let index = b.view(I32, 0, &[1, 0], Fill::cycle(indices));
    let table = b.input(dtype, extent * width, Fill::random());
    let row = Access::strided(table, 0, &[0, 1]).indexed(index, width as i64, extent);
    if stores {
        b.store(row, b.read(dtype, Fill::random()))
    } else {
        b.emit(b.load(row))
    }
    b.map(format!("{dtype} rows of a table"))
}

#[test]
#[ignore = "needs an adapter"]
fn a_table_larger_than_all_bindings_serves_as_embedding_and_head() {
    let (vocabulary, width) = (36_000, 64);
    let (prologue, epilogue) = (Prologue::Norm, Epilogue::Bias);
    let head = MatvecShape { dtype: F32, rows: 1, depth: width, width: vocabulary, padding: 0, prologue, epilogue };
    let cases = [
        table_rows(F32, [vocabulary, width], false),
        table_rows(F32, [vocabulary, width], true),
        head.case(),
        matmul_case(F32, &Layout::contiguous(&[9, width]), &transposed(width, vocabulary), false),
    ];
    check(&*open("binding=1M,buffers=8"), &cases);
    let packed = [(BF16, false), (BF16, true), (U8, true)].map(|(dtype, stores)| table_rows(dtype, [3000, 19], stores));
    check(&*open(TINY), &packed);
    let narrow = MatvecShape { depth: 256, width: 300, ..head };
    let formats = [Format::Q6_K, Format::Affine { bits: 4, group: 64 }];
    check(&*open(TINY), &formats.map(|format| narrow.packed_case(&[Some(format)])));
}

#[test]
#[ignore = "needs an adapter"]
fn caches_and_states_larger_than_all_bindings_are_cut_by_head() {
    let paged = |queries| AttentionShape { heads: [8, 4], ..AttentionShape::paged(F32, queries, 16, &[70, 33]) };
    let masked =
        AttentionShape { mask: Some(Mask::Additive), window: Some(50), ..AttentionShape::plain(F32, 300, 100) };
    let delta_rule = DeltaRuleShape { batch: 2, heads: [2, 4], sizes: [64, 64], ..DeltaRuleShape::new(F32, 150) };
    check(&*open(SMALL), &[paged(1).case(), paged(40).case(), masked.case(), delta_rule.case()]);
}

fn scan(shape: [usize; 3]) -> Case {
    let b = Builder::default();
    let (input, out) = (b.dense(I32, &shape, Fill::random()), b.output(I32, shape.iter().product()));
    b.finish(format!("scan {shape:?}"), Anchor::Scan(Box::new(Scan { op: ReduceOp::Sum, input, out })))
}

fn sort(shape: [usize; 2]) -> Case {
    let b = Builder::default();
    let (input, order) = (b.dense(F32, &shape, Fill::random()), b.output(I32, shape.iter().product()));
    b.finish(format!("sort {shape:?}"), Anchor::Sort(Box::new(Sort { input, order })))
}

fn histogram(count: usize, [extent, inner]: [usize; 2]) -> Case {
    let b = Builder::default();
    let indices = b.dense(I32, &[1, count, inner], Fill::uniform(-2.0, extent as f64 + 2.0));
    let (updates, target) =
        (b.dense(F32, &[1, count, inner], Fill::random()), b.input(F32, extent * inner, Fill::random()));
    let op = Scatter { combine: Some(ReduceOp::Sum), indices, updates, target, extent };
    b.finish(format!("{count} updates"), Anchor::Scatter(Box::new(op)))
}

#[test]
#[ignore = "needs an adapter"]
fn ordered_kernels_larger_than_all_bindings_are_cut_by_line() {
    check(&*open(TINY), &[scan([40, 300, 1]), scan([1, 200, 60]), sort([30, 400]), histogram(50, [300, 40])]);
}

#[test]
#[ignore = "needs an adapter"]
fn a_row_that_no_bindings_hold_is_refused_and_the_device_goes_on() {
    let backend = open(TINY);
    let Err(BackendError::Unsupported(message)) = backend.compile(&[&sort([1, 50_000]).kernel]) else {
        panic!("a row of 200 KB cannot lie in 32 KiB of bindings");
    };
    assert!(message.starts_with("sort") && message.contains("8 bindings of 4 KiB"), "{message}");
    check(&*backend, &[sort([1, 500])]);
}

/// Each has a serial loop that is longer than a software adapter runs, or than one dispatch should.
#[test]
#[ignore = "needs an adapter"]
fn long_loops_are_cut_up() {
    let attention = AttentionShape { heads: [1, 1], sizes: [8, 8], ..AttentionShape::plain(F32, 5, 70_000) };
    let delta_rule = DeltaRuleShape { heads: [1, 1], sizes: [8, 4], ..DeltaRuleShape::new(F32, 5000) };
    let deep = matmul_case(BF16, &Layout::contiguous(&[9, 70_000]), &transposed(70_000, 5), false);
    check(&*open(""), &[attention.case(), delta_rule.case(), deep, histogram(70_000, [5, 1])]);
}

/// The conformance suite's products are too small for the largest tiles.
#[test]
#[ignore = "needs an adapter"]
fn large_products_in_whole_and_partial_tiles() {
    let dense = Layout::contiguous;
    let cases = [
        matmul_case(BF16, &dense(&[1024, 32]), &transposed(32, 2048), false),
        matmul_case(F16, &dense(&[256, 64]), &transposed(64, 128), false),
        matmul_case(F32, &transposed(1030, 19), &dense(&[19, 1999]), false),
    ];
    check(&*open(""), &cases);
}
