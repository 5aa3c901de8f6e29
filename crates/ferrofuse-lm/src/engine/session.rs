//! Static batching: sequences that start together and advance in lockstep, on an engine that runs nothing else.

use std::collections::VecDeque;

use ferrofuse::{Array, DType, concatenate, stack};

use super::budget::{Budget, PAGE_SIZE};
use super::masks::Masks;
use super::request::{Output, Request, RequestId, check_tokens};
use super::sequence::Sequence;
use super::{Draft, Engine, EngineStats};
use crate::load_options::check_batch;
use crate::model::Model;
use crate::sampling::Sampling;
use crate::{Error, PlacedImage, Result, vision};

/// A batch of sequences that start together. It has no prefix cache, and takes no more memory than [`Model::plan`]
/// says.
pub struct Session {
    engine: Engine,
    /// Empty until the sequences have tokens.
    ids: Vec<RequestId>,
    /// For each of `ids`, the outputs that the engine has produced and the caller has not yet taken.
    outputs: Vec<VecDeque<Result<Output>>>,
    tokens_left: usize,
    /// The images of each sequence that starts next.
    images: Vec<Vec<PlacedImage>>,
    /// The penalty window of the sequences that start next.
    pub(crate) penalty_window: Option<usize>,
}

impl Session {
    /// A session of `batch` empty sequences. Its cache grows as it is used, up to the model's context.
    pub fn new(model: &Model, batch: usize) -> Result<Session> {
        check_batch(batch)?;
        let mut engine = Engine::with_budget(model, Budget::exact(model, batch, model.context()))?;
        // No other thread competes for the CPU to consume these tokens.
        engine.runs_ahead = true;
        Ok(Session {
            engine,
            ids: Vec::new(),
            outputs: (0..batch).map(|_| VecDeque::new()).collect(),
            tokens_left: 0,
            images: Vec::new(),
            penalty_window: None,
        })
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.engine.model
    }

    /// Turns speculative decoding on or off. The plan covers only the kind that the model was loaded for.
    ///
    /// The sequences may then be several tokens ahead of those that were returned.
    pub fn set_draft(&mut self, draft: &Draft) -> Result<()> {
        self.engine.set_draft(draft)
    }

    /// Makes every draft `depth` tokens long, as far as the batch size allows, however few are accepted.
    ///
    /// It serves to time a round with random weights, and holds until the next [`Session::set_draft`].
    pub fn fix_draft_depth(&mut self, depth: usize) {
        self.engine.fix_draft_depth(Some(depth));
    }

    /// Gives the images in each row of the next [`Session::start`], or of the first [`Session::logits`] after a reset.
    pub fn set_images(&mut self, images: Vec<Vec<PlacedImage>>) {
        self.images = images;
    }

    /// The engine's counters.
    pub fn stats(&self) -> EngineStats {
        self.engine.stats()
    }

    /// Makes room for sequences of `tokens` now, so that the cache does not grow on the way there.
    pub fn reserve(&mut self, tokens: usize) -> Result<()> {
        if tokens > self.model().context() {
            return Err(Error::ContextFull { tokens, context: self.model().context() });
        }
        let ranks = self.model().ranks.clone();
        let _lock = ranks.as_ref().map(|ranks| ranks.lock());
        self.engine.runner.reserve(self.engine.budget.max_sequences * tokens.div_ceil(PAGE_SIZE))
    }

    /// Starts each sequence afresh from its prompt. [`Session::next_tokens`] then gives up to `max_tokens` for each.
    pub fn start(&mut self, prompts: &[&[u32]], sampling: &[Sampling], max_tokens: usize) -> Result<()> {
        let (images, longest) = (std::mem::take(&mut self.images), self.check(prompts)?);
        self.check_rows(sampling.len())?;
        sampling.iter().try_for_each(Sampling::check)?;
        self.reset();
        self.reserve(longest)?;
        // The last token never goes through the model, so it needs no room in the cache.
        let tokens_left = max_tokens.min(self.model().context() - longest + 1);
        if tokens_left == 0 {
            return Ok(());
        }
        let (max_tokens, penalty_window) = (Some(tokens_left), self.penalty_window);
        let request = |(prompt, sampling): (&&[u32], &Sampling)| Request {
            sampling: sampling.clone(),
            max_tokens,
            penalty_window,
            ..Request::new(prompt.to_vec())
        };
        self.add(prompts.iter().zip(sampling).map(request), images)?;
        self.tokens_left = tokens_left;
        self.prefill()
    }

