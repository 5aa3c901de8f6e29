//! Runs the stages of a [`Product`] one after another, with its local parameters in scratch memory.

use ferrofuse_ir::{Body, Param, Product, Result};
use smallvec::SmallVec;

use crate::body::Bytecode;
use crate::memory::{Address, Scratch};
use crate::pool::Cost;
use crate::program::Routine;
use crate::simd::CACHE_LINE;
use crate::{InstructionSet, matmul, matvec};

pub(crate) struct Plan {
    stages: Vec<Box<dyn Routine>>,
    /// The bytes of each local parameter, in whole cache lines.
    locals: Vec<usize>,
}

impl Plan {
    pub fn new(op: &Product, params: &[Param], set: InstructionSet) -> Result<Plan> {
        let bytecode = |body: &Body| Box::new(Bytecode::new(body, set)) as Box<dyn Routine>;
        let mut stages: Vec<_> = op.prologue.iter().map(bytecode).collect();
        if op.is_linear_layer() && op.routing.is_none() && op.rows() <= matvec::MAX_ROWS {
            stages.push(Box::new(matvec::Plan::new(op, params, set)?));
        } else {
            for weight in &op.weights {
                stages.push(Box::new(matmul::Plan::new(op, weight, params, set)?));
            }
        }
        stages.extend(op.epilogues.iter().map(bytecode));
        let locals = params.iter().filter(|param| param.local);
        Ok(Plan { stages, locals: locals.map(|param| param.bytes().next_multiple_of(CACHE_LINE)).collect() })
    }
}

impl Routine for Plan {
    fn cost(&self) -> Cost {
        self.stages.iter().map(|stage| stage.cost()).fold(0, Cost::saturating_add)
    }

    unsafe fn run(&self, bound: &[Address]) {
        let locals = Scratch::new(self.locals.iter().sum());
        let mut params = SmallVec::<[Address; 16]>::from_slice(bound);
        let mut next = locals.start();
        for &bytes in &self.locals {
            params.push(next);
            next = next.element(1, bytes);
        }
        // SAFETY: the caller vouches for the bound parameters, and the local ones follow them.
        self.stages.iter().for_each(|stage| unsafe { stage.run(&params) });
    }
}
