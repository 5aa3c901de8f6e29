//! Plans kernels for an Apple GPU, on any machine.

use ferrofuse_ir::{Capabilities, Kernel, Result};

#[cfg(any(feature = "msl", target_vendor = "apple"))]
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
/// When the kernel is malformed, or needs more than [`apple_capabilities`] offers. On systems other than Apple's, also
/// when the `msl` feature is off.
pub fn metal_source(kernel: &Kernel) -> Result<String> {
    kernel.verify()?;
    let target = Target::apple();
    DispatchPlan::new(kernel, &target)?.listing(|step| translate(&step.wgsl(), &target))
}

#[cfg(not(any(feature = "msl", target_vendor = "apple")))]
fn translate(_wgsl: &str, _target: &Target) -> Result<String> {
    let message = "this build cannot translate kernels to Metal; build it with `--features ferrofuse/msl`, \
                   or take `check-metal` out of FERROFUSE_WGPU and `metal` out of FERROFUSE_DEBUG";
    Err(ferrofuse_ir::BackendError::Unusable(message.into()))
}
