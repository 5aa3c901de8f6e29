//! Divides the cache's memory among pages, running sequences and snapshots.

use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::hidden::HiddenStates;
use super::policy::Policy;
use crate::cache::{Cache, CacheSize, LayerState};
use crate::model::Model;
use crate::{Error, Result, bytes};

pub(super) const PAGE_SIZE: usize = 64;
/// A cache that grows starts with so many pages a sequence, so that a short reply never has to grow it.
const LEAST_PAGES: usize = 8;
const GIB: u64 = 1 << 30;
/// A turn leaves one after its messages, its prompt and its reply, and tool steps keep the one after the question.
const SNAPSHOTS_PER_LANE: usize = 4;
/// One sequence, and the snapshots after a prompt and after its reply.
const LEAST_SLOTS: u64 = 3;
/// A sequence's own window, and those at the end of its prompt and of its messages.
const WINDOWS_PER_LANE: usize = 3;
/// The pages for a chunk of a prompt in layers with a window are cut down no further than this.
const LEAST_CHUNK_PAGES: usize = 8;

/// How much an [`Engine`](super::Engine) takes on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The bytes of the cache; by default a share of the device's free memory.
    pub cache_bytes: Option<u64>,
    /// The most sequences that run at once; by default 16 on the CPU and 128 on a GPU.
    pub max_sequences: Option<usize>,
    /// Speculative decoding, with which a step may give a request several outputs; by default none.
    pub draft: Draft,
}

impl EngineOptions {
    /// The defaults, which depend on the device.
    pub fn new() -> EngineOptions {
        EngineOptions::default()
    }

    /// Sets [`cache_bytes`](field@Self::cache_bytes).
    #[must_use]
    pub fn cache_bytes(self, cache_bytes: impl Into<Option<u64>>) -> EngineOptions {
        EngineOptions { cache_bytes: cache_bytes.into(), ..self }
    }

    /// Sets [`max_sequences`](field@Self::max_sequences).
    #[must_use]
    pub fn max_sequences(self, max_sequences: impl Into<Option<usize>>) -> EngineOptions {
        EngineOptions { max_sequences: max_sequences.into(), ..self }
    }

    /// Sets [`draft`](field@Self::draft).
    #[must_use]
    pub fn draft(self, draft: Draft) -> EngineOptions {
        EngineOptions { draft, ..self }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Budget {
    pub pages: usize,
    /// The widest window of any layer. All layers that have one keep so many tokens, in pages of their own.
    pub window: Option<usize>,
    pub window_pages: usize,
    /// Each running sequence has a lane. In a hybrid model that is also its recurrent slot.
    pub lanes: usize,
    /// The recurrent states that are kept for later prompts.
    pub snapshots: usize,
    pub context: usize,
    /// Whether pages are allocated as they come into use, rather than all at the start.
    pub grows: bool,
    /// Whether what a sequence has computed is kept for later prompts.
    pub reuses: bool,
    /// Whether a prompt that parts from an earlier one in its last page writes over that, instead of copying it.
    pub overwrites: bool,
    /// Whether the model has recurrent state.
    pub is_hybrid: bool,
}

/// The bytes of each thing that a cache has many of.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Prices {
    page: u64,
    window_page: u64,
    slot: u64,
}

impl Prices {
    /// With the layers of all ranks.
    fn of(model: &Model) -> Prices {
        Prices::of_caches(|size| Cache::whole(model, size))
    }

    pub fn on_this_rank(model: &Model) -> Prices {
        Prices::of_caches(|size| Cache::new(model, size))
    }

    pub fn max(self, other: Prices) -> Prices {
        let Prices { page, window_page, slot } = other;
        Prices { page: self.page.max(page), window_page: self.window_page.max(window_page), slot: self.slot.max(slot) }
    }

