//! Simplifies finished bodies: unrolls selects between two halves, folds constants, coalesces axes, and merges bodies.

use ferrofuse_ir::{Affine, Body, Expr, Instr, Scalar, Store, Value};
use rustc_hash::FxHashMap;

/// Unrolling doubles a body, so it stops at this many instructions.
const MAX_UNROLLED: usize = 128;
/// It also stops at this many stores, which double even where the instructions fold away.
const MAX_STORES: usize = 4;

pub(super) fn simplify(mut body: Body) -> Body {
    while body.instrs.len() <= MAX_UNROLLED
        && body.stores.len() <= MAX_STORES
        && let Some(axis) = select_axis(&body)
    {
        body = unroll(&body, axis);
    }
    coalesce_axes(&mut body);
    body
}

/// Two bodies over the same axes as one. The first one's stores are forwarded to the second one's loads.
pub(super) fn merge_bodies(first: Body, second: Body) -> Body {
    let mut builder = FoldingBuilder::default();
    (builder.body.dims, builder.body.row_axes) = (first.dims.clone(), first.row_axes);
    builder.append(first);
    for Store { to, value } in &builder.body.stores {
        builder.known.insert(Instr { dtype: builder.body.dtype(*value), expr: Expr::Load(to.clone()) }, *value);
    }
    builder.append(second);
    coalesce_axes(&mut builder.body);
    builder.body
}

/// An axis of size 2 whose index the body uses, as a concatenation of two arrays does.
///
/// Unrolled, a point computes one element of each half and nothing twice. That is how RoPE comes to read each
/// pair once, in place or in the epilogue of a product.
fn select_axis(body: &Body) -> Option<usize> {
    body.instrs.iter().find_map(|instr| {
        let Expr::Index(at) = &instr.expr else { return None };
        (0..body.split_dims().0.len()).find(|&axis| body.dims[axis] == 2 && at.axes() == 1 << axis)
    })
}

/// The body with one copy of its work for each position along an axis, which it no longer has.
fn unroll(body: &Body, axis: usize) -> Body {
    let mut builder = FoldingBuilder::default();
    for position in 0..body.dims[axis] as i64 {
        let mut copy = body.clone();
        copy.affines_mut().for_each(|at| at.offset += position * at.strides.remove(axis));
        for (instr, original) in copy.instrs.iter_mut().zip(&body.instrs) {
            if let (Expr::Index(at), Expr::Index(before)) = (&instr.expr, &original.expr)
                && before.axes() == 1 << axis
            {
                instr.expr = Expr::Const(Scalar::from_i128(instr.dtype, at.offset.into()));
            }
        }
        builder.append(copy);
    }
    let mut unrolled = without_dead_values(builder.body);
    (unrolled.dims, unrolled.row_axes) = (body.dims.clone(), body.row_axes);
    unrolled.dims.remove(axis);
    if !unrolled.instrs.iter().any(|instr| matches!(instr.expr, Expr::Reduce(..))) {
        unrolled.row_axes = 0;
    }
    unrolled
}

/// Builds a body with constant folding and common subexpression elimination.
#[derive(Default)]
struct FoldingBuilder {
    body: Body,
    known: FxHashMap<Instr, Value>,
}

impl FoldingBuilder {
    fn append(&mut self, part: Body) {
        let mut values: Vec<Value> = Vec::with_capacity(part.instrs.len());
        for mut instr in part.instrs {
            instr.expr.map_operands(|value| values[value.index()]);
            values.push(self.add(instr));
        }
        self.body.stores.extend(part.stores.into_iter().map(|store| renumbered(store, &values)));
    }

    fn add(&mut self, Instr { dtype, expr }: Instr) -> Value {
        let constant = |value: Value| match self.body.instrs[value.index()].expr {
            Expr::Const(scalar) => Some(scalar),
            _ => None,
        };
        let folded = match expr {
            Expr::Cast(x) => constant(x).map(|x| x.cast(dtype)),
            Expr::Binary(op, a, b) => constant(a).zip(constant(b)).map(|(a, b)| op.apply(a, b)),
            Expr::Select(condition, a, b) => match constant(condition) {
                Some(condition) => return if condition.bits() != 0 { a } else { b },
                None => None,
            },
            _ => None,
        };
        let instr = Instr { dtype, expr: folded.map_or(expr, Expr::Const) };
        *self.known.entry(instr).or_insert_with_key(|instr| self.body.push(dtype, instr.expr.clone()))
    }
}

fn renumbered(mut store: Store, values: &[Value]) -> Store {
    store.value = values[store.value.index()];
    store.to.indirect.iter_mut().for_each(|part| part.index = values[part.index.index()]);
    store
}

fn without_dead_values(body: Body) -> Body {
    let mut live = vec![false; body.instrs.len()];
    for store in &body.stores {
        live[store.value.index()] = true;
        store.to.indirect.iter().for_each(|part| live[part.index.index()] = true);
    }
    for (index, instr) in body.instrs.iter().enumerate().rev() {
        if live[index] {
            instr.expr.operands().iter().for_each(|operand| live[operand.index()] = true);
        }
    }
    let mut kept = Body::default();
    let mut values = vec![Value(0); live.len()];
    for (index, mut instr) in body.instrs.into_iter().enumerate().filter(|&(index, _)| live[index]) {
        instr.expr.map_operands(|value| values[value.index()]);
        values[index] = kept.push(instr.dtype, instr.expr);
    }
    kept.stores = body.stores.into_iter().map(|store| renumbered(store, &values)).collect();
    kept
}

/// Merges adjacent axes wherever every access is contiguous across them.
fn coalesce_axes(body: &mut Body) {
    for inner in (1..body.dims.len()).rev() {
        let (size, first_of_row) = (body.dims[inner], body.dims.len() - body.row_axes);
        let continues = |at: &mut Affine| at.strides[inner - 1] == at.strides[inner] * size as i64;
        if inner != first_of_row && body.affines_mut().all(continues) {
            body.affines_mut().for_each(|at| _ = at.strides.remove(inner - 1));
            body.dims[inner - 1] *= size;
            body.dims.remove(inner);
            body.row_axes -= usize::from(inner > first_of_row);
        }
    }
}
