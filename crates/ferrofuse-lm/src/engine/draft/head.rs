//! Drafts with the model's own multi-token prediction head, inside the pass that verifies the draft.
//!
//! The head writes to the pages that the draft will take. So a draft is first given its room, and filled in here.

use ferrofuse::{Array, r#where};

use crate::cache::{Batch, Cache};
use crate::engine::choose::Choice;
use crate::engine::packing::Segment;
use crate::model::Model;

/// A segment's tokens, with guesses in place of all but the first of the `counts` real ones in each row.
pub(in crate::engine) fn guess(
    model: &Model,
    cache: &mut Cache,
    Segment { tokens, batch }: &Segment,
    counts: &Array,
    mut choice: Choice,
) -> Array {
    let (length, mut tokens, mut before) = (tokens.dim(1), tokens.clone(), None);
    for known in 1..length {
        // A shorter row stays at its last token. The pass that verifies it writes that entry again.
        let missing = counts - counts.minimum(known);
        let batch = Batch { lengths: &batch.lengths - &missing, counts: Some(counts.minimum(1)), ..batch.clone() };
        let next = (length as i32 - missing).expand_dims(1);
        let (state, logits) =
            model.decoder().draft(&tokens.take_along_axis(&(&next - 1), 1), before.as_ref(), &batch, cache);
        // A head that overflows is merely wrong.
        let guess = choice.make(&logits.squeeze(1), &batch.lengths).tokens.minimum(model.vocabulary() - 1);
        tokens = r#where(&Array::arange(length).equal(next), guess, tokens);
        // A grammar has yet to take the tokens of the draft.
        (before, choice.masks) = (Some(state), None);
    }
    tokens
}
