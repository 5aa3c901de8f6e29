//! The rules of a [`Product`] and its stages.

use smallvec::SmallVec;

use super::{Checked, Verifier, VerifyError, product_type, unit_last_stride};
use crate::{Body, DType, Dims, ParamId, Product, Tensor, Weight};

impl Verifier<'_> {
    pub(super) fn product(&self, op: &Product) -> Checked {
        if let Some(convolution) = &op.convolution {
            return self.convolution(op, convolution);
        }
        let dtype = self.view("input", &op.input)?;
        product_type(dtype)?;
        let [batch @ .., _, _] = &op.input.layout.shape[..] else {
            return Err(VerifyError("the input has fewer than 2 axes".into()));
        };
        if let Some(routing) = &op.routing {
            self.shaped("routing", routing, DType::I32, batch)?;
            ensure!(!self.is_local(routing.param), "the routing is local");
        }
        ensure!(self.is_local(op.input.param) == op.prologue.is_some(), "the input is local exactly with a prologue");

        ensure!(!op.weights.is_empty(), "a product needs a weight");
        for (index, weight) in op.weights.iter().enumerate() {
            self.weight(op, weight, dtype)?;
            let is_shared = op.weights[..index].iter().any(|earlier| earlier.result == weight.result);
            ensure!(!is_shared, "each result needs a parameter of its own");
        }
        let local_results = op.weights.iter().filter(|weight| self.is_local(weight.result)).count();
        let locals = self.params.iter().filter(|param| param.local).count();
        ensure!(locals == local_results + usize::from(op.prologue.is_some()), "a local parameter has no use");

        if let Some(prologue) = &op.prologue {
            self.prologue(op, prologue).map_err(|error| error.within("prologue"))?;
        }
        let mut columns_left: SmallVec<[usize; 4]> = op.weights.iter().map(Weight::width).collect();
        op.epilogues.iter().enumerate().try_for_each(|(index, epilogue)| {
            self.epilogue(op, epilogue, &mut columns_left)
                .map_err(|error| error.within(format_args!("epilogue {index}")))
        })
    }

    fn weight(&self, op: &Product, weight: &Weight, dtype: DType) -> Checked {
        let (Weight { matrix, packing, result }, input) = (weight, &op.input.layout.shape);
        self.view("a matrix", matrix)?;
        ensure!(!self.is_local(matrix.param), "a matrix is local");
        let rank = if op.routing.is_some() { 3 } else { input.len() };
        ensure!(matrix.layout.shape.len() == rank, "a matrix has {} axes instead of {rank}", matrix.layout.shape.len());
        if let Some(packing) = packing {
            ensure!(op.routing.is_some() || rank == 2, "a packed matrix has batch axes");
            unit_last_stride("input", &op.input)?;
            self.packed(matrix, packing, op.depth())?;
        } else {
            let leading = if op.routing.is_some() { &matrix.layout.shape[..1] } else { &input[..rank - 2] };
            let shape: Dims = leading.iter().copied().chain([weight.width(), op.depth()]).collect();
            self.shaped("a matrix", matrix, dtype, &shape)?;
            row_or_column_major("input", &op.input)?;
            row_or_column_major("a matrix", matrix)?;
        }
        self.output("a result", *result, dtype, &[op.rows(), weight.width()])?;
        ensure!(!operands(op).any(|param| param == *result), "the output p{result} is also an input");
        Ok(())
    }

    fn prologue(&self, op: &Product, body: &Body) -> Checked {
        self.body(body)?;
        let Tensor { param: input, layout } = &op.input;
        let is_whole = layout.offset == 0 && layout.is_contiguous() && layout.size() == self.params[*input].len;
        ensure!(is_whole, "the input is not its whole parameter");
        ensure!(body.loads().all(|load| !self.is_local(load.param)), "loads a local parameter");
        ensure!(body.stores.iter().all(|store| store.to.indirect.is_empty()), "a store has an indirect part");

        let (fills, others): (Vec<_>, Vec<_>) = body.stores.iter().partition(|store| store.to.param == *input);
        ensure!(body.size().saturating_mul(fills.len()) >= layout.size(), "does not fill the input");
        let loaded = || [body].into_iter().chain(&op.epilogues).flat_map(Body::loads).map(|load| load.param);
        for stored in others.iter().map(|store| store.to.param) {
            let results = op.weights.iter().map(|weight| weight.result);
            let is_used = operands(op).chain(results).chain(loaded()).any(|param| param == stored);
            ensure!(!is_used, "stores to p{stored}, which the kernel also uses");
        }
        Ok(())
    }

    /// Checks an epilogue, and takes the columns that a pointwise one loads off those that each result has left.
    fn epilogue(&self, op: &Product, body: &Body, columns_left: &mut [usize]) -> Checked {
        self.body(body)?;
        let rows = op.rows();
        ensure!(body.row_axes > 0 || body.dims.first() == Some(&rows), "the first axis does not have the size {rows}");
        let is_own = |param| self.is_local(param) || op.weights.iter().any(|weight| weight.result == param);
        ensure!(!body.stores.iter().any(|store| is_own(store.to.param)), "stores to a result or a local parameter");

        let mut loads = 0;
        for load in body.loads().filter(|load| is_own(load.param)) {
            let Some(weight) = op.weights.iter().position(|weight| weight.result == load.param) else {
                return Err(VerifyError(format!("{load} is local but no result")));
            };
            ensure!(load.indirect.is_empty(), "{load} has an indirect part");
            loads += 1;
            if body.row_axes > 0 {
                let mut pointwise = op.epilogues.iter().filter(|other| other.row_axes == 0).flat_map(Body::loads);
                ensure!(pointwise.all(|other| other.param != load.param), "a pointwise epilogue has taken {load}");
                continue;
            }
            let (width, columns) = (op.weights[weight].width(), body.size() / rows);
            ensure!(self.is_local(load.param), "{load} is of a result that is not local");
            ensure!(rows == 1 || load.at.strides[0] == width as i64, "the first stride of {load} is not {width}");
            ensure!(columns <= columns_left[weight], "{load} takes a column twice");
            columns_left[weight] -= columns;
        }
        let most = if body.row_axes > 0 { usize::MAX } else { Product::MAX_COLUMNS };
        ensure!((1..=most).contains(&loads), "has {loads} loads from the results");
        Ok(())
    }

    /// Whether a parameter that is known to exist is local.
    fn is_local(&self, id: ParamId) -> bool {
        self.params[id].local
    }
}

/// The parameters that the products themselves read.
fn operands(op: &Product) -> impl Iterator<Item = ParamId> {
    let weights = op.weights.iter().flat_map(Weight::tensors);
    [&op.input].into_iter().chain(&op.routing).chain(weights).map(|tensor| tensor.param)
}

/// Checks the last two axes of a tensor that has them.
fn row_or_column_major(name: &str, tensor: &Tensor) -> Checked {
    let matrix = tensor.layout.select(tensor.layout.shape.len() - 2..tensor.layout.shape.len());
    let ([rows, columns], [down, across]) =
        ([0, 1].map(|axis| matrix.shape[axis]), [0, 1].map(|axis| matrix.strides[axis]));
    let is_either = (across == 1 && down >= columns as i64) || (down == 1 && across >= rows as i64);
    ensure!(is_either, "{name} is neither row-major nor column-major: [{rows}, {columns}] by [{down}, {across}]");
    Ok(())
}
