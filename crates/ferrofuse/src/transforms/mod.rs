//! Functions from functions: each runs one on stand-ins for its arguments and works with the graph that results.

mod batch;
mod checkpoint;
mod compile;
mod custom;
mod grad;
mod marks;
mod reverse;
mod scan;
pub(crate) mod tape;
mod vmap;

pub use checkpoint::checkpoint;
pub use compile::{Compiled, CompiledStateful, compile, compile_stateful};
pub use custom::custom_vjp;
pub use grad::{grad, jvp, value_and_grad, vjp};
pub use marks::stop_gradient;
pub use scan::scan;
pub use vmap::{vmap, vmap_axes};

use std::panic::Location;

use crate::tree::lowered;
use crate::{Array, Arrays, Error, Result, Tree};

/// The arrays of a tree, a complex one as its pairs, or the error of the first that has failed.
fn leaves(tree: &dyn Arrays) -> Result<Vec<Array>> {
    lowered(tree).into_iter().map(|array| array.check().map(|()| array.clone())).collect()
}

/// Replaces the arrays of a tree, in order, or makes them all fail.
fn refill<T: Tree>(mut tree: T, arrays: Result<Vec<Array>>) -> T {
    let mut arrays = arrays.map(Vec::into_iter);
    tree.visit_mut(&mut |array| match &mut arrays {
        Ok(arrays) => *array = arrays.next().expect("a replacement for each array").raised(array.is_complex()),
        Err(error) => *array = Array::failed(error.clone()),
    });
    tree
}

/// The place where a transform was applied.
#[derive(Clone, Copy)]
struct Caller(&'static str, &'static Location<'static>);

impl Caller {
    #[track_caller]
    fn of(transform: &'static str) -> Caller {
        Caller(transform, Location::caller())
    }

    /// The error as the transform's, unless it names an op already.
    fn blame(self, error: Error) -> Error {
        if error.op().is_some() { error } else { error.in_call(self.0, String::new(), self.1) }
    }
}
