//! Inkling 2's attention. It has no RoPE: each query has its own sink, and its own relative position bias.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, concatenate, s, shape};
use ferrofuse_nn::{Linear, Module};

use super::layer::residual_conv;
use super::unweighted_norm;
use crate::Result;
use crate::blocks::{MAX_TAPS, ModelArgs, merge_heads, split_heads};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::{Config, MAX_HEAD_DIM};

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
    /// `[channels, distances]`: projects a head's channels of `relative_position_bias` to its bias at each distance.
    #[module(name = "relative_position_bias.proj")]
    by_distance: Array,
    #[module(setting)]
    kv_heads: usize,
    #[module(setting)]
    window: Option<usize>,
    /// Only in layers without a window.
    #[module(setting)]
    log_scaling: Option<LogScaling>,
    #[module(setting)]
    eps: f32,
}

/// Multiplies a query by `1 + alpha · ln(length / floor)` once the length is beyond the floor.
#[derive(Clone, Copy, Debug)]
struct LogScaling {
    alpha: f32,
    floor: usize,
}

/// A projection into heads, which are scaled by channel and then clipped to a maximum L2 norm.
#[derive(Clone, Module)]
struct Clipped {
    linear: Linear,
    /// `[heads, size]`.
    #[module(name = "norm.scale")]
    scale: Array,
    #[module(setting)]
    max_norm: f32,
}

/// A projection, and the weight of the short convolution after it.
#[derive(Clone, Module)]
struct Convolved {
    linear: Linear,
    sconv: ConvWeight,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there are two for each layer")]
enum ConvWeight {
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
    pub fn new(config: &Config, args: &ModelArgs, is_sliding: bool) -> Result<Attention> {
        let own = |field: &str| format!("{}{field}", if is_sliding { "swa_" } else { "" });
        let (heads, size) =
            (config.size(&own("num_attention_heads"))?, config.size_up_to(&own("head_dim"), MAX_HEAD_DIM)?);
        let kv_heads = config.divisor(&own("num_key_value_heads"), &own("num_attention_heads"))?;
        let (taps, channels) = (config.size_up_to("conv_kernel_size", MAX_TAPS)?, kv_heads * size);
        let number = |field, default| config.positive(field).map(|number| number.unwrap_or(default));
        let clipped = |size: usize, max_norm| Clipped {
            linear: args.linear(args.hidden_size, heads * size),
            scale: Array::zeros(&[heads, size], DType::F32),
            max_norm,
        };
        let sconv = match is_sliding {
            true => ConvWeight::Fixed(Array::zeros(&[channels, 1, taps], DType::F32)),
            false => ConvWeight::Dynamic {
                static_weight: Array::zeros(&[taps, channels], DType::F32),
                weight_proj: Array::zeros(&[kv_heads * taps, args.hidden_size], args.dtype),
            },
        };
        let convolved = Convolved { linear: args.linear(args.hidden_size, channels), sconv };
        let (relative, window) =
            (config.size("d_rel")?, is_sliding.then(|| config.size("sliding_window_size")).transpose()?);
        let log_scaling = LogScaling {
            alpha: config.optional("log_scaling_alpha")?.unwrap_or(0.1),
            floor: config.size("log_scaling_n_floor")?,
        };
        Ok(Attention {
            q_proj: clipped(size, number("qk_l2_clip_threshold", 512f32.sqrt())?),
            k_proj: convolved.clone(),
            v_proj: convolved,
            gate_proj: args.linear(args.hidden_size, heads * size),
            o_proj: args.linear(heads * size, args.hidden_size),
            sink_proj: args.linear(args.hidden_size, heads),
            relative_position_bias: clipped(relative, number("rel_l2_clip_threshold", 8.0)?),
            by_distance: Array::zeros(&[relative, window.map_or_else(|| config.size("rel_extent"), Ok)?], args.dtype),
            kv_heads,
            window,
            log_scaling: (!is_sliding).then_some(log_scaling),
            eps: args.rms_norm_eps,
        })
    }

