//! Eigenvectors by a complex Schur form in double precision, for matrices on which `faer`'s back substitution overflows
//! or loses its accuracy. `faer` keeps its own Schur form private.

use faer::{Mat, c64};

use crate::{Undefined, ensure};

/// The most QR steps for one eigenvalue.
const MAX_STEPS: usize = 300;
/// Every so many steps, an exceptional shift breaks a cycle.
const EXCEPTIONAL_PERIOD: usize = 10;
/// Eigenvalues count as at least this far apart, relative to the matrix. It is well above the rounding here, and well
/// below that of the results.
const MIN_SEPARATION: f64 = 1e-10;

/// A matrix as `Z T Zᴴ`, where `Z` is unitary and `T` upper triangular.
pub struct Schur {
    t: Mat<c64>,
    z: Mat<c64>,
    /// The largest magnitude in the matrix.
    size: f64,
}

impl Schur {
    pub fn new(matrix: Mat<c64>) -> Result<Schur, Undefined> {
        let n = matrix.nrows();
        let magnitudes = matrix.col_iter().flat_map(|column| column.iter()).map(|x| x.norm());
        let size = magnitudes.fold(f32::MIN_POSITIVE.into(), f64::max);
        let z = Mat::from_fn(n, n, |row, column| f64::from(row == column).into());
        let mut schur = Schur { t: matrix, z, size };
        // To Hessenberg form.
        for column in 0..n {
            (column + 2..n).rev().for_each(|row| schur.annihilate(row, column));
        }
        (1..n).rev().try_for_each(|last| schur.deflate(last))?;
        Ok(schur)
    }

    pub fn eigenvalue(&self, number: usize) -> c64 {
        self.t[(number, number)]
    }

    /// The vector of that eigenvalue, of an ordinary length.
    pub fn eigenvector(&self, number: usize) -> Vec<c64> {
        let (mut x, least) = (vec![c64::ONE; number + 1], MIN_SEPARATION * self.size);
        for row in (0..number).rev() {
            let gap = self.eigenvalue(number) - self.eigenvalue(row);
            let sum: c64 = (row + 1..=number).map(|column| self.t[(row, column)] * x[column]).sum();
            x[row] = if gap.norm() < least { sum / least } else { sum / gap };
            let growth = x[row].norm().max(1.0);
            x[row..].iter_mut().for_each(|element| *element /= growth);
        }
        let element = |row| x.iter().enumerate().map(|(column, x)| self.z[(row, column)] * x).sum();
        (0..self.z.nrows()).map(element).collect()
    }

    /// Takes QR steps until the element left of the diagonal in row `last` is 0.
    fn deflate(&mut self, last: usize) -> Result<(), Undefined> {
        for step in 1.. {
            let is_negligible = |&row: &usize| self.t[(row, row - 1)].norm() <= f64::EPSILON * self.size;
            let first = (1..=last).rev().find(is_negligible).unwrap_or(0);
            if first > 0 {
                self.t[(first, first - 1)] = c64::ZERO;
            }
            if first == last {
                break;
            }
            ensure(step <= MAX_STEPS)?;
            let shift = match step % EXCEPTIONAL_PERIOD {
                0 => self.eigenvalue(last) + 0.75 * self.t[(last, last - 1)].norm(),
                _ => self.wilkinson_shift(last),
            };
            self.rotate(first, self.t[(first, first)] - shift, self.t[(first + 1, first)]);
            (first + 2..=last).for_each(|row| self.annihilate(row, row - 2));
        }
        Ok(())
    }

    /// The eigenvalue of the 2 × 2 block that ends at `last` which is nearer to its last element.
    fn wilkinson_shift(&self, last: usize) -> c64 {
        let half_gap = (self.eigenvalue(last - 1) - self.eigenvalue(last)) / 2.0;
        let root = (half_gap * half_gap + self.t[(last - 1, last)] * self.t[(last, last - 1)]).sqrt();
        let (a, b) = (half_gap + root, half_gap - root);
        self.eigenvalue(last) + if a.norm() < b.norm() { a } else { b }
    }

    /// Makes an element 0, by the one above it.
    fn annihilate(&mut self, row: usize, column: usize) {
        self.rotate(row - 1, self.t[(row - 1, column)], self.t[(row, column)]);
        self.t[(row, column)] = c64::ZERO;
    }

    /// The similarity by the Givens rotation of the rows `at` and `at + 1` that takes `(x, y)` to the first axis.
    fn rotate(&mut self, at: usize, x: c64, y: c64) {
        if y == c64::ZERO {
            return;
        }
        let (length, n) = (x.norm().hypot(y.norm()), self.t.nrows());
        let (cos, sin) = (x / length, y / length);
        for column in 0..n {
            let (a, b) = (self.t[(at, column)], self.t[(at + 1, column)]);
            (self.t[(at, column)], self.t[(at + 1, column)]) = (cos.conj() * a + sin.conj() * b, cos * b - sin * a);
        }
        for matrix in [&mut self.t, &mut self.z] {
            for row in 0..n {
                let (a, b) = (matrix[(row, at)], matrix[(row, at + 1)]);
                (matrix[(row, at)], matrix[(row, at + 1)]) = (a * cos + b * sin, b * cos.conj() - a * sin.conj());
            }
        }
    }
}
