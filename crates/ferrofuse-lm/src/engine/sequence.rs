//! A request on its way through the engine: its tokens, its place in the cache, and its penalties and logit biases.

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

/// Where a running sequence lies.
pub(super) struct Place {
    pub lane: usize,
    pub pages: Vec<usize>,
    /// Which of those have a page beside them that it holds in the layers with a window.
    pub window: Range<usize>,
    /// The tokens that have gone into a pass.
    pub length: usize,
    /// The lengths at which later prompts may resume, for which its recurrent state and its window are kept.
    pub branches: Vec<usize>,
    /// Whether one of its passes gave a result that is not finite.
    pub has_overflowed: bool,
}

/// A change to one logit: the repetition penalty's factor, and then a sum.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Adjustment {
    pub factor: f32,
    pub shift: f32,
}

pub(super) const NO_ADJUSTMENT: Adjustment = Adjustment { factor: 1.0, shift: 0.0 };

/// How often a token is among those that the penalties see.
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
    pub readout: Readout,
    pub speculation: Speculation,
    /// The positions whose hidden states the readout still needs.
    pub unreported: Range<usize>,
    /// Whether it keeps its place when its reply ends or overflows, as in a session.
    pub stays: bool,
    pub adjustments: BTreeMap<u32, Adjustment>,
    /// Empty without a penalty.
    counts: BTreeMap<u32, Count>,
    /// The length at which it ends.
    limit: usize,
}

impl Sequence {
    pub fn new(mut request: Request, masks: Masks, model: &Model, context: usize) -> Sequence {
        let (readout, unreported) = Readout::of(&request);
        let mut tokens = std::mem::take(&mut request.prompt);
        let length_class = model.decoder().length_class(tokens.len());
        let scope = Scope { salt: request.cache_salt.as_str().into(), length_class };
        let partial_from = request.branches.iter().max().map_or(tokens.len(), |&last| last.min(tokens.len()));
        // A draw depends on the seed and the length alone, so recomputing a sequence does not change its reply.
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
            rank: 0,
            prompt_length: tokens.len(),
            sharing: Sharing { scope, partial_from },
            tokens,
            unread: 0,
            place: None,
            cached_tokens: None,
            readout,
            speculation: Speculation::default(),
            unreported,
            stays: false,
            adjustments: BTreeMap::new(),
            counts,
        };
        adjusted.into_iter().for_each(|token| sequence.adjust(token));
        sequence
    }

    /// Its length with the unread tokens.
    pub fn length(&self) -> usize {
        self.tokens.len() + self.unread
    }

    /// How many more tokens it may get after the unread ones.
    pub fn tokens_left(&self) -> usize {
        self.limit.saturating_sub(self.length())
    }

    /// The tokens that have gone into a pass since it got its place.
    pub fn cached_length(&self) -> usize {
        self.place.as_ref().map_or(0, |place| place.length)
    }

    /// How many tokens must go into passes before its next output: none if it waits or has all of its own.
    pub fn backlog(&self) -> usize {
        let is_due = self.length() < self.limit || self.length() == self.prompt_length;
        let goes_on = is_due && !self.masks.would_be_late(self.unread);
        self.place.as_ref().filter(|_| goes_on).map_or(0, |place| self.length() - place.length)
    }

    /// What follows when so many more tokens have been read.
    pub fn after(&self, count: usize) -> Then {
        match count == self.backlog() {
            true if self.length() < self.limit => Then::Choose,
            true if !self.stays => Then::Finish,
            _ => Then::Read,
        }
    }

    /// Whether its tokens can be chosen with no word from the host between them.
    pub fn is_self_contained(&self) -> bool {
        let Request { sampling, frequency_penalty, presence_penalty, penalty_window, logit_bias, .. } = &self.request;
        let shifts = *frequency_penalty != 0.0 || *presence_penalty != 0.0 || !logit_bias.is_empty();
        let forgets = sampling.repetition_penalty != 1.0 && penalty_window.is_some_and(|window| window < self.limit);
        !shifts && !forgets && !self.is_too_short() && !self.masks.has_grammar()
    }

    /// Whether the device cannot tell by itself how the next so many tokens change the way in which they are chosen.
    pub fn needs_host_within(&self, count: usize) -> bool {
        let (Request { penalty_window, min_tokens, .. }, end) = (&self.request, self.tokens.len() + count);
        let forgets = self.has_penalty() && penalty_window.is_some_and(|window| window < end);
        let may_soon_end = self.is_too_short() && end - self.prompt_length > *min_tokens;
        forgets || may_soon_end || self.masks.has_grammar()
    }

    pub fn has_penalty(&self) -> bool {
        let Request { sampling, frequency_penalty, presence_penalty, .. } = &self.request;
        sampling.repetition_penalty != 1.0 || *frequency_penalty != 0.0 || *presence_penalty != 0.0
    }

    /// The distinct tokens of its reply that the penalties see.
    pub fn replied(&self) -> impl Iterator<Item = u32> {
        self.counts.iter().filter(|(_, count)| count.in_reply > 0).map(|(&token, _)| token)
    }

    /// Makes it a prompt of what the cache holds and some more tokens, and asks for their logits.
    pub fn append(&mut self, tokens: &[u32]) {
        self.tokens.truncate(self.cached_length());
        self.unreported = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        (self.prompt_length, self.limit) = (self.tokens.len(), self.tokens.len());
        self.readout = Readout::Logits(Vec::new());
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
        self.speculation.record.note_token();
        sampling::check_token(token).map_err(|error| self.images.failure.take().unwrap_or(error))?;
        self.penalise(token);
        let finish_reason = match self.request.end_tokens.contains(&token) {
            true => Some(FinishReason::Stop),
            false => (self.tokens.len() == self.limit).then_some(FinishReason::Length),
        };
        if finish_reason.is_none() {
            self.masks.advance(token)?;
        }
        self.output(token, logprobs.zip(self.request.logprobs).map(|(all, top)| all.keeping(top)), finish_reason)
    }

    /// The output of a request that allows no token, once its prompt has been read.
    pub fn finish(&mut self) -> Result<Output> {
        if self.place.as_ref().is_some_and(|place| place.has_overflowed) {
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
        match adjustment == NO_ADJUSTMENT {
            true => self.adjustments.remove(&token),
            false => self.adjustments.insert(token, adjustment),
        };
    }
}
