//! What a device must do to run kernels.

use std::any::Any;
use std::sync::Arc;

use crate::{DType, FusedRows, Kernel};

/// The result of a back end's method.
pub type Result<T, E = BackendError> = std::result::Result<T, E>;

/// One in-order queue of work on one device.
///
/// Writes, copies, launches and replays return before they have run, take effect in the order of the calls, and keep
/// the memory that they use alive until they are done. A failure that happens later comes out of [`Backend::wait`].
/// Any thread may call any method. Buffer pooling and memory counters are the caller's job.
pub trait Backend: Send + Sync {
    /// What the device is and what it can do.
    fn capabilities(&self) -> &Capabilities;

    /// The bytes that could be allocated now, if the device can tell.
    fn free_bytes(&self) -> Option<u64>;

    /// Memory with unspecified contents, aligned to [`Binding::ALIGNMENT`]. The size is a multiple of that.
    fn allocate(&self, bytes: usize) -> Result<Memory>;

    /// The same in the host's memory, if the device [can offload](Capabilities::can_offload). Kernels, copies, writes
    /// and reads take it like any other, at the speed of the bus.
    fn allocate_on_host(&self, bytes: usize) -> Result<Memory> {
        self.allocate(bytes)
    }

    /// Read-only memory that is `host` itself, if the device can use it in place, without a copy. It is aligned to its
    /// elements.
    fn adopt(&self, _host: &HostBytes) -> Option<Memory> {
        None
    }

    /// Queues a copy from the host. The caller may reuse `bytes` at once.
    fn write(&self, to: &Binding, bytes: &[u8]) -> Result<()>;

    /// A hint that the host may read these bytes as they are at the next fence. On some devices only this lets such a
    /// read return without waiting for later work. `from` may start anywhere, and a large range is ignored.
    fn prefetch_read(&self, _from: &Binding, _bytes: usize) {}

    /// Waits for `after` and copies to the host, if possible without waiting for later work. `from` may start anywhere.
    fn read(&self, from: &Binding, after: &Fence, into: &mut [u8]) -> Result<()>;

    /// Queues a copy between two ranges that do not overlap.
    fn copy(&self, from: &Binding, to: &Binding, bytes: usize) -> Result<()>;

    /// Waits for all queued work, and calls `function` once on the bytes of some ranges, aligned to their elements.
    ///
    /// It fills the `written` ones, which overlap no other range. Until this returns, the caller queues no other work
    /// on any of them.
    fn on_host(
        &self,
        read: &[(&Binding, usize)],
        written: &[(&Binding, usize)],
        function: &mut HostFunction,
    ) -> Result<()> {
        // Words, so that the bytes are aligned for any element type.
        let stage = |ranges: &[(&Binding, usize)]| -> Result<Vec<Vec<u64>>> {
            let zeroed = |bytes: usize| {
                bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<u64>()))
                    .map_err(|()| BackendError::OutOfMemory(bytes))
            };
            ranges.iter().map(|&(_, bytes)| zeroed(bytes)).collect()
        };
        let (mut staged_inputs, mut staged_results) = (stage(read)?, stage(written)?);
        let fence = self.fence()?;
        self.wait(&fence)?;

        let mut inputs = Vec::new();
        for (words, &(from, bytes)) in staged_inputs.iter_mut().zip(read) {
            let input = &mut bytemuck::cast_slice_mut(words)[..bytes];
            self.read(from, &fence, input)?;
            inputs.push(&*input);
        }
        let mut results = Vec::new();
        for (words, &(_, bytes)) in staged_results.iter_mut().zip(written) {
            results.push(&mut bytemuck::cast_slice_mut(words)[..bytes]);
        }
        function(inputs, results);

        for (words, &(to, bytes)) in staged_results.iter().zip(written) {
            self.write(to, &bytemuck::cast_slice(words)[..bytes])?;
        }
        Ok(())
    }

    /// One program for each kernel. They come together so that they can be compiled in parallel.
    fn compile(&self, kernels: &[&Kernel]) -> Result<Vec<Program>>;

    /// Queues one run of a program.
    fn launch(&self, launch: &Launch) -> Result<()>;

    /// Prepares a sequence of launches to be queued as one, any number of times, as a CUDA graph is. It runs nothing.
    fn record(&self, launches: Vec<Launch>) -> Result<Recording> {
        Ok(Recording(Handle::new(launches)))
    }

    /// Queues the launches of a recording.
    fn replay(&self, recording: &Recording) -> Result<()> {
        recording.0.get::<Vec<Launch>>()?.iter().try_for_each(|launch| self.launch(launch))
    }

    /// Marks the work queued so far, and submits it.
    fn fence(&self) -> Result<Fence>;

    /// Blocks until the work before a fence of this queue is done.
    fn wait(&self, fence: &Fence) -> Result<()>;

    /// Another queue on the same device. The two can use each other's memory and programs.
    fn stream(&self) -> Result<Arc<dyn Backend>>;

    /// Makes later work on this queue wait for a fence of `other`, another queue on the same device.
    fn wait_for_stream(&self, other: &dyn Backend, fence: &Fence) -> Result<()> {
        other.wait(fence)
    }

    /// How many kernels this device has compiled from source. Those found in a cache do not count.
    fn compilations(&self) -> u64 {
        0
    }
}

