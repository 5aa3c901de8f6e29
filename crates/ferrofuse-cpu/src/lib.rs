//! The CPU back end of ferrofuse.
//!
//! It needs no C compiler and no build flags: fused bodies run as bytecode over blocks that fit in the L1 cache,
//! products and attention have hand-tuned inner loops, and the SIMD instructions are chosen at run time. Programs use
//! it through `ferrofuse`.

mod attention;
mod backend;
mod body;
mod convolution;
mod delta_rule;
mod dense;
mod element;
mod matmul;
mod matvec;
mod memory;
mod output;
mod packed;
mod pool;
mod product;
mod program;
mod queue;
mod routine;
mod scan;
mod scatter;
mod simd;
mod sort;
mod system;
mod view;

use std::sync::Arc;

use ferrofuse_ir::{Backend, BackendError, Result};

pub use simd::InstructionSet;
pub use system::cores;

/// A new queue on the CPU, with the widest instruction set there is or the one that `FERROFUSE_CPU` names.
///
/// It fails only if that variable names no instruction set of this processor.
pub fn open() -> Result<Arc<dyn Backend>> {
    open_with(InstructionSet::from_environment()?)
}

/// A new queue on the CPU that uses `set`, or an error if the processor lacks it.
pub fn open_with(set: InstructionSet) -> Result<Arc<dyn Backend>> {
    if !set.is_available() {
        return Err(BackendError::Absent(format!("this processor has no {set}")));
    }
    Ok(Arc::new(backend::Cpu::new(set)))
}

/// Sets how many threads share each later kernel. 0 restores the default: one for each physical core available.
pub fn set_threads(threads: usize) {
    pool::set_threads(threads);
}
