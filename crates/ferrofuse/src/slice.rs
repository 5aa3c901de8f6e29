//! Slices as callers write them with [`s!`](crate::s), and the windows that they select.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use ferrofuse_ir::{Dims, Layout, Strides};

use crate::error::ensure;
use crate::{Integer, Result};

/// What to take along one axis: a range with a step, or one index, which removes the axis.
///
/// The [`s!`](crate::s) macro makes these; `Slice::from(1..4).step(2)` does so for a rank known only at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    part: Part,
    step: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Index(i64),
    Range(i64, i64),
}

/// Slices for [`Array::slice`](crate::Array::slice), one for each leading axis: `s![1..4, .., -1, ..;2]`.
///
/// Negative ends count from the end, and ranges are clamped to the axis as in NumPy. A step applies to the range, so
/// `s![1..4;-1]` is 3, 2, 1. Any integer types can be mixed.
#[macro_export]
macro_rules! s {
    ($($part:expr $(; $step:expr)?),* $(,)?) => {
        &[$({
            #[allow(clippy::reversed_empty_ranges)]
            let slice = $crate::Slice::from($part);
            slice$(.step($step))?
        }),*]
    };
}

impl Slice {
    /// The same range with every `step`-th element, taken from its end if the step is negative.
    pub fn step(self, step: impl Integer) -> Slice {
        Slice { step: step.to_i64(), ..self }
    }

    fn range(start: i64, end: i64) -> Slice {
        Slice { part: Part::Range(start, end), step: 1 }
    }

    fn through(start: i64, last: i64) -> Slice {
        Slice::range(start, if last == -1 { i64::MAX } else { last.saturating_add(1) })
    }
}

impl<T: Integer> From<T> for Slice {
    fn from(index: T) -> Slice {
        Slice { part: Part::Index(index.to_i64()), step: 1 }
    }
}

impl From<RangeFull> for Slice {
    fn from(_: RangeFull) -> Slice {
        Slice::range(0, i64::MAX)
    }
}

macro_rules! from_ranges {
    ($($type:ident: |$range:ident| $slice:expr;)+) => {$(
        impl<T: Integer> From<$type<T>> for Slice {
            fn from($range: $type<T>) -> Slice {
                $slice
            }
        }
    )+};
}

from_ranges! {
    Range: |range| Slice::range(range.start.to_i64(), range.end.to_i64());
    RangeFrom: |range| Slice::range(range.start.to_i64(), i64::MAX);
    RangeTo: |range| Slice::range(0, range.end.to_i64());
    RangeInclusive: |range| Slice::through(range.start().to_i64(), range.end().to_i64());
    RangeToInclusive: |range| Slice::through(0, range.end.to_i64());
}

/// Part of an array: along each axis, the first position and the step to the next. Its sizes are stored separately.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    pub starts: Dims,
    pub steps: Strides,
}

/// Slices applied to a shape.
pub(crate) struct Selection {
    pub window: Window,
    /// The size along every axis of the array.
    pub sizes: Dims,
    /// The sizes without the axes that an index removed.
    pub shape: Dims,
}

impl Window {
    /// The layout of this window, with the given sizes, within `whole`.
    pub fn within(&self, whole: &Layout, sizes: &[usize]) -> Layout {
        let skipped: i64 = self.starts.iter().zip(&whole.strides).map(|(&start, stride)| start as i64 * stride).sum();
        let strides = self.steps.iter().zip(&whole.strides).map(|(step, stride)| step * stride).collect();
        Layout { shape: Dims::from_slice(sizes), strides, offset: whole.offset + skipped }
    }
}

impl Selection {
    pub fn new(slices: &[Slice], shape: &[usize]) -> Result<Selection> {
        ensure!(slices.len() <= shape.len(), Index, "{} slices for {} axes", slices.len(), shape.len());
        let mut selection = Selection { window: Window::default(), sizes: Dims::new(), shape: Dims::new() };
        for (axis, &size) in shape.iter().enumerate() {
            let Slice { part, step } = slices.get(axis).copied().unwrap_or(Slice::from(..));
            ensure!(step != 0, Value, "the step of axis {axis} is 0");
            let size = size as i64;
            let from_front = |position: i64| if position < 0 { position + size } else { position };
            let (first, count) = match part {
                Part::Index(index) => {
                    ensure!(
                        (-size..size).contains(&index),
                        Index,
                        "index {index} is outside axis {axis} of size {size}"
                    );
                    (from_front(index), 1)
                }
                Part::Range(start, end) => {
                    let (start, end) = (from_front(start).clamp(0, size), from_front(end).clamp(0, size));
                    let count = ((end - start).max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
                    selection.shape.push(count);
                    (if step < 0 && count > 0 { end - 1 } else { start }, count)
                }
            };
            selection.window.starts.push(first as usize);
            selection.window.steps.push(if count > 1 { step } else { 1 });
            selection.sizes.push(count);
        }
        Ok(selection)
    }
}
