//! Systems of equations, and inverses.

use ferrofuse_linalg::Method;

use super::factors::unit_lower;
use super::host::factorize;
use super::{Triangle, adjoint, batch_axes, block, identity_for, single, square_size, svd_thin};
use crate::error::ensure;
use crate::ops::{along, example, inverse_permutation, literal};
use crate::{Array, DType, Result, complex, concatenate, custom_vjp, shape, r#where};

/// The `x` with `a x = b`, for real or complex square matrices. `b` is one vector or a batch of matrices, and the
/// batch axes broadcast.
#[doc = example!("assert_eq!(linalg::solve(&Array::from([[0, 2], [1, 0]]), &Array::from([6, 5])).to_vec::<f32>()?, [5., 3.]);")]
#[track_caller]
pub fn solve(a: &Array, b: &Array) -> Array {
    single("solve", [a, b], |[a, b]| with_columns(a, b, |b| general(a, b)))
}

/// [`solve`] for one triangle of a real matrix. The other is not read. A zero on the diagonal gives NaN.
#[doc = example!(
    "let x = linalg::solve_triangular(&Array::from([[2, 9], [1, 1]]), &Array::from([4, 5]), linalg::Triangle::Lower);",
    "assert_eq!(x.to_vec::<f32>()?, [2.0, 3.0]);",
)]
#[track_caller]
pub fn solve_triangular(a: &Array, b: &Array, triangle: Triangle) -> Array {
    single("solve_triangular", [a, b], |[a, b]| with_columns(a, b, |b| triangular(a, b, triangle)))
}

/// The inverse of a real or complex matrix. To multiply by it, [`solve`] is faster and more accurate.
#[doc = example!("assert_eq!(linalg::inv(&Array::from([[2, 0], [4, 1]])).to_vec::<f32>()?, [0.5, 0.0, -2.0, 1.0]);")]
#[track_caller]
pub fn inv(a: &Array) -> Array {
    single("inv", [a], |[a]| Ok(solve(a, &identity_for(a))))
}

/// The inverse of one triangle of a matrix. The other is not read.
#[doc = example!(
    "let inverse = linalg::tri_inv(&Array::from([[2, 9], [4, 1]]), linalg::Triangle::Lower);",
    "assert_eq!(inverse.to_vec::<f32>()?, [0.5, 0.0, -2.0, 1.0]);",
)]
#[track_caller]
pub fn tri_inv(a: &Array, triangle: Triangle) -> Array {
    single("tri_inv", [a], |[a]| Ok(solve_triangular(a, &identity_for(a), triangle)))
}

/// The inverse of a matrix, from its [`cholesky`](super::cholesky) factor.
#[doc = example!("assert_eq!(linalg::cholesky_inv(&Array::from([[2]])).item::<f32>()?, 0.25);")]
#[track_caller]
pub fn cholesky_inv(factor: &Array) -> Array {
    single("cholesky_inv", [factor], |[factor]| Ok(cholesky_inv_with(factor, Triangle::Lower)))
}

/// [`cholesky_inv`] from the factor that is this triangle.
#[track_caller]
pub fn cholesky_inv_with(factor: &Array, triangle: Triangle) -> Array {
    single("cholesky_inv_with", [factor], |[factor]| {
        let inverse = tri_inv(&triangle.as_lower(factor), Triangle::Lower);
        Ok(inverse.matrix_transpose().matmul(&inverse))
    })
}

/// The Moore-Penrose pseudoinverse of a real or complex matrix, which gives the least-squares solutions.
///
/// As in PyTorch, a singular value counts as 0 unless it is above the largest times `ε` times the longer side.
#[doc = example!("assert!(linalg::pinv(&Array::from([[1], [1]])).allclose(0.5).item::<bool>()?);")]
#[track_caller]
pub fn pinv(a: &Array) -> Array {
    // The derivative of the singular vectors is infinite where two values are equal, but this one is not.
    let pull_back = |a: &Array, g: &Array, p: &Array| {
        let (p_h, g_h) = (adjoint(p), adjoint(g));
        let (left, right) = (g_h.matmul(&p.matmul(&p_h)), p_h.matmul(&p.matmul(&g_h)));
        let outside = &left - a.matmul(&p.matmul(&left)) + &right - right.matmul(&p.matmul(a));
        outside - p_h.matmul(&g.matmul(&p_h))
    };
    // For a tall matrix, no product in that formula is larger than the matrix.
    let of_tall = custom_vjp(pseudoinverse, pull_back);
    single("pinv", [a], |[a]| Ok(if a.dim(-2) >= a.dim(-1) { of_tall(a) } else { adjoint(&of_tall(&adjoint(a))) }))
}

