//! Linear algebra, with NumPy's and MLX's names. It needs the feature `linalg`.
//!
//! Matrices are the last two axes, and any others are a batch. `f32` and `f64` keep their type, half types are
//! computed in `f32`, and integers give `f32`. A function takes complex matrices only if it says so.
//!
//! Factorisations and triangular solves run on one core of the host, also for arrays on a GPU. A matrix that is not
//! finite, or that has no such factorisation or inverse, gives NaN, without affecting the rest of its batch.
//!
//! ```
//! use ferrofuse::{Array, grad, linalg};
//!
//! let a = Array::from([[2.0f32, 0.0], [1.0, 4.0]]);
//! assert_eq!(linalg::solve(&a, &Array::from([2.0f32, 9.0])).to_vec::<f32>()?, [1.0, 2.0]);
//! assert_eq!(grad(linalg::det)(&a).to_vec::<f32>()?, [4.0, -1.0, 0.0, 2.0]);
//! # Ok::<(), ferrofuse::Error>(())
//! ```

mod derivatives;
mod factors;
mod host;
mod norms;
mod solve;
mod spectral;

pub use factors::{cholesky, cholesky_with, det, lu, lu_factor, qr, slogdet};
pub use norms::{NormOptions, cross, norm, norm_with};
pub use solve::{cholesky_inv, cholesky_inv_with, inv, pinv, solve, solve_triangular, tri_inv};
pub use spectral::{eig, eigh, eigh_with, eigvals, eigvalsh, eigvalsh_with, svd, svd_thin, svdvals};

use crate::error::ensure;
use crate::ops::{along, as_float, working_type};
use crate::{Array, DType, Result, Slice, promote_types};

/// A triangle of a matrix, with its diagonal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Triangle {
    /// On and below the diagonal.
    Lower,
    /// On and above the diagonal.
    Upper,
}

impl Triangle {
    /// The matrices as they are for the lower triangle, and their adjoints for the upper one.
    fn as_lower(self, a: &Array) -> Array {
        if self == Triangle::Lower { a.clone() } else { adjoint(a) }
    }
}

/// An op on matrices that `compute` gets as floats of one type and at least 32 bits. Its results are rounded once.
#[track_caller]
fn op<const I: usize, const N: usize>(
    name: &'static str,
    inputs: [&Array; I],
    compute: impl FnOnce(&[Array; I]) -> Result<[Array; N]>,
) -> [Array; N] {
    Array::ops(name, &inputs, || {
        ensure!(inputs[0].ndim() >= 2, Shape, "a matrix needs two axes");
        let dtype = as_float(inputs.iter().map(|x| x.dtype()).fold(DType::Bool, promote_types));
        let round = |x: Array| if dtype.is_half() && x.dtype() == DType::F32 { x.astype(dtype) } else { x };
        Ok(compute(&inputs.map(|x| x.astype(working_type(dtype))))?.map(round))
    })
}

/// [`op`] with one result.
#[track_caller]
fn single<const I: usize>(
    name: &'static str,
    inputs: [&Array; I],
    compute: impl FnOnce(&[Array; I]) -> Result<Array>,
) -> Array {
    let [result] = op(name, inputs, |inputs| Ok([compute(inputs)?]));
    result
}

/// The number of rows, if the matrices are square.
fn square_size(a: &Array) -> Result<usize> {
    a.check()?;
    ensure!(a.dim(-2) == a.dim(-1), Shape, "the matrices must be square");
    Ok(a.dim(-1))
}

fn batch_axes(a: &Array) -> &[usize] {
    &a.shape()[..a.ndim().saturating_sub(2)]
}

fn adjoint(a: &Array) -> Array {
    a.matrix_transpose().conj()
}

fn diagonal(a: &Array) -> Array {
    a.diagonal_with(0, [-2, -1])
}

/// The identity matrix with as many rows and columns as `a` has columns.
fn identity_for(a: &Array) -> Array {
    Array::eye(a.dim(-1), a.dtype())
}

/// The rows and columns in these ranges.
fn block(a: &Array, rows: impl Into<Slice>, columns: impl Into<Slice>) -> Array {
    a.slice(&[along(batch_axes(a).len(), rows), vec![columns.into()]].concat())
}
