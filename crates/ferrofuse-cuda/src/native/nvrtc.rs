//! Compiles CUDA C++ to machine code with NVRTC, which needs no card.

use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::ptr::null;

use ferrofuse_ir::{BackendError, Result};

use super::{Object, Status, search};

functions!(Api {
    version = "nvrtcVersion"(*mut c_int, *mut c_int);
    create = "nvrtcCreateProgram"(*mut Object, *const c_char, *const c_char, c_int, *const Object, *const Object);
    destroy = "nvrtcDestroyProgram"(*mut Object);
    compile = "nvrtcCompileProgram"(Object, c_int, *const *const c_char);
    log_size = "nvrtcGetProgramLogSize"(Object, *mut usize);
    log = "nvrtcGetProgramLog"(Object, *mut u8);
    cubin_size = "nvrtcGetCUBINSize"(Object, *mut usize);
    cubin = "nvrtcGetCUBIN"(Object, *mut u8);
});

/// The loaded compiler.
pub struct Nvrtc {
    api: Api,
    /// Such as `13.0`.
    pub version: String,
}

impl Nvrtc {
    pub fn load(path: &Path) -> Result<Nvrtc, String> {
        // NVRTC asks the system's loader for this companion, which finds it in a private folder only once it is loaded.
        let companion = if cfg!(windows) { "nvrtc-builtins64" } else { "libnvrtc-builtins.so." };
        for path in path.parent().map(|folder| search::entries(folder, companion)).unwrap_or_default() {
            search::open(&path).ok();
        }
        let api = Api::load(search::open(path)?)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { (api.version)(&mut major, &mut minor) };
        Ok(Nvrtc { api, version: format!("{major}.{minor}") })
    }

    /// The cubin, and what the compiler had to say.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<(Vec<u8>, String)> {
        let c_string = |text: &str| CString::new(text).unwrap_or_default();
        let (source, options) = (c_string(source), options.iter().map(|text| c_string(text)).collect::<Vec<_>>());
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, mut program) = (&self.api, Object::NULL);
        // SAFETY: the strings outlive the calls, and the program is used only between its creation and destruction.
        let (status, log, cubin) = unsafe {
            (api.create)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null());
            let status = (api.compile)(program, pointers.len() as c_int, pointers.as_ptr());
            let (log, cubin) = (fetch(program, api.log_size, api.log), fetch(program, api.cubin_size, api.cubin));
            (api.destroy)(&mut program);
            (status, log, cubin)
        };
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        if status != 0 || cubin.is_empty() {
            let version = &self.version;
            return Err(BackendError::Failed(format!("NVRTC {version} failed on a kernel with error {status}: {log}")));
        }
        Ok((cubin, log))
    }
}

/// One of a program's outputs, or nothing if it has none.
///
/// # Safety
/// `size` and `read` are the pair of functions for one output.
unsafe fn fetch(
    program: Object,
    size: unsafe extern "C" fn(Object, *mut usize) -> Status,
    read: unsafe extern "C" fn(Object, *mut u8) -> Status,
) -> Vec<u8> {
    let mut length = 0;
    // SAFETY: the buffer has the length that NVRTC asks for.
    unsafe {
        size(program, &mut length);
        let mut bytes = vec![0; length];
        if length > 0 && read(program, bytes.as_mut_ptr()) == 0 { bytes } else { Vec::new() }
    }
}
