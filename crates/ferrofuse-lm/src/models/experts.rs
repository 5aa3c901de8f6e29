//! A mixture of experts: a router sends each token to a few of many small MLPs, all on the device.

use ferrofuse::{Array, DType};
use ferrofuse_nn::{Linear, Module};

use super::{Mlp, Sizes, silu};
use crate::checkpoint::Config;
use crate::{Error, Result};

#[derive(Clone, Module)]
pub(super) struct MixtureOfExperts {
    gate: Linear,
    experts: Experts,
    #[module(flatten)]
    shared: Option<SharedExpert>,
    /// How many experts a token goes to.
    #[module(setting)]
    active: usize,
    /// Whether the weights of those experts are scaled to add up to 1.
    #[module(setting)]
    normalise: bool,
}

/// Each projection of all experts, as one stack.
#[derive(Clone, Module)]
struct Experts {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

/// An expert that every token goes to, by a gate of its own.
#[derive(Clone, Module)]
struct SharedExpert {
    shared_expert: Mlp,
    shared_expert_gate: Linear,
}

impl MixtureOfExperts {
    pub fn new(config: &Config, sizes: &Sizes, normalise: bool) -> Result<MixtureOfExperts> {
        let count = config.optional_size("num_local_experts")?.map_or_else(|| config.size("num_experts"), Ok)?;
        let (active, hidden) = (config.size("num_experts_per_tok")?, config.size("moe_intermediate_size")?);
        if active > count {
            return Err(Error::config("num_experts_per_tok", format!("is {active}, but there are {count} experts")));
        }
        let stack = |inputs, outputs| Linear::zero_stack(count, inputs, outputs, sizes.dtype);
        let experts = Experts {
            gate_proj: stack(sizes.width, hidden),
            up_proj: stack(sizes.width, hidden),
            down_proj: stack(hidden, sizes.width),
        };
        Ok(MixtureOfExperts { gate: sizes.linear(sizes.width, count), experts, shared: None, active, normalise })
    }

    pub fn with_shared_expert(self, sizes: &Sizes, hidden: usize) -> MixtureOfExperts {
        let (shared_expert, shared_expert_gate) = (Mlp::new(sizes, hidden, false), sizes.linear(sizes.width, 1));
        MixtureOfExperts { shared: Some(SharedExpert { shared_expert, shared_expert_gate }), ..self }
    }

    pub fn forward(&self, x: &Array) -> Array {
        let (choices, weights) = self.route(x);
        let mixed = (self.experts.forward(x, &choices) * weights.expand_dims(-1)).sum(-2);
        match &self.shared {
            Some(shared) => mixed + shared.shared_expert_gate.forward(x).sigmoid() * shared.shared_expert.forward(x),
            None => mixed,
        }
    }

    /// Each token's experts and their weights, both `[batch, tokens, active]`.
    fn route(&self, x: &Array) -> (Array, Array) {
        let probabilities = self.gate.forward(x).astype(DType::F32).softmax(-1);
        let (mut weights, choices) = probabilities.topk(self.active, -1);
        if self.normalise {
            weights = &weights / weights.sum_keepdims(-1);
        }
        (choices, weights.astype(x.dtype()))
    }
}

impl Experts {
    /// From `[batch, tokens, width]` to `[batch, tokens, active, width]`.
    fn forward(&self, x: &Array, choices: &Array) -> Array {
        let rows = x.expand_dims(-2).expand_dims(-2);
        let gate = silu(&self.gate_proj.forward_chosen(&rows, choices));
        let hidden = gate * self.up_proj.forward_chosen(&rows, choices);
        self.down_proj.forward_chosen(&hidden, choices).squeeze(-2)
    }
}
