//! A card's context, and the driver's objects that live in it and are released when dropped.

use std::ffi::c_int;

use ferrofuse_ir::{BackendError, Result};
use parking_lot::Mutex;

use crate::native::driver::{self, Address, Api, Driver, call};
use crate::native::{Object, Status};

/// The primary context of a card, held for the rest of the process.
pub struct Context {
    driver: &'static Driver,
    object: Object,
    /// Held while a graph is captured, which waiting for the whole card would break.
    capturing: Mutex<()>,
}

/// An object of the driver.
pub struct Owned {
    context: &'static Context,
    pub object: Object,
    destroy: Destructor,
    /// Whether queued work must end before the object goes.
    used_by_work: bool,
}

/// Memory on the card.
pub struct Allocation {
    context: &'static Context,
    pub address: Address,
}

type Destructor = unsafe extern "C" fn(Object) -> Status;

impl Context {
    pub fn retain(driver: &'static Driver, device: c_int) -> Result<&'static Context> {
        let mut object = Object::NULL;
        // SAFETY: the pointer is to a live object.
        unsafe { call!(driver, retain_context(&mut object, device)) }?;
        Ok(Box::leak(Box::new(Context { driver, object, capturing: Mutex::new(()) })))
    }

    /// Makes this the calling thread's context.
    pub fn enter(&self) -> Result<&'static Driver> {
        // SAFETY: the context is never released.
        unsafe { call!(self.driver, set_context(self.object)) }.map(|()| self.driver)
    }

    /// The free bytes and all bytes of the card's memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (driver, mut free, mut total) = (self.enter()?, 0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(driver, memory_info(&mut free, &mut total)) }.map(|()| (free, total))
    }

    pub fn allocate(&'static self, bytes: usize) -> Result<Allocation> {
        let (driver, mut address) = (self.enter()?, 0);
        // SAFETY: the pointer is to a live integer.
        match unsafe { (driver.api.allocate)(&mut address, bytes.max(1)) } {
            driver::OUT_OF_MEMORY => Err(BackendError::OutOfMemory(bytes)),
            status => driver.check(status, "allocate").map(|()| Allocation { context: self, address }),
        }
    }

    /// Host memory that the card can copy from while the host goes on.
    pub fn pinned(&'static self, bytes: usize) -> Result<Owned> {
        // SAFETY: the pointer is to a live object.
        let create = |api: &Api, out| unsafe { (api.allocate_pinned)(out, bytes, 0) };
        self.own("allocate_pinned", create, self.driver.api.free_pinned, true)
    }

    pub fn stream(&'static self) -> Result<Owned> {
        // SAFETY: the pointer is to a live object.
        let create = |api: &Api, out| unsafe { (api.create_stream)(out, driver::STREAM_NON_BLOCKING) };
        self.own("create_stream", create, self.driver.api.destroy_stream, false)
    }

    /// An event that marks the work queued on `stream` so far.
    pub fn mark(&'static self, stream: &Owned) -> Result<Owned> {
        // SAFETY: the pointer is to a live object.
        let create = |api: &Api, out| unsafe { (api.create_event)(out, driver::EVENT_WITHOUT_TIMING) };
        let event = self.own("create_event", create, self.driver.api.destroy_event, false)?;
        // SAFETY: both objects are alive.
        unsafe { call!(self.driver, record_event(event.object, stream.object)) }.map(|()| event)
    }

    /// Blocks until the work that an event marks is done.
    pub fn wait(&self, event: &Owned) -> Result<()> {
        let driver = self.enter()?;
        // SAFETY: the event is alive.
        unsafe { call!(driver, wait_for_event(event.object)) }
    }

    /// Loads a whole cubin that NVRTC made.
    pub fn module(&'static self, cubin: &[u8]) -> Result<Owned> {
        // SAFETY: the image is complete, so the driver reads nothing beyond it.
        let create = |api: &Api, out| unsafe { (api.load_module)(out, cubin.as_ptr()) };
        self.own("load_module", create, self.driver.api.unload_module, true)
    }

    /// A graph, ready to launch, of what `queue` puts on the stream that it is given.
    pub fn capture(&'static self, queue: impl FnOnce(Object) -> Result<()>) -> Result<Owned> {
        let (stream, api) = (self.stream()?, &self.driver.api);
        let capturing = self.capturing.lock();
        // SAFETY: the stream is alive, and no other thread knows it.
        unsafe { call!(self.driver, begin_capture(stream.object, driver::CAPTURE_RELAXED)) }?;
        let queued = queue(stream.object);
        // SAFETY: the stream is capturing, and the pointer is to a live object.
        let end = |api: &Api, out| unsafe { (api.end_capture)(stream.object, out) };
        let graph = self.own("end_capture", end, api.destroy_graph, false);
        drop(capturing);
        let graph = queued.and(graph)?;
        // SAFETY: the graph is alive, and the pointer is to a live object.
        let create = |api: &Api, out| unsafe { (api.instantiate)(out, graph.object, 0) };
        self.own("instantiate", create, api.destroy_instance, false)
    }

    fn own(
        &'static self,
        action: &str,
        create: impl FnOnce(&Api, *mut Object) -> Status,
        destroy: Destructor,
        used_by_work: bool,
    ) -> Result<Owned> {
        let (driver, mut object) = (self.enter()?, Object::NULL);
        driver.check(create(&driver.api, &mut object), action)?;
        Ok(Owned { context: self, object, destroy, used_by_work })
    }

    /// Releases something once no queued work can use it. A failure of that work shows again at the next wait.
    fn release_when_idle(&self, release: impl FnOnce(&Api) -> Status) {
        let _capturing = self.capturing.lock();
        if let Ok(driver) = self.enter() {
            // SAFETY: the context is current.
            unsafe { (driver.api.synchronize)() };
            release(&driver.api);
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is alive, and either no work uses it or the driver keeps it until that work ends.
        let destroy = |_: &Api| unsafe { (self.destroy)(self.object) };
        if self.used_by_work {
            self.context.release_when_idle(destroy);
        } else if let Ok(driver) = self.context.enter() {
            destroy(&driver.api);
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is alive and no work uses it any more.
        self.context.release_when_idle(|api| unsafe { (api.free)(self.address) });
    }
}
