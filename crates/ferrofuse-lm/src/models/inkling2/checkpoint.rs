//! Inkling 2's config, and its tensors as they are published: under other names, with a padded vocabulary, and with the
//! rows of the experts' gate and up interleaved.

use ferrofuse::{Array, DType, Tree, s, shape};
use ferrofuse_nn::Weight;
use serde_json::{Value, json};

use crate::checkpoint::{Config, MAX_LAYERS, NESTED_PREFIX, layer_index};
use crate::tensors::Tensors;
use crate::{Error, Result};

pub(super) const SLIDING: &str = "hybrid_sliding";
pub(super) const FULL: &str = "hybrid";
const PUBLISHED_PREFIX: &str = "model.llm.";
const PADDED_VOCABULARY: usize = 201_024;

/// The sizes that both variants have unless a config says otherwise.
const DEFAULTS: &[(&str, usize)] = &[
    ("unpadded_vocab_size", 200_058),
    ("num_key_value_heads", 8),
    ("head_dim", 128),
    ("swa_num_key_value_heads", 8),
    ("swa_head_dim", 128),
    ("sliding_window_size", 1024),
    ("d_rel", 16),
    ("rel_extent", 1024),
    ("max_position_embeddings", 1 << 20),
    ("conv_kernel_size", 4),
    ("num_experts_per_tok", 8),
    ("route_scale", 8),
    (super::BLOCK, 6),
];

/// `(alias, field)`: an alias that is given overrides the field.
const ALIASES: &[(&str, &str)] = &[
    ("sliding_window", "sliding_window_size"),
    ("num_local_experts", "n_routed_experts"),
    ("sconv_kernel_size", "conv_kernel_size"),
    ("model_max_length", "max_position_embeddings"),
    ("intermediate_size", "moe_intermediate_size"),
    ("routed_scaling_factor", "route_scale"),
    ("route_scale", "routed_scaling_factor"),
    ("n_routed_experts", "num_experts"),
    ("unpadded_vocab_size", "vocab_size"),
];
const LOOP_FIELDS: &[(&str, &str)] = &[
    ("core_start", "loop_layer_index_start"),
    ("core_end", "loop_layer_index_end"),
    ("num_passes", "loop_num_passes"),
    ("gate_rank", "loop_gate_rank"),
];

/// Dotted parts of names: as they are published, and as the network has them.
const NAMES: &[(&str, &str)] = &[
    ("model.unembed", "lm_head"),
    ("model.embed", "model.embed_tokens"),
    ("model.embed_norm", "model.embed_tokens.embed_norm"),
    ("attn_res.output_query", "final_input.query"),
    ("attn_norm", "input_layernorm"),
    ("q_input_norm", "q_input_layernorm"),
    ("k_input_norm", "k_input_layernorm"),
    ("v_input_norm", "v_input_layernorm"),
    ("mlp_norm", "post_attention_layernorm"),
    ("controllers.attn", "q_message_gate"),
    ("controllers.k", "k_message_gate"),
    ("controllers.v", "v_message_gate"),
    ("controllers.mlp", "mlp_message_gate"),
    ("attn.wq_du", "self_attn.q_proj.linear"),
    ("attn.wk_dv", "self_attn.k_proj.linear"),
    ("attn.wv_dv", "self_attn.v_proj.linear"),
    ("attn.wr_du", "self_attn.relative_position_bias.linear"),
    ("attn.wo_ud", "self_attn.o_proj.linear"),
    ("attn.gate_attn", "self_attn.o_proj.gate_proj"),
    ("attn.attn_sink_proj", "self_attn.sink_proj"),
    ("attn.q_l2_clip", "self_attn.q_proj.norm"),
    ("attn.rel_l2_clip", "self_attn.relative_position_bias.norm"),
    ("attn.rel_logits_proj.proj", "self_attn.relative_position_bias.proj"),
    ("attn.k_sconv", "self_attn.k_proj.sconv"),
    ("attn.v_sconv", "self_attn.v_proj.sconv"),
    ("sconv.weight", "sconv.conv1d.weight"),
    ("sconv.static_w", "sconv.static_weight"),
    ("attn_sconv.weight", "post_attention_convolution.conv1d.weight"),
    ("mlp_sconv.weight", "post_mlp_convolution.conv1d.weight"),
    ("gate.bias", "gate.e_score_correction_bias"),
];
/// The same for weights that are published as bare parameters, without `.weight`.
const BARE: &[(&str, &str)] = &[
    ("sconv.weight_proj", "sconv.weight_proj.weight"),
    ("down_weight", "down_proj.weight"),
    ("gain_weight", "message_gate_proj.weight"),
    ("forget_weight", "forget_gate_proj.weight"),
];
/// Parameter lists outside the layers: the list's prefix, the parameter that each entry becomes, and the layer of the
/// first.
const QUERIES: [(&str, &str, usize); 2] = [
    ("model.attn_res.attn_queries.", "attention_input.query", 1),
    ("model.attn_res.mlp_queries.", "mlp_input.query", 0),
];

