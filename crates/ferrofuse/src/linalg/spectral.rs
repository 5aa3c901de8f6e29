//! Singular values and eigenvalues, of real and complex matrices.
//!
//! A vector is defined only up to its sign or phase, which may differ from another library's. Derivatives through
//! vectors need distinct values, and a function that does not depend on that choice.

use ferrofuse_linalg::{Method, Vectors};

use super::host::factorize;
use super::{Triangle, adjoint, op, single};
use crate::ops::example;
use crate::{Array, DType, Result};

/// `(u, s, vt)`: the singular values, largest first, between two square unitary matrices. It takes complex matrices.
///
/// The vectors that [`svd_thin`] leaves out are any basis of a subspace. Their gradient is right for a function that
/// depends only on that subspace.
#[doc = example!(
    "let (u, s, vt) = linalg::svd(&Array::ones(&[5, 2], DType::F32));",
    "assert_eq!([u.shape(), s.shape(), vt.shape()], [&[5, 5][..], &[2], &[2, 2]]);",
)]
#[track_caller]
pub fn svd(a: &Array) -> (Array, Array, Array) {
    op("svd", [a], |[a]| singular_triples(a, Vectors::Full)).into()
}

/// [`svd`] with one vector on each side for each singular value, so that `(u * s) vt = a`.
#[doc = example!(
    "let a = Array::from([[1.0f32, 2.0], [3.0, 4.0], [5.0, 6.0]]);",
    "let (u, s, vt) = linalg::svd_thin(&a);",
    "assert!((u * s).matmul(&vt).allclose(&a).item::<bool>()?);",
)]
#[track_caller]
pub fn svd_thin(a: &Array) -> (Array, Array, Array) {
    op("svd_thin", [a], |[a]| singular_triples(a, Vectors::Thin)).into()
}

/// The singular values alone.
#[doc = example!("assert!(linalg::svdvals(&Array::from([[3, 4]])).allclose(5.0).item::<bool>()?);")]
#[track_caller]
pub fn svdvals(a: &Array) -> Array {
    single("svdvals", [a], |[a]| factorize(Method::Svd(Vectors::None), &[a]).map(|[values]| values))
}

/// The eigenvalues of a symmetric or Hermitian matrix in ascending order, and its eigenvectors as columns.
///
/// Only the lower triangle is read. The gradient is symmetric, as in PyTorch.
#[doc = example!(
    "let a = Array::from([[2.0f32, 1.0], [1.0, 2.0]]);",
    "let (values, vectors) = linalg::eigh(&a);",
    "assert!(a.matmul(&vectors).allclose(vectors * values).item::<bool>()?);",
)]
#[track_caller]
pub fn eigh(a: &Array) -> (Array, Array) {
    op("eigh", [a], |[a]| Ok(eigh_with(a, Triangle::Lower).into())).into()
}

/// [`eigh`] from this triangle.
#[track_caller]
pub fn eigh_with(a: &Array, triangle: Triangle) -> (Array, Array) {
    op("eigh_with", [a], |[a]| factorize(Method::Eigh(Vectors::Full), &[&triangle.as_lower(a)])).into()
}

/// The eigenvalues of [`eigh`] alone.
#[doc = example!("assert!(linalg::eigvalsh(&Array::from([[2, 1], [1, 2]])).allclose(Array::from([1, 3])).item::<bool>()?);")]
#[track_caller]
pub fn eigvalsh(a: &Array) -> Array {
    single("eigvalsh", [a], |[a]| Ok(eigvalsh_with(a, Triangle::Lower)))
}

/// [`eigvalsh`] from this triangle.
#[track_caller]
pub fn eigvalsh_with(a: &Array, triangle: Triangle) -> Array {
    single("eigvalsh_with", [a], |[a]| {
        factorize(Method::Eigh(Vectors::None), &[&triangle.as_lower(a)]).map(|[values]| values)
    })
}

/// The eigenvalues of any real or complex square matrix in no particular order, and its eigenvectors as unit columns.
///
/// Both are `c64`, and so are computed in single precision.
#[doc = example!(
    "let rotation = Array::from([[0, -1], [1, 0]]);",
    "let (values, vectors) = linalg::eig(&rotation);",
    "assert!(rotation.matmul(&vectors).allclose(vectors * values).item::<bool>()?);",
)]
#[track_caller]
pub fn eig(a: &Array) -> (Array, Array) {
    op("eig", [a], |[a]| factorize(Method::Eig(Vectors::Full), &[&in_single_precision(a)])).into()
}

/// The eigenvalues of [`eig`] alone.
#[doc = example!("assert!(linalg::eigvals(&Array::from([[0, -1], [1, 0]])).square().allclose(-1).item::<bool>()?);")]
#[track_caller]
pub fn eigvals(a: &Array) -> Array {
    single("eigvals", [a], |[a]| factorize(Method::Eig(Vectors::None), &[&in_single_precision(a)]).map(|[x]| x))
}

fn singular_triples(a: &Array, vectors: Vectors) -> Result<[Array; 3]> {
    factorize(Method::Svd(vectors), &[a]).map(|[values, u, v]| [u, values, adjoint(&v)])
}

fn in_single_precision(a: &Array) -> Array {
    if a.is_complex() { a.clone() } else { a.astype(DType::F32) }
}
