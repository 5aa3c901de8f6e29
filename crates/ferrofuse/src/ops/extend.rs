//! Padding, tiling, repeating and rolling.

use super::helpers::example;
use super::promote::{AsTerm, Operand, Term, arrays_among, literal};
use crate::error::ensure;
use crate::{Array, Integer, Result, Shape, Slice, shape, r#where};

/// Which of an array's own elements [`Array::pad_with`] puts around it. Each shows `1 2 3` with two on each side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PadMode {
    /// `1 1 | 1 2 3 | 3 3`.
    Edge,
    /// `3 2 | 1 2 3 | 2 1`.
    Reflect,
    /// `2 1 | 1 2 3 | 3 2`.
    Symmetric,
    /// `2 3 | 1 2 3 | 1 2`.
    Wrap,
}

impl Array {
    /// The array with zeros around it. `widths` says for each axis how many come before and after.
    #[doc = example!("assert_eq!(Array::from([7, 8]).pad(&[(1, 2)]).to_vec::<i32>()?, [0, 7, 8, 0, 0]);")]
    #[track_caller]
    pub fn pad(&self, widths: &[(usize, usize)]) -> Array {
        Array::op("pad", &[self], || self.pad_by_value(widths, literal(0).term()))
    }

    /// [`Array::pad`] with another value, which is converted to the array's type.
    #[doc = example!("assert_eq!(Array::from([7, 8]).pad_constant(&[(1, 0)], -1).to_vec::<i32>()?, [-1, 7, 8]);")]
    #[track_caller]
    pub fn pad_constant(&self, widths: &[(usize, usize)], value: impl Operand) -> Array {
        Array::op("pad_constant", &arrays_among(&[self.term(), value.term()]), || {
            self.pad_by_value(widths, value.term())
        })
    }

    /// [`Array::pad`] with the array's own elements.
    #[doc = example!(
        "let y = Array::from([1, 2, 3]).pad_with(&[(2, 1)], PadMode::Reflect);",
        "assert_eq!(y.to_vec::<i32>()?, [3, 2, 1, 2, 3, 2]);",
    )]
    #[track_caller]
    pub fn pad_with(&self, widths: &[(usize, usize)], mode: PadMode) -> Array {
        Array::op("pad_with", &[self], || {
            let shape = self.padded_shape(widths)?;
            let mut padded = self.clone();
            for axis in (0..self.ndim()).filter(|&axis| widths[axis] != (0, 0)) {
                let offsets = Array::positions(&[shape[axis]])? - widths[axis].0;
                padded = padded.take(&mode.sources(&offsets, self.dim(axis)), axis).checked()?;
            }
            Ok(padded)
        })
    }

    /// The whole array repeated along each axis. `counts` and the shape line up at their ends, as in broadcasting.
    #[doc = example!("assert_eq!(Array::from([1, 2]).tile(&[2]).to_vec::<i32>()?, [1, 2, 1, 2]);")]
    #[track_caller]
    pub fn tile(&self, counts: impl Shape) -> Array {
        Array::op("tile", &[self], || {
            let counts = shape::sizes(counts)?;
            let added = vec![1; counts.len().saturating_sub(self.ndim())];
            let mut tiled = self.reshaped(&[&added, self.shape()].concat())?;
            for (axis, &count) in (0..tiled.ndim()).rev().zip(counts.iter().rev()) {
                tiled = tiled.repeated(axis, axis, count)?;
            }
            Ok(tiled)
        })
    }

    /// Each element `count` times in a row along an axis.
    #[doc = example!("assert_eq!(Array::from([1, 2]).repeat(2, 0).to_vec::<i32>()?, [1, 1, 2, 2]);")]
    #[track_caller]
    pub fn repeat(&self, count: usize, axis: impl Integer) -> Array {
        Array::op("repeat", &[self], || {
            let axis = shape::axis(axis, self.ndim())?;
            self.repeated(axis, axis + 1, count)
        })
    }

    /// The elements moved forward along an axis. Those that leave at one end come in at the other.
    #[doc = example!("assert_eq!(Array::arange(4).roll(1, 0).to_vec::<i32>()?, [3, 0, 1, 2]);")]
    #[track_caller]
    pub fn roll(&self, shift: impl Integer, axis: impl Integer) -> Array {
        Array::op("roll", &[self], || {
            let size = self.dim(shape::axis(axis, self.ndim())?);
            let shift = shift.to_i64().rem_euclid(size.max(1) as i64);
            Ok(self.take(&(Array::positions(&[size])? - shift), axis))
        })
    }

    /// The array broadcast along a new axis of size `count` at `new_axis`, which then merges with the adjacent `axis`.
    fn repeated(&self, axis: usize, new_axis: usize, count: usize) -> Result<Array> {
        if count == 1 {
            return Ok(self.clone());
        }
        let single = self.expand_dims(new_axis).checked()?;
        let copies = single.spread(&single.shape_with(new_axis, count))?;
        copies.reshaped(&self.shape_with(axis, self.dim(axis) * count))
    }

    fn pad_by_value(&self, widths: &[(usize, usize)], value: Term) -> Result<Array> {
        let shape = self.padded_shape(widths)?;
        let filled = value.spread(&shape, self.dtype())?;
        if shape == self.shape() {
            return Ok(self.clone());
        }
        let inside = widths.iter().zip(self.shape()).map(|(&(before, _), size)| Slice::from(before..before + size));
        Ok(filled.slice_update(&inside.collect::<Vec<_>>(), self))
    }

    fn padded_shape(&self, widths: &[(usize, usize)]) -> Result<Vec<usize>> {
        ensure!(widths.len() == self.ndim(), Value, "{} pairs of widths for {} axes", widths.len(), self.ndim());
        let added = widths.iter().map(|&(before, after)| before.saturating_add(after));
        Ok(added.zip(self.shape()).map(|(added, &size)| added.saturating_add(size)).collect())
    }
}

impl PadMode {
    /// The position among `size` elements that is read for each offset from the first of them.
    fn sources(self, offsets: &Array, size: usize) -> Array {
        let last = size.saturating_sub(1);
        let mirrored = |period: usize, mirror: usize| {
            let phase = offsets % period;
            r#where(&phase.less(size), &phase, -&phase + mirror)
        };
        match self {
            PadMode::Edge => offsets.clip(literal(0), last),
            PadMode::Reflect => mirrored(2 * last, 2 * last),
            PadMode::Symmetric => mirrored(2 * size, size + last),
            PadMode::Wrap => offsets % size,
        }
    }
}
