//! The array library's tests. They run on the device that `FERROFUSE_DEVICE` names, and fail if it is not there.

mod attention;
mod attention_scores;
mod compile;
mod complex;
mod convolution;
mod custom;
mod debug;
mod delta_rule;
mod devices;
#[cfg(all(unix, feature = "distributed"))]
mod distributed;
mod donation;
mod dynamic;
mod errors;
mod experts;
#[cfg(feature = "linalg")]
mod factorizations;
#[cfg(feature = "fft")]
mod fft;
mod files;
mod fusion;
mod gradients;
mod laziness;
mod long_sums;
mod norms;
mod offload;
mod ops;
mod oracle;
mod own_kernels;
mod plans;
mod programs;
mod quantized;
mod random;
mod rope;
mod scan;
mod support;
mod transforms;
