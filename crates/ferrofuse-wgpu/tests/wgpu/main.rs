//! Tests of the wgpu back end. Those that need an adapter are ignored; run them with `--ignored`.

mod accuracy;
mod conformance;
mod features;
mod limits;
mod metal;
mod products;
mod queue;

use std::sync::Arc;

use ferrofuse_ir::Backend;

/// The best adapter, with these settings.
fn open(settings: &str) -> Arc<dyn Backend> {
    ferrofuse_wgpu::open_with(0, settings).unwrap_or_else(|error| panic!("{error}"))
}
