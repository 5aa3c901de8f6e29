//! Random numbers as pure functions of a key.
//!
//! A key is a `u32` array of shape `[2]`. The same key always gives the same numbers, so use each key once, and get new
//! ones from [`split`] or [`fold_in`]. The generator is made of integer ops, so it fuses with the work around it, and
//! bits, uniforms, integers and permutations are the same on every device.
//!
//! Every function also takes a batch of keys, `[batch.., 2]`. Each of them gives what it would give alone, and the
//! batch axes lead the result.
//!
//! ```
//! use ferrofuse::{DType, random};
//!
//! let [first, second] = random::split(&random::key(7));
//! let weights = random::normal(&first, &[4, 3], DType::F32) * 0.02;
//! let rolls = random::randint(&random::split_many(&second, 5), &[10], 1..7);
//! assert_eq!((weights.shape(), rolls.shape()), (&[4, 3][..], &[5, 10][..]));
//! ```

mod continuous;
mod discrete;
mod keys;
mod threefry;

pub use continuous::{gumbel, normal, uniform};
pub use discrete::{bernoulli, bits, categorical, permutation, randint};
pub use keys::{fold_in, key, split, split_many};
