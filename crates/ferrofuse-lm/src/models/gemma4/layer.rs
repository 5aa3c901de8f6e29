//! One layer of Gemma 4.

use ferrofuse::fast::{self, AttentionOptions};
use ferrofuse::{Array, DType, shape};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use crate::Result;
use crate::architecture::Decoder;
use crate::blocks::{Activation, Experts, Mlp, ModelArgs, Rope, Sharder, merge_heads};
use crate::cache::{KeyValues, LayerCache, LayerState};
use crate::checkpoint::Config;
use crate::models::gemma3::window;

#[derive(Clone, Module)]
pub(super) struct DecoderLayer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    #[module(flatten)]
    moe: Option<Moe>,
    post_feedforward_layernorm: RmsNorm,
    #[module(flatten)]
    per_layer: Option<PerLayerInput>,
    layer_scalar: Array,
}

#[derive(Clone, Module)]
struct Attention {
    q_proj: Linear,
    q_norm: RmsNorm,
    /// Absent in a layer that shares another's KV cache.
    #[module(flatten)]
    own: Option<KeyValueProjections>,
    o_proj: Linear,
    rope: Rope,
    #[module(setting)]
    sliding_window: Option<usize>,
    #[module(setting)]
    args: ModelArgs,
}

#[derive(Clone, Module)]
struct KeyValueProjections {
    k_proj: Linear,
    k_norm: RmsNorm,
    /// Absent where the keys, before their norm and RoPE, are the values too.
    v_proj: Option<Linear>,
}

/// Experts, whose output is added to the MLP's. Each of the two has a norm of its own.
#[derive(Clone, Module)]
struct Moe {
    #[module(name = "router.proj")]
    router: Linear,
    #[module(name = "router.scale")]
    router_scale: Array,
    #[module(name = "router.per_expert_scale")]
    expert_scales: Array,
    experts: Experts,
    post_feedforward_layernorm_1: RmsNorm,
    pre_feedforward_layernorm_2: RmsNorm,
    post_feedforward_layernorm_2: RmsNorm,
    #[module(setting)]
    eps: f32,
}

/// Gates the layer's own embedding by the hidden state.
#[derive(Clone, Module)]
struct PerLayerInput {
    per_layer_input_gate: Linear,
    per_layer_projection: Linear,
    post_per_layer_input_norm: RmsNorm,
    #[module(setting)]
    activation: Activation,
}

impl DecoderLayer {
    pub fn new(
        config: &Config,
        args: &ModelArgs,
        layer: usize,
        shares_kv: bool,
        input_size: Option<usize>,
    ) -> Result<DecoderLayer> {
        let norm = || args.norm(args.hidden_size);
        let widening = if shares_kv && config.flag("use_double_wide_mlp")? { 2 } else { 1 };
        Ok(DecoderLayer {
            input_layernorm: norm(),
            self_attn: Attention::new(config, args, window(config, layer)?, shares_kv)?,
            post_attention_layernorm: norm(),
            pre_feedforward_layernorm: norm(),
            mlp: Mlp::new(args, config.size("intermediate_size")? * widening, false),
            moe: config.flag("enable_moe_block")?.then(|| Moe::new(config, args)).transpose()?,
            post_feedforward_layernorm: norm(),
            per_layer: input_size.map(|size| PerLayerInput {
                per_layer_input_gate: args.linear(args.hidden_size, size),
                per_layer_projection: args.linear(size, args.hidden_size),
                post_per_layer_input_norm: norm(),
                activation: args.hidden_act,
            }),
            layer_scalar: Array::ones(&[1], args.dtype),
        })
    }

    /// The layer's output, and the keys and values that it attended to.
    pub fn forward(
        &self,
        x: &Array,
        input: Option<&Array>,
        shared: Option<&KeyValues>,
        cache: &mut LayerCache,
    ) -> (Array, KeyValues) {
        let (attended, key_values) = self.self_attn.forward(&self.input_layernorm.forward(x), shared, cache);
        let x = x + self.post_attention_layernorm.forward(&attended);

        let mut mlp_output = self.mlp.forward(&self.pre_feedforward_layernorm.forward(&x));
        if let Some(moe) = &self.moe {
            mlp_output = moe.post_feedforward_layernorm_1.forward(&mlp_output) + moe.forward(&x);
        }
        let mut x = x + self.post_feedforward_layernorm.forward(&mlp_output);

        if let Some((per_layer, input)) = self.per_layer.as_ref().zip(input) {
            x = &x + per_layer.forward(&x, input);
        }
        (x * &self.layer_scalar, key_values)
    }

    pub fn state(&self) -> LayerState {
        let Attention { own, sliding_window: window, args, .. } = &self.self_attn;
        match own {
            Some(_) => LayerState::default().attention(args.num_key_value_heads, args.head_dim, args.head_dim, *window),
            None => LayerState::default(),
        }
    }
}

