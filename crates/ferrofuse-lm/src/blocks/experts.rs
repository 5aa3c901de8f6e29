//! Mixture of experts (MoE): a router sends each token to a few of many small MLPs. Routing runs on the device.

use ferrofuse::{Array, DType};
use ferrofuse_nn::{Linear, Module};

use super::{Activation, Mlp, ModelArgs, Sharder};
use crate::checkpoint::Config;
use crate::{Error, Result};

/// Softmax routing: the indices of each token's `top_k` experts and their `f32` weights, both `[batch, tokens, top_k]`.
/// With `norm_topk_prob`, a token's weights add up to 1.
pub fn topk_softmax(router_logits: &Array, top_k: usize, norm_topk_prob: bool) -> (Array, Array) {
    let (weights, indices) = router_logits.astype(DType::F32).softmax(-1).topk(top_k, -1);
    (indices, if norm_topk_prob { &weights / weights.sum_keepdims(-1) } else { weights })
}

/// Sigmoid routing, as in DeepSeek-V3: each expert is scored by the sigmoid of its own logit.
#[derive(Clone, Copy, Debug)]
pub struct SigmoidRouting {
    top_k: usize,
    /// If a token's weights are normalised, the epsilon that is added to their sum.
    eps: Option<f32>,
    scale: f32,
}

impl SigmoidRouting {
    /// From `num_experts_per_tok`, `norm_topk_prob` and `routed_scaling_factor`. Normalising adds `eps` to the sum.
    pub fn from_config(config: &Config, eps: f32) -> Result<SigmoidRouting> {
        Ok(SigmoidRouting {
            top_k: config.size("num_experts_per_tok")?,
            eps: config.optional("norm_topk_prob")?.unwrap_or(true).then_some(eps),
            scale: config.positive("routed_scaling_factor")?.unwrap_or(1.0),
        })
    }

    /// Like [`topk_softmax`]. A `bias` affects which experts are chosen, but not their weights.
    pub fn route(&self, router_logits: &Array, bias: Option<&Array>) -> (Array, Array) {
        let gates = router_logits.astype(DType::F32).sigmoid();
        let (_, indices) = bias.map_or(gates.clone(), |bias| &gates + bias).topk(self.top_k, -1);
        let weights = gates.take_along_axis(&indices, -1);
        let weights = self.eps.map_or(weights.clone(), |eps| &weights / (weights.sum_keepdims(-1) + eps));
        (indices, weights * self.scale)
    }
}

/// Gated MLPs, with one stacked weight for each projection. Name the field that holds them `experts`.
#[derive(Clone, Module)]
pub struct Experts {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(setting)]
    activation: Activation,
    /// How many experts a token goes to.
    #[module(setting)]
    top_k: usize,
}

impl Experts {
    /// The experts that a config describes. `top_k_field` names the field with the number of experts per token.
    pub fn new(config: &Config, args: &ModelArgs, top_k_field: &str) -> Result<Experts> {
        let count = config.optional_size("num_local_experts")?.map_or_else(|| config.size("num_experts"), Ok)?;
        let (top_k, intermediate_size) = (config.size(top_k_field)?, config.size("moe_intermediate_size")?);
        if top_k > count {
            return Err(Error::config(top_k_field, format!("is {top_k}, but there are {count} experts")));
        }
        let stack = |inputs, outputs| Linear::zero_stack(count, inputs, outputs, args.dtype);
        Ok(Experts {
            gate_proj: stack(args.hidden_size, intermediate_size),
            up_proj: stack(args.hidden_size, intermediate_size),
            down_proj: stack(intermediate_size, args.hidden_size),
            activation: args.hidden_act,
            top_k,
        })
    }

    /// Renames an expert's `w1`, `w2` or `w3` to the [usual name](Mlp::NUMBERED) of that projection. Other names stay.
    pub fn from_numbered(name: &str) -> String {
        let mut name = name.to_owned();
        for (usual, numbered) in Mlp::NUMBERED {
            name = rename_projection(name, numbered, usual);
        }
        name
    }

    /// The inverse of [`Experts::from_numbered`].
    pub fn to_numbered(name: &str) -> String {
        let mut name = name.to_owned();
        for (usual, numbered) in Mlp::NUMBERED {
            name = rename_projection(name, usual, numbered);
        }
        name
    }

