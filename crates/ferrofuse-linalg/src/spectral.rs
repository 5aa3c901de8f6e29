//! Singular values and eigenvalues. Each iteration has a limit, and is given only finite numbers of ordinary size.

use bytemuck::cast_slice_mut;
use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::linalg::svd::{self, ComputeSvdVectors, SvdParams};
use faer::traits::math_utils::{from_f64, min_positive, mul_real, one, real, recip, sqrt};
use faer::{Mat, MatRef, Par, Spec, c32};

use crate::{Element, Undefined, Vectors, ensure, matrix_mut};

/// A matrix is scaled unless its largest element is between this and its reciprocal, so that squares stay in range.
const SMALLEST_UNSCALED: f64 = 1.0 / 16.0;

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
    Ok(())
}

pub fn eigh<T: Element>(a: MatRef<T>, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    let (n, mut lower) = (a.nrows(), Mat::<T>::zeros(a.nrows(), a.nrows()));
    lower.copy_from_triangular_lower(a);
    let (a, mut values) = (Scaled::new(lower)?, Diag::<T>::zeros(n));
    let mut scratch =
        MemBuffer::new(evd::self_adjoint_evd_scratch::<T>(n, wanted(results), Par::Seq, Default::default()));
    let (vectors, stack) = (results.get_mut(1).map(|bytes| matrix_mut::<T>(bytes, n)), MemStack::new(&mut scratch));
    evd::self_adjoint_evd(a.matrix.as_ref(), values.as_mut(), vectors, Par::Seq, stack, Default::default())
        .map_err(|_| Undefined)?;
    a.restore(&values, results[0]);
    Ok(())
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
    normalize(n, results);
    Ok(())
}

pub fn eig_of_complex(a: MatRef<c32>, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    let (n, a) = (a.nrows(), Scaled::new(a.to_owned())?);
    let (mut values, mut scratch) = (Diag::<c32>::zeros(n), eig_scratch::<c32>(n, results));
    let (right, stack) = (results.get_mut(1).map(|bytes| matrix_mut::<c32>(bytes, n)), MemStack::new(&mut scratch));
    evd::evd_cplx(a.matrix.as_ref(), values.as_mut(), None, right, Par::Seq, stack, Default::default())
        .map_err(|_| Undefined)?;
    (0..n).for_each(|at| cast_slice_mut(results[0])[at] = values[at] * a.scale);
    normalize(n, results);
    Ok(())
}

fn wanted(results: &[&mut [u8]]) -> ComputeEigenvectors {
    if results.len() > 1 { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No }
}

fn eig_scratch<T: Element>(n: usize, results: &[&mut [u8]]) -> MemBuffer {
    MemBuffer::new(evd::evd_scratch::<T>(n, ComputeEigenvectors::No, wanted(results), Par::Seq, Default::default()))
}

/// Gives any eigenvectors the length 1.
fn normalize(n: usize, results: &mut [&mut [u8]]) {
    for vector in results[1..].iter_mut().flat_map(|bytes| cast_slice_mut::<u8, c32>(bytes).chunks_mut(n)) {
        let length = vector.iter().map(|x| f64::from(x.re).powi(2) + f64::from(x.im).powi(2)).sum::<f64>().sqrt();
        vector.iter_mut().for_each(|x| *x /= length as f32);
    }
}
