//! The part of [`compile`](super::compile()) that is the same for all types of arguments: tracing a call, and applying
//! the trace to new arrays.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use ferrofuse_ir::Dims;

use crate::error::bail;
use crate::graph::{Op, Shared, Trace, TraceGuard};
use crate::runtime::{Function, FunctionResult};
use crate::tree::lowered;
use crate::{Array, Arrays, DType, Device, Result, Tree};

/// What a trace depends on.
#[derive(PartialEq)]
pub(super) struct Signature {
    structure: u64,
    /// Where the arrays that the function makes itself go.
    scope: Option<Device>,
    arrays: Vec<(Dims, DType, Device)>,
}

impl Signature {
    /// `None` if an argument has failed or belongs to another transform.
    pub fn of(state: &dyn Arrays, input: &dyn Arrays) -> Option<Signature> {
        let (arguments, mut arrays) = ((state, input), Vec::new());
        for array in arguments.arrays() {
            if array.0.error.is_some() || array.0.trace().is_some() {
                return None;
            }
            arrays.push((array.0.shape.clone(), array.dtype(), array.device().stream_in_use()));
        }
        Some(Signature { structure: hash_structure(&arguments), scope: Device::scoped(), arrays })
    }
}

fn hash_structure(arrays: &dyn Arrays) -> u64 {
    let mut hasher = DefaultHasher::new();
    arrays.structure(&mut hasher);
    hasher.finish()
}

/// A run of a function on placeholders, while it is in progress.
pub(super) struct Tracer {
    trace: TraceGuard,
    /// One for each array of the state, and then of the input.
    placeholders: Vec<Array>,
}

impl Tracer {
    /// Replaces each array of the arguments with a placeholder.
    pub fn begin(state: &mut dyn Tree, input: &mut dyn Tree) -> Tracer {
        let (trace, mut placeholders) = (Trace::begin(), Vec::new());
        let mut replace = |array: &mut Array| {
            let placeholder =
                Array::placeholder(array.shape(), array.dtype(), array.device().stream_in_use(), &trace.0);
            *array = placeholder.unwrap_or_else(Array::failed);
            placeholders.push(array.lowered().clone());
        };
        state.visit_mut(&mut replace);
        input.visit_mut(&mut replace);
        Tracer { trace, placeholders }
    }

    /// `None` if the function changed the structure of its state, or captured an array of an enclosing transform.
    pub fn finish(self, old_state: &dyn Arrays, new_state: &dyn Arrays, output: &dyn Arrays) -> Option<TracedCall> {
        let state_len = new_state.arrays().len();
        if state_len != old_state.arrays().len() || hash_structure(new_state) != hash_structure(old_state) {
            return None;
        }
        let (function, sources) = self.connect(&lowered(&(new_state, output)), state_len);
        drop(self);
        let mut call = TracedCall { function, sources, is_complex: Vec::new() };
        // After a failure the state stays as it was.
        let state = if call.check().is_ok() { new_state } else { old_state };
        call.is_complex = (state, output).arrays().into_iter().map(Array::is_complex).collect();

        let captured = call.function.iter().flat_map(|function| function.captured());
        let is_self_contained = captured.chain(call.constants()).all(|array| array.0.trace().is_none());
        is_self_contained.then_some(call)
    }

