//! Gated DeltaNet: a short causal convolution and then the gated delta rule, whose state does not grow with the text.

use ferrofuse::{Array, DType, concatenate, s, shape};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::{Activation, MAX_TAPS, ModelArgs, Sharder};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::Config;
use crate::{Error, Result};

/// Linear attention by the gated delta rule.
#[derive(Clone, Module)]
pub struct GatedDeltaNet {
    #[module(flatten)]
    projections: Projections,
    /// `[channels, 1, taps]`.
    #[module(name = "conv1d.weight")]
    conv_weight: Array,
    #[module(name = "A_log")]
    log_decay_rate: Array,
    dt_bias: Array,
    norm: RmsNorm,
    out_proj: Linear,
    #[module(setting)]
    heads: Heads,
    /// Whether the output's gate is a sigmoid rather than SiLU.
    #[module(setting)]
    has_sigmoid_gate: bool,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum Projections {
    Separate {
        in_proj_qkv: Linear,
        in_proj_z: Linear,
        in_proj_b: Linear,
        in_proj_a: Linear,
    },
    /// Qwen3-Next's layout. The rows of each are grouped by key head.
    Fused {
        in_proj_qkvz: Linear,
        in_proj_ba: Linear,
    },
}

#[derive(Clone, Copy, Debug)]
struct Heads {
    keys: usize,
    key_size: usize,
    values: usize,
    value_size: usize,
}

impl GatedDeltaNet {
    /// The layer that a config's `linear_*` fields describe.
    pub fn new(config: &Config, args: &ModelArgs) -> Result<GatedDeltaNet> {
        if args.hidden_act != Activation::Silu {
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
        let taps = config.size_up_to("linear_conv_kernel_dim", MAX_TAPS)?;
        Ok(GatedDeltaNet {
            projections: Projections::Separate {
                in_proj_qkv: args.linear(args.hidden_size, channels),
                in_proj_z: args.linear(args.hidden_size, value_width),
                in_proj_b: args.linear(args.hidden_size, heads.values),
                in_proj_a: args.linear(args.hidden_size, heads.values),
            },
            conv_weight: Array::zeros(&[channels, 1, taps], args.dtype),
            log_decay_rate: Array::zeros(&[heads.values], DType::F32),
            dt_bias: Array::zeros(&[heads.values], DType::F32),
            // The definition scales the queries by `1 / sqrt(key_size)`. The output is linear in them and goes straight
            // into this norm, so a larger epsilon has the same effect.
            norm: RmsNorm::new(heads.value_size, args.rms_norm_eps * heads.key_size as f32, args.dtype),
            out_proj: args.linear(value_width, args.hidden_size),
            heads,
            has_sigmoid_gate: false,
        })
    }

    /// The same with two fused projections, `in_proj_qkvz` and `in_proj_ba`.
    pub fn fused(config: &Config, args: &ModelArgs) -> Result<GatedDeltaNet> {
        let separate = GatedDeltaNet::new(config, args)?;
        let Heads { keys, key_size, values, value_size } = separate.heads;
        let in_proj_qkvz = args.linear(args.hidden_size, 2 * (keys * key_size + values * value_size));
        let in_proj_ba = args.linear(args.hidden_size, 2 * values);
        Ok(GatedDeltaNet { projections: Projections::Fused { in_proj_qkvz, in_proj_ba }, ..separate })
    }

    /// The same, with a sigmoid in place of the SiLU that gates its output.
    pub fn with_sigmoid_gate(self) -> GatedDeltaNet {
        GatedDeltaNet { has_sigmoid_gate: true, ..self }
    }

    /// `[qkv, z, b, a]`: the convolution's input, the output's gate, and the inputs of each head's beta and decay.
    fn project(&self, x: &Array) -> [Array; 4] {
        let (qkvz, ba) = match &self.projections {
            Projections::Separate { in_proj_qkv, in_proj_z, in_proj_b, in_proj_a } => {
                return [in_proj_qkv, in_proj_z, in_proj_b, in_proj_a].map(|linear| linear.forward(x));
            }
            Projections::Fused { in_proj_qkvz, in_proj_ba } => (in_proj_qkvz.forward(x), in_proj_ba.forward(x)),
        };
        let Heads { keys, key_size, values, value_size } = self.heads;
        let values_per_key = values / keys;
        let part = |fused: &Array, start: usize, size: usize| {
            let (batch, tokens) = (fused.dim(0), fused.dim(1));
            let by_head = fused.reshape(shape![batch, tokens, keys, -1]);
            by_head.slice(s![.., .., .., start..start + size]).reshape(shape![batch, tokens, -1])
        };
        // One gather fuses into the convolution, where concatenating the parts would take a kernel for each.
        let columns = x.device().scope(|| Array::arange(qkvz.dim(2))).reshape(&[1, 1, -1]);
        let parts = [(0, key_size), (key_size, key_size), (2 * key_size, values_per_key * value_size)];
        let order = concatenate(&parts.map(|(start, size)| part(&columns, start, size)), -1);
        let z = part(&qkvz, 2 * key_size + values_per_key * value_size, values_per_key * value_size);
        let qkv = qkvz.take(&order.reshape(&[-1]), 2);
        [qkv, z, part(&ba, 0, values_per_key), part(&ba, values_per_key, values_per_key)]
    }

    /// From `[batch, tokens, hidden_size]` to the same.
    pub fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let Heads { keys, key_size, value_size, .. } = self.heads;
        let (batch, tokens, key_width) = (x.dim(0), x.dim(1), keys * key_size);
        let split = |x: Array, size: usize| x.reshape(shape![batch, tokens, -1, size]);
        let silu = |x: &Array| Activation::Silu.apply(x);

        let [qkv, z, b, a] = self.project(x);
        let convolved = silu(&cache.convolve(&qkv, &self.conv_weight.squeeze(1)));
        let [q, k] = [0, key_width].map(|start| split(convolved.slice(s![.., .., start..start + key_width]), key_size));
        let v = split(convolved.slice(s![.., .., 2 * key_width..]), value_size);

        let beta = b.astype(DType::F32).sigmoid();
        let step = (a.astype(DType::F32) + &self.dt_bias).logaddexp(0.0);
        let log_decay = -self.log_decay_rate.exp() * step;
        let out = cache.delta_rule(&q, &k, &v, &log_decay, &beta);

        let z = split(z, value_size);
        let gated = self.norm.forward(&out) * if self.has_sigmoid_gate { z.sigmoid() } else { silu(&z) };
        self.out_proj.forward(&gated.reshape(shape![batch, tokens, -1]))
    }

