//! Compiles shaders to pipelines, and keeps the most recently used ones by their source.

use std::num::NonZero;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use ferrofuse_ir::{BackendError, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::cache::Cache;
use super::gpu::Gpu;
use crate::plan::Step;

/// A compiled shader and the layout of its bindings: the arguments, then each buffer range.
#[derive(Clone, Debug)]
pub(super) struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// An LRU cache of pipelines.
#[derive(Default)]
pub(super) struct Pipelines {
    by_source: Cache<String, Pipeline>,
    compilations: AtomicU64,
}

impl Pipelines {
    /// How many shaders have been compiled.
    pub fn compilations(&self) -> u64 {
        self.compilations.load(Ordering::Relaxed)
    }

    /// The pipeline of each step. Those that are missing are compiled in parallel.
    pub fn get(&self, gpu: &Gpu, steps: &[&Step]) -> Result<Vec<Pipeline>> {
        let mut known = FxHashMap::default();
        let mut missing = FxHashMap::default();
        for &step in steps {
            match self.by_source.get(&step.code) {
                Some(pipeline) => _ = known.insert(&step.code, pipeline),
                None => _ = missing.insert(&step.code, step),
            }
        }
        let missing: Vec<&Step> = missing.into_values().collect();
        for (step, pipeline) in compile_all(gpu, &missing) {
            let pipeline = pipeline?;
            self.compilations.fetch_add(1, Ordering::Relaxed);
            self.by_source.insert(step.code.clone(), pipeline.clone());
            known.insert(&step.code, pipeline);
        }
        Ok(steps.iter().map(|step| known[&step.code].clone()).collect())
    }
}

fn compile_all<'s>(gpu: &Gpu, steps: &[&'s Step]) -> Vec<(&'s Step, Result<Pipeline>)> {
    if steps.is_empty() {
        return Vec::new();
    }
    let (next, compiled) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let work = || {
        while let Some(&step) = steps.get(next.fetch_add(1, Ordering::Relaxed)) {
            let pipeline = compile(gpu, step);
            compiled.lock().push((step, pipeline));
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(steps.len());
    std::thread::scope(|scope| {
        // Where no thread can be started, this one does all the work.
        (1..threads).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, work));
        work();
    });
    compiled.into_inner()
}

fn compile(gpu: &Gpu, step: &Step) -> Result<Pipeline> {
    let create = |device: &wgpu::Device| {
        let source = wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(step.wgsl().into()) };
        // SAFETY: a verified kernel stays within its parameters, generated code clamps every computed index and
        // guards every division, and each of its loops is bounded.
        let module = unsafe { device.create_shader_module_trusted(source, wgpu::ShaderRuntimeChecks::unchecked()) };
        let layout = binding_layout(device, step.buffer_ranges.len());
        let groups = wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[Some(&layout)], ..Default::default() };
        let compute = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&device.create_pipeline_layout(&groups)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { compute, layout }
    };
    gpu.attempt(create, |error| BackendError::Unsupported(format!("the GPU cannot compile a kernel: {error}")))
}

/// Every buffer range is writable, because wgpu lets no dispatch bind one buffer both ways, and an arena is one buffer.
fn binding_layout(device: &wgpu::Device, buffer_ranges: usize) -> wgpu::BindGroupLayout {
    let storage = std::iter::repeat_n(wgpu::BufferBindingType::Storage { read_only: false }, buffer_ranges);
    let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let entries: Vec<_> = (0..).zip([wgpu::BufferBindingType::Uniform].into_iter().chain(storage)).map(entry).collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
}
