//! Divides the cache's memory among KV pages, the recurrent states of running sequences, and snapshots of such states.

use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::hidden::HiddenStates;
use super::policy::Policy;
use crate::cache::{Cache, CacheSize, LayerState};
use crate::model::Model;
use crate::{Error, Result, bytes};

pub(super) const PAGE_SIZE: usize = 64;
/// A growing cache starts with this many pages per sequence, so that a short reply never has to grow it.
const MIN_PAGES: usize = 8;
const GIB: u64 = 1 << 30;
/// A chat turn leaves a snapshot after its messages, its prompt and its reply, and tool steps keep the one after the
/// user's question.
const SNAPSHOTS_PER_SEQUENCE: usize = 4;
/// The fewest recurrent states: one sequence's, and the snapshots after a prompt and after its reply.
const MIN_STATES: u64 = 3;
/// The sliding windows kept per sequence: its own, and those at the end of its prompt and of its messages.
const WINDOWS_PER_SEQUENCE: usize = 3;
/// In sliding-window layers, a prefill chunk gets at least this many pages.
const MIN_CHUNK_PAGES: usize = 8;

/// The capacity of an [`Engine`](super::Engine), and its speculative decoding.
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

/// The sizes of an engine's cache.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Budget {
    pub pages: usize,
    /// The widest sliding window of any layer. All layers with a window keep this many tokens, in a pool of their own.
    pub window: Option<usize>,
    pub window_pages: usize,
    /// The number of slots. Each running sequence has one.
    pub max_sequences: usize,
    /// The recurrent states that are kept for prefix caching.
    pub snapshots: usize,
    pub context: usize,
    /// Whether pages are allocated as they come into use, rather than all at the start.
    pub grows: bool,
    /// Whether what a sequence has computed is kept for later prompts.
    pub caches_prefixes: bool,
    /// Whether a prompt that diverges from an earlier one in its last page overwrites that page instead of copying it.
    pub overwrites: bool,
    /// Whether the model has recurrent state.
    pub is_hybrid: bool,
}

/// The bytes of one page in each pool, and of one recurrent state.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct UnitBytes {
    page: u64,
    window_page: u64,
    slot: u64,
}

impl UnitBytes {
    /// With the layers of all ranks.
    fn of(model: &Model) -> UnitBytes {
        UnitBytes::of_caches(|size| Cache::whole(model, size))
    }

    pub fn on_this_rank(model: &Model) -> UnitBytes {
        UnitBytes::of_caches(|size| Cache::new(model, size))
    }

    pub fn max(self, other: UnitBytes) -> UnitBytes {
        let UnitBytes { page, window_page, slot } = other;
        UnitBytes {
            page: self.page.max(page),
            window_page: self.window_page.max(window_page),
            slot: self.slot.max(slot),
        }
    }

    fn of_caches(cache: impl Fn(CacheSize) -> Cache) -> UnitBytes {
        let total = |pages, window_pages, slots| {
            bytes::total(&cache(CacheSize { pages, window_pages, page_size: PAGE_SIZE, slots }))
        };
        let unit_bytes = |pages, window_pages, slots| total(pages, window_pages, slots) - total(0, 0, 0);
        UnitBytes { page: unit_bytes(1, 0, 0), window_page: unit_bytes(0, 1, 0), slot: unit_bytes(0, 0, 1) }
    }
}

impl Budget {
    /// Exactly what `max_sequences` sequences of `context` tokens need, without prefix caching.
    pub fn exact(model: &Model, max_sequences: usize, context: usize) -> Budget {
        let (unit, pages) = (UnitBytes::of(model), max_sequences * context.div_ceil(PAGE_SIZE));
        let window = model.decoder().states().iter().filter_map(LayerState::window).max();
        let is_hybrid = unit.slot > 0;
        let mut budget = Budget {
            pages,
            window,
            window_pages: 0,
            max_sequences,
            snapshots: 0,
            context,
            grows: true,
            caches_prefixes: false,
            overwrites: false,
            is_hybrid,
        };
        let (windows, chunk) =
            (max_sequences * budget.pages_of_window(), Policy::of(model.device()).prefill_chunk / PAGE_SIZE);
        budget.window_pages = match window {
            None => 0,
            Some(_) if windows + chunk >= pages => pages,
            Some(_) => {
                // During prefill these layers hold the chunk as well. The chunk is shortened if it would add over a
                // sixth to the cache.
                let needed = (pages as u64).saturating_mul(unit.page) / unit.window_page.max(1);
                let affordable = needed.saturating_add(windows as u64) / 6;
                let minimum = MIN_CHUNK_PAGES.max(budget.pages_of_window() / 2);
                windows + (affordable.min(chunk as u64) as usize).max(minimum).min(chunk)
            }
        };
        budget
    }

    /// For one sequence at a time, with prefix caching.
    pub fn alone(model: &Model, context: usize) -> Budget {
        let single = Budget::exact(model, 1, context);
        let snapshots = if single.is_hybrid { SNAPSHOTS_PER_SEQUENCE } else { 0 };
        let window_pages = single.pages.min(single.window_pages + single.spare_window_pages(1));
        Budget { window_pages, snapshots, caches_prefixes: true, ..single }
    }