    /// The function that computes `arrays`, of which the first `state_len` are the new state, and the source of each.
    ///
    /// If any has failed, the state stays as it was and the others all fail, so that a bad call loses nothing.
    fn connect(&self, arrays: &[&Array], state_len: usize) -> (Option<Arc<Function>>, Vec<Source>) {
        let (mut sources, mut results) = (Vec::new(), Vec::new());
        for (at, &array) in arrays.iter().enumerate() {
            let old = self.placeholders[..state_len].get(at);
            if old.is_some_and(|old| Arc::ptr_eq(&old.0, &array.0)) {
                sources.push(Source::Argument(at));
            } else if array.size() == 0 || (old.is_none() && self.trace.0.began_after(&array.0)) {
                sources.push(Source::Constant(array.clone()));
            } else {
                let is_in_place = old.is_some_and(|old| {
                    old.shape() == array.shape() && old.dtype() == array.dtype() && old.device() == array.device()
                });
                sources.push(Source::Result(results.len()));
                results.push(FunctionResult { array: array.clone(), replaces: is_in_place.then_some(at) });
            }
        }
        let error = match arrays.iter().try_for_each(|array| array.check()) {
            Ok(()) if results.is_empty() => return (None, sources),
            Ok(()) => match Function::new(&self.trace.0, &self.placeholders, &results) {
                Ok(function) => return (Some(Arc::new(function)), sources),
                Err(error) => error,
            },
            Err(error) => error,
        };
        let has_output = arrays.len() > state_len;
        for (at, source) in sources.iter_mut().enumerate() {
            let is_unchanged = at < state_len && has_output;
            *source = if is_unchanged { Source::Argument(at) } else { Source::Constant(Array::failed(error.clone())) };
        }
        (None, sources)
    }
}

/// How the new state and the output of a call follow from its arguments.
pub(super) struct TracedCall {
    /// `None` if the function computes nothing.
    function: Option<Arc<Function>>,
    /// Where each array of the new state, and then of the output, comes from.
    sources: Vec<Source>,
    /// Whether each of those is complex, and so comes as its pairs.
    is_complex: Vec<bool>,
}

enum Source {
    Argument(usize),
    Result(usize),
    Constant(Array),
}

impl TracedCall {
    /// The error of a trace that failed.
    pub fn check(&self) -> Result<()> {
        self.constants().try_for_each(Array::check)
    }

    /// Whether an enclosing transform has to see the function's ordered ops, whose results it would otherwise take for
    /// constants.
    pub fn must_be_inlined(&self) -> bool {
        self.function.as_ref().is_some_and(|function| function.is_ordered) && Trace::current().is_some()
    }

    /// The bytes that a call allocates, or an error if it has no trace.
    pub fn bytes_needed(call: Option<&TracedCall>) -> Result<usize> {
        let Some(call) = call else {
            bail!(Transform, "this call has no plan: it is inside another transform, or changes its state's structure")
        };
        call.check()?;
        call.function.as_ref().map_or(Ok(0), |function| function.bytes_needed())
    }

    /// Adds a call to the graph, and replaces the arrays of `state` and `output` with its results.
    pub fn apply(&self, state: &mut dyn Tree, input: &dyn Arrays, output: &mut dyn Tree) {
        let mut arrays = self.results(&lowered(&(&*state as &dyn Arrays, input))).into_iter();
        let mut replace = |array: &mut Array| *array = arrays.next().expect("a source for each array");
        state.visit_mut(&mut replace);
        output.visit_mut(&mut replace);
    }

    /// The arrays of the new state and of the output.
    fn results(&self, arguments: &[&Array]) -> Vec<Array> {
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
        self.sources.iter().zip(&self.is_complex).map(|(source, &complex)| array(source).raised(complex)).collect()
    }

    /// The results that are the same in every call. Failed ones are among them.
    fn constants(&self) -> impl Iterator<Item = &Array> {
        self.sources.iter().filter_map(|source| if let Source::Constant(array) = source { Some(array) } else { None })
    }
}

/// The error of the first argument that has failed.
pub(super) fn check_arguments(state: &dyn Arrays, input: &dyn Arrays) -> Result<()> {
    (state, input).arrays().into_iter().try_for_each(Array::check)
}

/// If any array of a call has failed, makes all arrays of its output fail. Returns whether the output carries an error.
pub(super) fn propagate_failure(input: &dyn Arrays, new_state: &dyn Arrays, output: &mut dyn Tree) -> bool {
    let all: [&dyn Arrays; 3] = [input, new_state, output];
    let Some(failed) = all.arrays().into_iter().find(|array| array.check().is_err()).cloned() else { return false };
    output.visit_mut(&mut |array| *array = failed.clone());
    !output.arrays().is_empty()
}
