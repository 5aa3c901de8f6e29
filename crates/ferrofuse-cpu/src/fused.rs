//! Chooses the loops of a [`Product`]. A large one runs its epilogue tile by tile. The stages of any other run one after
//! another, with its local parameters in scratch memory.

use ferrofuse_ir::{Body, Param, Product, Result};
use smallvec::SmallVec;

use crate::body::Bytecode;
use crate::memory::{Address, Scratch};
use crate::output::Output;
use crate::pool::Cost;
use crate::program::Routine;
use crate::simd::CACHE_LINE;
use crate::{InstructionSet, convolution, matmul, matvec};

pub(crate) fn routine(op: &Product, params: &[Param], set: InstructionSet) -> Result<Box<dyn Routine>> {
    let is_one_matrix = op.weights.len() == 1 && op.input.layout.shape.len() == 2;
    let is_large = is_one_matrix && op.prologue.is_none() && op.rows() > matvec::MAX_ROWS;
    Ok(match (&op.convolution, &op.epilogues[..]) {
        (Some(gathered), _) => Box::new(convolution::Plan::new(op, gathered, params, set)),
        (None, [epilogue]) if is_large && op.is_elementwise(epilogue) => {
            Box::new(matmul::Plan::new(op, &op.weights[0], Output::of(op, params, set), params, set)?)
        }
        _ => Box::new(Plan::new(op, params, set)?),
    })
}

struct Plan {
    stages: Vec<Box<dyn Routine>>,
    /// The bytes of each local parameter, in whole cache lines.
    locals: Vec<usize>,
}

impl Plan {
    fn new(op: &Product, params: &[Param], set: InstructionSet) -> Result<Plan> {
        let bytecode = |body: &Body| Box::new(Bytecode::new(body, set)) as Box<dyn Routine>;
        let mut stages: Vec<_> = op.prologue.iter().map(bytecode).collect();
        if op.is_linear_layer() && op.routing.is_none() && op.rows() <= matvec::MAX_ROWS {
            stages.push(Box::new(matvec::Plan::new(op, params, set)?));
        } else {
            for weight in &op.weights {
                stages.push(Box::new(matmul::Plan::new(op, weight, Output::stored(weight, params, set), params, set)?));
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
