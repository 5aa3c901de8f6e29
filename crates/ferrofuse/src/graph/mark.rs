//! Annotations in the graph that steer the transforms and change no value.

use super::{Op, Recipe, Shared, Trace};
use crate::{Array, DType, Result};

/// What an [`Op::Mark`] says about its last input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Mark {
    /// Nothing. Such a node is an argument of a transform, or adds a scheduling dependency.
    Identity,
    /// No gradient passes.
    StopGradient,
    /// A barrier to common subexpression elimination: work on this is never merged with equal work on the input.
    NoCse,
    /// `[arguments.., results.., a literal]`: a call that is differentiated as a whole, by `pullback` or else by
    /// computing its results again.
    Call { results: usize, pullback: Option<Shared<Pullback>> },
    /// `[call, result]`: the result with this number of a [`Mark::Call`].
    Result(usize),
}

/// The cotangents of a call's arguments, from the arguments, the cotangents of its results, and the results.
pub(crate) type Pullback = dyn Fn(&[Array], &[Array], &[Array]) -> Result<Vec<Array>> + Send + Sync;

impl Array {
    /// This array under a mark that is scheduled after `earlier`, which are on its device, and that also belongs to `trace`.
    pub(crate) fn marked(&self, mark: Mark, earlier: &[&Array], trace: Option<&Trace>) -> Array {
        let inputs = earlier.iter().copied().chain([self]);
        let marked = inputs.clone().try_for_each(Array::check).and_then(|()| {
            let recipe = Recipe { op: Op::Mark(mark), inputs: inputs.cloned().collect() };
            Array::assemble(recipe, self.shape(), self.dtype(), self.device().clone(), trace)
        });
        marked.unwrap_or_else(Array::failed)
    }

    /// The `results`, of which there is at least one, as those of a [`Mark::Call`].
    pub(crate) fn call(
        arguments: &[Array],
        results: &[Array],
        pullback: Option<Shared<Pullback>>,
    ) -> Result<Vec<Array>> {
        results[0].device().scope(|| {
            let (mark, literal) =
                (Mark::Call { results: results.len(), pullback }, Array::literal(0, &[], DType::Bool)?);
            let inputs: Vec<&Array> = arguments.iter().chain(results).chain([&literal]).collect();
            Array::primitive(Op::Mark(mark), &inputs, &[], DType::Bool)?.results_of_call(results)
        })
    }

    /// The `results` of this [`Mark::Call`], each under its mark.
    pub(crate) fn results_of_call(&self, results: &[Array]) -> Result<Vec<Array>> {
        let mark = |(index, result): (usize, &Array)| {
            Array::primitive(Op::Mark(Mark::Result(index)), &[self, result], result.shape(), result.dtype())
        };
        results.iter().enumerate().map(mark).collect()
    }
}