    /// From the inputs of queries, keys and values, each `[batch, tokens, hidden_size]`, to one of that shape.
    pub fn forward(&self, [x, k_input, v_input]: [Array; 3], cache: &mut LayerCache) -> Array {
        let (dtype, size) = (x.dtype(), self.q_proj.scale.dim(1));
        let factor = self.log_scaling.map(|LogScaling { alpha, floor }| {
            let ratio = (cache.positions() + 1).astype(DType::F32) / floor as f32;
            (ratio.maximum(1.0).log() * alpha + 1.0).expand_dims(2).expand_dims(3)
        });
        let scaled = |projection: &Clipped| match &factor {
            Some(factor) => (projection.forward(&x) * factor).astype(dtype),
            None => projection.forward(&x).astype(dtype),
        };
        let (q, bias) = (scaled(&self.q_proj), scaled(&self.relative_position_bias).matmul(&self.by_distance));

        // Keys and values are concatenated, and go through one convolution.
        let (k, k_weight) = self.k_proj.forward(&k_input, size);
        let (v, v_weight) = self.v_proj.forward(&v_input, size);
        let (kv, kv_weight) = (concatenate(&[k, v], -1), concatenate(&[k_weight, v_weight], -2));
        let both = split_heads(&residual_conv(&kv, &kv_weight, cache), size);
        let k = clip_norm(&both.slice(s![.., ..self.kv_heads]), self.q_proj.max_norm).astype(dtype);
        let v = unweighted_norm(&both.slice(s![.., self.kv_heads..]), self.eps).astype(dtype);

        let [q, sinks, bias] = [q, self.sink_proj.forward(&x), bias].map(|by_token| by_token.swapaxes(1, 2));
        let attended = cache.attend_per_token([&q, &k, &v], [&sinks, &bias], |[sinks, bias]| {
            AttentionOptions::new().causal().window(self.window).sinks(&sinks).score_mod(|score| {
                let distance = score.distance();
                distance.less(bias.dim(3) as i32).select(score.value + score.look_up(&bias, distance), score.value)
            })
        });
        let gate = self.gate_proj.forward(&x).astype(DType::F32).sigmoid();
        self.o_proj.forward(&(gate * merge_heads(&attended)).astype(dtype))
    }

    pub fn state(&self) -> LayerState {
        let size = self.q_proj.scale.dim(1);
        let taps = match &self.k_proj.sconv {
            ConvWeight::Fixed(conv_weight) => conv_weight.dim(2),
            ConvWeight::Dynamic { static_weight, .. } => static_weight.dim(0),
        };
        let attention = LayerState::default().attention(self.kv_heads, size, size, self.window);
        attention.convolution(taps, 2 * self.kv_heads * size)
    }
}

impl Clipped {
    /// `f32 [batch, tokens, heads, size]`.
    fn forward(&self, x: &Array) -> Array {
        let heads = self.linear.forward(x).reshape(shape![x.dim(0), x.dim(1), -1, self.scale.dim(1)]);
        clip_norm(&(heads.astype(DType::F32) * &self.scale), self.max_norm)
    }
}

impl Convolved {
    /// The projection's output, and the convolution's weight for it.
    fn forward(&self, x: &Array, head_dim: usize) -> (Array, Array) {
        let conv_weight = match &self.sconv {
            ConvWeight::Fixed(conv_weight) => conv_weight.squeeze(1),
            ConvWeight::Dynamic { static_weight, weight_proj } => {
                let (batch, tokens, taps) = (x.dim(0), x.dim(1), static_weight.dim(0));
                let own = x.matmul(&weight_proj.t()).astype(DType::F32).reshape(shape![batch, tokens, -1, 1, taps]);
                let sum = own + static_weight.t().reshape(shape![-1, head_dim, taps]);
                sum.reshape(shape![batch, tokens, -1, taps]).flip(-1)
            }
        };
        (self.linear.forward(x), conv_weight)
    }
}

/// Clips the L2 norm of the last axis to `max_norm`, in `f32`.
fn clip_norm(x: &Array, max_norm: f32) -> Array {
    let wide = x.astype(DType::F32);
    // The square root has no gradient at 0.
    let length = wide.square().sum_keepdims(-1).maximum(f32::MIN_POSITIVE).sqrt();
    (f64::from(max_norm) / (length + CLIP_EPS)).minimum(1.0) * wide
}
