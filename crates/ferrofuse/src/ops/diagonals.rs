//! The diagonals and triangles of matrices. Diagonal 0 is the main one, and those above it are positive.

use super::helpers::example;
use super::promote::literal;
use crate::error::ensure;
use crate::{Array, DType, Integer, Result, shape, r#where};

impl Array {
    /// The identity matrix with `size` rows.
    #[doc = example!("assert_eq!(Array::eye(2, DType::I32).to_vec::<i32>()?, [1, 0, 0, 1]);")]
    #[track_caller]
    pub fn eye(size: usize, dtype: DType) -> Array {
        Array::op("eye", &[], || diagonal_numbers(size, size)?.equal(literal(0)).cast(dtype))
    }

    /// A square matrix with ones on and below the main diagonal. For any other, take [`Array::tril`] of ones.
    #[doc = example!("assert_eq!(Array::tri(2, DType::I32).to_vec::<i32>()?, [1, 0, 1, 1]);")]
    #[track_caller]
    pub fn tri(size: usize, dtype: DType) -> Array {
        Array::op("tri", &[], || diagonal_numbers(size, size)?.less_equal(literal(0)).cast(dtype))
    }

    /// The matrices in the last two axes with zeros above diagonal `k`. The main diagonal is 0.
    #[doc = example!("assert_eq!(Array::from([[1, 2], [3, 4]]).tril(0).to_vec::<i32>()?, [1, 0, 3, 4]);")]
    #[track_caller]
    pub fn tril(&self, k: impl Integer) -> Array {
        Array::op("tril", &[self], || self.triangle(k.to_i64(), Array::less_equal))
    }

    /// The matrices in the last two axes with zeros below diagonal `k`. The main diagonal is 0.
    #[doc = example!("assert_eq!(Array::from([[1, 2], [3, 4]]).triu(1).to_vec::<i32>()?, [0, 2, 0, 0]);")]
    #[track_caller]
    pub fn triu(&self, k: impl Integer) -> Array {
        Array::op("triu", &[self], || self.triangle(k.to_i64(), Array::greater_equal))
    }

    /// The main diagonal of the first two axes, as a new last axis in place of them.
    #[doc = example!("assert_eq!(Array::from([[1, 2], [3, 4]]).diagonal().to_vec::<i32>()?, [1, 4]);")]
    #[track_caller]
    pub fn diagonal(&self) -> Array {
        Array::op("diagonal", &[self], || Ok(self.diagonal_with(0, [0, 1])))
    }

    /// [`Array::diagonal`] number `k`, of the matrices whose rows and columns run along `axes`.
    #[doc = example!("assert_eq!(Array::from([[1, 2], [3, 4]]).diagonal_with(-1, [-2, -1]).to_vec::<i32>()?, [3]);")]
    #[track_caller]
    pub fn diagonal_with(&self, k: impl Integer, axes: [impl Integer; 2]) -> Array {
        Array::op("diagonal_with", &[self], || {
            let matrices = self.with_last(&shape::axes(&axes, self.ndim())?)?;
            let (rows, columns) = (matrices.dim(-2) as i64, matrices.dim(-1) as i64);
            let k = k.to_i64().clamp(-rows, columns);
            let (row, column) = ((-k).max(0), k.max(0));
            let steps = Array::positions(&[(rows - row).min(columns - column) as usize])?;
            let steps = steps.cast(Array::positions(&[rows.max(columns) as usize])?.dtype())?;
            Ok(matrices.gather([-2, -1], &[&(&steps + row), &(&steps + column)]))
        })
    }

    /// For a vector, the square matrix with it as diagonal `k` and zeros elsewhere. For a matrix, its diagonal `k`.
    #[doc = example!("assert_eq!(Array::from([1, 2]).diag(0).to_vec::<i32>()?, [1, 0, 0, 2]);")]
    #[track_caller]
    pub fn diag(&self, k: impl Integer) -> Array {
        Array::op("diag", &[self], || {
            ensure!(matches!(self.ndim(), 1 | 2), Shape, "the array must be a vector or a matrix");
            if self.ndim() == 2 {
                return Ok(self.diagonal_with(k, [0, 1]));
            }
            let (k, shift) = (k.to_i64(), k.to_i64().unsigned_abs() as usize);
            let (rows, columns) = if k < 0 { ((shift, 0), (0, shift)) } else { ((0, shift), (shift, 0)) };
            Ok(self.on_diagonal()?.pad(&[rows, columns]))
        })
    }

    /// The diagonal matrices of the vectors along the last axis.
    pub(crate) fn on_diagonal(&self) -> Result<Array> {
        r#where(&Array::eye(self.dim(-1), DType::Bool), self.expand_dims(-1), literal(0)).checked()
    }

    /// The sum of [`Array::diagonal`].
    #[doc = example!("assert_eq!(Array::from([[1, 2], [3, 4]]).trace().item::<i32>()?, 5);")]
    #[track_caller]
    pub fn trace(&self) -> Array {
        Array::op("trace", &[self], || Ok(self.diagonal().sum(-1)))
    }

    fn triangle(&self, k: i64, keeps: fn(&Array, i64) -> Array) -> Result<Array> {
        ensure!(self.ndim() >= 2, Shape, "the array needs at least two axes");
        let (rows, columns) = (self.dim(-2), self.dim(-1));
        let kept = keeps(&diagonal_numbers(rows, columns)?, k.clamp(-(rows as i64), columns as i64));
        Ok(r#where(&kept, self, literal(0)))
    }
}

/// The diagonal that each element of a matrix is on.
fn diagonal_numbers(rows: usize, columns: usize) -> Result<Array> {
    Ok(Array::positions(&[columns])? - Array::positions(&[rows, 1])?)
}
