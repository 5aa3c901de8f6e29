//! Drafts with the model's own multi-token prediction head, inside the pass that verifies the draft.
//!
//! The head writes to the pages that the draft will take. So a draft is first given its room, and filled in here.

use ferrofuse::{Array, concatenate, r#where};

use crate::cache::{Batch, Cache};
use crate::engine::choose::Choice;
use crate::engine::packing::Segment;
use crate::engine::sequence::Sequence;
use crate::model::Model;

/// The head keeps to the common tokens while no more than an eighth of so many latest ones are others.
const RECENT: usize = 64;

/// Among how many of the first tokens the head guesses for some replies. Most of what a guess reads is their rows of the
/// output layer.
pub(super) fn candidates(model: &Model, sequences: &[&Sequence]) -> usize {
    // BPE numbers its tokens in about the order of their frequency.
    let common = (model.vocabulary() / 4).next_multiple_of(64).min(model.vocabulary());
    let is_rare = |token: &&u32| **token as usize >= common;
    let needs_all =
        |sequence: &&Sequence| sequence.tokens.iter().rev().take(RECENT).filter(is_rare).count() > RECENT / 8;
    if sequences.iter().any(needs_all) { model.vocabulary() } else { common }
}

/// A segment's tokens, with guesses in place of all but the first of the `counts` real ones in each row.
pub(in crate::engine) fn guess(
    model: &Model,
    cache: &mut Cache,
    Segment { tokens, batch }: &Segment,
    counts: &Array,
    candidates: usize,
    mut choice: Choice,
) -> Array {
    let (length, mut tokens, mut before) = (tokens.dim(1), tokens.clone(), None);
    for known in 1..length {
        // A shorter row stays at its last token. The pass that verifies it writes that entry again.
        let missing = counts - counts.minimum(known);
        let batch = Batch { lengths: &batch.lengths - &missing, counts: Some(counts.minimum(1)), ..batch.clone() };
        let next = (length as i32 - missing).expand_dims(1);
        let (state, logits) =
            model.decoder().mtp_forward(&tokens.take_along_axis(&(&next - 1), 1), before.as_ref(), &batch, cache);
        let first = model.decoder().first_logits(&state, &logits, candidates).squeeze(1);
        let rest = Array::full(&[first.dim(0), model.vocabulary() - candidates], f32::NEG_INFINITY);
        let logits = concatenate(&[first.astype(rest.dtype()), rest], 1);
        // A head that overflows is merely wrong.
        let guess = choice.make(&logits, &batch.lengths).tokens.minimum(model.vocabulary() - 1);
        tokens = r#where(&Array::arange(length).equal(next), guess, tokens);
        // A grammar has yet to take the tokens of the draft.
        (before, choice.masks) = (Some(state), None);
    }
    tokens
}
