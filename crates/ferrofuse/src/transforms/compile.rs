//! Traces a function once for each shape of its arguments, and turns each call into one lazy node.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use ferrofuse_ir::Dims;
use parking_lot::Mutex;

use crate::graph::{Op, Shared, Trace};
use crate::runtime::Function;
use crate::tree::lowered;
use crate::{Array, Arrays, DType, Device, Result, Tree};

/// How many traces of one function are kept. The one that was used longest ago makes room.
const MAX_TRACES: usize = 64;

/// Compiles a function of arrays.
///
/// The first call with each combination of shapes and types runs `f` on stand-ins and plans its kernels and memory.
/// Later calls replay that plan, on CUDA as one graph launch. What `f` captures is constant, and so is anything in its
/// argument that is not an array. `f` cannot read the values of its argument. A call is lazy, like any op.
/// An argument that is a view is copied at each call; a captured one is not.
///
/// Work on captured arrays alone is done once if its result is small, such as the scale of a batch norm. At the first
/// call captured weights may move: into the transposed order that a kernel needs, or side by side, so that one product
/// serves several. They keep their values and are never held twice.
///
/// ```
/// # use ferrofuse::{Array, compile};
/// let step = compile(|(x, y): &(Array, Array)| (x * y + 1.0).sum(..));
/// let x = Array::from_slice(&[1.0f32, 2.0], &[2]);
/// assert_eq!(step.call(&(x.clone(), x)).item::<f32>()?, 7.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn compile<F: Fn(&I) -> O, I: Tree + Clone, O: Tree + Clone>(f: F) -> Compiled<F, O> {
    Compiled { f, traces: Traces::default() }
}

/// Compiles a function that also changes some state, such as a cache, parameters or an optimizer.
///
/// An array of the state that keeps its shape and type is updated in place, unless somebody else holds it. Otherwise
/// this is [`compile`]. Only the state's arrays change from call to call. If a call fails, its result carries the
/// error and the state stays as it was; without a result, the state carries it. A function that changes the
/// structure of its state, such as the length of a list, gets no plan: it runs as plain array code at every call.
///
/// ```
/// # use ferrofuse::{Array, DType, compile_stateful};
/// let accumulate = compile_stateful(|total: &mut Array, x: &Array| {
///     *total = &*total + x;
///     total.sum(..)
/// });
/// let (mut total, x) = (Array::zeros(&[4], DType::F32), Array::ones(&[4], DType::F32));
/// assert_eq!(accumulate.call(&mut total, &x).item::<f32>()?, 4.0);
/// assert_eq!(accumulate.call(&mut total, &x).item::<f32>()?, 8.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn compile_stateful<F, S, I, O>(f: F) -> CompiledStateful<F, O>
where
    F: Fn(&mut S, &I) -> O,
    S: Tree + Clone,
    I: Tree + Clone,
    O: Tree + Clone,
{
    CompiledStateful { f, traces: Traces::default() }
}

/// A function from [`compile`]. To store one in a struct, box its closure.
pub struct Compiled<F, O> {
    f: F,
    traces: Traces<O>,
}

/// A function from [`compile_stateful`]. To store one in a struct, box its closure.
pub struct CompiledStateful<F, O> {
    f: F,
    traces: Traces<O>,
}

impl<F, O: Tree + Clone> Compiled<F, O> {
    /// The function's result, not yet computed.
    pub fn call<I: Tree + Clone>(&self, input: &I) -> O
    where
        F: Fn(&I) -> O,
    {
        self.traces.call(|(), input| (self.f)(input), &mut (), input)
    }

    /// The bytes that a call with these shapes allocates for temporaries and results. This allocates none of them.
    pub fn memory<I: Tree + Clone>(&self, input: &I) -> Result<usize>
    where
        F: Fn(&I) -> O,
    {
        self.traces.memory(|(), input| (self.f)(input), &(), input)
    }
}

impl<F, O: Tree + Clone> CompiledStateful<F, O> {
    /// The function's result, with the new state in `state`. Evaluating any of them runs the whole call.
    pub fn call<S: Tree + Clone, I: Tree + Clone>(&self, state: &mut S, input: &I) -> O
    where
        F: Fn(&mut S, &I) -> O,
    {
        self.traces.call(&self.f, state, input)
    }

    /// The bytes that a call with these shapes allocates for temporaries and results. This allocates none of them.
    pub fn memory<S: Tree + Clone, I: Tree + Clone>(&self, state: &S, input: &I) -> Result<usize>
    where
        F: Fn(&mut S, &I) -> O,
    {
        self.traces.memory(&self.f, state, input)
    }
}

