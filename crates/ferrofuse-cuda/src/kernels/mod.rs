//! Turns each kind of kernel into a [`Plan`].

mod attention;
mod body;
mod delta_rule;
mod lines;
mod matmul;
mod matvec;
mod packed;
mod sequence;

use ferrofuse_ir::{Anchor, Capabilities, DType, Kernel, PackedKernels, Result};

use crate::plan::{Plan, Target};

/// The text that comes before every kernel's source.
pub const PRELUDE: &str = include_str!("prelude.cu");

/// What the kernels can do on a card with this much memory.
pub fn capabilities(description: String, memory: usize) -> Capabilities {
    Capabilities {
        description,
        dtypes: DType::ALL.to_vec(),
        memory_bytes: Some(memory as u64),
        max_allocation: memory,
        // Their pointers and strides must fit among a launch's arguments.
        max_params: 48,
        matvec_rows: 32,
        // A prologue that does not fit in shared memory runs as a launch of its own.
        prologue_elements: 1 << 22,
        merges_products: true,
        // Their time grows with the rows, while decoding the matrix first costs the same for any number.
        packed: PackedKernels { matmul_rows: Some(8), ..PackedKernels::of(packed::formats()) },
    }
}

/// The launches for a kernel that cuBLASLt turned down.
pub fn plan_without_library(kernel: &Kernel, target: &Target) -> Result<Plan> {
    match &kernel.anchor {
        Anchor::Matmul(op) => Ok(matmul::plan_without_library(op, &kernel.params, target)),
        _ => plan(kernel, target),
    }
}

/// The launches that run `kernel` on `target`.
pub fn plan(kernel: &Kernel, target: &Target) -> Result<Plan> {
    kernel.verify()?;
    let params = &kernel.params;
    Ok(match &kernel.anchor {
        Anchor::Map(body) => {
            let mut plan = Plan::default();
            body::append(&mut plan, body, params, target);
            plan
        }
        Anchor::Matmul(op) => matmul::plan(op, params, target),
        Anchor::PackedMatmul(op) => packed::plan(op, params),
        Anchor::Matvec(op) => matvec::plan(op, params, target)?,
        Anchor::Attention(op) => attention::plan(op, params, target)?,
        Anchor::DeltaRule(op) => delta_rule::plan(op, params, target)?,
        Anchor::Scan(op) => lines::scan(op, params, target),
        Anchor::Sort(op) => lines::sort(op, params),
        Anchor::Scatter(op) => lines::scatter(op, params),
    })
}
