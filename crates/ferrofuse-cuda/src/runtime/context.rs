//! A card's context, and the driver's objects that live in it and are released when dropped.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags, CUstreamCaptureMode};
use ferrofuse_ir::{BackendError, Result};
use parking_lot::Mutex;
use sysinfo::System;

use crate::native::bindings::{Object, Status, invoke};
use crate::native::driver::{Address, Api, Driver, Properties, call};

/// The primary context of a card, held for the rest of the process.
pub struct Context {
    driver: &'static Driver,
    object: Object<sys::CUcontext>,
    /// Whether the card's memory is the host's.
    integrated: bool,
    /// Held while a graph is captured, which waiting for the whole card would break.
    capturing: Mutex<()>,
}

/// An object of the driver.
pub struct Owned<T> {
    context: &'static Context,
    object: Object<*mut T>,
    destroy: unsafe fn(&Api, *mut T) -> Status,
    /// Whether queued work must end before the object goes.
    used_by_work: bool,
}

pub type Stream = Owned<sys::CUstream_st>;
pub type Event = Owned<sys::CUevent_st>;
pub type LoadedModule = Owned<sys::CUmod_st>;
pub type GraphInstance = Owned<sys::CUgraphExec_st>;
pub type PinnedMemory = Owned<c_void>;

/// Memory that kernels can use.
pub struct Allocation {
    context: &'static Context,
    pub address: Address,
    /// The memory behind the address, if that is the host's.
    pub on_host: Option<PinnedMemory>,
}

/// The function that gives an [`Owned`] back to the driver.
macro_rules! destructor {
    ($name:ident) => {
        // SAFETY: an owner calls it once, with its live object.
        |api, object| unsafe { invoke!(api, $name(object)) }
    };
}

impl Context {
    pub fn retain(driver: &'static Driver, card: &Properties) -> Result<&'static Context> {
        let mut object = null_mut();
        // SAFETY: the pointer is to a live object.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut object, card.device)) }?;
        let context =
            Context { driver, object: Object(object), integrated: card.integrated, capturing: Mutex::new(()) };
        Ok(Box::leak(Box::new(context)))
    }

    /// Makes this the calling thread's context.
    pub fn enter(&self) -> Result<&'static Driver> {
        // SAFETY: the context is never released.
        unsafe { call!(self.driver, cuCtxSetCurrent(self.object.0)) }.map(|()| self.driver)
    }

