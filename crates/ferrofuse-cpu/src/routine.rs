//! The interface of the code that runs a kernel.

use crate::memory::Address;
use crate::pool::Cost;

/// The code for one anchor.
pub(crate) trait Routine: Send + Sync {
    fn cost(&self) -> Cost;

    /// Does the work of a verified kernel.
    ///
    /// # Safety
    ///
    /// `params` holds the address of each of the kernel's bound parameters, and nothing else uses those that it writes.
    unsafe fn run(&self, params: &[Address]);
}
