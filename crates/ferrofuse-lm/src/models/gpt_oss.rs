//! gpt-oss: attention with sinks and a short window in every other layer, and experts with biases and a clamped SwiGLU.
//! The experts are published in MXFP4, with the rows of gate and up interleaved.

use ferrofuse::{Array, DType, Tree, s, shape, stack};
use ferrofuse_nn::{Linear, Module, RmsNorm, Weight};
use serde_json::json;

use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{Attention, Layer, ModelArgs, Sharder, is_layer_type, topk_softmax};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::{Config, MAX_LAYERS};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::Tensors;
use crate::{Error, Result};

const FUSED_BIAS: &str = "gate_up_proj_bias";

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("vocab_size", 201_088),
        ("hidden_size", 2880),
        ("intermediate_size", 2880),
        ("num_hidden_layers", 36),
        ("num_attention_heads", 64),
        ("num_key_value_heads", 8),
        ("head_dim", 64),
        ("max_position_embeddings", 131_072),
        ("sliding_window", 128),
        ("num_local_experts", 128),
        ("num_experts_per_tok", 4),
    ],
    prepare_config,
    sanitize,
    gguf: Some(GgufLayout {
        architecture: "gpt-oss",
        config: gguf_config,
        names: &[("attn_sinks.weight", "self_attn.sinks"), ("ffn_gate_inp", "mlp.router")],
        sanitize: |tensors, config| tensors.split_qkv(config).and_then(|()| sanitize(tensors, config)),
    }),
    export: Export { fuses_experts: true, tensor: export_tensor, ..Export::DEFAULT },
    shard: |decoder, sharder| decoder.shard_each(sharder, Experts::shard),
    ..Family::new("gpt_oss", build)
};

#[derive(Clone, Module)]
struct DecoderLayer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    #[module(name = "mlp.router")]
    router: Linear,
    #[module(name = "mlp.experts")]
    experts: Experts,
}

#[derive(Clone, Module)]
struct Experts {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    /// `[experts, 2 × intermediate_size]`, interleaved.
    gate_up_proj_bias: Array,
    down_proj_bias: Array,
    #[module(setting)]
    top_k: usize,
    #[module(setting)]
    alpha: f32,
    #[module(setting)]
    limit: f32,
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let count = config.optional_size("num_experts")?.map_or_else(|| config.size("num_local_experts"), Ok)?;
    let (top_k, intermediate_size) = (config.size("num_experts_per_tok")?, config.size("intermediate_size")?);
    if top_k > count {
        return Err(Error::config("num_experts_per_tok", format!("is {top_k}, but there are {count} experts")));
    }
    let experts = Experts {
        gate_proj: Linear::zero_stack(count, args.hidden_size, intermediate_size, dtype),
        up_proj: Linear::zero_stack(count, args.hidden_size, intermediate_size, dtype),
        down_proj: Linear::zero_stack(count, intermediate_size, args.hidden_size, dtype),
        gate_up_proj_bias: Array::zeros(&[count, 2 * intermediate_size], dtype),
        down_proj_bias: Array::zeros(&[count, args.hidden_size], dtype),
        top_k,
        alpha: config.positive("swiglu_alpha")?.unwrap_or(1.702),
        limit: config.positive("swiglu_limit")?.unwrap_or(7.0),
    };
    let network = Transformer::new(args, |layer| {
        let is_sliding = is_layer_type(config, layer, "sliding_attention")?.unwrap_or(layer.is_multiple_of(2));
        Ok(DecoderLayer {
            input_layernorm: args.norm(args.hidden_size),
            self_attn: Attention {
                sinks: Some(Array::zeros(&[args.num_attention_heads], dtype)),
                sliding_window: is_sliding.then(|| config.size("sliding_window")).transpose()?,
                ..Attention::new(args, config.flag("attention_bias")?)
            },
            post_attention_layernorm: args.norm(args.hidden_size),
            router: Linear::zeros(args.hidden_size, count, true, dtype),
            experts: experts.clone(),
        })
    });
    Ok(network?.into())
}

impl Layer for DecoderLayer {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), cache);
        cache.finish(&x, |x| {
            let input = self.post_attention_layernorm.forward(x);
            x + self.experts.forward(&input, &self.router.forward(&input))
        })
    }

    fn state(&self) -> LayerState {
        self.self_attn.state()
    }
}

impl Experts {
    fn forward(&self, x: &Array, router_logits: &Array) -> Array {
        let (indices, weights) = topk_softmax(router_logits, self.top_k, true);
        let project = |linear: &Linear, rows: &Array, biases: &Array| {
            linear.forward_routed(rows, &indices) + biases.take(&indices, 0).expand_dims(-2)
        };
        let rows = x.expand_dims(-2).expand_dims(-2);
        let gate = project(&self.gate_proj, &rows, &self.gate_up_proj_bias.slice(s![.., 0..;2]));
        let up = project(&self.up_proj, &rows, &self.gate_up_proj_bias.slice(s![.., 1..;2]));
        let (gate, up) =
            (gate.astype(DType::F32).minimum(self.limit), up.astype(DType::F32).clip(-self.limit, self.limit));
        let hidden = ((&gate * self.alpha).sigmoid() * gate * (up + 1.0)).astype(x.dtype());
        let outputs = project(&self.down_proj, &hidden, &self.down_proj_bias).squeeze(-2);
        self.down_proj.sum_shards(&(outputs * weights.astype(x.dtype()).expand_dims(-1)).sum(-2))
    }

