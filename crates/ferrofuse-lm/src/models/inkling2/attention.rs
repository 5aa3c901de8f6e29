//! Inkling 2's attention. It rotates nothing: each query makes its own sink, and its own bias for each distance.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, concatenate, s, shape};
use ferrofuse_nn::{Linear, Module};

use super::layer::smoothed;
use super::unweighted_norm;
use crate::Result;
use crate::blocks::{MAX_TAPS, Sizes, join_heads, split_heads};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::{Config, MAX_HEAD_SIZE};

const CLIP_EPS: f32 = 1e-6;

#[derive(Clone, Module)]
pub(super) struct Attention {
    q_proj: Clipped,
    k_proj: Convolved,
    v_proj: Convolved,
    #[module(name = "o_proj.gate_proj")]
    gate_proj: Linear,
    #[module(name = "o_proj.linear")]
    o_proj: Linear,
    sink_proj: Linear,
    relative_position_bias: Clipped,
    /// `[channels, distances]`: from what that gives a head to its bias at each distance.
    #[module(name = "relative_position_bias.proj")]
    by_distance: Array,
    #[module(setting)]
    kv_heads: usize,
    #[module(setting)]
    window: Option<usize>,
    /// `(alpha, floor)`: without a window, queries grow by `alpha · ln(length / floor)` beyond that floor.
    #[module(setting)]
    growth: Option<(f32, usize)>,
    #[module(setting)]
    eps: f32,
}

/// A projection into heads, which are scaled by channel and then kept within a length.
#[derive(Clone, Module)]
struct Clipped {
    linear: Linear,
    /// `[heads, size]`.
    #[module(name = "norm.scale")]
    scale: Array,
    #[module(setting)]
    longest: f32,
}

/// A projection, and the filters of the convolution after it.
#[derive(Clone, Module)]
struct Convolved {
    linear: Linear,
    sconv: Filters,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there are two for each layer")]
enum Filters {
    /// `[channels, 1, taps]`.
    Fixed(#[module(name = "conv1d.weight")] Array),
    /// `[taps, channels]`, to which each token adds taps for each head. Both start with the newest input's.
    Dynamic {
        static_weight: Array,
        /// No linear layer, so that it gets no adapter: PEFT would not find the factors under this name.
        #[module(name = "weight_proj.weight")]
        weight_proj: Array,
    },
}

impl Attention {
    pub fn new(config: &Config, sizes: &Sizes, slides: bool) -> Result<Attention> {
        let own = |field: &str| format!("{}{field}", if slides { "swa_" } else { "" });
        let (heads, size) =
            (config.size(&own("num_attention_heads"))?, config.size_up_to(&own("head_dim"), MAX_HEAD_SIZE)?);
        let kv_heads = config.divisor(&own("num_key_value_heads"), &own("num_attention_heads"))?;
        let (taps, channels) = (config.size_up_to("conv_kernel_size", MAX_TAPS)?, kv_heads * size);
        let number = |field, default| config.positive(field).map(|number| number.unwrap_or(default));
        let clipped = |size: usize, longest| Clipped {
            linear: sizes.linear(sizes.width, heads * size),
            scale: Array::zeros(&[heads, size], DType::F32),
            longest,
        };
        let sconv = match slides {
            true => Filters::Fixed(Array::zeros(&[channels, 1, taps], DType::F32)),
            false => Filters::Dynamic {
                static_weight: Array::zeros(&[taps, channels], DType::F32),
                weight_proj: Array::zeros(&[kv_heads * taps, sizes.width], sizes.dtype),
            },
        };
        let convolved = Convolved { linear: sizes.linear(sizes.width, channels), sconv };
        let (relative, window) =
            (config.size("d_rel")?, slides.then(|| config.size("sliding_window_size")).transpose()?);
        let growth = (config.optional("log_scaling_alpha")?.unwrap_or(0.1), config.size("log_scaling_n_floor")?);
        Ok(Attention {
            q_proj: clipped(size, number("qk_l2_clip_threshold", 512f32.sqrt())?),
            k_proj: convolved.clone(),
            v_proj: convolved,
            gate_proj: sizes.linear(sizes.width, heads * size),
            o_proj: sizes.linear(heads * size, sizes.width),
            sink_proj: sizes.linear(sizes.width, heads),
            relative_position_bias: clipped(relative, number("rel_l2_clip_threshold", 8.0)?),
            by_distance: Array::zeros(&[relative, window.map_or_else(|| config.size("rel_extent"), Ok)?], sizes.dtype),
            kv_heads,
            window,
            growth: (!slides).then_some(growth),
            eps: sizes.eps,
        })
    }

