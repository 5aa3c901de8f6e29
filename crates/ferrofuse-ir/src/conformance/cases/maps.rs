//! Maps over every kind of layout, and with indirect accesses.

use crate::DType::{BF16, Bool, F16, F32, I32, I64, U8};
use crate::conformance::{Builder, Case, Fill, Rng};
use crate::{Access, BinaryOp, Capabilities, DType, Layout, ReduceOp};

/// Strided, reversed, broadcast, misaligned and in-place maps, for elements of each size.
pub fn maps(_: &Capabilities) -> Vec<Case> {
    let view = Layout::strided;
    let layouts = [
        ("one point", Layout::contiguous(&[])),
        ("three points", Layout::contiguous(&[3])),
        ("whole vectors", Layout::contiguous(&[8192])),
        ("an odd size", Layout::contiguous(&[70_001])),
        ("misaligned", view(&[4096], &[1], 3)),
        ("every third", view(&[2051], &[3], 1)),
        ("reversed", view(&[2051], &[-1], 2050)),
        ("transposed", view(&[67, 131], &[1, 67], 0)),
        ("padded rows", view(&[33, 64], &[67, 1], 5)),
        ("a broadcast row", view(&[37, 128], &[0, 1], 0)),
        ("a broadcast column", view(&[129, 35], &[1, 0], 0)),
        ("six axes", view(&[3, 2, 1, 5, 4, 7], &[1, -420, 9, 3, 105, 15], 420)),
    ];
    let mut cases = Vec::new();
    for dtype in [F32, BF16, U8, I64] {
        cases.extend(layouts.iter().map(|(name, layout)| strided(name, dtype, layout)));
        cases.extend([in_place(dtype), concatenate(dtype)]);
    }
    cases.extend([I32, I64].map(indices));
    cases.push(mixed_types());
    cases
}

/// Reads through a layout and, unless it broadcasts, writes through it too.
fn strided(name: &str, dtype: DType, layout: &Layout) -> Case {
    let b = Builder::over(&layout.shape, 0);
    let x = b.view(dtype, layout.offset, &layout.strides, Fill::random());
    let result = b.add(b.mul(x, b.arg(dtype, 3.0)), b.read(dtype, Fill::random()));
    b.emit(result);
    if !layout.strides.contains(&0) {
        let out = b.tensor(dtype, layout.clone(), Fill::poison());
        b.store(Access::direct(out.param, out.layout), result);
    }
    b.map(format!("{name}, {dtype}"))
}

/// Swaps two parameters and changes one, which needs both loads to come before both stores.
fn in_place(dtype: DType) -> Case {
    let b = Builder::over(&[5003], 0);
    let [first, second] = [(); 2].map(|()| b.own(b.input(dtype, 5003, Fill::random())));
    let (x, y) = (b.load(first.clone()), b.load(second.clone()));
    b.store(first, b.add(y, b.view(dtype, 2, &[0], Fill::random())));
    b.store(second, x);
    b.map(format!("in place, {dtype}"))
}

/// Writes some columns of a wider array, whose other elements must stay.
fn concatenate(dtype: DType) -> Case {
    let b = Builder::over(&[301, 5], 0);
    let out = b.input(dtype, 301 * 13, Fill::random());
    b.store(Access::strided(out, 1, &[13, 1]), b.read(dtype, Fill::random()));
    b.store(Access::strided(out, 7, &[13, 1]), b.constant(dtype, 9.0));
    b.map(format!("part of an array, {dtype}"))
}

fn indices(dtype: DType) -> Case {
    let b = Builder::over(&[45, 77], 0);
    let (row, column) = (b.index(dtype, 3, &[1, 0]), b.index(dtype, 0, &[0, 1]));
    b.emit(b.binary(BinaryOp::Le, column, row));
    b.emit(b.index(dtype, if dtype == I64 { 1 << 40 } else { -1000 }, &[-7, 1 << 20]));
    b.map(format!("indices, {dtype}"))
}

