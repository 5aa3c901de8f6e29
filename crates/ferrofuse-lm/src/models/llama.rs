//! Llama: a pre-norm decoder with rotary, grouped-query attention and a gated MLP. The other families build on it.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, s, shape};
use ferrofuse_nn::{Embedding, Linear, Module, RmsNorm};

use super::{Family, FeedForward, Mixer, Sizes, silu};
use crate::Result;
use crate::cache::{Batch, Cache, LayerCache, LayerState, Pass};
use crate::checkpoint::{Config, Rotated};

pub(super) const FAMILY: Family = Family {
    build,
    defaults: &[
        ("vocab_size", 32_000),
        ("hidden_size", 4096),
        ("intermediate_size", 11_008),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("max_position_embeddings", 2048),
    ],
    rotated: Rotated::All,
    harmless_modules: &[],
};

fn build(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    let (attention_bias, mlp_bias) = (config.flag("attention_bias")?, config.flag("mlp_bias")?);
    let hidden = config.size("intermediate_size")?;
    Decoder::new(sizes, |_| {
        Ok(Block::new(sizes, Attention::new(sizes, attention_bias), Mlp::new(sizes, hidden, mlp_bias)))
    })
}

/// The network of a language model. Its parameters are named as in transformers.
#[derive(Clone, Module)]
pub struct Decoder {
    #[module(name = "model.embed_tokens")]
    embed_tokens: Embedding,
    #[module(name = "model.layers")]
    layers: Vec<Block>,
    #[module(name = "model.norm")]
    norm: RmsNorm,
    /// Absent where the embedding serves as the head.
    lm_head: Option<Linear>,
    #[module(setting)]
    sizes: Sizes,
}

impl Decoder {
    pub(super) fn new(sizes: &Sizes, block: impl Fn(usize) -> Result<Block>) -> Result<Decoder> {
        Ok(Decoder {
            embed_tokens: Embedding::zeros(sizes.vocabulary, sizes.width, sizes.dtype),
            layers: (0..sizes.layers).map(block).collect::<Result<_>>()?,
            norm: sizes.norm(sizes.width),
            lm_head: (!sizes.tied).then(|| sizes.linear(sizes.width, sizes.vocabulary)),
            sizes: sizes.clone(),
        })
    }

    /// The hidden states `[batch, tokens, width]` of whole sequences `[batch, tokens]`, with no cache.
    pub fn forward(&self, tokens: &Array) -> Array {
        self.run(tokens, &mut Pass::whole(tokens))
    }

    /// [`Decoder::forward`], whose gradient computes the inside of each block again instead of keeping it.
    pub(crate) fn forward_in_checkpoints(&self, tokens: &Array) -> Array {
        self.run(tokens, &mut Pass::whole(tokens).in_checkpoints())
    }

    /// The hidden states of the next tokens of the sequences in `batch`, which it adds to the cache.
    pub fn forward_cached(&self, tokens: &Array, batch: &Batch, cache: &mut Cache) -> Array {
        let mut pass = Pass::cached(&[(tokens, batch)], cache);
        self.run(&pass.tokens(), &mut pass)
    }

    /// From hidden states `[.., width]` to a score for each token of the vocabulary.
    pub fn logits(&self, hidden: &Array) -> Array {
        let hidden = self.norm.forward(hidden);
        match &self.lm_head {
            Some(head) => head.forward(&hidden),
            None => self.embed_tokens.as_linear(&hidden),
        }
    }

    /// The hidden states after the final norm.
    pub(crate) fn last_hidden_state(&self, hidden: &Array) -> Array {
        self.norm.forward(hidden)
    }

    pub(crate) fn has_head(&self) -> bool {
        self.lm_head.is_some() || self.sizes.tied
    }

    /// The size of a hidden state.
    pub(crate) fn width(&self) -> usize {
        self.sizes.width
    }

    /// Lengths of one class rotate their tokens alike.
    pub(crate) fn length_class(&self, length: usize) -> usize {
        self.sizes.rope.length_class(length)
    }

    /// What each layer keeps of a sequence.
    pub(crate) fn states(&self) -> Vec<LayerState> {
        self.layers.iter().map(|block| block.mixer.state()).collect()
    }