    fn shard(&mut self, sharder: &mut Sharder) {
        let channels = sharder.channels(&self.down_proj);
        channels.keep_outputs(&mut self.gate_proj);
        channels.keep_outputs(&mut self.up_proj);
        channels.keep_inputs(&mut self.down_proj);
        self.gate_up_proj_bias = self.gate_up_proj_bias.slice(s![.., channels.range(0, 2)]).copy();
        if !channels.is_first() {
            self.down_proj_bias = self.down_proj_bias.zeros_like();
        }
    }
}

fn prepare_config(config: &mut Config) -> Result<()> {
    config.set_default("attention_bias", true);
    config.set_default("rms_norm_eps", 1e-5);
    config.set_default_rope_theta(150_000.0)?;
    let yarn =
        json!({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096});
    config.set_default("rope_parameters", yarn);
    Ok(())
}

/// Gives each projection a stack `[experts, outputs, inputs]` of its own, and interleaves the gate and up biases that
/// mlx-lm and llama.cpp store separately.
fn sanitize(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.update(|name| name.ends_with("_proj"), |dense| dense.dense().swapaxes(-1, -2));
    tensors.update(
        |name| name.ends_with("_proj_blocks"),
        |blocks| {
            let blocks = blocks.dense();
            blocks.reshape(shape![blocks.dim(0), blocks.dim(1), -1])
        },
    );
    tensors.rename(|name| match name.ends_with("_proj") {
        true => format!("{name}.weight"),
        false => name.replace("_proj_blocks", "_proj.weight_packed").replace("_proj_scales", "_proj.weight_scale"),
    });
    let fused: Vec<String> =
        tensors.names().filter(|name| name.contains(".gate_up_proj.")).map(str::to_owned).collect();
    for name in fused {
        let Some(tensor) = tensors.get(&name).cloned() else { continue };
        for (first, part) in [(0, "gate_proj"), (1, "up_proj")] {
            tensors.insert(
                name.replace("gate_up_proj", part),
                tensor.map_arrays(|rows| rows.slice(s![.., first..;2]).copy()),
            );
        }
    }
    tensors.remove_if(|name| name.contains(".gate_up_proj."));

    for layer in 0..config.size_up_to("num_hidden_layers", MAX_LAYERS)? {
        let name = |part: &str| format!("model.layers.{layer}.mlp.experts.{part}");
        let separate = ["gate_proj.bias", "up_proj.bias"].map(name);
        if let [Some(gate), Some(up)] = separate.each_ref().map(|name| tensors.get(name).map(Weight::dense)) {
            tensors.insert(name(FUSED_BIAS), stack(&[&gate, &up], -1).reshape(shape![gate.dim(0), -1]));
            tensors.remove_if(|name| separate.iter().any(|bias| bias == name));
        }
    }
    tensors.rename(|name| {
        name.strip_suffix("down_proj.bias").map_or(name.to_owned(), |start| format!("{start}down_proj_bias"))
    });
    Ok(())
}

/// Dense experts as transformers has them, and quantised ones as mlx-lm does.
fn export_tensor(name: String, array: Array, config: &Config) -> Vec<(String, Array)> {
    if config.get("quantization").is_some() {
        if !name.ends_with(FUSED_BIAS) {
            return vec![(name.replace(".switch_mlp.", ".experts.").replace("_proj_bias", "_proj.bias"), array)];
        }
        let half = |first: usize, part| (name.replace(FUSED_BIAS, part), array.slice(s![.., first..;2]).copy());
        return vec![half(0, "gate_proj.bias"), half(1, "up_proj.bias")];
    }
    let array = match name.rsplit('.').next() {
        Some("gate_up_proj") => {
            let halves = array.reshape(shape![array.dim(0), 2, -1, array.dim(2)]);
            halves.swapaxes(1, 3).reshape(shape![array.dim(0), array.dim(2), -1])
        }
        Some("down_proj") => array.swapaxes(1, 2),
        _ => array,
    };
    vec![(name, array)]
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.standard_config(false)?;
    config.extend(file.fields(&[
        ("attention.sliding_window", "sliding_window"),
        ("expert_count", "num_local_experts"),
        ("expert_feed_forward_length", "intermediate_size"),
    ])?);
    let pattern = "attention.sliding_window_pattern";
    if file.integers(pattern).is_some() || file.integer(pattern).is_some_and(|period| period != 2) {
        return Err(file.error(pattern, "is set, and only a window in every other layer is supported"));
    }
    if file.number("rope.freq_base_swa").is_some_and(|base| Some(base) != file.number("rope.freq_base")) {
        return Err(file.error("rope.freq_base_swa", "differs from the other layers' base, which is not supported"));
    }
    // The model was trained without rounding the ends of YaRN's ramp, though older files do not say so.
    let mut rope_config = config.nested("rope_parameters")?;
    if rope_config.get("rope_type").is_some_and(|kind| kind == "yarn") {
        rope_config.extend(file.fields(&[("rope.scaling.yarn_truncate", "truncate")])?);
        rope_config.set_default("truncate", false);
        config.set("rope_scaling", rope_config.clone());
        config.set("rope_parameters", rope_config);
    }
    Ok(config)
}
