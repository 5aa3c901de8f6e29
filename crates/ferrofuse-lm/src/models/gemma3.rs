//! Gemma 3's text model: `1 + w` norms before and after each sublayer, and five sliding-window layers to each global
//! one. The two kinds of layer have different RoPE parameters.

use ferrofuse::{Array, DType};
use ferrofuse_nn::{Module, RmsNorm};
use serde_json::{Value, json};

use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{Attention, Layer, Mlp, ModelArgs, is_layer_type};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::{Config, MAX_LAYERS, NESTED_PREFIX};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::Tensors;
use crate::{Error, Result};

pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";
pub(super) const LOCAL_BASE: f64 = 10_000.0;
/// One layer in this many is global.
pub(super) const PATTERN: usize = 6;
/// llama.cpp recognises the 27B by its number of layers. Only that model's `query_pre_attn_scalar` is not its
/// `head_dim`.
const LAYERS_OF_27B: usize = 62;

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("vocab_size", 262_208),
        ("hidden_size", 2304),
        ("intermediate_size", 9216),
        ("num_hidden_layers", 26),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
        ("max_position_embeddings", 131_072),
        ("query_pre_attn_scalar", 256),
        ("sliding_window", 4096),
    ],
    prepare_config,
    gguf: Some(GgufLayout {
        architecture: "gemma3",
        config: gguf_config,
        names: &[("ffn_norm", "pre_feedforward_layernorm"), ("post_ffw_norm", "post_feedforward_layernorm")],
        sanitize: sanitize_gguf,
    }),
    export: Export { nests_adapters: true, config: add_legacy_fields, tensor: export_tensor, ..Export::DEFAULT },
    overflows_f16: true,
    ..Family::new("gemma3", build)
};

#[derive(Clone, Module)]
struct DecoderLayer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    post_feedforward_layernorm: RmsNorm,
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    if config.flag("use_bidirectional_attention")? {
        return Err(Error::config("use_bidirectional_attention", "is true, and only causal attention is supported"));
    }
    let layer_args = |layer| {
        let args = ModelArgs::from_config(&layer_config(config, layer)?, dtype)?;
        Ok::<_, Error>(ModelArgs { zero_centered_norms: true, ..args })
    };
    let network = transformer(config, &layer_args(0)?, |layer| {
        let args = &layer_args(layer)?;
        let self_attn = Attention {
            sliding_window: window(config, layer)?,
            scale: config.positive("query_pre_attn_scalar")?.map(|size| size.powf(-0.5)),
            ..Attention::new(args, config.flag("attention_bias")?).with_qk_norm()
        };
        Ok(DecoderLayer {
            input_layernorm: args.norm(args.hidden_size),
            self_attn,
            post_attention_layernorm: args.norm(args.hidden_size),
            pre_feedforward_layernorm: args.norm(args.hidden_size),
            mlp: Mlp::new(args, config.size("intermediate_size")?, false),
            post_feedforward_layernorm: args.norm(args.hidden_size),
        })
    });
    Ok(network?.into())
}

impl Layer for DecoderLayer {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let attended = self.self_attn.forward(&self.input_layernorm.forward(x), cache);
        let x = x + self.post_attention_layernorm.forward(&attended);
        cache.finish(&x, |x| {
            x + self.post_feedforward_layernorm.forward(&self.mlp.forward(&self.pre_feedforward_layernorm.forward(x)))
        })
    }

    fn state(&self) -> LayerState {
        self.self_attn.state()
    }
}

/// The embedding, final norm and LM head of any Gemma, around its layers.
pub(super) fn transformer<L>(
    config: &Config,
    args: &ModelArgs,
    layer: impl FnMut(usize) -> Result<L>,
) -> Result<Transformer<L>> {
    let mut network = Transformer::new(args, layer)?;
    network.embed_scale = Some((args.hidden_size as f32).sqrt());
    network.final_logit_softcapping = config.positive("final_logit_softcapping")?;
    Ok(network)
}

pub(super) fn is_sliding(config: &Config, layer: usize) -> Result<bool> {
    Ok(is_layer_type(config, layer, SLIDING)? == Some(true))
}

pub(super) fn window(config: &Config, layer: usize) -> Result<Option<usize>> {
    is_sliding(config, layer)?.then(|| config.size("sliding_window")).transpose()
}

