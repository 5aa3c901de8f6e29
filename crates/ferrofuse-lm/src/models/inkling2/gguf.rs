//! Inkling 2 as llama.cpp stores it.

use ferrofuse::{Array, s, shape, stack};
use ferrofuse_nn::Weight;
use serde_json::Value;

use super::checkpoint::{FULL, SLIDING, drop_padding};
use crate::Result;
use crate::checkpoint::{Config, MAX_LAYERS, layer_index};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::Tensors;

const MESSAGE_QUERIES: &str = "loop_msg_query.weight";

pub(super) const LAYOUT: GgufLayout = GgufLayout {
    architecture: "inkling2",
    config,
    names: &[
        ("token_embd_norm", "model.embed_tokens.embed_norm"),
        ("output_res_query.weight", "model.final_input.query"),
        ("attn_res_query.weight", "attention_input.query"),
        ("ffn_res_query.weight", "mlp_input.query"),
        ("attn_q_inp_norm", "q_input_layernorm"),
        ("attn_k_inp_norm", "k_input_layernorm"),
        ("attn_v_inp_norm", "v_input_layernorm"),
        ("attn_q", "self_attn.q_proj.linear"),
        ("attn_k", "self_attn.k_proj.linear"),
        ("attn_v", "self_attn.v_proj.linear"),
        ("attn_output", "self_attn.o_proj.linear"),
        ("attn_gate", "self_attn.o_proj.gate_proj"),
        ("attn_sink_proj", "self_attn.sink_proj"),
        ("attn_q_clip.weight", "self_attn.q_proj.norm.scale"),
        ("attn_rel", "self_attn.relative_position_bias.linear"),
        ("attn_rel_clip.weight", "self_attn.relative_position_bias.norm.scale"),
        ("attn_rel_bias.weight", "self_attn.relative_position_bias.proj"),
        ("attn_k_conv", "self_attn.k_proj.sconv.conv1d"),
        ("attn_v_conv", "self_attn.v_proj.sconv.conv1d"),
        ("attn_k_conv_proj", "self_attn.k_proj.sconv.weight_proj"),
        ("attn_v_conv_proj", "self_attn.v_proj.sconv.weight_proj"),
        ("attn_post_conv", "post_attention_convolution.conv1d"),
        ("ffn_post_conv", "post_mlp_convolution.conv1d"),
        ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ],
    sanitize: sanitize_gguf,
};

/// The parts of the names of a loop's gates, such as `loop_q_ctrl_down`.
const GATES: [(&str, &str); 5] = [
    (".loop_ffn_", ".mlp_"),
    (".loop_", "."),
    ("_ctrl_down.", "_message_gate.down_proj."),
    ("_ctrl_gain.", "_message_gate.message_gate_proj."),
    ("_ctrl_forget.", "_message_gate.forget_gate_proj."),
];

fn config(file: &GgufFile) -> Result<Config> {
    file.check_is_causal()?;
    let mut config = file.fields(&[
        ("block_count", "num_hidden_layers"),
        ("context_length", "max_position_embeddings"),
        ("embedding_length", "hidden_size"),
        ("vocab_size_unpadded", "unpadded_vocab_size"),
        ("attention.key_length", "head_dim"),
        ("attention.key_length_swa", "swa_head_dim"),
        ("attention.sliding_window", "sliding_window_size"),
        ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
        ("attention.qk_clip", "qk_l2_clip_threshold"),
        ("attention.relative_length", "d_rel"),
        ("attention.relative_extent", "rel_extent"),
        ("attention.relative_clip", "rel_l2_clip_threshold"),
        ("attention.log_scale_floor", "log_scaling_n_floor"),
        ("attention.log_scale_alpha", "log_scaling_alpha"),
        ("attn_res.block_size", super::BLOCK),
        ("shortconv.l_cache", "conv_kernel_size"),
        ("expert_count", "n_routed_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_weights_scale", "route_scale"),
        ("activation.situ_beta", "mlp_gate_softcap"),
        ("activation.situ_linear_beta", "mlp_up_softcap"),
        ("final_logit_softcapping", "final_logit_softcapping"),
        ("loop.start", "loop_layer_index_start"),
        ("loop.end", "loop_layer_index_end"),
        ("loop.count", "loop_num_passes"),
        ("loop.gate_rank", "loop_gate_rank"),
    ])?;
    config.set("model_type", format!("{}_text", file.architecture));
    let pattern = "attention.sliding_window_pattern";
    let is_sliding = file.integers(pattern).ok_or_else(|| file.error(pattern, "is missing"))?;
    let kinds = is_sliding.iter().map(|&flag| if flag == 0 { FULL } else { SLIDING });
    config.set("layer_types", Value::from_iter(kinds));
    for (key, field) in
        [("attention.head_count", "num_attention_heads"), ("attention.head_count_kv", "num_key_value_heads")]
    {
        for (prefix, kind) in [("", 0), ("swa_", 1)] {
            let layer = is_sliding.iter().position(|&flag| flag == kind).unwrap_or(0);
            let count = file.integers(key).and_then(|counts| counts.get(layer).copied()).or(file.integer(key));
            config.set(&format!("{prefix}{field}"), count);
        }
    }
    Ok(config)
}

fn sanitize_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let of_layer = |layer| tensors.get(&format!("model.layers.{layer}.{MESSAGE_QUERIES}")).map(Weight::dense);
    let queries: Vec<Array> = (0..config.size_up_to("num_hidden_layers", MAX_LAYERS)?).filter_map(of_layer).collect();
    if !queries.is_empty() {
        let (all, hidden_size) = (stack(&queries, 0), config.size("hidden_size")?);
        for (name, rows) in [("queries", all.slice(s![.., 0..;3])), ("kv_queries", all.slice(s![.., 1..3]))] {
            tensors.insert(format!("model.middle_cycle_cross_pass_{name}"), rows.reshape(shape![-1, hidden_size]));
        }
        tensors.remove_if(|name| name.ends_with(MESSAGE_QUERIES));
    }
    let kinds: Vec<String> = config.required("layer_types")?;
    tensors.rename(|name| {
        let mut name = name.to_owned();
        for (old, new) in GATES {
            name = name.replace(old, new);
        }
        let is_full = layer_index(&name).and_then(|layer| kinds.get(layer)).is_some_and(|kind| kind == FULL);
        if is_full { name.replace(".sconv.conv1d.weight", ".sconv.static_weight") } else { name }
    });
    tensors.update(|name| name.ends_with(".static_weight"), |conv_weight| conv_weight.dense().t().flip(0));
    tensors.update(|name| name.ends_with(".conv1d.weight"), |conv_weight| conv_weight.dense().expand_dims(1));
    tensors.update(|name| name.ends_with("_bias.proj"), |table| table.dense().t());
    drop_padding(tensors, config)
}
