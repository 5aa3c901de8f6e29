//! Making keys, and new keys from old ones.

use super::threefry::{self, Keys};
use crate::error::bail;
use crate::ops::{AsTerm, Term, arrays_among, example};
use crate::{Array, Operand, Slice, stack};

/// The key for a seed, on the current device.
#[doc = example!("assert_eq!(random::key(7).to_vec::<u32>()?, [0, 7]);")]
#[track_caller]
pub fn key(seed: u64) -> Array {
    Array::op("random::key", &[], || Ok(Array::from([(seed >> 32) as u32, seed as u32])))
}

/// As many new, independent keys as the caller takes.
#[doc = example!(
    "let [a, b] = random::split(&random::key(0));",
    "assert_ne!(a.to_vec::<u32>()?, b.to_vec::<u32>()?);",
)]
#[track_caller]
pub fn split<const N: usize>(key: &Array) -> [Array; N] {
    Array::ops("random::split", &[key], || {
        let keys = split_many(key, N).checked()?;
        let batch = vec![Slice::from(..); key.ndim() - 1];
        Ok(std::array::from_fn(|index| keys.slice(&[&batch[..], &[Slice::from(index)]].concat())))
    })
}

/// [`split`] as one array of `count` keys, `[batch.., count, 2]`.
#[doc = example!("assert_eq!(random::split_many(&random::key(0), 5).shape(), [5, 2]);")]
#[track_caller]
pub fn split_many(key: &Array, count: usize) -> Array {
    Array::op("random::split_many", &[key], || Ok(stack(&Keys::new(key)?.blocks(&[count])?, -1)))
}

/// The new key for an integer, such as a step or a position. It is the one at that index in [`split_many`].
///
/// An array of integers broadcasts against the batch axes of the key, and gives a key for each. A negative integer
/// counts as the `u64` that it converts to.
#[doc = example!(
    "let keys = random::fold_in(&random::key(0), Array::arange(3));",
    "assert_eq!(keys.slice(s![2]).to_vec::<u32>()?, random::fold_in(&random::key(0), 2).to_vec::<u32>()?);",
)]
#[track_caller]
pub fn fold_in(key: &Array, data: impl Operand) -> Array {
    let data = data.term();
    Array::op("random::fold_in", &arrays_among(&[key.term(), data]), || {
        let counter = match data {
            Term::Array(integers) if integers.dtype().is_integer() => threefry::halves(integers)?,
            Term::Integer(value) => [Array::scalar((value >> 32) as u32), Array::scalar(value as u32)],
            _ => bail!(DType, "only integers can be folded in"),
        };
        Ok(stack(&Keys::new(key)?.encrypt(counter, 0)?, -1))
    })
}
