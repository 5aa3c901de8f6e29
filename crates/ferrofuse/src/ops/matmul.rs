//! Matrix products and other contractions.

use ferrofuse_ir::ReduceOp;

use super::helpers::example;
use super::promote::{promote_types, working_type};
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, Axes, DType, Result, complex, shape};

impl Array {
    /// The matrix product over the last two axes, as in NumPy: leading axes broadcast, and a vector counts as a row on
    /// the left and as a column on the right. Half types accumulate in `f32`.
    #[doc = example!(
        "let x = Array::from([[1.0f32, 2.0], [3.0, 4.0]]);",
        "assert_eq!(x.matmul(&x).to_vec::<f32>()?, [7.0, 10.0, 15.0, 22.0]);",
    )]
    #[track_caller]
    #[inline(never)]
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
            let columns = if other.ndim() > 1 { &[width][..] } else { &[] };
            product.reshaped(&[&batch[..], rows, columns].concat())
        })
    }

    /// Multiplies each matrix of `self`, `[batch.., m, k]`, by the one of `matrices`, `[choices, k, n]`, that `choice`,
    /// `[batch..]`, names. The batch axes broadcast. Only the chosen matrices are read, as a mixture of experts needs.
    #[doc = example!(
        "let experts = Array::from([10.0f32, 20.0, 30.0]).reshape(&[3, 1, 1]);",
        "let y = Array::from([[2.0f32]]).gather_matmul(&experts, &Array::from([2, 0]));",
        "assert_eq!(y.to_vec::<f32>()?, [60.0, 20.0]);",
    )]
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

    /// The matrix of the products of each element of `self` with each of `other`. Both are flattened first.
    #[doc = example!("assert_eq!(Array::from([1, 2]).outer(&Array::from([3, 4])).to_vec::<i32>()?, [3, 4, 6, 8]);")]
    #[track_caller]
    pub fn outer(&self, other: &Array) -> Array {
        Array::op("outer", &[self, other], || Ok(self.reshaped(&[self.size(), 1])? * other.flatten()))
    }

    /// The sums of products along the last axes of both. The other axes of `self` lead the result.
    #[doc = example!("assert_eq!(Array::from([1, 2]).inner(&Array::from([3, 4])).item::<i32>()?, 11);")]
    #[track_caller]
    pub fn inner(&self, other: &Array) -> Array {
        Array::op("inner", &[self, other], || {
            Ok(if self.ndim().min(other.ndim()) == 0 { self * other } else { self.tensordot(other, -1, -1) })
        })
    }

    /// The dot products of the vectors along the last axes, with `self` conjugated. The other axes broadcast.
    #[doc = example!("assert_eq!(Array::from([[1, 2], [3, 4]]).vecdot(&Array::from([1, 10])).to_vec::<i32>()?, [21, 43]);")]
    #[track_caller]
    pub fn vecdot(&self, other: &Array) -> Array {
        Array::op("vecdot", &[self, other], || {
            ensure!(self.shape().last() == other.shape().last(), Shape, "the last axes must have one size");
            let dtype = promote_types(self.dtype(), other.dtype());
            (self.conj().cast(working_type(dtype))? * other).sum(-1).cast(dtype)
        })
    }

    /// The Kronecker product: a copy of `other` for each element of `self`, scaled by it. The shapes line up at their ends.
    #[doc = example!("assert_eq!(Array::from([1, 10]).kron(&Array::from([2, 3])).to_vec::<i32>()?, [2, 3, 20, 30]);")]
    #[track_caller]
    pub fn kron(&self, other: &Array) -> Array {
        Array::op("kron", &[self, other], || {
            let rank = self.ndim().max(other.ndim());
            let [outer, inner] = [self, other].map(|x| [&vec![1; rank - x.ndim()], x.shape()].concat());
            let blocks = self.reshaped(&outer.iter().flat_map(|&size| [size, 1]).collect::<Vec<_>>())?
                * other.reshaped(&inner.iter().flat_map(|&size| [1, size]).collect::<Vec<_>>())?;
            blocks.checked()?.reshaped(&outer.iter().zip(inner).map(|(outer, inner)| outer * inner).collect::<Vec<_>>())
        })
    }

    /// Sums products along `axes`, paired in order with `other_axes`. The remaining axes of `self` lead the result.
    #[doc = example!(
        "let (a, b) = (Array::ones(&[2, 3, 4], DType::F32), Array::ones(&[4, 3, 1], DType::F32));",
        "assert_eq!(a.tensordot(&b, [1, 2], [1, 0]).to_vec::<f32>()?, [12.0, 12.0]);",
    )]
    #[track_caller]
    pub fn tensordot(&self, other: &Array, axes: impl Axes, other_axes: impl Axes) -> Array {
        Array::op("tensordot", &[self, other], || {
            let (ours, theirs) = (shape::axes(&axes, self.ndim())?, shape::axes(&other_axes, other.ndim())?);
            let fits = ours.iter().map(|&axis| self.dim(axis)).eq(theirs.iter().map(|&axis| other.dim(axis)));
            ensure!(fits, Shape, "the axes {ours:?} and {theirs:?} must have the same sizes");
            let product = as_rows(self, &ours)?.matmul(&as_rows(other, &theirs)?.t());
            product.reshaped(&[self.shape_without(&ours), other.shape_without(&theirs)].concat())
        })
    }
}

/// The array as a matrix whose rows run along `axes`.
fn as_rows(array: &Array, axes: &[usize]) -> Result<Array> {
    let shape = [array.shape_without(axes).iter().product(), axes.iter().map(|&axis| array.dim(axis)).product()];
    array.with_last(axes)?.reshaped(&shape)
}

/// Whether back ends have matmul and attention kernels for this type.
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
    if dtype == DType::C64 {
        let ([a, b], [c, d]) = (&[lhs.real(), lhs.imag()], &[rhs.real(), rhs.imag()]);
        return complex(&(product(a, c)? - product(b, d)?), &(product(a, d)? + product(b, c)?)).checked();
    }
    if is_tuned(dtype) && lhs.dim(-1) > 0 {
        return Array::primitive(Op::Matmul, &[lhs, rhs], &shape, dtype);
    }
    (lhs.expand_dims(-1) * rhs.expand_dims(-3)).reduce(ReduceOp::Sum, &[rank - 1])?.reshaped(&shape)?.cast(dtype)
}
