//! Calls functions of a library that we chose, with the signatures that `cudarc` declares.
//!
//! `cudarc`'s own loader opens the first library that the system offers under a bare name, once for the process, and
//! panics if a function is missing. So functions are looked up here, and `cudarc` gives their types.

use std::ffi::{c_uint, c_void};

use libloading::Library;

/// What a function of these libraries returns: 0 for success. It is a number, because a library that is newer than the
/// bindings has codes that their enums lack.
pub type Status = c_uint;

/// A pointer to an object of one of the libraries.
#[derive(Clone, Copy, Debug)]
pub struct Object<P>(pub P);

// SAFETY: the libraries let any thread use their objects, and the pointer is never followed on this side.
unsafe impl<T> Send for Object<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<*mut T> {}

/// The address of a function.
pub type Symbol = Object<*mut c_void>;

/// Finds a function in a library that is never unloaded.
pub fn symbol(library: &'static Library, name: &str) -> Result<Symbol, String> {
    // SAFETY: a symbol's address is a pointer, whatever it points to.
    let found = unsafe { library.get::<*mut c_void>(name.as_bytes()) };
    found.map(|address| Object(*address)).map_err(|_| format!("it lacks {name}"))
}

/// The type of a function in one of `cudarc`'s `sys` modules.
pub trait Declaration {
    /// The C function that it stands for.
    type Function;

    /// # Safety
    /// `symbol` is the function that `self` declares.
    unsafe fn at(self, symbol: Symbol) -> Self::Function;
}

/// Implements [`Declaration`] for functions of up to as many parameters as are named.
macro_rules! declarations {
    (@one $($parameter:ident)*) => {
        impl<$($parameter,)* R> Declaration for unsafe fn($($parameter),*) -> R {
            type Function = unsafe extern "C" fn($($parameter),*) -> Status;

            unsafe fn at(self, symbol: Symbol) -> Self::Function {
                const { assert!(size_of::<R>() == size_of::<Status>()) };
                // SAFETY: the caller vouches for the signature.
                unsafe { std::mem::transmute::<*mut c_void, Self::Function>(symbol.0) }
            }
        }
    };
    () => { declarations!(@one); };
    ($first:ident $($rest:ident)*) => {
        declarations!(@one $first $($rest)*);
        declarations!($($rest)*);
    };
}
declarations!(A B C D E F G H I J K L M N O P);

/// Declares a table of the functions that are used from a library. Loading it names the first that is missing.
macro_rules! functions {
    ($table:ident { $($name:ident),* $(,)? }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: crate::native::bindings::Symbol,)*
        }

        impl $table {
            #[cfg(all(test, target_os = "linux"))]
            #[allow(dead_code)]
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            fn load(library: &'static libloading::Library) -> Result<$table, String> {
                Ok($table { $($name: crate::native::bindings::symbol(library, stringify!($name))?,)* })
            }
        }
    };
}

/// Calls a function of such a table, as the `sys` module that is in scope declares it, and gives its [`Status`].
macro_rules! invoke {
    (@inferred $argument:expr) => { _ };
    ($table:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let declared: unsafe fn($(crate::native::bindings::invoke!(@inferred $argument)),*) -> _ = sys::$name;
        crate::native::bindings::Declaration::at(declared, $table.$name)($($argument),*)
    }};
}

pub(crate) use {functions, invoke};
