//! The memory that a run needs, known before anything is allocated, and so where a model's weights go.

use std::path::Path;

use ferrofuse::Device;
use serde::{Deserialize, Serialize};

use crate::bytes::is_offloaded;
use crate::engine::footprint;
use crate::{Error, HostWeights, LoadOptions, Model, Result, source};

/// Unless a context is asked for, weights go to the host rather than let the cache hold fewer tokens than this.
const LEAST_TOKENS: usize = 8192;
/// What a GPU's driver may yet take for code, recordings and rounding, besides a 64th of the memory.
const DRIVER_BYTES: u64 = 256 << 20;

/// The most bytes that a run holds on its device at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The parameters, wherever they lie.
    pub weight_bytes: u64,
    /// Those of them that a GPU has no room for.
    pub host_weights: HostWeights,
    /// Keys, values and recurrent state, at the full context, and the room that growing to it takes.
    pub cache_bytes: u64,
    /// The values inside a pass, or what converting the weights holds beyond the other two parts, if that is more.
    pub scratch_bytes: u64,
    /// The tokens of each sequence.
    pub context: usize,
}

impl Model {
    /// The plan of an unread model.
    pub(crate) fn planned(&self) -> Result<MemoryPlan> {
        match self.device().can_offload().then(|| fit(self.clone())) {
            Some(Ok(split)) if is_offloaded(split.decoder()) => {
                Ok(MemoryPlan::with_scratch(&split, split.context(), split.scratch_bytes))
            }
            None | Some(Ok(_) | Err(Error::TooLarge { .. })) => MemoryPlan::new(self, self.context()),
            Some(Err(error)) => Err(error),
        }
    }

    /// An unread model, from the config alone if there are no weights.
    pub(crate) fn described(path: &Path, options: &LoadOptions) -> Result<Model> {
        Model::lazy(path, options, !options.random_weights && source::has_tensors(path)?)
    }
}

impl MemoryPlan {
    pub(crate) fn new(model: &Model, context: usize) -> Result<MemoryPlan> {
        Ok(MemoryPlan::with_scratch(model, context, footprint::scratch_bytes(model, model.options.batch, context)?))
    }

    fn with_scratch(model: &Model, context: usize, scratch_bytes: u64) -> MemoryPlan {
        let (batch, weight_bytes, host_weights) = (model.options.batch, model.weight_bytes(), model.host_weights());
        let growth = footprint::growth_bytes(model, batch, context).saturating_sub(scratch_bytes);
        let cache_bytes = footprint::cache_bytes(model, batch, context).saturating_add(growth);
        let held = (weight_bytes - host_weights.total_bytes()).saturating_add(cache_bytes);
        let converting = model.overheads.peak(model.decoder()).saturating_sub(held);
        MemoryPlan { weight_bytes, host_weights, cache_bytes, scratch_bytes: scratch_bytes.max(converting), context }
    }

    /// The sum of the parts on the device.
    pub fn total_bytes(&self) -> u64 {
        let weight_bytes = self.weight_bytes - self.host_weights.total_bytes();
        weight_bytes.saturating_add(self.cache_bytes).saturating_add(self.scratch_bytes)
    }
}

/// Makes an unread model fit on its device: by keeping weights on the host, and unless one was asked for, by a shorter
/// context.
pub(crate) fn fit(mut model: Model) -> Result<Model> {
    let Some(free) = model.device().available_memory().or(model.device().total_memory()) else { return Ok(model) };
    let (batch, reserved) = (model.options.batch, model.options.reserved_bytes);
    // Scratch is only known by compiling the passes, which a run with ample room need not wait for.
    if total(&model, model.context(), 0) <= free.saturating_sub(reserved) / 4 {
        return Ok(model);
    }
    let (may_shrink, least) = (model.options.context.is_none(), least_context(&model));
    let (mut free, mut measured) = (free, None);
    if model.device().can_offload() {
        free = free.saturating_sub(margin(&model, least, free));
        measured = split(&mut model, least, free.saturating_sub(reserved))?;
    }
    // Beside whole weights the context is left as long as it can be, since the reserve may be the cache that holds it.
    let free = if is_offloaded(model.decoder()) { free.saturating_sub(reserved) } else { free };

    let longest = |scratch| longest_context(model.context(), |context| total(&model, context, scratch) <= free);
    let measure = || longest(0).map_or(Ok(0), |context| footprint::scratch_bytes(&model, batch, context));
    let scratch = measured.map_or_else(measure, Ok)?;
    match longest(scratch) {
        Some(context) if context == model.context() || may_shrink => {
            (model.context, model.scratch_bytes) = (context, scratch);
            Ok(model)
        }
        fits => {
            let needed = total(&model, if may_shrink { 1 } else { model.context() }, scratch);
            Err(Error::TooLarge { needed, offloaded: model.host_weights().total_bytes(), free, fits })
        }
    }
}

/// The context that weights make way for.
pub(crate) fn least_context(model: &Model) -> usize {
    model.options.context.unwrap_or(model.context().min(LEAST_TOKENS.div_ceil(model.options.batch)))
}

/// Sends as few weights to the host as let a context fit, and returns the scratch then. If none do, it sends all it can.
fn split(model: &mut Model, context: usize, room: u64) -> Result<Option<u64>> {
    // Pinned memory cannot be paged out, so the system is left an eighth of what it has.
    let host_room = Device::cpu().available_memory().map_or(u64::MAX, |bytes| bytes / 8 * 7);
    let (mut scratch, mut is_measured) = (0, false);
    // Weights on the host need scratch to be fetched into, which may send more of them there.
    loop {
        let excess = total(model, context, scratch).saturating_sub(room);
        if excess > 0 {
            let before = model.host_weights();
            model.offload(excess, host_room)?;
            if model.host_weights() == before {
                return Ok(None);
            }
            is_measured = false;
        } else if is_measured {
            return Ok(Some(scratch));
        } else {
            (scratch, is_measured) = (footprint::scratch_bytes(model, model.options.batch, context)?, true);
        }
    }
}

/// What a plan must leave of a GPU's `free` bytes, since a split fills all that it is given.
fn margin(model: &Model, context: usize, free: u64) -> u64 {
    let device = model.device();
    let is_limited = device.memory_limit().is_some_and(|limit| free + device.memory().active as u64 >= limit as u64);
    let for_driver = if is_limited { 0 } else { DRIVER_BYTES + free / 64 };
    let for_engine = || footprint::reuse_bytes(model, context).saturating_add(free / 16);
    for_driver.saturating_add(if model.options.room_for_engine { for_engine() } else { 0 })
}

fn total(model: &Model, context: usize, scratch_bytes: u64) -> u64 {
    MemoryPlan::with_scratch(model, context, scratch_bytes).total_bytes()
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
