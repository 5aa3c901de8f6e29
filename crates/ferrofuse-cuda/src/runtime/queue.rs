//! The [`Backend`]: one stream of a card.

use std::collections::BTreeSet;
use std::sync::Arc;

use cudarc::driver::sys;
use ferrofuse_ir::{
    Backend, BackendError, Binding, Capabilities, Fence, Handle, Kernel, Launch, Memory, Program, Recording, Result,
};
use parking_lot::Mutex;

use super::Card;
use super::context::{Allocation, Event, GraphInstance, Stream};
use super::program::{LaunchContext, Linked, address, on_host};
use super::upload::{Staging, copy_in_parallel};
use crate::native::cublas;
use crate::native::driver::call;
use crate::plan::LaunchPlan;

/// An in-order queue of work on a card.
pub struct Queue {
    card: &'static Card,
    stream: Stream,
    /// Where reads run, so that they need not wait for later work.
    side_stream: Stream,
    /// Locked while launches are queued, so that those of two threads do not interleave.
    scratch: Mutex<Scratch>,
    staging: Mutex<Staging>,
}

/// The memory that all launches of a queue share.
#[derive(Clone)]
struct Scratch {
    counters: Arc<Allocation>,
    cublas: Option<Arc<Allocation>>,
}

/// A graph, and everything that it refers to.
struct Graph {
    instance: GraphInstance,
    _held: (Vec<Launch>, Scratch),
}

impl Queue {
    pub fn new(card: &'static Card) -> Result<Queue> {
        let (context, bytes) = (card.context, LaunchPlan::COUNTERS * size_of::<u32>());
        let (driver, stream, counters) = (context.enter()?, context.stream()?, context.allocate(bytes)?);
        // SAFETY: the allocation has this size.
        unsafe { call!(driver, cuMemsetD8Async(counters.address, 0, bytes, stream.raw())) }?;
        let scratch = Mutex::new(Scratch { counters: Arc::new(counters), cublas: None });
        Ok(Queue { card, stream, side_stream: context.stream()?, scratch, staging: Mutex::default() })
    }

    /// Makes the scratch memory ready for these launches.
    fn launch_context(&self, scratch: &mut Scratch, launches: &[Launch]) -> Result<LaunchContext> {
        for launch in launches {
            if scratch.cublas.is_none() && launch.program.handle.get::<Linked>()?.uses_cublas() {
                scratch.cublas = Some(Arc::new(self.card.context.allocate(cublas::WORKSPACE_BYTES)?));
            }
        }
        let cublas_workspace = scratch.cublas.as_ref().map_or(0, |memory| memory.address);
        Ok(LaunchContext {
            stream: self.stream.raw(),
            counters: scratch.counters.address,
            cublas_workspace,
            written: None,
        })
    }

    fn run(&self, launch: &Launch, launch_context: &LaunchContext) -> Result<()> {
        launch.program.handle.get::<Linked>()?.run(self.card, launch, launch_context)
    }
}

impl Backend for Queue {
    fn capabilities(&self) -> &Capabilities {
        &self.card.capabilities
    }

    fn free_bytes(&self) -> Option<u64> {
        self.card.context.memory().ok().map(|(free, _)| free as u64)
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        if bytes > self.card.capabilities.max_allocation {
            return Err(BackendError::OutOfMemory(bytes));
        }
        Ok(Memory { handle: Handle::new(self.card.context.allocate(bytes)?), bytes })
    }

    fn allocate_on_host(&self, bytes: usize) -> Result<Memory> {
        Ok(Memory { handle: Handle::new(self.card.context.allocate_on_host(bytes)?), bytes })
    }

    fn write(&self, to: &Binding, bytes: &[u8]) -> Result<()> {
        to.check(bytes.len())?;
        if let Some(pinned) = on_host(to)? {
            self.wait(&self.fence()?)?;
            // SAFETY: the room was checked, and the work that might use it is done.
            copy_in_parallel(bytes, unsafe { std::slice::from_raw_parts_mut(pinned, bytes.len()) });
            return Ok(());
        }
        let to = address(to)?;
        // SAFETY: the room was checked.
        unsafe { self.staging.lock().upload(self.card.context, &self.stream, to, bytes) }
    }

    fn read(&self, from: &Binding, after: &Fence, into: &mut [u8]) -> Result<()> {
        from.check_size(into.len())?;
        self.wait(after)?;
        if let Some(pinned) = on_host(from)? {
            // SAFETY: the range was checked, and the work that writes it is done.
            copy_in_parallel(unsafe { std::slice::from_raw_parts(pinned, into.len()) }, into);
            return Ok(());
        }
        let (from, side) = (address(from)?, self.side_stream.raw());
        let driver = self.card.context.enter()?;
        // SAFETY: both ranges have this length, and the copy ends before `into` is given back.
        unsafe {
            call!(driver, cuMemcpyDtoHAsync_v2(into.as_mut_ptr().cast(), from, into.len(), side))?;
            call!(driver, cuStreamSynchronize(side))
        }
    }

    fn copy(&self, from: &Binding, to: &Binding, bytes: usize) -> Result<()> {
        from.check(bytes).and(to.check(bytes))?;
        let crosses_bus = on_host(from)?.or(on_host(to)?).is_some();
        let (driver, from, to) = (self.card.context.enter()?, address(from)?, address(to)?);
        // SAFETY: both ranges were checked.
        unsafe {
            match crosses_bus {
                true => call!(driver, cuMemcpyAsync(to, from, bytes, self.stream.raw())),
                false => call!(driver, cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream.raw())),
            }
        }
    }

    fn compile(&self, kernels: &[&Kernel]) -> Result<Vec<Program>> {
        self.card.compile(kernels)
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let mut scratch = self.scratch.lock();
        self.run(launch, &self.launch_context(&mut scratch, std::slice::from_ref(launch))?)
    }

    fn record(&self, launches: Vec<Launch>) -> Result<Recording> {
        let mut scratch = self.scratch.lock();
        let launch_context = self.launch_context(&mut scratch, &launches)?;
        let mut written = BTreeSet::new();
        for launch in &launches {
            written.extend(launch.program.handle.get::<Linked>()?.written(launch)?);
        }
        let instance = self.card.context.capture(|stream| {
            let launch_context = LaunchContext { stream, written: Some(written), ..launch_context };
            launches.iter().try_for_each(|launch| self.run(launch, &launch_context))
        })?;
        Ok(Recording(Handle::new(Graph { instance, _held: (launches, scratch.clone()) })))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        let (driver, graph) = (self.card.context.enter()?, recording.0.get::<Graph>()?);
        let _scratch = self.scratch.lock();
        // SAFETY: the graph holds the memory and the code that it uses.
        unsafe { call!(driver, cuGraphLaunch(graph.instance.raw(), self.stream.raw())) }
    }

    fn fence(&self) -> Result<Fence> {
        Ok(Fence(Handle::new(self.card.context.record_event(&self.stream)?)))
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        self.card.context.wait(fence.0.get()?)
    }

    fn stream(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Queue::new(self.card)?))
    }

    fn wait_for_stream(&self, _other: &dyn Backend, fence: &Fence) -> Result<()> {
        let (driver, event) = (self.card.context.enter()?, fence.0.get::<Event>()?);
        // SAFETY: the stream and the event are alive.
        unsafe { call!(driver, cuStreamWaitEvent(self.stream.raw(), event.raw(), 0)) }
    }

    fn compilations(&self) -> u64 {
        self.card.compiler.compilations()
    }
}
