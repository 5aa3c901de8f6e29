//! Derivatives of functions: gradients, and products with the Jacobian from either side.

use std::cell::Cell;

use super::reverse::pull_back;
use super::tape::zeros_for;
use super::{Caller, leaves, refill};
use crate::error::{bail, ensure};
use crate::graph::{Mark, Trace};
use crate::{Array, Arrays, Result, Tree};

/// The gradient of a function that gives one number.
///
/// The argument is an array or any tree of them, and the gradient is a tree like it. Integers get zeros. What `f`
/// captures is constant and costs nothing. `f` may read values and branch on them.
///
/// ```
/// # use ferrofuse::{Array, grad};
/// let cubes = |x: &Array| (x * x * x).sum(..);
/// assert_eq!(grad(cubes)(&Array::from_slice(&[1.0f32, 2.0], &[2])).to_vec::<f32>()?, [3.0, 12.0]);
/// assert_eq!(grad(grad(cubes))(&Array::scalar(2.0f32)).item::<f32>()?, 12.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn grad<I: Tree + Clone>(f: impl Fn(&I) -> Array) -> impl Fn(&I) -> I {
    let caller = Caller::of("grad");
    move |input| reverse(caller, &f, input, seed).1
}

/// A function's result and its gradient.
///
/// The result may be a tree, such as `(loss, accuracy)`. Its first array is differentiated, and the others pass through.
///
/// ```
/// # use ferrofuse::{Array, value_and_grad};
/// let f = value_and_grad(|x: &Array| (x.square().sum(..), x.max(..)));
/// let ((loss, largest), gradient) = f(&Array::from_slice(&[1.0f32, 2.0], &[2]));
/// assert_eq!((loss.item::<f32>()?, largest.item::<f32>()?), (5.0, 2.0));
/// assert_eq!(gradient.to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn value_and_grad<I: Tree + Clone, O: Arrays>(f: impl Fn(&I) -> O) -> impl Fn(&I) -> (O, I) {
    let caller = Caller::of("value_and_grad");
    move |input| reverse(caller, &f, input, seed)
}

/// The result of `f` at `primals`, and the product of `cotangents`, which are like that result, with the Jacobian.
///
/// ```
/// # use ferrofuse::{Array, vjp};
/// let (x, weights) = (Array::from_slice(&[1.0f32, 2.0], &[2]), Array::from_slice(&[10.0f32, 1.0], &[2]));
/// let (_, pulled) = vjp(|x: &Array| x.cumsum(0), &x, &weights);
/// assert_eq!(pulled.to_vec::<f32>()?, [11.0, 1.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn vjp<I: Tree + Clone, O: Arrays>(f: impl FnOnce(&I) -> O, primals: &I, cotangents: &O) -> (O, I) {
    reverse(Caller::of("vjp"), f, primals, |output| {
        let results = leaves(output)?;
        let cotangents = matching(&results, leaves(cotangents)?, "cotangent")?;
        Ok(results.into_iter().zip(cotangents).collect())
    })
}

/// The result of `f` at `primals`, and its derivative in the direction of `tangents`, which are like the primals.
///
/// ```
/// # use ferrofuse::{Array, jvp};
/// let (x, direction) = (Array::from_slice(&[1.0f32, 2.0], &[2]), Array::from_slice(&[10.0f32, 1.0], &[2]));
/// let (_, pushed) = jvp(|x: &Array| x.square(), &x, &direction);
/// assert_eq!(pushed.to_vec::<f32>()?, [20.0, 4.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn jvp<I: Tree + Clone, O: Tree + Clone>(f: impl FnOnce(&I) -> O, primals: &I, tangents: &I) -> (O, O) {
    let (caller, trace) = (Caller::of("jvp"), Trace::begin());
    let input = primals.map_arrays(|array| watched(array, &trace.0));
    let output = differentiating(true, || f(&input));
    let pushed = push_forward(&trace.0, &input, &output, tangents).map_err(|error| caller.blame(error));
    (output.clone(), refill(output, pushed))
}

