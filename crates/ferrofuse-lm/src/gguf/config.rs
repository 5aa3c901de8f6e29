//! Makes a model's config from a GGUF file's metadata and from which tensors it has.

use std::path::Path;

use ferrofuse::Device;
use ferrofuse::io::{self, Gguf};
use serde_json::json;

use super::{Metadata, object, rope};
use crate::checkpoint::{Config, MAX_HEAD_DIM};
use crate::{Error, Result};

const SIGMOID_GATING: i64 = 2;
/// The keys after the architecture's name, with their fields.
const SIZES: &[(&str, &str)] = &[
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
];

/// A GGUF file, for a family to make its config from. Keys are given without the architecture's prefix.
pub struct GgufFile<'a> {
    path: &'a Path,
    contents: Gguf,
    pub(crate) architecture: String,
}

impl<'a> GgufFile<'a> {
    pub(crate) fn open(path: &'a Path) -> Result<GgufFile<'a>> {
        let contents = Device::cpu().scope(|| io::load_gguf(path))?;
        let metadata = Metadata { path, values: &contents.metadata };
        if metadata.text("general.type") == Some("adapter") {
            return Err(Error::file(path, "this is an adapter, not a model; adapters are read in PEFT's format only"));
        }
        let key = "general.architecture";
        let architecture = metadata.text(key).ok_or_else(|| metadata.error(key, "is missing"))?.to_owned();
        Ok(GgufFile { path, contents, architecture })
    }

    /// The config that a family makes of the file, with the fields that all families share.
    pub(crate) fn config(&self, model_type: &str, own: fn(&GgufFile) -> Result<Config>) -> Result<Config> {
        self.check_supported()?;
        let mut config = own(self)?;
        config.set_default("model_type", model_type);
        config.set("vocab_size", self.rows("token_embd.weight")?);
        config.set("tie_word_embeddings", !self.has_tensor("output.weight"));
        Ok(config)
    }

    /// The config of a model like Llama or Qwen3, with or without experts: its sizes, biases and RoPE.
    ///
    /// `partial_rope` says whether the family supports RoPE on a part of each head.
    pub fn standard_config(&self, partial_rope: bool) -> Result<Config> {
        self.check_is_causal()?;
        let mut config = self.fields(SIZES)?;
        for (field, size) in default_sizes(&config)? {
            config.set_default(field, size);
        }
        // The block count includes the multi-token prediction layers, which come last.
        let extra = self.integer("nextn_predict_layers").unwrap_or(0);
        let layers = (config.size("num_hidden_layers")? as i64).saturating_sub(extra);
        let with = |tensor: &str, layer: i64| self.has_tensor(&format!("blk.{layer}.{tensor}"));
        let present = || (0..layers).take_while(|&layer| with("attn_norm.weight", layer));
        let has_bias =
            |stems: &[&str]| present().any(|layer| stems.iter().any(|stem| with(&format!("{stem}.bias"), layer)));
        config.set("num_hidden_layers", layers);
        config.set("attention_bias", has_bias(&["attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output"]));
        config.set("mlp_bias", has_bias(&["ffn_gate", "ffn_up", "ffn_down"]));
        if config.get("num_experts").is_some() {
            let dense: Vec<i64> = present().filter(|&layer| !with("ffn_gate_inp.weight", layer)).collect();
            let routing = json!({"norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": dense});
            config.extend(object(routing).into());
        }
        let rope_config = self.rope_config(config.size_up_to("head_dim", MAX_HEAD_DIM)?, partial_rope)?;
        config.extend(rope_config);
        Ok(config)
    }

    /// Fails if the file asks for bidirectional attention.
    pub fn check_is_causal(&self) -> Result<()> {
        if self.metadata().flag(&self.key("attention.causal")) == Some(false) {
            return Err(self.error("attention.causal", "is false, and only causal attention is supported"));
        }
        Ok(())
    }

    /// Fails unless the file asks for sigmoid routing.
    pub fn check_sigmoid_routing(&self) -> Result<()> {
        if self.integer("expert_gating_func") != Some(SIGMOID_GATING) {
            return Err(self.error("expert_gating_func", "does not name a sigmoid, and no other is supported here"));
        }
        Ok(())
    }

    /// The config's fields for the RoPE of heads of this size, both under their legacy names and as `rope_parameters`.
    pub fn rope_config(&self, head_dim: usize, partial_rope: bool) -> Result<Config> {
        Ok(rope::fields(self.metadata(), &self.architecture, head_dim, partial_rope, &self.contents)?.into())
    }

    /// Copies the `(key, field)` pairs whose keys the file has into a config. Each key must hold a single value.
    pub fn fields(&self, keys: &[(&str, &str)]) -> Result<Config> {
        Ok(self.metadata().fields(&self.architecture, keys)?.into())
    }

    /// A key that holds an integer.
    pub fn integer(&self, key: &str) -> Option<i64> {
        self.metadata().integer(&self.key(key))
    }

    /// A key that holds a list of integers, or of booleans as 0 and 1.
    pub fn integers(&self, key: &str) -> Option<&[i64]> {
        self.metadata().integers(&self.key(key))
    }

    /// A key that holds a number.
    pub fn number(&self, key: &str) -> Option<f64> {
        self.metadata().number(&self.key(key))
    }

    /// Whether there is a tensor of this name, such as `blk.0.attn_v.weight`.
    pub fn has_tensor(&self, tensor: &str) -> bool {
        self.contents.arrays.contains_key(tensor) || self.contents.quantized.contains_key(tensor)
    }

    /// The rows of a tensor that must be there.
    pub fn rows(&self, tensor: &str) -> Result<usize> {
        match (self.contents.quantized.get(tensor), self.contents.arrays.get(tensor)) {
            (Some(packed), _) => Ok(packed.shape().first().copied().unwrap_or(0)),
            (_, Some(array)) => Ok(array.check().map(|()| array.dim(0))?),
            _ => Err(Error::tensor(tensor, "is missing from the file")),
        }
    }

    /// The error for a key that is missing or cannot be followed.
    pub fn error(&self, key: &str, problem: &str) -> Error {
        self.metadata().error(&self.key(key), problem)
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn metadata(&self) -> Metadata<'_> {
        Metadata { path: self.path, values: &self.contents.metadata }
    }

    /// Fails on a key that would make llama.cpp compute something else than any family here does.
    fn check_supported(&self) -> Result<()> {
        if self.contents.metadata.contains_key("prism.hadamard.version") {
            return Err(Error::Unsupported("weights with a Hadamard transform folded in are not supported".to_owned()));
        }
        if self.integer("expert_group_count").is_some_and(|count| count > 1) {
            return Err(self.error("expert_group_count", "is above 1, and experts in groups are not supported"));
        }
        Ok(())
    }
}

/// What llama.cpp takes for the sizes that a file leaves out. transformers' defaults are others.
fn default_sizes(sizes: &Config) -> Result<Vec<(&'static str, usize)>> {
    let heads = sizes.size("num_attention_heads")?;
    let mut defaults = vec![("num_key_value_heads", heads), ("head_dim", sizes.size("hidden_size")? / heads)];
    let count = |field| sizes.optional::<usize>(field).map(|count| count.filter(|&count| count > 0));
    if let (Some(intermediate_size), Some(active)) = (count("intermediate_size")?, count("num_experts_per_tok")?) {
        defaults.extend([
            ("moe_intermediate_size", intermediate_size / active),
            ("shared_expert_intermediate_size", intermediate_size),
        ]);
    }
    Ok(defaults)
}
