//! Lazy arrays with a fusing compiler, for the CPU, CUDA, Metal and Vulkan.
//!
//! Ops build a graph and return at once. When a value is needed, the graph is fused into few kernels and run on the
//! [`Device`] that holds the arrays.
//!
//! ```
//! use ferrofuse::{Array, s};
//!
//! let x = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2]);
//! let y = (x.matmul(&x.t()) * 0.5 + 1.0).softmax(-1); // nothing has run yet
//! assert!((y.sum(..).item::<f32>()? - 2.0).abs() < 1e-6); // an error would name the line that caused it
//! assert_eq!(x.slice(s![..;-1, ..]).to_vec::<f32>()?, [3.0, 4.0, 1.0, 2.0]);
//! # Ok::<(), ferrofuse::Error>(())
//! ```
//!
//! The features `cuda` and `wgpu` add the GPU back ends. Neither needs a toolkit to build. The feature `ndarray`
//! adds conversions to and from the arrays of that crate, and `distributed`, `fft` and `linalg` add the modules of those
//! names.

#![deny(unsafe_code)]

mod array;
mod compiler;
mod complex;
#[cfg(feature = "distributed")]
pub mod distributed;
mod element;
mod error;
pub mod fast;
#[cfg(feature = "fft")]
pub mod fft;
mod graph;
pub mod io;
pub mod kernel;
mod launch;
#[cfg(feature = "linalg")]
pub mod linalg;
#[cfg(feature = "ndarray")]
mod ndarray;
mod ops;
mod ordering;
mod print;
mod quant;
pub mod random;
mod runtime;
mod shape;
mod slice;
mod transforms;
mod tree;

pub use array::Array;
pub use complex::complex;
pub use element::Element;
pub use error::{Error, ErrorKind, Result};
pub use ferrofuse_derive::Tree;
pub use ferrofuse_ir::{DType, HostBytes};
pub use graph::{Custom, HostArray};
pub use half::{bf16, f16};
pub use num_complex::Complex32;
pub use ops::{
    CloseOptions, ConvOptions, Operand, PadMode, VarOptions, broadcast_arrays, concatenate, einsum, meshgrid,
    meshgrid_ij, promote_types, stack, r#where,
};
pub use quant::{Format, Quantized};
pub use runtime::{BackendStatus, Counters, Device, MemoryUsage, async_eval, eval, set_threads};
pub use shape::{Axes, Integer, Shape};
pub use slice::Slice;
pub use transforms::{
    Compiled, CompiledStateful, checkpoint, compile, compile_stateful, custom_vjp, grad, jvp, scan, stop_gradient,
    value_and_grad, vjp, vmap, vmap_axes,
};
pub use tree::{Arrays, Tree};