    pub fn new(model: &Model, options: &EngineOptions) -> Result<Budget> {
        let policy = Policy::of(model.device());
        let wanted = options.max_sequences.unwrap_or(policy.default_sequences);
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

        let single = Budget::exact(model, 1, model.context());
        let (UnitBytes { page, window_page, slot }, free) = model.unit_and_free_bytes()?;
        let page = page + HiddenStates::bytes_per_page(model);
        let one_context = single.pages as u64 * page + single.window_pages as u64 * window_page + MIN_STATES * slot;
        let bytes = total_bytes(model, options, one_context, free)?;
        let minimum = page + window_page + MIN_STATES * slot;
        if bytes < minimum {
            return Err(Error::Invalid(format!("a cache of {bytes} bytes is too small; this model needs {minimum}")));
        }

        // Recurrent states get up to half of the memory, and at least half of them are snapshots.
        let max_states = (wanted * (1 + SNAPSHOTS_PER_SEQUENCE)) as u64;
        let slots = (bytes / 2).checked_div(slot).map_or(0, |slots| slots.clamp(MIN_STATES, max_states));
        let max_sequences = if single.is_hybrid { wanted.min(slots as usize / 2) } else { wanted };
        let bytes = bytes - slots * slot;
        let fillable = (max_sequences * single.pages) as u64;

        // Short sequences need as many pages in one pool as in the other, and long ones more for the full-attention
        // layers.
        let even = bytes / (page + window_page);
        let for_full_layers = (single.pages as u64 * page).max((bytes / 4).min(fillable * page));
        let left = bytes.saturating_sub(for_full_layers).checked_div(window_page).unwrap_or(0);
        let max_window_pages =
            (single.spare_window_pages(max_sequences) + policy.prefill_chunk / PAGE_SIZE + single.window_pages) as u64;
        let mut window_pages = left.min(max_window_pages).max(single.window_pages as u64).min(even).max(1) as usize;
        let mut pages = (bytes.saturating_sub(window_pages as u64 * window_page) / page).max(1) as usize;
        if options.cache_bytes.is_none() {
            // Every device can index an array of this size.
            let largest = Cache::whole(model, CacheSize::new(1, PAGE_SIZE, 0)).largest_paged_bytes();
            pages = pages.min(fillable as usize).min((GIB as usize / largest.max(1)).max(single.pages));
        }
        window_pages = if single.window.is_some() { window_pages.min(pages) } else { 0 };
        let longest = if window_pages < single.pages_of_window() { window_pages } else { pages };
        let context = single.context.min(longest * PAGE_SIZE);
        let snapshots = (slots as usize).saturating_sub(max_sequences);
        Ok(Budget {
            pages,
            window_pages,
            max_sequences,
            snapshots,
            context,
            grows: false,
            caches_prefixes: true,
            ..single
        })
    }

    /// The bytes of the fully grown cache.
    pub fn cache_bytes(&self, model: &Model) -> u64 {
        let UnitBytes { page, window_page, slot } = UnitBytes::on_this_rank(model);
        let page = page + if self.caches_prefixes { HiddenStates::bytes_per_page(model) } else { 0 };
        let parts = [(self.pages, page), (self.window_pages, window_page), (self.max_sequences + self.snapshots, slot)];
        parts
            .into_iter()
            .map(|(count, unit_bytes)| unit_bytes.saturating_mul(count as u64))
            .fold(0, u64::saturating_add)
    }

    /// The pages of the sliding windows that are cached for this many sequences, apart from one running sequence's own.
    fn spare_window_pages(&self, max_sequences: usize) -> usize {
        (max_sequences * WINDOWS_PER_SEQUENCE - 1) * self.pages_of_window()
    }

    /// The most pages that one token's window spans; 0 if no layer has a window.
    pub fn pages_of_window(&self) -> usize {
        let spanned = |window: usize| window.saturating_sub(1).div_ceil(PAGE_SIZE) + 1;
        self.window.map_or(0, spanned).min(self.context.div_ceil(PAGE_SIZE))
    }

    /// The size of a cache with at least `end` pages. It grows by doubling, since each new size recompiles the passes.
    pub fn cache_size(&self, end: usize) -> CacheSize {
        let each = if end == 0 { 0 } else { end.div_ceil(self.max_sequences).next_power_of_two().max(MIN_PAGES) };
        let pages = if self.grows { self.pages.min(each * self.max_sequences) } else { self.pages };
        CacheSize { pages, window_pages: self.window_pages.min(pages), page_size: PAGE_SIZE, slots: self.max_sequences }
    }

    /// The last size before the full one.
    pub fn cache_size_before_full(&self) -> CacheSize {
        let half = (self.pages / self.max_sequences).next_power_of_two() / 2;
        self.cache_size(if half < MIN_PAGES { 0 } else { half * self.max_sequences })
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
