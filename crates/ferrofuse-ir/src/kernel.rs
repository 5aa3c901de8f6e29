//! A kernel: the unit of work that a back end compiles and launches.

use crate::{Attention, Body, DType, DeltaRule, Product, Scan, Scatter, Sort, Tensor, Weight};

/// An anchor and the parameters that it reads and writes.
///
/// A kernel holds concrete sizes, offsets and scalars. A code generator keeps offsets, [`Expr::Arg`](crate::Expr::Arg)s
/// and the sizes that follow a sequence's length out of its source, and caches by that source, so kernels that differ
/// only in those share their machine code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The flat buffers that the anchor names. Local ones come last.
    pub params: Vec<Param>,
    /// The work.
    pub anchor: Anchor,
}

/// The index of a [`Param`] in its kernel.
pub type ParamId = usize;

/// A flat buffer of elements. One that is written overlaps no other parameter of the launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Param {
    /// The type of the elements.
    pub dtype: DType,
    /// The number of elements.
    pub len: usize,
    /// Whether it exists only inside the kernel, between the stages of a [`Product`], and so has no binding.
    pub local: bool,
}

/// The kinds of kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Anchor {
    /// Element-wise work, with or without row reductions.
    Map(Body),
    /// Matrix products, with a prologue and epilogues.
    Product(Box<Product>),
    /// Scaled dot-product attention.
    Attention(Box<Attention>),
    /// The gated delta rule.
    DeltaRule(Box<DeltaRule>),
    /// An inclusive scan.
    Scan(Box<Scan>),
    /// The sorted order of rows.
    Sort(Box<Sort>),
    /// Indexed updates that may collide.
    Scatter(Box<Scatter>),
}

impl Param {
    /// A parameter that a launch binds to memory.
    pub fn bound(dtype: DType, len: usize) -> Param {
        Param { dtype, len, local: false }
    }

    /// The bytes of its elements.
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }
}

impl Kernel {
    /// The parameters that a launch binds.
    pub fn bound_params(&self) -> &[Param] {
        &self.params[..self.params.iter().take_while(|param| !param.local).count()]
    }
}

impl Anchor {
    /// A word for the kind of kernel.
    pub fn name(&self) -> &'static str {
        match self {
            Anchor::Map(body) if body.row_axes > 0 => "reduce",
            Anchor::Map(_) => "map",
            Anchor::Product(op) if op.convolution.is_some() => "convolution",
            Anchor::Product(_) => "product",
            Anchor::Attention(_) => "attention",
            Anchor::DeltaRule(_) => "delta_rule",
            Anchor::Scan(_) => "scan",
            Anchor::Sort(_) => "sort",
            Anchor::Scatter(_) => "scatter",
        }
    }

    /// The bodies, in the order in which they run.
    pub fn bodies(&self) -> Vec<&Body> {
        match self {
            Anchor::Map(body) => vec![body],
            Anchor::Product(op) => op.prologue.iter().chain(&op.epilogues).collect(),
            _ => Vec::new(),
        }
    }

    /// The strided inputs, outside any body.
    pub fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Anchor::Map(_) => Vec::new(),
            Anchor::Product(op) => {
                [&op.input].into_iter().chain(op.weights.iter().flat_map(Weight::tensors)).chain(&op.routing).collect()
            }
            Anchor::Attention(op) => op.tensors().collect(),
            Anchor::DeltaRule(op) => [&op.q, &op.k, &op.v, &op.g, &op.beta].into_iter().chain(&op.slots).collect(),
            Anchor::Scan(op) => vec![&op.input],
            Anchor::Sort(op) => vec![&op.input],
            Anchor::Scatter(op) => vec![&op.indices, &op.updates],
        }
    }

    /// The parameters that are read through a tensor or a load, with repeats.
    pub fn reads(&self) -> Vec<ParamId> {
        let loads = self.bodies().into_iter().flat_map(Body::loads).map(|access| access.param);
        self.tensors().into_iter().map(|tensor| tensor.param).chain(loads).collect()
    }

    /// The parameters that are written or updated in place, with repeats.
    pub fn writes(&self) -> Vec<ParamId> {
        let mut writes = match self {
            Anchor::Map(_) => Vec::new(),
            Anchor::Product(op) => op.weights.iter().map(|weight| weight.result).collect(),
            Anchor::Attention(op) => [op.out].into_iter().chain(op.log_sum_exp).collect(),
            Anchor::DeltaRule(op) => vec![op.out, op.state],
            Anchor::Scan(op) => vec![op.out],
            Anchor::Sort(op) => vec![op.order],
            Anchor::Scatter(op) => vec![op.target],
        };
        writes.extend(self.bodies().into_iter().flat_map(|body| &body.stores).map(|store| store.to.param));
        writes
    }

    /// Replaces every mention of a parameter.
    pub fn map_params(&mut self, mut map: impl FnMut(ParamId) -> ParamId) {
        fn of_body(body: &mut Body) -> impl Iterator<Item = &mut ParamId> {
            body.accesses_mut().map(|access| &mut access.param)
        }
        let mentions: Vec<&mut ParamId> = match self {
            Anchor::Map(body) => of_body(body).collect(),
            Anchor::Product(op) => {
                let weights = op.weights.iter_mut().flat_map(|Weight { matrix, packing, result }| {
                    let external = packing.iter_mut().flat_map(|packing| &mut packing.scales_and_biases);
                    [matrix].into_iter().chain(external).map(|tensor| &mut tensor.param).chain([result])
                });
                let bodies = op.prologue.iter_mut().chain(&mut op.epilogues).flat_map(of_body);
                let routing = op.routing.iter_mut().map(|routing| &mut routing.param);
                [&mut op.input.param].into_iter().chain(weights).chain(routing).chain(bodies).collect()
            }
            Anchor::Attention(op) => {
                op.tensors_mut().for_each(|tensor| tensor.param = map(tensor.param));
                [&mut op.out].into_iter().chain(&mut op.log_sum_exp).collect()
            }
            Anchor::DeltaRule(op) => {
                let tensors =
                    [&mut op.q, &mut op.k, &mut op.v, &mut op.g, &mut op.beta].into_iter().chain(&mut op.slots);
                tensors.map(|tensor| &mut tensor.param).chain([&mut op.state, &mut op.out]).collect()
            }
            Anchor::Scan(op) => vec![&mut op.input.param, &mut op.out],
            Anchor::Sort(op) => vec![&mut op.input.param, &mut op.order],
            Anchor::Scatter(op) => vec![&mut op.indices.param, &mut op.updates.param, &mut op.target],
        };
        mentions.into_iter().for_each(|param| *param = map(*param));
    }
}
