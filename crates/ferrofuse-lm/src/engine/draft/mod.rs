//! Speculative decoding's proposals: drafts of each sequence's next tokens, which one forward pass then verifies.

mod acceptance;
pub(super) mod head;
mod lookup;
mod model;

use ferrofuse_nn::{Module, Weight};

use self::acceptance::AcceptanceRate;
use self::lookup::Lookup;
pub use self::model::DraftModel;
use super::Engine;
use super::budget::Budget;
use super::policy::Policy;
use super::sequence::Sequence;
use crate::model::Model;
use crate::ranks::Ranks;
use crate::{DraftKind, Error, Result, Sampling};

/// A token is drafted only if its estimated chance of acceptance is at least this.
const MIN_ACCEPTANCE: f32 = 0.4;
/// The same for a mixture of experts, where each verified token reads its own experts and so costs more.
const MIN_ACCEPTANCE_WITH_EXPERTS: f32 = 0.6;
/// The MTP head's drafts are short, since each token reads the LM head and builds on the one before.
const LONGEST_HEAD_DRAFT: usize = 3;

/// The source of drafts for speculative decoding. Drafts change a token only where logits tie within rounding.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Draft {
    /// No speculation: each step gives a reply one token.
    #[default]
    None,
    /// The multi-token prediction head if the model was loaded with one, and else lookup.
    Auto,
    /// N-gram lookup: the tokens that followed an earlier occurrence of the last ones, in the prompt or the reply.
    Lookup,
    /// The model's multi-token prediction head. It must be loaded, by [`LoadOptions::draft`](crate::LoadOptions).
    Head,
    /// A smaller draft model.
    Model(DraftModel),
}

/// A sequence's state of speculative decoding.
#[derive(Default)]
pub(super) struct Speculation {
    /// The draft for the step that is being scheduled.
    pub draft: Vec<u32>,
    pub acceptance: AcceptanceRate,
    lookup: Lookup,
}

pub(super) struct Proposer {
    policy: Policy,
    vocabulary: usize,
    source: Source,
    min_acceptance: f32,
    /// Overrides the adaptive depth of every draft. Shorter proposals are padded to it.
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
    /// Whether it drafts with this model's MTP head.
    pub(super) fn uses_head(&self, model: &Model) -> bool {
        matches!(self, Draft::Auto | Draft::Head) && model.config.wants_mtp_head()
    }
}

impl Proposer {
    /// `None` if nothing is to be drafted.
    pub fn new(draft: &Draft, model: &Model, budget: Budget) -> Result<Option<Proposer>> {
        let policy = Policy::of(model.device());
        let source = match draft {
            Draft::None => return Ok(None),
            Draft::Auto if model.ranks.is_some() => return Ok(None),
            _ if model.ranks.is_some() => return Err(Error::Unsupported(Ranks::NO_DRAFTS.to_owned())),
            _ if draft.uses_head(model) => Source::Head,
            Draft::Auto | Draft::Lookup => Source::Lookup,
            Draft::Head => return Err(Error::Invalid("the model was loaded without its head for drafts".to_owned())),
            Draft::Model(small) => {
                Source::Model(Box::new(small.engine(budget.max_sequences.min(policy.max_verified_tokens / 2))?))
            }
        };
        let has_experts = model.decoder().find::<Weight>().iter().any(|(_, weight)| weight.shape().len() > 2);
        let min_acceptance = if has_experts { MIN_ACCEPTANCE_WITH_EXPERTS } else { MIN_ACCEPTANCE };
        Ok(Some(Proposer { policy, vocabulary: model.vocabulary(), source, min_acceptance, fixed_depth: None }))
    }

    pub fn uses_head(&self) -> bool {
        matches!(self.source, Source::Head)
    }

    /// See [`Round::candidates`](super::round::Round). A fixed depth is used with synthetic tokens, which are treated
    /// as common ones.
    pub fn candidates(&self, model: &Model, sequences: &[&Sequence]) -> Option<usize> {
        self.uses_head().then(|| head::candidates(model, if self.fixed_depth.is_some() { &[] } else { sequences }))
    }

    /// See [`Engine::warm_up`].
    pub fn warm_up(&mut self, defaults: &[Sampling]) -> Result<()> {
        if let Source::Model(engine) = &mut self.source { engine.warm_up(defaults) } else { Ok(()) }
    }

    /// Whether any sequence of a decode batch would get a draft, judging by the tokens that the host has read.
    pub fn has_proposal(&self, decodes: Vec<&mut Sequence>) -> bool {
        let always_proposes = !matches!(self.source, Source::Lookup) || self.fixed_depth.is_some();
        let has_proposal = |(sequence, depth)| depth > 0 && (always_proposes || !look_up(sequence, 1).is_empty());
        self.depths(decodes).into_iter().any(has_proposal)
    }

    /// Proposes a draft for each sequence of a decode batch. None may have tokens in flight.
    pub fn propose(&mut self, decodes: Vec<&mut Sequence>) -> Result<()> {
        let mut wanted = self.depths(decodes);
        let drafts = match &mut self.source {
            Source::Head => vec![Vec::new(); wanted.len()],
            Source::Model(engine) => model::propose(engine, &wanted)?,
            Source::Lookup => wanted.iter_mut().map(|(sequence, depth)| look_up(sequence, *depth)).collect(),
        };
        for ((sequence, depth), draft) in wanted.into_iter().zip(drafts) {
            let is_known = |&token: &u32| (token as usize) < self.vocabulary;
            sequence.speculation.draft = draft.into_iter().take_while(is_known).collect();
            // The head overwrites these placeholders on the device.
            if self.uses_head() || self.fixed_depth.is_some() {
                sequence.speculation.draft.resize(depth, 0);
            }
        }
        Ok(())
    }

    fn depths<'a>(&self, decodes: Vec<&'a mut Sequence>) -> Vec<(&'a mut Sequence, usize)> {
        let most = longest_draft(self.policy, self.uses_head(), decodes.len());
        let with_depth = |sequence: &'a mut Sequence| {
            let acceptance = &sequence.speculation.acceptance;
            let depth = match (self.fixed_depth, acceptance.depth(most, self.min_acceptance)) {
                (Some(fixed), _) => acceptance.depth(fixed.min(most), 0.0),
                // The head runs once for each column of a row, padding included, so the padding may as well be drafted.
                (None, depth) if self.uses_head() => self.policy.verified_length(depth + 1) - 1,
                (None, depth) => depth,
            };
            // The pass gives one more token than it verifies.
            let room = sequence.tokens_left().saturating_sub(1);
            (sequence, depth.min(room))
        };
        decodes.into_iter().map(with_depth).collect()
    }
}

/// The longest draft for each sequence of a batch of this size.
pub(super) fn longest_draft(policy: Policy, uses_head: bool, decodes: usize) -> usize {
    policy.draft_depth(decodes).min(if uses_head { LONGEST_HEAD_DRAFT } else { usize::MAX })
}

fn look_up(sequence: &mut Sequence, depth: usize) -> Vec<u32> {
    sequence.speculation.lookup.propose(&sequence.tokens, depth)
}
