//! A planned kernel with its pipelines and arguments, and how a launch binds it to memory.

use std::num::NonZero;

use ferrofuse_ir::{BackendError, Binding, Launch, Param, Result};

use super::gpu::Gpu;
use super::pipelines::Pipeline;
use super::queue::Dispatch;
use crate::plan::{BufferRange, Place, Slice, Step};
use crate::target::Target;

/// What a [`Program`](ferrofuse_ir::Program) of this back end holds.
pub(super) struct Compiled {
    pub params: Vec<Param>,
    pub stages: Vec<Stage>,
    /// The arguments of every dispatch, shared by the programs that were compiled together.
    pub arguments: wgpu::Buffer,
    /// The grids of packed formats, if one of those programs reads them.
    pub grids: Option<wgpu::Buffer>,
}

/// A step of the plan, compiled.
pub(super) struct Stage {
    pipeline: Pipeline,
    buffer_ranges: Vec<BufferRange>,
    argument_bytes: usize,
    /// Each dispatch, with the offset of its arguments.
    slices: Vec<(Slice, usize)>,
}

impl Stage {
    /// Appends the arguments of the step's dispatches to `arguments`.
    pub fn new(step: &Step, pipeline: Pipeline, target: &Target, arguments: &mut Vec<u8>) -> Stage {
        let place = |slice: Slice| {
            let offset = arguments.len();
            arguments.extend_from_slice(bytemuck::cast_slice(&step.arguments(&slice)));
            arguments.resize(arguments.len().next_multiple_of(Binding::ALIGNMENT), 0);
            (slice, offset)
        };
        let slices = step.slices(target).map(place).collect();
        Stage { pipeline, buffer_ranges: step.buffer_ranges.clone(), argument_bytes: step.argument_bytes(), slices }
    }
}

/// The dispatches of a launch, in order.
pub(super) fn bind(gpu: &Gpu, launch: &Launch) -> Result<Vec<Dispatch>> {
    let compiled = launch.program.handle.get::<Compiled>()?;
    launch.check(&compiled.params)?;
    let mut dispatches = Vec::new();
    for stage in &compiled.stages {
        let buffer_ranges = stage
            .buffer_ranges
            .iter()
            .map(|buffer_range| locate(buffer_range, compiled, launch))
            .collect::<Result<Vec<_>>>()?;
        for (slice, offset) in &stage.slices {
            let ranges =
                [range(&compiled.arguments, *offset, stage.argument_bytes)].into_iter().chain(buffer_ranges.clone());
            let entry = |(binding, resource)| wgpu::BindGroupEntry { binding, resource };
            let entries: Vec<_> = (0..).zip(ranges).map(entry).collect();
            let request = wgpu::BindGroupDescriptor { label: None, layout: &stage.pipeline.layout, entries: &entries };
            let refused = |error| BackendError::Failed(format!("a kernel cannot be bound to its memory: {error}"));
            let bindings = gpu.attempt(|device| device.create_bind_group(&request), refused)?;
            let pipeline = stage.pipeline.compute.clone();
            dispatches.push(Dispatch { pipeline, bindings, groups: slice.groups, work: slice.work });
        }
    }
    Ok(dispatches)
}

fn locate<'l>(
    buffer_range: &BufferRange,
    compiled: &'l Compiled,
    launch: &'l Launch,
) -> Result<wgpu::BindingResource<'l>> {
    let lacking = || BackendError::Failed("a launch lacks memory that its kernel needs".into());
    let binding = match buffer_range.place {
        Place::Param(index) => launch.bindings.get(index),
        Place::Workspace => launch.workspace.as_ref(),
        Place::Grids => {
            return Ok(range(compiled.grids.as_ref().ok_or_else(lacking)?, buffer_range.offset, buffer_range.bytes));
        }
    };
    let binding = binding.ok_or_else(lacking)?;
    Ok(range(binding.memory.handle.get()?, binding.offset + buffer_range.offset, buffer_range.bytes))
}

fn range(buffer: &wgpu::Buffer, offset: usize, bytes: usize) -> wgpu::BindingResource<'_> {
    wgpu::BindingResource::Buffer(wgpu::BufferBinding {
        buffer,
        offset: offset as u64,
        size: NonZero::new(bytes as u64),
    })
}
