//! Guesses the next tokens of replies, so that one pass can verify several.

pub(super) mod head;
mod lookup;
mod model;
mod record;

use ferrofuse::Arrays;

use self::lookup::Lookup;
pub use self::model::DraftModel;
use self::record::Record;
use super::Engine;
use super::budget::Budget;
use super::policy::Policy;
use super::sequence::Sequence;
use crate::model::Model;
use crate::{Error, Result};

/// Where the guesses for speculative decoding come from. They change a token only where logits tie within rounding.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Draft {
    /// Each pass gives a reply one token.
    #[default]
    None,
    /// Lookup where a wrong guess costs little: on the CPU, for a model without experts or recurrent state.
    Auto,
    /// What followed the last tokens earlier in the prompt or the reply.
    Lookup,
    /// What the model's multi-token prediction head gives. It needs [`LoadOptions::draft_head`](crate::LoadOptions).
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
}

enum Source {
    Lookup,
    Head,
    Model(Box<Engine>),
}

impl Drafter {
    /// `None` if nothing is to be drafted.
    pub fn new(draft: &Draft, model: &Model, budget: Budget) -> Result<Option<Drafter>> {
        let policy = Policy::of(model.device());
        // Each token that is verified reads its own experts, whose matrices are stacked.
        let has_experts = || model.decoder().arrays().into_iter().any(|weights| weights.ndim() > 2);
        let source = match draft {
            Draft::None => return Ok(None),
            Draft::Auto if policy.is_accelerator || budget.is_hybrid || has_experts() => return Ok(None),
            Draft::Auto | Draft::Lookup => Source::Lookup,
            Draft::Head if model.options.draft_head => Source::Head,
            Draft::Head => return Err(Error::Invalid("the model was loaded without `draft_head`".to_owned())),
            Draft::Model(small) => Source::Model(Box::new(small.engine(budget.lanes.min(policy.verified / 2))?)),
        };
        Ok(Some(Drafter { policy, vocabulary: model.vocabulary(), source }))
    }

    /// Whether any reply of a batch would get a draft, to judge by the tokens that the host has read.
    pub fn has_guess(&self, replies: Vec<&mut Sequence>) -> bool {
        let always_guesses = !matches!(self.source, Source::Lookup);
        let has_guess = |(sequence, depth)| depth > 0 && (always_guesses || !look_up(sequence, 1).is_empty());
        self.depths(replies).into_iter().any(has_guess)
    }

    /// Gives the replies of a batch their drafts. The host must have read all of their tokens.
    pub fn propose(&mut self, replies: Vec<&mut Sequence>) -> Result<()> {
        let mut wanted = self.depths(replies);
        let drafts = match &mut self.source {
            // These only hold the place of the head's tokens.
            Source::Head => wanted.iter().map(|&(_, depth)| vec![0; depth]).collect(),
            Source::Model(engine) => model::propose(engine, &wanted)?,
            Source::Lookup => wanted.iter_mut().map(|(sequence, depth)| look_up(sequence, *depth)).collect(),
        };
        for ((sequence, _), draft) in wanted.into_iter().zip(drafts) {
            let is_known = |&token: &u32| (token as usize) < self.vocabulary;
            sequence.speculation.draft = draft.into_iter().take_while(is_known).collect();
        }
        Ok(())
    }

    fn depths<'a>(&self, replies: Vec<&'a mut Sequence>) -> Vec<(&'a mut Sequence, usize)> {
        let most = self.policy.draft_depth(replies.len());
        let with_depth = |sequence: &'a mut Sequence| {
            // The pass gives one more token than it verifies.
            let depth = sequence.speculation.record.depth(most.min(sequence.tokens_left().saturating_sub(1)));
            (sequence, depth)
        };
        replies.into_iter().map(with_depth).collect()
    }
}

fn look_up(sequence: &mut Sequence, depth: usize) -> Vec<u32> {
    sequence.speculation.lookup.propose(&sequence.tokens, depth)
}