    /// From the inputs of queries, keys and values, each `[batch, tokens, width]`, to one of that shape.
    pub fn forward(&self, [x, of_keys, of_values]: [Array; 3], cache: &mut LayerCache) -> Array {
        let (dtype, size) = (x.dtype(), self.q_proj.scale.dim(1));
        let growth = self.growth.map(|(alpha, floor)| {
            let ratio = (cache.positions() + 1).astype(DType::F32) / floor as f32;
            (ratio.maximum(1.0).log() * alpha + 1.0).expand_dims(2).expand_dims(3)
        });
        let grown = |heads: &Clipped| growth.iter().fold(heads.forward(&x), |x, growth| x * growth).astype(dtype);
        let (q, bias) = (grown(&self.q_proj), grown(&self.relative_position_bias).matmul(&self.by_distance));

        // Keys and values go through one convolution, side by side.
        let (k, v) = (self.k_proj.forward(&of_keys, size), self.v_proj.forward(&of_values, size));
        let both = split_heads(&smoothed(&concatenate(&[k.0, v.0], -1), &concatenate(&[k.1, v.1], -2), cache), size);
        let k = within_length(&both.slice(s![.., ..self.kv_heads]), self.q_proj.longest).astype(dtype);
        let v = unweighted_norm(&both.slice(s![.., self.kv_heads..]), self.eps).astype(dtype);

        let [q, sinks, bias] = [q, self.sink_proj.forward(&x), bias].map(|by_token| by_token.swapaxes(1, 2));
        let mixed = cache.attend_per_token([&q, &k, &v], [&sinks, &bias], |[sinks, bias]| {
            AttentionOptions::new().causal().window(self.window).sinks(&sinks).score_mod(|score| {
                let distance = score.distance();
                distance.less(bias.dim(3) as i32).select(score.value + score.look_up(&bias, distance), score.value)
            })
        });
        let gate = self.gate_proj.forward(&x).astype(DType::F32).sigmoid();
        self.o_proj.forward(&(gate * join_heads(&mixed)).astype(dtype))
    }

    pub fn state(&self) -> LayerState {
        let size = self.q_proj.scale.dim(1);
        let taps = match &self.k_proj.sconv {
            Filters::Fixed(filters) => filters.dim(2),
            Filters::Dynamic { static_weight, .. } => static_weight.dim(0),
        };
        let attention = LayerState::default().attention(self.kv_heads, size, size, self.window);
        attention.convolution(taps, 2 * self.kv_heads * size)
    }
}

impl Clipped {
    /// `f32 [batch, tokens, heads, size]`.
    fn forward(&self, x: &Array) -> Array {
        let heads = self.linear.forward(x).reshape(shape![x.dim(0), x.dim(1), -1, self.scale.dim(1)]);
        within_length(&(heads.astype(DType::F32) * &self.scale), self.longest)
    }
}

impl Convolved {
    /// The projection, and its filters.
    fn forward(&self, x: &Array, head_size: usize) -> (Array, Array) {
        let filters = match &self.sconv {
            Filters::Fixed(filters) => filters.squeeze(1),
            Filters::Dynamic { static_weight, weight_proj } => {
                let (batch, tokens, taps) = (x.dim(0), x.dim(1), static_weight.dim(0));
                let own = x.matmul(&weight_proj.t()).astype(DType::F32).reshape(shape![batch, tokens, -1, 1, taps]);
                let sum = own + static_weight.t().reshape(shape![-1, head_size, taps]);
                sum.reshape(shape![batch, tokens, -1, taps]).flip(-1)
            }
        };
        (self.linear.forward(x), filters)
    }
}

/// The last axis, shortened if it is longer than this. It is in `f32`.
fn within_length(x: &Array, longest: f32) -> Array {
    let wide = x.astype(DType::F32);
    // The root has no gradient at 0.
    let length = wide.square().sum_keepdims(-1).maximum(f32::MIN_POSITIVE).sqrt();
    (f64::from(longest) / (length + CLIP_EPS)).minimum(1.0) * wide
}
