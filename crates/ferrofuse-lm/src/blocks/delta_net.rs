//! Gated DeltaNet: a short causal convolution and then the gated delta rule, whose state does not grow with the text.

use ferrofuse::{Array, DType, concatenate, s, shape};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::{Activation, MAX_TAPS, Sharder, Sizes};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::Config;
use crate::{Error, Result};

/// Linear attention by the gated delta rule.
#[derive(Clone, Module)]
pub struct DeltaNet {
    #[module(flatten)]
    projections: Projections,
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
    /// Whether the output's gate is a sigmoid rather than SiLU.
    #[module(setting)]
    has_sigmoid_gate: bool,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum Projections {
    Apart {
        in_proj_qkv: Linear,
        in_proj_z: Linear,
        in_proj_b: Linear,
        in_proj_a: Linear,
    },
    /// Each has all that belongs to one key head before all that belongs to the next.
    Joined {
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
            projections: Projections::Apart {
                in_proj_qkv: sizes.linear(sizes.width, channels),
                in_proj_z: sizes.linear(sizes.width, value_width),
                in_proj_b: sizes.linear(sizes.width, heads.values),
                in_proj_a: sizes.linear(sizes.width, heads.values),
            },
            filters: Array::zeros(&[channels, 1, config.size_up_to("linear_conv_kernel_dim", MAX_TAPS)?], sizes.dtype),
            log_decay_rate: Array::zeros(&[heads.values], DType::F32),
            dt_bias: Array::zeros(&[heads.values], DType::F32),
            // The definition divides the queries by the root of the key size. The output is linear in them and goes
            // straight into this norm, so a larger epsilon does the same.
            norm: RmsNorm::new(heads.value_size, sizes.eps * heads.key_size as f32, sizes.dtype),
            out_proj: sizes.linear(value_width, sizes.width),
            heads,
            has_sigmoid_gate: false,
        })
    }

    /// The same with two joined projections, `in_proj_qkvz` and `in_proj_ba`.
    pub fn joined(config: &Config, sizes: &Sizes) -> Result<DeltaNet> {
        let apart = DeltaNet::new(config, sizes)?;
        let Heads { keys, key_size, values, value_size } = apart.heads;
        let in_proj_qkvz = sizes.linear(sizes.width, 2 * (keys * key_size + values * value_size));
        let in_proj_ba = sizes.linear(sizes.width, 2 * values);
        Ok(DeltaNet { projections: Projections::Joined { in_proj_qkvz, in_proj_ba }, ..apart })
    }

    /// The same, with a sigmoid in place of the SiLU that gates its output.
    pub fn gated_by_sigmoid(self) -> DeltaNet {
        DeltaNet { has_sigmoid_gate: true, ..self }
    }

    /// The convolution's input, the output's gate, and what the strength and the decay of each head come from.
    fn project(&self, x: &Array) -> [Array; 4] {
        let (qkvz, ba) = match &self.projections {
            Projections::Apart { in_proj_qkv, in_proj_z, in_proj_b, in_proj_a } => {
                return [in_proj_qkv, in_proj_z, in_proj_b, in_proj_a].map(|linear| linear.forward(x));
            }
            Projections::Joined { in_proj_qkvz, in_proj_ba } => (in_proj_qkvz.forward(x), in_proj_ba.forward(x)),
        };
        let Heads { keys, key_size, values, value_size } = self.heads;
        let each = values / keys;
        let part = |joined: &Array, start: usize, size: usize| {
            let (batch, tokens) = (joined.dim(0), joined.dim(1));
            let by_head = joined.reshape(shape![batch, tokens, keys, -1]);
            by_head.slice(s![.., .., .., start..start + size]).reshape(shape![batch, tokens, -1])
        };
        // One gather fuses into the convolution, where joining the parts would take a kernel for each.
        let columns = x.device().scope(|| Array::arange(qkvz.dim(2))).reshape(&[1, 1, -1]);
        let parts = [(0, key_size), (key_size, key_size), (2 * key_size, each * value_size)];
        let order = concatenate(&parts.map(|(start, size)| part(&columns, start, size)), -1);
        let z = part(&qkvz, 2 * key_size + each * value_size, each * value_size);
        [qkvz.take(&order.reshape(&[-1]), 2), z, part(&ba, 0, each), part(&ba, each, each)]
    }

    /// From `[batch, tokens, width]` to the same.
    pub fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let Heads { keys, key_size, value_size, .. } = self.heads;
        let (batch, tokens, key_width) = (x.dim(0), x.dim(1), keys * key_size);
        let split = |x: Array, size: usize| x.reshape(shape![batch, tokens, -1, size]);
        let silu = |x: &Array| Activation::Silu.apply(x);

        let [qkv, z, b, a] = self.project(x);
        let mixed = silu(&cache.convolve(&qkv, &self.filters.squeeze(1)));
        let [q, k] = [0, key_width].map(|start| split(mixed.slice(s![.., .., start..start + key_width]), key_size));
        let v = split(mixed.slice(s![.., .., 2 * key_width..]), value_size);

        let beta = b.astype(DType::F32).sigmoid();
        let step = (a.astype(DType::F32) + &self.dt_bias).logaddexp(0.0);
        let log_decay = -self.log_decay_rate.exp() * step;
        let out = cache.delta_rule(&q, &k, &v, &log_decay, &beta);

        let z = split(z, value_size);
        let gated = self.norm.forward(&out) * if self.has_sigmoid_gate { z.sigmoid() } else { silu(&z) };
        self.out_proj.forward(&gated.reshape(shape![batch, tokens, -1]))
    }

    /// Keeps one rank's heads.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let Heads { keys, key_size, values, value_size } = self.heads;
        let (own_values, own_keys) = sharder.heads(values, keys, value_size, self.out_proj.input_alignment());
        let (key_width, each) = (keys * key_size, values / keys);
        let channels = [
            own_keys.places(0, key_size),
            own_keys.places(key_width, key_size),
            own_values.places(2 * key_width, value_size),
        ];
        match &mut self.projections {
            Projections::Apart { in_proj_qkv, in_proj_z, in_proj_b, in_proj_a } => {
                in_proj_qkv.keep_outputs(channels.clone());
                [in_proj_z, in_proj_b, in_proj_a].into_iter().for_each(|layer| own_values.keep_outputs(layer));
            }
            Projections::Joined { in_proj_qkvz, in_proj_ba } => {
                // Each key head has `shared` rows, and then twice `size` rows for each of its value heads.
                let first = own_values.places(0, 1).start % each;
                let own = first..first + own_values.count() / own_keys.count();
                let rows = |shared: usize, size: usize| {
                    let of_values = |start: usize| start + own.start * size..start + own.end * size;
                    let starts = own_keys.places(0, 1).map(|head| head * (shared + 2 * each * size));
                    let parts =
                        |at: usize| [at..at + shared, of_values(at + shared), of_values(at + shared + each * size)];
                    starts.flat_map(parts).filter(|part| !part.is_empty()).collect::<Vec<_>>()
                };
                in_proj_qkvz.keep_outputs(rows(2 * key_size, value_size));
                in_proj_ba.keep_outputs(rows(0, 1));
            }
        }
        self.filters = concatenate(&channels.map(|part| self.filters.slice(s![part])), 0);
        [&mut self.log_decay_rate, &mut self.dt_bias].into_iter().for_each(|array| own_values.keep_rows(array));
        own_values.keep_inputs(&mut self.out_proj);
        (self.heads.keys, self.heads.values) = (own_keys.count(), own_values.count());
    }

    /// Its convolution's last inputs, and the delta rule's state.
    pub fn state(&self) -> LayerState {
        let Heads { key_size, values, value_size, .. } = self.heads;
        let (channels, taps) = (self.filters.dim(0), self.filters.dim(2));
        LayerState::default().convolution(taps, channels).delta_rule(values, key_size, value_size)
    }
}
