//! Turns a kernel into steps that fit a target.
//!
//! Most kernels become one shader. An array larger than a binding is seen through several bindings; where that takes
//! more than a shader has, the kernel is cut into smaller ones, which pass values through the launch's workspace.

mod body;
mod edit;
mod region;
mod step;

use ferrofuse_ir::{Anchor, BackendError, Binding, DType, Kernel, Layout, Param, ParamId, Result, Tensor};

pub(crate) use self::edit::span_of;
pub(crate) use self::region::{Operand, Region, Role, is_aligned};
pub(crate) use self::step::{BufferRange, Grid, Place, Slice, Step};
use crate::kernels;
use crate::target::{Target, size_text};

/// The steps of a kernel, in order.
pub(crate) struct DispatchPlan {
    pub steps: Vec<Step>,
    /// The bytes of scratch memory that they need.
    pub workspace: usize,
}

/// The limit that keeps a piece of work from being a single shader.
pub(crate) enum OverLimit {
    /// It needs more bindings than the target has, or positions beyond 31 bits.
    Bindings,
    /// A thread would loop more often than the target allows.
    Trips,
}

/// A plan under construction. Its parameters are the kernel's, followed by temporaries.
pub(crate) struct Planner<'t> {
    pub target: &'t Target,
    params: Vec<PlacedParam>,
    /// The bytes of the workspace that live temporaries take.
    taken: usize,
    plan: DispatchPlan,
}

/// A parameter and where it is stored.
struct PlacedParam {
    param: Param,
    place: Place,
    /// Bytes from the start of that memory.
    offset: usize,
}

impl DispatchPlan {
    /// Plans a verified kernel.
    pub fn new(kernel: &Kernel, target: &Target) -> Result<DispatchPlan> {
        let unsupported = |cause: String| BackendError::Unsupported(format!("{}: {cause}", kernel.anchor.name()));
        if let Some(dtype) = unsupported_dtype(kernel, target) {
            return Err(unsupported(format!("this GPU has no {dtype}; convert to a 32-bit type, or use the CPU")));
        }
        let placed = |(id, &param)| PlacedParam { param, place: Place::Param(id), offset: 0 };
        let params = kernel.params.iter().enumerate().map(placed).collect();
        let mut planner = Planner { target, params, taken: 0, plan: DispatchPlan { steps: Vec::new(), workspace: 0 } };
        match planner.anchor(&kernel.anchor) {
            Ok(()) => Ok(planner.plan),
            Err(OverLimit::Bindings) => Err(unsupported(format!(
                "its arrays do not fit this GPU's {} bindings of {}; use shorter rows, or the CPU",
                target.buffers,
                size_text(target.binding_bytes)
            ))),
            Err(OverLimit::Trips) => {
                Err(unsupported("its rows are too long for a software adapter; use the CPU".into()))
            }
        }
    }

    /// The text of each distinct shader, one after the other.
    pub fn listing(&self, text: impl Fn(&Step) -> Result<String>) -> Result<String> {
        let mut seen = rustc_hash::FxHashSet::default();
        self.steps.iter().filter(|step| seen.insert(&step.code)).map(text).collect()
    }
}

/// A type that the kernel uses and the target lacks.
pub(crate) fn unsupported_dtype(kernel: &Kernel, target: &Target) -> Option<DType> {
    let computed = kernel.anchor.bodies().into_iter().flat_map(|body| &body.instrs).map(|instr| instr.dtype);
    kernel.params.iter().map(|param| param.dtype).chain(computed).find(|&dtype| !target.supports(dtype))
}

impl Planner<'_> {
    fn anchor(&mut self, anchor: &Anchor) -> Result<(), OverLimit> {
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
        self.params[param].param.dtype
    }

    pub fn len(&self, param: ParamId) -> usize {
        self.params[param].param.len
    }

    pub fn is_local(&self, param: ParamId) -> bool {
        self.params[param].param.local
    }

    /// The memory that a parameter lies in, and its offset there.
    pub fn place(&self, param: ParamId) -> (Place, usize) {
        (self.params[param].place, self.params[param].offset)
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
        self.params.push(PlacedParam { param, place: Place::Workspace, offset: self.taken });
        self.taken += param.bytes().next_multiple_of(Binding::ALIGNMENT);
        self.plan.workspace = self.plan.workspace.max(self.taken);
        Tensor { param: self.params.len() - 1, layout }
    }

    /// A row-major tensor that exists only within one shader.
    pub fn local(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        let layout = Layout::contiguous(shape);
        let param = Param { dtype, len: layout.size(), local: true };
        self.params.push(PlacedParam { param, place: Place::Workspace, offset: 0 });
        Tensor { param: self.params.len() - 1, layout }
    }

    /// Plans some work and frees its temporaries. If it fails, it leaves no trace.
    pub fn scope(&mut self, work: impl FnOnce(&mut Self) -> Result<(), OverLimit>) -> Result<(), OverLimit> {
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
