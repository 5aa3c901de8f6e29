//! NCCL: finding it, and the functions that are used.

use std::ffi::{CStr, c_char};
use std::path::Path;

use ferrofuse_ir::{BackendError, Result};

use super::OLDEST_MAJOR;
use super::bindings::{Status, functions};
use super::search::{self, Component, Search};

functions!(Api {
    ncclGetErrorString,
    ncclGetUniqueId,
    ncclCommInitRank,
    ncclAllGather,
    ncclAllReduce,
    ncclReduceScatter,
    ncclBroadcast,
    ncclSend,
    ncclRecv,
});

/// The loaded library.
pub struct Nccl {
    pub api: Api,
}

impl Nccl {
    pub fn find(driver_major: u32) -> Result<Nccl> {
        let load = |path: &Path| search::open(path).and_then(Api::load).map_err(|why| format!("does not load ({why})"));
        let found = Search::usual().first(Component::Nccl, driver_major, load);
        found.map(|api| Nccl { api }).map_err(|why| {
            let package = if driver_major == OLDEST_MAJOR { "nvidia-nccl-cu12" } else { "nvidia-nccl-cu13" };
            let remedy = "or go through the host with FERROFUSE_COLLECTIVES=mpi";
            BackendError::Unusable(format!("{why}; install it with `pip install {package}`, {remedy}"))
        })
    }

    pub fn check(&self, status: Status, name: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        type Explain = unsafe extern "C" fn(Status) -> *const c_char;
        // SAFETY: that is its signature, and it gives a static string for any code.
        let text = unsafe {
            CStr::from_ptr(std::mem::transmute::<*mut std::ffi::c_void, Explain>(self.api.ncclGetErrorString.0)(status))
        };
        Err(BackendError::Failed(format!("{name} failed: {}", text.to_string_lossy())))
    }
}

/// What `nccl.h` declares. `invoke!` takes only the signatures of these functions.
#[allow(non_camel_case_types, non_snake_case, clippy::enum_variant_names)]
pub mod sys {
    use std::ffi::{c_char, c_int, c_void};

    use super::Status;

    pub type ncclComm_t = *mut c_void;
    pub type cudaStream_t = *mut c_void;

    #[repr(C)]
    #[derive(Clone, Copy)]
    pub struct ncclUniqueId {
        pub internal: [c_char; 128],
    }

    #[repr(u32)]
    #[derive(Clone, Copy)]
    pub enum ncclDataType_t {
        ncclUint8 = 1,
        ncclFloat16 = 6,
        ncclFloat32 = 7,
        ncclFloat64 = 8,
        ncclBfloat16 = 9,
    }

    #[repr(u32)]
    #[derive(Clone, Copy)]
    pub enum ncclRedOp_t {
        ncclSum = 0,
    }

    macro_rules! declare {
        ($($name:ident($($parameter:ty),*);)*) => {$(
            pub unsafe fn $name($(_: $parameter),*) -> Status {
                unreachable!("the function of the loaded library is called instead")
            }
        )*};
    }

    declare! {
        ncclGetUniqueId(*mut ncclUniqueId);
        ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int);
        ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t);
        ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t);
        ncclReduceScatter(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t);
        ncclBroadcast(*const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t);
        ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t);
        ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t);
    }
}
