//! The shader of each anchor. A module plans its anchor, and the `.wgsl` files of its name hold the kernels.
//!
//! A *group* is a workgroup. A *team* is the threads of one, a power of two, that share a row or a dot product; it may
//! be smaller or larger than a subgroup. *Trips* are the iterations of a thread's loops.

pub(crate) mod attention;
mod convolution;
pub(crate) mod delta_rule;
mod linear;
pub(crate) mod map;
mod matmul;
mod matvec;
mod packed;
pub(crate) mod product;
pub(crate) mod scan;
pub(crate) mod scatter;
pub(crate) mod sort;
mod tiles;

use crate::target::THREADS;

/// The threads that a large GPU needs to be kept busy.
const BUSY_THREADS: usize = 1 << 15;

/// The most terms that a thread adds to one `f32` sum, whose rounding error then stays below 1.6e-5 of their size. A
/// longer sum is taken in chunks, and the sums of those are added.
const CHUNK_TERMS: usize = 1024;

/// The threads, a power of two within a workgroup, that share `length` elements at about `each` for a thread.
fn team_for(length: usize, each: usize) -> usize {
    length.div_ceil(each).next_power_of_two().min(THREADS)
}
