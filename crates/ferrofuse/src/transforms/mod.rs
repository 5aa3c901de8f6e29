//! Function transforms: each traces a function on placeholders for its arguments, and rewrites the resulting graph.
//!
//! The public functions are generic, and so are compiled again in every crate that calls them. They only clone the
//! trees and call the user's closure, and leave all other work to functions that take `dyn Tree`.

mod batch;
mod checkpoint;
mod compile;
mod compiled_call;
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
fn replace_leaves(tree: &mut dyn Tree, arrays: Result<Vec<Array>>) {
    let mut arrays = arrays.map(Vec::into_iter);
    tree.visit_mut(&mut |array| match &mut arrays {
        Ok(arrays) => *array = arrays.next().expect("a replacement for each array").raised(array.is_complex()),
        Err(error) => *array = Array::failed(error.clone()),
    });
}

/// A transform, and the line that applied it.
#[derive(Clone, Copy)]
struct Caller {
    transform: &'static str,
    location: &'static Location<'static>,
}

impl Caller {
    #[track_caller]
    fn of(transform: &'static str) -> Caller {
        Caller { transform, location: Location::caller() }
    }

    /// Attributes an error to the transform, unless it names an op already.
    fn attribute(self, error: Error) -> Error {
        if error.op().is_some() { error } else { error.in_call(self.transform, String::new(), self.location) }
    }
}
