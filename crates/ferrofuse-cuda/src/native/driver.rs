//! The CUDA driver's interface.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;

use ferrofuse_ir::{BackendError, Result};

use super::{OLDEST_MAJOR, Object, Status, search};

const HOW_TO_GET: &str = "get it from your system's packages or nvidia.com/drivers, or give a container `--gpus all`";

/// The name of the driver's library.
pub const FILE: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A place in a card's memory.
pub type Address = u64;

pub const OUT_OF_MEMORY: Status = 2;
const STUB_LIBRARY: Status = 34;
const NO_DEVICE: Status = 100;

pub const MULTIPROCESSOR_COUNT: c_int = 16;
pub const CAPABILITY_MAJOR: c_int = 75;
pub const CAPABILITY_MINOR: c_int = 76;
pub const MAX_SHARED_BYTES: c_int = 97;
pub const FUNCTION_DYNAMIC_SHARED_BYTES: c_int = 8;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_WITHOUT_TIMING: c_uint = 2;
pub const CAPTURE_RELAXED: c_int = 2;

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Object,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct LaunchAttribute {
    id: c_uint,
    value: [u64; 8],
}

/// Lets a kernel start before the one ahead of it has ended.
pub static EARLY_START: LaunchAttribute = LaunchAttribute { id: 6, value: [1, 0, 0, 0, 0, 0, 0, 0] };

/// `CUtensorMap`.
#[derive(Default)]
#[repr(C, align(128))]
pub struct EncodedMap(pub [u64; 16]);

functions!(Api {
    init = "cuInit"(c_uint);
    error_text = "cuGetErrorString"(Status, *mut *const c_char);
    device_count = "cuDeviceGetCount"(*mut c_int);
    device = "cuDeviceGet"(*mut c_int, c_int);
    device_name = "cuDeviceGetName"(*mut c_char, c_int, c_int);
    device_attribute = "cuDeviceGetAttribute"(*mut c_int, c_int, c_int);
    retain_context = "cuDevicePrimaryCtxRetain"(*mut Object, c_int);
    set_context = "cuCtxSetCurrent"(Object);
    synchronize = "cuCtxSynchronize"();
    memory_info = "cuMemGetInfo_v2"(*mut usize, *mut usize);
    allocate = "cuMemAlloc_v2"(*mut Address, usize);
    free = "cuMemFree_v2"(Address);
    allocate_pinned = "cuMemHostAlloc"(*mut Object, usize, c_uint);
    free_pinned = "cuMemFreeHost"(Object);
    upload = "cuMemcpyHtoDAsync_v2"(Address, *const u8, usize, Object);
    download = "cuMemcpyDtoHAsync_v2"(*mut u8, Address, usize, Object);
    copy = "cuMemcpyDtoDAsync_v2"(Address, Address, usize, Object);
    fill = "cuMemsetD8Async"(Address, u8, usize, Object);
    create_stream = "cuStreamCreate"(*mut Object, c_uint);
    destroy_stream = "cuStreamDestroy_v2"(Object);
    wait_for_stream = "cuStreamSynchronize"(Object);
    follow_event = "cuStreamWaitEvent"(Object, Object, c_uint);
    create_event = "cuEventCreate"(*mut Object, c_uint);
    destroy_event = "cuEventDestroy_v2"(Object);
    record_event = "cuEventRecord"(Object, Object);
    wait_for_event = "cuEventSynchronize"(Object);
    load_module = "cuModuleLoadData"(*mut Object, *const u8);
    unload_module = "cuModuleUnload"(Object);
    function = "cuModuleGetFunction"(*mut Object, Object, *const c_char);
    set_function_attribute = "cuFuncSetAttribute"(Object, c_int, c_int);
    launch = "cuLaunchKernelEx"(*const LaunchConfig, Object, *const *const c_void, *const *const c_void);
    begin_capture = "cuStreamBeginCapture_v2"(Object, c_int);
    end_capture = "cuStreamEndCapture"(Object, *mut Object);
    destroy_graph = "cuGraphDestroy"(Object);
    instantiate = "cuGraphInstantiateWithFlags"(*mut Object, Object, u64);
    destroy_instance = "cuGraphExecDestroy"(Object);
    launch_graph = "cuGraphLaunch"(Object, Object);
    encode_map = "cuTensorMapEncodeTiled"(
        *mut EncodedMap, c_int, c_uint, Address, *const u64, *const u64, *const u32, *const u32,
        c_int, c_int, c_int, c_int
    );
});

functions!(Probe {
    version = "cuDriverGetVersion"(*mut c_int);
});

/// The loaded driver.
pub struct Driver {
    pub api: Api,
    /// The CUDA version that it runs, as 1000 · major + 10 · minor.
    pub version: u32,
}

/// Calls a function of a [`Driver`] and turns its status into a result.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(($driver.api.$name)($($argument),*), stringify!($name))
    };
}
pub(crate) use call;

impl Driver {
    pub fn load(path: &Path) -> Result<Driver> {
        let absent = |problem: &str| BackendError::Absent(format!("{problem}; {HOW_TO_GET}"));
        let library = search::open(path).map_err(|_| absent("no NVIDIA driver is installed"))?;
        let unusable = |why: String| BackendError::Unusable(format!("the NVIDIA driver is unusable: {why}; update it"));
        let (probe, mut version) = (Probe::load(library).map_err(unusable)?, 0);
        // SAFETY: the pointer is to a live integer.
        if unsafe { (probe.version)(&mut version) } == STUB_LIBRARY {
            return Err(absent("only the toolkit's stub of the NVIDIA driver is installed"));
        }
        let version = version as u32;
        if version / 1000 < OLDEST_MAJOR {
            return Err(unusable(format!("it runs CUDA {}, and {OLDEST_MAJOR} is needed", version / 1000)));
        }
        Ok(Driver { api: Api::load(library).map_err(unusable)?, version })
    }

    /// Starts the driver and names its cards, of which there is at least one.
    pub fn card_names(&self) -> Result<Vec<String>> {
        let mut count = 0;
        // SAFETY: the flags must be 0, and the pointer is to a live integer.
        unsafe {
            let status = (self.api.init)(0);
            if status != NO_DEVICE {
                let started = self.check(status, "init").and_then(|()| call!(self, device_count(&mut count)));
                started.map_err(|why| BackendError::Unusable(format!("the NVIDIA driver does not start: {why}")))?;
            }
        }
        if count == 0 {
            return Err(BackendError::Absent("the NVIDIA driver finds no card".into()));
        }
        (0..count).map(|index| self.card_name(index)).collect()
    }

    fn card_name(&self, index: c_int) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length that is passed.
        unsafe { call!(self, device_name(name.as_mut_ptr().cast(), 255, self.device(index)?)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The driver's number for a card.
    pub fn device(&self, index: c_int) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, device(&mut device, index)) }.map(|()| device)
    }

    pub fn attribute(&self, device: c_int, attribute: c_int) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self, device_attribute(&mut value, attribute, device)) }.map(|()| value as usize)
    }

    pub fn check(&self, status: Status, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves the pointer null or points it at a static C string.
        let text = unsafe {
            (self.api.error_text)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let (text, action) = (text.to_string_lossy(), action.replace('_', " "));
        Err(BackendError::Failed(format!("CUDA error {status} in \"{action}\": {text}")))
    }
}
