//! Compiles CUDA C++ to machine code with NVRTC, which needs no card.

use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys;
use ferrofuse_ir::{BackendError, Result};

use super::bindings::{Status, functions, invoke};
use super::search;

functions!(Api {
    nvrtcVersion,
    nvrtcGetNumSupportedArchs,
    nvrtcGetSupportedArchs,
    nvrtcCreateProgram,
    nvrtcDestroyProgram,
    nvrtcCompileProgram,
    nvrtcGetProgramLogSize,
    nvrtcGetProgramLog,
    nvrtcGetCUBINSize,
    nvrtcGetCUBIN,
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
        unsafe { invoke!(api, nvrtcVersion(&mut major, &mut minor)) };
        Ok(Nvrtc { api, version: format!("{major}.{minor}") })
    }

    /// Whether it compiles our kernels for this compute capability, given as 10 · major + minor.
    pub fn supports(&self, capability: u32) -> bool {
        // 12.0 knows sm_90, but not the `st.async` that its attention kernels use.
        if capability == 90 && self.version == "12.0" {
            return false;
        }
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { invoke!(self.api, nvrtcGetNumSupportedArchs(&mut count)) };
        let mut supported = vec![0; count as usize];
        // SAFETY: the list has the length that NVRTC asks for.
        unsafe { invoke!(self.api, nvrtcGetSupportedArchs(supported.as_mut_ptr())) };
        supported.contains(&(capability as c_int))
    }

    /// The cubin, and what the compiler had to say.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<(Vec<u8>, String)> {
        let c_string = |text: &str| CString::new(text).unwrap_or_default();
        let (source, options) = (c_string(source), options.iter().map(|text| c_string(text)).collect::<Vec<_>>());
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, mut program) = (&self.api, null_mut());
        // SAFETY: the strings outlive the calls, the program is used only between its creation and destruction, and
        // each output is read into as many bytes as NVRTC asks for.
        let (status, log, cubin) = unsafe {
            invoke!(api, nvrtcCreateProgram(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null()));
            let status = invoke!(api, nvrtcCompileProgram(program, pointers.len() as c_int, pointers.as_ptr()));
            let (mut log_bytes, mut cubin_bytes) = (0, 0);
            invoke!(api, nvrtcGetProgramLogSize(program, &mut log_bytes));
            invoke!(api, nvrtcGetCUBINSize(program, &mut cubin_bytes));
            let log = output(log_bytes, |into| invoke!(api, nvrtcGetProgramLog(program, into)));
            let cubin = output(cubin_bytes, |into| invoke!(api, nvrtcGetCUBIN(program, into)));
            invoke!(api, nvrtcDestroyProgram(&mut program));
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
fn output(length: usize, read: impl FnOnce(*mut c_char) -> Status) -> Vec<u8> {
    let mut bytes = vec![0u8; length];
    if length > 0 && read(bytes.as_mut_ptr().cast()) == 0 { bytes } else { Vec::new() }
}
