//! GLM-4.7-Flash: latent attention, and experts that are chosen by sigmoids with a bias, beside a shared one.

use ferrofuse::{Array, DType, concatenate, shape};
use ferrofuse_nn::{Linear, Module, RmsNorm, Weight};

use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{Experts, LatentAttention, Layer, Mlp, SigmoidRouting, Sizes};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::{Config, MAX_HEAD_SIZE, MAX_LAYERS, layer_index};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::Tensors;
use crate::{Error, Result};

const VOCABULARY: usize = 154_880;
/// How many layers follow the model's own, only to predict further tokens.
const EXTRA_LAYERS: &str = "num_nextn_predict_layers";

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("vocab_size", VOCABULARY),
        ("hidden_size", 2048),
        ("intermediate_size", 10_240),
        ("moe_intermediate_size", 1536),
        ("num_hidden_layers", 47),
        ("num_attention_heads", 20),
        ("max_position_embeddings", 202_752),
        ("n_shared_experts", 1),
        ("n_routed_experts", 64),
        ("num_experts_per_tok", 4),
        ("kv_lora_rank", 512),
        ("q_lora_rank", 768),
        ("qk_rope_head_dim", 64),
        ("qk_nope_head_dim", 192),
        ("v_head_dim", 256),
        (EXTRA_LAYERS, 1),
    ],
    prepare,
    sanitize,
    gguf: Some(GgufLayout {
        architecture: "deepseek2",
        config: gguf_config,
        names: &[
            ("attn_q_a", "self_attn.q_a_proj"),
            ("attn_q_a_norm", "self_attn.q_a_layernorm"),
            ("attn_q_b", "self_attn.q_b_proj"),
            ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
            ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
            ("attn_kv_b", "self_attn.kv_b_proj"),
            ("attn_k_b", "self_attn.embed_q"),
            ("attn_v_b", "self_attn.unembed_out"),
            ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
            ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
            ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
            ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
        ],
        restore: sanitize,
    }),
    export: Export { config: without_extra_layers, ..Export::PLAIN },
    ..Family::new("glm4_moe_lite", build)
};

#[derive(Clone, Module)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: LatentAttention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum FeedForward {
    Dense(Mlp),
    Sparse(Mixture),
}

#[derive(Clone, Module)]
struct Mixture {
    /// In `f32`, whatever the model's type.
    gate: Linear,
    #[module(name = "gate.e_score_correction_bias")]
    bias: Array,
    experts: Experts,
    shared_experts: Mlp,
    #[module(setting)]
    routing: SigmoidRouting,
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &Sizes::read(config, dtype)?;
    let kinds: Option<Vec<String>> = config.optional("mlp_layer_types")?;
    let network = Transformer::new(sizes, |layer| {
        let is_sparse = kinds.as_ref().map_or(Some(layer > 0), |kinds| kinds.get(layer).map(|kind| kind == "sparse"));
        let mlp = match is_sparse {
            Some(true) => FeedForward::Sparse(Mixture::new(config, sizes)?),
            Some(false) => FeedForward::Dense(Mlp::new(sizes, config.size("intermediate_size")?, false)),
            None => return Err(Error::config("mlp_layer_types", "has fewer entries than there are layers")),
        };
        let (norm, self_attn) = (sizes.norm(sizes.width), LatentAttention::new(config, sizes)?);
        Ok(Block { input_layernorm: norm.clone(), self_attn, post_attention_layernorm: norm, mlp })
    });
    Ok(network?.into())
}

impl Layer for Block {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), cache);
        let input = self.post_attention_layernorm.forward(&x);
        match &self.mlp {
            FeedForward::Dense(mlp) => x + mlp.forward(&input),
            FeedForward::Sparse(mixture) => x + mixture.forward(&input),
        }
    }

    fn state(&self) -> LayerState {
        self.self_attn.state()
    }
}

impl Mixture {
    fn new(config: &Config, sizes: &Sizes) -> Result<Mixture> {
        if config.optional_size("n_group")?.is_some_and(|groups| groups > 1) {
            return Err(Error::config("n_group", "is above 1, and experts in groups are not supported"));
        }
        let experts = Experts::new(config, sizes, "num_experts_per_tok")?;
        let shared = config.size("moe_intermediate_size")? * config.size("n_shared_experts")?;
        Ok(Mixture {
            gate: Linear::zeros(sizes.width, experts.count(), false, DType::F32),
            bias: Array::zeros(&[experts.count()], DType::F32),
            experts,
            shared_experts: Mlp::new(sizes, shared, false),
            routing: SigmoidRouting::read(config, 1e-20)?,
        })
    }