pub(super) fn prepare_config(config: &mut Config) -> Result<()> {
    *config = config.with_defaults(DEFAULTS);
    let repeated = config.nested("loop_config")?;
    for (key, field) in LOOP_FIELDS {
        if let Some(value) = repeated.get(key) {
            config.set(field, value.clone());
        }
    }
    for (alias, field) in ALIASES {
        if let Some(value) = config.get(alias).cloned() {
            config.set(field, value);
        }
    }
    for (field, only) in [
        ("scoring_func", json!("sigmoid")),
        ("n_shared_experts", json!(0)),
        ("use_value_norm_no_gamma", json!(true)),
        ("attn_res_normalize_values", json!(true)),
    ] {
        if let Some(other) = config.get(field).filter(|&value| *value != only) {
            return Err(Error::config(field, format!("is {other}, and only {only} is supported")));
        }
    }
    let local: Option<Vec<usize>> = config.optional("local_layer_ids")?;
    let is_sliding =
        |layer: usize| local.as_ref().map_or(!(layer + 1).is_multiple_of(6), |local| local.contains(&layer));
    let layers = 0..config.size_up_to("num_hidden_layers", MAX_LAYERS)?;
    let kinds = layers.map(|layer| if is_sliding(layer) { SLIDING } else { FULL });
    config.set_default("layer_types", Value::from_iter(kinds));
    config.set("tie_word_embeddings", false);
    config.set("norm_topk_prob", true);
    // The config does not say that experts are quantised. `sanitize` gives their parts the names of this method.
    config.set_default("quantization_config", json!({"quant_method": "compressed-tensors"}));
    Ok(())
}

/// Applies each `(old, new)` in turn, to whole components of a dotted name.
fn replaced<'a>(name: &str, pairs: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut name = format!(".{name}.");
    for (old, new) in pairs {
        name = name.replace(&format!(".{old}."), &format!(".{new}."));
    }
    name.trim_matches('.').to_owned()
}

fn own_name(published: &str) -> String {
    let name = published.replacen(PUBLISHED_PREFIX, "model.", 1);
    for (list, parameter, first) in QUERIES {
        if let Some(index) = name.strip_prefix(list).and_then(|index| index.parse::<u32>().ok()) {
            return format!("model.layers.{}.{parameter}", index as usize + first);
        }
    }
    let name = replaced(&name, NAMES.iter().copied());
    replaced(&name, BARE.iter().copied().filter(|(bare, _)| name.ends_with(bare)))
}

fn published_name(own: &str) -> String {
    let own = own.replacen(NESTED_PREFIX, "model.", 1);
    let listed = QUERIES.into_iter().find(|(_, parameter, _)| own.ends_with(parameter)).zip(layer_index(&own));
    let name = match listed {
        Some(((list, _, first), layer)) => format!("{list}{}", layer - first),
        None => {
            let bare = BARE.iter().filter(|_| !own.contains(".mlp."));
            replaced(&own, bare.chain(NAMES.iter().rev()).map(|&(published, own)| (own, published)))
        }
    };
    name.replacen("model.", PUBLISHED_PREFIX, 1)
}

fn is_vocabulary_matrix(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(layer, _)| layer.ends_with("embed_tokens") || layer == "lm_head")
}

pub(super) fn drop_padding(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let tokens = config.size("vocab_size")?;
    tensors.update(is_vocabulary_matrix, |rows| rows.map_arrays(|part| part.slice(s![..tokens])));
    Ok(())
}

pub(super) fn sanitize(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.rename(own_name);
    let is_fp8 = config.nested("quantization_config")?.get("quant_method").is_some_and(|method| method == "fp8");
    let is_stack = |name: &&str| name.ends_with(".w13_weight") || name.ends_with(".w2_weight");
    for name in Vec::from_iter(tensors.names().filter(is_stack).map(str::to_owned)) {
        let stored = ["", "_scale", "_amax", "_outer_scale_denominator"].map(|end| format!("{name}{end}"));
        let [codes, scales, amax, denominator] = stored.each_ref().map(|name| tensors.get(name).map(Weight::dense));
        tensors.remove_if(|name| stored.iter().any(|part| part == name));
        let global = amax.zip(denominator).map(|(amax, denominator)| denominator.astype(DType::F32) / amax);
        let by_row = [
            (if global.is_some() { "weight_packed" } else { "weight" }, codes),
            (if is_fp8 { "weight_scale_inv" } else { "weight_scale" }, scales),
        ];
        let (experts, stack) = name.rsplit_once('.').unwrap_or_default();
        let projections = if stack == "w2_weight" { &["down_proj"][..] } else { &["gate_proj", "up_proj"] };
        for (first, projection) in projections.iter().enumerate() {
            let own =
                |rows: &Array| if projections.len() > 1 { rows.slice(s![.., first..;2]).copy() } else { rows.clone() };
            let parts = by_row.iter().filter_map(|(part, rows)| Some((*part, own(rows.as_ref()?))));
            for (part, tensor) in parts.chain(global.clone().map(|global| ("weight_global_scale", global))) {
                tensors.insert(format!("{experts}.{projection}.{part}"), tensor);
            }
        }
    }
    drop_padding(tensors, config)
}

pub(super) fn export_tensor(name: String, mut array: Array, config: &Config) -> Vec<(String, Array)> {
    if is_vocabulary_matrix(&name) {
        let text = config.get("text_config").map_or(config.get("vocab_size"), |text| text.get("vocab_size"));
        let padded = text.and_then(Value::as_u64).map_or(PADDED_VOCABULARY, |rows| rows as usize);
        array = array.pad(&[(0, padded.saturating_sub(array.dim(0))), (0, 0)]);
    }
    if name.ends_with(".gate_up_proj") {
        array = array.reshape(shape![array.dim(0), 2, -1, array.dim(2)]).swapaxes(1, 2).reshape(array.shape());
    }
    let name =
        name.replace("experts.gate_up_proj", "experts.w13_weight").replace("experts.down_proj", "experts.w2_weight");
    vec![(published_name(&name), array)]
}
