//! Sorting by an integer key.
//!
//! Each use of the standard library's sorts compiles a copy of the algorithm for its element type and closure. The
//! compiler passes and transforms share the one copy here.

/// The indices that put `keys` in ascending order. Equal keys keep their order.
pub(crate) fn argsort(keys: &[u64]) -> Vec<usize> {
    let mut pairs: Vec<(u64, usize)> = keys.iter().copied().zip(0..).collect();
    pairs.sort_unstable();
    pairs.into_iter().map(|(_, index)| index).collect()
}

/// A stable sort of some indices by the key of each.
pub(crate) fn sort_indices(indices: &mut Vec<usize>, key: &dyn Fn(usize) -> u64) {
    let keys: Vec<u64> = indices.iter().map(|&index| key(index)).collect();
    *indices = argsort(&keys).into_iter().map(|at| indices[at]).collect();
}

/// Sorts some indices and removes repeated ones.
pub(crate) fn sort_and_dedup(indices: &mut Vec<usize>) {
    indices.sort_unstable();
    indices.dedup();
}
