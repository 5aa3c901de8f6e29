//! Gated DeltaNet: a short causal convolution and then the gated delta rule, whose state does not grow with the text.

use ferrofuse::{Array, DType, s, shape};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::{Activation, Sizes};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::Config;
use crate::{Error, Result};

const MAX_TAPS: usize = 16;
const UNIT_LENGTH_EPS: f32 = 1e-6;

/// Linear attention by the gated delta rule.
#[derive(Clone, Module)]
pub struct DeltaNet {
    in_proj_qkv: Linear,
    in_proj_z: Linear,
    in_proj_b: Linear,
    in_proj_a: Linear,
    /// `[channels, 1, taps]`.
    #[module(name = "conv1d.weight")]
    filters: Array,
    #[module(name = "A_log")]
    log_decay_rate: Array,
    dt_bias: Array,
    norm: RmsNorm,
    out_proj: Linear,
    #[module(setting)]
    heads: Heads,
}

#[derive(Clone, Copy, Debug)]
struct Heads {
    keys: usize,
    key_size: usize,
    values: usize,
    value_size: usize,
}

impl DeltaNet {
    /// The layer that a config's `linear_*` fields describe.
    pub fn new(config: &Config, sizes: &Sizes) -> Result<DeltaNet> {
        if sizes.activation != Activation::Silu {
            return Err(Error::config("hidden_act", "must be `silu` in a model with Gated DeltaNet layers"));
        }
        let heads = Heads {
            keys: config.divisor("linear_num_key_heads", "linear_num_value_heads")?,
            key_size: config.size("linear_key_head_dim")?,
            values: config.size("linear_num_value_heads")?,
            value_size: config.size("linear_value_head_dim")?,
        };
        let value_width = heads.values * heads.value_size;
        let channels = 2 * heads.keys * heads.key_size + value_width;
        Ok(DeltaNet {
            in_proj_qkv: sizes.linear(sizes.width, channels),
            in_proj_z: sizes.linear(sizes.width, value_width),
            in_proj_b: sizes.linear(sizes.width, heads.values),
            in_proj_a: sizes.linear(sizes.width, heads.values),
            filters: Array::zeros(&[channels, 1, config.size_up_to("linear_conv_kernel_dim", MAX_TAPS)?], sizes.dtype),
            log_decay_rate: Array::zeros(&[heads.values], DType::F32),
            dt_bias: Array::zeros(&[heads.values], DType::F32),
            // The definition divides the queries by the root of the key size. The output is linear in them and goes
            // straight into this norm, so a larger epsilon does the same.
            norm: RmsNorm::new(heads.value_size, sizes.eps * heads.key_size as f32, sizes.dtype),
            out_proj: sizes.linear(value_width, sizes.width),
            heads,
        })
    }

    /// From `[batch, tokens, width]` to the same.
    pub fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let Heads { keys, key_size, value_size, .. } = self.heads;
        let (batch, tokens, key_width) = (x.dim(0), x.dim(1), keys * key_size);
        let split = |x: Array, size: usize| x.reshape(shape![batch, tokens, -1, size]);
        let silu = |x: &Array| Activation::Silu.apply(x);

        let mixed = silu(&cache.convolve(&self.in_proj_qkv.forward(x), &self.filters.squeeze(1)));
        let unit = unit_length(&split(mixed.slice(s![.., .., ..2 * key_width]), key_size));
        let (q, k) = (unit.slice(s![.., .., ..keys]), unit.slice(s![.., .., keys..]));
        let v = split(mixed.slice(s![.., .., 2 * key_width..]), value_size);

        let beta = self.in_proj_b.forward(x).astype(DType::F32).sigmoid();
        let step = (self.in_proj_a.forward(x).astype(DType::F32) + &self.dt_bias).logaddexp(0.0);
        let log_decay = -self.log_decay_rate.exp() * step;
        let out = cache.delta_rule(&q, &k, &v, &log_decay, &beta);

        let gated = self.norm.forward(&out) * silu(&split(self.in_proj_z.forward(x), value_size));
        self.out_proj.forward(&gated.reshape(shape![batch, tokens, -1]))
    }

    /// Its convolution's last inputs, and the delta rule's state.
    pub fn state(&self) -> LayerState {
        let Heads { key_size, values, value_size, .. } = self.heads;
        let (channels, taps) = (self.filters.dim(0), self.filters.dim(2));
        LayerState::default().convolution(taps, channels).delta_rule(values, key_size, value_size)
    }
}

/// The last axis scaled to length 1.
fn unit_length(x: &Array) -> Array {
    let wide = x.astype(DType::F32);
    ((wide.square().sum_keepdims(-1) + UNIT_LENGTH_EPS).rsqrt() * wide).astype(x.dtype())
}
