//! The passes that a session compiles, and the state on the device that they update.

use ferrofuse::{Array, Arrays, CompiledStateful, DType, Tree, compile_stateful, s};

use super::layout::Layout;
use crate::{Batch, Cache, Model, Sampler};

/// Fills a pass up to its size. It is no token, so the repetition penalty ignores it.
const PADDING: i32 = i32::MAX;

type Pass<Input> = Box<dyn Fn(&mut State, &Input) -> Array + Send + Sync>;

/// [`State::sample`] and [`State::score`], compiled for each size of chunk as it comes.
pub(super) struct Steps {
    pub sample: CompiledStateful<Pass<Option<Chunk>>, Array>,
    pub score: CompiledStateful<Pass<Chunk>, Array>,
}

impl Steps {
    pub fn new(model: &Model) -> Steps {
        let (sampled, scored) = (model.clone(), model.clone());
        let sample: Pass<Option<Chunk>> = Box::new(move |state, chunk| state.sample(&sampled, chunk.as_ref()));
        let score: Pass<Chunk> = Box::new(move |state, chunk| state.score(&scored, chunk));
        Steps { sample: compile_stateful(sample), score: compile_stateful(score) }
    }
}

/// Everything that a decode step reads and writes, so that the host has nothing to send between steps.
#[derive(Clone, Tree)]
pub(super) struct State {
    pub cache: Cache,
    pub page_table: Array,
    /// `[batch]`: the tokens in the cache.
    lengths: Array,
    /// `[batch, 1]`: the tokens that were sampled last.
    sampled: Array,
    pub sampler: Sampler,
}

/// Tokens from the host.
#[derive(Clone, Tree)]
pub(super) struct Chunk {
    /// `[batch, size]`.
    tokens: Array,
    /// As [`Batch::counts`].
    counts: Option<Array>,
    /// `[1]`: how many tokens of the prompts come in later chunks, if the rotation depends on that.
    pub tokens_after: Option<Array>,
}

impl Chunk {
    /// A pass of `size` tokens, with each row's padding before its tokens.
    pub fn new(rows: &[&[u32]], size: usize) -> Chunk {
        let padded = |row: &&[u32]| {
            let tokens = row.iter().map(|&token| token as i32);
            std::iter::repeat_n(PADDING, size - row.len()).chain(tokens).collect::<Vec<_>>()
        };
        let counts: Vec<i32> = rows.iter().map(|row| row.len() as i32).collect();
        let is_decode = size == 1 && counts.iter().all(|&count| count == 1);
        Chunk {
            tokens: Array::from_slice(&rows.iter().flat_map(padded).collect::<Vec<_>>(), &[rows.len(), size]),
            counts: (!is_decode).then(|| Array::from_slice(&counts, &[rows.len()])),
            tokens_after: None,
        }
    }
}

impl State {
    /// Empty sequences with room for `capacity` tokens each, on the current device.
    pub fn new(model: &Model, layout: Layout, capacity: usize) -> State {
        State {
            cache: Cache::new(model, layout.cache_size(capacity)),
            page_table: layout.page_table(capacity),
            lengths: Array::zeros(&[layout.batch], DType::I32),
            sampled: Array::zeros(&[layout.batch, 1], DType::I32),
            sampler: Sampler::default(),
        }
    }

    /// Empties the sequences, in place: a compiled step replays only while its state stays where it is.
    pub fn clear(&mut self) {
        self.cache.clear_slots(0..self.lengths.size());
        self.lengths = self.lengths.slice_update(s![..], 0);
    }

    /// Takes other settings, also in place if they have the same stages.
    pub fn set_sampler(&mut self, mut sampler: Sampler) {
        let old = std::mem::take(&mut self.sampler);
        let mut old = old.arrays().into_iter();
        sampler.visit_mut(&mut |new| {
            if let Some(old) = old.next().filter(|old| (old.shape(), old.dtype()) == (new.shape(), new.dtype())) {
                *new = old.slice_update(s![..], &*new);
            }
        });
        self.sampler = sampler;
    }

    /// Reads a chunk, or else the tokens sampled last, and samples the next: `[batch, 1]`.
    fn sample(&mut self, model: &Model, chunk: Option<&Chunk>) -> Array {
        let decode = Chunk { tokens: self.sampled.clone(), counts: None, tokens_after: None };
        let chunk = chunk.unwrap_or(&decode);
        let last = self.read(model, chunk).slice(s![.., -1]);
        self.sampler.observe(&chunk.tokens);
        self.sampled = self.sampler.sample(&model.decoder().logits(&last), &self.lengths, None);
        self.sampled.clone()
    }

    /// Reads a chunk and returns the logits after each of its tokens: `F32 [batch, size, vocabulary]`.
    fn score(&mut self, model: &Model, chunk: &Chunk) -> Array {
        model.decoder().logits(&self.read(model, chunk)).astype(DType::F32)
    }

    fn read(&mut self, model: &Model, Chunk { tokens, counts, tokens_after }: &Chunk) -> Array {
        self.lengths = counts.as_ref().map_or(&self.lengths + 1, |counts| &self.lengths + counts);
        let mut batch = Batch::new(self.lengths.clone(), self.page_table.clone());
        batch.counts = counts.clone();
        batch.prompt_lengths = tokens_after.as_ref().map(|tokens_after| &self.lengths + tokens_after);
        model.decoder().forward_cached(tokens, &batch, &mut self.cache)
    }
}
