//! What a model keeps of its sequences between passes: pages of keys and values, and slots of recurrent state.
//!
//! The cache only stores. Whoever runs the model decides which pages and which slot belong to which sequence, and says
//! so in each pass's [`Batch`].

mod copy;
mod past;

use std::ops::Range;

use ferrofuse::{Array, DType, Tree, concatenate, eval, s};

pub(crate) use self::past::{Past, Placement};
use crate::{Model, Result};

/// What one layer keeps.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LayerShape {
    /// A key and a value for each token and head. With a window, only the latest are read.
    Paged { heads: usize, head_size: usize, window: Option<usize> },
    /// For each sequence, a convolution's last input rows and the delta rule's state.
    Recurrent { taps: usize, channels: usize, state: [usize; 3] },
}

/// How much a [`Cache`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheSize {
    /// The pages of keys and values, which all sequences share.
    pub pages: usize,
    /// The tokens in a page.
    pub page_size: usize,
    /// The recurrent states, one for each sequence. Only hybrid models use them.
    pub slots: usize,
}

impl CacheSize {
    /// So many pages of `page_size` tokens, and so many slots.
    pub fn new(pages: usize, page_size: usize, slots: usize) -> CacheSize {
        CacheSize { pages, page_size, slots }
    }
}

/// The sequences of one pass, and where each lies in the cache. All arrays are `I32`.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Batch {
    /// `[batch]`: each sequence's length with this pass's tokens.
    pub lengths: Array,
    /// `[batch, pages]`: each sequence's pages, in order. Entries past its length are not used.
    pub page_table: Array,
    /// `[batch]`: how many of each row's tokens are real, if not all.
    ///
    /// The real ones come last. The padding before them changes nothing in the cache, so a count of 0 idles a row.
    pub counts: Option<Array>,
    /// `[batch]`: each sequence's recurrent slot. Without it row `i` has slot `i`, which spares copying the states.
    pub slots: Option<Array>,
    /// `[batch]`: the length of each sequence's whole prompt, if a pass may end elsewhere.
    ///
    /// Dynamic NTK and LongRoPE then rotate a prompt by its length, and each later token by its own position, however
    /// they are cut into passes. Without it they go by the last position of the pass.
    pub prompt_lengths: Option<Array>,
}

impl Batch {
    /// A batch without padding, in which row `i` has slot `i`.
    pub fn new(lengths: Array, page_table: Array) -> Batch {
        Batch { lengths, page_table, counts: None, slots: None, prompt_lengths: None }
    }
}

/// The memory of all layers. As the state of a compiled step it is written in place.
#[derive(Clone, Tree)]
pub struct Cache {
    layers: Vec<Layer>,
    #[tree(skip)]
    size: CacheSize,
}

#[derive(Clone, Tree)]
enum Layer {
    /// Each `[pages, heads, page_size, head_size]`.
    Paged { keys: Array, values: Array },
    /// `[slots, taps, channels]`, where position `p` has row `p % taps`, and `[slots, heads, key_size, value_size]`.
    Recurrent { ring: Array, state: Array },
}

impl Cache {
    /// An empty cache on the model's device. It takes memory when it is first evaluated or used.
    pub fn new(model: &Model, size: CacheSize) -> Cache {
        let layer = |shape| match shape {
            LayerShape::Paged { heads, head_size, .. } => {
                let pages = || Array::zeros(&[size.pages, heads, size.page_size, head_size], model.dtype());
                Layer::Paged { keys: pages(), values: pages() }
            }
            LayerShape::Recurrent { taps, channels, state: [heads, keys, values] } => Layer::Recurrent {
                ring: Array::zeros(&[size.slots, taps, channels], model.dtype()),
                state: Array::zeros(&[size.slots, heads, keys, values], DType::F32),
            },
        };
        let layers = model.device().scope(|| model.decoder().cache_shapes().into_iter().map(layer).collect());
        Cache { layers, size }
    }

    /// How much it holds.
    pub fn size(&self) -> CacheSize {
        self.size
    }

    /// Adds pages until there are `pages`, keeping what the present ones hold.
    pub fn grow(&mut self, pages: usize) -> Result<()> {
        if pages <= self.size.pages {
            return Ok(());
        }
        for layer in &mut self.layers {
            let Layer::Paged { keys, values } = layer else { continue };
            // One array at a time, so that only one is ever held twice.
            for pool in [keys, values] {
                let added = [pages - pool.dim(0), pool.dim(1), pool.dim(2), pool.dim(3)];
                let grown = concatenate(&[&*pool, &pool.device().scope(|| Array::zeros(&added, pool.dtype()))], 0);
                eval(&grown)?;
                *pool = grown;
            }
        }
        self.size.pages = pages;
        Ok(())
    }

    /// Empties recurrent slots, which a new sequence needs. Pages need no clearing.
    pub fn clear_slots(&mut self, cleared: Range<usize>) {
        for layer in &mut self.layers {
            let Layer::Recurrent { ring, state } = layer else { continue };
            for slots in [ring, state] {
                *slots = slots.slice_update(s![cleared.clone()], 0);
            }
        }
    }

    /// The most that [`Cache::grow`] holds besides the grown cache.
    pub(crate) fn largest_pool_bytes(&self) -> usize {
        let bytes = |layer: &Layer| if let Layer::Paged { keys, .. } = layer { keys.nbytes() } else { 0 };
        self.layers.iter().map(bytes).max().unwrap_or(0)
    }

    /// Each layer's view of the cache for one pass.
    pub(crate) fn pasts<'a>(&'a mut self, placement: &'a Placement) -> impl Iterator<Item = Past<'a>> {
        self.layers.iter_mut().map(|layer| Past::stored(placement, layer))
    }
}
