//! Notes in the graph that steer the transforms and change no value.

use super::{Op, Recipe, Trace};
use crate::Array;

/// What an [`Op::Mark`] says about its last input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Mark {
    /// Nothing. Such a node stands for an argument of a transform, or puts work in order.
    Plain,
    /// No gradient passes.
    StopGradient,
}

impl Array {
    /// This array under a mark that follows `earlier`, which are on its device, and that also belongs to `trace`.
    pub(crate) fn marked(&self, mark: Mark, earlier: &[&Array], trace: Option<&Trace>) -> Array {
        let inputs = earlier.iter().copied().chain([self]);
        let marked = inputs.clone().try_for_each(Array::check).and_then(|()| {
            let recipe = Recipe { op: Op::Mark(mark), inputs: inputs.cloned().collect() };
            Array::assemble(recipe, self.shape(), self.dtype(), self.device().clone(), trace)
        });
        marked.unwrap_or_else(Array::failed)
    }
}
