//! A request's state inside the engine: its tokens, its slot and pages, and its penalties and logit biases.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::budget::PAGE_SIZE;
use super::draft::Speculation;
use super::images::Images;
use super::masks::Masks;
use super::pages::{Scope, Sharing};
use super::readout::Readout;
use super::request::{Logprobs, Output, Request};
use super::work::Then;
use crate::model::Model;
use crate::{Error, FinishReason, Result, sampling};

/// Added to the logit of an end token that comes too early. It is finite, in case a grammar allows nothing else.
const TOO_EARLY: f32 = -1e30;

/// What a running sequence holds of the cache.
pub(super) struct Allocation {
    pub slot: usize,
    pub pages: Vec<usize>,
    /// The range of `pages` for which it also holds pages in the sliding-window pool.
    pub window: Range<usize>,
    /// The tokens that are computed, or that queued passes will compute.
    pub length: usize,
    /// The branch points, at which its recurrent state and its sliding window are cached for later prompts.
    pub branches: Vec<usize>,
    /// Whether one of its passes gave a result that is not finite.
    pub has_overflowed: bool,
}

/// A change to one logit: first the repetition penalty's factor, then an additive shift.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Adjustment {
    pub factor: f32,
    pub shift: f32,
}

pub(super) const NO_ADJUSTMENT: Adjustment = Adjustment { factor: 1.0, shift: 0.0 };

/// How often a token occurs within the penalty window.
#[derive(Clone, Copy, Default)]
struct Count {
    in_prompt: usize,
    in_reply: usize,
}

pub(super) struct Sequence {
    /// Its prompt has moved to `tokens`, its images to `images`, and its grammar to `masks`.
    pub request: Request,
    pub images: Images,
    pub masks: Masks,
    /// The same for the sequences that were added together.
    pub group: u64,
    /// How many unfinished sequences of its group are ahead of it. Lower values are admitted first and preempted last.
    pub priority: usize,
    /// The prompt, and the reply as far as the host has read it.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    pub sharing: Sharing,
    /// How many tokens are sampled on the device, or scheduled to be, and not yet in `tokens`.
    pub in_flight: usize,
    pub allocation: Option<Allocation>,
    /// The length of its cached prefix when it was first admitted.
    pub cached_tokens: Option<usize>,
    pub readout: Readout,
    pub speculation: Speculation,
    /// The positions whose hidden states the readout still needs.
    pub readout_left: Range<usize>,
    /// Whether it stays allocated when its reply ends or overflows, as in a [`Session`](super::Session).
    pub stays_allocated: bool,
    pub adjustments: BTreeMap<u32, Adjustment>,
    /// Empty without a penalty.
    counts: BTreeMap<u32, Count>,
    /// The length at which it ends.
    limit: usize,
}

impl Sequence {
    pub fn new(mut request: Request, masks: Masks, model: &Model, context: usize) -> Sequence {
        let (readout, readout_left) = Readout::of(&request);
        let mut tokens = std::mem::take(&mut request.prompt);
        let length_class = model.decoder().length_class(tokens.len());
        let scope = Scope { salt: request.cache_salt.as_str().into(), length_class };
        let partial_from = request.branches.iter().max().map_or(tokens.len(), |&last| last.min(tokens.len()));
        // Sampling depends only on the seed and the position, so recomputing a preempted sequence does not change its
        // reply.
        request.sampling.seed.get_or_insert_with(|| RandomState::new().hash_one(0));
        let mut counts = BTreeMap::<u32, Count>::new();
        if request.sampling.repetition_penalty != 1.0 {
            let seen = tokens.iter().rev().take(request.penalty_window.unwrap_or(usize::MAX));
            seen.for_each(|&token| counts.entry(token).or_default().in_prompt += 1);
        }
        let adjusted: Vec<u32> =
            counts.keys().chain(request.logit_bias.keys()).chain(&request.end_tokens).copied().collect();
        let mut sequence = Sequence {
            limit: tokens.len().saturating_add(request.max_tokens.unwrap_or(context)).min(context),
            images: Images::new(std::mem::take(&mut request.images), &mut tokens),
            request,
            masks,
            group: 0,
            priority: 0,
            prompt_length: tokens.len(),
            sharing: Sharing { scope, partial_from },
            tokens,
            in_flight: 0,
            allocation: None,
            cached_tokens: None,
            readout,
            speculation: Speculation::default(),
            readout_left,
            stays_allocated: false,
            adjustments: BTreeMap::new(),
            counts,
        };
        adjusted.into_iter().for_each(|token| sequence.adjust(token));
        sequence
    }

