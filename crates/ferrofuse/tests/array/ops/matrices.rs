//! Linear algebra. Vectors enter only in ways that do not depend on their signs. `factorizations.rs` has hard matrices.

use ferrofuse::linalg::Triangle::{Lower, Upper};
use ferrofuse::linalg::{self as la, NormOptions};
use ferrofuse::{Array, DType, complex as z, concatenate, s};

use super::harness::{case, check};

/// A formula of several ops, without rounding to a half type between them.
#[track_caller]
fn wide(x: &Array, formula: impl Fn(&Array) -> Array) -> Array {
    let dtype = if x.dtype().is_half() { DType::F32 } else { x.dtype() };
    Array::op("wide", &[x], || Ok(formula(&x.astype(dtype)).astype(x.dtype())))
}

/// Hermitian positive definite matrices, far from singular.
fn gram(x: &Array) -> Array {
    x.matmul(&x.matrix_transpose().conj()) / 8 + Array::eye(x.dim(-2), x.dtype())
}

/// Square matrices that are neither symmetric nor near singular, and whose rows elimination exchanges.
fn skewed(x: &Array) -> Array {
    (gram(x) + x.slice(s![.., .., ..3]) / 8).flip(-2)
}

fn joined(arrays: &[Array]) -> Array {
    concatenate(&arrays.iter().map(Array::flatten).collect::<Vec<_>>(), 0)
}

fn order(order: f64) -> NormOptions {
    NormOptions::new().order(order)
}

#[test]
fn factors() {
    check(&[
        case!(FLOATS, "la.cholesky(gram(a))", |a| wide(a, |a| la::cholesky(&gram(a)))),
        case!(FLOATS, "la.cholesky(gram(m), upper=True)", |m| wide(m, |m| la::cholesky_with(&gram(m), Upper))),
        case!(FLOATS, "joined(la.qr(m))", |m| joined(&<[Array; 2]>::from(la::qr(m)))),
        case!(FLOATS, "joined(la.qr(n))", |n| joined(&<[Array; 2]>::from(la::qr(n)))),
        case!(FLOATS, "torch.linalg.lu_factor(t(m))[0]", |m| la::lu_factor(m).0),
        case!(FLOATS, "joined(torch.linalg.lu(t(n))[1:])", |n| joined(&<[Array; 3]>::from(la::lu(n))[1..])),
        case!(FLOATS, "torch.linalg.lu_factor(t(square))[1] - 1", |square| la::lu_factor(square).1),
        case!(FLOATS, "torch.linalg.lu(t(square))[0].argmax(-1)", |square| la::lu(square).0),
        case!(FLOATS, "la.det(skewed(a))", |a| wide(a, |a| la::det(&skewed(a)))),
        case!(FLOATS, "joined(la.slogdet(skewed(a)))", |a| wide(a, |a| joined(&<[Array; 2]>::from(la::slogdet(
            &skewed(a)
        ))))),
    ]);
}

#[test]
fn solutions() {
    check(&[
        case!(FLOATS, "la.solve(skewed(a), m)", |a, m| wide(a, |a| la::solve(&skewed(a), m))),
        case!(FLOATS, "la.solve(gram(m), a)", |m, a| wide(m, |m| la::solve(&gram(m), a))),
        case!(FLOATS, "la.solve(np.triu(gram(n)), v)", |n, v| wide(n, |n| la::solve_triangular(&gram(n), v, Upper))),
        case!(FLOATS, "la.inv(np.tril(gram(m)))", |m| wide(m, |m| la::tri_inv(&gram(m), Lower))),
        case!(FLOATS, "t(np.triu(gram(m))).cholesky_inverse(True)", |m| wide(m, |m| la::cholesky_inv_with(
            &gram(m),
            Upper
        ))),
        case!(SINGLE, "pairs(la.inv(gram(z(m, v))))", |m, v| la::inv(&gram(&z(m, v))).view_as_real()),
        case!(FLOATS, "la.pinv(a)", |a| la::pinv(a)),
    ]);
}

#[test]
fn spectra() {
    fn leading((u, s, vt): (Array, Array, Array)) -> Array {
        (u.slice(s![.., ..2]) * s.slice(s![..2]).sqrt()).matmul(&vt.slice(s![..2]))
    }
    fn weighted((values, vectors): (Array, Array)) -> Array {
        (vectors.abs().square() * values).sum(-1)
    }
    check(&[
        case!(FLOATS, "la.svdvals(a)", |a| la::svdvals(a)),
        case!(FLOATS, "leading(*la.svd(m))", |m| wide(m, |m| leading(la::svd(m)))),
        case!(SINGLE, "pairs(leading(*la.svd(z(m, v).T)))", |m, v| leading(la::svd_thin(&z(m, v).t())).view_as_real()),
        case!(FLOATS, "la.eigvalsh(gram(a))", |a| wide(a, |a| la::eigvalsh(&gram(a)))),
        case!(FLOATS, "weighted(*la.eigh(gram(m)))", |m| wide(m, |m| weighted(la::eigh(&gram(m))))),
        case!(SINGLE, "weighted(*la.eigh(gram(z(m, v))))", |m, v| weighted(la::eigh_with(&gram(&z(m, v)), Upper))),
        case!(SINGLE, "np.exp(la.eigvals(square) / 4).real.sum()", |square| (la::eigvals(square) / 4)
            .exp()
            .real()
            .sum(..)),
        case!(SINGLE, "pairs(weighted(*la.eig(square)))", |square| weighted(la::eig(square)).view_as_real()),
        case!(SINGLE, "pairs(weighted(*la.eig(z(m[:, :3], c))))", |m, c| weighted(la::eig(&z(
            &m.slice(s![.., ..3]),
            c
        )))
        .view_as_real()),
    ]);
}

#[test]
fn norms() {
    check(&[
        case!(NUMBERS, "la.norm(a)", |a| la::norm(a, ..)),
        case!(SINGLE, "la.norm(z(m, v), 3, 1, True)", |m, v| la::norm_with(&z(m, v), 1, order(3.0).keepdims(true))),
        case!(FLOATS, "la.norm(a, -np.inf, 0)", |a| la::norm_with(a, 0, order(f64::NEG_INFINITY))),
        case!(FLOATS, "la.norm(a, 1, (2, 0))", |a| la::norm_with(a, [2, 0], order(1.0))),
        case!(FLOATS, "la.norm(a, 2, (0, 2))", |a| la::norm_with(a, [0, 2], order(2.0))),
        case!(FLOATS, "la.norm(m, 'nuc')", |m| la::norm_with(m, .., NormOptions::new().nuclear())),
        case!(NUMBERS, "np.cross(m, c, axis=0)", |m, c| la::cross(m, c, 0)),
    ]);
}