    fn forward(&self, x: &Array) -> Array {
        let (choices, weights) = self.routing.route(&self.gate.forward(&x.astype(DType::F32)), Some(&self.bias));
        self.experts.forward(x, &choices, &weights) + self.shared_experts.forward(x)
    }
}

fn prepare(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    config.set_default("routed_scaling_factor", 1.8);
    config.set("num_experts", config.size("n_routed_experts")?);
    config.set("head_dim", config.size_up_to("qk_rope_head_dim", MAX_HEAD_SIZE)?);
    Ok(())
}

/// Drops the extra layers, and joins the halves of `kv_b_proj` that llama.cpp and mlx-lm keep apart.
fn sanitize(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let layers = config.size_up_to("num_hidden_layers", MAX_LAYERS)?;
    let extra = layers..layers.saturating_add(config.optional(EXTRA_LAYERS)?.unwrap_or(0));
    tensors.remove(|name| layer_index(name).is_some_and(|layer| extra.contains(&layer)));

    let (heads, rank) = (config.size("num_attention_heads")?, config.size("kv_lora_rank")?);
    for layer in 0..layers {
        let name = |part: &str| format!("model.layers.{layer}.self_attn.{part}.weight");
        let keys = tensors.extract(&name("embed_q"), &[heads, rank, config.size("qk_nope_head_dim")?])?;
        let values = tensors.extract(&name("unembed_out"), &[heads, config.size("v_head_dim")?, rank])?;
        if let Some(halves) = keys.zip(values) {
            let [keys, values] = [halves.0, halves.1].each_ref().map(Weight::dense);
            tensors.insert(name("kv_b_proj"), concatenate(&[keys.swapaxes(1, 2), values], 1).reshape(shape![-1, rank]));
        }
    }
    Ok(())
}

fn without_extra_layers(config: &mut Config) -> Result<()> {
    config.set(EXTRA_LAYERS, 0);
    Ok(())
}

/// To llama.cpp it is a DeepSeek-V2, though without what that has of YaRN and of routing by a softmax.
fn gguf_config(file: &GgufFile) -> Result<Config> {
    // The first files did not say how they route, and llama.cpp knows them by their vocabulary.
    if file.integer("expert_gating_func").is_some() || file.rows("token_embd.weight")? != VOCABULARY {
        file.check_routes_by_sigmoid()?;
    }
    let mut config = file.usual_config(true)?;
    config.extend(file.fields(&[
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("attention.key_length_mla", "head_dim"),
        ("attention.value_length", "v_head_dim"),
        ("attention.value_length_mla", "v_head_dim"),
        ("rope.dimension_count", "qk_rope_head_dim"),
        ("expert_count", "n_routed_experts"),
        ("expert_shared_count", "n_shared_experts"),
    ])?);
    let rotated = config.size_up_to("qk_rope_head_dim", MAX_HEAD_SIZE)?;
    config.set("qk_nope_head_dim", config.size("head_dim")?.saturating_sub(rotated));
    config.remove("head_dim");
    config.extend(file.rotation(rotated, false)?);
    if config.get("rope_scaling").is_some() {
        return Err(file.error("rope.scaling.type", "is set, and a scaled rotation is not supported in such a file"));
    }
    config.set("num_key_value_heads", config.size("num_attention_heads")?);
    config.set("q_lora_rank", file.integer("attention.q_lora_rank").filter(|&rank| rank > 0));
    config
        .set("routed_scaling_factor", file.number("expert_weights_scale").filter(|&scale| scale != 0.0).unwrap_or(1.0));
    config.set("norm_topk_prob", false);
    config.extend(file.fields(&[("expert_weights_norm", "norm_topk_prob")])?);
    let kind = |layer| if file.has(&format!("blk.{layer}.ffn_gate_inp.weight")) { "sparse" } else { "dense" };
    config.set("mlp_layer_types", Vec::from_iter((0..config.size_up_to("num_hidden_layers", MAX_LAYERS)?).map(kind)));
    Ok(config)
}
