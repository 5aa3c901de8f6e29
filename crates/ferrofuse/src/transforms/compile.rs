//! Traces a function once for each shape of its arguments, and turns each call into one lazy node.

use std::sync::Arc;

use parking_lot::Mutex;

use super::compiled_call::{Signature, TracedCall, Tracer, check_arguments, propagate_failure};
use crate::{Result, Tree};

/// The capacity of each function's LRU cache of traces.
const MAX_TRACES: usize = 64;

/// Compiles a function of arrays.
///
/// The first call with each combination of shapes and types runs `f` on placeholders and plans its kernels and memory.
/// Later calls replay that plan, on CUDA as one graph launch. What `f` captures is constant, and so is anything in its
/// argument that is not an array. `f` cannot read the values of its argument. A call is lazy, like any op.
/// An argument that is a view is copied at each call; a captured one is not.
///
/// Work on captured arrays alone is done once if its result is small, such as the scale of a batch norm. At the first
/// call captured weights may move: into the transposed layout that a kernel needs, or into one buffer, so that one product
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
    Compiled { f, traces: TraceCache::default() }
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
    CompiledStateful { f, traces: TraceCache::default() }
}

/// A function from [`compile`]. To store one in a struct, box its closure.
pub struct Compiled<F, O> {
    f: F,
    traces: TraceCache<O>,
}

/// A function from [`compile_stateful`]. To store one in a struct, box its closure.
pub struct CompiledStateful<F, O> {
    f: F,
    traces: TraceCache<O>,
}

impl<F, O: Tree + Clone> Compiled<F, O> {
    /// The function's result, not yet computed.
    pub fn call<I: Tree + Clone>(&self, input: &I) -> O
    where
        F: Fn(&I) -> O,
    {
        self.traces.call(&|(), input| (self.f)(input), &mut (), input)
    }

    /// The bytes that a call with these shapes allocates for temporaries and results. This allocates none of them.
    pub fn memory<I: Tree + Clone>(&self, input: &I) -> Result<usize>
    where
        F: Fn(&I) -> O,
    {
        self.traces.memory(&|(), input| (self.f)(input), &(), input)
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

/// The traces of one function, from the least to the most recently used.
struct TraceCache<O>(Mutex<Vec<(Signature, Arc<Traced<O>>)>>);

impl<O> Default for TraceCache<O> {
    fn default() -> Self {
        TraceCache(Mutex::default())
    }
}

/// One run of a function on placeholders.
struct Traced<O> {
    /// The structure of the result. Each call replaces its arrays.
    output: O,
    call: TracedCall,
}

impl<O: Tree + Clone> TraceCache<O> {
    fn call<S: Tree + Clone, I: Tree + Clone>(&self, f: &dyn Fn(&mut S, &I) -> O, state: &mut S, input: &I) -> O {
        if let Some(traced) = self.find_or_trace(f, state, input)
            && !traced.call.must_be_inlined()
        {
            let mut output = traced.output.clone();
            traced.call.apply(state, input, &mut output);
            return output;
        }
        // As plain array code. As in a compiled call, a failure goes to the result if there is one.
        let mut new_state = state.clone();
        let mut output = f(&mut new_state, input);
        if !propagate_failure(input, &new_state, &mut output) {
            *state = new_state;
        }
        output
    }

    fn memory<S: Tree + Clone, I: Tree + Clone>(
        &self,
        f: &dyn Fn(&mut S, &I) -> O,
        state: &S,
        input: &I,
    ) -> Result<usize> {
        check_arguments(state, input)?;
        let traced = self.find_or_trace(f, state, input);
        TracedCall::bytes_needed(traced.as_ref().map(|traced| &traced.call))
    }

    /// The trace for these arguments, or `None` if the function has to run on them directly: to pass on an error, to
    /// be visible to an enclosing transform, or because it changes the structure of its state.
    fn find_or_trace<S: Tree + Clone, I: Tree + Clone>(
        &self,
        f: &dyn Fn(&mut S, &I) -> O,
        state: &S,
        input: &I,
    ) -> Option<Arc<Traced<O>>> {
        let signature = Signature::of(state, input)?;
        if let Some(traced) = self.get(&signature) {
            return Some(traced);
        }
        let (mut new_state, mut input) = (state.clone(), input.clone());
        let tracer = Tracer::begin(&mut new_state, &mut input);
        let output = f(&mut new_state, &input);
        let call = tracer.finish(state, &new_state, &output)?;
        let traced = Arc::new(Traced { output, call });
        // A failure is not cached, because its cause may pass, as a lack of memory does.
        if traced.call.check().is_ok() {
            self.insert(signature, traced.clone());
        }
        Some(traced)
    }

    fn get(&self, signature: &Signature) -> Option<Arc<Traced<O>>> {
        let mut traces = self.0.lock();
        let at = traces.iter().rposition(|(known, _)| known == signature)?;
        let entry = traces.remove(at);
        let traced = entry.1.clone();
        traces.push(entry);
        Some(traced)
    }

    fn insert(&self, signature: Signature, traced: Arc<Traced<O>>) {
        let mut traces = self.0.lock();
        if traces.len() == MAX_TRACES {
            traces.remove(0);
        }
        traces.push((signature, traced));
    }
}
