//! Detects work that did not run, on an API whose failures wgpu does not report.
//!
//! Metal abandons a command buffer that runs out of memory or of time, and wgpu takes that for success. So each compute
//! pass ends by adding one to a counter on the GPU, and each read copies the counter too.

use ferrofuse_ir::{BackendError, Result};
use wgpu::BufferUsages;

use super::gpu::Gpu;
use super::queue::{Dispatch, Span};

const SOURCE: &str = "
@group(0) @binding(0) var<storage, read_write> passes: u32;
@compute @workgroup_size(1) fn main() { passes += 1u; }
";

/// A count of the compute passes that have run to their end.
pub(super) struct PassCounter {
    /// A `u32`, which wraps.
    pub counter: Span,
    pub increment: Dispatch,
}

impl PassCounter {
    pub const BYTES: usize = size_of::<u32>();

    pub fn new(gpu: &Gpu) -> Result<PassCounter> {
        let buffer = gpu.buffer(PassCounter::BYTES, BufferUsages::STORAGE | BufferUsages::COPY_SRC)?;
        let create = |device: &wgpu::Device| {
            let source = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(SOURCE.into()) };
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &device.create_shader_module(source),
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            });
            let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.get_bind_group_layout(0),
                entries: &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }],
            });
            Dispatch { pipeline, bindings, groups: 1, work: 0 }
        };
        let refused = |error| BackendError::Unusable(format!("the GPU cannot compile a kernel: {error}"));
        let increment = gpu.attempt(create, refused)?;
        Ok(PassCounter { counter: Span { buffer, offset: 0, bytes: PassCounter::BYTES as u64 }, increment })
    }
}
