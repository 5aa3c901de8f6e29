//! The array library's tests. They run on the device that `FERROFUSE_DEVICE` names, and fail if it is not there.

mod compile;
mod devices;
mod donation;
mod errors;
mod fusion;
mod gradients;
mod laziness;
mod own_kernels;
mod programs;
mod random;
mod rope;
mod support;
mod transforms;
