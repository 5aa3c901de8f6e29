//! Turns each kind of kernel into a [`LaunchPlan`].

mod attention;
mod body;
mod convolution;
mod delta_rule;
mod lines;
mod matmul;
mod packed;
mod product;
mod sequence;

use ferrofuse_ir::{Anchor, Capabilities, DType, FusedRows, Kernel, Result};

use crate::plan::{LaunchPlan, Target};

/// The text that comes before every kernel's source.
pub const PRELUDE: &str = include_str!("prelude.cu");

/// The most rows of a packed product on tensor cores. Its time grows faster with the rows than cuBLASLt's does, while
/// decoding the matrix for that library costs the same for any number.
const PACKED_ROWS: usize = 256;

/// What the kernels can do on a card with this much memory.
pub fn capabilities(description: String, memory: usize, target: &Target) -> Capabilities {
    fn max_packed_rows<const ARCH: u32>(dtype: DType) -> usize {
        if product::has_tensor_cores(dtype, ARCH) { PACKED_ROWS } else { 8 }
    }
    let max_rows = if target.arch >= 80 { max_packed_rows::<80> } else { max_packed_rows::<75> };
    Capabilities {
        description,
        dtypes: DType::ALL.to_vec(),
        memory_bytes: Some(memory as u64),
        is_accelerator: true,
        can_offload: true,
        max_allocation: memory,
        // Their pointers and strides must fit among a launch's arguments.
        max_params: 48,
        fused_rows: FusedRows {
            dense: product::DENSE_ROWS,
            transposed: product::TRANSPOSED_ROWS,
            packed: max_rows(DType::F16),
            routed: usize::MAX,
            tiled: 0,
            convolution: usize::MAX,
        },
        // A prologue that does not fit in shared memory runs as a launch of its own.
        max_prologue_elements: 1 << 22,
        merges_products: true,
        max_packed_rows: max_rows,
    }
}

/// The launches for a kernel for which cuBLASLt has no algorithm.
pub fn plan_without_cublas(kernel: &Kernel, target: &Target) -> Result<LaunchPlan> {
    match &kernel.anchor {
        Anchor::Product(op) => product::plan(op, &kernel.params, target, false),
        _ => plan(kernel, target),
    }
}

/// The launches that run `kernel` on `target`.
pub fn plan(kernel: &Kernel, target: &Target) -> Result<LaunchPlan> {
    kernel.verify()?;
    let params = &kernel.params;
    Ok(match &kernel.anchor {
        Anchor::Map(body) => {
            let mut plan = LaunchPlan::default();
            body::append(&mut plan, body, params, target);
            plan
        }
        Anchor::Product(op) => match &op.convolution {
            Some(gathered) => convolution::plan(op, gathered, params, target)?,
            None => product::plan(op, params, target, true)?,
        },
        Anchor::Attention(op) => attention::plan(op, params, target)?,
        Anchor::DeltaRule(op) => delta_rule::plan(op, params, target)?,
        Anchor::Scan(op) => lines::scan(op, params, target),
        Anchor::Sort(op) => lines::sort(op, params),
        Anchor::Scatter(op) => lines::scatter(op, params),
    })
}
