//! The memory that a run needs, known before anything is allocated, and so whether a model may be loaded.

use std::path::Path;

use crate::engine::footprint;
use crate::{Error, LoadOptions, Model, Result, source};

/// The most bytes that a run holds on its device at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The parameters.
    pub weight_bytes: u64,
    /// Keys, values and recurrent state, at the full context, and the room that growing to it takes.
    pub cache_bytes: u64,
    /// The values inside a pass, or what converting the weights holds beyond the other two parts, if that is more.
    pub scratch_bytes: u64,
}

impl Model {
    /// Loads the checkpoint in a folder or a GGUF file. A run that cannot fit on the device is refused before any weight
    /// is read.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model> {
        let model = Model::unread(path.as_ref(), options, !options.random_weights)?;
        let context = fitting_context(&model, options.batch, options.context.is_none())?;
        model.read(context)
    }

    /// The memory that a run with a full context will need. It loads no weights.
    pub fn plan(path: impl AsRef<Path>, options: &LoadOptions) -> Result<MemoryPlan> {
        let has_weights = !options.random_weights && source::has_tensors(path.as_ref())?;
        let model = Model::unread(path.as_ref(), options, has_weights)?;
        MemoryPlan::new(&model, options.batch, model.context())
    }
}

impl MemoryPlan {
    pub(crate) fn new(model: &Model, batch: usize, context: usize) -> Result<MemoryPlan> {
        Ok(MemoryPlan::with_scratch(model, batch, context, footprint::scratch_bytes(model, batch, context)?))
    }

    fn with_scratch(model: &Model, batch: usize, context: usize, scratch_bytes: u64) -> MemoryPlan {
        let growth = footprint::growth_bytes(model, batch, context).saturating_sub(scratch_bytes);
        let cache_bytes = footprint::cache_bytes(model, batch, context).saturating_add(growth);
        let weight_bytes = model.weight_bytes();
        let converting = model.loading_bytes.saturating_sub(weight_bytes).saturating_sub(cache_bytes);
        MemoryPlan { weight_bytes, cache_bytes, scratch_bytes: scratch_bytes.max(converting) }
    }

    /// The sum of the three parts.
    pub fn total_bytes(&self) -> u64 {
        self.weight_bytes.saturating_add(self.cache_bytes).saturating_add(self.scratch_bytes)
    }
}

/// The model's context if it fits on the device. If not, the longest that does, but only if it `may_shrink`.
pub(crate) fn fitting_context(model: &Model, batch: usize, may_shrink: bool) -> Result<usize> {
    let Some(free) = model.device().available_memory().or(model.device().total_memory()) else {
        return Ok(model.context());
    };
    let total = |context, scratch| MemoryPlan::with_scratch(model, batch, context, scratch).total_bytes();
    // Scratch is only known by compiling the passes, which a run with ample room need not wait for.
    if total(model.context(), 0) <= free / 4 {
        return Ok(model.context());
    }
    let longest = |scratch| longest_context(model.context(), |context| total(context, scratch) <= free);
    let scratch = longest(0).map_or(Ok(0), |context| footprint::scratch_bytes(model, batch, context))?;
    match longest(scratch) {
        Some(context) if context == model.context() || may_shrink => Ok(context),
        fits => {
            Err(Error::TooLarge { needed: total(if may_shrink { 1 } else { model.context() }, scratch), free, fits })
        }
    }
}

/// The longest context up to `limit` that fits, by bisection.
fn longest_context(limit: usize, fits: impl Fn(usize) -> bool) -> Option<usize> {
    let (mut good, mut bad) = (0, limit + 1);
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        if fits(middle) { good = middle } else { bad = middle }
    }
    (good > 0).then_some(good)
}
