//! Compiled kernels, and calls of them on memory that has been checked.

use std::sync::Arc;

use ferrofuse_ir::{Anchor, BackendError, Kernel, Launch, Memory, Param, ParamId, Result};
use smallvec::SmallVec;

use crate::attention::AttentionRoutine;
use crate::body::Bytecode;
use crate::delta_rule::DeltaRuleRoutine;
use crate::memory::{Address, resolve};
use crate::pool::Cost;
use crate::product;
use crate::routine::Routine;
use crate::scan::ScanRoutine;
use crate::scatter::ScatterRoutine;
use crate::simd::InstructionSet;
use crate::sort::SortRoutine;

/// The object behind a [`Program`](ferrofuse_ir::Program).
pub(crate) struct Compiled {
    routine: Box<dyn Routine>,
    /// The bound parameters, and the ids of those that are written.
    params: Vec<Param>,
    writes: Vec<ParamId>,
}

impl Compiled {
    pub fn new(kernel: &Kernel, set: InstructionSet) -> Result<Compiled> {
        kernel.verify()?;
        let params = &kernel.params[..];
        let routine: Box<dyn Routine> = match &kernel.anchor {
            Anchor::Map(body) => Box::new(Bytecode::new(body, set)),
            Anchor::Product(op) => product::routine(op, params, set)?,
            Anchor::Attention(op) => Box::new(AttentionRoutine::new(op, params, set)),
            Anchor::DeltaRule(op) => Box::new(DeltaRuleRoutine::new(op, params, set)),
            Anchor::Scan(op) => Box::new(ScanRoutine::new(op, params)),
            Anchor::Sort(op) => Box::new(SortRoutine::new(op, params)),
            Anchor::Scatter(op) => Box::new(ScatterRoutine::new(op, params)),
        };
        Ok(Compiled { routine, params: kernel.bound_params().into(), writes: kernel.anchor.writes() })
    }
}

/// A launch that is ready to run.
pub(crate) struct Call {
    compiled: Arc<Compiled>,
    params: SmallVec<[Address; 4]>,
    _held: SmallVec<[Memory; 4]>,
}

impl Call {
    pub fn new(launch: &Launch) -> Result<Call> {
        let compiled = Arc::clone(launch.program.handle.get::<Arc<Compiled>>()?);
        launch.check(&compiled.params)?;
        let mut params = SmallVec::new();
        for (id, (binding, param)) in launch.bindings.iter().zip(&compiled.params).enumerate() {
            let address = resolve(binding, param.bytes(), compiled.writes.contains(&id))?;
            if !address.0.addr().is_multiple_of(param.dtype.size()) {
                return Err(BackendError::Failed(format!("a binding is not aligned for {}", param.dtype)));
            }
            params.push(address);
        }
        Ok(Call { compiled, params, _held: launch.bindings.iter().map(|binding| binding.memory.clone()).collect() })
    }

    pub fn cost(&self) -> Cost {
        self.compiled.routine.cost()
    }

    pub fn run(&self) {
        // SAFETY: `new` checked each parameter and holds its memory, and a queue runs one call at a time.
        unsafe { self.compiled.routine.run(&self.params) }
    }
}
