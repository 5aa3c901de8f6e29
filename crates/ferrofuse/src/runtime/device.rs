//! The handle on a device or one of its streams, and each thread's current one.

use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferrofuse_ir::Backend;

use super::queue::Queue;
use super::{MemoryUsage, discovery};
use crate::{DType, Result};

/// Where arrays live and work runs: a stream of work on the CPU or a GPU. It is cheap to clone.
///
/// New arrays go to [`Device::current`], and an op runs where its inputs are. A device that was asked for and is not
/// there is an error, which [`Device::check`] returns and its arrays carry.
#[derive(Clone)]
pub struct Device(Handle);

/// Every op clones and drops its device several times. A device's first stream stays open until the process ends, so
/// its handle needs no reference count, on which all threads would contend.
#[derive(Clone)]
enum Handle {
    Permanent(&'static Inner),
    Counted(Arc<Inner>),
}

impl Deref for Handle {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        match self {
            Handle::Permanent(inner) => inner,
            Handle::Counted(inner) => inner,
        }
    }
}

struct Inner {
    /// The same for all streams of one device.
    name: String,
    queue: Result<Queue>,
}

impl Inner {
    fn new(name: &str, backend: Result<Arc<dyn Backend>>) -> Inner {
        Inner { name: name.to_owned(), queue: backend.map(Queue::new) }
    }
}

/// How much a device has been asked to do, from [`Device::counters`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The kernels that this stream has queued, alone or as part of a replayed plan.
    pub launches: u64,
    /// The kernels that were compiled from source. Those found in a cache do not count, and the CPU compiles none.
    pub compilations: u64,
}

thread_local! {
    static SCOPED: RefCell<Option<Device>> = const { RefCell::new(None) };
}

/// Restores the thread's earlier device when it is dropped.
pub(crate) struct DeviceGuard(Option<Device>);

impl Drop for DeviceGuard {
    fn drop(&mut self) {
        SCOPED.replace(self.0.take());
    }
}

impl Device {
    pub(super) fn new(name: &str, backend: Result<Arc<dyn Backend>>) -> Device {
        Device(Handle::Counted(Arc::new(Inner::new(name, backend))))
    }

    /// A device that is never closed. The caller keeps it in a static, so that it is opened only once.
    pub(super) fn permanent(name: &str, backend: Result<Arc<dyn Backend>>) -> Device {
        Device(Handle::Permanent(Box::leak(Box::new(Inner::new(name, backend)))))
    }

    /// The device of the innermost [`Device::scope`] on this thread, else the one that `FERROFUSE_DEVICE` names, else
    /// [`Device::best`].
    pub fn current() -> Device {
        Device::scoped().unwrap_or_else(discovery::default_device)
    }

    /// Runs `f` with this as the thread's current device.
    ///
    /// ```
    /// # use ferrofuse::{Array, DType, Device};
    /// let ones = Device::cpu().scope(|| Array::ones(&[4], DType::BF16));
    /// assert_eq!(ones.device(), &Device::cpu());
    /// ```
    pub fn scope<T>(&self, f: impl FnOnce() -> T) -> T {
        let _scope = self.enter();
        f()
    }

    /// Another stream of work on the same hardware, with memory counters of its own.
    ///
    /// Ops called in its [`scope`](Device::scope) run on it, concurrently with other streams. They can use those
    /// streams' arrays without a copy, and wait for them as needed.
    ///
    /// ```
    /// # use ferrofuse::{Array, DType, Device};
    /// let x = Array::ones(&[3], DType::F32) * 2;
    /// let stream = Device::current().new_stream();
    /// let y = stream.scope(|| &x + 1);
    /// assert_eq!(y.device(), &stream);
    /// assert_eq!((x * y).to_vec::<f32>()?, [6.0; 3]);
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    pub fn new_stream(&self) -> Device {
        Device::new(&self.0.name, self.queue().and_then(|queue| Ok(queue.backend.stream()?)))
    }

    /// Why the device cannot be used, if it cannot.
    pub fn check(&self) -> Result<()> {
        self.queue().map(|_| ())
    }

    /// The hardware and the code path in use, or why there is none.
    pub fn description(&self) -> &str {
        match &self.0.queue {
            Ok(queue) => &queue.capabilities().description,
            Err(error) => error.message(),
        }
    }

