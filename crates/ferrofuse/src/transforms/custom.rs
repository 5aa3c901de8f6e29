//! Functions with a derivative of the user's own.

use std::sync::Arc;

use super::grad::matching;
use super::{Caller, leaves, replace_leaves, stop_gradient};
use crate::graph::{Pullback, Shared};
use crate::{Array, Arrays, Error, ErrorKind, Result, Tree};

/// The function `f`, differentiated by `pullback` instead of through its ops.
///
/// `pullback` takes the argument, the cotangents of the result, and the result, and returns the cotangents of the
/// argument. It runs after the call has returned, so it owns what it captures. If it is linear in the cotangents and
/// made of ops that can be differentiated, it serves [`jvp`](crate::jvp) and higher derivatives too.
///
/// ```
/// # use ferrofuse::{Array, custom_vjp, grad};
/// // A step function with a straight-through estimator.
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
        let mut output = f(&stop_gradient(input));
        if !is_differentiated(input, &output) {
            return output;
        }
        let (pullback, mut input_template, mut output_template) = (pullback.clone(), input.clone(), output.clone());
        remove_arrays(&mut input_template);
        remove_arrays(&mut output_template);
        let on_leaves = move |arguments: &[Array], cotangents: &[Array], results: &[Array]| {
            let (input, output) = (filled(&input_template, arguments), filled(&output_template, results));
            checked_cotangents(caller, arguments, &pullback(&input, &filled(&output_template, cotangents), &output))
        };
        attach_pullback(caller, input, &mut output, Arc::new(on_leaves));
        output
    }
}

fn is_differentiated(input: &dyn Arrays, output: &dyn Arrays) -> bool {
    !output.arrays().is_empty() && input.arrays().iter().any(|array| array.0.trace().is_some())
}

/// Leaves only the structure of a tree. The graph could neither free nor overwrite arrays that a closure holds.
fn remove_arrays(tree: &mut dyn Tree) {
    let removed = Array::failed(Error::new(ErrorKind::Transform, "this array has been taken out"));
    // `replace_leaves` needs to know which arrays are complex.
    tree.visit_mut(&mut |array| {
        *array = if array.is_complex() { Array::zeros(&[0], array.dtype()) } else { removed.clone() };
    });
}

fn filled<T: Tree + Clone>(template: &T, arrays: &[Array]) -> T {
    let mut tree = template.clone();
    replace_leaves(&mut tree, Ok(arrays.to_vec()));
    tree
}

fn checked_cotangents(caller: Caller, arguments: &[Array], cotangents: &dyn Arrays) -> Result<Vec<Array>> {
    matching(arguments, leaves(cotangents)?, "cotangent").map_err(|error| caller.attribute(error))
}

/// Makes the arrays of `output` the results of a call that `pullback` differentiates.
fn attach_pullback(caller: Caller, input: &dyn Arrays, output: &mut dyn Tree, pullback: Arc<Pullback>) {
    let results = leaves(input).and_then(|input| Array::call(&input, &leaves(output)?, Some(Shared(pullback))));
    replace_leaves(output, results.map_err(|error| caller.attribute(error)));
}
