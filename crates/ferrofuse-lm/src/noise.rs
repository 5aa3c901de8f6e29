//! Random numbers as a hash of their place: one stream for each row of a batch, in few enough ops to fuse anywhere.

use ferrofuse::{Array, DType};

/// `F32 [batch, count]` in `[0, 1)`. Each row is a function of its row of `words`, integers `[batch, 1]`, alone.
pub(crate) fn uniform(words: &[&Array], count: usize) -> Array {
    let index = words[0].device().scope(|| Array::arange(count));
    let absorb = |state: Array, word: &&Array| scramble(&(state ^ scramble(&word.astype(DType::U32))));
    let bits = words.iter().fold(scramble(&(index.astype(DType::U32) + 1)), absorb);
    (bits >> 8).astype(DType::F32) / (1 << 24) as f32
}

/// A permutation of `u32` in which each input bit flips each output bit half of the time. It is MurmurHash3's last step.
fn scramble(x: &Array) -> Array {
    let x = (x ^ (x >> 16)) * 0x85eb_ca6b_u32;
    let x = (&x ^ (&x >> 13)) * 0xc2b2_ae35_u32;
    &x ^ (&x >> 16)
}