    fn of_caches(cache: impl Fn(CacheSize) -> Cache) -> Prices {
        let total = |pages, window_pages, slots| {
            bytes::total(&cache(CacheSize { pages, window_pages, page_size: PAGE_SIZE, slots }))
        };
        let price = |pages, window_pages, slots| total(pages, window_pages, slots) - total(0, 0, 0);
        Prices { page: price(1, 0, 0), window_page: price(0, 1, 0), slot: price(0, 0, 1) }
    }
}

impl Budget {
    /// Just what so many sequences of `context` tokens need, if nothing is reused.
    pub fn exact(model: &Model, lanes: usize, context: usize) -> Budget {
        let (prices, pages) = (Prices::of(model), lanes * context.div_ceil(PAGE_SIZE));
        let window = model.decoder().states().iter().filter_map(LayerState::window).max();
        let is_hybrid = prices.slot > 0;
        let mut budget = Budget {
            pages,
            window,
            window_pages: 0,
            lanes,
            snapshots: 0,
            context,
            grows: true,
            reuses: false,
            overwrites: false,
            is_hybrid,
        };
        let (windows, chunk) = (lanes * budget.pages_of_window(), Policy::of(model.device()).chunk / PAGE_SIZE);
        budget.window_pages = match window {
            None => 0,
            Some(_) if windows + chunk >= pages => pages,
            Some(_) => {
                // While a chunk is read, these layers hold that too. It is shortened if that would add over a sixth.
                let needed = (pages as u64).saturating_mul(prices.page) / prices.window_page.max(1);
                let affordable = needed.saturating_add(windows as u64) / 6;
                let least = LEAST_CHUNK_PAGES.max(budget.pages_of_window() / 2);
                windows + (affordable.min(chunk as u64) as usize).max(least).min(chunk)
            }
        };
        budget
    }

    /// For one sequence at a time, whose prefixes are reused.
    pub fn alone(model: &Model, context: usize) -> Budget {
        let one = Budget::exact(model, 1, context);
        let snapshots = if one.is_hybrid { SNAPSHOTS_PER_LANE } else { 0 };
        let window_pages = one.pages.min(one.window_pages + one.spare_window_pages(1));
        Budget { window_pages, snapshots, reuses: true, ..one }
    }

    pub fn new(model: &Model, options: &EngineOptions) -> Result<Budget> {
        let policy = Policy::of(model.device());
        let wanted = options.max_sequences.unwrap_or(policy.sequences);
        if !(1..=1 << 16).contains(&wanted) {
            return Err(Error::Invalid(format!("an engine runs from 1 to 65536 sequences at once, not {wanted}")));
        }
        if model.is_encoder() {
            return Ok(Budget::exact(model, wanted, model.context()));
        }
        if wanted == 1 && options.cache_bytes.is_none() {
            // Loading the model has shown that one context fits.
            return Ok(Budget::alone(model, model.context()));
        }

        let one = Budget::exact(model, 1, model.context());
        let (Prices { page, window_page, slot }, free) = model.prices_and_free_bytes()?;
        let page = page + HiddenStates::bytes_per_page(model);
        let one_context = one.pages as u64 * page + one.window_pages as u64 * window_page + LEAST_SLOTS * slot;
        let (bytes, least) = (total_bytes(model, options, one_context, free)?, page + window_page + LEAST_SLOTS * slot);
        if bytes < least {
            return Err(Error::Invalid(format!("a cache of {bytes} bytes is too small; this model needs {least}")));
        }

        // Recurrent states get up to half of the memory, and at least half of them are snapshots.
        let most_slots = (wanted * (1 + SNAPSHOTS_PER_LANE)) as u64;
        let slots = (bytes / 2).checked_div(slot).map_or(0, |slots| slots.clamp(LEAST_SLOTS, most_slots));
        let lanes = if one.is_hybrid { wanted.min(slots as usize / 2) } else { wanted };
        let (bytes, fillable) = (bytes - slots * slot, (lanes * one.pages) as u64);

        // Short sequences need as many pages of one kind as of the other, and long ones more for the full layers.
        let even = bytes / (page + window_page);
        let for_full_layers = (one.pages as u64 * page).max((bytes / 4).min(fillable * page));
        let left = bytes.saturating_sub(for_full_layers).checked_div(window_page).unwrap_or(0);
        let most_window_pages = (one.spare_window_pages(lanes) + policy.chunk / PAGE_SIZE + one.window_pages) as u64;
        let mut window_pages = left.min(most_window_pages).max(one.window_pages as u64).min(even).max(1) as usize;
        let mut pages = (bytes.saturating_sub(window_pages as u64 * window_page) / page).max(1) as usize;
        if options.cache_bytes.is_none() {
            // Every device can index an array of this size.
            let largest = Cache::whole(model, CacheSize::new(1, PAGE_SIZE, 0)).largest_paged_bytes();
            pages = pages.min(fillable as usize).min((GIB as usize / largest.max(1)).max(one.pages));
        }
        window_pages = if one.window.is_some() { window_pages.min(pages) } else { 0 };
        let longest = if window_pages < one.pages_of_window() { window_pages } else { pages };
        let (snapshots, context) = ((slots as usize).saturating_sub(lanes), one.context.min(longest * PAGE_SIZE));
        Ok(Budget { pages, window_pages, lanes, snapshots, context, grows: false, reuses: true, ..one })
    }

