//! Plans a run's memory before anything is allocated, and fits a model to its device by offloading weights and by
//! shortening the context.

use std::path::Path;

use ferrofuse::Device;
use serde::{Deserialize, Serialize};

use crate::bytes::is_offloaded;
use crate::engine::footprint;
use crate::{Error, HostWeights, LoadOptions, Model, Result, source};

/// Unless a context is asked for, weights are offloaded until the KV cache can hold this many tokens.
const MIN_CACHE_TOKENS: usize = 8192;
/// The context that is tried where the scratch memory of a long one does not fit.
const SHORT_CONTEXT: usize = 256;
/// What a GPU's driver may still allocate for code, graphs and alignment, in addition to a 64th of the memory.
const DRIVER_BYTES: u64 = 256 << 20;
/// Scratch memory that has not been measured is assumed to take at most this many times the weights and the cache.
const MAX_SCRATCH_RATIO: u64 = 3;
/// A small model's scratch can be far more than that, since kernels' workspaces and a prefill chunk do not shrink with it.
const MIN_ASSUMED_SCRATCH: u64 = 256 << 20;

/// The most bytes that a run holds on its device at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The parameters, on the device and on the host together.
    pub weight_bytes: u64,
    /// The parameters that are offloaded to the host because the GPU has no room for them.
    pub host_weights: HostWeights,
    /// The KV cache and the recurrent state at the full context, plus the temporary copy made while the cache grows.
    pub cache_bytes: u64,
    /// The temporaries of a forward pass, or those of converting the weights at load time if these need more.
    pub scratch_bytes: u64,
    /// The context length that the plan is for, in tokens per sequence.
    pub context: usize,
}

impl Model {
    /// The plan of a model whose weights have not been read.
    pub(crate) fn planned(&self) -> Result<MemoryPlan> {
        match self.device().can_offload().then(|| fit(self.clone())) {
            Some(Ok(split)) if is_offloaded(split.decoder()) => {
                Ok(MemoryPlan::with_scratch(&split, split.context(), split.scratch_bytes))
            }
            None | Some(Ok(_)) => MemoryPlan::new(self, self.context()),
            // Even the inputs of the passes that are measured may not fit.
            Some(Err(refusal @ Error::TooLarge { .. })) => MemoryPlan::new(self, self.context()).or(Err(refusal)),
            Some(Err(error)) => Err(error),
        }
    }

    /// Opens a model without reading its weights, from the config alone if it has no weight files.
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

    /// The bytes on the device, which excludes the offloaded weights.
    pub fn total_bytes(&self) -> u64 {
        let weight_bytes = self.weight_bytes.saturating_sub(self.host_weights.total_bytes());
        weight_bytes.saturating_add(self.cache_bytes).saturating_add(self.scratch_bytes)
    }
}

/// Fits a model whose weights have not been read to its device. It offloads weights if it can, and shortens the context
/// unless one was asked for.
pub(crate) fn fit(mut model: Model) -> Result<Model> {
    let Some(mut free) = model.device().available_memory().or(model.device().total_memory()) else { return Ok(model) };
    let (batch, reserved) = (model.options.batch, model.options.reserved_bytes);
    // Measuring the scratch means compiling the passes, which a run with ample room need not wait for.
    let without_scratch = total(&model, model.context(), 0);
    let assumed_scratch = without_scratch.saturating_mul(MAX_SCRATCH_RATIO).max(MIN_ASSUMED_SCRATCH);
    if without_scratch.saturating_add(assumed_scratch) <= free.saturating_sub(reserved) {
        return Ok(model);
    }

    let min_context = least_context(&model);
    let mut scratch_at_min_context = None;
    if model.device().can_offload() {
        free = free.saturating_sub(margin(&model, min_context, free));
        scratch_at_min_context = offload_until_fit(&mut model, min_context, free.saturating_sub(reserved))?;
    }
    // If no weight is offloaded, the context may use the reserved bytes, since they may be meant for its cache.
    let reserved = if is_offloaded(model.decoder()) { reserved } else { 0 };
    free = free.saturating_sub(reserved);

    // Scratch grows with the context. So it is measured at the longest context that could fit, which bounds it for the
    // shorter one that does.
    let longest_with = |scratch| longest_context(model.context(), |context| total(&model, context, scratch) <= free);
    let longest = longest_with(scratch_at_min_context.unwrap_or(0));
    let mut scratch = match (longest, scratch_at_min_context) {
        (Some(context), Some(measured)) if context == min_context => measured,
        (Some(context), _) => footprint::scratch_bytes(&model, batch, context)?,
        (None, _) => 0,
    };
    let mut fits = longest_with(scratch);
    if let Some(measured) = scratch_at_min_context
        && fits < Some(min_context)
    {
        (fits, scratch) = (Some(min_context), measured);
    }

    let may_shrink = model.options.context.is_none();
    let needed = total(&model, if may_shrink { 1 } else { model.context() }, scratch);
    // If that scratch leaves no room, the scratch of a context below a prefill chunk may.
    if fits.is_none() && longest.is_some_and(|context| context > SHORT_CONTEXT) {
        scratch = footprint::scratch_bytes(&model, batch, SHORT_CONTEXT)?;
        fits = longest_with(scratch).map(|context| context.min(SHORT_CONTEXT));
    }
    match fits {
        Some(context) if context == model.context() || may_shrink => {
            (model.context, model.scratch_bytes) = (context, scratch);
            Ok(model)
        }
        _ => {
            let (offloaded, is_limited) = (model.host_weights().total_bytes(), model.device().memory_limit().is_some());
            Err(Error::TooLarge { needed, offloaded, free, reserved, is_limited, fits })
        }
    }
}

/// The context for which weights are offloaded to make room.
pub(crate) fn least_context(model: &Model) -> usize {
    model.options.context.unwrap_or(model.context().min(MIN_CACHE_TOKENS.div_ceil(model.options.batch)))
}

/// Offloads the fewest weights that let a context fit in `room`, and returns the scratch bytes of that split.
///
/// If no split fits, it offloads all that it can and returns `None`.
fn offload_until_fit(model: &mut Model, context: usize, room: u64) -> Result<Option<u64>> {
    // Pinned memory cannot be paged out, so the system is left an eighth of what it has.
    let host_room = Device::cpu().available_memory().map_or(u64::MAX, |bytes| bytes / 8 * 7);
    let (mut scratch, mut is_measured) = (0, false);
    // Offloaded weights are fetched into scratch memory, so offloading some may make it necessary to offload more.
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
            scratch = footprint::scratch_bytes(model, model.options.batch, context)?;
            is_measured = true;
        }
    }
}

/// The part of a GPU's `free` bytes that the plan must leave unused, since a split model fills all that it is given.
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
