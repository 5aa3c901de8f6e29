//! The CUDA driver's interface.

use std::ffi::{CStr, c_int};
use std::path::Path;

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute, CUresult};
use ferrofuse_ir::{BackendError, Result};

use super::bindings::{Status, functions, invoke};
use super::{OLDEST_MAJOR, search};

const HOW_TO_GET: &str = "get it from your system's packages or nvidia.com/drivers, or give a container `--gpus all`";

/// The name of the driver's library.
pub const FILE: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A place in a card's memory.
pub type Address = sys::CUdeviceptr;

functions!(Api {
    cuInit,
    cuGetErrorString,
    cuDeviceGetCount,
    cuDeviceGet,
    cuDeviceGetName,
    cuDeviceGetAttribute,
    cuDevicePrimaryCtxRetain,
    cuCtxSetCurrent,
    cuCtxSynchronize,
    cuMemGetInfo_v2,
    cuMemAlloc_v2,
    cuMemFree_v2,
    cuMemHostAlloc,
    cuMemHostGetDevicePointer_v2,
    cuMemFreeHost,
    cuMemcpyAsync,
    cuMemcpyHtoDAsync_v2,
    cuMemcpyDtoHAsync_v2,
    cuMemcpyDtoDAsync_v2,
    cuMemsetD8Async,
    cuStreamCreate,
    cuStreamDestroy_v2,
    cuStreamSynchronize,
    cuStreamWaitEvent,
    cuEventCreate,
    cuEventDestroy_v2,
    cuEventRecord,
    cuEventSynchronize,
    cuModuleLoadData,
    cuModuleUnload,
    cuModuleGetFunction,
    cuFuncSetAttribute,
    cuLaunchKernelEx,
    cuStreamBeginCapture_v2,
    cuStreamEndCapture,
    cuGraphDestroy,
    cuGraphInstantiateWithFlags,
    cuGraphExecDestroy,
    cuGraphLaunch,
    cuTensorMapEncodeTiled,
});

// What even a driver that is too old has.
functions!(Probe { cuDriverGetVersion });

/// The loaded driver.
pub struct Driver {
    pub api: Api,
    /// The CUDA version that it runs, as 1000 · major + 10 · minor.
    pub version: u32,
}

/// What the driver says of a card.
pub struct Properties {
    pub device: CUdevice,
    pub name: String,
    /// The compute capability, as 10 · major + minor.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most shared memory of one block.
    pub shared_bytes: usize,
    /// Whether its memory is the host's, as on GB10 and Jetson.
    pub integrated: bool,
}

/// Calls a function of a [`Driver`] and turns its status into a result. `cudarc::driver::sys` must be in scope.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(crate::native::bindings::invoke!($driver.api, $name($($argument),*)), stringify!($name))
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
        if unsafe { invoke!(probe, cuDriverGetVersion(&mut version)) } == CUresult::CUDA_ERROR_STUB_LIBRARY as Status {
            return Err(absent("only the toolkit's stub of the NVIDIA driver is installed"));
        }
        let version = version as u32;
        if version / 1000 < OLDEST_MAJOR {
            return Err(unusable(format!("it runs CUDA {}, and {OLDEST_MAJOR} is needed", version / 1000)));
        }
        Ok(Driver { api: Api::load(library).map_err(unusable)?, version })
    }

    /// Starts the driver and describes its cards, of which there is at least one.
    pub fn cards(&self) -> Result<Vec<Properties>> {
        let mut count = 0;
        // SAFETY: the flags must be 0, and the pointer is to a live integer.
        unsafe {
            let status = invoke!(self.api, cuInit(0));
            if status != CUresult::CUDA_ERROR_NO_DEVICE as Status {
                let started = self.check(status, "cuInit").and_then(|()| call!(self, cuDeviceGetCount(&mut count)));
                started.map_err(|why| BackendError::Unusable(format!("the NVIDIA driver does not start: {why}")))?;
            }
        }
        if count == 0 {
            return Err(BackendError::Absent("the NVIDIA driver finds no card".into()));
        }
        (0..count).map(|index| self.properties(index)).collect()
    }

    fn properties(&self, index: c_int) -> Result<Properties> {
        let (mut device, mut name) = (0, [0u8; 256]);
        // SAFETY: the pointer is to a live integer, and the buffer is longer than the length that is passed.
        unsafe {
            call!(self, cuDeviceGet(&mut device, index))?;
            call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a live integer.
            unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as usize)
        };
        let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Properties {
            device,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: (10 * major + minor) as u32,
            multiprocessors: attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            integrated: attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        })
    }

    /// The domain, the bus and the slot of a card.
    pub fn pci_address(&self, card: &Properties) -> Result<String> {
        let number = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a live integer.
            unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, card.device)) }.map(|()| value)
        };
        let domain = number(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
        let bus = number(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
        Ok(format!("{domain:x}:{bus:x}:{:x}", number(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?))
    }

    pub fn check(&self, status: Status, function: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        Err(BackendError::Failed(format!("CUDA error {status} in {function}: {}", self.describe(status))))
    }

    fn describe(&self, status: Status) -> String {
        /// `cuGetErrorString` as it is declared, but for taking codes that the bindings' enum lacks.
        type Describe = unsafe extern "C" fn(Status, *mut *const std::ffi::c_char) -> Status;
        let mut text = std::ptr::null();
        // SAFETY: that is the function's signature, and it leaves the pointer null or points it at a static C string.
        let text = unsafe {
            std::mem::transmute::<*mut std::ffi::c_void, Describe>(self.api.cuGetErrorString.0)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        text.to_string_lossy().into_owned()
    }
}
