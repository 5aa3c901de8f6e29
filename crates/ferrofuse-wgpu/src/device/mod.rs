//! The [`Backend`] of an open adapter.

mod budget;
mod cache;
mod gpu;
mod pass_counter;
mod pipelines;
mod program;
mod queue;

use std::sync::Arc;

use ferrofuse_ir::{
    Backend, BackendError, Binding, Capabilities, Fence, Handle, Kernel, Launch, Memory, Program, Recording, Result,
};
use wgpu::BufferUsages;

use self::budget::Budget;
use self::cache::Cache;
use self::gpu::Gpu;
use self::pass_counter::PassCounter;
use self::pipelines::Pipelines;
use self::program::{Compiled, Stage, bind};
use self::queue::{Dispatch, Queue, QueueFence, Span};
use crate::metal::metal_source;
use crate::plan::{DispatchPlan, Place, unsupported_dtype};
use crate::settings::{Settings, wants_metal_source};
use crate::shader::grid_bytes;
use crate::target::Target;

/// An open adapter. wgpu gives a device one queue, so clones and streams all share it.
#[derive(Clone)]
pub(crate) struct Device {
    queue: Arc<Queue>,
    pipelines: Arc<Pipelines>,
    /// An eager loop asks for the same kernels again and again, which then need no planning.
    programs: Arc<Cache<Kernel, Program>>,
    target: Target,
    capabilities: Capabilities,
    /// The adapter's budget as it is now.
    budget: Arc<dyn Fn() -> Option<Budget> + Send + Sync>,
    /// Whether wgpu reports neither allocations past the budget nor work that fails, as on Metal.
    fails_silently: bool,
    check_metal: bool,
    show_metal: bool,
}

impl Device {
    pub fn open(adapter: &wgpu::Adapter, name: &str, settings: &Settings) -> Result<Device> {
        let target = Target::of(adapter, settings);
        let gpu = Gpu::open(adapter, name, target.features)?;
        let fails_silently = adapter.get_info().backend == wgpu::Backend::Metal || settings.check_metal;
        let pass_counter = fails_silently.then(|| PassCounter::new(&gpu)).transpose()?;
        let (memory_bytes, adapter) = (Budget::of(adapter).map(|budget| budget.total), adapter.clone());
        Ok(Device {
            queue: Arc::new(Queue::new(gpu, target.work, pass_counter)),
            pipelines: Arc::default(),
            programs: Arc::default(),
            capabilities: Capabilities { memory_bytes, ..target.capabilities(name) },
            target,
            budget: Arc::new(move || Budget::of(&adapter)),
            fails_silently,
            check_metal: settings.check_metal,
            show_metal: wants_metal_source(),
        })
    }

    fn gpu(&self) -> &Gpu {
        &self.queue.gpu
    }

    /// A kernel's plan, and its source for people: Metal if that was asked for, and else WGSL.
    fn plan(&self, kernel: &Kernel) -> Result<(DispatchPlan, Arc<str>)> {
        kernel.verify()?;
        let plan = DispatchPlan::new(kernel, &self.target)?;
        // Metal has no f64, so a kernel that uses it stays WGSL.
        if (self.check_metal || self.show_metal) && unsupported_dtype(kernel, &Target::apple()).is_none() {
            let metal = metal_source(kernel)?;
            if self.show_metal {
                return Ok((plan, metal.into()));
            }
        }
        let wgsl = plan.listing(|step| Ok(step.code.clone()))?;
        Ok((plan, wgsl.into()))
    }

