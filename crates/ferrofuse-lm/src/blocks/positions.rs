//! Learned position embeddings.

use ferrofuse::{Array, DType};
use ferrofuse_nn::{Embedding, Module};

use crate::cache::Pass;

/// An embedding for each position. The runtime finds it among a model's fields, and limits the context to its size.
#[derive(Clone, Module)]
pub struct LearnedPositions {
    #[module(flatten)]
    table: Embedding,
    #[module(setting)]
    pub(crate) max_positions: usize,
}

impl LearnedPositions {
    /// A table for sequences of up to `max_positions` tokens.
    pub fn new(max_positions: usize, hidden_size: usize, dtype: DType) -> LearnedPositions {
        LearnedPositions { table: Embedding::zeros(max_positions, hidden_size, dtype), max_positions }
    }

    /// The vectors of a pass's tokens, `[batch, tokens, hidden_size]`. Padding beyond the table gets its last row.
    pub fn forward(&self, pass: &Pass) -> Array {
        self.table.forward(&pass.positions().minimum(self.max_positions - 1))
    }
}