    /// Keeps this rank's heads, for tensor parallelism.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let Heads { keys, key_size, values, value_size } = self.heads;
        let (own_values, own_keys) = sharder.heads(values, keys, value_size, self.out_proj.input_alignment());
        let (key_width, values_per_key) = (keys * key_size, values / keys);
        let channels = [
            own_keys.range(0, key_size),
            own_keys.range(key_width, key_size),
            own_values.range(2 * key_width, value_size),
        ];
        match &mut self.projections {
            Projections::Separate { in_proj_qkv, in_proj_z, in_proj_b, in_proj_a } => {
                in_proj_qkv.keep_outputs(channels.clone());
                for layer in [in_proj_z, in_proj_b, in_proj_a] {
                    own_values.keep_outputs(layer);
                }
            }
            Projections::Fused { in_proj_qkvz, in_proj_ba } => {
                // Each key head has `shared` rows, and then twice `size` rows for each of its value heads.
                let first = own_values.range(0, 1).start % values_per_key;
                let own = first..first + own_values.count() / own_keys.count();
                let rows = |shared: usize, size: usize| {
                    let mut rows = Vec::new();
                    for key_head in own_keys.range(0, 1) {
                        let start = key_head * (shared + 2 * values_per_key * size);
                        if shared > 0 {
                            rows.push(start..start + shared);
                        }
                        for half in [start + shared, start + shared + values_per_key * size] {
                            rows.push(half + own.start * size..half + own.end * size);
                        }
                    }
                    rows
                };
                in_proj_qkvz.keep_outputs(rows(2 * key_size, value_size));
                in_proj_ba.keep_outputs(rows(0, 1));
            }
        }
        self.conv_weight = concatenate(&channels.map(|part| self.conv_weight.slice(s![part])), 0);
        own_values.keep_rows(&mut self.log_decay_rate);
        own_values.keep_rows(&mut self.dt_bias);
        own_values.keep_inputs(&mut self.out_proj);
        (self.heads.keys, self.heads.values) = (own_keys.count(), own_values.count());
    }

    /// Its convolution's last inputs, and the delta rule's state.
    pub fn state(&self) -> LayerState {
        let Heads { key_size, values, value_size, .. } = self.heads;
        let (channels, taps) = (self.conv_weight.dim(0), self.conv_weight.dim(2));
        LayerState::default().convolution(taps, channels).delta_rule(values, key_size, value_size)
    }
}
