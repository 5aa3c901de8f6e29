//! Maps parts of a file on the systems that can keep writers from changing the mapped bytes.
//!
//! Otherwise a write would show through in arrays, and truncation would kill the process with `SIGBUS`.

#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
mod lease;
#[cfg(not(target_os = "linux"))]
mod share_mode;

#[cfg(target_os = "linux")]
pub(super) use self::lease::{Mapper, prefetch};
#[cfg(not(target_os = "linux"))]
pub(super) use self::share_mode::Mapper;
