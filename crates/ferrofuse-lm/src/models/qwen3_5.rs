//! Qwen3.5's text model: mostly Gated DeltaNet layers, with gated attention in every fourth. Norms scale by `1 + w`.

use ferrofuse::DType;
use ferrofuse_nn::{Linear, Weight};

use super::mtp::{self, WithMtpHead};
use super::{qwen3, qwen3_vision};
use crate::Result;
use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{
    Attention, DecoderLayer, FeedForward, GatedDeltaNet, Mixer, ModelArgs, SparseMoeBlock, is_layer_type,
};
use crate::checkpoint::{Config, MAX_LAYERS, layer_index};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::{Tensors, take_rows};

const DEFAULT_ATTENTION_INTERVAL: usize = 4;
pub(super) const DEFAULT_SECTIONS: [usize; 3] = [11, 11, 10];

pub(super) const DENSE: Family = Family {
    defaults: &[
        ("vocab_size", 248_320),
        ("hidden_size", 4096),
        ("intermediate_size", 12_288),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 16),
        ("num_key_value_heads", 4),
        ("max_position_embeddings", 32_768),
        ("head_dim", 256),
        ("linear_conv_kernel_dim", 4),
        ("linear_key_head_dim", 128),
        ("linear_value_head_dim", 128),
        ("linear_num_key_heads", 16),
        ("linear_num_value_heads", 32),
    ],
    // The multi-token prediction head, unless it is asked for.
    ignored_modules: &["mtp"],
    sanitize,
    gguf: Some(GGUF),
    vision: Some(qwen3_vision::TOWER),
    export: Export { fuses_experts: true, nests_config: true, config: add_interval, ..Export::DEFAULT },
    ..Family::new("qwen3_5", build)
};

pub(super) const MOE: Family = Family {
    model_type: "qwen3_5_moe",
    build: build_with_experts,
    defaults: &[
        ("vocab_size", 248_320),
        ("hidden_size", 2048),
        ("num_hidden_layers", 40),
        ("num_attention_heads", 16),
        ("num_key_value_heads", 2),
        ("max_position_embeddings", 32_768),
        ("head_dim", 256),
        ("linear_conv_kernel_dim", 4),
        ("linear_key_head_dim", 128),
        ("linear_value_head_dim", 128),
        ("linear_num_key_heads", 16),
        ("linear_num_value_heads", 32),
        ("moe_intermediate_size", 512),
        ("shared_expert_intermediate_size", 512),
        ("num_experts", 256),
        ("num_experts_per_tok", 8),
    ],
    gguf: Some(GgufLayout { architecture: "qwen35moe", ..GGUF }),
    ..DENSE
};

pub(super) const GGUF: GgufLayout = GgufLayout {
    architecture: "qwen35",
    config: gguf_config,
    names: &[
        ("attn_gate", "linear_attn.in_proj_z"),
        ("attn_qkv_gate", "linear_attn.in_proj_qkvz"),
        ("ssm_beta", "linear_attn.in_proj_b"),
        ("ssm_alpha", "linear_attn.in_proj_a"),
        ("ssm_beta_alpha", "linear_attn.in_proj_ba"),
        ("ssm_ba", "linear_attn.in_proj_ba"),
        ("ssm_in", "linear_attn.in_proj_qkvz"),
        ("ssm_conv1d", "linear_attn.conv1d"),
        ("ssm_a", "linear_attn.A_log"),
        ("ssm_dt.bias", "linear_attn.dt_bias"),
        ("ssm_norm", "linear_attn.norm"),
        ("ssm_out", "linear_attn.out_proj"),
    ],
    sanitize: sanitize_gguf,
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &model_args(config, dtype)?;
    hybrid(config, args, GatedDeltaNet::new, &|_| Ok(qwen3::mlp(config, args)?.into()))
}

fn build_with_experts(config: &Config, dtype: DType) -> Result<Decoder> {
    let (args, shared_size) = (&model_args(config, dtype)?, config.size("shared_expert_intermediate_size")?);
    let experts = SparseMoeBlock::new(config, args, true)?.with_shared_expert(args, shared_size);
    hybrid(config, args, GatedDeltaNet::new, &|_| Ok(FeedForward::Sparse(experts.clone())))
}

pub(super) fn model_args(config: &Config, dtype: DType) -> Result<ModelArgs> {
    let args = ModelArgs::from_config_with_partial_rope(config, dtype, 0.25)?;
    Ok(ModelArgs { zero_centered_norms: true, rope: args.rope.with_mrope(config, DEFAULT_SECTIONS)?, ..args })
}

pub(super) fn hybrid(
    config: &Config,
    args: &ModelArgs,
    delta_net: fn(&Config, &ModelArgs) -> Result<GatedDeltaNet>,
    mlp: &dyn Fn(usize) -> Result<FeedForward>,
) -> Result<Decoder> {
    let interval = config.optional_size("full_attention_interval")?.unwrap_or(DEFAULT_ATTENTION_INTERVAL);
    let network = Transformer::new(args, |layer| {
        let is_recurrent = is_layer_type(config, layer, "linear_attention")?;
        let mixer = if is_recurrent.unwrap_or(!(layer + 1).is_multiple_of(interval)) {
            Mixer::DeltaNet(delta_net(config, args)?)
        } else {
            gated_attention(config, args)?.into()
        };
        Ok(DecoderLayer::new(args, mixer, mlp(layer)?))
    })?;
    if !config.wants_mtp_head() {
        return Ok(network.into());
    }
    let layer = DecoderLayer::new(args, gated_attention(config, args)?, mlp(args.num_hidden_layers)?);
    Ok(WithMtpHead::new(network, layer, args).into())
}