/// The traces of one function, the latest used last.
struct Traces<O>(Mutex<Vec<(Signature, Arc<Traced<O>>)>>);

impl<O> Default for Traces<O> {
    fn default() -> Self {
        Traces(Mutex::default())
    }
}

/// What a trace depends on.
#[derive(PartialEq)]
struct Signature {
    structure: u64,
    /// Where the arrays that the function makes itself go.
    scope: Option<Device>,
    arrays: Vec<(Dims, DType, Device)>,
}

/// One run of a function on placeholders.
struct Traced<O> {
    output: O,
    /// `None` if the function computes nothing.
    function: Option<Arc<Function>>,
    /// Where each array of the new state, and then of the output, comes from.
    sources: Vec<Source>,
    /// Whether each of those is complex, and so comes as its pairs.
    complex: Vec<bool>,
}

enum Source {
    Argument(usize),
    Result(usize),
    Constant(Array),
}

impl<O: Tree + Clone> Traces<O> {
    fn call<S: Tree + Clone, I: Tree + Clone>(&self, f: impl Fn(&mut S, &I) -> O, state: &mut S, input: &I) -> O {
        // An enclosing transform has to see the ordered ops, or it would take their results for constants.
        let hides_order = |traced: &Traced<O>| {
            traced.function.as_ref().is_some_and(|function| function.is_ordered) && Trace::current().is_some()
        };
        let Some(traced) = self.find(&f, state, input).filter(|traced| !hides_order(traced)) else {
            return call_directly(f, state, input);
        };
        let mut arrays = traced.apply(&lowered(&(&*state, input))).into_iter();
        let mut replace = |array: &mut Array| *array = arrays.next().expect("a source for each array");
        let mut output = traced.output.clone();
        state.visit_mut(&mut replace);
        output.visit_mut(&mut replace);
        output
    }

    fn memory<S: Tree + Clone, I: Tree + Clone>(
        &self,
        f: impl Fn(&mut S, &I) -> O,
        state: &S,
        input: &I,
    ) -> Result<usize> {
        (state, input).arrays().into_iter().try_for_each(Array::check)?;
        let Some(traced) = self.find(&f, state, input) else {
            crate::error::bail!(Transform, "this call would not run as a plan, since it is part of another transform")
        };
        traced.constants().try_for_each(Array::check)?;
        traced.function.as_ref().map_or(Ok(0), |function| function.bytes_needed())
    }

    /// The trace for these arguments, or `None` if the function has to run on them directly: to pass on an error, to
    /// be seen through by an enclosing transform, or because it changes the structure of its state.
    fn find<S: Tree + Clone, I: Tree + Clone>(
        &self,
        f: impl Fn(&mut S, &I) -> O,
        state: &S,
        input: &I,
    ) -> Option<Arc<Traced<O>>> {
        let signature = Signature::of(&(state, input))?;
        {
            let mut traces = self.0.lock();
            if let Some(at) = traces.iter().rposition(|(known, _)| *known == signature) {
                traces[at..].rotate_left(1);
                return traces.last().map(|(_, traced)| traced.clone());
            }
        }
        let traced = Arc::new(Traced::new(f, state, input)?);
        if traced.constants().any(|array| array.check().is_err()) {
            // The cause may pass, as a lack of memory does.
            return Some(traced);
        }
        let mut traces = self.0.lock();
        if traces.len() == MAX_TRACES {
            traces.remove(0);
        }
        traces.push((signature, traced.clone()));
        Some(traced)
    }
}

/// Runs the function as plain array code. As in a compiled call, a failure goes to the result if there is one.
fn call_directly<S: Tree + Clone, I: Tree, O: Tree + Clone>(
    f: impl Fn(&mut S, &I) -> O,
    state: &mut S,
    input: &I,
) -> O {
    let mut new_state = state.clone();
    let output = f(&mut new_state, input);
    let failed = (input, &new_state, &output).arrays().into_iter().find(|array| array.check().is_err()).cloned();
    match failed {
        Some(failed) if !output.arrays().is_empty() => output.map_arrays(|_| failed.clone()),
        _ => {
            *state = new_state;
            output
        }
    }
}

impl Signature {
    fn of(arguments: &dyn Arrays) -> Option<Signature> {
        let describe = |array: &Array| {
            let plain = array.0.error.is_none() && array.0.trace().is_none();
            plain.then(|| (array.0.shape.clone(), array.dtype(), array.device().stream_in_use()))
        };
        let arrays = arguments.arrays().into_iter().map(describe).collect::<Option<_>>()?;
        Some(Signature { structure: structure(arguments), scope: Device::scoped(), arrays })
    }
}

