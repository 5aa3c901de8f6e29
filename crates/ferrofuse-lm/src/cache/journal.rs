//! Rollback of the drafted tokens that are rejected.
//!
//! The KV cache needs none, since a sequence's length says how much of its pages is valid. Recurrent state cannot be
//! rolled back, so a *tentative* pass leaves it unchanged and records its inputs, and the accepted tokens are then
//! replayed from those.

use ferrofuse::{Array, Tree, async_eval, concatenate, fast, s, r#where};

use super::batch::{Segment, indices};
use super::pass::Placement;
use super::{Batch, Cache, Pool};
use crate::Result;

/// The inputs of each layer's recurrent state in a tentative pass.
#[derive(Clone, Tree)]
pub(crate) struct Journal(pub(super) Vec<Entry>);

/// All are `[batch, tokens, ..]`.
#[derive(Clone, Default, Tree)]
pub(super) struct Entry {
    pub convolution: Option<Array>,
    pub delta_rule: Option<DeltaRuleInputs>,
}

#[derive(Clone, Tree)]
pub(super) struct DeltaRuleInputs {
    pub k: Array,
    pub v: Array,
    pub log_decay: Array,
    pub beta: Array,
}

impl Cache {
    /// Replays the `tokens` of a tentative pass on the recurrent state, except the last `rejected` of each row.
    pub(crate) fn commit(&mut self, journal: &Journal, tokens: &Array, batch: &Batch, rejected: &Array) {
        let (length, rejected) = (tokens.dim(1) as i32, rejected.expand_dims(1));
        let kept = batch.counts.as_ref().map_or(length - &rejected, |counts| counts.expand_dims(1) - &rejected);
        // `back` is a token's distance before the last accepted one.
        let (last, is_kept) = (length - 1 - &rejected, |back: &Array| back.greater_equal(0) & back.less(&kept));
        let is_accepted = is_kept(&(&last - indices(tokens, tokens.dim(1)))).expand_dims(2);
        // A row that keeps nothing may have overflowed, so it gets no slot.
        let slots = batch.slots.clone().unwrap_or_else(|| indices(tokens, tokens.dim(0)));
        let slots = r#where(&kept.squeeze(1).greater(0), slots, -1);
        for (layer, entry) in self.layers.iter_mut().zip(&journal.0) {
            if let Some((ring, x)) = layer.ring.as_mut().zip(entry.convolution.as_ref()) {
                let back = (batch.lengths.expand_dims(1) - &rejected - 1 - indices(x, ring.dim(1))) % ring.dim(1);
                let new = x.take_along_axis(&(&last - &back).maximum(0).expand_dims(2), 1);
                batch.set_per_row(ring, r#where(&is_kept(&back).expand_dims(2), new, batch.per_row(ring)));
            }
            if let Some(state) = &mut layer.recurrent
                && let Some(DeltaRuleInputs { k, v, log_decay, beta }) = &entry.delta_rule
            {
                // With zeros for its gates a token changes nothing. Concatenated, the two take one kernel.
                let gates = r#where(&is_accepted, concatenate(&[log_decay, beta], 2), 0.0);
                let [log_decay, beta] = [0, v.dim(2)].map(|start| gates.slice(s![.., .., start..start + v.dim(2)]));
                (_, *state) = fast::normalized_gated_delta_rule_in_slots(k, k, v, &log_decay, &beta, state, &slots);
            }
        }
    }

    /// Queues the zeroing of a pass's keys and values. A NaN would spread even from beyond a sequence's length.
    pub(crate) fn erase(&mut self, tokens: &Array, batch: &Batch) -> Result<()> {
        let placement = Placement::new(vec![Segment::new(tokens, batch)], self.size.page_size);
        for pool in [Pool::Full, Pool::Window] {
            for array in self.paged_arrays(pool) {
                let zeros = Array::zeros(&[tokens.dim(0), array.dim(1), tokens.dim(1), array.dim(3)], array.dtype());
                placement.write(pool, array, &zeros);
            }
        }
        Ok(async_eval(self)?)
    }
}
