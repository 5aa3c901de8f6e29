//! What a model keeps of its sequences between passes: the paged KV cache, and slots of recurrent state.
//!
//! The cache only stores. Whoever runs the model decides which pages and which slot belong to which sequence, and says
//! so in each pass's [`Batch`].

mod batch;
mod copy;
mod distribution;
mod journal;
mod key_values;
mod layer;
mod pass;
mod sparse;
mod state;

use std::ops::Range;

use ferrofuse::{Array, DType, Tree, concatenate, eval, s};
use serde::{Deserialize, Serialize};

pub use self::batch::Batch;
pub(crate) use self::distribution::{Distribution, Readers};
pub(crate) use self::journal::Journal;
pub use self::key_values::{CacheType, KeyValues};
pub use self::layer::LayerCache;
pub use self::pass::Pass;
pub use self::state::LayerState;
use crate::Result;

/// How much a [`Cache`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheSize {
    /// The pages of keys and values, which all sequences share.
    pub pages: usize,
    /// The same for sliding-window layers. If these are fewer, each pass needs a [`Batch::window_page_table`].
    pub window_pages: usize,
    /// The tokens in a page.
    pub page_size: usize,
    /// The recurrent states, one for each sequence. Only hybrid models use them.
    pub slots: usize,
}

impl CacheSize {
    /// A cache with `pages` pages of `page_size` tokens in every layer, and `slots` recurrent states.
    pub fn new(pages: usize, page_size: usize, slots: usize) -> CacheSize {
        CacheSize { pages, window_pages: pages, page_size, slots }
    }

    fn pages_in(&self, pool: Pool) -> usize {
        match pool {
            Pool::Full => self.pages,
            Pool::Window => self.window_pages,
        }
    }
}

/// A pool of pages: the layers that share one page table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Pool {
    Full,
    Window,
}

/// The memory of all layers. As the state of a compiled step it is written in place.
#[derive(Clone, Tree)]
pub struct Cache {
    layers: Vec<Layer>,
    #[tree(skip)]
    size: CacheSize,
    /// Placeholders for the layers that other ranks keep, with their indices.
    #[tree(skip)]
    remote_layers: Vec<(usize, Layer)>,
}

#[derive(Clone, Default, Tree)]
struct Layer {
    /// Each `[pages, heads, page_size, size]`.
    paged: Option<KeyValues>,
    /// A convolution's ring buffer, `[slots, taps, channels]`, where position `p` has row `p % taps`.
    ring: Option<Array>,
    /// `[slots, heads, key_size, value_size]`.
    recurrent: Option<Array>,
}

impl Cache {
    /// An empty cache on the current device.
    pub(crate) fn of(states: &[LayerState], dtype: DType, cache_type: CacheType, size: CacheSize) -> Cache {
        let slots = |shape: &[usize], dtype| Array::zeros([&[size.slots], shape].concat(), dtype);
        let layer = |state: &LayerState| Layer {
            paged: state.attention.map(|state| KeyValues::paged(state, dtype, cache_type, size)),
            ring: state.convolution.map(|shape| slots(&shape, if state.convolves_in_f32 { DType::F32 } else { dtype })),
            recurrent: state.delta_rule.map(|shape| slots(&shape, DType::F32)),
        };
        Cache { layers: states.iter().map(layer).collect(), size, remote_layers: Vec::new() }
    }

    /// How much it holds.
    pub fn size(&self) -> CacheSize {
        self.size
    }

    /// Adds pages until every layer has `pages`, keeping what the present ones hold.
    pub fn grow(&mut self, pages: usize) -> Result<()> {
        [Pool::Full, Pool::Window].into_iter().try_for_each(|pool| self.grow_pool(pool, pages))
    }

    pub(crate) fn grow_pool(&mut self, pool: Pool, pages: usize) -> Result<()> {
        if pages <= self.size.pages_in(pool) {
            return Ok(());
        }
        let more = pages - self.size.pages_in(pool);
        // One array at a time, so that only one is ever held twice.
        for array in self.paged_arrays(pool) {
            let added = [more, array.dim(1), array.dim(2), array.dim(3)];
            let grown = concatenate(&[&*array, &array.device().scope(|| Array::zeros(&added, array.dtype()))], 0);
            eval(&grown)?;
            *array = grown;
        }
        match pool {
            Pool::Full => self.size.pages = pages,
            Pool::Window => self.size.window_pages = pages,
        }
        Ok(())
    }

    /// Zeroes the recurrent state in some slots, as a new sequence needs. Pages need no clearing.
    pub fn clear_slots(&mut self, cleared: Range<usize>) {
        for slots in self.slot_arrays() {
            *slots = slots.slice_update(s![cleared.clone()], 0);
        }
    }

    /// The bytes of the largest paged array, which [`Cache::grow`] briefly holds twice.
    pub(crate) fn largest_paged_bytes(&self) -> usize {
        let paged = self.layers.iter().filter_map(|layer| layer.paged.as_ref());
        paged.flat_map(KeyValues::both).map(Array::nbytes).max().unwrap_or(0)
    }

    fn paged_arrays(&mut self, pool: Pool) -> impl Iterator<Item = &mut Array> {
        let paged = self.layers.iter_mut().filter_map(|layer| layer.paged.as_mut());
        paged.filter(move |paged| paged.pool == Some(pool)).flat_map(KeyValues::arrays_mut)
    }

    fn slot_arrays(&mut self) -> impl Iterator<Item = &mut Array> {
        self.layers.iter_mut().flat_map(|layer| layer.ring.iter_mut().chain(&mut layer.recurrent))
    }
}