    /// Keeps this rank's channels of every expert, so that the ranks have equal work whichever experts are chosen.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let channels = sharder.channels(&self.down_proj);
        channels.keep_outputs(&mut self.gate_proj);
        channels.keep_outputs(&mut self.up_proj);
        channels.keep_inputs(&mut self.down_proj);
    }

    /// The number of experts.
    pub fn num_experts(&self) -> usize {
        self.gate_proj.shape()[0]
    }

    /// [`topk_softmax`], with this layer's `top_k`.
    pub fn route(&self, router_logits: &Array, norm_topk_prob: bool) -> (Array, Array) {
        topk_softmax(router_logits, self.top_k, norm_topk_prob)
    }

    /// For each token of `[batch, tokens, hidden_size]`, the weighted sum of the outputs of the experts at `indices`.
    pub fn forward(&self, x: &Array, indices: &Array, weights: &Array) -> Array {
        self.forward_with_gating(x, indices, weights, &|gate, up| self.activation.apply(&gate) * up)
    }

    /// The same, with `gating(gate, up)` in place of `activation(gate) · up`.
    pub fn forward_with_gating(
        &self,
        x: &Array,
        indices: &Array,
        weights: &Array,
        gating: &dyn Fn(Array, Array) -> Array,
    ) -> Array {
        let weights = weights.astype(x.dtype());
        let rows = x.expand_dims(-2).expand_dims(-2);
        let hidden = gating(self.gate_proj.forward_routed(&rows, indices), self.up_proj.forward_routed(&rows, indices));
        let weighted = self.down_proj.forward_routed(&hidden, indices).squeeze(-2) * weights.expand_dims(-1);
        self.down_proj.sum_shards(&weighted.sum(-2))
    }
}

fn rename_projection(name: String, old: &str, new: &str) -> String {
    if name.contains(".experts.") { name.replace(&format!(".{old}."), &format!(".{new}.")) } else { name }
}

/// [`Experts`] with DeepSeek-V3's router: sigmoids in `f32`, with `e_score_correction_bias` added for the choice alone.
#[derive(Clone, Module)]
pub(crate) struct SigmoidMoe {
    /// In `f32`, whatever the model's type.
    gate: Linear,
    #[module(name = "gate.e_score_correction_bias")]
    bias: Array,
    pub experts: Experts,
    #[module(setting)]
    routing: SigmoidRouting,
}

impl SigmoidMoe {
    pub fn new(config: &Config, args: &ModelArgs) -> Result<SigmoidMoe> {
        let experts = Experts::new(config, args, "num_experts_per_tok")?;
        Ok(SigmoidMoe {
            gate: Linear::zeros(args.hidden_size, experts.num_experts(), false, DType::F32),
            bias: Array::zeros(&[experts.num_experts()], DType::F32),
            experts,
            routing: SigmoidRouting::from_config(config, 1e-20)?,
        })
    }

    /// The indices of each token's experts, and their weights.
    pub fn route(&self, x: &Array) -> (Array, Array) {
        self.routing.route(&self.gate.forward(&x.astype(DType::F32)), Some(&self.bias))
    }
}

/// [`Experts`] with a linear softmax router, and perhaps a shared expert.
#[derive(Clone, Module)]
pub struct SparseMoeBlock {
    gate: Linear,
    experts: Experts,
    #[module(flatten)]
    shared: Option<SharedExpert>,
    #[module(setting)]
    norm_topk_prob: bool,
}

/// An expert that every token goes to, with a sigmoid gate of its own.
#[derive(Clone, Module)]
struct SharedExpert {
    shared_expert: Mlp,
    shared_expert_gate: Linear,
}

impl SparseMoeBlock {
    /// The mixture that a config describes. For `norm_topk_prob`, see [`topk_softmax`].
    pub fn new(config: &Config, args: &ModelArgs, norm_topk_prob: bool) -> Result<SparseMoeBlock> {
        let experts = Experts::new(config, args, "num_experts_per_tok")?;
        Ok(SparseMoeBlock {
            gate: args.linear(args.hidden_size, experts.num_experts()),
            experts,
            shared: None,
            norm_topk_prob,
        })
    }

    /// Adds a shared expert of this intermediate size, as in Qwen's models.
    pub fn with_shared_expert(self, args: &ModelArgs, intermediate_size: usize) -> SparseMoeBlock {
        let (shared_expert, shared_expert_gate) =
            (Mlp::new(args, intermediate_size, false), args.linear(args.hidden_size, 1));
        SparseMoeBlock { shared: Some(SharedExpert { shared_expert, shared_expert_gate }), ..self }
    }

    /// From `[batch, tokens, hidden_size]` to the same.
    pub fn forward(&self, x: &Array) -> Array {
        let (indices, weights) = self.experts.route(&self.gate.forward(x), self.norm_topk_prob);
        let mixed = self.experts.forward(x, &indices, &weights);
        match &self.shared {
            Some(shared) => mixed + shared.shared_expert_gate.forward(x).sigmoid() * shared.shared_expert.forward(x),
            None => mixed,
        }
    }
}
