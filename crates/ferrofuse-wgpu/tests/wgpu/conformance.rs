//! The conformance suite, on the adapter as `FERROFUSE_WGPU` leaves it.

use std::sync::Arc;

use ferrofuse_ir::Backend;

fn open() -> Arc<dyn Backend> {
    crate::open("")
}

ferrofuse_ir::conformance_tests!(
    #[ignore = "needs an adapter"]
    open
);
