//! Plans kernels for an Apple GPU, on any machine.

use ferrofuse_ir::{Capabilities, Kernel, Result};

use crate::msl::translate;
use crate::plan::DispatchPlan;
use crate::target::Target;

/// What the back end offers on the GPU of an M1 or later.
pub fn apple_capabilities() -> Capabilities {
    Target::apple().capabilities("Apple GPU through Metal")
}

/// The Metal source that an M1 or later would run for a kernel. It needs no device.
///
/// # Errors
/// When the kernel is malformed, or needs more than [`apple_capabilities`] offers.
pub fn metal_source(kernel: &Kernel) -> Result<String> {
    kernel.verify()?;
    let target = Target::apple();
    DispatchPlan::new(kernel, &target)?.listing(|step| translate(&step.wgsl(), &target))
}
