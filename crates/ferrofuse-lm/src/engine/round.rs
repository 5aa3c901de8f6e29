//! A round of speculation as one compiled function: the head's guesses, the pass that verifies a draft, the choice after
//! each of its tokens, and the commit of those that were right.

use ferrofuse::{Array, CompiledStateful, DType, Tree, compile_stateful, concatenate, shape, r#where};

use super::choose::{Choice, Chosen, LEAST_ADJUSTMENTS, NO_TOKEN, token_lists};
use super::draft::head;
use super::packing::Segment;
use super::runner::Memory;
use super::sequence::Sequence;
use crate::cache::{Batch, Journal, Pass};
use crate::model::Model;

/// Requests with up to so many end tokens share their compiled rounds.
const LEAST_END_TOKENS: usize = 8;

type Compiled<I, O> = CompiledStateful<Box<dyn Fn(&mut Memory, &I) -> O + Send + Sync>, O>;

/// What the device gets for a round.
#[derive(Clone, Tree)]
pub(super) struct Round {
    /// Each reply's last token and its draft, after any padding.
    pub segment: Segment,
    /// If the head is to fill in the drafts, among how many of the first tokens it guesses.
    #[tree(setting)]
    pub candidates: Option<usize>,
    /// How each reply chooses the token after its last.
    pub choice: Choice,
    /// Absent if a reply needs the host between tokens.
    pub rules: Option<Rules>,
}

/// What the device must know to choose after the tokens of a draft too.
#[derive(Clone, Tree)]
pub(super) struct Rules {
    /// `[rows, count]`.
    end_tokens: Array,
    penalties: Option<Penalties>,
}

/// Each is `[rows, 1]`, but for the tokens that each reply holds.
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
    /// `[rows, length]`: the tokens that were read.
    pub tokens: Array,
    /// `[rows]`: whether a row's hidden states are. Unless all are, nothing is committed.
    pub is_finite: Array,
    pub outcome: Outcome,
}

/// What follows each of the `rows * length` tokens.
#[derive(Clone, Tree)]
pub(super) enum Outcome {
    Chosen(Chosen),
    /// The host chooses from these, and then commits the journal.
    Logits(Array, Journal),
}

/// The compiled passes.
pub(super) struct Verifier {
    pub round: Compiled<Round, Verified>,
    /// Takes how many of each row's tokens are dropped.
    pub commit: Compiled<(Segment, Journal, Array), ()>,
}

impl Verifier {
    pub fn new(model: &Model) -> Verifier {
        let model = model.clone();
        let round = move |memory: &mut Memory, round: &Round| round.run(&model, memory);
        let commit = |memory: &mut Memory, (segment, journal, dropped): &(Segment, Journal, Array)| {
            memory.cache.commit(journal, &segment.tokens, &segment.batch, dropped);
        };
        Verifier { round: compile_stateful(Box::new(round)), commit: compile_stateful(Box::new(commit)) }
    }
}