    /// Its length, including the tokens in flight.
    pub fn length(&self) -> usize {
        self.tokens.len() + self.in_flight
    }

    /// How many more tokens it may generate after those in flight.
    pub fn tokens_left(&self) -> usize {
        self.limit.saturating_sub(self.length())
    }

    /// How many of its tokens are computed or queued; 0 while it waits.
    pub fn cached_length(&self) -> usize {
        self.allocation.as_ref().map_or(0, |allocation| allocation.length)
    }

    /// How many tokens must be computed before its next output. It is 0 if the sequence waits or has reached its limit.
    pub fn backlog(&self) -> usize {
        let is_due = self.length() < self.limit || self.length() == self.prompt_length;
        let goes_on = is_due && !self.masks.would_be_late(self.in_flight);
        match &self.allocation {
            Some(allocation) if goes_on => self.length() - allocation.length,
            _ => 0,
        }
    }

    /// What follows once `count` more tokens are computed.
    pub fn after(&self, count: usize) -> Then {
        match count == self.backlog() {
            true if self.length() < self.limit => Then::Sample,
            true if !self.stays_allocated => Then::Finish,
            _ => Then::Continue,
        }
    }

    /// Whether the device can sample its tokens with no input from the host between them.
    pub fn is_self_contained(&self) -> bool {
        let Request { sampling, frequency_penalty, presence_penalty, penalty_window, logit_bias, .. } = &self.request;
        let shifts = *frequency_penalty != 0.0 || *presence_penalty != 0.0 || !logit_bias.is_empty();
        let window_slides =
            sampling.repetition_penalty != 1.0 && penalty_window.is_some_and(|window| window < self.limit);
        !shifts && !window_slides && !self.is_too_short() && !self.masks.has_grammar()
    }

    /// Whether sampling its next `count` tokens needs the host between them, even in a round of speculation.
    pub fn needs_host_within(&self, count: usize) -> bool {
        let (Request { penalty_window, min_tokens, .. }, end) = (&self.request, self.tokens.len() + count);
        let window_slides = self.has_penalty() && penalty_window.is_some_and(|window| window < end);
        let may_soon_end = self.is_too_short() && end - self.prompt_length > *min_tokens;
        window_slides || may_soon_end || self.masks.has_grammar()
    }

    pub fn has_penalty(&self) -> bool {
        let Request { sampling, frequency_penalty, presence_penalty, .. } = &self.request;
        sampling.repetition_penalty != 1.0 || *frequency_penalty != 0.0 || *presence_penalty != 0.0
    }

    /// The distinct tokens of its reply that the penalties see.
    pub fn replied(&self) -> impl Iterator<Item = u32> {
        self.counts.iter().filter(|(_, count)| count.in_reply > 0).map(|(&token, _)| token)
    }

    /// Turns it into a prompt of its computed tokens followed by `tokens`, and asks for the logits of those.
    pub fn append(&mut self, tokens: &[u32]) {
        self.tokens.truncate(self.cached_length());
        self.readout_left = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        (self.prompt_length, self.limit) = (self.tokens.len(), self.tokens.len());
        self.readout = Readout::Logits(Vec::new());
    }

    /// Whether it is past its prompt, with exactly one token to compute before the next is sampled.
    pub fn is_decoding(&self) -> bool {
        self.backlog() == 1 && self.length() > self.prompt_length
    }