    /// Plans and compiles kernels, with one buffer for all their arguments.
    fn build(&self, kernels: &[&Kernel]) -> Result<Vec<Program>> {
        let plans = kernels.iter().map(|kernel| self.plan(kernel)).collect::<Result<Vec<_>>>()?;
        let steps: Vec<_> = plans.iter().flat_map(|(plan, _)| &plan.steps).collect();
        let pipelines = self.pipelines.get(self.gpu(), &steps)?;

        let reads_grids = steps
            .iter()
            .flat_map(|step| &step.buffer_ranges)
            .any(|buffer_range| matches!(buffer_range.place, Place::Grids));
        let grids = reads_grids.then(|| self.constants(&grid_bytes(), BufferUsages::STORAGE)).transpose()?;
        let mut bytes = Vec::new();
        let stage = |(step, pipeline)| Stage::new(step, pipeline, &self.target, &mut bytes);
        let mut stages = steps.into_iter().zip(pipelines).map(stage).collect::<Vec<_>>().into_iter();
        let buffer = self.constants(&bytes, BufferUsages::UNIFORM)?;

        let program = |(kernel, (plan, source)): (&&Kernel, (DispatchPlan, Arc<str>))| {
            let stages = stages.by_ref().take(plan.steps.len()).collect();
            let compiled = Compiled {
                params: kernel.bound_params().to_vec(),
                stages,
                arguments: buffer.clone(),
                grids: grids.clone(),
            };
            Program {
                handle: Handle::new(compiled),
                workspace: plan.workspace,
                device_launches: plan.steps.len(),
                source: Some(source),
            }
        };
        Ok(kernels.iter().zip(plans).map(program).collect())
    }

    /// Memory for kernels and copies, and for some `more` uses.
    fn storage(&self, bytes: usize, more: BufferUsages) -> Result<Memory> {
        if bytes > self.target.buffer_bytes {
            return Err(BackendError::OutOfMemory(bytes));
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST | more;
        let buffer = self.gpu().buffer(bytes.max(1).next_multiple_of(Binding::ALIGNMENT), usage)?;
        Ok(Memory { handle: Handle::new(buffer), bytes })
    }

    /// A new buffer with these contents.
    fn constants(&self, bytes: &[u8], usage: BufferUsages) -> Result<wgpu::Buffer> {
        let buffer = self.gpu().buffer(bytes.len(), usage | BufferUsages::COPY_DST)?;
        self.queue.write(&Span { buffer: buffer.clone(), offset: 0, bytes: bytes.len() as u64 }, bytes)?;
        Ok(buffer)
    }
}

fn span(binding: &Binding, bytes: usize) -> Result<Span> {
    binding.check_size(bytes)?;
    let buffer = binding.memory.handle.get::<wgpu::Buffer>()?.clone();
    Ok(Span { buffer, offset: binding.offset as u64, bytes: bytes as u64 })
}

fn aligned_span(binding: &Binding, bytes: usize) -> Result<Span> {
    binding.check(bytes)?;
    span(binding, bytes)
}

impl Backend for Device {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn free_bytes(&self) -> Option<u64> {
        (self.budget)().map(Budget::free)
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        let is_over_budget = self.fails_silently && self.free_bytes().is_some_and(|free| bytes as u64 > free);
        if is_over_budget { Err(BackendError::OutOfMemory(bytes)) } else { self.storage(bytes, BufferUsages::empty()) }
    }

    /// wgpu puts a buffer that the host may read in the host's memory.
    fn allocate_on_host(&self, bytes: usize) -> Result<Memory> {
        self.storage(bytes, BufferUsages::MAP_READ)
    }

    fn write(&self, to: &Binding, bytes: &[u8]) -> Result<()> {
        self.queue.write(&aligned_span(to, bytes.len())?, bytes)
    }

    fn prefetch_read(&self, from: &Binding, bytes: usize) {
        if let Ok(span) = span(from, bytes) {
            self.queue.prefetch_read(&span);
        }
    }

    fn read(&self, from: &Binding, after: &Fence, into: &mut [u8]) -> Result<()> {
        self.queue.read(&span(from, into.len())?, after.0.get()?, into)
    }

    fn copy(&self, from: &Binding, to: &Binding, bytes: usize) -> Result<()> {
        self.queue.copy(&aligned_span(from, bytes)?, &aligned_span(to, bytes)?)
    }

    fn compile(&self, kernels: &[&Kernel]) -> Result<Vec<Program>> {
        let mut programs: Vec<_> = kernels.iter().map(|&kernel| self.programs.get(kernel)).collect();
        let missing: Vec<usize> = (0..kernels.len()).filter(|&index| programs[index].is_none()).collect();
        if !missing.is_empty() {
            let built = self.build(&missing.iter().map(|&index| kernels[index]).collect::<Vec<_>>())?;
            for (index, program) in missing.into_iter().zip(built) {
                self.programs.insert(kernels[index].clone(), program.clone());
                programs[index] = Some(program);
            }
        }
        self.gpu().check().map(|()| programs.into_iter().flatten().collect())
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let bindings = launch.bindings.iter().chain(&launch.workspace);
        let buffers = bindings.map(|binding| binding.memory.handle.get().cloned()).collect::<Result<_>>()?;
        self.queue.dispatch(&bind(self.gpu(), launch)?, Some(buffers))
    }

