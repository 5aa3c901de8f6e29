//! Derivatives of functions: gradients, and vector-Jacobian and Jacobian-vector products.

use std::cell::Cell;

use super::reverse::pull_back;
use super::tape::zeros_for;
use super::{Caller, leaves, replace_leaves};
use crate::error::{bail, ensure};
use crate::graph::{Mark, Trace, TraceGuard};
use crate::ordering::sort_indices;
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
    move |input| reverse(caller, &f, input, None).1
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
    move |input| reverse(caller, &f, input, None)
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
    reverse(Caller::of("vjp"), f, primals, Some(cotangents))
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
    let mut input = primals.clone();
    let forward_pass = ForwardPass::begin(Caller::of("jvp"), &mut input);
    let output = f(&input);
    let mut derivative = output.clone();
    forward_pass.push_forward(&input, tangents, &mut derivative);
    (output, derivative)
}

/// Runs `f`, and pulls back `cotangents`, or without them a cotangent of 1 for the first array of the output.
fn reverse<I: Tree + Clone, O: Arrays>(
    caller: Caller,
    f: impl FnOnce(&I) -> O,
    primals: &I,
    cotangents: Option<&dyn Arrays>,
) -> (O, I) {
    let mut input = primals.clone();
    let forward_pass = ForwardPass::begin(caller, &mut input);
    let output = f(&input);
    forward_pass.pull_back(&output, cotangents, &mut input);
    (output, input)
}

/// A run of a function whose derivative will be taken.
struct ForwardPass {
    caller: Caller,
    trace: TraceGuard,
    differentiating: Differentiating,
}

impl ForwardPass {
    /// Replaces each array of the argument with a traced one.
    fn begin(caller: Caller, input: &mut dyn Tree) -> ForwardPass {
        let trace = Trace::begin();
        input.visit_mut(&mut |array| *array = watched(array, &trace.0));
        ForwardPass { caller, trace, differentiating: Differentiating::set(true) }
    }

    /// Replaces each array of `input` with its cotangent.
    fn pull_back(self, output: &dyn Arrays, cotangents: Option<&dyn Arrays>, input: &mut dyn Tree) {
        drop(self.differentiating);
        let gradients = leaves(input).and_then(|sources| {
            let seeds = match cotangents {
                Some(cotangents) => given_seeds(output, cotangents)?,
                None => loss_seed(output)?,
            };
            Ok(in_backward_order(output, or_zeros(pull_back(&sources, seeds)?, &sources)?))
        });
        replace_leaves(input, gradients.map_err(|error| self.caller.attribute(error)));
    }

    /// Replaces each array of `output` with its tangent.
    fn push_forward(self, input: &dyn Arrays, tangents: &dyn Arrays, output: &mut dyn Tree) {
        drop(self.differentiating);
        let pushed = push_forward(&self.trace.0, input, output, tangents);
        replace_leaves(output, pushed.map_err(|error| self.caller.attribute(error)));
    }
}

/// The JVP as the transpose of the VJP, so that one set of rules serves both modes.
///
/// The VJP is linear in the cotangents, so differentiating it by dummy cotangents transposes it. Nothing reads those in
/// the end.
fn push_forward(trace: &Trace, input: &dyn Arrays, output: &dyn Arrays, tangents: &dyn Arrays) -> Result<Vec<Array>> {
    let (sources, results) = (leaves(input)?, leaves(output)?);
    let tangents = matching(&sources, leaves(tangents)?, "tangent")?;
    let dummies: Vec<Array> = results.iter().map(|x| Ok(watched(&zeros_for(x)?, trace))).collect::<Result<_>>()?;
    let pulled = pull_back(&sources, results.into_iter().zip(dummies.clone()).collect())?;
    let seeds = pulled.into_iter().zip(tangents).filter_map(|(pulled, tangent)| Some((pulled?, tangent)));
    or_zeros(pull_back(&dummies, seeds.collect())?, &dummies)
}

thread_local! {
    static IS_DIFFERENTIATING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running a function to take its derivative. It is a hint, on which no result depends.
pub(super) fn is_differentiating() -> bool {
    IS_DIFFERENTIATING.get()
}

/// Overrides [`is_differentiating`] until it is dropped.
pub(super) struct Differentiating {
    before: bool,
}

impl Differentiating {
    pub fn set(value: bool) -> Differentiating {
        Differentiating { before: IS_DIFFERENTIATING.replace(value) }
    }
}

impl Drop for Differentiating {
    fn drop(&mut self) {
        IS_DIFFERENTIATING.set(self.before);
    }
}

/// A node of its own for an argument, even if it is passed twice or captured as well.
fn watched(array: &Array, trace: &Trace) -> Array {
    array.marked(Mark::Identity, &[], array.lowered().dtype().is_float().then_some(trace))
}

/// The first array of the output, with a cotangent of 1.
fn loss_seed(output: &dyn Arrays) -> Result<Vec<(Array, Array)>> {
    let Some(&loss) = output.arrays().first() else { bail!(Transform, "the function returns no array") };
    loss.check()?;
    ensure!(loss.size() == 1, Shape, "the function must return one number, not the shape {:?}", loss.shape());
    ensure!(loss.dtype().is_float(), DType, "the function must return a float, not {}", loss.dtype());
    Ok(vec![(loss.clone(), loss.device().scope(|| Array::literal(1, loss.shape(), loss.dtype()))?)])
}

/// Each array of the output with its cotangent.
fn given_seeds(output: &dyn Arrays, cotangents: &dyn Arrays) -> Result<Vec<(Array, Array)>> {
    let results = leaves(output)?;
    let cotangents = matching(&results, leaves(cotangents)?, "cotangent")?;
    Ok(results.into_iter().zip(cotangents).collect())
}

/// The arrays that were `given` as derivatives of `arrays`, checked against their shapes and cast to their types.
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

/// The gradients, with dependencies that schedule the output first and then each in the order of the backward pass.
///
/// A layer's activations and cotangents are then freed before the pass moves on to the layer below it.
fn in_backward_order(output: &dyn Arrays, mut gradients: Vec<Array>) -> Vec<Array> {
    let mut order: Vec<usize> = (0..gradients.len()).filter(|&at| gradients[at].size() > 0).collect();
    sort_indices(&mut order, &|at| gradients[at].0.id);
    let mut earlier: Vec<Array> = output.arrays().into_iter().filter(|x| x.check().is_ok()).cloned().collect();
    for at in order {
        gradients[at] = gradients[at].depends(&earlier);
        earlier = vec![gradients[at].clone()];
    }
    gradients
}
