//! The sizes that a session works in: how prompts are cut into passes, and which pages its sequences get.

use ferrofuse::{Array, Device};

use crate::cache::LayerState;
use crate::{CacheSize, Model};

pub(crate) const PAGE_SIZE: usize = 64;
/// The first cache holds this many tokens a sequence, so that a short reply never has to grow it.
const LEAST_CAPACITY: usize = 512;

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub batch: usize,
    /// The most tokens of a sequence in one pass.
    pub chunk: usize,
    /// The least step between the sizes of passes.
    granule: usize,
    /// Where every attention layer has a window: the pages that a sequence cycles through.
    ring: Option<usize>,
}

impl Layout {
    pub fn new(model: &Model, batch: usize) -> Layout {
        // Padding costs the CPU its full price, while a GPU only fills up on long passes.
        let (tokens, granule) = if model.device() == &Device::cpu() { (512, 4) } else { (2048, 32) };
        let chunk = (tokens / batch.max(1).next_power_of_two()).max(granule);
        let windows = model.decoder().states();
        let widest = windows
            .iter()
            .map(LayerState::window)
            .collect::<Option<Vec<_>>>()
            .and_then(|windows| windows.into_iter().max());
        Layout { batch, chunk, granule, ring: widest.map(|window| (window + chunk).div_ceil(PAGE_SIZE) + 1) }
    }

    /// The size of the pass for `tokens`: one of four to an octave, so that passes share their compiled plans.
    pub fn rounded(&self, tokens: usize) -> usize {
        let step = (tokens.next_power_of_two() / 8).max(self.granule);
        if tokens == 1 { 1 } else { tokens.next_multiple_of(step) }
    }

    /// The capacity to grow to for sequences of `tokens`. It doubles, since each new size compiles the steps again.
    pub fn capacity(tokens: usize, context: usize) -> usize {
        tokens.next_power_of_two().max(LEAST_CAPACITY).min(context).next_multiple_of(PAGE_SIZE)
    }

    /// The largest capacity on the way to `context`.
    pub fn capacity_before(context: usize) -> usize {
        Some(context.next_power_of_two() / 2).filter(|&half| half >= LEAST_CAPACITY).unwrap_or(0)
    }

    /// The entries of a sequence's page table.
    pub fn table_width(capacity: usize) -> usize {
        capacity.div_ceil(PAGE_SIZE)
    }

    pub fn cache_size(&self, capacity: usize) -> CacheSize {
        CacheSize::new(self.pages_each(capacity) * self.batch, PAGE_SIZE, self.batch)
    }

    /// The sequences take turns, so that they keep their pages when the cache grows.
    pub fn page_table(&self, capacity: usize) -> Array {
        let (entries, pages) = (Layout::table_width(capacity), self.pages_each(capacity));
        Array::arange(entries) % pages * self.batch + Array::arange(self.batch).expand_dims(1)
    }

    fn pages_each(&self, capacity: usize) -> usize {
        Layout::table_width(capacity).min(self.ring.unwrap_or(usize::MAX))
    }
}