    /// The next token of each sequence; `None` after `max_tokens`, or when the context is full.
    ///
    /// It is [`Error::NotFinite`] if any sequence has such logits.
    pub fn next_tokens(&mut self) -> Result<Option<Vec<u32>>> {
        if self.tokens_left == 0 {
            return Ok(None);
        }
        while self.outputs.iter().any(VecDeque::is_empty) {
            self.step()?;
        }
        self.engine.scheduler.pauses_decodes = false;
        self.tokens_left -= 1;
        let next: Vec<_> = self.outputs.iter_mut().filter_map(VecDeque::pop_front).collect();
        next.into_iter().map(|output| Ok(output?.token)).collect::<Result<_>>().map(Some)
    }

    /// Appends tokens to the sequences, and returns the logits after each: `F32 [batch, tokens, vocabulary]`.
    ///
    /// Where rows differ in length, the logits of a shorter one come last, after values that mean nothing.
    pub fn logits(&mut self, rows: &[&[u32]]) -> Result<Array> {
        let (images, longest) = (std::mem::take(&mut self.images), self.check(rows)?);
        let computed = |&id: &RequestId| self.engine.scheduler.get(id).map_or(0, Sequence::cached_length);
        self.reserve(self.ids.iter().map(computed).max().unwrap_or(0) + longest)?;
        if self.ids.is_empty() {
            self.add(rows.iter().map(|row| Request::new(row.to_vec())), images)?;
        } else if images.iter().any(|images| !images.is_empty()) {
            return Err(Error::Invalid("images can only be in a sequence's first tokens".to_owned()));
        }
        self.engine.collect()?;
        self.outputs.iter_mut().for_each(VecDeque::clear);
        self.tokens_left = 0;
        self.ids.iter().zip(rows).for_each(|(&id, row)| self.engine.scheduler.append(id, row));
        self.prefill()?;
        self.engine.collect()?;

        let device = self.model().device().clone();
        let padded = |&id: &RequestId| {
            let logits = self.engine.scheduler.get_mut(id)?.readout.take_logits()?;
            Some(concatenate(&[Array::zeros(&[longest - logits.dim(0), logits.dim(1)], DType::F32), logits], 0))
        };
        Ok(device.scope(|| stack(&self.ids.iter().filter_map(padded).collect::<Vec<_>>(), 0)))
    }

    /// Empties the sequences. The cache keeps its size.
    pub fn reset(&mut self) {
        // In reverse, so that each row gets the same slot again.
        self.ids.drain(..).rev().for_each(|id| self.engine.cancel(id));
        self.engine.in_flight.clear();
        self.outputs.iter_mut().for_each(VecDeque::clear);
        self.tokens_left = 0;
    }

    fn add(&mut self, requests: impl Iterator<Item = Request>, images: Vec<Vec<PlacedImage>>) -> Result<()> {
        let mut images = images.into_iter();
        let sequence = |request: Request| {
            let request = Request { images: images.next().unwrap_or_default(), ..request };
            vision::check_places(&request.images, request.prompt.len())?;
            let mut sequence = Sequence::new(request, Masks::none(), self.model(), usize::MAX);
            sequence.stays_allocated = true;
            Ok(sequence)
        };
        let sequences = requests.map(sequence).collect::<Result<_>>()?;
        self.ids = self.engine.scheduler.add_group(sequences);
        Ok(())
    }

    /// Queues the prefill of all prompts. Decoding is paused until the first tokens have been returned.
    fn prefill(&mut self) -> Result<()> {
        self.engine.scheduler.pauses_decodes = true;
        while self.engine.scheduler.has_prompts_to_prefill() {
            self.step()?;
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        for (id, output) in self.engine.step()? {
            let row = self.ids.binary_search(&id).expect("the engine runs only these sequences");
            self.outputs[row].push_back(output);
        }
        Ok(())
    }

    /// The length of the longest row, if the rows can be fed to the model.
    fn check(&self, rows: &[&[u32]]) -> Result<usize> {
        self.model().check_generates()?;
        self.check_rows(rows.len())?;
        rows.iter().try_for_each(|row| check_tokens(row, self.model().vocabulary()))?;
        Ok(rows.iter().map(|row| row.len()).max().unwrap_or(0))
    }

    fn check_rows(&self, rows: usize) -> Result<()> {
        let batch = self.engine.budget.max_sequences;
        if rows != batch {
            return Err(Error::Invalid(format!("{rows} rows were given to a batch of {batch}")));
        }
        Ok(())
    }
}
