//! The cotangents of the methods' inputs. They are made of ops, and so can be differentiated again.
//!
//! Each `g` is the cotangent of the result that it is named after, and `_t` and `_h` are transposes and adjoints.

use ferrofuse_linalg::{Method, Vectors};

use super::Triangle::{self, Lower, Upper};
use super::factors::unit_lower;
use super::host::factorize;
use super::solve::{general, triangular};
use super::{adjoint, block, diagonal};
use crate::ops::literal;
use crate::{Array, DType, Result, concatenate, r#where};

/// The cotangent of each input. Of the `cotangents`, at least one is there.
pub(super) fn pull_back(
    method: Method,
    inputs: &[Array],
    results: &[Array],
    cotangents: &[Option<Array>],
) -> Result<Vec<Array>> {
    let (a, given) = (&inputs[0], |at: usize| cotangents.get(at).and_then(Option::as_ref));
    let g = |at: usize| given(at).cloned().unwrap_or_else(|| results[at].zeros_like());
    let g_a = match method {
        Method::SolveTriangular { upper } => return triangular_solve(a, &results[0], &g(0), upper),
        Method::Cholesky => cholesky(&results[0], &g(0))?,
        Method::Lu => lu(&results[0], &g(0))?.take_along_axis(&results[1].argsort(-1).expand_dims(-1), -2),
        Method::Qr => qr(a, [&results[0], &results[1]], [&g(0), &g(1)])?,
        Method::Svd(Vectors::None) => svd(&factorize::<3>(Method::Svd(Vectors::Thin), &[a])?, &g(0), [None, None])?,
        Method::Svd(_) => svd(results, &g(0), [given(1), given(2)])?,
        Method::Eigh(Vectors::None) => eigh(&factorize::<2>(Method::Eigh(Vectors::Full), &[a])?, &g(0), None)?,
        Method::Eigh(_) => eigh(results, &g(0), given(1))?,
        Method::Eig(Vectors::None) => eig(&factorize::<2>(Method::Eig(Vectors::Full), &[a])?, &g(0), None)?,
        Method::Eig(_) => eig(results, &g(0), given(1))?,
    };
    Ok(vec![if a.is_complex() { g_a } else { g_a.real() }])
}

fn triangular_solve(a: &Array, x: &Array, g_x: &Array, upper: bool) -> Result<Vec<Array>> {
    let g_b = triangular(&a.matrix_transpose(), g_x, if upper { Lower } else { Upper })?;
    let g_a = -g_b.matmul(&x.matrix_transpose());
    Ok(vec![if upper { g_a.triu(0) } else { g_a.tril(0) }, g_b])
}

/// `x a⁻ᵀ` for one triangle of `a`.
fn over_transpose(x: &Array, a: &Array, triangle: Triangle) -> Result<Array> {
    Ok(triangular(a, &x.matrix_transpose(), triangle)?.matrix_transpose())
}

/// The symmetric matrix with this lower triangle.
fn mirrored(x: &Array) -> Array {
    x.tril(0) + x.tril(-1).matrix_transpose()
}

fn cholesky(l: &Array, g_l: &Array) -> Result<Array> {
    let l_t = l.matrix_transpose();
    over_transpose(&triangular(&l_t, &(mirrored(&l_t.matmul(g_l)) * 0.5), Upper)?, &l_t, Upper)
}

/// For the matrix with its rows reordered. The part beyond the leading square follows from it by a triangular solve.
fn lu(factors: &Array, g: &Array) -> Result<Array> {
    let k = factors.dim(-2).min(factors.dim(-1));
    let (square, g_square) = (block(factors, ..k, ..k), block(g, ..k, ..k));
    let (l_t, u) = (unit_lower(&square)?.matrix_transpose(), square.triu(0));
    let g_right = triangular(&l_t, &block(g, ..k, k..), Upper)?;
    let g_below = over_transpose(&block(g, k.., ..k), &u, Upper)?;
    let g_l = &g_square - g_right.matmul(&block(factors, ..k, k..).matrix_transpose());
    let g_u = &g_square - block(factors, k.., ..k).matrix_transpose().matmul(&g_below);
    let inner = l_t.matmul(&g_l).tril(-1) + g_u.matmul(&u.matrix_transpose()).triu(0);
    let g_square = over_transpose(&triangular(&l_t, &inner, Upper)?, &u, Upper)?;
    Ok(if g.dim(-1) > k { concatenate(&[g_square, g_right], -1) } else { concatenate(&[g_square, g_below], -2) })
}

/// The columns of a wide matrix beyond the leading square are `Q` times those of `R`.
fn qr(a: &Array, [q, r]: [&Array; 2], [g_q, g_r]: [&Array; 2]) -> Result<Array> {
    let k = q.dim(-1);
    let (square, g_square, g_right) = (block(r, .., ..k), block(g_r, .., ..k), block(g_r, .., k..));
    let g_q = g_q + block(a, .., k..).matmul(&g_right.matrix_transpose());
    let inner = square.matmul(&g_square.matrix_transpose()) - g_q.matrix_transpose().matmul(q);
    let g_left = over_transpose(&(g_q + q.matmul(&mirrored(&inner))), &square, Upper)?;
    Ok(concatenate(&[g_left, q.matmul(&g_right)], -1))
}

/// Element `(i, j)` of `x` over `values[j] - values[i]`, and zeros on the diagonal.
fn over_gaps(x: &Array, values: &Array) -> Array {
    let is_diagonal = Array::eye(values.dim(-1), DType::Bool);
    let gaps = r#where(&is_diagonal, literal(1), values.expand_dims(-2) - values.expand_dims(-1));
    r#where(&is_diagonal, literal(0), x / gaps)
}

/// `x - xᴴ`.
fn skew(x: &Array) -> Array {
    x - adjoint(x)
}

fn svd(results: &[Array], g_s: &Array, [g_u, g_v]: [Option<&Array>; 2]) -> Result<Array> {
    let (s, thin) = (&results[0], |x: &Array| block(x, .., ..results[0].dim(-1)));
    let (u, v) = (thin(&results[1]), thin(&results[2]));
    // The term of `U` or of `V`, to be multiplied by the adjoint of the other.
    let side = |all: &Array, g_all: &Array| -> Result<Array> {
        let (vectors, mut g, by_column) = (&thin(all), thin(g_all), s.expand_dims(-2));
        if all.dim(-1) > s.dim(-1) {
            // The extra vectors of a full decomposition rotate just enough to stay orthogonal to the others.
            let extra = |x: &Array| block(x, .., s.dim(-1)..);
            g -= extra(all).matmul(&adjoint(&extra(g_all)).matmul(vectors));
        }
        let inside = adjoint(vectors).matmul(&g);
        let mut rotation = over_gaps(&(skew(&inside) * &by_column), &s.square());
        if vectors.is_complex() {
            rotation += (diagonal(&skew(&inside)) / (s * 4)).on_diagonal()?;
        }
        let is_square = vectors.dim(-2) == vectors.dim(-1);
        let in_span = vectors.matmul(&rotation);
        Ok(if is_square { in_span } else { in_span + (g - vectors.matmul(&inside)) / by_column })
    };
    let mut left = &u * g_s.expand_dims(-2);
    if let Some(g_u) = g_u {
        left += side(&results[1], g_u)?;
    }
    let g_a = left.matmul(&adjoint(&v));
    Ok(match g_v {
        Some(g_v) => g_a + u.matmul(&adjoint(&side(&results[2], g_v)?)),
        None => g_a,
    })
}

fn eigh(results: &[Array], g_values: &Array, g_v: Option<&Array>) -> Result<Array> {
    let (values, v) = (&results[0], &results[1]);
    let mut left = v * g_values.expand_dims(-2);
    if let Some(g_v) = g_v {
        left += v.matmul(&over_gaps(&(skew(&adjoint(v).matmul(g_v)) * 0.5), values));
    }
    Ok(left.matmul(&adjoint(v)))
}

fn eig(results: &[Array], g_values: &Array, g_v: Option<&Array>) -> Result<Array> {
    let (values, v, v_h) = (&results[0], &results[1], adjoint(&results[1]));
    let mut inner = g_values.on_diagonal()?;
    if let Some(g_v) = g_v {
        // The vectors keep their length, so the part of a cotangent along its own vector has no effect.
        let along_itself = diagonal(&v_h.matmul(g_v)).real().expand_dims(-2);
        inner += over_gaps(&v_h.matmul(&(g_v - v * along_itself)), &values.conj());
    }
    general(&v_h, &inner.matmul(&v_h))
}