    /// Whether it is still prefilling, and will soon have cached a longer prefix of `other` than `cached` tokens.
    pub fn leads(&self, other: &Sequence, cached: usize) -> bool {
        let Some(Allocation { length, .. }) = self.allocation else { return false };
        // Only reusable lengths count, or the wait would leak what the count of cached tokens hides.
        let ends = [(length + 1).next_multiple_of(PAGE_SIZE), self.sharing.partial_from, self.prompt_length];
        let next = ends.into_iter().filter(|&end| end > length && end <= self.prompt_length).min();
        let is_shared = |end: usize| end > cached && other.tokens.starts_with(&self.tokens[..end]);
        self.sharing.scope == other.sharing.scope && next.is_some_and(is_shared)
    }

    /// Appends the oldest token in flight, which the host has now read.
    pub fn append_token(&mut self, token: u32, logprobs: Option<Logprobs>) -> Result<Output> {
        self.tokens.push(token);
        self.in_flight -= 1;
        self.speculation.acceptance.note_token();
        sampling::check_token(token).map_err(|error| self.images.failure.take().unwrap_or(error))?;
        self.penalise(token);
        let finish_reason = if self.request.end_tokens.contains(&token) {
            Some(FinishReason::Stop)
        } else {
            (self.tokens.len() == self.limit).then_some(FinishReason::Length)
        };
        if finish_reason.is_none() {
            self.masks.advance(token)?;
        }
        self.output(token, logprobs.zip(self.request.logprobs).map(|(all, top)| all.keeping(top)), finish_reason)
    }

    /// The output of a request that allows no token, once its prompt is prefilled.
    pub fn finish(&mut self) -> Result<Output> {
        if self.allocation.as_ref().is_some_and(|allocation| allocation.has_overflowed) {
            return Err(self.images.failure.take().unwrap_or(Error::NotFinite));
        }
        self.output(Output::NO_TOKEN, None, Some(FinishReason::Length))
    }

    fn output(
        &mut self,
        token: u32,
        logprobs: Option<Logprobs>,
        finish_reason: Option<FinishReason>,
    ) -> Result<Output> {
        let (cached_tokens, prompt_logprobs, embedding) = (self.cached_tokens.unwrap_or(0), Vec::new(), Vec::new());
        let mut output = Output { token, logprobs, finish_reason, cached_tokens, prompt_logprobs, embedding };
        std::mem::take(&mut self.readout).finish(&mut output)?;
        Ok(output)
    }

    fn is_too_short(&self) -> bool {
        self.tokens.len() - self.prompt_length < self.request.min_tokens
    }

    fn penalise(&mut self, token: u32) {
        if self.has_penalty() {
            self.counts.entry(token).or_default().in_reply += 1;
            self.adjust(token);
            if let Some(position) =
                self.request.penalty_window.and_then(|window| (self.tokens.len() - 1).checked_sub(window))
            {
                self.forget(position);
            }
        }
        if self.tokens.len() - self.prompt_length == self.request.min_tokens {
            self.request.end_tokens.clone().into_iter().for_each(|token| self.adjust(token));
        }
    }

    /// Takes the token that has left the window out of the penalties.
    fn forget(&mut self, position: usize) {
        let token = self.tokens[position];
        let Count { in_prompt, in_reply } = self.counts.entry(token).or_default();
        let count = if position < self.prompt_length { in_prompt } else { in_reply };
        // The prompt is counted only for a repetition penalty.
        *count = count.saturating_sub(1);
        self.adjust(token);
    }

    /// Brings a token's adjustment up to date with the reply.
    fn adjust(&mut self, token: u32) {
        let Request { sampling, frequency_penalty, presence_penalty, logit_bias, end_tokens, .. } = &self.request;
        let Count { in_prompt, in_reply } = self.counts.get(&token).copied().unwrap_or_default();
        let factor = if in_prompt + in_reply > 0 { sampling.repetition_penalty } else { 1.0 };
        let mut adjustment = Adjustment { factor, shift: logit_bias.get(&token).copied().unwrap_or(0.0) };
        if in_reply > 0 {
            adjustment.shift = adjustment.shift - presence_penalty - frequency_penalty * in_reply as f32;
        }
        if self.is_too_short() && end_tokens.contains(&token) {
            adjustment.shift = TOO_EARLY;
        }
        if adjustment == NO_ADJUSTMENT {
            self.adjustments.remove(&token);
        } else {
            self.adjustments.insert(token, adjustment);
        }
    }
}
