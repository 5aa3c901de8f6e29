//! The CUDA back end of ferrofuse.
//!
//! It builds without a toolkit: the driver, NVRTC and cuBLASLt are found and loaded when a card is first asked for.
//! `kernels` turns a kernel into a `plan` without a device, `runtime` compiles and runs plans, and `native` holds the
//! bindings to NVIDIA's libraries.

mod kernels;
mod native;
#[cfg(test)]
mod offline;
mod plan;
mod runtime;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ferrofuse_ir::{Backend, Result};

use native::Installation;
use runtime::{Card, Queue};
pub use runtime::{Collective, Communicator};

/// The name of each card.
///
/// The error is `Absent` when there is no driver or no card, and `Unusable`, with the remedy, when there are cards but
/// none has the libraries that it needs.
pub fn devices() -> Result<Vec<String>> {
    Ok(Installation::get()?.cards.iter().map(|(card, _)| card.name.clone()).collect())
}

/// A new queue on the card with this position in [`devices`].
pub fn open(index: usize) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Queue::new(Card::get(index)?)?))
}

/// The PCI address of the card with this position in [`devices`], which is the same in every process.
pub fn pci_address(index: usize) -> Result<String> {
    Card::get(index)?;
    let Installation { driver, cards } = Installation::get()?;
    driver.pci_address(&cards[index].0)
}