fn mixed_types() -> Case {
    let b = Builder::over(&[19, 257], 0);
    let condition = b.view(Bool, 1, &[0, 1], Fill::random());
    let chosen = b.select(condition, b.cast(F32, b.read(F16, Fill::random())), b.read(F32, Fill::random()));
    b.emit(b.cast(BF16, chosen));
    b.emit(b.binary(BinaryOp::Lt, chosen, b.arg(F32, 0.25)));
    b.map("mixed types")
}

/// Loads and stores through computed indices, some of them out of range.
pub fn indirect(_: &Capabilities) -> Vec<Case> {
    let types = [(F32, I32), (BF16, I32), (U8, I32), (F32, I64)];
    let cases = |(dtype, index)| {
        [gather(dtype, index, 64), gather(dtype, index, 3), put(dtype, index, 64), put(dtype, index, 1)]
    };
    types.into_iter().flat_map(cases).chain([chained(), hashed()]).collect()
}

/// Distinct indices in `0..extent`, but for every fifth, which is out of range.
fn stray_indices(extent: usize) -> Fill {
    let order = Rng(1).shuffled(extent);
    let outside = [-1.0, extent as f64, 4_294_967_298.0, -4_294_967_295.0, 1e19, -1e19];
    Fill::each(move |at, _| if at % 5 == 0 { outside[at / 5 % outside.len()] } else { order[at] as f64 })
}

fn gather(dtype: DType, index_type: DType, width: usize) -> Case {
    let b = Builder::over(&[131, width], 0);
    let table = b.input(dtype, 200 * width, Fill::random());
    let index = b.view(index_type, 0, &[1, 0], stray_indices(200));
    b.emit(b.load(Access::strided(table, 0, &[0, 1]).indexed(index, width as i64, 200)));
    b.map(format!("gather rows of {width} {dtype} by {index_type}"))
}

fn put(dtype: DType, index_type: DType, width: usize) -> Case {
    let b = Builder::over(&[131, width], 0);
    let table = b.input(dtype, 200 * width, Fill::random());
    let index = b.view(index_type, 0, &[1, 0], stray_indices(200));
    b.store(Access::strided(table, 0, &[0, 1]).indexed(index, width as i64, 200), b.read(dtype, Fill::random()));
    b.map(format!("put rows of {width} {dtype} by {index_type}"))
}

/// Rows at an index that comes out of many rounds of mixing, as a random one does. Some compilers follow every path.
fn hashed() -> Case {
    let b = Builder::over(&[64, 256], 1);
    let table = b.input(F32, 16 * 256, Fill::random());
    let mix = |(sum, mixed), round: i32| {
        let shifted = |op, bits: i32| b.binary(op, mixed, b.constant(I32, bits.into()));
        let turned = b.binary(BinaryOp::Or, shifted(BinaryOp::Shl, 5 + round), shifted(BinaryOp::Shr, 27 - round));
        let sum = b.add(sum, mixed);
        (sum, b.binary(BinaryOp::Xor, turned, sum))
    };
    let (_, hash) = (0..20).fold((b.arg(I32, 77.0), b.index(I32, 1, &[1, 0])), mix);
    let index = b.binary(BinaryOp::And, hash, b.constant(I32, 15.0));
    b.emit_rows(b.reduce(ReduceOp::Max, b.load(Access::strided(table, 0, &[0, 1]).indexed(index, 256, 16))));
    b.map("the largest of rows gathered by a hash")
}

/// An index that is itself gathered, two indirect parts in one access, and a negative indirect stride.
fn chained() -> Case {
    let b = Builder::over(&[1500], 0);
    let position = b.read(I32, Fill::uniform(-20.0, 200.0));
    let pages = b.input(I32, 10, Fill::uniform(-2.0, 14.0));
    let number = b.binary(BinaryOp::Div, position, b.constant(I32, 16.0));
    let page = b.load(Access::strided(pages, 0, &[0]).indexed(number, 1, 10));
    let slot = b.binary(BinaryOp::Rem, position, b.constant(I32, 16.0));
    let table = b.input(F32, 12 * 16, Fill::random());
    b.emit(b.load(Access::strided(table, 15, &[0]).indexed(page, 16, 12).indexed(slot, -1, 16)));
    b.map("a gather through a page table")
}
