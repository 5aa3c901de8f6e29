//! Turns a kernel into steps that fit a target.
//!
//! Most kernels become one shader. An array larger than a binding is seen through several bindings; where that takes
//! more than a shader has, the kernel is cut into smaller ones, which pass values through the launch's workspace.

mod body;
mod edit;
mod step;
mod tile;

use ferrofuse_ir::{Anchor, BackendError, Binding, DType, Kernel, Layout, Param, ParamId, Result, Tensor};

pub(crate) use self::edit::span_of;
pub(crate) use self::step::{Grid, Place, Slice, Step, Window};
pub(crate) use self::tile::{Operand, Role, Tile, is_aligned};
use crate::kernels;
use crate::target::{Target, size_text};

/// The steps of a kernel, in order.
pub(crate) struct Plan {
    pub steps: Vec<Step>,
    /// The bytes of scratch memory that they need.
    pub workspace: usize,
}

/// Why a piece of work is no single shader.
pub(crate) enum Misfit {
    /// It needs more bindings than the target has, or positions beyond 31 bits.
    Bindings,
    /// A thread would loop more often than the target allows.
    Trips,
}

/// A plan in the making. Its parameters are the kernel's, followed by temporaries.
pub(crate) struct Planner<'t> {
    pub target: &'t Target,
    /// Each parameter, with the memory that it lies in and its offset there.
    params: Vec<(Param, Place, usize)>,
    /// The bytes of the workspace that live temporaries take.
    taken: usize,
    plan: Plan,
}

impl Plan {
    /// Plans a verified kernel.
    pub fn new(kernel: &Kernel, target: &Target) -> Result<Plan> {
        let unsupported = |cause: String| BackendError::Unsupported(format!("{}: {cause}", kernel.anchor.name()));
        if let Some(dtype) = unheld_type(kernel, target) {
            return Err(unsupported(format!("this GPU has no {dtype}; convert to a 32-bit type, or use the CPU")));
        }
        let params = kernel.params.iter().enumerate().map(|(id, &param)| (param, Place::Param(id), 0)).collect();
        let mut planner = Planner { target, params, taken: 0, plan: Plan { steps: Vec::new(), workspace: 0 } };
        match planner.anchor(&kernel.anchor) {
            Ok(()) => Ok(planner.plan),
            Err(Misfit::Bindings) => Err(unsupported(format!(
                "its arrays do not fit this GPU's {} bindings of {}; use shorter rows, or the CPU",
                target.buffers,
                size_text(target.binding_bytes)
            ))),
            Err(Misfit::Trips) => Err(unsupported("its rows are too long for a software adapter; use the CPU".into())),
        }
    }

    /// The text of each distinct shader, one after the other.
    pub fn listing(&self, text: impl Fn(&Step) -> Result<String>) -> Result<String> {
        let mut seen = rustc_hash::FxHashSet::default();
        self.steps.iter().filter(|step| seen.insert(&step.code)).map(text).collect()
    }
}

/// A type that the kernel uses and the target lacks.
pub(crate) fn unheld_type(kernel: &Kernel, target: &Target) -> Option<DType> {
    let computed = kernel.anchor.bodies().into_iter().flat_map(|body| &body.instrs).map(|instr| instr.dtype);
    kernel.params.iter().map(|param| param.dtype).chain(computed).find(|&dtype| !target.holds(dtype))
}

impl Planner<'_> {
    fn anchor(&mut self, anchor: &Anchor) -> Result<(), Misfit> {
        match anchor {
            Anchor::Map(body) => self.map(body),
            Anchor::Product(op) => kernels::product::plan(self, op),
            Anchor::Attention(op) => kernels::attention::plan(self, op),
            Anchor::DeltaRule(op) => kernels::delta_rule::plan(self, op),
            Anchor::Scan(op) => kernels::scan::plan(self, op),
            Anchor::Sort(op) => kernels::sort::plan(self, op),
            Anchor::Scatter(op) => kernels::scatter::plan(self, op),
        }
    }

    pub fn dtype(&self, param: ParamId) -> DType {
        self.params[param].0.dtype
    }

    pub fn len(&self, param: ParamId) -> usize {
        self.params[param].0.len
    }

    pub fn is_local(&self, param: ParamId) -> bool {
        self.params[param].0.local
    }

    /// The memory that a parameter lies in, and its offset there.
    pub fn place(&self, param: ParamId) -> (Place, usize) {
        (self.params[param].1, self.params[param].2)
    }

    /// How many consecutive elements of a parameter are sure to fit one binding, wherever they start.
    pub fn binding_elements(&self, param: ParamId) -> i64 {
        ((self.target.binding_bytes.min(1 << 30) - Binding::ALIGNMENT) / self.dtype(param).size()) as i64
    }

    /// Appends a step.
    pub fn push(&mut self, step: Step) {
        self.plan.steps.push(step);
    }

    /// A row-major tensor in the workspace, which lives until the end of the [`Planner::scope`] around it.
    pub fn temporary(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        let layout = Layout::contiguous(shape);
        let param = Param::bound(dtype, layout.size());
        self.params.push((param, Place::Workspace, self.taken));
        self.taken += param.bytes().next_multiple_of(Binding::ALIGNMENT);
        self.plan.workspace = self.plan.workspace.max(self.taken);
        Tensor { param: self.params.len() - 1, layout }
    }

    /// A row-major tensor that exists only within one shader.
    pub fn local(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        let layout = Layout::contiguous(shape);
        self.params.push((Param { dtype, len: layout.size(), local: true }, Place::Workspace, 0));
        Tensor { param: self.params.len() - 1, layout }
    }

    /// Plans some work and frees its temporaries. If it fails, it leaves no trace.
    pub fn scope(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Misfit>) -> Result<(), Misfit> {
        let (params, taken) = (self.params.len(), self.taken);
        let (steps, workspace) = (self.plan.steps.len(), self.plan.workspace);
        let outcome = work(self);
        self.params.truncate(params);
        self.taken = taken;
        if outcome.is_err() {
            self.plan.steps.truncate(steps);
            self.plan.workspace = workspace;
        }
        outcome
    }
}
