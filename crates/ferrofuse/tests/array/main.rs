//! The array library's tests. They run on the device that `FERROFUSE_DEVICE` names, and fail if it is not there.

mod compile;
mod devices;
mod donation;
mod errors;
mod fusion;
mod laziness;
mod programs;
mod random;
mod rope;
mod support;
