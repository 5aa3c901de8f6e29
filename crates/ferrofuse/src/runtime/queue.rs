//! A back end with its memory pool and plan cache, and copies between it and the host.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use ferrofuse_ir::{Backend, Capabilities, Fence, HostBytes, Layout};
use parking_lot::Mutex;

use super::plan_cache::PlanCache;
use super::pool::{Buffer, Pool};
use crate::error::bail;
use crate::{DType, Result};

/// One in-order stream of work on a device.
pub(crate) struct Queue {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) pool: Arc<Pool>,
    pub(super) launches: AtomicU64,
    pub(super) plans: PlanCache,
    scratch: Mutex<Weak<Scratch>>,
    prefetch_stream: OnceLock<Result<Arc<dyn Backend>>>,
}

/// The arenas that all compiled functions of a queue share. They can, because no two run at once.
pub(super) type Scratch = Mutex<Vec<Arc<Buffer>>>;

/// The value of an array, which is ready once its fence has passed.
#[derive(Clone)]
pub(crate) struct Storage {
    pub(super) buffer: Arc<Buffer>,
    pub(super) layout: Layout,
    pub(super) fence: Fence,
}

impl Queue {
    pub(super) fn new(backend: Arc<dyn Backend>) -> Queue {
        Queue {
            backend,
            pool: Pool::new(),
            launches: AtomicU64::new(0),
            plans: PlanCache::default(),
            scratch: Mutex::default(),
            prefetch_stream: OnceLock::new(),
        }
    }

    pub fn capabilities(&self) -> &Capabilities {
        self.backend.capabilities()
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<Arc<Buffer>> {
        self.pool.allocate(&*self.backend, bytes)
    }

    /// The shared arenas, which live as long as some compiled function holds them.
    pub(super) fn scratch(&self) -> Arc<Scratch> {
        let mut known = self.scratch.lock();
        let scratch = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&scratch);
        scratch
    }

    /// The second stream, on which offloaded arrays are copied to the device.
    pub(super) fn prefetch_stream(&self) -> Result<&dyn Backend> {
        self.prefetch_stream.get_or_init(|| Ok(self.backend.stream()?)).as_deref().map_err(Clone::clone)
    }

    /// Copies row-major elements to the device.
    pub fn upload(&self, bytes: &[u8], shape: &[usize]) -> Result<Storage> {
        let buffer = self.allocate(bytes.len())?;
        self.backend.write(&buffer.at(0), bytes)?;
        Ok(Storage { buffer, layout: Layout::contiguous(shape), fence: self.backend.fence()? })
    }

    /// Row-major elements on the host, without a copy if the device can read them in place.
    pub(super) fn adopt(&self, host: &HostBytes, shape: &[usize], dtype: DType) -> Result<Storage> {
        let bytes = (**host).as_ref();
        let aligned = bytes.as_ptr().addr().is_multiple_of(dtype.size());
        let Some(memory) = aligned.then(|| self.backend.adopt(host)).flatten() else {
            return self.upload(bytes, shape);
        };
        Ok(Storage { buffer: self.pool.adopt(memory), layout: Layout::contiguous(shape), fence: self.backend.fence()? })
    }

    /// Waits for a contiguous value with elements of `dtype`, and copies it to the host.
    pub(super) fn download<T: bytemuck::Pod>(&self, storage: &Storage, dtype: DType) -> Result<Vec<T>> {
        let bytes = storage.layout.size() * dtype.size();
        let Ok(mut values) = bytemuck::try_zeroed_vec::<T>(bytes / size_of::<T>()) else {
            bail!(OutOfMemory, "out of memory: no room for {bytes} bytes on the host");
        };
        let from = storage.buffer.at(storage.layout.offset as usize * dtype.size());
        self.backend.read(&from, &storage.fence, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

impl Storage {
    /// Whether the value is all of its buffer, in row-major order.
    pub(super) fn fills_buffer(&self, dtype: DType) -> bool {
        self.layout.size() * dtype.size() == self.buffer.bytes && self.layout.is_contiguous()
    }
}
