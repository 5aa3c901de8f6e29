//! The [`Backend`] trait for the CPU.

use std::sync::Arc;

use ferrofuse_ir::{
    Backend, BackendError, Binding, Capabilities, DType, Fence, FusedRows, Handle, HostBytes, HostFunction, Kernel,
    Launch, Memory, Program, Recording, Result,
};

use crate::memory::{Address, Allocation, resolve};
use crate::pool::Cost;
use crate::program::{Call, Compiled};
use crate::queue::Queue;
use crate::simd::InstructionSet;
use crate::{dense, system};

/// Work that costs less than this finishes before the queue's thread could be woken.
const WORTH_QUEUEING: Cost = 20_000;
/// About how many bytes a core copies in a nanosecond.
const COPY_RATE: usize = 8;

pub(crate) struct Cpu {
    set: InstructionSet,
    capabilities: Capabilities,
    queue: Arc<Queue>,
}

/// The object behind a [`Fence`].
struct QueuePosition {
    queue: Arc<Queue>,
    jobs: u64,
}

/// The object behind a [`Recording`].
struct Calls {
    calls: Vec<Call>,
    cost: Cost,
}

impl Cpu {
    pub fn new(set: InstructionSet) -> Cpu {
        let memory_bytes = system::ram().map(|ram| ram.total);
        let addressable = isize::MAX as usize;
        let capabilities = Capabilities {
            description: format!("{} CPU, {} cores, {set}", std::env::consts::ARCH, system::cores()),
            dtypes: DType::ALL.to_vec(),
            memory_bytes,
            is_accelerator: false,
            can_offload: false,
            max_allocation: memory_bytes.map_or(addressable, |bytes| bytes.min(addressable as u64) as usize),
            max_params: 64,
            fused_rows: FusedRows {
                dense: dense::MAX_ROWS,
                transposed: dense::MAX_ROWS,
                packed: dense::MAX_ROWS,
                routed: 8 * dense::MAX_ROWS,
                tiled: usize::MAX,
                convolution: usize::MAX,
            },
            max_prologue_elements: 1 << 20,
            merges_products: false,
            max_packed_rows: |_| usize::MAX,
        };
        Cpu { set, capabilities, queue: Arc::default() }
    }

    /// Runs a small job at once if the queue is idle, and else queues it.
    fn submit(&self, cost: Cost, job: impl Fn() + Send + 'static) -> Result<()> {
        if cost < WORTH_QUEUEING && self.queue.run_if_idle(&job) { Ok(()) } else { self.queue.push(Box::new(job)) }
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        self.queue.close();
    }
}

impl Backend for Cpu {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn free_bytes(&self) -> Option<u64> {
        system::ram().map(|ram| ram.free)
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        if bytes > self.capabilities.max_allocation {
            return Err(BackendError::OutOfMemory(bytes));
        }
        Ok(Memory { handle: Handle::new(Allocation::new(bytes)?), bytes })
    }

    fn adopt(&self, host: &HostBytes) -> Option<Memory> {
        let allocation = Allocation::adopt(host);
        Some(Memory { bytes: allocation.bytes(), handle: Handle::new(allocation) })
    }

    fn write(&self, to: &Binding, bytes: &[u8]) -> Result<()> {
        to.check(bytes.len())?;
        let target = resolve(to, bytes.len(), true)?;
        // SAFETY: the range was checked, its memory is held, and the queue runs nothing else meanwhile.
        let write = move |bytes: &[u8]| unsafe { copy(Address(bytes.as_ptr().cast_mut()), target, bytes.len()) };
        if self.queue.run_if_idle(&|| write(bytes)) {
            return Ok(());
        }
        let mut staged = Vec::new();
        staged.try_reserve_exact(bytes.len()).map_err(|_| BackendError::OutOfMemory(bytes.len()))?;
        staged.extend_from_slice(bytes);
        let held = to.memory.clone();
        self.queue.push(Box::new(move || {
            write(&staged);
            drop(held);
        }))
    }

    fn read(&self, from: &Binding, after: &Fence, into: &mut [u8]) -> Result<()> {
        let source = resolve(from, into.len(), false)?;
        self.wait(after)?;
        // SAFETY: the range was checked, and the work that writes it is done.
        unsafe { copy(source, Address(into.as_mut_ptr()), into.len()) };
        Ok(())
    }

    fn copy(&self, from: &Binding, to: &Binding, bytes: usize) -> Result<()> {
        from.check(bytes)?;
        to.check(bytes)?;
        let (source, target) = (resolve(from, bytes, false)?, resolve(to, bytes, true)?);
        let held = [from.memory.clone(), to.memory.clone()];
        self.submit(bytes / COPY_RATE, move || {
            let _held = &held;
            // SAFETY: both ranges were checked, their memory is held, and the queue runs nothing else meanwhile.
            unsafe { copy(source, target, bytes) }
        })
    }

    fn on_host(
        &self,
        read: &[(&Binding, usize)],
        written: &[(&Binding, usize)],
        function: &mut HostFunction,
    ) -> Result<()> {
        self.wait(&self.fence()?)?;
        let inputs = read.iter().map(|&(from, bytes)| {
            // SAFETY: the range is checked, its memory is held, and the work that writes it is done.
            resolve(from, bytes, false).map(|start| unsafe { std::slice::from_raw_parts(start.0, bytes) })
        });
        let results = written.iter().map(|&(to, bytes)| {
            // SAFETY: as above, and by the caller's promise nothing else uses the range.
            resolve(to, bytes, true).map(|start| unsafe { std::slice::from_raw_parts_mut(start.0, bytes) })
        });
        function(inputs.collect::<Result<_>>()?, results.collect::<Result<_>>()?);
        Ok(())
    }

    fn compile(&self, kernels: &[&Kernel]) -> Result<Vec<Program>> {
        let compile = |kernel: &&Kernel| {
            Ok(Program {
                handle: Handle::new(Arc::new(Compiled::new(kernel, self.set)?)),
                workspace: 0,
                device_launches: 1,
                source: None,
            })
        };
        kernels.iter().map(compile).collect()
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
        let call = Call::new(launch)?;
        self.submit(call.cost(), move || call.run())
    }

    fn record(&self, launches: Vec<Launch>) -> Result<Recording> {
        let calls = launches.iter().map(Call::new).collect::<Result<Vec<Call>>>()?;
        let cost = calls.iter().map(Call::cost).fold(0, Cost::saturating_add);
        Ok(Recording(Handle::new(Arc::new(Calls { calls, cost }))))
    }

    fn replay(&self, recording: &Recording) -> Result<()> {
        let recorded = Arc::clone(recording.0.get::<Arc<Calls>>()?);
        self.submit(recorded.cost, move || recorded.calls.iter().for_each(Call::run))
    }

    fn fence(&self) -> Result<Fence> {
        Ok(Fence(Handle::new(QueuePosition { queue: Arc::clone(&self.queue), jobs: self.queue.position() })))
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        let position = fence.0.get::<QueuePosition>()?;
        position.queue.wait(position.jobs)
    }

    fn stream(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Cpu { set: self.set, capabilities: self.capabilities.clone(), queue: Arc::default() }))
    }
}

/// Both ranges must be valid, and nothing else may use the target.
unsafe fn copy(from: Address, to: Address, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy(from.0, to.0, bytes) }
}