impl Attention {
    fn new(config: &Config, args: &ModelArgs, window: Option<usize>, shares_kv: bool) -> Result<Attention> {
        let (bias, keys_are_values) =
            (config.flag("attention_bias")?, config.flag("attention_k_eq_v")? && window.is_none());
        let projection = |heads: usize| Linear::zeros(args.hidden_size, heads * args.head_dim, bias, args.dtype);
        Ok(Attention {
            q_proj: projection(args.num_attention_heads),
            q_norm: args.norm(args.head_dim),
            own: (!shares_kv).then(|| KeyValueProjections {
                k_proj: projection(args.num_key_value_heads),
                k_norm: args.norm(args.head_dim),
                v_proj: (!keys_are_values).then(|| projection(args.num_key_value_heads)),
            }),
            o_proj: Linear::zeros(args.num_attention_heads * args.head_dim, args.hidden_size, bias, args.dtype),
            rope: args.rope.clone(),
            sliding_window: window,
            args: args.clone(),
        })
    }

    fn forward(&self, x: &Array, shared: Option<&KeyValues>, cache: &mut LayerCache) -> (Array, KeyValues) {
        let heads = |linear: &Linear| linear.forward(x).reshape(shape![x.dim(0), x.dim(1), -1, self.args.head_dim]);
        let q = self.rope.forward(&self.q_norm.forward(&heads(&self.q_proj)).swapaxes(1, 2), cache);
        let key_values = match &self.own {
            Some(KeyValueProjections { k_proj, k_norm, v_proj }) => {
                let keys = heads(k_proj);
                let values = v_proj.as_ref().map_or(keys.clone(), heads);
                let k = self.rope.forward(&k_norm.forward(&keys).swapaxes(1, 2), cache);
                cache.append(&k, &fast::rms_norm(&values, None, self.args.rms_norm_eps).swapaxes(1, 2))
            }
            None => shared.expect("a layer without keys has a source").clone(),
        };
        let attended =
            cache.attend_to(&q, &key_values, &AttentionOptions::new().causal().window(self.sliding_window).scale(1.0));
        (self.o_proj.forward(&merge_heads(&attended)), key_values)
    }
}

/// Layers that share a KV cache must keep the same heads, however each is quantised.
pub(super) fn shard(decoder: &mut Decoder, sharder: &mut Sharder) {
    let alignment =
        decoder.find::<Attention>().iter().map(|(_, each)| each.o_proj.input_alignment()).fold(1, usize::max);
    decoder.shard_each(sharder, |Attention { q_proj, own, o_proj, args, .. }, sharder| {
        let (queries, keys) =
            sharder.heads(args.num_attention_heads, args.num_key_value_heads, args.head_dim, alignment);
        queries.keep_outputs(q_proj);
        if let Some(KeyValueProjections { k_proj, v_proj, .. }) = own {
            keys.keep_outputs(k_proj);
            if let Some(v_proj) = v_proj {
                keys.keep_outputs(v_proj);
            }
        }
        queries.keep_inputs(o_proj);
        (args.num_attention_heads, args.num_key_value_heads) = (queries.count(), keys.count());
    });
}

impl Moe {
    fn new(config: &Config, args: &ModelArgs) -> Result<Moe> {
        let experts = Experts::new(config, args, "top_k_experts")?;
        Ok(Moe {
            router: args.linear(args.hidden_size, experts.num_experts()),
            router_scale: Array::ones(&[args.hidden_size], args.dtype),
            expert_scales: Array::ones(&[experts.num_experts()], args.dtype),
            experts,
            post_feedforward_layernorm_1: args.norm(args.hidden_size),
            pre_feedforward_layernorm_2: args.norm(args.hidden_size),
            post_feedforward_layernorm_2: args.norm(args.hidden_size),
            eps: args.rms_norm_eps,
        })
    }

    fn forward(&self, x: &Array) -> Array {
        let scale = self.router_scale.astype(DType::F32) * (x.dim(-1) as f64).powf(-0.5);
        let (indices, weights) = self.experts.route(&self.router.forward(&fast::rms_norm(x, &scale, self.eps)), true);
        let weights = weights * self.expert_scales.take(&indices, 0).astype(DType::F32);
        let routed = self.experts.forward(&self.pre_feedforward_layernorm_2.forward(x), &indices, &weights);
        self.post_feedforward_layernorm_2.forward(&routed)
    }
}

impl PerLayerInput {
    fn forward(&self, x: &Array, input: &Array) -> Array {
        let gated = self.activation.apply(&self.per_layer_input_gate.forward(x)) * input;
        self.post_per_layer_input_norm.forward(&self.per_layer_projection.forward(&gated))
    }
}
