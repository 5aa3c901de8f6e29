//! Chooses the routine for a [`Product`]. A large one runs its epilogue tile by tile. Any other runs its prologue,
//! weights and epilogues as stages, one after another, with its local parameters in scratch memory.

use ferrofuse_ir::{Body, Param, Product, Result};

use crate::body::Bytecode;
use crate::convolution::ConvolutionRoutine;
use crate::dense::MAX_ROWS;
use crate::matmul::MatmulRoutine;
use crate::matvec::MatvecRoutine;
use crate::memory::{Address, Scratch};
use crate::output::Output;
use crate::pool::Cost;
use crate::routine::Routine;
use crate::simd::{CACHE_LINE, InstructionSet};

pub(crate) fn routine(op: &Product, params: &[Param], set: InstructionSet) -> Result<Box<dyn Routine>> {
    let is_one_matrix = op.weights.len() == 1 && op.input.layout.shape.len() == 2;
    let is_large = is_one_matrix && op.prologue.is_none() && op.rows() > MAX_ROWS;
    Ok(match (&op.convolution, &op.epilogues[..]) {
        (Some(gathered), _) => Box::new(ConvolutionRoutine::new(op, gathered, params, set)),
        (None, [epilogue]) if is_large && op.is_elementwise(epilogue) => {
            Box::new(MatmulRoutine::new(op, &op.weights[0], Output::of(op, params, set), params, set)?)
        }
        _ => Box::new(StagedProduct::new(op, params, set)?),
    })
}

struct StagedProduct {
    stages: Vec<Box<dyn Routine>>,
    /// The bytes of each local parameter, in whole cache lines.
    locals: Vec<usize>,
}

impl StagedProduct {
    fn new(op: &Product, params: &[Param], set: InstructionSet) -> Result<StagedProduct> {
        let bytecode = |body: &Body| Box::new(Bytecode::new(body, set)) as Box<dyn Routine>;
        let mut stages: Vec<_> = op.prologue.iter().map(bytecode).collect();
        if op.is_linear_layer() && op.routing.is_none() && op.rows() <= MAX_ROWS {
            stages.push(Box::new(MatvecRoutine::new(op, params, set)?));
        } else {
            for weight in &op.weights {
                stages.push(Box::new(MatmulRoutine::new(
                    op,
                    weight,
                    Output::stored(weight, params, set),
                    params,
                    set,
                )?));
            }
        }
        stages.extend(op.epilogues.iter().map(bytecode));
        let locals = params.iter().filter(|param| param.local);
        Ok(StagedProduct { stages, locals: locals.map(|param| param.bytes().next_multiple_of(CACHE_LINE)).collect() })
    }
}

impl Routine for StagedProduct {
    fn cost(&self) -> Cost {
        self.stages.iter().map(|stage| stage.cost()).fold(0, Cost::saturating_add)
    }

    unsafe fn run(&self, bound: &[Address]) {
        let locals = Scratch::new(self.locals.iter().sum());
        let mut params = Vec::with_capacity(bound.len() + self.locals.len());
        params.extend_from_slice(bound);
        let mut next = locals.start();
        for &bytes in &self.locals {
            params.push(next);
            next = next.element(1, bytes);
        }
        // SAFETY: the caller vouches for the bound parameters, and the local ones follow them.
        self.stages.iter().for_each(|stage| unsafe { stage.run(&params) });
    }
}
