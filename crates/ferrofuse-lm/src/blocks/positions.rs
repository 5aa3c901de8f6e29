//! Learned position embeddings.

use ferrofuse::{Array, DType};
use ferrofuse_nn::{Embedding, Module};

use crate::cache::Pass;

/// A vector for each position. The runtime finds it among a model's fields, and allows no longer context than it has.
#[derive(Clone, Module)]
pub struct LearnedPositions {
    #[module(flatten)]
    table: Embedding,
    #[module(setting)]
    pub(crate) count: usize,
}

impl LearnedPositions {
    /// A table for sequences of up to `count` tokens.
    pub fn new(count: usize, width: usize, dtype: DType) -> LearnedPositions {
        LearnedPositions { table: Embedding::zeros(count, width, dtype), count }
    }

    /// The vectors of a pass's tokens, `[batch, tokens, width]`. Padding may lie past the table, and gets the last.
    pub fn forward(&self, pass: &Pass) -> Array {
        self.table.forward(&pass.positions().minimum(self.count - 1))
    }
}
