//! The generator: the Threefry-2x32 block function of Salmon et al., with 20 rounds, applied to a counter.

use crate::error::ensure;
use crate::ops::literal;
use crate::{Array, DType, Result, s};

const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
const KEY_PARITY: u32 = 0x1bd1_1bda;

/// A key, or a batch of them, that is known to be valid.
pub(super) struct Keys<'a>(&'a Array);

impl<'a> Keys<'a> {
    pub fn new(keys: &'a Array) -> Result<Keys<'a>> {
        keys.check()?;
        ensure!(keys.dtype() == DType::U32, DType, "a key is u32, not {}: make one with `random::key`", keys.dtype());
        ensure!(keys.dim(-1) == 2, Shape, "a key has the shape [2], and a batch of keys [.., 2]");
        Ok(Keys(keys))
    }

    /// The shape of the batch.
    pub fn batch(&self) -> &'a [usize] {
        &self.0.shape()[..self.0.ndim() - 1]
    }

    /// Two words for each element of `[batch.., shape..]`. The counter is its row-major position in `shape`.
    pub fn blocks(&self, shape: &[usize]) -> Result<[Array; 2]> {
        let positions = Array::positions(shape)?;
        let [high, low] = halves(&positions)?;
        let high = if positions.dtype() == DType::I32 { Array::literal(0, &[], DType::U32)? } else { high };
        self.encrypt([high, low], shape.len())
    }

    /// One random `u32` or `u64` for each element of `[batch.., shape..]`.
    pub fn words(&self, shape: &[usize], dtype: DType) -> Result<Array> {
        let [high, low] = self.blocks(shape)?;
        if dtype == DType::U32 { Ok(high ^ low) } else { Ok((high.cast(dtype)? << literal(32)) | low) }
    }

    /// Two independent results of [`Keys::words`].
    pub fn word_pairs(&self, shape: &[usize], dtype: DType) -> Result<[Array; 2]> {
        if dtype == DType::U32 {
            return self.blocks(shape);
        }
        let [first, second] = super::split(self.0);
        Ok([Keys::new(&first)?.words(shape, dtype)?, Keys::new(&second)?.words(shape, dtype)?])
    }

    /// The block for each counter. The keys broadcast against all but the `own_axes` last axes of the counters.
    pub fn encrypt(&self, counter: [Array; 2], own_axes: usize) -> Result<[Array; 2]> {
        let shape = [self.batch(), &vec![1; own_axes]].concat();
        let rows = self.0.reshaped(&[self.0.size() / 2, 2])?;
        let key = [rows.slice(s![.., 0]).reshaped(&shape)?, rows.slice(s![.., 1]).reshaped(&shape)?];
        let [first, second] = threefry(key, counter);
        Ok([first.checked()?, second.checked()?])
    }
}

/// The high and the low word of integers as `u64`, without using a type wider than their own or `u32`.
pub(super) fn halves(integers: &Array) -> Result<[Array; 2]> {
    Ok([(integers >> literal(32)).cast(DType::U32)?, integers.cast(DType::U32)?])
}

fn threefry([k0, k1]: [Array; 2], [x0, x1]: [Array; 2]) -> [Array; 2] {
    let parity = &k0 ^ &k1 ^ literal(KEY_PARITY);
    let (mut x0, mut x1) = (x0 + &k0, x1 + &k1);
    let schedule = [k0, k1, parity];
    for group in 1..=5 {
        for distance in ROTATIONS[(group - 1) % 2] {
            x0 += &x1;
            x1 = ((&x1 << literal(distance)) | (&x1 >> literal(32 - distance))) ^ &x0;
        }
        x0 += &schedule[group % 3];
        x1 += &schedule[(group + 1) % 3] + literal(group as u32);
    }
    [x0, x1]
}
