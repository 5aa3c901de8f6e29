//! Divides the cache's memory among pages, running sequences and snapshots.

use ferrofuse::Device;

use super::EngineOptions;
use super::hidden::HiddenStates;
use crate::session::{Layout, PAGE_SIZE};
use crate::{Cache, CacheSize, Error, Model, Result, memory};

const GIB: u64 = 1 << 30;
/// A turn leaves one after its messages, its prompt and its reply, and tool steps keep the one after the question.
const SNAPSHOTS_PER_LANE: usize = 4;
/// One sequence, the empty state, and the snapshots after a prompt and after its reply.
const LEAST_SLOTS: u64 = 4;

#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub pages: usize,
    /// Each running sequence has a lane. In a hybrid model that is also its recurrent slot.
    pub lanes: usize,
    /// The slots after [`Budget::empty_slot`]. Only hybrid models have any.
    pub snapshots: usize,
    pub context: usize,
    /// Whether pages are allocated as they come into use, rather than all at the start.
    pub grows: bool,
}

impl Budget {
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Budget> {
        let wanted = options.max_sequences.unwrap_or(if model.device() == &Device::cpu() { 16 } else { 128 });
        if !(1..=1 << 16).contains(&wanted) {
            return Err(Error::Invalid(format!("an engine runs from 1 to 65536 sequences at once, not {wanted}")));
        }
        let cache = |pages, slots| Cache::new(model, CacheSize::new(pages, PAGE_SIZE, slots));
        let page_bytes = memory::bytes(&cache(1, 0)) + HiddenStates::bytes_per_page(model);
        let slot_bytes = memory::bytes(&cache(0, 1));
        let (pages_each, most_slots) = (model.context().div_ceil(PAGE_SIZE), wanted * (1 + SNAPSHOTS_PER_LANE) + 1);
        let least = page_bytes + LEAST_SLOTS * slot_bytes;
        // Loading the model has shown that one context fits.
        let grows = wanted == 1 && options.cache_bytes.is_none();
        let with_slots = |slots: u64| pages_each as u64 * page_bytes + slots * slot_bytes;
        let bytes =
            if grows { with_slots(most_slots as u64) } else { total_bytes(model, options, with_slots(LEAST_SLOTS))? };
        if bytes < least {
            return Err(Error::Invalid(format!("a cache of {bytes} bytes is too small; this model needs {least}")));
        }

        // Recurrent states get up to half of the memory, and at least half of them are snapshots.
        let slots = (bytes / 2).checked_div(slot_bytes).map(|slots| slots.clamp(LEAST_SLOTS, most_slots as u64));
        let lanes = slots.map_or(wanted, |slots| wanted.min((slots as usize - 1) / 2));
        let snapshots = slots.map_or(0, |slots| slots as usize - 1 - lanes);
        let mut pages = ((bytes - slots.unwrap_or(0) * slot_bytes) / page_bytes).max(1) as usize;
        if options.cache_bytes.is_none() {
            // Every device can index an array of this size.
            let indexable = GIB as usize / cache(1, 0).largest_paged_bytes().max(1);
            pages = pages.min(lanes * pages_each).min(indexable.max(pages_each));
        }
        Ok(Budget { pages, lanes, snapshots, context: model.context().min(pages * PAGE_SIZE), grows })
    }

    pub fn is_hybrid(&self) -> bool {
        self.snapshots > 0
    }

    /// The slot that is never written, from which a new sequence starts.
    pub fn empty_slot(&self) -> usize {
        self.lanes
    }

    /// The size of a cache that has at least the pages below `end`.
    pub fn cache_size(&self, end: usize) -> CacheSize {
        let all = self.pages * PAGE_SIZE;
        let tokens = if self.grows { Layout::capacity(end * PAGE_SIZE, all) } else { all };
        CacheSize::new(tokens / PAGE_SIZE, PAGE_SIZE, self.lanes + 1 + self.snapshots)
    }
}

/// The bytes that were asked for, or a share of what is free. `one_context` is what the longest sequence needs.
fn total_bytes(model: &Model, options: &EngineOptions, one_context: u64) -> Result<u64> {
    match (options.cache_bytes, model.device().available_memory()) {
        (Some(bytes), Some(free)) if bytes > free => {
            Err(Error::Invalid(format!("a cache of {bytes} bytes does not fit; the device has {free} free")))
        }
        (Some(bytes), _) => Ok(bytes),
        (None, None) => Ok(GIB),
        // The CPU's memory is shared with everything else that runs.
        (None, Some(free)) if model.device() == &Device::cpu() => Ok((2 * one_context).max(GIB).min(free / 4)),
        (None, Some(free)) => Ok(free / 3 * 2),
    }
}
