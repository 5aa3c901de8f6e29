//! The rules of packed weights.

use super::{Checked, Verifier, product_type};
use crate::{Block, DType, Dims, Factor, Packing, Tensor};

impl Verifier<'_> {
    /// Checks that `words`, of at least one axis, and its external scales and biases hold rows of `depth` numbers.
    pub(super) fn packed(
        &self,
        words: &Tensor,
        Packing { format, scales_and_biases: external }: &Packing,
        depth: usize,
    ) -> Checked {
        ensure!(format.exists(), "there is no format of {format}");
        ensure!(depth.is_multiple_of(format.block_values()), "a row of {depth} is not whole blocks of {format}");
        let (blocks, rows) = (depth / format.block_values(), &words.layout.shape[..words.layout.shape.len() - 1]);
        let whole = |name: &str, tensor: &Tensor, dtype: DType, blocks: usize, each: usize| -> Checked {
            self.shaped(name, tensor, dtype, &rows.iter().copied().chain([blocks * each]).collect::<Dims>())?;
            ensure!(!self.params[tensor.param].local, "{name} is local");
            ensure!(tensor.layout.is_contiguous(), "{name} is not contiguous");
            ensure!(tensor.layout.offset % each as i64 == 0, "{name} starts inside a block");
            Ok(())
        };
        whole("a packed matrix", words, format.word(), blocks, format.block_words())?;
        ensure!(external.len() == format.external_arrays(), "{format} is given {} external tensors", external.len());
        external.iter().zip(Block::of(*format).external_factors()).try_for_each(|(tensor, factor)| {
            if factor == Factor::ExternalE8M0 {
                return whole("a scale", tensor, DType::U8, blocks, 1);
            }
            let dtype = self.param(external[0].param)?.dtype;
            product_type(dtype)?;
            whole("a scale or bias", tensor, dtype, factor.per_row(blocks), 1)
        })
    }
}
