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
        let found = Search::from_env().first(Component::Nccl, driver_major, load);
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
