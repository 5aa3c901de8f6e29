//! Singular values and eigenvalues. Each iteration has a limit, and is given only finite numbers of ordinary size.

use std::cmp::Ordering;

use bytemuck::cast_slice_mut;
use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::linalg::matmul::matmul;
use faer::linalg::svd::{self, ComputeSvdVectors, SvdParams};
use faer::traits::math_utils::{add, from_f64, from_real, min_positive, mul_real, one, real, recip, sqrt, sub};
use faer::{Accum, Mat, MatRef, Par, Spec, c32, c64};

use crate::schur::Schur;
use crate::{Element, Undefined, Vectors, ensure, matrix, matrix_mut};

/// A matrix is scaled unless its largest element is between this and its reciprocal, so that squares stay in range.
const SMALLEST_UNSCALED: f64 = 1.0 / 16.0;
/// A shift of the diagonal, relative to the largest element, that takes no common eigenvalue to 0.
const SHIFT: f64 = std::f64::consts::LN_2;
/// The largest element of `A v - λ v` that is accepted, relative to the Frobenius norm.
const MAX_RESIDUAL: f32 = 8.0 * f32::EPSILON;

/// A finite matrix, divided by a scale that brings it to an ordinary size.
struct Scaled<T: Element> {
    matrix: Mat<T>,
    scale: T::Real,
}

impl<T: Element> Scaled<T> {
    fn new(mut matrix: Mat<T>) -> Result<Scaled<T>, Undefined> {
        ensure(matrix.is_all_finite())?;
        let (largest, limit) = (matrix.norm_max(), from_f64::<T::Real>(SMALLEST_UNSCALED));
        let is_ordinary = (limit..=recip(&limit)).contains(&largest);
        if is_ordinary || largest < min_positive() {
            return Ok(Scaled { matrix, scale: one() });
        }
        // In two steps, since the inverse of the largest number is subnormal.
        let root = recip(&sqrt(&largest));
        for x in matrix.col_iter_mut().flat_map(|column| column.iter_mut()) {
            *x = mul_real(&mul_real(x, &root), &root);
        }
        Ok(Scaled { matrix, scale: largest })
    }

    /// Writes the real parts of the scaled matrix's values as those of the original.
    fn restore(&self, values: &Diag<T>, result: &mut [u8]) {
        let pairs = cast_slice_mut::<u8, T::Real>(result).iter_mut().zip(values.column_vector().iter());
        pairs.for_each(|(to, value)| *to = real(&mul_real(value, &self.scale)));
    }
}

pub fn svd<T: Element>(a: MatRef<T>, vectors: Vectors, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    let ((m, n), a) = (a.shape(), Scaled::new(a.to_owned())?);
    let wanted = match vectors {
        Vectors::None => ComputeSvdVectors::No,
        Vectors::Thin => ComputeSvdVectors::Thin,
        Vectors::Full => ComputeSvdVectors::Full,
    };
    // A tall matrix would go through a QR factorisation first, which drops small parts of long columns.
    let mut params = Spec::<SvdParams, T>::default();
    params.config.qr_ratio_threshold = f64::INFINITY;
    let mut scratch = MemBuffer::new(svd::svd_scratch::<T>(m, n, wanted, wanted, Par::Seq, params));
    let (mut values, (first, sides)) = (Diag::<T>::zeros(m.min(n)), results.split_at_mut(1));
    let mut sides = sides.iter_mut().zip([m, n]).map(|(bytes, rows)| matrix_mut::<T>(bytes, rows));
    let (u, v, stack) = (sides.next(), sides.next(), MemStack::new(&mut scratch));
    svd::svd(a.matrix.as_ref(), values.as_mut(), u, v, Par::Seq, stack, params).map_err(|_| Undefined)?;
    a.restore(&values, first[0]);
    sort::<T>(results, &[m, n], Ordering::Greater);
    Ok(())
}

pub fn eigh<T: Element>(a: MatRef<T>, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    let (n, mut lower) = (a.nrows(), Mat::<T>::zeros(a.nrows(), a.nrows()));
    lower.copy_from_triangular_lower(a);
    let mut a = Scaled::new(lower)?;
    // Deflation is relative to the diagonal, so the iteration may stall on eigenvalues of 0. A shift moves those away.
    let values = hermitian_values(&a.matrix, results).or_else(|Undefined| {
        let shift = mul_real(&from_real::<T>(&a.matrix.norm_max()), &from_f64(SHIFT));
        (0..n).for_each(|at| a.matrix[(at, at)] = add(&a.matrix[(at, at)], &shift));
        let mut values = hermitian_values(&a.matrix, results)?;
        (0..n).for_each(|at| values[at] = sub(&values[at], &shift));
        Ok(values)
    })?;
    a.restore(&values, results[0]);
    sort::<T>(results, &[n], Ordering::Less);
    Ok(())
}

/// The eigenvalues of a lower triangle. It writes any eigenvectors.
fn hermitian_values<T: Element>(lower: &Mat<T>, results: &mut [&mut [u8]]) -> Result<Diag<T>, Undefined> {
    let (n, mut values) = (lower.nrows(), Diag::<T>::zeros(lower.nrows()));
    let mut scratch =
        MemBuffer::new(evd::self_adjoint_evd_scratch::<T>(n, wanted(results), Par::Seq, Default::default()));
    let (vectors, stack) = (results.get_mut(1).map(|bytes| matrix_mut::<T>(bytes, n)), MemStack::new(&mut scratch));
    evd::self_adjoint_evd(lower.as_ref(), values.as_mut(), vectors, Par::Seq, stack, Default::default())
        .map_err(|_| Undefined)?;
    Ok(values)
}

