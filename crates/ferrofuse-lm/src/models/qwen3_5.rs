//! Qwen3.5's text model: mostly Gated DeltaNet layers, with gated attention in every fourth. Norms scale by `1 + w`.

use ferrofuse::DType;
use ferrofuse_nn::{Linear, Weight};

use super::draft_head::{self, WithDraftHead};
use super::{qwen3, qwen3_vision};
use crate::Result;
use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{Attention, Block, DeltaNet, FeedForward, Mixer, MixtureOfExperts, Rotated, Sizes, layer_type};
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
    tower: Some(qwen3_vision::TOWER),
    export: Export { joins_experts: true, nests_config: true, config: add_interval, ..Export::PLAIN },
    ..Family::new("qwen3_5", build)
};

pub(super) const SPARSE: Family = Family {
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
    restore,
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &sizes(config, dtype)?;
    hybrid(config, sizes, DeltaNet::new, |_| Ok(qwen3::mlp(config, sizes)?.into()))
}

fn build_with_experts(config: &Config, dtype: DType) -> Result<Decoder> {
    let (sizes, shared_size) = (&sizes(config, dtype)?, config.size("shared_expert_intermediate_size")?);
    let experts = MixtureOfExperts::new(config, sizes, true)?.with_shared_expert(sizes, shared_size);
    hybrid(config, sizes, DeltaNet::new, |_| Ok(FeedForward::Sparse(experts.clone())))
}

pub(super) fn sizes(config: &Config, dtype: DType) -> Result<Sizes> {
    let sizes = Sizes::read_rotating(config, dtype, Rotated::Share(0.25))?;
    Ok(Sizes { zero_centered_norms: true, rope: sizes.rope.with_sections(config, DEFAULT_SECTIONS)?, ..sizes })
}

pub(super) fn hybrid(
    config: &Config,
    sizes: &Sizes,
    delta_net: fn(&Config, &Sizes) -> Result<DeltaNet>,
    mlp: impl Fn(usize) -> Result<FeedForward>,
) -> Result<Decoder> {
    let interval = config.optional_size("full_attention_interval")?.unwrap_or(DEFAULT_ATTENTION_INTERVAL);
    let network = Transformer::new(sizes, |layer| {
        let is_recurrent = layer_type(config, layer, "linear_attention")?;
        let mixer = if is_recurrent.unwrap_or(!(layer + 1).is_multiple_of(interval)) {
            Mixer::DeltaNet(delta_net(config, sizes)?)
        } else {
            gated_attention(config, sizes)?.into()
        };
        Ok(Block::new(sizes, mixer, mlp(layer)?))
    })?;
    if !config.wants_mtp_head() {
        return Ok(network.into());
    }
    let layer = Block::new(sizes, gated_attention(config, sizes)?, mlp(sizes.layers)?);
    Ok(WithDraftHead::new(network, layer, sizes).into())
}

pub(super) fn gated_attention(config: &Config, sizes: &Sizes) -> Result<Attention> {
    let (outputs, bias) = (2 * sizes.heads * sizes.head_size, config.flag("attention_bias")?);
    let q_proj = Linear::zeros(sizes.width, outputs, bias, sizes.dtype);
    Ok(Attention { q_proj, gated: true, ..qwen3::attention(config, sizes)? })
}

/// mlx-lm transposes conv1d weights, and then also stores norms as `1 + w`.
fn sanitize(tensors: &mut Tensors, _: &Config) -> Result<()> {
    let is_filter = |name: &str| name.ends_with(".linear_attn.conv1d.weight");
    let is_transposed = |filters: &Weight| matches!(filters.shape()[..], [_, taps, 1] if taps > 1);
    if tensors.names().any(|name| is_filter(name) && tensors.get(name).is_some_and(is_transposed)) {
        tensors.update(is_filter, |filters| filters.dense().swapaxes(1, 2));
        center_norms(tensors);
    }
    Ok(())
}

fn center_norms(tensors: &mut Tensors) {
    let is_summed = |name: &str| {
        (name.ends_with("norm.weight") && !name.contains(".linear_attn.")) || name.contains(".pre_fc_norm_")
    };
    tensors.update(is_summed, |sum| sum.dense().astype(DType::F32) - 1.0);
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
    let mut config = file.usual_config(true)?;
    config.set("model_type", if file.architecture == "qwen35moe" { "qwen3_5_moe_text" } else { "qwen3_5_text" });
    config.extend(file.fields(&[
        ("full_attention_interval", "full_attention_interval"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
    ])?);
    if let Some(sections) = file.integers("rope.dimension_sections").and_then(|sections| sections.get(..3)) {
        config.set_sections(sections)?;
    }
    let width = file.integer("ssm.inner_size").ok_or_else(|| file.error("ssm.inner_size", "is missing"))?;
    config.set("linear_value_head_dim", width / config.size("linear_num_value_heads")? as i64);
    let kind = |layer| if file.has(&format!("blk.{layer}.ssm_a")) { "linear_attention" } else { "full_attention" };
    config.set("layer_types", Vec::from_iter((0..config.size_up_to("num_hidden_layers", MAX_LAYERS)?).map(kind)));
    Ok(config)
}

pub(super) fn restore(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let keys = config.divisor("linear_num_key_heads", "linear_num_value_heads")?;
    let (values, value_size) = (config.size("linear_num_value_heads")?, config.size("linear_value_head_dim")?);
    restore_layers(tensors, config)?;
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

/// Undoes all that the converter did but join projections and reorder heads.
pub(super) fn restore_layers(tensors: &mut Tensors, config: &Config) -> Result<()> {
    // A Gated DeltaNet's input projection has the name that joined queries, keys and values have in other layers.
    let kinds: Vec<String> = config.required("layer_types")?;
    tensors.rename(|name| match layer_index(name).and_then(|layer| kinds.get(layer)) {
        Some(kind) if kind == "linear_attention" => name.replace("self_attn.qkv_proj", "linear_attn.in_proj_qkv"),
        _ => name.to_owned(),
    });
    tensors.split_qkv(config)?;
    tensors.update(named("A_log"), |negated| (-negated.dense()).log());
    tensors.update(named("conv1d"), |filters| filters.dense().expand_dims(1));
    tensors.update(named("shared_expert_gate"), |row| row.dense().reshape(&[1, -1]));
    draft_head::restore(tensors, config)?;
    center_norms(tensors);
    Ok(())
}

fn named(part: &'static str) -> impl Fn(&str) -> bool {
    move |name| name.split('.').any(|module| module == part)
}

/// A GGUF file tiles the value heads over the key heads, rather than groups them by those. They are a tensor's last
/// rows, `size` for each.
fn grouped(tensor: &Weight, [keys, values]: [usize; 2], size: usize) -> Weight {
    let (count, each) = (tensor.shape().first().copied().unwrap_or(0), values / keys);
    let Some(first) = count.checked_sub(values * size).filter(|_| each > 1) else { return tensor.clone() };
    let stored = |row: usize| first + (row / size % each * keys + row / size / each) * size + row % size;
    take_rows(tensor, (0..first).chain((0..values * size).map(stored)))
}