    pub(crate) fn run(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let mut x = self.embed_tokens.forward(tokens);
        for (index, block) in self.layers.iter().enumerate() {
            x = pass.layer(index, &x, |x, cache| block.forward(x, cache));
        }
        x
    }
}

#[derive(Clone, Module)]
pub(super) struct Block {
    input_layernorm: RmsNorm,
    #[module(flatten)]
    mixer: Mixer,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

impl Block {
    pub fn new(sizes: &Sizes, mixer: impl Into<Mixer>, mlp: impl Into<FeedForward>) -> Block {
        Block {
            input_layernorm: sizes.norm(sizes.width),
            mixer: mixer.into(),
            post_attention_layernorm: sizes.norm(sizes.width),
            mlp: mlp.into(),
        }
    }

    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let x = x + self.mixer.forward(&self.input_layernorm.forward(x), cache);
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x))
    }
}

#[derive(Clone, Module)]
pub(super) struct Attention {
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    pub o_proj: Linear,
    pub q_norm: Option<RmsNorm>,
    pub k_norm: Option<RmsNorm>,
    /// Whether each head of `q_proj` is followed by a gate for that head's output.
    #[module(setting)]
    pub gated: bool,
    /// How many tokens each one sees, itself included, if not all before it.
    #[module(setting)]
    pub window: Option<usize>,
    #[module(setting)]
    pub sizes: Sizes,
}

impl Attention {
    pub fn new(sizes: &Sizes, bias: bool) -> Attention {
        let linear = |inputs, outputs| Linear::zeros(inputs, outputs, bias, sizes.dtype);
        Attention {
            q_proj: linear(sizes.width, sizes.heads * sizes.head_size),
            k_proj: linear(sizes.width, sizes.kv_heads * sizes.head_size),
            v_proj: linear(sizes.width, sizes.kv_heads * sizes.head_size),
            o_proj: linear(sizes.heads * sizes.head_size, sizes.width),
            q_norm: None,
            k_norm: None,
            gated: false,
            window: None,
            sizes: sizes.clone(),
        }
    }

    pub fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let Sizes { heads, kv_heads, head_size, .. } = self.sizes;
        let (batch, tokens) = (x.dim(0), x.dim(1));
        let project = |linear: &Linear, heads: usize| linear.forward(x).reshape(shape![batch, tokens, heads, -1]);
        let rotate = |x: Array, norm: &Option<RmsNorm>| {
            let x = norm.as_ref().map_or(x.clone(), |norm| norm.forward(&x));
            cache.rotate(&x.swapaxes(1, 2), &self.sizes.rope)
        };

        let queries = project(&self.q_proj, heads);
        let q = rotate(queries.slice(s![.., .., .., ..head_size]), &self.q_norm);
        let k = rotate(project(&self.k_proj, kv_heads), &self.k_norm);
        let v = project(&self.v_proj, kv_heads).swapaxes(1, 2);

        let mut mixed = cache.attend(&q, &k, &v, &AttentionOptions::new().causal().window(self.window)).swapaxes(1, 2);
        if self.gated {
            mixed *= queries.slice(s![.., .., .., head_size..]).sigmoid();
        }
        self.o_proj.forward(&mixed.reshape(shape![batch, tokens, -1]))
    }

    pub fn state(&self) -> LayerState {
        let Sizes { kv_heads, head_size, .. } = self.sizes;
        LayerState::default().attention(kv_heads, head_size, head_size, self.window)
    }
}

#[derive(Clone, Module)]
pub(super) struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Mlp {
    pub fn new(sizes: &Sizes, hidden: usize, bias: bool) -> Mlp {
        Mlp {
            gate_proj: Linear::zeros(sizes.width, hidden, bias, sizes.dtype),
            up_proj: Linear::zeros(sizes.width, hidden, bias, sizes.dtype),
            down_proj: Linear::zeros(hidden, sizes.width, bias, sizes.dtype),
        }
    }

    pub fn forward(&self, x: &Array) -> Array {
        self.down_proj.forward(&(silu(&self.gate_proj.forward(x)) * self.up_proj.forward(x)))
    }
}
