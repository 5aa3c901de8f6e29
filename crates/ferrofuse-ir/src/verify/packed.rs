//! The rules of packed weights.

use super::{Checked, Verifier, product_type, unit_last_stride};
use crate::{DType, Dims, Factor, PackedMatmul, Packing, Tensor};

impl Verifier<'_> {
    pub(super) fn packed_matmul(&self, op: &PackedMatmul) -> Checked {
        let dtype = self.view("lhs", &op.lhs)?;
        product_type(dtype)?;
        unit_last_stride("lhs", &op.lhs)?;
        let ranks = [&op.lhs, &op.matrix].map(|tensor| tensor.layout.shape.len());
        let ranked = if op.choice.is_some() { ranks[0] >= 2 && ranks[1] == 3 } else { ranks == [2, 2] };
        ensure!(ranked, "lhs has {} axes and the matrix {}", ranks[0], ranks[1]);
        let [rows, depth, width] = op.sizes();
        self.packed(&op.matrix, &op.packing, depth)?;
        let batch = &op.lhs.layout.shape[..ranks[0] - 2];
        if let Some(choice) = &op.choice {
            self.shaped("choice", choice, DType::I32, batch)?;
        }
        self.output("out", op.out, dtype, &[batch, &[rows, width]].concat())
    }

    /// Checks that `words`, of at least one axis, and what lies beside it hold rows of `depth` numbers.
    pub(super) fn packed(&self, words: &Tensor, Packing { format, beside }: &Packing, depth: usize) -> Checked {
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
        ensure!(beside.len() == format.arrays_beside(), "{} tensors lie beside {format}", beside.len());
        beside.iter().zip(format.block().factors_beside()).try_for_each(|(tensor, factor)| {
            if factor == Factor::BesideE8M0 {
                return whole("a scale", tensor, DType::U8, blocks, 1);
            }
            let dtype = self.param(beside[0].param)?.dtype;
            product_type(dtype)?;
            whole("a scale or bias", tensor, dtype, factor.per_row(blocks), 1)
        })
    }
}