fn structure(arrays: &dyn Arrays) -> u64 {
    let mut hasher = DefaultHasher::new();
    arrays.structure(&mut hasher);
    hasher.finish()
}

impl<O: Tree + Clone> Traced<O> {
    fn new<S: Tree + Clone, I: Tree + Clone>(f: impl Fn(&mut S, &I) -> O, state: &S, input: &I) -> Option<Traced<O>> {
        let trace = Trace::begin();
        let mut placeholders = Vec::new();
        let mut stand_in = |array: &Array| {
            let placeholder =
                Array::placeholder(array.shape(), array.dtype(), array.device().stream_in_use(), &trace.0);
            let placeholder = placeholder.unwrap_or_else(Array::failed);
            placeholders.push(placeholder.lowered().clone());
            placeholder
        };
        let (mut new_state, input) = (state.map_arrays(&mut stand_in), input.map_arrays(&mut stand_in));
        let output = f(&mut new_state, &input);
        let updated = new_state.arrays().len();
        if updated != state.arrays().len() || structure(&new_state) != structure(state) {
            return None;
        }
        let finals = (&new_state, &output);
        let (function, sources) = connect(&trace.0, &placeholders, &lowered(&finals), updated);
        // After a failure the state stays as it was.
        let failed = sources.iter().any(|source| matches!(source, Source::Constant(array) if array.check().is_err()));
        let forms = (if failed { state } else { &new_state }, &output);
        let complex = forms.arrays().into_iter().map(Array::is_complex).collect();
        drop(trace);
        let traced = Traced { output, function, sources, complex };
        let captured = traced.function.iter().flat_map(|function| function.captured());
        let self_contained = captured.chain(traced.constants()).all(|array| array.0.trace().is_none());
        self_contained.then_some(traced)
    }

    /// The results that are the same in every call, which failed ones are.
    fn constants(&self) -> impl Iterator<Item = &Array> {
        self.sources.iter().filter_map(|source| if let Source::Constant(array) = source { Some(array) } else { None })
    }

    /// The arrays of the new state and of the output.
    fn apply(&self, arguments: &[&Array]) -> Vec<Array> {
        let results = self.function.as_ref().map_or(Ok(Vec::new()), |function| {
            let arguments = function.arguments.iter().map(|&number| arguments[number]);
            let inputs: Vec<&Array> = arguments.chain(function.pending()).collect();
            let results: Vec<(&[usize], DType)> = function.results().map(|x| (x.shape(), x.dtype())).collect();
            function.device.scope(|| Array::primitives(Op::Call(Shared(function.clone())), &inputs, &results))
        });
        let array = |source: &Source| match (source, &results) {
            (Source::Argument(number), _) => arguments[*number].clone(),
            (Source::Constant(array), _) => array.clone(),
            (Source::Result(index), Ok(results)) => results[*index].clone(),
            (Source::Result(_), Err(error)) => Array::failed(error.clone()),
        };
        self.sources.iter().zip(&self.complex).map(|(source, &complex)| array(source).raised(complex)).collect()
    }
}

/// The function that computes `finals`, of which the first `updated` replace placeholders, and the source of each.
///
/// If any has failed, the state stays as it was and the others all fail, so that a bad call loses nothing.
fn connect(
    trace: &Trace,
    placeholders: &[Array],
    finals: &[&Array],
    updated: usize,
) -> (Option<Arc<Function>>, Vec<Source>) {
    let mut results: Vec<(&Array, Option<usize>)> = Vec::new();
    let sources = finals.iter().enumerate().map(|(at, &array)| {
        let replaces = placeholders[..updated].get(at);
        if replaces.is_some_and(|old| Arc::ptr_eq(&old.0, &array.0)) {
            return Source::Argument(at);
        }
        if array.size() == 0 || (replaces.is_none() && trace.began_after(&array.0)) {
            return Source::Constant(array.clone());
        }
        let alike =
            |old: &&Array| (old.shape(), old.dtype(), old.device()) == (array.shape(), array.dtype(), array.device());
        results.push((array, replaces.filter(alike).map(|_| at)));
        Source::Result(results.len() - 1)
    });
    let sources = sources.collect();
    let function = finals.iter().try_for_each(|array| array.check()).and_then(|()| {
        (!results.is_empty()).then(|| Function::new(trace, placeholders, &results).map(Arc::new)).transpose()
    });
    match function {
        Ok(function) => (function, sources),
        Err(error) => {
            let has_output = finals.len() > updated;
            let failed = |at| match at < updated && has_output {
                true => Source::Argument(at),
                false => Source::Constant(Array::failed(error.clone())),
            };
            (None, (0..finals.len()).map(failed).collect())
        }
    }
}
