//! Translation to Metal source for an Apple GPU, which needs no device.

use ferrofuse_ir::conformance;
use ferrofuse_wgpu::{apple_capabilities, metal_source};

#[test]
fn every_conformance_kernel_translates_within_the_limits_of_an_apple_gpu() {
    for kernel in conformance::kernels(&apple_capabilities()) {
        let source = metal_source(&kernel).unwrap_or_else(|error| panic!("{error}\n{kernel}"));
        assert!(source.contains("kernel void"), "{source}");
    }
}
