//! NVIDIA's libraries: finding them, loading them, and the few functions of each that are used.

/// Declares a table of C functions that return a status, and loads it from a library.
macro_rules! functions {
    ($table:ident { $($name:ident = $symbol:literal ($($argument:ty),*);)* }) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> crate::native::Status,)*
        }

        impl $table {
            fn load(library: &'static libloading::Library) -> Result<$table, String> {
                Ok($table {$(
                    // SAFETY: the signature is the one in NVIDIA's header, and the library is never unloaded.
                    $name: *unsafe { library.get($symbol.as_bytes()) }.map_err(|_| format!("it lacks {}", $symbol))?,
                )*})
            }
        }
    };
}

pub mod cublas;
pub mod driver;
pub mod nvrtc;
pub mod search;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use ferrofuse_ir::{BackendError, Result};

use driver::Driver;
use nvrtc::Nvrtc;
use search::{Component, Search};

/// What a function of these libraries returns: 0 for success.
pub type Status = c_int;

/// The oldest major version of CUDA that works.
pub const OLDEST_MAJOR: u32 = 12;

/// A pointer to an object of one of the libraries.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Object(*mut c_void);

// SAFETY: the libraries let any thread use their objects, and the pointer is never followed on this side.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    pub const NULL: Object = Object(std::ptr::null_mut());

    /// The start of the host memory that this object is.
    pub fn bytes(self) -> *mut u8 {
        self.0.cast()
    }
}

/// A driver that has cards, and the libraries that suit it.
pub struct Installation {
    pub driver: Driver,
    pub cards: Vec<String>,
    pub nvrtc: Nvrtc,
    /// Where cuBLASLt is. It is large, so it is loaded for the first product that needs it.
    pub cublas: PathBuf,
}

impl Installation {
    /// This machine's, looked for once.
    pub fn get() -> Result<&'static Installation> {
        static FOUND: OnceLock<Result<Installation>> = OnceLock::new();
        FOUND.get_or_init(|| Installation::find(driver::FILE.into(), Search::usual)).as_ref().map_err(Clone::clone)
    }

    fn find(driver: PathBuf, search: impl FnOnce() -> Search) -> Result<Installation> {
        let driver = Driver::load(&driver)?;
        let cards = driver.card_names()?;
        let major = driver.version / 1000;
        let unusable = |why: String| {
            let remedy = install_command(major);
            BackendError::Unusable(format!("{} is there, but {why}; install what it needs with `{remedy}`", cards[0]))
        };
        let search = search();
        let nvrtc = search.first(Component::Nvrtc, major, Nvrtc::load).map_err(unusable)?;
        let cublas = search.first(Component::Cublas, major, |path| Ok(path.to_owned())).map_err(unusable)?;
        Ok(Installation { driver, cards, nvrtc, cublas })
    }
}

/// The command that installs NVRTC and cuBLASLt for a driver of this major version.
pub fn install_command(major: u32) -> &'static str {
    match major {
        OLDEST_MAJOR => "pip install nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12",
        _ => "pip install \"nvidia-cuda-nvrtc==13.*\" \"nvidia-cublas==13.*\"",
    }
}
