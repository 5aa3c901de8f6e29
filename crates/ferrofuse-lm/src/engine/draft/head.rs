//! Proposes drafts with the model's own multi-token prediction (MTP) head, inside the compiled round that verifies
//! them.
//!
//! The head writes to the pages that the draft will occupy. So the scheduler allocates for a draft of placeholders, and
//! its tokens are filled in here.

use ferrofuse::{Array, concatenate, r#where};

use crate::cache::{Batch, Cache};
use crate::engine::packing::SegmentInput;
use crate::engine::sample::BatchSampling;
use crate::engine::sequence::Sequence;
use crate::model::Model;

/// The head proposes only common tokens as long as at most an eighth of this many recent tokens are rare ones.
const RECENT: usize = 64;

/// How many tokens, from the start of the vocabulary, the head chooses among. Their rows of the LM head are most of
/// what a proposal reads.
pub(super) fn candidates(model: &Model, sequences: &[&Sequence]) -> usize {
    // BPE numbers its tokens in about the order of their frequency.
    let common = (model.vocabulary() / 4).next_multiple_of(64).min(model.vocabulary());
    let is_rare = |token: &&u32| **token as usize >= common;
    let needs_all =
        |sequence: &&Sequence| sequence.tokens.iter().rev().take(RECENT).filter(is_rare).count() > RECENT / 8;
    if sequences.iter().any(needs_all) { model.vocabulary() } else { common }
}

/// A segment's tokens, with proposals in place of all but the first of each row's `counts` real tokens.
pub(in crate::engine) fn propose(
    model: &Model,
    cache: &mut Cache,
    SegmentInput { tokens, batch }: &SegmentInput,
    counts: &Array,
    candidates: usize,
    mut sampling: BatchSampling,
) -> Array {
    let (length, mut tokens, mut previous_state) = (tokens.dim(1), tokens.clone(), None);
    for known in 1..length {
        // A shorter row stays at its last token. The pass that verifies it writes that entry again.
        let missing = counts - counts.minimum(known);
        let batch = Batch { lengths: &batch.lengths - &missing, counts: Some(counts.minimum(1)), ..batch.clone() };
        let next = (length as i32 - missing).expand_dims(1);
        let (state, logits) = model.decoder().mtp_forward(
            &tokens.take_along_axis(&(&next - 1), 1),
            previous_state.as_ref(),
            &batch,
            cache,
        );
        let first = model.decoder().first_logits(&state, &logits, candidates).squeeze(1);
        let rest = Array::full(&[first.dim(0), model.vocabulary() - candidates], f32::NEG_INFINITY);
        let logits = concatenate(&[first.astype(rest.dtype()), rest], 1);
        // If the head overflows, the draft is simply rejected.
        let proposed = sampling.sample(&logits, &batch.lengths).tokens.minimum(model.vocabulary() - 1);
        tokens = r#where(&Array::arange(length).equal(next), proposed, tokens);
        // The grammar has not seen the draft's tokens, so its mask holds only for the first.
        (previous_state, sampling.masks) = (Some(state), None);
    }
    tokens
}
