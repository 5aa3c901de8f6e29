//! The indexer, which chooses the blocks of tokens that each query attends to.

use ferrofuse::{Array, DType, fast, s};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use crate::blocks::{MAX_TAPS, ModelArgs, Rope, split_heads};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::{Config, MAX_HEAD_DIM};
use crate::{Error, Result};

/// Scores blocks of tokens by the mean of their keys.
#[derive(Clone, Module)]
pub(super) struct Indexer {
    index_qk_proj: Linear,
    q_layernorm: RmsNorm,
    k_layernorm: RmsNorm,
    rope: Rope,
    #[module(setting)]
    size: usize,
    /// The tokens in a block.
    #[module(setting)]
    pub block: usize,
    /// How many blocks a query gets.
    #[module(setting)]
    count: usize,
}

impl Indexer {
    pub fn new(config: &Config, args: &ModelArgs) -> Result<Indexer> {
        let (size, block) = (
            config.size_up_to("indexer_head_dim", MAX_HEAD_DIM)?,
            config.size_up_to("indexer_compress_ratio", MAX_TAPS)?,
        );
        if size < args.rope.0.dims() {
            return Err(Error::config("indexer_head_dim", "is less than the channels that are rotated"));
        }
        if args.rope.0.length_class(i32::MAX as usize) > 0 {
            return Err(Error::config(
                "rope_type",
                "changes with the length, which this family's indexer cannot follow",
            ));
        }
        let heads = config.size("indexer_n_heads")? + config.size_up_to("indexer_kv_heads", 1)?;
        Ok(Indexer {
            index_qk_proj: args.linear(args.hidden_size, heads * size),
            q_layernorm: args.norm(size),
            k_layernorm: args.norm(size),
            rope: args.rope.clone(),
            size,
            block,
            count: config.size("indexer_budget")? / config.divisor("indexer_compress_ratio", "indexer_budget")?,
        })
    }

    /// Each token keeps the key of the block that would end with it, rotated by that block's first position.
    pub fn forward(&self, x: &Array, block_starts: &Array, cache: &mut LayerCache) -> Array {
        let projected = self.index_qk_proj.forward(x);
        let queries = projected.dim(2) - self.size;
        let q = self.q_layernorm.forward(&split_heads(&projected.slice(s![.., .., ..queries]), self.size));
        let mean = x.device().scope(|| Array::ones(&[self.size, self.block], DType::F32)) / self.block as f32;
        let k = self.k_layernorm.forward(&cache.convolve(&projected.slice(s![.., .., queries..]), &mean));
        let k = fast::rope(&k.expand_dims(1), block_starts, &self.rope.0);
        let q = self.rope.forward(&q, cache);
        cache.choose_blocks(&q, &k, self.block, self.count)
    }

    pub fn state(&self) -> LayerState {
        LayerState::default()
            .attention(1, self.size, self.size, None)
            .keys_as_values()
            .unquantized()
            .convolution(self.block, self.size)
    }
}
