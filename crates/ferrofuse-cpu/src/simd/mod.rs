//! Vectors of `f32`, with one implementation for each instruction set.
//!
//! Inner loops are generic over [`Vector`] and are inlined into [`Vector::with_features`], which compiles them with
//! that set's target features. A vector type is only named for a set that the processor is known to have, mostly
//! through [`with_vector`].

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod bytes;
mod instruction_set;
mod macros;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;
mod prefetch;
mod vector;

pub use instruction_set::InstructionSet;
pub(crate) use instruction_set::with_vector;
pub(crate) use macros::unrolled;
pub(crate) use prefetch::{CACHE_LINE, STREAMS, prefetch};
pub(crate) use vector::{MAX_LANES, SIGN, Vector, sum_each, transpose, vectorized};
