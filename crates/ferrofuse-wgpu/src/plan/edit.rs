//! Small rewrites of bodies, from which larger ones are made.

use std::ops::Range;

use ferrofuse_ir::{Access, Body, Expr, Store, Value};

/// The lowest and the highest element that an access can reach.
pub(crate) fn span_of(access: &Access, dims: &[usize]) -> (i64, i64) {
    let mut layout = access.at.over(dims);
    access.indirect.iter().for_each(|part| layout.push(part.extent, part.stride));
    layout.span()
}

/// The body over a part of one axis.
pub(super) fn narrowed(body: &Body, axis: usize, range: Range<usize>) -> Body {
    let mut part = body.clone();
    part.dims[axis] = range.len();
    part.affines_mut().for_each(|at| at.offset += at.strides[axis] * range.start as i64);
    part
}

/// The first `count` runs of `length` along a row axis, each as a row of its own. A new first axis numbers them.
pub(super) fn in_runs(body: &Body, axis: usize, count: usize, length: usize) -> Body {
    let mut runs = narrowed(body, axis, 0..length);
    runs.dims.insert(0, count);
    runs.affines_mut().for_each(|at| at.strides.insert(0, at.strides[axis] * length as i64));
    runs
}

/// The axes that a store varies along, one bit each.
pub(super) fn store_axes(store: &Store, varying: &[u64]) -> u64 {
    store.to.axes(varying) | varying[store.value.index()]
}

/// A body with these stores, and only the instructions and the axes that they need.
pub(super) fn with_stores(body: &Body, mut stores: Vec<Store>) -> Body {
    let mut live = vec![false; body.instrs.len()];
    stores.iter_mut().flat_map(values_of).for_each(|value| live[value.index()] = true);
    for (index, instr) in body.instrs.iter().enumerate().rev() {
        if live[index] {
            instr.expr.operands().iter().for_each(|value| live[value.index()] = true);
        }
    }

    let mut kept = Body { dims: body.dims.clone(), ..Body::default() };
    let mut renamed = vec![Value(0); live.len()];
    for (index, instr) in body.instrs.iter().enumerate().filter(|&(index, _)| live[index]) {
        let mut expr = instr.expr.clone();
        expr.map_operands(|value| renamed[value.index()]);
        renamed[index] = kept.push(instr.dtype, expr);
    }
    stores.iter_mut().flat_map(values_of).for_each(|value| *value = renamed[value.index()]);

    if first_reduction(&kept).is_some() {
        kept.row_axes = body.row_axes;
    }
    let varying = kept.varying_axes();
    let used = stores.iter().fold(kept.row_mask(), |axes, store| axes | store_axes(store, &varying));
    Body { dims: only_axes(&kept.dims, used).into(), stores, ..kept }
}

/// The sizes, with 1 for each axis that is not among `axes`.
pub(super) fn only_axes(dims: &[usize], axes: u64) -> Vec<usize> {
    dims.iter().enumerate().map(|(axis, &size)| if axes >> axis & 1 == 1 { size } else { 1 }).collect()
}

/// The body's first reduction, whose operand therefore depends on no other.
pub(super) fn first_reduction(body: &Body) -> Option<Value> {
    body.instrs.iter().position(|instr| matches!(instr.expr, Expr::Reduce(..))).map(|index| Value(index as u32))
}

fn values_of(store: &mut Store) -> impl Iterator<Item = &mut Value> {
    store.to.indirect.iter_mut().map(|part| &mut part.index).chain([&mut store.value])
}
