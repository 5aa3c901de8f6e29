//! Counts the memory of arrays, evaluated or not.

use ferrofuse::Arrays;

/// The bytes of some arrays. One too large to exist counts as the largest number.
pub(crate) fn total(arrays: &impl Arrays) -> u64 {
    let each = arrays.arrays().into_iter().map(|array| array.check().map_or(u64::MAX, |()| array.nbytes() as u64));
    each.fold(0, u64::saturating_add)
}
