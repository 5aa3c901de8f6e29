//! Readouts: what a request computes from its prompt's hidden states, such as log-probabilities, an embedding or
//! logits.
//!
//! They are computed chunk by chunk, so no temporary on the device grows with the prompt.

use std::iter::repeat;
use std::ops::Range;

use ferrofuse::{Array, Compiled, DType, async_eval, compile, concatenate, s};

use super::request::{Logprobs, Output, Pooling, Reduction, Request};
use super::sample::{Report, Sampled};
use crate::model::Model;
use crate::{Error, Result};

/// The most tokens whose logits are held at once for their log-probabilities.
const SCORED_AT_ONCE: usize = 64;

type Score = Box<dyn Fn(&(Array, Array, Report)) -> Sampled + Send + Sync>;
type Head = Box<dyn Fn(&Array) -> Array + Send + Sync>;

/// A sequence's readout so far.
#[derive(Default)]
pub(super) enum Readout {
    #[default]
    Nothing,
    /// The first field is how many of the likeliest tokens each entry lists.
    Logprobs(usize, Vec<Logprobs>),
    Embedding(Pooling, Vec<f32>),
    /// Each `F32 [tokens, vocabulary]`. They stay on the device.
    Logits(Vec<Array>),
}

/// The readout of some tokens, which the device may still be computing.
pub(super) enum Part {
    /// The second field is how many of the rows are not padding.
    Logprobs(Sampled, usize),
    Pooled(Array),
    Logits(Array),
}

/// Queues readouts on the device.
pub(super) struct ReadoutRunner {
    model: Model,
    score: Compiled<Score, Sampled>,
    head: Compiled<Head, Array>,
}

impl ReadoutRunner {
    pub fn new(model: &Model) -> ReadoutRunner {
        let logits = |model: Model| move |hidden: &Array| model.decoder().logits(hidden).astype(DType::F32);
        let scored = logits(model.clone());
        let score: Score = Box::new(move |(hidden, next, report)| Sampled::new(next.clone(), &scored(hidden), *report));
        let head: Head = Box::new(logits(model.clone()));
        ReadoutRunner { model: model.clone(), score: compile(score), head: compile(head) }
    }

    /// `hidden` is `[tokens, hidden_size]`. `next` has the target of each: the token that follows it.
    pub fn start(&self, readout: &Readout, hidden: &Array, next: &[u32]) -> Result<Vec<Part>> {
        match readout {
            Readout::Nothing => Ok(Vec::new()),
            Readout::Logprobs(top, _) => {
                let blocks = next[..hidden.dim(0)].chunks(SCORED_AT_ONCE).enumerate();
                blocks
                    .map(|(index, next)| self.score(&hidden.slice(s![index * SCORED_AT_ONCE..]), next, *top))
                    .collect()
            }
            Readout::Embedding(pooling, _) => {
                let states = self.model.decoder().last_hidden_state(hidden).astype(DType::F32);
                let pooled = if pooling.reduction == Reduction::Max { states.max(0) } else { states.sum(0) };
                async_eval(&pooled)?;
                Ok(vec![Part::Pooled(pooled)])
            }
            Readout::Logits(_) => {
                let logits = self.head.call(hidden);
                async_eval(&logits)?;
                Ok(vec![Part::Logits(logits)])
            }
        }
    }

    fn score(&self, hidden: &Array, next: &[u32], top: usize) -> Result<Part> {
        let rows = next.len().next_power_of_two();
        let padded: Vec<i32> = next.iter().map(|&token| token as i32).chain(repeat(0)).take(rows).collect();
        // Rows past the end repeat the last.
        let input =
            (hidden.take(&Array::arange(rows), 0), Array::from_slice(&padded, &[rows, 1]), Report::of(Some(top)));
        let scored = self.score.call(&input);
        async_eval(&scored)?;
        Ok(Part::Logprobs(scored, next.len()))
    }
}

impl Readout {
    /// A request's empty readout, and the positions whose hidden states it needs.
    pub fn of(request: &Request) -> (Readout, Range<usize>) {
        match (&request.pooling, request.prompt_logprobs) {
            (Some(pooling), _) => (Readout::Embedding(pooling.clone(), Vec::new()), pooling.positions.clone()),
            (None, Some(top)) => (Readout::Logprobs(top, Vec::new()), 0..request.prompt.len() - 1),
            (None, None) => (Readout::Nothing, 0..0),
        }
    }

    /// Waits for the next part.
    pub fn add(&mut self, part: Part) -> Result<()> {
        match (self, part) {
            (Readout::Logprobs(top, all), Part::Logprobs(scored, count)) => {
                let each = scored.read()?.into_iter().take(count).filter_map(|(_, logprobs)| logprobs);
                all.extend(each.map(|logprobs| logprobs.keeping(*top)));
            }
            (Readout::Embedding(_, all), Part::Pooled(part)) if all.is_empty() => *all = part.to_vec()?,
            (Readout::Embedding(Pooling { reduction, .. }, all), Part::Pooled(part)) => {
                for (all, part) in all.iter_mut().zip(part.to_vec::<f32>()?) {
                    // Unlike `max`, this keeps a NaN of the later tokens.
                    let larger = if *all > part { *all } else { part };
                    *all = if *reduction == Reduction::Max { larger } else { *all + part };
                }
            }
            (Readout::Logits(all), Part::Logits(part)) => all.push(part),
            _ => unreachable!("a part is of the kind that its readout asked for"),
        }
        Ok(())
    }

    /// Moves the readout into a request's first output.
    pub fn finish(self, output: &mut Output) -> Result<()> {
        match self {
            Readout::Logprobs(_, all) => output.prompt_logprobs = all,
            Readout::Embedding(pooling, pooled) => output.embedding = pooling.finish(pooled),
            Readout::Nothing | Readout::Logits(_) => {}
        }
        let has_nan = output.prompt_logprobs.iter().any(|logprobs| logprobs.chosen.is_nan());
        if has_nan || !output.embedding.iter().all(|x| x.is_finite()) { Err(Error::NotFinite) } else { Ok(()) }
    }

    /// Takes the logits so far, and leaves no readout.
    pub fn take_logits(&mut self) -> Option<Array> {
        let Readout::Logits(parts) = std::mem::take(self) else { return None };
        Some(concatenate(&parts, 0))
    }
}
