//! Per-layer embeddings (PLE): vectors of each token's last few tokens, from a hashed table on the host.

use ferrofuse::{Array, DType, s, shape, stack, r#where};
use ferrofuse_nn::{Linear, Module};

use super::streams::StreamNorm;
use crate::blocks::{Activation, HostTable, MAX_TAPS, ModelArgs};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::Config;
use crate::{Error, Result};

/// Up to this, `f32` holds each token id exactly.
const MAX_VOCABULARY: usize = 1 << 24;
const MAX_HEADS: usize = 1 << 10;
const MAX_EMBEDDING: usize = 1 << 20;

/// Finds the tokens before each token. All layers with a table share the result.
#[derive(Clone, Copy, Debug)]
pub(super) struct History {
    /// The tokens of the longest n-gram.
    length: usize,
    /// The token that ends a text, and that stands for all before a text's start.
    end: u32,
}

/// Adds the embeddings of a token's n-grams to each stream, gated by their similarity to it.
#[derive(Clone, Module)]
pub(super) struct PerLayerEmbedding {
    pub ple_embedding: NgramEmbedding,
    key_proj: Linear,
    value_proj: Linear,
    norm_key: StreamNorm,
    norm_query: StreamNorm,
    norm_conv: StreamNorm,
    /// `[channels, 1, taps]`.
    #[module(name = "conv1d.weight")]
    conv_weight: Array,
    #[module(setting)]
    dilation: usize,
}

/// Several heads for each length of n-gram, each with its own range of a table's rows. All arrays are `I64`.
#[derive(Clone, Module)]
pub(super) struct NgramEmbedding {
    /// One for each token of the longest n-gram, the latest first.
    layer_multipliers: Array,
    ngram_heads_vocab_sizes: Array,
    ngram_heads_offsets: Array,
    ngram_embedding: HostTable,
}

impl History {
    pub fn read(config: &Config) -> Result<History> {
        config.size_up_to("vocab_size", MAX_VOCABULARY)?;
        let length = config.size_up_to("ngram_size", MAX_TAPS)?;
        if length < 2 {
            return Err(Error::config("ngram_size", "is 1, but must be at least 2"));
        }
        let end = config.token_ids("eos_token_id")?.first().copied();
        let end = end.ok_or_else(|| Error::config("eos_token_id", "is missing, and n-grams need it"))?;
        Ok(History { length, end })
    }

    /// For each distance from 0 on, the token that far back: `I64 [batch, tokens]`.
    pub fn forward(&self, tokens: &Array, cache: &mut LayerCache) -> Vec<Array> {
        // Channel `c` of this convolution delays by `c` tokens. Ids count from 1, as zeros precede a sequence.
        let taps = tokens.device().scope(|| Array::arange(self.length));
        let delays = (taps.expand_dims(1) + &taps).equal(self.length - 1).astype(DType::F32);
        let ids = (tokens.astype(DType::F32) + 1.0).expand_dims(2);
        let delayed = cache.convolve(&ids.broadcast_to(&[tokens.dim(0), tokens.dim(1), self.length]), &delays);
        let mut history = vec![tokens.astype(DType::I64)];
        for distance in 1..self.length {
            let token = delayed.slice(s![.., .., distance]).astype(DType::I64) - 1;
            let mut is_outside = token.less(0);
            if distance > 1 {
                is_outside |= history[distance - 1].equal(self.end);
            }
            history.push(r#where(&is_outside, self.end, token));
        }
        history
    }

    pub fn state(&self) -> LayerState {
        LayerState::default().convolution(self.length, self.length).in_f32()
    }
}

impl NgramEmbedding {
    /// From what [`History::forward`] gives to `[batch, tokens, size]`.
    pub fn forward(&self, history: &[Array]) -> Array {
        let term = |distance: usize| &history[distance] * self.layer_multipliers.slice(s![distance]);
        // One hash for each length of n-gram from 2 on, each of which extends the one before.
        let (mut hash, mut hashes) = (term(0), Vec::new());
        for distance in 1..history.len() {
            hash ^= term(distance);
            hashes.push(hash.clone());
        }
        let hashes = stack(&hashes, 2).expand_dims(3);
        let by_length = |heads: &Array| heads.reshape(shape![history.len() - 1, -1]);
        let rows = hashes % by_length(&self.ngram_heads_vocab_sizes) + by_length(&self.ngram_heads_offsets);
        self.ngram_embedding.forward(&rows.astype(DType::I32)).reshape(shape![rows.dim(0), rows.dim(1), -1])
    }
}

impl PerLayerEmbedding {
    pub fn new(config: &Config, args: &ModelArgs, streams: usize, history: History) -> Result<PerLayerEmbedding> {
        let heads = (history.length - 1) * config.size_up_to("heads_per_ngram", MAX_HEADS)?;
        let size = config.size_up_to("ple_embed_dim", MAX_EMBEDDING)?;
        if !size.is_multiple_of(heads) {
            return Err(Error::config("ple_embed_dim", format!("is {size}, which {heads} heads do not divide")));
        }
        let taps = config.size_up_to("ple_conv_kernel_size", (MAX_TAPS - 1) / history.length + 1)?;
        let (norm, channels) = (StreamNorm::new(args, streams), streams * args.hidden_size);
        Ok(PerLayerEmbedding {
            ple_embedding: NgramEmbedding {
                layer_multipliers: Array::ones(&[history.length], DType::I64),
                ngram_heads_vocab_sizes: Array::ones(&[heads], DType::I64),
                ngram_heads_offsets: Array::zeros(&[heads], DType::I64),
                ngram_embedding: HostTable::new(size / heads, args.dtype, config.size("split_ngram_parts")?),
            },
            key_proj: args.linear(size, channels),
            value_proj: args.linear(size, args.hidden_size),
            norm_key: norm.clone(),
            norm_query: norm.clone(),
            norm_conv: norm,
            conv_weight: Array::zeros(&[channels, 1, taps], args.dtype),
            dilation: history.length,
        })
    }

    /// The streams, with what the tokens' `embedded` n-grams add to them.
    pub fn forward(&self, streams: &Array, embedded: &Array, cache: &mut LayerCache) -> Array {
        let (keys, value) =
            (self.norm_key.forward(&self.key_proj.forward(embedded)), self.value_proj.forward(embedded));
        let products = self.norm_key.split_streams(&(keys * self.norm_query.forward(streams)));
        let scores = products.sum_keepdims(-1) / (value.dim(2) as f32).sqrt();
        let gates = (scores.abs().maximum(1e-6).sqrt() * scores.sign()).sigmoid();
        let gated = (gates * value.expand_dims(2)).reshape(streams.shape());
        let filtered = cache.convolve(&self.norm_conv.forward(&gated), &self.dilated_weight());
        streams + (gated + Activation::Silu.apply(&filtered))
    }

    /// `[channels, taps]`, with zeros between the taps that are stored.
    fn dilated_weight(&self) -> Array {
        let taps = self.conv_weight.device().scope(|| Array::arange(self.span()));
        let repeated = self.conv_weight.squeeze(1).take(&taps.floor_divide(self.dilation), 1);
        r#where(&(taps % self.dilation).equal(0), repeated, 0.0)
    }

    /// The inputs from the first tap to the last.
    fn span(&self) -> usize {
        (self.conv_weight.dim(2) - 1) * self.dilation + 1
    }

    pub fn state(&self) -> LayerState {
        LayerState::default().convolution(self.span(), self.conv_weight.dim(0))
    }
}
