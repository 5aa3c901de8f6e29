//! A mixture of experts: a router sends each token to a few of many small MLPs, all on the device.

use ferrofuse::{Array, DType};
use ferrofuse_nn::{Linear, Module};

use super::{Activation, Mlp, Sharder, Sizes};
use crate::checkpoint::Config;
use crate::{Error, Result};

/// Each token's experts and their `f32` weights, both `[batch, tokens, active]`: the top of a softmax over a router's
/// scores. With `normalise` a token's weights add up to 1.
pub fn top_experts(scores: &Array, active: usize, normalise: bool) -> (Array, Array) {
    let (weights, choices) = scores.astype(DType::F32).softmax(-1).topk(active, -1);
    (choices, if normalise { &weights / weights.sum_keepdims(-1) } else { weights })
}

/// Chooses experts by a sigmoid of each one's own score.
#[derive(Clone, Copy, Debug)]
pub struct SigmoidRouting {
    active: usize,
    /// What is added to the sum that a token's weights are divided by, if they are.
    eps: Option<f32>,
    scale: f32,
}

impl SigmoidRouting {
    /// From `num_experts_per_tok`, `norm_topk_prob` and `routed_scaling_factor`. `eps` guards the normalising.
    pub fn read(config: &Config, eps: f32) -> Result<SigmoidRouting> {
        Ok(SigmoidRouting {
            active: config.size("num_experts_per_tok")?,
            eps: config.optional("norm_topk_prob")?.unwrap_or(true).then_some(eps),
            scale: config.positive("routed_scaling_factor")?.unwrap_or(1.0),
        })
    }

    /// Like [`top_experts`]. A `bias` sways the choice, and not the weights.
    pub fn route(&self, scores: &Array, bias: Option<&Array>) -> (Array, Array) {
        let gates = scores.astype(DType::F32).sigmoid();
        let (_, choices) = bias.map_or(gates.clone(), |bias| &gates + bias).topk(self.active, -1);
        let weights = gates.take_along_axis(&choices, -1);
        let weights = self.eps.map_or(weights.clone(), |eps| &weights / (weights.sum_keepdims(-1) + eps));
        (choices, weights * self.scale)
    }
}

/// Gated MLPs, with each projection of all of them as one stack. Name the field that holds them `experts`.
#[derive(Clone, Module)]
pub struct Experts {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(setting)]
    activation: Activation,
    /// How many of them a token goes to.
    #[module(setting)]
    active: usize,
}

impl Experts {
    /// The experts that a config describes. `active_field` holds how many of them a token goes to.
    pub fn new(config: &Config, sizes: &Sizes, active_field: &str) -> Result<Experts> {
        let count = config.optional_size("num_local_experts")?.map_or_else(|| config.size("num_experts"), Ok)?;
        let (active, hidden) = (config.size(active_field)?, config.size("moe_intermediate_size")?);
        if active > count {
            return Err(Error::config(active_field, format!("is {active}, but there are {count} experts")));
        }
        let stack = |inputs, outputs| Linear::zero_stack(count, inputs, outputs, sizes.dtype);
        Ok(Experts {
            gate_proj: stack(sizes.width, hidden),
            up_proj: stack(sizes.width, hidden),
            down_proj: stack(hidden, sizes.width),
            activation: sizes.activation,
            active,
        })
    }

    /// The name that a stored tensor has here, if it is an expert's with a [numbered](Mlp::NUMBERED) projection.
    pub fn from_numbered(name: &str) -> String {
        with_projections(name, Mlp::NUMBERED.iter().map(|&(own, numbered)| (numbered, own)))
    }

    /// The inverse of [`Experts::from_numbered`].
    pub fn to_numbered(name: &str) -> String {
        with_projections(name, Mlp::NUMBERED.iter().copied())
    }

    /// Keeps one rank's channels of every expert, so that the ranks have equal work whichever experts are chosen.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let channels = sharder.channels(&self.down_proj);
        channels.keep_outputs(&mut self.gate_proj);
        channels.keep_outputs(&mut self.up_proj);
        channels.keep_inputs(&mut self.down_proj);
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.gate_proj.shape()[0]
    }

    /// [`top_experts`], for as many as a token goes to.
    pub fn route(&self, scores: &Array, normalise: bool) -> (Array, Array) {
        top_experts(scores, self.active, normalise)
    }

    /// The weighted sum of what its chosen experts make of each token of `[batch, tokens, width]`.
    pub fn forward(&self, x: &Array, choices: &Array, weights: &Array) -> Array {
        self.forward_gating(x, choices, weights, |gate, up| self.activation.apply(&gate) * up)
    }

    /// The same, with another way to combine the outputs of `gate_proj` and `up_proj`.
    pub fn forward_gating(
        &self,
        x: &Array,
        choices: &Array,
        weights: &Array,
        gating: impl Fn(Array, Array) -> Array,
    ) -> Array {
        let weights = weights.astype(x.dtype());
        let rows = x.expand_dims(-2).expand_dims(-2);
        let hidden = gating(self.gate_proj.forward_routed(&rows, choices), self.up_proj.forward_routed(&rows, choices));
        let weighted = self.down_proj.forward_routed(&hidden, choices).squeeze(-2) * weights.expand_dims(-1);
        self.down_proj.sum_shards(&weighted.sum(-2))
    }
}

fn with_projections<'a>(name: &str, changes: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let changes = changes.filter(|_| name.contains(".experts."));
    changes.fold(name.to_owned(), |name, (old, new)| name.replace(&format!(".{old}."), &format!(".{new}.")))
}

/// [`Experts`] with a linear router, and perhaps one more that all tokens share.
#[derive(Clone, Module)]
pub struct MixtureOfExperts {
    gate: Linear,
    experts: Experts,
    #[module(flatten)]
    shared: Option<SharedExpert>,
    #[module(setting)]
    normalise: bool,
}

/// An expert that every token goes to, by a gate of its own.
#[derive(Clone, Module)]
struct SharedExpert {
    shared_expert: Mlp,
    shared_expert_gate: Linear,
}

impl MixtureOfExperts {
    /// The mixture that a config describes. For `normalise`, see [`top_experts`].
    pub fn new(config: &Config, sizes: &Sizes, normalise: bool) -> Result<MixtureOfExperts> {
        let experts = Experts::new(config, sizes, "num_experts_per_tok")?;
        Ok(MixtureOfExperts { gate: sizes.linear(sizes.width, experts.count()), experts, shared: None, normalise })
    }

    /// The same with a shared expert of `hidden` channels.
    pub fn with_shared_expert(self, sizes: &Sizes, hidden: usize) -> MixtureOfExperts {
        let (shared_expert, shared_expert_gate) = (Mlp::new(sizes, hidden, false), sizes.linear(sizes.width, 1));
        MixtureOfExperts { shared: Some(SharedExpert { shared_expert, shared_expert_gate }), ..self }
    }

    /// From `[batch, tokens, width]` to the same.
    pub fn forward(&self, x: &Array) -> Array {
        let (choices, weights) = self.experts.route(&self.gate.forward(x), self.normalise);
        let mixed = self.experts.forward(x, &choices, &weights);
        match &self.shared {
            Some(shared) => mixed + shared.shared_expert_gate.forward(x).sigmoid() * shared.shared_expert.forward(x),
            None => mixed,
        }
    }
}
