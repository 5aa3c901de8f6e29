//! The rules of a [`Convolution`].

use super::{Checked, Verifier, VerifyError, count, product_type, span};
use crate::{Convolution, Digit, Dims, Gather, Position, Product, Tensor, Weight};

/// No index or offset goes further, even in the padding, so that sums of a few of them cannot overflow.
const FURTHEST: i64 = 1 << 60;

impl Verifier<'_> {
    pub(super) fn convolution(&self, op: &Product, convolution: &Convolution) -> Checked {
        let [Weight { matrix, packing: None, result }] = &op.weights[..] else {
            return Err(VerifyError("a convolution needs one dense weight".into()));
        };
        ensure!(op.prologue.is_none() && op.routing.is_none(), "a convolution has no prologue and no routing");
        let dtype = self.view("input", &op.input)?;
        product_type(dtype)?;
        self.shaped("the matrix", matrix, dtype, &matrix.layout.shape)?;
        for (name, tensor, gather) in
            [("input", &op.input, &convolution.input), ("matrix", matrix, &convolution.matrix)]
        {
            ensure!(
                tensor.param != *result && !self.params[tensor.param].local,
                "the {name} is the result or is local"
            );
            gathered(tensor, gather, convolution.groups).map_err(|error| error.within(name))?;
        }
        ensure!(sizes(&convolution.input.depth) == sizes(&convolution.matrix.depth), "the depths differ");
        let [rows, columns, _] = convolution.sizes();
        self.output("the result", *result, dtype, &[rows, convolution.groups, columns])?;

        let locals = self.params.iter().filter(|param| param.local).count();
        let is_local = self.params[*result].local;
        ensure!(locals == usize::from(is_local), "a local parameter has no use");
        ensure!(op.epilogues.len() == locals, "a convolution has one epilogue if its result is local, and else none");
        op.epilogues.iter().try_for_each(|body| {
            self.body(body).map_err(|error| error.within("epilogue"))?;
            ensure!(op.is_elementwise(body), "the epilogue is not element-wise");
            let is_own = |param| [op.input.param, matrix.param, *result].contains(&param);
            ensure!(!body.stores.iter().any(|store| is_own(store.to.param)), "stores to an operand or the result");
            Ok(())
        })
    }
}

fn sizes(digits: &[Digit]) -> Dims {
    digits.iter().map(|digit| digit.size).collect()
}

fn gathered(Tensor { layout, .. }: &Tensor, gather: &Gather, groups: usize) -> Checked {
    let (rank, Gather { group_axis, origin, lines, depth }) = (layout.shape.len(), gather);
    ensure!(origin.len() == rank, "the origin needs an index on each axis");
    ensure!(layout.shape.get(*group_axis) == Some(&groups) && origin[*group_axis] == 0, "has not {groups} groups");
    for digits in [lines, depth] {
        ensure!(!digits.is_empty(), "a number has no digits");
        ensure!(digits.iter().all(|digit| digit.axis < rank && digit.axis != *group_axis), "a digit has no axis");
        count(&sizes(digits))?;
    }
    for (axis, (_, stride)) in layout.axes().enumerate() {
        let (low, high) = span(origin[axis], gather.moves_along(axis))?;
        let furthest = low.unsigned_abs().max(high.unsigned_abs()).saturating_mul(stride.unsigned_abs().max(1));
        ensure!(furthest <= FURTHEST as u64 / rank as u64, "axis {axis} is read too far from its start");
    }
    let padded = gather.padded_axes(&layout.shape).len();
    ensure!(padded <= Position::MAX_PADDED, "{padded} axes are padded");
    Ok(())
}