    /// Whether the device can hold arrays of this type.
    pub fn supports(&self, dtype: DType) -> bool {
        self.with_queue(|queue| queue.capabilities().dtypes.contains(&dtype))
    }

    /// Whether it has cores of its own, which run asynchronously to the host, as a GPU does.
    pub fn is_accelerator(&self) -> bool {
        self.with_queue(|queue| queue.capabilities().is_accelerator)
    }

    /// Whether it has memory of its own, which [`Array::offload`](crate::Array::offload) can spare.
    pub fn can_offload(&self) -> bool {
        self.with_queue(|queue| queue.capabilities().can_offload)
    }

    /// Waits until all work that was queued on this stream is done.
    pub fn synchronize(&self) -> Result<()> {
        let backend = &self.queue()?.backend;
        Ok(backend.wait(&backend.fence()?)?)
    }

    /// The bytes that this stream's arrays take.
    pub fn memory(&self) -> MemoryUsage {
        self.with_queue(|queue| queue.pool.usage())
    }

    /// Resets the peak of [`Device::memory`] to what is active now.
    pub fn reset_peak(&self) {
        self.with_queue(|queue| queue.pool.reset_peak());
    }

    /// The device's whole memory in bytes, if it can tell.
    pub fn total_memory(&self) -> Option<u64> {
        self.with_queue(|queue| queue.capabilities().memory_bytes)
    }

    /// The bytes that new arrays could take now, if the device can tell or has a limit.
    pub fn available_memory(&self) -> Option<u64> {
        self.with_queue(|queue| {
            let free = queue.backend.free_bytes().map(|free| free + queue.pool.usage().cached as u64);
            let headroom =
                queue.pool.memory_limit().map(|limit| limit.saturating_sub(queue.pool.usage().active) as u64);
            free.into_iter().chain(headroom).min()
        })
    }

    /// Keeps at most this many freed bytes for reuse.
    pub fn set_cache_limit(&self, bytes: usize) {
        self.with_queue(|queue| queue.pool.set_cache_limit(bytes));
    }

    /// Makes any evaluation that would need more active bytes than this fail as out of memory.
    ///
    /// Cached bytes are given back as needed to keep the two together within it.
    pub fn set_memory_limit(&self, bytes: usize) {
        self.with_queue(|queue| queue.pool.set_memory_limit(bytes));
    }

    /// What [`Device::set_memory_limit`] has set.
    pub fn memory_limit(&self) -> Option<usize> {
        self.with_queue(|queue| queue.pool.memory_limit())
    }

    /// Gives the cached bytes back to the system.
    pub fn clear_cache(&self) {
        self.with_queue(|queue| queue.pool.clear_cache());
    }

    /// The kernels that have been launched and compiled so far.
    pub fn counters(&self) -> Counters {
        self.with_queue(|queue| Counters {
            launches: queue.launches.load(Ordering::Relaxed),
            compilations: queue.backend.compilations(),
        })
    }

    pub(crate) fn queue(&self) -> Result<&Queue> {
        self.0.queue.as_ref().map_err(Clone::clone)
    }

    pub(crate) fn scoped() -> Option<Device> {
        SCOPED.with_borrow(Option::clone)
    }

    pub(crate) fn enter(&self) -> DeviceGuard {
        self.clone().into_current()
    }

    /// Makes this the thread's current device until the guard is dropped.
    pub(crate) fn into_current(self) -> DeviceGuard {
        DeviceGuard(SCOPED.replace(Some(self)))
    }

    pub(crate) fn same_hardware(&self, other: &Device) -> bool {
        self == other || self.0.name == other.0.name
    }

    /// The stream for new work on arrays of this one: the thread's scoped device if that is the same hardware.
    pub(crate) fn stream_in_use(&self) -> Device {
        SCOPED.with_borrow(|scoped| scoped.as_ref().filter(|scoped| scoped.same_hardware(self)).unwrap_or(self).clone())
    }

    fn with_queue<T: Default>(&self, f: impl FnOnce(&Queue) -> T) -> T {
        self.0.queue.as_ref().map(f).unwrap_or_default()
    }
}

/// Two streams of one device are not equal.
impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        std::ptr::eq::<Inner>(&*self.0, &*other.0)
    }
}

impl Eq for Device {}

/// The name that [`Device::named`] takes.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
