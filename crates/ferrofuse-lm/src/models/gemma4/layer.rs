//! One layer of Gemma 4.

use ferrofuse::fast::{self, AttentionOptions};
use ferrofuse::{Array, DType, shape};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use crate::Result;
use crate::architecture::Decoder;
use crate::blocks::{Activation, Experts, Mlp, Rope, Sharder, Sizes, join_heads};
use crate::cache::{KeyValues, LayerCache, LayerState};
use crate::checkpoint::Config;
use crate::models::gemma3::window;

#[derive(Clone, Module)]
pub(super) struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    #[module(flatten)]
    mixture: Option<Mixture>,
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
    window: Option<usize>,
    #[module(setting)]
    sizes: Sizes,
}

#[derive(Clone, Module)]
struct KeyValueProjections {
    k_proj: Linear,
    k_norm: RmsNorm,
    /// Absent where the keys, before their norm and rotation, are the values too.
    v_proj: Option<Linear>,
}

/// Experts, whose output is added to the MLP's. Each of the two has a norm of its own.
#[derive(Clone, Module)]
struct Mixture {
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

impl Block {
    pub fn new(
        config: &Config,
        sizes: &Sizes,
        layer: usize,
        shares_kv: bool,
        input_size: Option<usize>,
    ) -> Result<Block> {
        let norm = || sizes.norm(sizes.width);
        let widening = if shares_kv && config.flag("use_double_wide_mlp")? { 2 } else { 1 };
        Ok(Block {
            input_layernorm: norm(),
            self_attn: Attention::new(config, sizes, window(config, layer)?, shares_kv)?,
            post_attention_layernorm: norm(),
            pre_feedforward_layernorm: norm(),
            mlp: Mlp::new(sizes, config.size("intermediate_size")? * widening, false),
            mixture: config.flag("enable_moe_block")?.then(|| Mixture::new(config, sizes)).transpose()?,
            post_feedforward_layernorm: norm(),
            per_layer: input_size.map(|size| PerLayerInput {
                per_layer_input_gate: sizes.linear(sizes.width, size),
                per_layer_projection: sizes.linear(size, sizes.width),
                post_per_layer_input_norm: norm(),
                activation: sizes.activation,
            }),
            layer_scalar: Array::ones(&[1], sizes.dtype),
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
        let (mixed, key_values) = self.self_attn.forward(&self.input_layernorm.forward(x), shared, cache);
        let x = x + self.post_attention_layernorm.forward(&mixed);

        let mut fed = self.mlp.forward(&self.pre_feedforward_layernorm.forward(&x));
        if let Some(mixture) = &self.mixture {
            fed = mixture.post_feedforward_layernorm_1.forward(&fed) + mixture.forward(&x);
        }
        let mut x = x + self.post_feedforward_layernorm.forward(&fed);

        if let Some((per_layer, input)) = self.per_layer.as_ref().zip(input) {
            x = &x + per_layer.forward(&x, input);
        }
        (x * &self.layer_scalar, key_values)
    }

    pub fn state(&self) -> LayerState {
        let Attention { own, window, sizes, .. } = &self.self_attn;
        match own {
            Some(_) => LayerState::default().attention(sizes.kv_heads, sizes.head_size, sizes.head_size, *window),
            None => LayerState::default(),
        }
    }
}

impl Attention {
    fn new(config: &Config, sizes: &Sizes, window: Option<usize>, shares_kv: bool) -> Result<Attention> {
        let (bias, keys_are_values) =
            (config.flag("attention_bias")?, config.flag("attention_k_eq_v")? && window.is_none());
        let projection = |heads: usize| Linear::zeros(sizes.width, heads * sizes.head_size, bias, sizes.dtype);
        Ok(Attention {
            q_proj: projection(sizes.heads),
            q_norm: sizes.norm(sizes.head_size),
            own: (!shares_kv).then(|| KeyValueProjections {
                k_proj: projection(sizes.kv_heads),
                k_norm: sizes.norm(sizes.head_size),
                v_proj: (!keys_are_values).then(|| projection(sizes.kv_heads)),
            }),
            o_proj: Linear::zeros(sizes.heads * sizes.head_size, sizes.width, bias, sizes.dtype),
            rope: sizes.rope.clone(),
            window,
            sizes: sizes.clone(),
        })
    }

    fn forward(&self, x: &Array, shared: Option<&KeyValues>, cache: &mut LayerCache) -> (Array, KeyValues) {
        let heads = |linear: &Linear| linear.forward(x).reshape(shape![x.dim(0), x.dim(1), -1, self.sizes.head_size]);
        let q = self.rope.forward(&self.q_norm.forward(&heads(&self.q_proj)).swapaxes(1, 2), cache);
        let key_values = match &self.own {
            Some(KeyValueProjections { k_proj, k_norm, v_proj }) => {
                let keys = heads(k_proj);
                let values = v_proj.as_ref().map_or(keys.clone(), heads);
                let k = self.rope.forward(&k_norm.forward(&keys).swapaxes(1, 2), cache);
                cache.append(&k, &fast::rms_norm(&values, None, self.sizes.eps).swapaxes(1, 2))
            }
            None => shared.expect("a layer without keys has a source").clone(),
        };
        let mixed = cache.attend_to(&q, &key_values, &AttentionOptions::new().causal().window(self.window).scale(1.0));
        (self.o_proj.forward(&join_heads(&mixed)), key_values)
    }
}

/// Layers that share a KV cache must keep the same heads, however each is quantised.
pub(super) fn shard(decoder: &mut Decoder, sharder: &mut Sharder) {
    let granule = decoder.find::<Attention>().iter().map(|(_, each)| each.o_proj.input_alignment()).fold(1, usize::max);
    decoder.shard_each(sharder, |Attention { q_proj, own, o_proj, sizes, .. }, sharder| {
        let (queries, keys) = sharder.heads(sizes.heads, sizes.kv_heads, sizes.head_size, granule);
        queries.keep_outputs(q_proj);
        for KeyValueProjections { k_proj, v_proj, .. } in own.iter_mut() {
            [k_proj].into_iter().chain(v_proj).for_each(|layer| keys.keep_outputs(layer));
        }
        queries.keep_inputs(o_proj);
        (sizes.heads, sizes.kv_heads) = (queries.count(), keys.count());
    });
}

impl Mixture {
    fn new(config: &Config, sizes: &Sizes) -> Result<Mixture> {
        let experts = Experts::new(config, sizes, "top_k_experts")?;
        Ok(Mixture {
            router: sizes.linear(sizes.width, experts.count()),
            router_scale: Array::ones(&[sizes.width], sizes.dtype),
            expert_scales: Array::ones(&[experts.count()], sizes.dtype),
            experts,
            post_feedforward_layernorm_1: sizes.norm(sizes.width),
            pre_feedforward_layernorm_2: sizes.norm(sizes.width),
            post_feedforward_layernorm_2: sizes.norm(sizes.width),
            eps: sizes.eps,
        })
    }

    fn forward(&self, x: &Array) -> Array {
        let scale = self.router_scale.astype(DType::F32) * (x.dim(-1) as f64).powf(-0.5);
        let (choices, weights) = self.experts.route(&self.router.forward(&fast::rms_norm(x, &scale, self.eps)), true);
        let weights = weights * self.expert_scales.take(&choices, 0).astype(DType::F32);
        let mixed = self.experts.forward(&self.pre_feedforward_layernorm_2.forward(x), &choices, &weights);
        self.post_feedforward_layernorm_2.forward(&mixed)
    }
}

impl PerLayerInput {
    fn forward(&self, x: &Array, input: &Array) -> Array {
        let gated = self.activation.apply(&self.per_layer_input_gate.forward(x)) * input;
        self.post_per_layer_input_norm.forward(&self.per_layer_projection.forward(&gated))
    }
}