/// Pulling back is linear in the cotangents, so pulling back through it gives its transpose: the forward derivative.
/// Nothing reads the stand-ins for those cotangents in the end, and one set of rules serves both directions.
fn push_forward(trace: &Trace, input: &dyn Arrays, output: &dyn Arrays, tangents: &dyn Arrays) -> Result<Vec<Array>> {
    let (sources, results) = (leaves(input)?, leaves(output)?);
    let tangents = matching(&sources, leaves(tangents)?, "tangent")?;
    let stand_ins: Vec<Array> = results.iter().map(|x| Ok(watched(&zeros_for(x)?, trace))).collect::<Result<_>>()?;
    let pulled = pull_back(&sources, results.into_iter().zip(stand_ins.clone()).collect())?;
    let seeds = pulled.into_iter().zip(tangents).filter_map(|(pulled, tangent)| Some((pulled?, tangent)));
    or_zeros(pull_back(&stand_ins, seeds.collect())?, &stand_ins)
}

/// Runs `f`, and pulls back the pairs of a result and its cotangent that `seeds` makes of the output.
fn reverse<I: Tree + Clone, O: Arrays>(
    caller: Caller,
    f: impl FnOnce(&I) -> O,
    primals: &I,
    seeds: impl FnOnce(&dyn Arrays) -> Result<Vec<(Array, Array)>>,
) -> (O, I) {
    let trace = Trace::begin();
    let input = primals.map_arrays(|array| watched(array, &trace.0));
    let output = differentiating(true, || f(&input));
    let gradients = leaves(&input).and_then(|sources| or_zeros(pull_back(&sources, seeds(&output)?)?, &sources));
    let gradients = gradients.map(|gradients| in_order(&output, gradients)).map_err(|error| caller.blame(error));
    (output, refill(input, gradients))
}

thread_local! {
    static IS_DIFFERENTIATING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running a function to take its derivative. It is a hint, on which no result depends.
pub(super) fn is_differentiating() -> bool {
    IS_DIFFERENTIATING.get()
}

/// Runs `f` with [`is_differentiating`] set to `value`.
pub(super) fn differentiating<T>(value: bool, f: impl FnOnce() -> T) -> T {
    let before = IS_DIFFERENTIATING.replace(value);
    let result = f();
    IS_DIFFERENTIATING.set(before);
    result
}

/// A node of its own for an argument, even if it is passed twice or captured as well.
fn watched(array: &Array, trace: &Trace) -> Array {
    array.marked(Mark::Plain, &[], array.lowered().dtype().is_float().then_some(trace))
}

fn seed(output: &dyn Arrays) -> Result<Vec<(Array, Array)>> {
    let Some(&loss) = output.arrays().first() else { bail!(Transform, "the function returns no array") };
    loss.check()?;
    ensure!(loss.size() == 1, Shape, "the function must return one number, not the shape {:?}", loss.shape());
    ensure!(loss.dtype().is_float(), DType, "the function must return a float, not {}", loss.dtype());
    Ok(vec![(loss.clone(), loss.device().scope(|| Array::literal(1, loss.shape(), loss.dtype()))?)])
}

/// The arrays that were `given` as derivatives of `arrays`, in their types.
pub(super) fn matching(arrays: &[Array], given: Vec<Array>, noun: &str) -> Result<Vec<Array>> {
    ensure!(arrays.len() == given.len(), Transform, "there are {} {noun}s for {} arrays", given.len(), arrays.len());
    let convert = |(array, given): (&Array, Array)| {
        let (wanted, got) = (array.shape(), given.shape());
        ensure!(wanted == got, Shape, "a {noun} has the shape {got:?}, but its array has {wanted:?}");
        given.cast(array.dtype())
    };
    arrays.iter().zip(given).map(convert).collect()
}

pub(super) fn or_zeros(derivatives: Vec<Option<Array>>, arrays: &[Array]) -> Result<Vec<Array>> {
    derivatives.into_iter().zip(arrays).map(|(found, array)| found.map_or_else(|| zeros_for(array), Ok)).collect()
}

/// The gradients, tied so that the output is computed first and then each in the order in which it was finished.
///
/// A layer's activations and cotangents are then let go before the pass moves on to the layer below it.
fn in_order(output: &dyn Arrays, mut gradients: Vec<Array>) -> Vec<Array> {
    let mut order: Vec<usize> = (0..gradients.len()).filter(|&at| gradients[at].size() > 0).collect();
    order.sort_by_key(|&at| gradients[at].0.id);
    let mut earlier: Vec<Array> = output.arrays().into_iter().filter(|x| x.check().is_ok()).cloned().collect();
    for at in order {
        gradients[at] = gradients[at].depends(&earlier);
        earlier = vec![gradients[at].clone()];
    }
    gradients
}