    /// The free bytes and all bytes of the card's memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (driver, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        if self.integrated {
            // The driver counts the page cache as used, though the system gives it up for an allocation.
            let mut system = System::new();
            system.refresh_memory();
            free = free.max(system.available_memory() as usize).min(total);
        }
        Ok((free, total))
    }

    pub fn allocate(&'static self, bytes: usize) -> Result<Allocation> {
        let (driver, mut address) = (self.enter()?, 0);
        // SAFETY: the pointer is to a live integer.
        let status = unsafe { invoke!(driver.api, cuMemAlloc_v2(&mut address, bytes.max(1))) };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status {
            return Err(BackendError::OutOfMemory(bytes));
        }
        driver.check(status, "cuMemAlloc").map(|()| Allocation { context: self, address, on_host: None })
    }

    /// Pinned memory of the host, which kernels read over the bus.
    pub fn allocate_on_host(&'static self, bytes: usize) -> Result<Allocation> {
        let create = |out| {
            // SAFETY: the pointer is to a live object.
            let status =
                unsafe { invoke!(self.driver.api, cuMemHostAlloc(out, bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP)) };
            if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status {
                return Err(BackendError::OutOfMemory(bytes));
            }
            self.driver.check(status, "cuMemHostAlloc")
        };
        let (pinned, mut address) = (self.own(create, destructor!(cuMemFreeHost), true)?, 0);
        // SAFETY: the memory is alive and mapped, and the pointer is to a live integer.
        unsafe { call!(self.driver, cuMemHostGetDevicePointer_v2(&mut address, pinned.raw(), 0)) }?;
        Ok(Allocation { context: self, address, on_host: Some(pinned) })
    }

    /// Host memory that the card can copy from while the host goes on.
    pub fn pinned(&'static self, bytes: usize) -> Result<PinnedMemory> {
        // SAFETY: the pointer is to a live object.
        let create = |out| unsafe { call!(self.driver, cuMemHostAlloc(out, bytes, 0)) };
        self.own(create, destructor!(cuMemFreeHost), true)
    }

    pub fn stream(&'static self) -> Result<Stream> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a live object.
        let create = |out| unsafe { call!(self.driver, cuStreamCreate(out, flags)) };
        self.own(create, destructor!(cuStreamDestroy_v2), false)
    }

    /// An event that marks the work queued on `stream` so far.
    pub fn record_event(&'static self, stream: &Stream) -> Result<Event> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is to a live object.
        let create = |out| unsafe { call!(self.driver, cuEventCreate(out, flags)) };
        let event = self.own(create, destructor!(cuEventDestroy_v2), false)?;
        // SAFETY: both objects are alive.
        unsafe { call!(self.driver, cuEventRecord(event.raw(), stream.raw())) }.map(|()| event)
    }

    /// Blocks until the work that an event marks is done.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let driver = self.enter()?;
        // SAFETY: the event is alive.
        unsafe { call!(driver, cuEventSynchronize(event.raw())) }
    }

    /// Loads a whole cubin that NVRTC made.
    pub fn module(&'static self, cubin: &[u8]) -> Result<LoadedModule> {
        // SAFETY: the image is complete, so the driver reads nothing beyond it.
        let create = |out| unsafe { call!(self.driver, cuModuleLoadData(out, cubin.as_ptr().cast())) };
        self.own(create, destructor!(cuModuleUnload), true)
    }

    /// A graph, ready to launch, of what `queue` puts on the stream that it is given.
    pub fn capture(&'static self, queue: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<GraphInstance> {
        let (stream, mode) = (self.stream()?, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        let capturing = self.capturing.lock();
        // SAFETY: the stream is alive, and no other thread knows it.
        unsafe { call!(self.driver, cuStreamBeginCapture_v2(stream.raw(), mode)) }?;
        let queued = queue(stream.raw());
        // SAFETY: the stream is capturing, and the pointer is to a live object.
        let end = |out| unsafe { call!(self.driver, cuStreamEndCapture(stream.raw(), out)) };
        let graph = self.own(end, destructor!(cuGraphDestroy), false);
        drop(capturing);
        let graph = queued.and(graph)?;
        // SAFETY: the graph is alive, and the pointer is to a live object.
        let create = |out| unsafe { call!(self.driver, cuGraphInstantiateWithFlags(out, graph.raw(), 0)) };
        self.own(create, destructor!(cuGraphExecDestroy), false)
    }

    fn own<T>(
        &'static self,
        create: impl FnOnce(*mut *mut T) -> Result<()>,
        destroy: fn(&Api, *mut T) -> Status,
        used_by_work: bool,
    ) -> Result<Owned<T>> {
        let mut object = null_mut();
        self.enter()?;
        create(&mut object)?;
        Ok(Owned { context: self, object: Object(object), destroy, used_by_work })
    }

    /// Releases something once no queued work can use it. A failure of that work shows again at the next wait.
    fn release_when_idle(&self, release: impl FnOnce(&Api) -> Status) {
        let _capturing = self.capturing.lock();
        if let Ok(driver) = self.enter() {
            // SAFETY: the context is current.
            unsafe { invoke!(driver.api, cuCtxSynchronize()) };
            release(&driver.api);
        }
    }
}

impl<T> Owned<T> {
    /// The driver's pointer to it.
    pub fn raw(&self) -> *mut T {
        self.object.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is alive, and either no work uses it or the driver keeps it until that work ends.
        let destroy = |api: &Api| unsafe { (self.destroy)(api, self.raw()) };
        if self.used_by_work {
            self.context.release_when_idle(destroy);
        } else if let Ok(driver) = self.context.enter() {
            destroy(&driver.api);
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.on_host.is_none() {
            // SAFETY: the memory is alive and no work uses it any more.
            self.context.release_when_idle(|api| unsafe { invoke!(api, cuMemFree_v2(self.address)) });
        }
    }
}
