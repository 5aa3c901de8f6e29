//! The Metal, Vulkan and DirectX back end of ferrofuse.
//!
//! A kernel becomes a *plan*: one or more WGSL shaders whose bindings and running time fit the adapter. Planning needs
//! no device, so the same code also translates kernels for an Apple GPU on any machine.

mod adapter;
mod device;
mod kernels;
mod metal;
mod msl;
mod plan;
mod settings;
mod shader;
mod target;

pub use adapter::{Adapter, adapters, may_have_hardware, open, open_with};
pub use metal::{apple_capabilities, metal_source};
