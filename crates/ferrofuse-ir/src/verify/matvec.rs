//! The rules of a [`Matvec`] and its stages.

use smallvec::SmallVec;

use super::{Checked, Verifier, product_type, unit_last_stride};
use crate::{Body, Matvec, Tensor};

impl Verifier<'_> {
    pub(super) fn matvec(&self, op: &Matvec) -> Checked {
        let (dtype, [rows, depth]) = self.ranked("input", &op.input)?;
        product_type(dtype)?;
        unit_last_stride("input", &op.input)?;
        ensure!(!op.weights.is_empty() && !op.epilogues.is_empty(), "a matvec needs a weight and an epilogue");
        ensure!(self.is_local(op.input.param) == op.prologue.is_some(), "the input is local exactly with a prologue");
        if let Some(prologue) = &op.prologue {
            self.prologue(prologue, &op.input).map_err(|error| error.within("prologue"))?;
        }

        for (index, weight) in op.weights.iter().enumerate() {
            let (_, [width, _]) = self.ranked("a matrix", &weight.matrix)?;
            match &weight.packing {
                Some(packing) => self.packed(&weight.matrix, packing, depth)?,
                None => self.shaped("a matrix", &weight.matrix, dtype, &[width, depth])?,
            }
            unit_last_stride("a matrix", &weight.matrix)?;
            self.output("a result", weight.result, dtype, &[rows, width])?;
            ensure!(!self.is_local(weight.matrix.param), "a matrix is local");
            let taken =
                weight.result == op.input.param || op.weights[..index].iter().any(|w| w.result == weight.result);
            ensure!(self.is_local(weight.result) && !taken, "each result needs a local parameter of its own");
        }
        let locals = self.params.iter().filter(|param| param.local).count();
        ensure!(locals == op.weights.len() + usize::from(op.prologue.is_some()), "a local parameter has no use");

        let mut columns_left: SmallVec<[usize; 4]> = op.weights.iter().map(|w| w.matrix.layout.shape[0]).collect();
        op.epilogues.iter().enumerate().try_for_each(|(index, epilogue)| {
            self.epilogue(op, epilogue, &mut columns_left)
                .map_err(|error| error.within(format_args!("epilogue {index}")))
        })
    }

    fn prologue(&self, body: &Body, input: &Tensor) -> Checked {
        self.body(body)?;
        let layout = &input.layout;
        let [rows, depth] = input.dims();
        let packed = layout.offset == 0 && (rows == 1 || layout.strides[0] == depth as i64);
        ensure!(packed && layout.size() == self.params[input.param].len, "the input is not its whole parameter");
        ensure!(body.loads().all(|load| !self.is_local(load.param)), "loads a local parameter");
        let fills = body.stores.iter().all(|store| store.to.param == input.param && store.to.indirect.is_empty());
        ensure!(fills, "must store to the input alone, with no indirect part");
        ensure!(body.size().saturating_mul(body.stores.len()) >= layout.size(), "does not fill the input");
        Ok(())
    }

    /// Checks an epilogue, and takes the columns that it loads off those that each result has left.
    fn epilogue(&self, op: &Matvec, body: &Body, columns_left: &mut [usize]) -> Checked {
        self.body(body)?;
        let [rows, _] = op.input.dims();
        ensure!(body.row_axes == 0, "has a reduction");
        ensure!(body.dims.first() == Some(&rows), "the first axis does not have the size {rows}");
        ensure!(body.stores.iter().all(|store| !self.is_local(store.to.param)), "stores to a local parameter");

        let columns_each = body.size() / rows;
        let mut loads = 0;
        for load in body.loads().filter(|load| self.is_local(load.param)) {
            let Some(weight) = op.weights.iter().position(|weight| weight.result == load.param) else {
                return Err(super::VerifyError(format!("{load} is local but no result")));
            };
            let [width, _] = op.weights[weight].matrix.dims();
            ensure!(load.indirect.is_empty(), "{load} has an indirect part");
            ensure!(rows == 1 || load.at.strides[0] == width as i64, "the first stride of {load} is not {width}");
            ensure!(columns_each <= columns_left[weight], "{load} takes a column twice");
            columns_left[weight] -= columns_each;
            loads += 1;
        }
        ensure!((1..=Matvec::MAX_COLUMNS).contains(&loads), "has {loads} loads from the results");
        Ok(())
    }

    /// Whether a parameter that is known to exist is local.
    fn is_local(&self, id: usize) -> bool {
        self.params[id].local
    }
}
