//! Causal grouped-query attention (GQA) with rotary positions (RoPE).

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, s, shape};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::{Rope, Sharder, Sizes};
use crate::cache::{LayerCache, LayerState};

/// Self-attention. Give the fields that differ from Llama's, and then `..Attention::new(..)`.
#[derive(Clone, Module)]
pub struct Attention {
    /// Makes the queries.
    pub q_proj: Linear,
    /// Makes the keys.
    pub k_proj: Linear,
    /// Makes the values.
    pub v_proj: Linear,
    /// Mixes the heads' outputs.
    pub o_proj: Linear,
    /// Normalises each head's query before it is rotated.
    pub q_norm: Option<RmsNorm>,
    /// The same for keys.
    pub k_norm: Option<RmsNorm>,
    /// Makes one gate for each head's output.
    pub g_proj: Option<Linear>,
    /// A learned score for each head, which takes a share of its softmax.
    pub sinks: Option<Array>,
    /// Rotates both.
    pub rope: Rope,
    /// Whether each head of `q_proj` is followed by a gate for that head's output.
    #[module(setting)]
    pub gated: bool,
    /// How many tokens each one sees, itself included, if not all before it.
    #[module(setting)]
    pub window: Option<usize>,
    /// What the scores are multiplied by, if not by one over the root of the head size.
    #[module(setting)]
    pub scale: Option<f32>,
    /// `(beta, period)`, if a query is multiplied by `1 + beta · ln(1 + ⌊position / period⌋)`.
    #[module(setting)]
    pub query_growth: Option<(f32, usize)>,
    /// The numbers of heads, and their size.
    #[module(setting)]
    pub sizes: Sizes,
}

impl Attention {
    /// Llama's attention, with or without a bias in all four projections.
    pub fn new(sizes: &Sizes, bias: bool) -> Attention {
        let linear = |inputs, outputs| Linear::zeros(inputs, outputs, bias, sizes.dtype);
        Attention {
            q_proj: linear(sizes.width, sizes.heads * sizes.head_size),
            k_proj: linear(sizes.width, sizes.kv_heads * sizes.head_size),
            v_proj: linear(sizes.width, sizes.kv_heads * sizes.head_size),
            o_proj: linear(sizes.heads * sizes.head_size, sizes.width),
            q_norm: None,
            k_norm: None,
            g_proj: None,
            sinks: None,
            rope: sizes.rope.clone(),
            gated: false,
            window: None,
            scale: None,
            query_growth: None,
            sizes: sizes.clone(),
        }
    }

    /// The same, with each head's query and key normalised.
    pub fn with_head_norms(self) -> Attention {
        let norm = Some(self.sizes.norm(self.sizes.head_size));
        Attention { q_norm: norm.clone(), k_norm: norm, ..self }
    }

    /// From `[batch, tokens, width]` to the same.
    pub fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let options = AttentionOptions::new().causal().window(self.window);
        let options = self.scale.into_iter().fold(options, AttentionOptions::scale);
        let options = self.sinks.iter().fold(options, AttentionOptions::sinks);
        self.forward_by(x, cache, |cache, [q, k, v]| cache.attend(q, k, v, &options))
    }

    /// The same, with another way to attend. It gets queries, keys and values, and sees to any scale, window or sinks.
    pub fn forward_by(
        &self,
        x: &Array,
        cache: &mut LayerCache,
        attend: impl FnOnce(&mut LayerCache, [&Array; 3]) -> Array,
    ) -> Array {
        let Sizes { heads, kv_heads, head_size, .. } = self.sizes;
        let (batch, tokens) = (x.dim(0), x.dim(1));
        let project = |linear: &Linear, heads: usize| linear.forward(x).reshape(shape![batch, tokens, heads, -1]);
        let rotate = |x: Array, norm: &Option<RmsNorm>| {
            let x = norm.as_ref().map_or(x.clone(), |norm| norm.forward(&x));
            self.rope.forward(&x.swapaxes(1, 2), cache)
        };

        let queries = project(&self.q_proj, heads);
        let mut q = rotate(queries.slice(s![.., .., .., ..head_size]), &self.q_norm);
        if let Some((beta, period)) = self.query_growth {
            let growth = (cache.positions().floor_divide(period) + 1).astype(DType::F32).log() * beta + 1.0;
            q *= growth.astype(x.dtype()).expand_dims(1).expand_dims(3);
        }
        let k = rotate(project(&self.k_proj, kv_heads), &self.k_norm);
        let v = project(&self.v_proj, kv_heads).swapaxes(1, 2);

        let mut mixed = attend(cache, [&q, &k, &v]).swapaxes(1, 2);
        if self.gated {
            mixed *= queries.slice(s![.., .., .., head_size..]).sigmoid();
        }
        if let Some(gate) = &self.g_proj {
            mixed *= gate.forward(x).sigmoid().expand_dims(3);
        }
        self.o_proj.forward(&mixed.reshape(shape![batch, tokens, -1]))
    }

    /// Keeps one rank's heads.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let Sizes { heads, kv_heads, head_size, .. } = self.sizes;
        let (queries, keys) = sharder.heads(heads, kv_heads, head_size, self.o_proj.input_alignment());
        [&mut self.q_proj].into_iter().chain(&mut self.g_proj).for_each(|layer| queries.keep_outputs(layer));
        [&mut self.k_proj, &mut self.v_proj].into_iter().for_each(|layer| keys.keep_outputs(layer));
        self.sinks.iter_mut().for_each(|sinks| queries.keep_rows(sinks));
        queries.keep_inputs(&mut self.o_proj);
        (self.sizes.heads, self.sizes.kv_heads) = (queries.count(), keys.count());
    }

    /// Its KV cache.
    pub fn state(&self) -> LayerState {
        let Sizes { kv_heads, head_size, .. } = self.sizes;
        LayerState::default().attention(kv_heads, head_size, head_size, self.window)
    }
}

/// From `[batch, tokens, heads × head_size]` to `[batch, heads, tokens, head_size]`.
pub fn split_heads(x: &Array, head_size: usize) -> Array {
    x.reshape(shape![x.dim(0), x.dim(1), -1, head_size]).swapaxes(1, 2)
}

/// The inverse of [`split_heads`].
pub fn join_heads(x: &Array) -> Array {
    x.swapaxes(1, 2).reshape(shape![x.dim(0), x.dim(2), -1])
}