pub(super) fn gated_attention(config: &Config, args: &ModelArgs) -> Result<Attention> {
    let (outputs, bias) = (2 * args.num_attention_heads * args.head_dim, config.flag("attention_bias")?);
    let q_proj = Linear::zeros(args.hidden_size, outputs, bias, args.dtype);
    Ok(Attention { q_proj, attn_output_gate: true, ..qwen3::attention(config, args)? })
}

/// mlx-lm transposes conv1d weights, and then also stores norms as `1 + w`.
fn sanitize(tensors: &mut Tensors, _: &Config) -> Result<()> {
    let is_conv_weight = |name: &str| name.ends_with(".linear_attn.conv1d.weight");
    let is_transposed = |conv_weight: &Weight| matches!(conv_weight.shape()[..], [_, taps, 1] if taps > 1);
    if tensors.names().any(|name| is_conv_weight(name) && tensors.get(name).is_some_and(is_transposed)) {
        tensors.update(is_conv_weight, |conv_weight| conv_weight.dense().swapaxes(1, 2));
        center_norms(tensors);
    }
    Ok(())
}

fn center_norms(tensors: &mut Tensors) {
    let is_stored_plus_one = |name: &str| {
        (name.ends_with("norm.weight") && !name.contains(".linear_attn.")) || name.contains(".pre_fc_norm_")
    };
    tensors.update(is_stored_plus_one, |sum| sum.dense().astype(DType::F32) - 1.0);
}

/// mlx-lm does not read `layer_types`.
pub(super) fn add_interval(config: &mut Config) -> Result<()> {
    let kinds: Vec<String> = config.optional("layer_types")?.unwrap_or_default();
    if let Some(first_full) = kinds.iter().position(|kind| kind == "full_attention") {
        config.set("full_attention_interval", first_full + 1);
    }
    Ok(())
}

pub(super) fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.standard_config(true)?;
    config.set("model_type", if file.architecture == "qwen35moe" { "qwen3_5_moe_text" } else { "qwen3_5_text" });
    config.extend(file.fields(&[
        ("full_attention_interval", "full_attention_interval"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
    ])?);
    if let Some(sections) = file.integers("rope.dimension_sections").and_then(|sections| sections.get(..3)) {
        config.set_mrope_section(sections)?;
    }
    let inner_size = file.integer("ssm.inner_size").ok_or_else(|| file.error("ssm.inner_size", "is missing"))?;
    config.set("linear_value_head_dim", inner_size / config.size("linear_num_value_heads")? as i64);
    let kind =
        |layer| if file.has_tensor(&format!("blk.{layer}.ssm_a")) { "linear_attention" } else { "full_attention" };
    config.set("layer_types", Vec::from_iter((0..config.size_up_to("num_hidden_layers", MAX_LAYERS)?).map(kind)));
    Ok(config)
}

pub(super) fn sanitize_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let keys = config.divisor("linear_num_key_heads", "linear_num_value_heads")?;
    let (values, value_size) = (config.size("linear_num_value_heads")?, config.size("linear_value_head_dim")?);
    sanitize_gguf_layers(tensors, config)?;
    tensors.split("in_proj_qkvz", &["in_proj_qkv", "in_proj_z"], |_| Ok(values * value_size))?;
    tensors.split("in_proj_ba", &["in_proj_b", "in_proj_a"], |_| Ok(values))?;

    for part in ["in_proj_qkv", "in_proj_z", "conv1d"] {
        tensors.update(named(part), |tensor| grouped(tensor, [keys, values], value_size));
    }
    for part in ["in_proj_b", "in_proj_a", "A_log", "dt_bias"] {
        tensors.update(named(part), |tensor| grouped(tensor, [keys, values], 1));
    }
    if values > keys {
        tensors.update(named("out_proj"), |tensor| tensor.clone().with_columns_transposed(keys, values / keys));
    }
    Ok(())
}

/// Undoes all that the converter did except fuse projections and reorder heads.
pub(super) fn sanitize_gguf_layers(tensors: &mut Tensors, config: &Config) -> Result<()> {
    // A Gated DeltaNet's input projection has the name that a fused QKV projection has in other layers.
    let kinds: Vec<String> = config.required("layer_types")?;
    tensors.rename(|name| match layer_index(name).and_then(|layer| kinds.get(layer)) {
        Some(kind) if kind == "linear_attention" => name.replace("self_attn.qkv_proj", "linear_attn.in_proj_qkv"),
        _ => name.to_owned(),
    });
    tensors.split_qkv(config)?;
    tensors.update(named("A_log"), |negated| (-negated.dense()).log());
    tensors.update(named("conv1d"), |conv_weight| conv_weight.dense().expand_dims(1));
    tensors.update(named("shared_expert_gate"), |row| row.dense().reshape(&[1, -1]));
    mtp::sanitize_gguf(tensors, config)?;
    center_norms(tensors);
    Ok(())
}

fn named(part: &'static str) -> impl Fn(&str) -> bool {
    move |name| name.split('.').any(|module| module == part)
}

/// A GGUF file tiles the value heads over the key heads, where transformers groups them by key head. This regroups
/// them. They are a tensor's last rows, `size` for each.
fn grouped(tensor: &Weight, [keys, values]: [usize; 2], size: usize) -> Weight {
    let (count, values_per_key) = (tensor.shape().first().copied().unwrap_or(0), values / keys);
    let Some(first) = count.checked_sub(values * size).filter(|_| values_per_key > 1) else { return tensor.clone() };
    let stored = |row: usize| {
        let (head, channel) = (row / size, row % size);
        let (key_head, within_group) = (head / values_per_key, head % values_per_key);
        first + (within_group * keys + key_head) * size + channel
    };
    take_rows(tensor, (0..first).chain((0..values * size).map(stored)))
}
