//! One forward pass through a model's layers, with or without a cache.

use ferrofuse::distributed::Stages;
use ferrofuse::{Array, Tree, checkpoint, concatenate, s, r#where};

use super::batch::{Segment, indices};
use super::journal::{Entry, Journal};
use super::{Batch, Cache, LayerCache, Pool};

/// What a model's forward pass gets besides its tokens: their positions, and each layer's part of the cache.
///
/// A pass may be *ragged*: `[1, tokens]`, a flat run of tokens from many sequences. So tokens may be mixed only by the
/// methods of a [`LayerCache`], and the rest of a model must treat each token independently.
pub struct Pass<'a> {
    pub(super) tokens: Array,
    positions: Array,
    /// `[batch]`, if whole sequences are padded on the right.
    lengths: Option<Array>,
    cached: Option<(Placement, &'a mut Cache)>,
    in_checkpoints: bool,
    /// An entry for each layer if the pass is tentative, and else none.
    journal: Vec<Entry>,
    /// Present while the pass is traced to be spread over ranks.
    pub(super) stages: Option<Stages>,
    /// The flat indices of the tokens whose hidden states will be read, if not all will be.
    outputs: Option<Array>,
    /// How many layers have run, in whatever order.
    layers_run: usize,
}

impl<'a> Pass<'a> {
    /// A pass over whole sequences, `[batch, tokens]`, of which nothing is kept.
    pub fn whole(tokens: &Array) -> Pass<'a> {
        let positions = indices(tokens, tokens.dim(1)).broadcast_to(tokens.shape());
        Pass {
            tokens: tokens.clone(),
            positions,
            lengths: None,
            cached: None,
            in_checkpoints: false,
            journal: Vec::new(),
            stages: None,
            outputs: None,
            layers_run: 0,
        }
    }

    /// Turns on gradient checkpointing for a pass without a cache: the backward pass recomputes each layer's
    /// activations.
    pub fn in_checkpoints(self) -> Pass<'a> {
        Pass { in_checkpoints: true, ..self }
    }

    /// A pass of an encoder over whole sequences that are padded on the right. `lengths` is `[batch]`.
    pub fn padded(tokens: &Array, lengths: &Array) -> Pass<'a> {
        Pass { lengths: Some(lengths.clone()), ..Pass::whole(tokens) }
    }

    /// A pass that adds tokens to the sequences of one or more batches. With several it is ragged, in their order.
    pub(crate) fn cached(batches: &[(&Array, &Batch)], cache: &'a mut Cache) -> Pass<'a> {
        let segments: Vec<Segment> = batches.iter().map(|(tokens, batch)| Segment::new(tokens, batch)).collect();
        // The ids of padding may lie outside the vocabulary.
        let tokens = join(segments.iter().zip(batches).map(|(segment, (tokens, _))| segment.pad_with(tokens, 0)));
        let positions = join(segments.iter().map(|segment| segment.positions.clone()));
        let placement = Placement::new(segments, cache.size.page_size);
        Pass {
            tokens,
            positions,
            lengths: None,
            cached: Some((placement, cache)),
            in_checkpoints: false,
            journal: Vec::new(),
            stages: None,
            outputs: None,
            layers_run: 0,
        }
    }

    /// The same for one batch, whose recurrent state stays as it is until [`Cache::commit`].
    pub(crate) fn tentative(tokens: &Array, batch: &Batch, cache: &'a mut Cache) -> Pass<'a> {
        Pass { journal: vec![Entry::default(); cache.layers.len()], ..Pass::cached(&[(tokens, batch)], cache) }
    }

    /// A tentative pass in which no token attends to the first of its sequence, for which an MTP head has no state.
    pub(crate) fn of_draft_head(tokens: &Array, batch: &Batch, cache: &'a mut Cache) -> Pass<'a> {
        let mut pass = Pass::tentative(tokens, batch, cache);
        if let Some((placement, _)) = &mut pass.cached {
            placement.masks_first_key = true;
        }
        pass
    }

    /// Promises that only the hidden states at these flat indices will be read: see [`LayerCache::finish`].
    /// An index that is out of range is padding.
    pub(crate) fn read_only_at(&mut self, outputs: &Array) {
        self.outputs = Some(outputs.clone());
    }

    pub(crate) fn into_journal(self) -> Journal {
        Journal(self.journal)
    }

    pub(super) fn cache(&mut self) -> Option<&mut Cache> {
        self.cached.as_mut().map(|(_, cache)| &mut **cache)
    }

    /// Whether an engine could have made it.
    pub(super) fn is_cached_or_padded(&self) -> bool {
        self.cached.is_some() || self.lengths.is_some()
    }

    /// The tokens to give the model.
    pub(crate) fn tokens(&self) -> Array {
        self.tokens.clone()
    }

    /// Each token's position in its sequence, as `I32` in the shape of the tokens.
    pub fn positions(&self) -> &Array {
        &self.positions
    }

    /// The embeddings of the tokens, `[batch, tokens, width]`, with those of any images in the place of their tokens'.
    pub fn with_images(&self, embedded: &Array) -> Array {
        let placement = self.cached.as_ref().map(|(placement, _)| placement);
        let Some(placement) = placement.filter(|all| all.segments.iter().any(|one| one.batch.embeddings.is_some()))
        else {
            return embedded.clone();
        };
        placement.by_segment([embedded], |segment, [text]| match &segment.batch.embeddings {
            Some((is_image, embeddings)) => r#where(is_image, embeddings, text),
            None => text,
        })
    }

    /// Runs one layer on its input. `index` is its index among the model's [`LayerState`](super::LayerState)s.
    pub fn layer<I, O: Tree>(&mut self, index: usize, input: &I, layer: impl Fn(&I, &mut LayerCache) -> O) -> O {
        if let Some(stages) = &mut self.stages {
            stages.enter(1 + index);
        }
        let (positions, lengths) = (&self.positions, self.lengths.as_ref());
        let uncached = |input: &I| {
            let (placement, kept, journal, outputs) = (None, None, None, None);
            layer(input, &mut LayerCache { positions, lengths, placement, kept, journal, outputs })
        };
        match &mut self.cached {
            Some((placement, cache)) => {
                self.layers_run += 1;
                let outputs = self.outputs.as_ref().filter(|_| self.layers_run == cache.layers.len());
                let (placement, kept) = (Some(&*placement), cache.layers.get_mut(index));
                let journal = self.journal.get_mut(index);
                layer(input, &mut LayerCache { positions, lengths, placement, kept, journal, outputs })
            }
            None if self.in_checkpoints => checkpoint(uncached)(input),
            None => uncached(input),
        }
    }
}

/// Where the tokens of a pass are written in the cache, which vLLM calls the slot mapping. All layers share it, and its
/// arrays have the shape of the tokens.
pub(super) struct Placement {
    segments: Vec<Segment>,
    /// The page that each token is written to, in each pool. That of padding is out of bounds, so its write is dropped.
    full_pages: Array,
    window_pages: Array,
    /// The offset within that page.
    offsets: Array,
    /// The sequence length that scales each token's RoPE, if the batches give the lengths of their prompts.
    pub rotation_lengths: Option<Array>,
    /// The batches' rotary shifts, `[batch, tokens, 1 or 3]`, if any has them.
    pub rotary_shifts: Option<Array>,
    /// Whether attention leaves out each sequence's first key.
    pub masks_first_key: bool,
}

impl Placement {
    pub fn new(segments: Vec<Segment>, page_size: usize) -> Placement {
        let entries = |segment: &Segment| segment.positions.floor_divide(page_size);
        let pages = |pool| {
            let of = |segment: &Segment| segment.batch.table(pool).take_along_axis(&entries(segment), 1);
            join(segments.iter().map(|segment| segment.pad_with(&of(segment), i32::MAX)))
        };
        let rotation_lengths = |segment: &Segment| {
            Some((&segment.positions + 1).maximum(segment.batch.prompt_lengths.as_ref()?.expand_dims(1)))
        };
        let axes = segments.iter().filter_map(|segment| Some(segment.batch.rotary_shifts.as_ref()?.dim(2))).max();
        let shifts = |segment: &Segment, axes: usize| {
            let shifts = segment.batch.rotary_shifts.clone();
            let shifts = shifts.unwrap_or_else(|| segment.positions.zeros_like().expand_dims(2));
            shifts.broadcast_to([segment.positions.shape(), &[axes]].concat())
        };
        Placement {
            rotary_shifts: axes.map(|axes| join(segments.iter().map(|segment| shifts(segment, axes)))),
            full_pages: pages(Pool::Full),
            window_pages: pages(Pool::Window),
            offsets: join(segments.iter().map(|segment| &segment.positions - entries(segment) * page_size)),
            rotation_lengths: segments.iter().map(rotation_lengths).collect::<Option<Vec<_>>>().map(join),
            segments,
            masks_first_key: false,
        }
    }

    /// Writes `[batch, heads, tokens, size]` into an array of pages.
    pub fn write(&self, pool: Pool, array: &mut Array, new: &Array) {
        let pages = if pool == Pool::Window { &self.window_pages } else { &self.full_pages };
        let per_token = |index: &Array| index.expand_dims(1).expand_dims(3);
        *array = array.put([0, 2], &[&per_token(pages), &per_token(&self.offsets)], new);
    }

    /// Applies `op` to each segment's own `[batch, tokens, ..]` part of some arrays, and joins the results.
    pub fn by_segment<const N: usize>(
        &self,
        arrays: [&Array; N],
        mut op: impl FnMut(&Segment, [Array; N]) -> Array,
    ) -> Array {
        self.join_segments(|segment, part_of| op(segment, arrays.map(part_of)))
    }

    /// The same where `op` is given a function that takes the segment's part of any array.
    pub fn join_segments(&self, mut op: impl FnMut(&Segment, &dyn Fn(&Array) -> Array) -> Array) -> Array {
        if let [segment] = &self.segments[..] {
            return op(segment, &Array::clone);
        }
        let mut end = 0;
        join(self.segments.iter().map(|segment| {
            let run = end..end + segment.positions.size();
            end = run.end;
            let part = |x: &Array| x.slice(s![.., run.clone()]).reshape(with_leading(segment.positions.shape(), x));
            op(segment, &part)
        }))
    }
}

/// The `[batch, tokens, ..]` of one segment as it is, or those of several as one flat run.
fn join(parts: impl IntoIterator<Item = Array>) -> Array {
    join_slice(&parts.into_iter().collect::<Vec<_>>())
}

fn join_slice(parts: &[Array]) -> Array {
    if let [part] = parts {
        return part.clone();
    }
    let flat = |part: &Array| part.reshape(with_leading(&[1, part.dim(0) * part.dim(1)], part));
    concatenate(&parts.iter().map(flat).collect::<Vec<_>>(), 1)
}

/// The shape of `x` with other sizes for its first two axes.
fn with_leading(leading: &[usize], x: &Array) -> Vec<usize> {
    leading.iter().chain(x.shape().iter().skip(2)).copied().collect()
}