/// The config of one layer, with its RoPE and its activation under the usual field names.
pub(super) fn layer_config(config: &Config, layer: usize) -> Result<Config> {
    let (mut own, kind) = (config.clone(), if is_sliding(config, layer)? { SLIDING } else { FULL });
    let rope_config = config.nested("rope_parameters")?.get(kind).cloned();
    own.set("rope_parameters", rope_config.ok_or_else(|| Error::config("rope_parameters", format!("lacks `{kind}`")))?);
    own.remove("rope_scaling");
    own.set("hidden_act", config.optional("hidden_activation")?.unwrap_or(json!("gelu_pytorch_tanh")));
    Ok(own)
}

/// The `layer_types` of a model in which the last of every `pattern` layers is global.
pub(super) fn layer_types(config: &Config, pattern: usize) -> Result<Vec<&'static str>> {
    let layers = 1..=config.size_up_to("num_hidden_layers", MAX_LAYERS)?;
    Ok(layers.map(|number| if number.is_multiple_of(pattern) { FULL } else { SLIDING }).collect())
}

fn prepare_config(config: &mut Config) -> Result<()> {
    config.set_default("tie_word_embeddings", true);
    config.set_default(
        "layer_types",
        layer_types(config, config.optional_size("sliding_window_pattern")?.unwrap_or(PATTERN))?,
    );
    let rope_by_kind = config.nested("rope_parameters")?;
    let (mut full, mut sliding) = (rope_by_kind.nested(FULL)?, rope_by_kind.nested(SLIDING)?);
    full.extend(config.nested("rope_scaling")?);
    full.set_default("rope_theta", config.positive("rope_theta")?.unwrap_or(1e6));
    sliding.set_default("rope_theta", config.positive("rope_local_base_freq")?.map_or(LOCAL_BASE, f64::from));
    config.set("rope_parameters", json!({FULL: Value::from(full), SLIDING: Value::from(sliding)}));
    Ok(())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.standard_config(false)?;
    config.set("model_type", "gemma3_text");
    config.extend(file.fields(&[("rope.freq_base_swa", "rope_local_base_freq")])?);
    config.set("final_logit_softcapping", file.number("final_logit_softcapping").filter(|&cap| cap != 0.0));
    // The legacy fields describe the global layers, as the file's RoPE keys do.
    config.remove("rope_parameters");

    let window = file.integer("attention.sliding_window").filter(|&window| window > 0);
    let pattern = file.integer("attention.sliding_window_pattern").map_or(PATTERN, |pattern| pattern as usize);
    let kinds = match (window, gguf_layer_types(file)) {
        (None, _) => layer_types(&config, 1)?,
        (Some(_), Some(listed)) => listed,
        (Some(_), None) => layer_types(&config, pattern)?,
    };
    config.set("layer_types", kinds);
    config.set("sliding_window", window);
    let scaled_by = match config.size("num_hidden_layers")? {
        LAYERS_OF_27B => config.size("hidden_size")? / config.size("num_attention_heads")?,
        _ => config.size("head_dim")?,
    };
    config.set("query_pre_attn_scalar", scaled_by);
    Ok(config)
}

/// The `layer_types`, if a file lists them.
pub(super) fn gguf_layer_types(file: &GgufFile) -> Option<Vec<&'static str>> {
    let listed = file.integers("attention.sliding_window_pattern")?;
    Some(listed.iter().map(|&is_sliding| if is_sliding == 0 { FULL } else { SLIDING }).collect())
}

fn sanitize_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.update(|name| name.ends_with("norm.weight"), |sum| sum.dense().astype(DType::F32) - 1.0);
    tensors.split_qkv(config)
}

/// mlx-lm reads only the legacy fields, and has other defaults.
fn add_legacy_fields(config: &mut Config) -> Result<()> {
    let prepared = FAMILY.complete(config)?;
    let rope_by_kind = prepared.nested("rope_parameters")?;
    let (full, kinds) = (rope_by_kind.nested(FULL)?, prepared.required::<Vec<String>>("layer_types")?);
    *config = config.with_defaults(FAMILY.defaults);
    config.set("rope_theta", full.positive("rope_theta")?);
    config.set("rope_local_base_freq", rope_by_kind.nested(SLIDING)?.positive("rope_theta")?);
    config.set("sliding_window_pattern", kinds.iter().take_while(|kind| *kind != FULL).count() + 1);
    if full.optional::<String>("rope_type")?.is_some_and(|kind| kind != "default") {
        config.set("rope_scaling", full);
    }
    Ok(())
}

/// In a multimodal checkpoint, the text model has the names that it was published with, which mlx-lm needs.
pub(super) fn export_tensor(name: String, array: Array, config: &Config) -> Vec<(String, Array)> {
    let name = name.replacen(NESTED_PREFIX, "model.", 1);
    vec![(if config.get("text_config").is_some() { format!("language_model.{name}") } else { name }, array)]
}