fn pseudoinverse(a: &Array) -> Array {
    let (u, values, v_h) = svd_thin(a);
    let epsilon = if a.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let largest = values.slice(&along(batch_axes(a).len(), ..1));
    let is_zero = values.less_equal(largest * (epsilon * a.dim(-2).max(a.dim(-1)) as f64));
    (adjoint(&v_h) * r#where(&is_zero, literal(0), values.reciprocal()).expand_dims(-2)).matmul(&adjoint(&u))
}

/// Checks a right-hand side, and gives it to `solve` as matrices.
fn with_columns(a: &Array, b: &Array, solve: impl FnOnce(&Array) -> Result<Array>) -> Result<Array> {
    let rows = square_size(a)?;
    let columns = if b.ndim() == 1 { b.expand_dims(1) } else { b.clone() };
    ensure!(b.ndim() > 0 && columns.dim(-2) == rows, Shape, "the right-hand side must have {rows} rows");
    let x = solve(&columns)?;
    Ok(if b.ndim() == 1 { x.squeeze(-1) } else { x })
}

/// [`solve`] for matrices of one type. A complex system is a real one of twice the size.
pub(super) fn general(a: &Array, b: &Array) -> Result<Array> {
    if a.is_complex() {
        let (re, im, n) = (a.real(), a.imag(), a.dim(-1));
        let real = concatenate(&[concatenate(&[&re, &-&im], -1), concatenate(&[&im, &re], -1)], -2);
        let x = general(&real, &concatenate(&[b.real(), b.imag()], -2))?;
        return complex(&block(&x, ..n, ..), &block(&x, n.., ..)).checked();
    }
    let [factors, rows, _] = factorize(Method::Lu, &[a])?;
    let batch = shape::broadcast([batch_axes(a), batch_axes(b)])?;
    let shape = [&batch[..], &[a.dim(-1), b.dim(-1)]].concat();
    let reordered = b.spread(&shape)?.take_along_axis(&rows.expand_dims(-1).spread(&shape)?, -2);
    triangular(&factors, &triangular(&unit_lower(&factors)?, &reordered, Triangle::Lower)?, Triangle::Upper)
}

/// [`solve_triangular`] for matrices of one type. Right-hand sides that share a matrix become columns of one.
pub(super) fn triangular(a: &Array, b: &Array, triangle: Triangle) -> Result<Array> {
    a.check().and(b.check())?;
    let batch = shape::broadcast([batch_axes(a), batch_axes(b)])?;
    let (rank, n) = (batch.len(), a.dim(-1));
    let a_batch = [&vec![1; rank - batch_axes(a).len()], batch_axes(a)].concat();
    let (kept, shared): (Vec<usize>, Vec<usize>) = (0..rank).partition(|&axis| a_batch[axis] == batch[axis]);
    let sizes: Vec<usize> = kept.iter().map(|&axis| batch[axis]).collect();
    let axes = [kept, vec![rank], shared, vec![rank + 1]].concat();
    let permuted = b.spread(&[&batch[..], &[n, b.dim(-1)]].concat())?.transpose(&axes).checked()?;
    let columns = permuted.flatten_axes(sizes.len() + 1, -1);
    let method = Method::SolveTriangular { upper: triangle == Triangle::Upper };
    let [x] = factorize(method, &[&a.reshaped(&[&sizes[..], &[n, n]].concat())?, &columns])?;
    x.reshaped(permuted.shape())?.transpose(inverse_permutation(&axes)).checked()
}