impl Round {
    fn run(&self, model: &Model, Memory { cache, .. }: &mut Memory) -> Verified {
        let Segment { tokens, batch } = &self.segment;
        let counts = batch.counts.as_ref().expect("drafts are packed with their counts");
        let tokens = match self.candidates {
            Some(candidates) => head::guess(model, cache, &self.segment, counts, candidates, self.choice.clone()),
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
        let chosen = rules.choose(&self.choice, &logits, &tokens, &first, batch);
        let dropped = rules.dropped(&chosen.tokens.reshape(tokens.shape()), &tokens, &first);
        cache.commit(&journal, &tokens, batch, &r#where(&is_finite.all(..), dropped, counts));
        Verified { tokens, is_finite, outcome: Outcome::Chosen(chosen) }
    }
}

impl Rules {
    /// For a sequence in each row.
    pub fn new(sequences: &[&Sequence]) -> Rules {
        let column = |setting: fn(&Sequence) -> f32| {
            let values: Vec<f32> = sequences.iter().map(|sequence| setting(sequence)).collect();
            Array::from_slice(&values, &[values.len(), 1])
        };
        let penalties = sequences.iter().any(|sequence| sequence.has_penalty()).then(|| Penalties {
            repetition: column(|sequence| sequence.request.sampling.repetition_penalty),
            presence: column(|sequence| sequence.request.presence_penalty),
            frequency: column(|sequence| sequence.request.frequency_penalty),
            replied: token_lists(sequences.iter().map(|sequence| sequence.replied().collect()), LEAST_ADJUSTMENTS),
        });
        let end_tokens = sequences.iter().map(|sequence| sequence.request.end_tokens.clone());
        Rules { end_tokens: token_lists(end_tokens, LEAST_END_TOKENS), penalties }
    }

    /// Stand-ins with every stage, to measure a round by.
    pub fn blank(rows: usize) -> Rules {
        let [repetition, presence, frequency] = [(); 3].map(|()| Array::zeros(&[rows, 1], DType::F32));
        let [end_tokens, replied] =
            [LEAST_END_TOKENS, LEAST_ADJUSTMENTS].map(|count| Array::zeros(&[rows, count], DType::I32));
        Rules { end_tokens, penalties: Some(Penalties { repetition, presence, frequency, replied }) }
    }

    /// After each token, what a plain step would choose. A row's real `tokens` start at its column in `first`.
    fn choose(&self, choice: &Choice, logits: &Array, tokens: &Array, first: &Array, batch: &Batch) -> Chosen {
        let (length, columns) = (tokens.dim(1), Array::arange(tokens.dim(1)));
        let for_each_token = |of_rows: &Array| of_rows.repeat(length, 0);
        let mut choice = choice.map_arrays(for_each_token);
        if let Some(penalties) = &self.penalties {
            let is_drafted = columns.greater(first.expand_dims(2)) & columns.less_equal(columns.expand_dims(1));
            let drafted = r#where(&is_drafted, tokens.expand_dims(1), NO_TOKEN).reshape(shape![-1, length]);
            let penalties = penalties.map_arrays(for_each_token);
            choice.adjustments = Some(penalties.adjust(choice.adjustments.take(), &drafted));
        }
        let lengths = batch.lengths.expand_dims(1) - (length - 1) + columns;
        choice.make(logits, &lengths.maximum(1).reshape(&[-1]))
    }

    /// How many tokens at the end of each row come after a wrong guess, or after the end of the reply.
    fn dropped(&self, chosen: &Array, tokens: &Array, first: &Array) -> Array {
        let (last, columns) = (tokens.dim(1) as i32 - 1, Array::arange(tokens.dim(1)));
        let is_wrong = chosen.not_equal(tokens.take(&(&columns + 1), 1));
        let is_end = chosen.expand_dims(2).equal(self.end_tokens.expand_dims(1)).any(-1);
        last - r#where(&((is_wrong | is_end) & columns.greater_equal(first)), columns, last).min(-1)
    }
}

impl Penalties {
    /// The [`Choice::adjustments`] of replies that have gone on with the tokens in `drafted`, `[rows, count]`.
    fn adjust(&self, before: Option<(Array, Array, Array)>, drafted: &Array) -> (Array, Array, Array) {
        let matches = |tokens: &Array| drafted.expand_dims(2).equal(tokens.expand_dims(1));
        let (repeats, columns) = (matches(drafted), Array::arange(drafted.dim(1)));
        let is_repeat = (&repeats & columns.less(columns.expand_dims(1))).any(-1);
        let tokens = r#where(&is_repeat, NO_TOKEN, drafted);
        let factors = self.repetition.broadcast_to(drafted.shape());
        let presence = r#where(&matches(&self.replied).any(-1), 0.0, &self.presence);
        let shifts = -presence - &self.frequency * repeats.astype(DType::F32).sum(-1);

        let Some((old_tokens, old_factors, old_shifts)) = before else { return (tokens, factors, shifts) };
        let is_replaced = matches(&old_tokens);
        let shifts = r#where(&is_replaced, old_shifts.expand_dims(1), 0.0).sum(-1) + shifts;
        let old_tokens = r#where(&is_replaced.any(1), NO_TOKEN, old_tokens);
        let join = |old: Array, new: Array| concatenate(&[old, new], 1);
        (join(old_tokens, tokens), join(old_factors, factors), join(old_shifts, shifts))
    }
}