/// The facts about a device that the compiler's plans depend on.
#[derive(Clone, Debug)]
pub struct Capabilities {
    /// The hardware and the code path in use, for people.
    pub description: String,
    /// The element types that kernels can use.
    pub dtypes: Vec<DType>,
    /// The device's whole memory, if known.
    pub memory_bytes: Option<u64>,
    /// Whether it runs asynchronously to the host and needs large batches to be busy, as a GPU does.
    pub is_accelerator: bool,
    /// Whether its kernels can read memory of the host that does not count against its own.
    pub can_offload: bool,
    /// The largest single allocation.
    pub max_allocation: usize,
    /// The most bound parameters of a map, a product or attention; at least 6.
    pub max_params: usize,
    /// The most rows of each kind of product that takes a prologue and epilogues.
    pub fused_rows: FusedRows,
    /// The most elements that the prologue of a product may produce.
    pub max_prologue_elements: usize,
    /// Whether one wide product beats several narrow ones by enough to concatenate their weights.
    pub merges_products: bool,
    /// For operands of a type, the most rows of a packed product without a routing. Past that, it is faster to
    /// dequantise the weights first.
    pub max_packed_rows: fn(DType) -> usize,
}

impl Capabilities {
    /// Whether a product of this many rows takes its weights packed.
    pub fn multiplies_packed(&self, dtype: DType, rows: usize, routed: bool) -> bool {
        routed || rows <= (self.max_packed_rows)(dtype)
    }
}

/// Why a back end could not do something. Each message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BackendError {
    /// An allocation failed. The device still works.
    #[error("out of memory while allocating {0} bytes")]
    OutOfMemory(usize),
    /// The machine has no such device.
    #[error("{0}")]
    Absent(String),
    /// The device is there, but something that it needs is missing.
    #[error("{0}")]
    Unusable(String),
    /// The device cannot run this kernel. It still works.
    #[error("{0}")]
    Unsupported(String),
    /// The device or its driver failed.
    #[error("{0}")]
    Failed(String),
}

/// A shared object whose type only its back end knows.
#[derive(Clone, Debug)]
pub struct Handle(Arc<dyn Any + Send + Sync>);

impl Handle {
    /// Wraps a back end's object.
    pub fn new(object: impl Any + Send + Sync) -> Handle {
        Handle(Arc::new(object))
    }

    /// The object, or an error if another back end made it.
    pub fn get<T: Any>(&self) -> Result<&T> {
        self.0.downcast_ref().ok_or_else(|| BackendError::Failed("an object of another back end was passed".into()))
    }
}

/// Bytes on the host that stay as they are while anyone holds them, such as part of a mapped file.
pub type HostBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// What [`Backend::on_host`] calls, with the bytes to read and those to fill.
pub type HostFunction<'a> = dyn FnMut(Vec<&[u8]>, Vec<&mut [u8]>) + 'a;

/// An allocation, freed when its last clone is dropped.
#[derive(Clone, Debug)]
pub struct Memory {
    /// The back end's object.
    pub handle: Handle,
    /// The size.
    pub bytes: usize,
}

/// An offset in an allocation.
#[derive(Clone, Debug)]
pub struct Binding {
    /// The allocation.
    pub memory: Memory,
    /// Bytes from its start: a multiple of [`Binding::ALIGNMENT`], except in [`Backend::read`].
    pub offset: usize,
}

impl Binding {
    /// The alignment of allocations and bindings. The bytes from the end of a parameter or a copy to the next such
    /// boundary are padding, which a back end may read or overwrite, except in adopted memory.
    pub const ALIGNMENT: usize = 256;
}

impl From<Memory> for Binding {
    fn from(memory: Memory) -> Binding {
        Binding { memory, offset: 0 }
    }
}

/// A compiled kernel.
#[derive(Clone, Debug)]
pub struct Program {
    /// The back end's object.
    pub handle: Handle,
    /// The bytes of scratch memory that each launch needs.
    pub workspace: usize,
    /// How many kernels the device runs for each launch.
    pub device_launches: usize,
    /// The generated code, for people.
    pub source: Option<Arc<str>>,
}

/// A program and the memory that it runs on. Several bindings may lie in one allocation.
#[derive(Clone, Debug)]
pub struct Launch {
    /// What to run.
    pub program: Program,
    /// One for each of [`Kernel::bound_params`].
    pub bindings: Vec<Binding>,
    /// Scratch memory with unspecified contents, if the program asked for any.
    pub workspace: Option<Binding>,
}

/// Launches that are ready to be replayed.
#[derive(Clone, Debug)]
pub struct Recording(pub Handle);

/// A point in a queue.
#[derive(Clone, Debug)]
pub struct Fence(pub Handle);