/// Sorts the values, with their vectors of these lengths, so that none compares with an earlier one as `earlier`.
/// `faer`'s divide and conquer leaves repeated values out of order.
fn sort<T: Element>(results: &mut [&mut [u8]], lengths: &[usize], earlier: Ordering) {
    let [values, vectors @ ..] = results else { return };
    let values = cast_slice_mut::<u8, T::Real>(values);
    for at in 0..values.len() {
        let precedes = |a: usize, b: usize| values[a].partial_cmp(&values[b]) == Some(earlier);
        let next = (at..values.len()).fold(at, |best, other| if precedes(other, best) { other } else { best });
        if next != at {
            values.swap(at, next);
            for (bytes, &length) in vectors.iter_mut().zip(lengths) {
                faer::perm::swap_cols_idx(matrix_mut::<T>(bytes, length), at, next);
            }
        }
    }
}

pub fn eig_of_real(a: MatRef<f32>, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    let (n, a) = (a.nrows(), Scaled::new(a.to_owned())?);
    let (mut re, mut im) = (Diag::<f32>::zeros(n), Diag::<f32>::zeros(n));
    let mut parts = (results.len() > 1).then(|| Mat::<f32>::zeros(n, n));
    let mut scratch = eig_scratch::<f32>(n, results);
    let (right, stack) = (parts.as_mut().map(Mat::as_mut), MemStack::new(&mut scratch));
    evd::evd_real(a.matrix.as_ref(), re.as_mut(), im.as_mut(), None, right, Par::Seq, stack, Default::default())
        .map_err(|_| Undefined)?;
    ensure(im.column_vector().is_all_finite())?;

    // Two conjugate eigenvalues share two columns: the real and the imaginary part of the first one's vector.
    let mut column = 0;
    while column < n {
        let signs: &[f32] = if im[column] == 0.0 { &[0.0] } else { &[1.0, -1.0] };
        for (at, sign) in (column..).zip(signs) {
            cast_slice_mut(results[0])[at] = c32::new(re[column], sign * im[column]) * a.scale;
            if let Some(parts) = &parts {
                let (last, vector) = (column + signs.len() - 1, &mut cast_slice_mut(results[1])[at * n..][..n]);
                (0..n).for_each(|row| vector[row] = c32::new(parts[(row, column)], sign * parts[(row, last)]));
            }
        }
        column += signs.len();
    }
    let matrix = Mat::from_fn(n, n, |row, column| a.matrix[(row, column)].into());
    finish_vectors(&Scaled { matrix, scale: a.scale }, results)
}

pub fn eig_of_complex(a: MatRef<c32>, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    let (n, a) = (a.nrows(), Scaled::new(a.to_owned())?);
    let (mut values, mut scratch) = (Diag::<c32>::zeros(n), eig_scratch::<c32>(n, results));
    let (right, stack) = (results.get_mut(1).map(|bytes| matrix_mut::<c32>(bytes, n)), MemStack::new(&mut scratch));
    evd::evd_cplx(a.matrix.as_ref(), values.as_mut(), None, right, Par::Seq, stack, Default::default())
        .map_err(|_| Undefined)?;
    (0..n).for_each(|at| cast_slice_mut(results[0])[at] = values[at] * a.scale);
    finish_vectors(&a, results)
}

fn wanted(results: &[&mut [u8]]) -> ComputeEigenvectors {
    if results.len() > 1 { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No }
}

fn eig_scratch<T: Element>(n: usize, results: &[&mut [u8]]) -> MemBuffer {
    MemBuffer::new(evd::evd_scratch::<T>(n, ComputeEigenvectors::No, wanted(results), Par::Seq, Default::default()))
}

/// Gives any eigenvectors the length 1. If one has a large residual, all pairs are computed anew.
fn finish_vectors(a: &Scaled<c32>, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    let [values, vectors] = results else { return Ok(()) };
    let (n, values) = (a.matrix.nrows(), cast_slice_mut::<u8, c32>(values));
    normalize(n, vectors);
    let found = matrix::<c32>(vectors, [n, n]);
    let mut residuals = Mat::from_fn(n, n, |row, column| found[(row, column)] * (-values[column] / a.scale));
    matmul(&mut residuals, Accum::Add, &a.matrix, found, c32::ONE, Par::Seq);
    if residuals.is_all_finite() && residuals.norm_max() <= MAX_RESIDUAL * a.matrix.norm_l2() {
        return Ok(());
    }
    let (widen, narrow) = (|x: c32| c64::new(x.re.into(), x.im.into()), |x: c64| c32::new(x.re as f32, x.im as f32));
    let schur = Schur::new(Mat::from_fn(n, n, |row, column| widen(a.matrix[(row, column)])))?;
    for (number, vector) in cast_slice_mut::<u8, c32>(vectors).chunks_mut(n).enumerate() {
        values[number] = narrow(schur.eigenvalue(number)) * a.scale;
        vector.iter_mut().zip(schur.eigenvector(number)).for_each(|(to, x)| *to = narrow(x));
    }
    normalize(n, vectors);
    Ok(())
}

fn normalize(n: usize, vectors: &mut [u8]) {
    for vector in cast_slice_mut::<u8, f32>(vectors).chunks_mut(2 * n) {
        let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
        vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
    }
}
