//! The CUDA back end of ferrofuse.

mod kernels;
mod plan;
