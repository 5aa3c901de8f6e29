//! Causal grouped-query attention (GQA) with rotary positions (RoPE).

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, s, shape};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::{ModelArgs, Rope, Sharder};
use crate::cache::{LayerCache, LayerState};

/// Self-attention. Set the fields that differ from Llama's, and end with `..Attention::new(..)`.
#[derive(Clone, Module)]
pub struct Attention {
    /// The query projection.
    pub q_proj: Linear,
    /// The key projection.
    pub k_proj: Linear,
    /// The value projection.
    pub v_proj: Linear,
    /// The output projection.
    pub o_proj: Linear,
    /// Normalises each head's query before RoPE.
    pub q_norm: Option<RmsNorm>,
    /// The same for keys.
    pub k_norm: Option<RmsNorm>,
    /// Projects the input to one sigmoid gate for each head's output.
    pub g_proj: Option<Linear>,
    /// Attention sinks: a learned logit for each head, which joins the softmax but has no value.
    pub sinks: Option<Array>,
    /// The RoPE of queries and keys.
    pub rope: Rope,
    /// Whether each head of `q_proj` is followed by as many channels that gate its output, as in Qwen3.5.
    #[module(setting)]
    pub attn_output_gate: bool,
    /// How many of the latest tokens a query attends to, itself included, if not all.
    #[module(setting)]
    pub sliding_window: Option<usize>,
    /// The scale of the scores, if it is not `1 / sqrt(head_dim)`.
    #[module(setting)]
    pub scale: Option<f32>,
    /// Scales each query by its position, as Llama 4 and Ministral 3 do.
    #[module(setting)]
    pub query_scaling: Option<QueryScaling>,
    /// The numbers of heads, and their size.
    #[module(setting)]
    pub args: ModelArgs,
}

/// Multiplies a query by `1 + beta · ln(1 + ⌊position / original_max_position_embeddings⌋)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    /// The config's `llama_4_scaling_beta`.
    pub beta: f32,
    /// The context that the model was first trained with, within which queries are not scaled.
    pub original_max_position_embeddings: usize,
}

impl Attention {
    /// Llama's attention, with or without a bias in all four projections.
    pub fn new(args: &ModelArgs, bias: bool) -> Attention {
        let linear = |inputs, outputs| Linear::zeros(inputs, outputs, bias, args.dtype);
        Attention {
            q_proj: linear(args.hidden_size, args.num_attention_heads * args.head_dim),
            k_proj: linear(args.hidden_size, args.num_key_value_heads * args.head_dim),
            v_proj: linear(args.hidden_size, args.num_key_value_heads * args.head_dim),
            o_proj: linear(args.num_attention_heads * args.head_dim, args.hidden_size),
            q_norm: None,
            k_norm: None,
            g_proj: None,
            sinks: None,
            rope: args.rope.clone(),
            attn_output_gate: false,
            sliding_window: None,
            scale: None,
            query_scaling: None,
            args: args.clone(),
        }
    }

    /// Adds QK-norm: an RMS norm of each head's query and key.
    pub fn with_qk_norm(self) -> Attention {
        let norm = Some(self.args.norm(self.args.head_dim));
        Attention { q_norm: norm.clone(), k_norm: norm, ..self }
    }

    /// From `[batch, tokens, hidden_size]` to the same.
    pub fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let mut options = AttentionOptions::new().causal().window(self.sliding_window);
        if let Some(scale) = self.scale {
            options = options.scale(scale);
        }
        if let Some(sinks) = &self.sinks {
            options = options.sinks(sinks);
        }
        self.forward_with(x, cache, &|cache, [q, k, v]| cache.attend(q, k, v, &options))
    }

    /// Like [`Attention::forward`], with `attend` in place of the attention op. That gets the queries, keys and values,
    /// and must apply any scale, window or sinks itself.
    pub fn forward_with(
        &self,
        x: &Array,
        cache: &mut LayerCache,
        attend: &dyn Fn(&mut LayerCache, [&Array; 3]) -> Array,
    ) -> Array {
        let ModelArgs { num_attention_heads: heads, num_key_value_heads: kv_heads, head_dim, .. } = self.args;
        let (batch, tokens) = (x.dim(0), x.dim(1));
        let project = |linear: &Linear, heads: usize| linear.forward(x).reshape(shape![batch, tokens, heads, -1]);
        let rotate = |x: Array, norm: &Option<RmsNorm>| {
            let x = norm.as_ref().map_or(x.clone(), |norm| norm.forward(&x));
            self.rope.forward(&x.swapaxes(1, 2), cache)
        };

        let queries = project(&self.q_proj, heads);
        let mut q = rotate(queries.slice(s![.., .., .., ..head_dim]), &self.q_norm);
        if let Some(QueryScaling { beta, original_max_position_embeddings: period }) = self.query_scaling {
            let factor = (cache.positions().floor_divide(period) + 1).astype(DType::F32).log() * beta + 1.0;
            q *= factor.astype(x.dtype()).expand_dims(1).expand_dims(3);
        }
        let k = rotate(project(&self.k_proj, kv_heads), &self.k_norm);
        let v = project(&self.v_proj, kv_heads).swapaxes(1, 2);

        let mut attended = attend(cache, [&q, &k, &v]).swapaxes(1, 2);
        if self.attn_output_gate {
            attended *= queries.slice(s![.., .., .., head_dim..]).sigmoid();
        }
        if let Some(gate) = &self.g_proj {
            attended *= gate.forward(x).sigmoid().expand_dims(3);
        }
        self.o_proj.forward(&attended.reshape(shape![batch, tokens, -1]))
    }

    /// Keeps this rank's heads, for tensor parallelism.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let ModelArgs { num_attention_heads: heads, num_key_value_heads: kv_heads, head_dim, .. } = self.args;
        let (queries, keys) = sharder.heads(heads, kv_heads, head_dim, self.o_proj.input_alignment());
        queries.keep_outputs(&mut self.q_proj);
        if let Some(g_proj) = &mut self.g_proj {
            queries.keep_outputs(g_proj);
        }
        keys.keep_outputs(&mut self.k_proj);
        keys.keep_outputs(&mut self.v_proj);
        if let Some(sinks) = &mut self.sinks {
            queries.keep_rows(sinks);
        }
        queries.keep_inputs(&mut self.o_proj);
        (self.args.num_attention_heads, self.args.num_key_value_heads) = (queries.count(), keys.count());
    }

    /// Its KV cache.
    pub fn state(&self) -> LayerState {
        let ModelArgs { num_key_value_heads, head_dim, .. } = self.args;
        LayerState::default().attention(num_key_value_heads, head_dim, head_dim, self.sliding_window)
    }
}

/// From `[batch, tokens, heads × head_dim]` to `[batch, heads, tokens, head_dim]`.
pub fn split_heads(x: &Array, head_dim: usize) -> Array {
    x.reshape(shape![x.dim(0), x.dim(1), -1, head_dim]).swapaxes(1, 2)
}

/// The inverse of [`split_heads`].
pub fn merge_heads(x: &Array) -> Array {
    x.swapaxes(1, 2).reshape(shape![x.dim(0), x.dim(2), -1])
}
