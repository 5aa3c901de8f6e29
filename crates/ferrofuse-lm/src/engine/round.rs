//! A round of speculative decoding as one compiled function: the MTP head's proposals, the pass that verifies the
//! drafts, the sampling after each drafted token, and the commit of the accepted ones.

use ferrofuse::{Array, CompiledStateful, DType, Tree, compile_stateful, concatenate, shape, r#where};

use super::draft::head;
use super::packing::SegmentInput;
use super::runner::DeviceState;
use super::sample::{Adjustments, BatchSampling, MIN_ADJUSTMENTS, NO_TOKEN, Sampled, token_lists};
use super::sequence::Sequence;
use crate::cache::{Batch, Journal, Pass};
use crate::model::Model;

/// End tokens are padded to at least this many, so that most requests share their compiled rounds.
const MIN_END_TOKENS: usize = 8;

type Compiled<I, O> = CompiledStateful<Box<dyn Fn(&mut DeviceState, &I) -> O + Send + Sync>, O>;

/// The inputs of a round.
#[derive(Clone, Tree)]
pub(super) struct Round {
    /// Each sequence's last token and its draft, padded on the left.
    pub segment: SegmentInput,
    /// Set if the MTP head is to fill in the drafts: how many tokens, from the start of the vocabulary, it chooses
    /// among.
    #[tree(setting)]
    pub candidates: Option<usize>,
    /// The sampling of each sequence's next token.
    pub sampling: BatchSampling,
    /// Absent if any sequence needs the host between tokens.
    pub rules: Option<AcceptanceRules>,
}

/// What the device needs to sample after each drafted token, and to decide how many are accepted.
#[derive(Clone, Tree)]
pub(super) struct AcceptanceRules {
    /// `[rows, count]`.
    end_tokens: Array,
    penalties: Option<Penalties>,
}

/// Each is `[rows, 1]`, except `replied`, which lists the distinct tokens of each reply so far.
#[derive(Clone, Tree)]
struct Penalties {
    repetition: Array,
    presence: Array,
    frequency: Array,
    replied: Array,
}

/// The result of a round.
#[derive(Clone, Tree)]
pub(super) struct Verified {
    /// `[rows, length]`: the tokens that were verified.
    pub tokens: Array,
    /// `[rows]`: whether a row's hidden states are finite. Unless all are, nothing is committed.
    pub is_finite: Array,
    pub outcome: Outcome,
}

/// What follows each of the `rows * length` tokens.
#[derive(Clone, Tree)]
pub(super) enum Outcome {
    Sampled(Sampled),
    /// The host samples from these logits, and then commits the journal.
    Logits(Array, Journal),
}

/// The compiled passes.
pub(super) struct Verifier {
    pub round: Compiled<Round, Verified>,
    /// Its last input is how many of each row's tokens were rejected.
    pub commit: Compiled<(SegmentInput, Journal, Array), ()>,
}

impl Verifier {
    pub fn new(model: &Model) -> Verifier {
        let model = model.clone();
        let round = move |memory: &mut DeviceState, round: &Round| round.run(&model, memory);
        let commit = |memory: &mut DeviceState, (segment, journal, rejected): &(SegmentInput, Journal, Array)| {
            memory.cache.commit(journal, &segment.tokens, &segment.batch, rejected);
        };
        Verifier { round: compile_stateful(Box::new(round)), commit: compile_stateful(Box::new(commit)) }
    }
}

impl Round {
    fn run(&self, model: &Model, DeviceState { cache, .. }: &mut DeviceState) -> Verified {
        let SegmentInput { tokens, batch } = &self.segment;
        let counts = batch.counts.as_ref().expect("drafts are packed with their counts");
        let tokens = match self.candidates {
            Some(candidates) => head::propose(model, cache, &self.segment, counts, candidates, self.sampling.clone()),
            None => tokens.clone(),
        };
        let mut pass = Pass::tentative(&tokens, batch, cache);
        let hidden = model.decoder().run(&pass.tokens(), &mut pass);
        let (journal, logits) = (pass.into_journal(), model.decoder().logits(&hidden.flatten_axes(0, 1)));
        let first = (tokens.dim(1) as i32 - counts).expand_dims(1);
        let is_padding = Array::arange(tokens.dim(1)).less(&first);
        let is_finite = (hidden.isfinite().all(-1) | is_padding).all(-1);

        let Some(rules) = &self.rules else {
            return Verified { tokens, is_finite, outcome: Outcome::Logits(logits, journal) };
        };
        let sampled = rules.sample(&self.sampling, &logits, &tokens, &first, batch);
        let rejected = rules.rejected(&sampled.tokens.reshape(tokens.shape()), &tokens, &first);
        cache.commit(&journal, &tokens, batch, &r#where(&is_finite.all(..), rejected, counts));
        Verified { tokens, is_finite, outcome: Outcome::Sampled(sampled) }
    }
}

impl AcceptanceRules {
    /// `sequences` has one for each row, padding included.
    pub fn new(sequences: &[&Sequence]) -> AcceptanceRules {
        let column = |setting: fn(&Sequence) -> f32| {
            let values: Vec<f32> = sequences.iter().map(|sequence| setting(sequence)).collect();
            Array::from_slice(&values, &[values.len(), 1])
        };
        let penalties = sequences.iter().any(|sequence| sequence.has_penalty()).then(|| Penalties {
            repetition: column(|sequence| sequence.request.sampling.repetition_penalty),
            presence: column(|sequence| sequence.request.presence_penalty),
            frequency: column(|sequence| sequence.request.frequency_penalty),
            replied: token_lists(sequences.iter().map(|sequence| sequence.replied().collect()), MIN_ADJUSTMENTS),
        });
        let end_tokens = sequences.iter().map(|sequence| sequence.request.end_tokens.clone());
        AcceptanceRules { end_tokens: token_lists(end_tokens, MIN_END_TOKENS), penalties }
    }

    /// Placeholders with every stage, for measuring a round's memory.
    pub fn blank(rows: usize) -> AcceptanceRules {
        let [repetition, presence, frequency] = [(); 3].map(|()| Array::zeros(&[rows, 1], DType::F32));
        let [end_tokens, replied] =
            [MIN_END_TOKENS, MIN_ADJUSTMENTS].map(|count| Array::zeros(&[rows, count], DType::I32));
        AcceptanceRules { end_tokens, penalties: Some(Penalties { repetition, presence, frequency, replied }) }
    }

    /// Samples after each token exactly as a plain decode step would. `first` is the column of each row's first real
    /// token.
    fn sample(
        &self,
        sampling: &BatchSampling,
        logits: &Array,
        tokens: &Array,
        first: &Array,
        batch: &Batch,
    ) -> Sampled {
        let (length, columns) = (tokens.dim(1), Array::arange(tokens.dim(1)));
        let for_each_token = |of_rows: &Array| of_rows.repeat(length, 0);
        let mut sampling = sampling.map_arrays(for_each_token);
        if let Some(penalties) = &self.penalties {
            let is_drafted = columns.greater(first.expand_dims(2)) & columns.less_equal(columns.expand_dims(1));
            let drafted = r#where(&is_drafted, tokens.expand_dims(1), NO_TOKEN).reshape(shape![-1, length]);
            let penalties = penalties.map_arrays(for_each_token);
            sampling.adjustments = Some(penalties.adjust(sampling.adjustments.take(), &drafted));
        }
        let lengths = batch.lengths.expand_dims(1) - (length - 1) + columns;
        sampling.sample(logits, &lengths.maximum(1).reshape(&[-1]))
    }

    /// How many tokens at the end of each row are rejected: those from the first mismatch on, or after an end token.
    fn rejected(&self, sampled: &Array, tokens: &Array, first: &Array) -> Array {
        let (last, columns) = (tokens.dim(1) as i32 - 1, Array::arange(tokens.dim(1)));
        let is_wrong = sampled.not_equal(tokens.take(&(&columns + 1), 1));
        let is_end = sampled.expand_dims(2).equal(self.end_tokens.expand_dims(1)).any(-1);
        last - r#where(&((is_wrong | is_end) & columns.greater_equal(first)), columns, last).min(-1)
    }
}

impl Penalties {
    /// The [`BatchSampling::adjustments`] after each reply has been extended by its tokens in `drafted`, `[rows, count]`.
    fn adjust(&self, before: Option<Adjustments>, drafted: &Array) -> Adjustments {
        let matches = |tokens: &Array| drafted.expand_dims(2).equal(tokens.expand_dims(1));
        let (repeats, columns) = (matches(drafted), Array::arange(drafted.dim(1)));
        let is_repeat = (&repeats & columns.less(columns.expand_dims(1))).any(-1);
        let tokens = r#where(&is_repeat, NO_TOKEN, drafted);
        let factors = self.repetition.broadcast_to(drafted.shape());
        let presence = r#where(&matches(&self.replied).any(-1), 0.0, &self.presence);
        let shifts = -presence - &self.frequency * repeats.astype(DType::F32).sum(-1);

        let Some(old) = before else { return Adjustments { tokens, factors, shifts } };
        let is_replaced = matches(&old.tokens);
        let shifts = r#where(&is_replaced, old.shifts.expand_dims(1), 0.0).sum(-1) + shifts;
        let old_tokens = r#where(&is_replaced.any(1), NO_TOKEN, old.tokens);
        let join = |old: Array, new: Array| concatenate(&[old, new], 1);
        Adjustments {
            tokens: join(old_tokens, tokens),
            factors: join(old.factors, factors),
            shifts: join(old.shifts, shifts),
        }
    }
}
