//! A request on its way through the engine: its tokens, its place in the cache, and its penalties and logit biases.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use super::masks::Masks;
use super::pages::{Scope, Sharing};
use super::{Logprobs, Output, Request};
use crate::session::PAGE_SIZE;
use crate::{FinishReason, Model, Result, sampling};

/// Where a running sequence lies.
pub(super) struct Place {
    pub lane: usize,
    pub pages: Vec<usize>,
    /// The tokens that have gone into a pass.
    pub length: usize,
    /// The lengths at which its recurrent state is to be kept.
    pub branches: Vec<usize>,
    /// Whether one of its passes gave a result that is not finite.
    pub has_overflowed: bool,
}

/// A change to one logit: the repetition penalty's factor, and then a sum.
#[derive(Clone, Copy)]
pub(super) struct Adjustment {
    pub factor: f32,
    pub shift: f32,
}

pub(super) const NO_ADJUSTMENT: Adjustment = Adjustment { factor: 1.0, shift: 0.0 };

pub(super) struct Sequence {
    /// Its prompt has moved to `tokens`, and its grammar to `masks`.
    pub request: Request,
    pub masks: Masks,
    /// The same for the sequences that were added together.
    pub group: u64,
    /// How many of its group are ahead of it and have not ended. A lower rank has the first claim to a place.
    pub rank: usize,
    /// The prompt, and the reply as far as the host has read it.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    pub sharing: Sharing,
    /// The tokens that are chosen on the device, or about to be, and not yet in `tokens`.
    pub unread: usize,
    pub place: Option<Place>,
    /// Known once it has first been given a place.
    pub cached_tokens: Option<usize>,
    pub adjustments: BTreeMap<u32, Adjustment>,
    /// How often the reply holds each token, if that is penalised.
    counts: BTreeMap<u32, usize>,
    /// The length at which it ends.
    limit: usize,
}

impl Sequence {
    pub fn new(mut request: Request, masks: Masks, model: &Model, context: usize) -> Sequence {
        let tokens = std::mem::take(&mut request.prompt);
        let length_class = model.decoder().length_class(tokens.len());
        let scope = Scope { salt: request.cache_salt.as_str().into(), length_class };
        let partial_from = request.branches.iter().max().map_or(tokens.len(), |&last| last.min(tokens.len()));
        // A draw depends on the seed and the length alone, so recomputing a sequence does not change its reply.
        request.sampling.seed.get_or_insert_with(|| RandomState::new().hash_one(0));
        let biases = request.logit_bias.iter().map(|(&token, &shift)| (token, Adjustment { shift, ..NO_ADJUSTMENT }));
        let mut adjustments: BTreeMap<_, _> = biases.collect();
        let factor = request.sampling.repetition_penalty;
        if factor != 1.0 {
            tokens.iter().for_each(|&token| adjustments.entry(token).or_insert(NO_ADJUSTMENT).factor = factor);
        }
        Sequence {
            limit: tokens.len().saturating_add(request.max_tokens.unwrap_or(context)).min(context),
            request,
            masks,
            group: 0,
            rank: 0,
            prompt_length: tokens.len(),
            sharing: Sharing { scope, partial_from },
            tokens,
            unread: 0,
            place: None,
            cached_tokens: None,
            adjustments,
            counts: BTreeMap::new(),
        }
    }

    /// Its length with the unread tokens.
    pub fn length(&self) -> usize {
        self.tokens.len() + self.unread
    }

    /// How many tokens must go into passes before the next can be chosen: none if it waits or has all of its own.
    pub fn backlog(&self) -> usize {
        let goes_on = self.length() < self.limit && !self.masks.would_be_late(self.unread);
        self.place.as_ref().filter(|_| goes_on).map_or(0, |place| self.length() - place.length)
    }

    /// Whether it is past its prompt, and one more token in a pass gives it the next.
    pub fn is_decoding(&self) -> bool {
        self.backlog() == 1 && self.length() > self.prompt_length
    }

    /// Whether it is still reading its prompt, and will soon have cached more of `other` than the first `cached` tokens.
    pub fn leads(&self, other: &Sequence, cached: usize) -> bool {
        let Some(Place { length, .. }) = self.place else { return false };
        // Only lengths that can be reused count, or the wait would tell what the prefix does not.
        let ends = [(length + 1).next_multiple_of(PAGE_SIZE), self.sharing.partial_from, self.prompt_length];
        let next = ends.into_iter().filter(|&end| end > length && end <= self.prompt_length).min();
        let is_shared = |end: usize| end > cached && other.tokens.starts_with(&self.tokens[..end]);
        self.sharing.scope == other.sharing.scope && next.is_some_and(is_shared)
    }

    /// Takes the first unread token.
    pub fn accept(&mut self, token: u32, logprobs: Option<Logprobs>) -> Result<Output> {
        self.tokens.push(token);
        self.unread -= 1;
        sampling::check_token(token)?;
        self.penalise(token);
        let finish_reason = match self.request.end_tokens.contains(&token) {
            true => Some(FinishReason::Stop),
            false => (self.tokens.len() == self.limit).then_some(FinishReason::Length),
        };
        if finish_reason.is_none() {
            self.masks.advance(token)?;
        }
        let logprobs = logprobs.zip(self.request.logprobs).map(|(mut logprobs, count)| {
            logprobs.top.truncate(count);
            logprobs
        });
        Ok(Output { token, logprobs, finish_reason, cached_tokens: self.cached_tokens.unwrap_or(0) })
    }

    fn penalise(&mut self, token: u32) {
        let Request { sampling, frequency_penalty, presence_penalty, logit_bias, .. } = &self.request;
        if sampling.repetition_penalty == 1.0 && *frequency_penalty == 0.0 && *presence_penalty == 0.0 {
            return;
        }
        let count = self.counts.entry(token).or_insert(0);
        *count += 1;
        let shift = logit_bias.get(&token).unwrap_or(&0.0) - presence_penalty - frequency_penalty * *count as f32;
        self.adjustments.insert(token, Adjustment { factor: sampling.repetition_penalty, shift });
    }
}
