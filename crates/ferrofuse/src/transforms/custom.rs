//! Functions with a derivative of the user's own.

use std::sync::Arc;

use super::grad::matching;
use super::{Caller, leaves, refill, stop_gradient};
use crate::graph::Shared;
use crate::{Array, Error, ErrorKind, Tree};

/// The function `f`, differentiated by `pullback` instead of through its ops.
///
/// `pullback` takes the argument, the cotangents of the result, and the result, and returns the cotangents of the
/// argument. It runs after the call has returned, so it owns what it captures. If it is linear in the cotangents and
/// made of ops that can be differentiated, it serves [`jvp`](crate::jvp) and higher derivatives too.
///
/// ```
/// # use ferrofuse::{Array, custom_vjp, grad};
/// // A step that lets its gradient straight through.
/// let step = custom_vjp(|x: &Array| x.greater(0.0).astype(x.dtype()), |_, cotangent, _| cotangent.clone());
/// assert_eq!(grad(|x: &Array| step(x) * 3.0)(&Array::scalar(-1.0f32)).item::<f32>()?, 3.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn custom_vjp<I, O>(
    f: impl Fn(&I) -> O,
    pullback: impl Fn(&I, &O, &O) -> I + Send + Sync + 'static,
) -> impl Fn(&I) -> O
where
    I: Tree + Clone + Send + Sync + 'static,
    O: Tree + Clone + Send + Sync + 'static,
{
    let (caller, pullback) = (Caller::of("custom_vjp"), Arc::new(pullback));
    move |input| {
        let output = f(&stop_gradient(input));
        if output.arrays().is_empty() || input.arrays().iter().all(|array| array.0.trace().is_none()) {
            return output;
        }
        let (pullback, input_form, output_form) = (pullback.clone(), emptied(input), emptied(&output));
        let flat = move |arguments: &[Array], cotangents: &[Array], results: &[Array]| {
            let like_output = |arrays: &[Array]| refill(output_form.clone(), Ok(arrays.to_vec()));
            let input = refill(input_form.clone(), Ok(arguments.to_vec()));
            let pulled = leaves(&pullback(&input, &like_output(cotangents), &like_output(results)))?;
            matching(arguments, pulled, "cotangent").map_err(|error| caller.blame(error))
        };
        let results =
            leaves(input).and_then(|input| Array::call(&input, &leaves(&output)?, Some(Shared(Arc::new(flat)))));
        refill(output, results.map_err(|error| caller.blame(error)))
    }
}

/// The form of a tree without its arrays, which the graph could neither free nor overwrite if a closure held them.
fn emptied<T: Tree + Clone>(tree: &T) -> T {
    let taken_out = Array::failed(Error::new(ErrorKind::Transform, "this array has been taken out"));
    // `refill` goes by which arrays are complex.
    tree.map_arrays(|array| if array.is_complex() { Array::zeros(&[0], array.dtype()) } else { taken_out.clone() })
}
