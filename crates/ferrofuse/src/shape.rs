//! Shapes and axes as callers write them, and the checks that turn them into sizes and positions.

use std::ops::RangeFull;

use ferrofuse_ir::Dims;
use smallvec::SmallVec;

use self::sealed::{ListAxes, ListShape, Sealed};
use crate::error::{bail, ensure};
use crate::{DType, Result};

/// The most axes that an array can have.
pub(crate) const MAX_RANK: usize = 16;

/// Signed integers as the caller wrote them, one for each axis.
pub(crate) type Integers = SmallVec<[i64; 4]>;

/// No other crate can name these supertraits, which seals the public traits and keeps their methods private.
pub(crate) mod sealed {
    use super::Integers;

    pub trait Sealed {}

    pub trait ListShape {
        fn integers(&self) -> Integers;
    }

    pub trait ListAxes {
        /// The axes as written, or `None` for all.
        fn listed(&self) -> Option<Integers>;
    }
}

/// Any of Rust's integer types, as a size, an axis or an index.
pub trait Integer: Copy + Sealed {
    /// The value, or the nearest one that fits.
    fn to_i64(self) -> i64;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Sealed for $type {}

        impl Integer for $type {
            fn to_i64(self) -> i64 {
                i64::try_from(self).unwrap_or(i64::MAX)
            }
        }
    )+};
}

integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);

/// A list of integers, such as `&[2, 3]`, `x.shape()` or [`shape![..]`](crate::shape!).
pub trait Shape: ListShape {}

impl<T: Integer> Shape for [T] {}

impl<T: Integer> ListShape for [T] {
    fn integers(&self) -> Integers {
        self.iter().map(|value| value.to_i64()).collect()
    }
}

impl<T: Integer> Shape for Vec<T> {}

impl<T: Integer> ListShape for Vec<T> {
    fn integers(&self) -> Integers {
        self[..].integers()
    }
}

impl<T: Shape + ?Sized> Shape for &T {}

impl<T: ListShape + ?Sized> ListShape for &T {
    fn integers(&self) -> Integers {
        (**self).integers()
    }
}

/// The empty array has one element type only, so that `&[]` needs no annotation.
impl Shape for &[usize; 0] {}

impl ListShape for &[usize; 0] {
    fn integers(&self) -> Integers {
        Integers::new()
    }
}

/// A shape from integers of any types: `shape![x.dim(0), heads, -1]`.
#[macro_export]
macro_rules! shape {
    () => { &[0usize; 0] };
    ($($size:expr),+ $(,)?) => { &[$($crate::Integer::to_i64($size)),+] };
}

/// The axes that an op works on: one (`-1`), several (`[0, 2]`) or all (`..`). Negative ones count from the end.
pub trait Axes: ListAxes {}

impl<T: Integer> Axes for T {}

impl<T: Integer> ListAxes for T {
    fn listed(&self) -> Option<Integers> {
        Some([*self][..].integers())
    }
}

impl Axes for RangeFull {}

impl ListAxes for RangeFull {
    fn listed(&self) -> Option<Integers> {
        None
    }
}

macro_rules! lists_of_axes {
    ($($list:ty),+) => {$(
        impl<T: Integer> Axes for $list {}

        impl<T: Integer> ListAxes for $list {
            fn listed(&self) -> Option<Integers> {
                Some(self[..].integers())
            }
        }
    )+};
}

lists_of_axes!(&[T], Vec<T>, &Vec<T>);

macro_rules! arrays_of_integers {
    ($($length:literal)+) => {$(
        // Not for the array itself, or Clippy would tell callers to drop the `&` of the usual `&[2, 3]`.
        impl<T: Integer> Shape for &[T; $length] {}

        impl<T: Integer> ListShape for &[T; $length] {
            fn integers(&self) -> Integers {
                self[..].integers()
            }
        }

        lists_of_axes!([T; $length], &[T; $length]);
    )+};
}

arrays_of_integers!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);

/// A shape with no negative size.
pub(crate) fn sizes(shape: impl Shape) -> Result<Dims> {
    checked_sizes(&shape.integers())
}

#[inline(never)]
fn checked_sizes(shape: &[i64]) -> Result<Dims> {
    ensure!(shape.iter().all(|&size| size >= 0), Shape, "the shape {shape:?} has a negative size");
    Ok(shape.iter().map(|&size| size as usize).collect())
}

/// Checks that an array's bytes, and so every stride and offset in it, fit in an `isize`.
pub(crate) fn check_size(shape: &[usize], dtype: DType) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, Size, "an array has at most {MAX_RANK} axes, not {}", shape.len());
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    ensure!(bytes.is_some_and(|bytes| bytes <= usize::MAX >> 2), Size, "{dtype}{shape:?} is too large to address");
    Ok(())
}

/// The position of an axis among `rank` of them.
pub(crate) fn axis(axis: impl Integer, rank: usize) -> Result<usize> {
    resolve_axis(axis.to_i64(), rank)
}

fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), Index, "there is no axis {axis} among {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// The positions of distinct axes among `rank` of them, in the order given.
pub(crate) fn axes(axes: &dyn Axes, rank: usize) -> Result<Dims> {
    let Some(listed) = axes.listed() else { return Ok((0..rank).collect()) };
    let mut positions = Dims::new();
    for written in listed {
        let position = axis(written, rank)?;
        ensure!(!positions.contains(&position), Index, "axis {written} is named twice");
        positions.push(position);
    }
    Ok(positions)
}

/// The shape that all of `shapes` broadcast to.
pub(crate) fn broadcast<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Dims> {
    let mut common = Dims::new();
    for shape in shapes {
        broadcast_with(&mut common, shape)?;
    }
    Ok(common)
}

#[inline(never)]
fn broadcast_with(common: &mut Dims, shape: &[usize]) -> Result<()> {
    if common.as_slice() == shape {
        return Ok(());
    }
    if shape.len() > common.len() {
        common.insert_from_slice(0, &shape[..shape.len() - common.len()]);
    }
    for (ours, &theirs) in common.iter_mut().rev().zip(shape.iter().rev()) {
        match (*ours, theirs) {
            (1, _) => *ours = theirs,
            (size, _) if theirs == size || theirs == 1 => {}
            (size, _) => bail!(Shape, "the sizes {size} and {theirs} do not broadcast"),
        }
    }
    Ok(())
}