    fn record(&self, launches: Vec<Launch>) -> Result<Recording> {
        let dispatches = launches.iter().map(|launch| bind(self.gpu(), launch)).collect::<Result<Vec<_>>>()?;
        Ok(Recording(Handle::new(dispatches.concat())))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        self.queue.dispatch(recording.0.get::<Vec<Dispatch>>()?, None)
    }

    fn fence(&self) -> Result<Fence> {
        Ok(Fence(Handle::new(self.queue.fence()?)))
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        self.gpu().wait(fence.0.get::<QueueFence>()?.submission)
    }

    fn stream(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }

    fn wait_for_stream(&self, _other: &dyn Backend, _fence: &Fence) -> Result<()> {
        Ok(())
    }

    fn compilations(&self) -> u64 {
        self.pipelines.compilations()
    }
}

#[cfg(test)]
mod tests {
    use ferrofuse_ir::DType;
    use ferrofuse_ir::conformance::{Builder, Fill};

    use super::*;

    #[test]
    #[ignore = "needs an adapter"]
    fn memory_past_metals_budget_is_refused() {
        let mut device = crate::adapter::open_device(0, "check-metal").unwrap();
        device.budget = Arc::new(|| Some(Budget { total: 4096, used: 3072 }));
        assert_eq!(device.free_bytes(), Some(1024));
        assert_eq!(device.allocate(1280).err(), Some(BackendError::OutOfMemory(1280)));
        assert!(device.allocate(1024).is_ok());
    }

    #[test]
    #[ignore = "needs an adapter"]
    fn work_that_metal_abandons_is_an_error_at_the_next_read() {
        for staged_ahead in [false, true] {
            let (device, b) = (crate::adapter::open_device(0, "check-metal").unwrap(), Builder::over(&[64], 0));
            b.emit(b.constant(DType::U8, 7.0));
            let program = device.compile(&[&b.map("").kernel]).unwrap().remove(0);
            let out = Binding::from(device.allocate(256).unwrap());
            let launch = Launch { program, bindings: vec![out.clone()], workspace: None };
            let read = || {
                let mut bytes = [0; 4];
                if staged_ahead {
                    device.prefetch_read(&out, bytes.len());
                }
                device.read(&out, &device.fence()?, &mut bytes).map(|()| bytes)
            };
            device.launch(&launch).unwrap();
            assert_eq!(read(), Ok([7; 4]));

            device.launch(&launch).unwrap();
            device.queue.abandon_batch();
            device.launch(&launch).unwrap();
            assert!(read().unwrap_err().to_string().contains("it abandoned work"));
        }
    }

    #[test]
    #[ignore = "needs an adapter"]
    fn a_lost_device_gives_errors_and_no_panic() {
        let (device, b) = (crate::adapter::open_device(0, "").unwrap(), Builder::over(&[64], 0));
        b.emit(b.read(DType::F32, Fill::random()));
        let kernel = b.map("").kernel;
        let bindings: Vec<Binding> = (0..2).map(|_| device.allocate(256).unwrap().into()).collect();
        let launch = Launch { program: device.compile(&[&kernel]).unwrap().remove(0), bindings, workspace: None };
        let recording = device.record(vec![launch.clone()]).unwrap();
        device.replay(&recording).unwrap();
        let fence = device.fence().unwrap();

        device.gpu().device.destroy();
        let outcomes = [
            device.read(&launch.bindings[1], &fence, &mut [0; 4]),
            device.wait(&fence),
            device.launch(&launch),
            device.replay(&recording),
            device.write(&launch.bindings[0], &[0; 4]),
            device.allocate(256).map(drop),
            device.compile(&[&kernel]).map(drop),
            device.fence().map(drop),
        ];
        for outcome in outcomes {
            assert!(matches!(&outcome, Err(BackendError::Failed(text)) if text.contains("was lost")), "{outcome:?}");
        }
    }
}
