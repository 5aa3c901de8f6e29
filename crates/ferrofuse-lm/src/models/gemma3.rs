//! Gemma 3's text model: norms by `1 + w` before and after each sublayer, and five layers with a sliding window to each
//! that sees everything. The two kinds of layer have rotations of their own.

use ferrofuse::{Array, DType};
use ferrofuse_nn::{Module, RmsNorm};
use serde_json::{Value, json};

use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{Attention, Layer, Mlp, Sizes, layer_type};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::{Config, MAX_LAYERS, NESTED_PREFIX};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::Tensors;
use crate::{Error, Result};

pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";
pub(super) const LOCAL_BASE: f64 = 10_000.0;
/// One layer in so many sees everything.
pub(super) const PATTERN: usize = 6;
/// llama.cpp knows the 27B by its layers. Only that one scales its scores by another size than that of a head.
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
    prepare,
    gguf: Some(GgufLayout {
        architecture: "gemma3",
        config: gguf_config,
        names: &[("ffn_norm", "pre_feedforward_layernorm"), ("post_ffw_norm", "post_feedforward_layernorm")],
        restore,
    }),
    export: Export { nests_adapters: true, config: add_old_spellings, tensor: exported, ..Export::PLAIN },
    overflows_f16: true,
    ..Family::new("gemma3", build)
};

#[derive(Clone, Module)]
struct Block {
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
    let sizes_of = |layer| {
        let sizes = Sizes::read(&layer_config(config, layer)?, dtype)?;
        Ok::<_, Error>(Sizes { zero_centered_norms: true, ..sizes })
    };
    let network = transformer(config, &sizes_of(0)?, |layer| {
        let sizes = &sizes_of(layer)?;
        let self_attn = Attention {
            window: window(config, layer)?,
            scale: config.positive("query_pre_attn_scalar")?.map(|size| size.powf(-0.5)),
            ..Attention::new(sizes, config.flag("attention_bias")?).with_head_norms()
        };
        Ok(Block {
            input_layernorm: sizes.norm(sizes.width),
            self_attn,
            post_attention_layernorm: sizes.norm(sizes.width),
            pre_feedforward_layernorm: sizes.norm(sizes.width),
            mlp: Mlp::new(sizes, config.size("intermediate_size")?, false),
            post_feedforward_layernorm: sizes.norm(sizes.width),
        })
    });
    Ok(network?.into())
}

impl Layer for Block {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let mixed = self.self_attn.forward(&self.input_layernorm.forward(x), cache);
        let x = x + self.post_attention_layernorm.forward(&mixed);
        &x + self.post_feedforward_layernorm.forward(&self.mlp.forward(&self.pre_feedforward_layernorm.forward(&x)))
    }

    fn state(&self) -> LayerState {
        self.self_attn.state()
    }
}

/// The frame around any Gemma's layers.
pub(super) fn transformer<L>(
    config: &Config,
    sizes: &Sizes,
    layer: impl FnMut(usize) -> Result<L>,
) -> Result<Transformer<L>> {
    let mut network = Transformer::new(sizes, layer)?;
    network.embedding_scale = Some((sizes.width as f32).sqrt());
    network.logit_cap = config.positive("final_logit_softcapping")?;
    Ok(network)
}

pub(super) fn slides(config: &Config, layer: usize) -> Result<bool> {
    Ok(layer_type(config, layer, SLIDING)? == Some(true))
}

pub(super) fn window(config: &Config, layer: usize) -> Result<Option<usize>> {
    slides(config, layer)?.then(|| config.size("sliding_window")).transpose()
}

/// The config of one layer, with the usual spellings of its rotation and its activation.
pub(super) fn layer_config(config: &Config, layer: usize) -> Result<Config> {
    let (mut own, kind) = (config.clone(), if slides(config, layer)? { SLIDING } else { FULL });
    let rotation = config.nested("rope_parameters")?.get(kind).cloned();
    own.set("rope_parameters", rotation.ok_or_else(|| Error::config("rope_parameters", format!("lacks `{kind}`")))?);
    own.remove("rope_scaling");
    own.set("hidden_act", config.optional("hidden_activation")?.unwrap_or(json!("gelu_pytorch_tanh")));
    Ok(own)
}

/// The `layer_types` of a model in which the last of every `pattern` layers sees everything.
pub(super) fn layer_types(config: &Config, pattern: usize) -> Result<Vec<&'static str>> {
    let layers = 1..=config.size_up_to("num_hidden_layers", MAX_LAYERS)?;
    Ok(layers.map(|number| if number.is_multiple_of(pattern) { FULL } else { SLIDING }).collect())
}

fn prepare(config: &mut Config) -> Result<()> {
    config.set_default("tie_word_embeddings", true);
    config.set_default(
        "layer_types",
        layer_types(config, config.optional_size("sliding_window_pattern")?.unwrap_or(PATTERN))?,
    );
    let rotations = config.nested("rope_parameters")?;
    let (mut full, mut sliding) = (rotations.nested(FULL)?, rotations.nested(SLIDING)?);
    full.extend(config.nested("rope_scaling")?);
    full.set_default("rope_theta", config.positive("rope_theta")?.unwrap_or(1e6));
    sliding.set_default("rope_theta", config.positive("rope_local_base_freq")?.map_or(LOCAL_BASE, f64::from));
    config.set("rope_parameters", json!({FULL: Value::from(full), SLIDING: Value::from(sliding)}));
    Ok(())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.usual_config(false)?;
    config.set("model_type", "gemma3_text");
    config.extend(file.fields(&[("rope.freq_base_swa", "rope_local_base_freq")])?);
    config.set("final_logit_softcapping", file.number("final_logit_softcapping").filter(|&cap| cap != 0.0));
    // The older spelling is for the layers that see everything, as the file's rotation is.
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
    Some(listed.iter().map(|&slides| if slides == 0 { FULL } else { SLIDING }).collect())
}

fn restore(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.update(|name| name.ends_with("norm.weight"), |sum| sum.dense().astype(DType::F32) - 1.0);
    tensors.split_qkv(config)
}

/// mlx-lm reads only these, and has other defaults.
fn add_old_spellings(config: &mut Config) -> Result<()> {
    let prepared = FAMILY.complete(config)?;
    let rotations = prepared.nested("rope_parameters")?;
    let (full, kinds) = (rotations.nested(FULL)?, prepared.required::<Vec<String>>("layer_types")?);
    *config = config.with_defaults(FAMILY.defaults);
    config.set("rope_theta", full.positive("rope_theta")?);
    config.set("rope_local_base_freq", rotations.nested(SLIDING)?.positive("rope_theta")?);
    config.set("sliding_window_pattern", kinds.iter().take_while(|kind| *kind != FULL).count() + 1);
    if full.optional::<String>("rope_type")?.is_some_and(|kind| kind != "default") {
        config.set("rope_scaling", full);
    }
    Ok(())
}

/// Beside a vision tower, the text model has the names that it was published with, which mlx-lm needs.
pub(super) fn exported(name: String, array: Array, config: &Config) -> Vec<(String, Array)> {
    let name = name.replacen(NESTED_PREFIX, "model.", 1);
    vec![(if config.get("text_config").is_some() { format!("language_model.{name}") } else { name }, array)]
}
