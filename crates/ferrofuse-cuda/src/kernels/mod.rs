//! Turns each kind of kernel into a [`Plan`].

mod attention;
mod delta_rule;
mod sequence;

use ferrofuse_ir::{Anchor, BackendError, Kernel, Result};

use crate::plan::{Plan, Target};

/// The text that comes before every kernel's source.
pub const PRELUDE: &str = include_str!("prelude.cu");

/// The most bound parameters of a map or a matvec, whose pointers and strides must fit among a launch's arguments.
pub const MAX_PARAMS: usize = 48;

/// The most rows of a matvec.
pub const MATVEC_ROWS: usize = 64;

/// The most elements of a prologue. One that does not fit in shared memory runs as a launch of its own.
pub const PROLOGUE_ELEMENTS: usize = 1 << 22;

/// The launches for a kernel that cuBLASLt turned down.
pub fn plan_without_library(kernel: &Kernel, target: &Target) -> Result<Plan> {
    plan(kernel, target)
}

/// The launches that run `kernel` on `target`.
pub fn plan(kernel: &Kernel, target: &Target) -> Result<Plan> {
    match &kernel.anchor {
        Anchor::Attention(op) => attention::plan(op, &kernel.params, target),
        Anchor::DeltaRule(op) => delta_rule::plan(op, &kernel.params, target),
        other => Err(BackendError::Unsupported(format!("CUDA has no {} kernel", other.name()))),
    }
}
