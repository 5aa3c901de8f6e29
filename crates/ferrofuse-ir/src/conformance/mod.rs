//! The suite that checks a back end against the [`Interpreter`](crate::Interpreter).
//!
//! [`conformance_tests!`](crate::conformance_tests) makes all of it into tests. For more cases of its own, a back end
//! uses the shapes in [`cases`] or a [`Builder`], and passes the results to [`check`].

mod builder;
pub mod cases;
mod compare;
mod fill;
pub mod queue;
mod run;

use std::sync::Arc;

pub use builder::{Builder, Case};
pub use compare::{QUANTIZED_TOLERANCE, tolerance};
pub use fill::{Fill, Rng};
pub use run::{check, failures, reference};

use crate::{Backend, Capabilities, Kernel};

/// Every kernel of the suite that a device can run, so that they can be compiled where there is no such device.
pub fn kernels(capabilities: &Capabilities) -> Vec<Kernel> {
    cases::AREAS.iter().flat_map(|area| suited(*area, capabilities)).map(|case| case.kernel).collect()
}

/// Runs those cases of an area that a back end's capabilities allow.
///
/// # Panics
/// With a report of every case that fails.
pub fn check_area(backend: &dyn Backend, area: cases::Area) {
    check(backend, &suited(area, backend.capabilities()));
}

fn suited(area: cases::Area, capabilities: &Capabilities) -> Vec<Case> {
    area(capabilities).into_iter().filter(|case| case.suits(capabilities)).collect()
}

/// What the function given to [`conformance_tests!`](crate::conformance_tests) may return.
pub trait Opened {
    /// The back end to test.
    fn backend(&self) -> &dyn Backend;
}

impl<B: Backend> Opened for B {
    fn backend(&self) -> &dyn Backend {
        self
    }
}

impl<B: Backend> Opened for Arc<B> {
    fn backend(&self) -> &dyn Backend {
        &**self
    }
}

impl Opened for Arc<dyn Backend> {
    fn backend(&self) -> &dyn Backend {
        &**self
    }
}

/// Expands to one test for each area of the [conformance suite](crate::conformance).
///
/// It takes a function that opens the back end, after any attributes that each test should have:
/// `conformance_tests!(#[ignore = "needs a CUDA device"] open)`.
#[macro_export]
macro_rules! conformance_tests {
    (@test [$(#[$attribute:meta])*] $open:expr, $name:ident, $run:path $(, $area:path)?) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            $run($crate::conformance::Opened::backend(&$open()) $(, $area)?);
        }
    };
    (@all $attributes:tt $open:expr, [$($area:ident)*], [$($queue:ident)*]) => {
        $($crate::conformance_tests!(
            @test $attributes $open, $area, $crate::conformance::check_area, $crate::conformance::cases::$area
        );)*
        $($crate::conformance_tests!(@test $attributes $open, $queue, $crate::conformance::queue::$queue);)*
    };
    ($(#[$attribute:meta])* $open:path) => {
        $crate::conformance_tests!(
            @all [$(#[$attribute])*] $open,
            [ops casts maps indirect rows matmul matvec packed routed convolution attention delta_rule scan sort scatter],
            [queue_order queue_replay queue_streams queue_out_of_memory queue_dropped_memory queue_bad_input]
        );
    };
}