    /// The bytes of all that it holds once it has grown.
    pub fn cache_bytes(&self, model: &Model) -> u64 {
        let Prices { page, window_page, slot } = Prices::on_this_rank(model);
        let page = page + if self.reuses { HiddenStates::bytes_per_page(model) } else { 0 };
        let parts = [(self.pages, page), (self.window_pages, window_page), (self.lanes + self.snapshots, slot)];
        parts.into_iter().map(|(count, price)| price.saturating_mul(count as u64)).fold(0, u64::saturating_add)
    }

    /// The pages of the windows that so many lanes keep, besides that of one running sequence.
    fn spare_window_pages(&self, lanes: usize) -> usize {
        (lanes * WINDOWS_PER_LANE - 1) * self.pages_of_window()
    }

    /// The most pages that one token's window lies in; 0 if no layer has one.
    pub fn pages_of_window(&self) -> usize {
        let spanned = |window: usize| window.saturating_sub(1).div_ceil(PAGE_SIZE) + 1;
        self.window.map_or(0, spanned).min(self.context.div_ceil(PAGE_SIZE))
    }

    /// The size of a cache that has at least the pages below `end`. It doubles, as each new size compiles passes again.
    pub fn cache_size(&self, end: usize) -> CacheSize {
        let each = if end == 0 { 0 } else { end.div_ceil(self.lanes).next_power_of_two().max(LEAST_PAGES) };
        let pages = if self.grows { self.pages.min(each * self.lanes) } else { self.pages };
        CacheSize { pages, window_pages: self.window_pages.min(pages), page_size: PAGE_SIZE, slots: self.lanes }
    }

    /// The size from which the cache grows to its full one.
    pub fn cache_size_before_full(&self) -> CacheSize {
        let half = (self.pages / self.lanes).next_power_of_two() / 2;
        self.cache_size(if half < LEAST_PAGES { 0 } else { half * self.lanes })
    }
}

/// The bytes that were asked for, or a share of what is free. `one_context` is what the longest sequence needs.
fn total_bytes(model: &Model, options: &EngineOptions, one_context: u64, free: Option<u64>) -> Result<u64> {
    match (options.cache_bytes, free) {
        (Some(bytes), Some(free)) if bytes > free => {
            Err(Error::Invalid(format!("a cache of {bytes} bytes does not fit; the device has {free} free")))
        }
        (Some(bytes), _) => Ok(bytes),
        (None, None) => Ok(GIB),
        (None, Some(free)) if model.device().is_accelerator() => Ok(free.saturating_sub(model.scratch_bytes) / 3 * 2),
        // The CPU's memory is shared with everything else that runs.
        (None, Some(free)) => Ok((2 * one_context).max(GIB).min(free / 4)),
    }
}
