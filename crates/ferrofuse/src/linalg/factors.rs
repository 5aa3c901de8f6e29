//! The Cholesky, LU and QR factorisations, and determinants.

use ferrofuse_linalg::Method;

use super::host::factorize;
use super::{Triangle, block, diagonal, op, single, square_size};
use crate::ops::{example, literal};
use crate::{Array, Result, r#where};

/// The lower triangular `L` with `L Lᵀ = a`, for a symmetric positive definite matrix. Only its lower triangle is read.
///
/// The gradient is symmetric, as in PyTorch.
#[doc = example!("assert_eq!(linalg::cholesky(&Array::from([[4, 2], [2, 10]])).to_vec::<f32>()?, [2., 0., 1., 3.]);")]
#[track_caller]
pub fn cholesky(a: &Array) -> Array {
    single("cholesky", [a], |[a]| Ok(cholesky_with(a, Triangle::Lower)))
}

/// [`cholesky`] that reads and gives this triangle. The upper one is the `U` with `Uᵀ U = a`.
#[track_caller]
pub fn cholesky_with(a: &Array, triangle: Triangle) -> Array {
    single("cholesky_with", [a], |[a]| {
        let [lower] = factorize(Method::Cholesky, &[&triangle.as_lower(a)])?;
        Ok(triangle.as_lower(&lower))
    })
}

/// `(p, l, u)` from elimination with partial pivoting, such that row `i` of `a` is row `p[i]` of `l u`.
///
/// `l` has ones on its diagonal, and as many columns as `u` has rows. A singular matrix has these factors too.
#[doc = example!(
    "let a = Array::from([[1.0f32, 3.0], [2.0, 4.0]]);",
    "let (p, l, u) = linalg::lu(&a);",
    "assert!(l.take(&p, 0).matmul(&u).allclose(&a).item::<bool>()?);",
)]
#[track_caller]
pub fn lu(a: &Array) -> (Array, Array, Array) {
    let results = op("lu", [a], |[a]| {
        let [factors, rows, _] = factorize(Method::Lu, &[a])?;
        let size = a.dim(-2).min(a.dim(-1));
        Ok([rows.argsort(-1), unit_lower(&block(&factors, .., ..size))?, block(&factors, ..size, ..).triu(0)])
    });
    results.into()
}

/// [`lu`] as LAPACK stores it: `l` below the diagonal of `u`, and the rows that rows 0, 1, .. were exchanged with.
#[doc = example!(
    "let (factors, pivots) = linalg::lu_factor(&Array::from([[1, 3], [2, 4]]));",
    "assert_eq!((factors.to_vec::<f32>()?, pivots.to_vec::<i32>()?), (vec![2.0, 4.0, 0.5, 1.0], vec![1, 1]));",
)]
#[track_caller]
pub fn lu_factor(a: &Array) -> (Array, Array) {
    op("lu_factor", [a], |[a]| factorize(Method::Lu, &[a]).map(|[factors, _, pivots]| [factors, pivots])).into()
}

/// `(q, r)` with `q r = a`, where `q` has orthonormal columns and `r` is upper triangular. Neither is larger than `a`.
#[doc = example!(
    "let (q, r) = linalg::qr(&Array::from([[3], [4]]));",
    "assert_eq!((q.to_vec::<f32>()?, r.item::<f32>()?), (vec![-0.6, -0.8], -5.0));",
)]
#[track_caller]
pub fn qr(a: &Array) -> (Array, Array) {
    op("qr", [a], |[a]| factorize(Method::Qr, &[a])).into()
}

/// The determinant. At a singular matrix it is 0, and its gradient NaN.
#[doc = example!("assert_eq!(linalg::det(&Array::from([[1, 3], [2, 4]])).item::<f32>()?, -2.0);")]
#[track_caller]
pub fn det(a: &Array) -> Array {
    single("det", [a], |[a]| Ok(signed_pivots(a)?.prod(-1)))
}

/// The sign of the determinant and the logarithm of its absolute value, which stays in range where [`det`] does not.
#[doc = example!(
    "let (sign, log) = linalg::slogdet(&Array::from([[0, 1], [1, 0]]));",
    "assert_eq!((sign.item::<f32>()?, log.item::<f32>()?), (-1.0, 0.0));",
)]
#[track_caller]
pub fn slogdet(a: &Array) -> (Array, Array) {
    op("slogdet", [a], |[a]| signed_pivots(a).map(|x| [x.sign().prod(-1), x.abs().log().sum(-1)])).into()
}

/// The diagonal of `U`, negated wherever two rows were exchanged.
fn signed_pivots(a: &Array) -> Result<Array> {
    let steps = Array::positions(&[square_size(a)?])?;
    let [factors, _, exchanges] = factorize(Method::Lu, &[a])?;
    r#where(&exchanges.equal(steps), diagonal(&factors), -diagonal(&factors)).checked()
}

/// The strictly lower triangle, with ones on the diagonal.
pub(super) fn unit_lower(factors: &Array) -> Result<Array> {
    let is_diagonal = Array::positions(&[factors.dim(-2), 1])?.equal(Array::positions(&[factors.dim(-1)])?);
    r#where(&is_diagonal, literal(1), factors.tril(-1)).checked()
}
