//! Guesses the next tokens of replies, so that one pass can verify several.

pub(super) mod head;
mod lookup;
mod model;
mod record;

use ferrofuse_nn::{Module, Weight};

use self::lookup::Lookup;
pub use self::model::DraftModel;
use self::record::Record;
use super::Engine;
use super::budget::Budget;
use super::policy::Policy;
use super::sequence::Sequence;
use crate::model::Model;
use crate::ranks::Ranks;
use crate::{DraftKind, Error, Result, Sampling};

/// A token is drafted if it is at least so likely to be accepted.
const WORTHWHILE: f32 = 0.4;
/// The same where each token that is verified reads its own experts.
const WORTHWHILE_WITH_EXPERTS: f32 = 0.6;
/// Each of the head's guesses reads the output layer, and builds on the one before.
const LONGEST_HEAD_DRAFT: usize = 3;

/// Where the guesses for speculative decoding come from. They change a token only where logits tie within rounding.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Draft {
    /// Each pass gives a reply one token.
    #[default]
    None,
    /// The head if the model was loaded with one, and else lookup.
    Auto,
    /// What followed the last tokens earlier in the prompt or the reply.
    Lookup,
    /// What the model's multi-token prediction head gives. It needs [`LoadOptions::draft`](crate::LoadOptions).
    Head,
    /// What a smaller model would write.
    Model(DraftModel),
}

/// A sequence's part in speculation.
#[derive(Default)]
pub(super) struct Speculation {
    /// The guess for the step that is being planned.
    pub draft: Vec<u32>,
    pub record: Record,
    lookup: Lookup,
}

pub(super) struct Drafter {
    policy: Policy,
    vocabulary: usize,
    source: Source,
    worthwhile: f32,
    /// The depth of every draft, whatever became of the earlier ones. A source's shorter guesses are padded.
    pub fixed_depth: Option<usize>,
}

enum Source {
    Lookup,
    Head,
    Model(Box<Engine>),
}

impl From<DraftKind> for Draft {
    fn from(kind: DraftKind) -> Draft {
        match kind {
            DraftKind::None => Draft::None,
            DraftKind::Auto => Draft::Auto,
            DraftKind::Lookup => Draft::Lookup,
            DraftKind::Head => Draft::Head,
        }
    }
}

impl Draft {
    /// Whether it takes the head of a model.
    pub(super) fn uses_head(&self, model: &Model) -> bool {
        matches!(self, Draft::Auto | Draft::Head) && model.config.wants_mtp_head()
    }
}

impl Drafter {
    /// `None` if nothing is to be drafted.
    pub fn new(draft: &Draft, model: &Model, budget: Budget) -> Result<Option<Drafter>> {
        let policy = Policy::of(model.device());
        let source = match draft {
            Draft::None => return Ok(None),
            Draft::Auto if model.ranks.is_some() => return Ok(None),
            _ if model.ranks.is_some() => return Err(Error::Unsupported(Ranks::NO_DRAFTS.to_owned())),
            _ if draft.uses_head(model) => Source::Head,
            Draft::Auto | Draft::Lookup => Source::Lookup,
            Draft::Head => return Err(Error::Invalid("the model was loaded without its head for drafts".to_owned())),
            Draft::Model(small) => Source::Model(Box::new(small.engine(budget.lanes.min(policy.verified / 2))?)),
        };
        let has_experts = model.decoder().find::<Weight>().iter().any(|(_, weight)| weight.shape().len() > 2);
        let worthwhile = if has_experts { WORTHWHILE_WITH_EXPERTS } else { WORTHWHILE };
        Ok(Some(Drafter { policy, vocabulary: model.vocabulary(), source, worthwhile, fixed_depth: None }))
    }

    pub fn uses_head(&self) -> bool {
        matches!(self.source, Source::Head)
    }

    /// See [`Round::candidates`](super::round::Round). A fixed depth goes with made-up tokens, which stand for usual text.
    pub fn candidates(&self, model: &Model, sequences: &[&Sequence]) -> Option<usize> {
        self.uses_head().then(|| head::candidates(model, if self.fixed_depth.is_some() { &[] } else { sequences }))
    }

    /// See [`Engine::warm_up`].
    pub fn warm_up(&mut self, defaults: &[Sampling]) -> Result<()> {
        if let Source::Model(engine) = &mut self.source { engine.warm_up(defaults) } else { Ok(()) }
    }

    /// Whether any reply of a batch would get a draft, to judge by the tokens that the host has read.
    pub fn has_guess(&self, replies: Vec<&mut Sequence>) -> bool {
        let always_guesses = !matches!(self.source, Source::Lookup) || self.fixed_depth.is_some();
        let has_guess = |(sequence, depth)| depth > 0 && (always_guesses || !look_up(sequence, 1).is_empty());
        self.depths(replies).into_iter().any(has_guess)
    }

    /// Gives the replies of a batch their drafts. The host must have read all of their tokens.
    pub fn propose(&mut self, replies: Vec<&mut Sequence>) -> Result<()> {
        let mut wanted = self.depths(replies);
        let drafts = match &mut self.source {
            Source::Head => vec![Vec::new(); wanted.len()],
            Source::Model(engine) => model::propose(engine, &wanted)?,
            Source::Lookup => wanted.iter_mut().map(|(sequence, depth)| look_up(sequence, *depth)).collect(),
        };
        for ((sequence, depth), draft) in wanted.into_iter().zip(drafts) {
            let is_known = |&token: &u32| (token as usize) < self.vocabulary;
            sequence.speculation.draft = draft.into_iter().take_while(is_known).collect();
            // The head's tokens take these places on the device.
            if self.uses_head() || self.fixed_depth.is_some() {
                sequence.speculation.draft.resize(depth, 0);
            }
        }
        Ok(())
    }

    fn depths<'a>(&self, replies: Vec<&'a mut Sequence>) -> Vec<(&'a mut Sequence, usize)> {
        let most = longest_draft(self.policy, self.uses_head(), replies.len());
        let with_depth = |sequence: &'a mut Sequence| {
            let record = &sequence.speculation.record;
            let depth = match (self.fixed_depth, record.depth(most, self.worthwhile)) {
                (Some(fixed), _) => record.depth(fixed.min(most), 0.0),
                // The head takes a step for each place in a row, padding included.
                (None, depth) if self.uses_head() => self.policy.verified_length(depth + 1) - 1,
                (None, depth) => depth,
            };
            // The pass gives one more token than it verifies.
            let room = sequence.tokens_left().saturating_sub(1);
            (sequence, depth.min(room))
        };
        replies.into_iter().map(with_depth).collect()
    }
}

/// The most tokens that are drafted for each of so many replies.
pub(super) fn longest_draft(policy: Policy, uses_head: bool, replies: usize) -> usize {
    policy.draft_depth(replies).min(if uses_head { LONGEST_HEAD_DRAFT } else { usize::MAX })
}

fn look_up(sequence: &mut Sequence, depth: usize) -> Vec<u32> {
    sequence.speculation.lookup.propose(&sequence.tokens, depth)
}
