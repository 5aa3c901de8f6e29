//! Gemma 4's text model. Beyond Gemma 3, it has larger heads in its global layers. It may also have keys that serve as
//! values, late layers that share a KV cache, per-layer embeddings, and experts in parallel with the MLP.

mod checkpoint;
mod layer;

use ferrofuse::{Array, DType, s, shape};
use ferrofuse_nn::{Embedding, Linear, Module, RmsNorm};

pub(super) use self::checkpoint::{FAMILY, UNIFIED};
use self::layer::DecoderLayer;
use super::gemma3::{self, is_sliding};
use crate::architecture::{Architecture, Decoder, Transformer};
use crate::blocks::ModelArgs;
use crate::cache::{KeyValues, LayerState, Pass};
use crate::checkpoint::Config;
use crate::{Error, Result};

#[derive(Clone, Module)]
struct Gemma4 {
    #[module(flatten)]
    transformer: Transformer<DecoderLayer>,
    #[module(name = "model")]
    per_layer: Option<PerLayerEmbedding>,
    /// For each layer, the one whose keys and values it attends to, if not its own.
    #[module(setting)]
    sources: Vec<Option<usize>>,
}

/// Gives each layer a small input of its own, from a table and from the token's embedding.
#[derive(Clone, Module)]
struct PerLayerEmbedding {
    embed_tokens_per_layer: Embedding,
    per_layer_model_projection: Linear,
    per_layer_projection_norm: RmsNorm,
    #[module(setting)]
    size: usize,
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    if config.get("use_bidirectional_attention").is_some_and(|which| which == "all") {
        return Err(Error::config("use_bidirectional_attention", "is `all`, and only causal attention is supported"));
    }
    let layer_args = |layer| ModelArgs::from_config(&checkpoint::layer_config(config, layer)?, dtype);
    let (args, sources) = (&layer_args(0)?, kv_sources(config)?);
    let per_layer = PerLayerEmbedding::new(config, args)?;
    let input_size = per_layer.as_ref().map(|embedding| embedding.size);
    let transformer = gemma3::transformer(config, args, |layer| {
        let own = layer_args(layer)?;
        let source = sources[layer].map(layer_args).transpose()?;
        if source.is_some_and(|source| source.head_dim != own.head_dim) {
            return Err(Error::config("per_layer_config", "gives layers that share a KV cache heads of two sizes"));
        }
        DecoderLayer::new(config, &own, layer, sources[layer].is_some(), input_size)
    })?;
    Ok(Gemma4 { transformer, per_layer, sources }.into())
}

/// The last `num_kv_shared_layers` each use the KV cache of the last earlier layer of their kind.
fn kv_sources(config: &Config) -> Result<Vec<Option<usize>>> {
    const FIELD: &str = "num_kv_shared_layers";
    let kinds =
        (0..config.size("num_hidden_layers")?).map(|layer| is_sliding(config, layer)).collect::<Result<Vec<_>>>()?;
    let shared: usize = config.optional(FIELD)?.unwrap_or(0);
    let (owners, sharers) = kinds.split_at(kinds.len().saturating_sub(shared));
    let problem = || Error::config(FIELD, format!("is {shared}, which leaves a kind of layer without a KV cache"));
    let source = |kind| owners.iter().rposition(|owner| owner == kind).map(Some).ok_or_else(problem);
    owners.iter().map(|_| Ok(None)).chain(sharers.iter().map(source)).collect()
}

impl Architecture for Gemma4 {
    fn hidden_size(&self) -> usize {
        self.transformer.hidden_size
    }

    fn states(&self) -> Vec<LayerState> {
        self.transformer.layers.iter().map(DecoderLayer::state).collect()
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let mut x = self.transformer.embed(tokens);
        let inputs = self.per_layer.as_ref().map(|embedding| embedding.forward(tokens, &x));
        let mut kept: Vec<Option<KeyValues>> = Vec::new();
        for (index, layer) in self.transformer.layers.iter().enumerate() {
            let input = inputs.as_ref().map(|inputs| inputs.slice(s![.., .., index]));
            let shared = self.sources[index].and_then(|source| kept[source].as_ref());
            let is_source = self.sources.contains(&Some(index));
            let (output, key_values) = pass.layer(index, &x, |x, cache| {
                let (output, key_values) = layer.forward(x, input.as_ref(), shared, cache);
                (output, is_source.then_some(key_values))
            });
            x = output;
            kept.push(key_values);
        }
        x
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        self.transformer.norm(hidden)
    }

    fn lm_head(&self, normed: &Array) -> Option<Array> {
        Some(self.transformer.logits(normed))
    }
}

impl PerLayerEmbedding {
    fn new(config: &Config, args: &ModelArgs) -> Result<Option<PerLayerEmbedding>> {
        const SIZE: &str = "hidden_size_per_layer_input";
        const ROWS: &str = "vocab_size_per_layer_input";
        if config.optional::<usize>(SIZE)?.is_none_or(|size| size == 0) {
            return Ok(None);
        }
        let (size, rows) = (config.size(SIZE)?, config.size(ROWS)?);
        if rows < args.vocab_size {
            return Err(Error::config(ROWS, format!("is {rows}, but there are {} tokens", args.vocab_size)));
        }
        Ok(Some(PerLayerEmbedding {
            embed_tokens_per_layer: Embedding::zeros(rows, args.num_hidden_layers * size, args.dtype),
            per_layer_model_projection: args.linear(args.hidden_size, args.num_hidden_layers * size),
            per_layer_projection_norm: args.norm(size),
            size,
        }))
    }

    /// `[batch, tokens, layers, size]`.
    fn forward(&self, tokens: &Array, embedded: &Array) -> Array {
        let by_layer = |x: Array| x.reshape(shape![tokens.dim(0), tokens.dim(1), -1, self.size]);
        let looked_up = by_layer(self.embed_tokens_per_layer.forward(tokens) * (self.size as f64).sqrt());
        let projected =
            by_layer(self.per_layer_model_projection.forward(embedded) * (embedded.dim(-1) as f64).powf(-0.5));
        (self.per_layer_projection_norm.forward(&projected) + looked_up) * std::f64::consts::FRAC_1_SQRT_2
    }
}
