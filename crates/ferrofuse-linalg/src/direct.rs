//! The direct methods: Cholesky, LU, QR and triangular solves.

use bytemuck::cast_slice_mut;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::lu::partial_pivoting::factor::{lu_in_place, lu_in_place_scratch};
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::traits::RealField;
use faer::{Mat, MatMut, MatRef, Par};

use crate::{Element, Undefined, ensure, matrix_mut};

/// `f32` or `f64`.
pub trait Real: Element + RealField + Into<f64> {}

impl<T: Element + RealField + Into<f64>> Real for T {}

pub fn cholesky<T: Real>(a: MatRef<T>, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    let (n, mut l) = (a.nrows(), matrix_mut::<T>(results[0], a.nrows()));
    l.copy_from(a);
    let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<T>(n, Par::Seq, Default::default()));
    cholesky_in_place(l.as_mut(), Default::default(), Par::Seq, MemStack::new(&mut scratch), Default::default())
        .map_err(|_| Undefined)?;
    for (at, column) in cast_slice_mut::<u8, T>(results[0]).chunks_mut(n).enumerate() {
        // Anything that is not finite reaches the diagonal.
        ensure(column[at].into().is_finite())?;
        column[..at].fill(T::zeroed());
    }
    Ok(())
}

pub fn lu<T: Real>(a: MatRef<T>, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    let [factors, order, pivots] = results else { panic!("LU has three results") };
    let ((m, n), mut factors) = (a.shape(), matrix_mut::<T>(factors, a.nrows()));
    ensure(a.is_all_finite())?;
    factors.copy_from(a);
    let (mut rows, mut positions) = (vec![0usize; m], vec![0usize; m]);
    let mut scratch = MemBuffer::new(lu_in_place_scratch::<usize, T>(m, n, Par::Seq, Default::default()));
    lu_in_place(factors.as_mut(), &mut rows, &mut positions, Par::Seq, MemStack::new(&mut scratch), Default::default());
    if !factors.is_all_finite() {
        factors.copy_from(a);
        rows = eliminate(factors);
    }
    cast_slice_mut(order).iter_mut().zip(&rows).for_each(|(to, &row): (&mut i32, _)| *to = row as i32);

    let (mut current, mut positions): (Vec<usize>, Vec<usize>) = ((0..m).collect(), (0..m).collect());
    for (step, pivot) in cast_slice_mut::<u8, i32>(pivots).iter_mut().enumerate() {
        let other = positions[rows[step]];
        positions.swap(current[step], current[other]);
        current.swap(step, other);
        *pivot = other as i32;
    }
    Ok(())
}

/// Gaussian elimination that skips a zero pivot, where `faer` would divide by it. Returns the order of the rows.
fn eliminate<T: Real>(mut a: MatMut<T>) -> Vec<usize> {
    let (m, n) = a.shape();
    let mut rows: Vec<usize> = (0..m).collect();
    for step in 0..m.min(n) {
        let size = |row: usize| a[(row, step)].into().abs();
        let largest = (step..m).fold(step, |largest, row| if size(row) > size(largest) { row } else { largest });
        faer::perm::swap_rows_idx(a.as_mut(), step, largest);
        rows.swap(step, largest);
        let pivot = a[(step, step)];
        if pivot == T::zeroed() {
            continue;
        }
        (step + 1..m).for_each(|row| a[(row, step)] /= pivot);
        for column in step + 1..n {
            let factor = a[(step, column)];
            for row in step + 1..m {
                let multiple = a[(row, step)] * factor;
                a[(row, column)] -= multiple;
            }
        }
    }
    rows
}

/// Always in `f64`: `faer` treats a column's remainder below 16 m ε of its norm as zero, which in `f32` loses a lot.
pub fn qr<T: Real>(a: MatRef<T>, results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    ensure(a.is_all_finite())?;
    let factors = Mat::<f64>::from_fn(a.nrows(), a.ncols(), |row, column| a[(row, column)].into()).qr();
    for (result, factor) in results.iter_mut().zip([factors.compute_thin_Q().as_ref(), factors.thin_R()]) {
        let elements = factor.col_iter().flat_map(|column| column.iter());
        cast_slice_mut(result).iter_mut().zip(elements).for_each(|(to, &x)| *to = T::from_f64_impl(x));
    }
    Ok(())
}

pub fn solve<T: Real>(a: MatRef<T>, upper: bool, b: &[u8], results: &mut [&mut [u8]]) -> Result<(), Undefined> {
    ensure((0..a.nrows()).all(|at| a[(at, at)] != T::zeroed()))?;
    results[0].copy_from_slice(b);
    let x = matrix_mut::<T>(results[0], a.nrows());
    if upper {
        solve_upper_triangular_in_place(a, x, Par::Seq);
    } else {
        solve_lower_triangular_in_place(a, x, Par::Seq);
    }
    Ok(())
}
