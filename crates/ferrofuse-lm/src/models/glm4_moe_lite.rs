//! GLM-4.7-Flash: multi-head latent attention, and sigmoid-routed experts with a shared one.

use ferrofuse::{Array, DType, concatenate, shape};
use ferrofuse_nn::{Module, RmsNorm};

use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{LatentAttention, Layer, Mlp, ModelArgs, SigmoidMoe};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::{Config, MAX_HEAD_DIM, MAX_LAYERS, layer_index};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::Tensors;
use crate::{Error, Result};

const VOCABULARY: usize = 154_880;
/// How many multi-token prediction layers follow the model's own.
const MTP_LAYERS: &str = "num_nextn_predict_layers";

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
        (MTP_LAYERS, 1),
    ],
    prepare_config,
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
        sanitize,
    }),
    export: Export { config: without_mtp_layers, ..Export::DEFAULT },
    ..Family::new("glm4_moe_lite", build)
};

#[derive(Clone, Module)]
struct DecoderLayer {
    input_layernorm: RmsNorm,
    self_attn: LatentAttention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum FeedForward {
    Dense(Mlp),
    Sparse(Moe),
}

#[derive(Clone, Module)]
struct Moe {
    #[module(flatten)]
    routed: SigmoidMoe,
    shared_experts: Mlp,
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let kinds: Option<Vec<String>> = config.optional("mlp_layer_types")?;
    let network = Transformer::new(args, |layer| {
        let is_sparse = kinds.as_ref().map_or(Some(layer > 0), |kinds| kinds.get(layer).map(|kind| kind == "sparse"));
        let mlp = match is_sparse {
            Some(true) => FeedForward::Sparse(Moe::new(config, args)?),
            Some(false) => FeedForward::Dense(Mlp::new(args, config.size("intermediate_size")?, false)),
            None => return Err(Error::config("mlp_layer_types", "has fewer entries than there are layers")),
        };
        let (norm, self_attn) = (args.norm(args.hidden_size), LatentAttention::new(config, args)?);
        Ok(DecoderLayer { input_layernorm: norm.clone(), self_attn, post_attention_layernorm: norm, mlp })
    });
    Ok(network?.into())
}

impl Layer for DecoderLayer {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), cache);
        cache.finish(&x, |x| {
            let input = self.post_attention_layernorm.forward(x);
            match &self.mlp {
                FeedForward::Dense(mlp) => x + mlp.forward(&input),
                FeedForward::Sparse(moe) => x + moe.forward(&input),
            }
        })
    }

    fn state(&self) -> LayerState {
        self.self_attn.state()
    }
}

impl Moe {
    fn new(config: &Config, args: &ModelArgs) -> Result<Moe> {
        if config.optional_size("n_group")?.is_some_and(|groups| groups > 1) {
            return Err(Error::config("n_group", "is above 1, and experts in groups are not supported"));
        }
        let routed = SigmoidMoe::new(config, args)?;
        let shared_size = config.size("moe_intermediate_size")? * config.size("n_shared_experts")?;
        Ok(Moe { routed, shared_experts: Mlp::new(args, shared_size, false) })
    }

    fn forward(&self, x: &Array) -> Array {
        let (indices, weights) = self.routed.route(x);
        self.routed.experts.forward(x, &indices, &weights) + self.shared_experts.forward(x)
    }
}

fn prepare_config(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    config.set_default("routed_scaling_factor", 1.8);
    config.set("num_experts", config.size("n_routed_experts")?);
    config.set("head_dim", config.size_up_to("qk_rope_head_dim", MAX_HEAD_DIM)?);
    Ok(())
}

/// Drops the MTP layers, and joins the halves of `kv_b_proj` that llama.cpp and mlx-lm store separately.
fn sanitize(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let layers = config.size_up_to("num_hidden_layers", MAX_LAYERS)?;
    let mtp_layers = layers..layers.saturating_add(config.optional(MTP_LAYERS)?.unwrap_or(0));
    tensors.remove_if(|name| layer_index(name).is_some_and(|layer| mtp_layers.contains(&layer)));

    let (heads, rank) = (config.size("num_attention_heads")?, config.size("kv_lora_rank")?);
    for layer in 0..layers {
        let name = |part: &str| format!("model.layers.{layer}.self_attn.{part}.weight");
        let keys = tensors.extract(&name("embed_q"), &[heads, rank, config.size("qk_nope_head_dim")?])?;
        let values = tensors.extract(&name("unembed_out"), &[heads, config.size("v_head_dim")?, rank])?;
        if let (Some(keys), Some(values)) = (keys, values) {
            let per_head = concatenate(&[keys.dense().swapaxes(1, 2), values.dense()], 1);
            tensors.insert(name("kv_b_proj"), per_head.reshape(shape![-1, rank]));
        }
    }
    Ok(())
}

fn without_mtp_layers(config: &mut Config) -> Result<()> {
    config.set(MTP_LAYERS, 0);
    Ok(())
}

/// llama.cpp stores it as DeepSeek-V2, whose YaRN and softmax routing are not supported here.
fn gguf_config(file: &GgufFile) -> Result<Config> {
    // The first files did not say how they route, and llama.cpp knows them by their vocabulary.
    if file.integer("expert_gating_func").is_some() || file.rows("token_embd.weight")? != VOCABULARY {
        file.check_sigmoid_routing()?;
    }
    let mut config = file.standard_config(true)?;
    config.extend(file.fields(&[
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("attention.key_length_mla", "head_dim"),
        ("attention.value_length", "v_head_dim"),
        ("attention.value_length_mla", "v_head_dim"),
        ("rope.dimension_count", "qk_rope_head_dim"),
        ("expert_count", "n_routed_experts"),
        ("expert_shared_count", "n_shared_experts"),
    ])?);
    let rotated = config.size_up_to("qk_rope_head_dim", MAX_HEAD_DIM)?;
    config.set("qk_nope_head_dim", config.size("head_dim")?.saturating_sub(rotated));
    config.remove("head_dim");
    config.extend(file.rope_config(rotated, false)?);
    if config.get("rope_scaling").is_some() {
        return Err(file.error("rope.scaling.type", "is set, and RoPE scaling is not supported in such a file"));
    }
    config.set("num_key_value_heads", config.size("num_attention_heads")?);
    config.set("q_lora_rank", file.integer("attention.q_lora_rank").filter(|&rank| rank > 0));
    let scale = file.number("expert_weights_scale").filter(|&scale| scale != 0.0);
    config.set("routed_scaling_factor", scale.unwrap_or(1.0));
    config.set("norm_topk_prob", false);
    config.extend(file.fields(&[("expert_weights_norm", "norm_topk_prob")])?);
    let kind = |layer| if file.has_tensor(&format!("blk.{layer}.ffn_gate_inp.weight")) { "sparse" } else { "dense" };
    config.set("mlp_layer_types", Vec::from_iter((0..config.size_up_to("num_hidden_layers", MAX_LAYERS)?).map(kind)));
    Ok(config)
}
