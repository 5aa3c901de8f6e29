//! Runs a model on a fixed batch of sequences: prefill in chunks, then decode without waiting for the host.

mod footprint;
mod layout;
mod step;

use std::collections::VecDeque;

use ferrofuse::{Array, async_eval, concatenate, s};

pub(crate) use self::footprint::{cache_bytes, growth_bytes, scratch_bytes};
pub(crate) use self::layout::{Layout, PAGE_SIZE};
use self::step::{Chunk, State, Steps};
use crate::model::check_batch;
use crate::{Error, Model, Result, Sampler, Sampling, sampling};

/// A batch of sequences that start together, with their cache and the compiled steps that advance them.
pub struct Session {
    model: Model,
    layout: Layout,
    state: State,
    steps: Steps,
    /// The tokens that the cache holds of the longest sequence, and has room for.
    length: usize,
    capacity: usize,
    /// Sampled tokens that the host has not read. The device may still be computing them.
    unread: VecDeque<Array>,
    /// How many more decode steps may run.
    steps_left: usize,
    is_first_token: bool,
}

impl Session {
    /// A session of `batch` empty sequences. Its cache grows as it is used, up to the model's context.
    pub fn new(model: &Model, batch: usize) -> Result<Session> {
        check_batch(batch)?;
        let layout = Layout::new(model, batch);
        Ok(Session {
            model: model.clone(),
            layout,
            state: model.device().scope(|| State::new(model, layout, 0)),
            steps: Steps::new(model),
            length: 0,
            capacity: 0,
            unread: VecDeque::new(),
            steps_left: 0,
            is_first_token: false,
        })
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Makes room for sequences of `tokens` now, so that the cache does not grow on the way there.
    pub fn reserve(&mut self, tokens: usize) -> Result<()> {
        if tokens > self.model.context() {
            return Err(Error::ContextFull { tokens, context: self.model.context() });
        }
        if tokens <= self.capacity {
            return Ok(());
        }
        let capacity = Layout::capacity(tokens, self.model.context());
        // The steps that were compiled for the smaller cache will not run again.
        self.steps = Steps::new(&self.model);
        self.state.cache.grow(self.layout.cache_size(capacity).pages)?;
        self.state.page_table = self.model.device().scope(|| self.layout.page_table(capacity));
        self.capacity = capacity;
        Ok(())
    }

    /// Starts each sequence afresh from its prompt. [`Session::next_tokens`] then gives up to `max_tokens` for each.
    pub fn start(&mut self, prompts: &[&[u32]], sampling: &[Sampling], max_tokens: usize) -> Result<()> {
        let longest = self.check(prompts)?;
        self.check_rows(sampling.len())?;
        self.reset();
        self.reserve(longest)?;
        self.state.set_sampler(self.model.device().scope(|| Sampler::new(sampling, self.model.vocabulary()))?);
        if max_tokens == 0 {
            return Ok(());
        }
        for (chunk, _) in chunks(self.model.clone(), self.layout, prompts, longest) {
            // Only the token after the last chunk counts.
            self.unread.clear();
            self.sample(Some(chunk))?;
        }
        self.length = longest;
        self.steps_left = (max_tokens - 1).min(self.model.context() - longest);
        Ok(())
    }

    /// The next token of each sequence; `None` after `max_tokens`, or when the context is full.
    ///
    /// It is [`Error::NotFinite`] if any sequence has such logits.
    pub fn next_tokens(&mut self) -> Result<Option<Vec<u32>>> {
        // The device runs the next step while the host reads this one. Only the first token does not wait for that.
        let wanted = if std::mem::take(&mut self.is_first_token) { 1 } else { 2 };
        while self.unread.len() < wanted && self.steps_left > 0 {
            self.reserve(self.length + 1)?;
            self.sample(None)?;
            self.length += 1;
            self.steps_left -= 1;
        }
        let Some(tokens) = self.unread.pop_front() else { return Ok(None) };
        let tokens: Vec<u32> = tokens.to_vec()?.into_iter().map(i32::cast_unsigned).collect();
        tokens.iter().copied().try_for_each(sampling::check_token)?;
        Ok(Some(tokens))
    }

    /// Appends tokens to the sequences, and returns the logits after each: `F32 [batch, tokens, vocabulary]`.
    ///
    /// Where rows differ in length, the logits of a shorter one come last, after values that mean nothing.
    pub fn logits(&mut self, rows: &[&[u32]]) -> Result<Array> {
        let longest = self.check(rows)?;
        self.reserve(self.length + longest)?;
        let mut parts = Vec::new();
        for (chunk, padding) in chunks(self.model.clone(), self.layout, rows, longest) {
            let logits = self.model.device().scope(|| self.steps.score.call(&mut self.state, &chunk));
            async_eval(&logits)?;
            parts.push(logits.slice(s![.., padding..]));
        }
        self.length += longest;
        Ok(concatenate(&parts, 1))
    }

    /// Empties the sequences. The cache keeps its size.
    pub fn reset(&mut self) {
        self.model.device().scope(|| self.state.clear());
        self.unread.clear();
        (self.length, self.steps_left, self.is_first_token) = (0, 0, true);
    }

    fn sample(&mut self, chunk: Option<Chunk>) -> Result<()> {
        let tokens = self.model.device().scope(|| self.steps.sample.call(&mut self.state, &chunk));
        async_eval(&tokens)?;
        self.unread.push_back(tokens);
        Ok(())
    }

    /// The length of the longest row, if the rows can be fed to the model.
    fn check(&self, rows: &[&[u32]]) -> Result<usize> {
        self.check_rows(rows.len())?;
        let vocabulary = self.model.vocabulary();
        if let Some(token) = rows.iter().copied().flatten().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::Invalid(format!("the token {token} is outside the vocabulary of {vocabulary}")));
        }
        let longest = rows.iter().map(|row| row.len()).max().filter(|_| rows.iter().all(|row| !row.is_empty()));
        longest.ok_or_else(|| Error::Invalid("the prompt is empty".to_owned()))
    }

    fn check_rows(&self, rows: usize) -> Result<()> {
        if rows != self.layout.batch {
            return Err(Error::Invalid(format!("{rows} rows were given to a batch of {}", self.layout.batch)));
        }
        Ok(())
    }
}

/// Cuts rows into passes, with all rows ending in the last. Each comes with the padding that its rounding adds.
fn chunks(model: Model, layout: Layout, rows: &[&[u32]], longest: usize) -> impl Iterator<Item = (Chunk, usize)> {
    (0..longest).step_by(layout.chunk).map(move |start| {
        let end = (start + layout.chunk).min(longest);
        let within = |row: &[u32], position: usize| position.saturating_sub(longest - row.len());
        let parts: Vec<&[u32]> = rows.iter().map(|row| &row[within(row, start)..within(row, end)]).collect();
        let size = layout.rounded(end - start);
        let chunk = model.device().scope(|| {
            let mut chunk = Chunk::new(&parts, size);
            let is_needed = end < longest && model.rotates_by_length();
            chunk.tokens_after = is_needed.then(|| Array::from([(longest - end) as i32]));
            chunk
        });
        (chunk, size - (end - start))
    })
}
