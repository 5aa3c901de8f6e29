//! Turns each kind of kernel into a [`Plan`].

mod attention;
mod delta_rule;

use ferrofuse_ir::{Anchor, BackendError, Kernel, Result};

use crate::plan::{Plan, Target};

/// The text that comes before every kernel's source.
pub const PRELUDE: &str = include_str!("prelude.cu");

/// The launches that run `kernel` on `target`.
pub fn plan(kernel: &Kernel, target: &Target) -> Result<Plan> {
    match &kernel.anchor {
        Anchor::Attention(op) => attention::plan(op, &kernel.params, target),
        Anchor::DeltaRule(op) => delta_rule::plan(op, &kernel.params, target),
        other => Err(BackendError::Unsupported(format!("CUDA has no {} kernel", other.name()))),
    }
}
