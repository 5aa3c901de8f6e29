//! The array library's tests. They run on the device that `FERROFUSE_DEVICE` names, and fail if it is not there.

mod fusion;
mod support;
