//! Matrix products.

use ferrofuse_ir::ReduceOp;

use super::promote::promote_types;
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, DType, Result, shape};

impl Array {
    /// The matrix product over the last two axes, as in NumPy: leading axes broadcast, and a vector counts as a row on
    /// the left and as a column on the right. Half types add up in `f32`.
    #[track_caller]
    pub fn matmul(&self, other: &Array) -> Array {
        Array::op("matmul", &[self, other], || {
            ensure!(self.ndim() > 0 && other.ndim() > 0, Shape, "both arrays need at least one axis");
            let dtype = promote_types(self.dtype(), other.dtype());
            let (lhs, rhs) = (self.cast(dtype)?, other.cast(dtype)?);
            let rhs = if rhs.ndim() == 1 { rhs.expand_dims(1) } else { rhs };
            let (depth, width) = (rhs.dim(-2), rhs.dim(-1));
            ensure!(lhs.dim(-1) == depth, Shape, "the inner sizes {} and {depth} differ", lhs.dim(-1));
            let batch = shape::broadcast([batch_axes(&lhs), batch_axes(&rhs)])?;
            let rows = &self.shape()[self.ndim().saturating_sub(2)..self.ndim() - 1];
            let height = rows.iter().product();
            let product = if batch_axes(&rhs).iter().all(|&size| size == 1) {
                product(&lhs.reshaped(&lhs.around(lhs.ndim() - 1)[..2])?, &rhs.reshaped(&[depth, width])?)?
            } else {
                let full = |matrix: [usize; 2]| [&batch[..], &matrix].concat();
                product(&lhs.spread(&full([height, depth]))?, &rhs.spread(&full([depth, width]))?)?
            };
            product.reshaped(&[&batch[..], rows, &[width][..usize::from(other.ndim() > 1)]].concat())
        })
    }

    /// Multiplies each matrix of `self`, `[batch.., m, k]`, by the one of `matrices`, `[choices, k, n]`, that `choice`,
    /// `[batch..]`, names. The batch axes broadcast. Only the chosen matrices are read, as a mixture of experts needs.
    #[track_caller]
    pub fn gather_matmul(&self, matrices: &Array, choice: &Array) -> Array {
        Array::op("gather_matmul", &[self, matrices, choice], || {
            let fits = self.ndim() >= 2 && matrices.ndim() == 3 && self.dim(-1) == matrices.dim(1);
            ensure!(fits, Shape, "the shapes must be [batch.., m, k] and [choices, k, n]");
            let dtype = promote_types(self.dtype(), matrices.dtype());
            if !is_tuned(dtype) || matrices.size() == 0 {
                return Ok(self.matmul(&matrices.take(choice, 0)));
            }
            let batch = shape::broadcast([batch_axes(self), choice.shape()])?;
            let full = |columns: usize| [&batch[..], &[self.dim(-2), columns]].concat();
            let mut choice = choice.as_indices(matrices.dim(0))?;
            if choice.dtype() != DType::I32 {
                choice = choice.minimum(matrices.dim(0)).maximum(0).cast(DType::I32)?;
            }
            let inputs =
                [&self.cast(dtype)?.spread(&full(self.dim(-1)))?, &matrices.cast(dtype)?, &choice.spread(&batch)?];
            Array::primitive(Op::Matmul, &inputs, &full(matrices.dim(2)), dtype)
        })
    }
}

/// Whether back ends have product and attention kernels for this type.
pub(crate) fn is_tuned(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::BF16 | DType::F16)
}

fn batch_axes(array: &Array) -> &[usize] {
    &array.shape()[..array.ndim().saturating_sub(2)]
}

/// The product of matrices of one type with the same batch axes.
fn product(lhs: &Array, rhs: &Array) -> Result<Array> {
    let (dtype, rank) = (lhs.dtype(), lhs.ndim());
    let shape = [&lhs.shape()[..rank - 1], &[rhs.dim(-1)]].concat();
    if is_tuned(dtype) && lhs.dim(-1) > 0 {
        return Array::primitive(Op::Matmul, &[lhs, rhs], &shape, dtype);
    }
    (lhs.expand_dims(-1) * rhs.expand_dims(-3)).reduce(ReduceOp::Sum, &[rank - 1])?.reshaped(&shape)?.cast(dtype)
}
