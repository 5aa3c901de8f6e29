//! How much memory some arrays take, evaluated or not, and where.

use ferrofuse::{Array, Arrays};

/// The bytes of some arrays. One too large to exist counts as `u64::MAX`.
pub(crate) fn total(arrays: &dyn Arrays) -> u64 {
    let mut total = 0u64;
    arrays.visit(&mut |array| total = total.saturating_add(array.check().map_or(u64::MAX, |()| array.nbytes() as u64)));
    total
}

/// Whether any of some arrays is offloaded to the host's memory.
pub(crate) fn is_offloaded(arrays: &dyn Arrays) -> bool {
    arrays.arrays().into_iter().any(Array::is_offloaded)
}
