//! Finds and loads the MPI library that belongs to the launcher.

#![allow(unsafe_code)]

use std::env;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

const OPEN_MPI_FILES: &[&str] = &["libmpi.so.40", "libmpi.40.dylib"];
const MPICH_FILES: &[&str] = &["libmpi.so.12", "libmpich.so.12", "libmpi.12.dylib"];
const HOW_TO_GET: &str = "install Open MPI (`apt install openmpi-bin`, `brew install open-mpi`), load your cluster's \
                          module, or set FERROFUSE_MPI_LIB to the path of libmpi.so";

/// A handle from `dlopen`. It stays loaded for the rest of the process.
pub(super) struct Library(*mut c_void);

impl Library {
    /// The one that `FERROFUSE_MPI_LIB` names, or else the launcher's kind: next to `mpirun`, or on the system's path.
    pub fn find() -> Result<Library> {
        let missing = |problem: String| Error::new(ErrorKind::Device, format!("{problem}; {HOW_TO_GET}"));
        if let Some(path) = env::var_os("FERROFUSE_MPI_LIB").filter(|path| !path.is_empty()) {
            return Library::open(Path::new(&path)).ok_or_else(|| missing(format!("{} does not load", path.display())));
        }
        let is_mpich = env::var_os("PMI_SIZE").is_some() && env::var_os("OMPI_COMM_WORLD_SIZE").is_none();
        let files = if is_mpich { [MPICH_FILES, OPEN_MPI_FILES] } else { [OPEN_MPI_FILES, MPICH_FILES] }.concat();
        let programs = env::var_os("PATH").unwrap_or_default();
        let bin = env::split_paths(&programs).find(|folder| folder.is_absolute() && folder.join("mpirun").exists());
        let folders: Vec<PathBuf> = bin.map(|bin| bin.join("../lib")).into_iter().chain([PathBuf::new()]).collect();
        let mut paths = files.into_iter().flat_map(|file| folders.iter().map(move |folder| folder.join(file)));
        paths.find_map(|path| Library::open(&path)).ok_or_else(|| missing("no MPI library was found".to_owned()))
    }

    pub fn symbol(&self, name: &str) -> Result<*mut c_void> {
        let address = self.address(name);
        ensure!(!address.is_null(), Device, "the MPI library lacks {name}; {HOW_TO_GET}");
        Ok(address)
    }
}

#[cfg(unix)]
impl Library {
    fn open(path: &Path) -> Option<Library> {
        let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).ok()?;
        // SAFETY: the initialisers of MPI ask nothing of the caller. Open MPI's plugins need its symbols to be global.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
        (!handle.is_null()).then_some(Library(handle))
    }

    fn address(&self, name: &str) -> *mut c_void {
        let name = std::ffi::CString::new(name).unwrap_or_default();
        // SAFETY: the library is loaded, and the name is a C string.
        unsafe { libc::dlsym(self.0, name.as_ptr()) }
    }
}

/// Neither kind of library exists for Windows.
#[cfg(not(unix))]
impl Library {
    fn open(_: &Path) -> Option<Library> {
        None
    }

    fn address(&self, _: &str) -> *mut c_void {
        self.0
    }
}
