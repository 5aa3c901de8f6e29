//! Takes back the tokens of a pass that turn out to be wrong.
//!
//! Pages need nothing for that, as a sequence's length says how much of them counts. Recurrent state cannot go back, so
//! a tentative pass leaves it alone and notes its inputs, and the tokens that are kept are replayed from those.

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
    /// The keys, the values, the log-decay and beta.
    pub delta_rule: Option<(Array, Array, Array, Array)>,
}

impl Cache {
    /// Adds the `tokens` of a tentative pass to the recurrent state, but for the last so many of each row.
    pub(crate) fn commit(&mut self, journal: &Journal, tokens: &Array, batch: &Batch, dropped: &Array) {
        let (length, dropped) = (tokens.dim(1) as i32, dropped.expand_dims(1));
        let kept = batch.counts.as_ref().map_or(length - &dropped, |counts| counts.expand_dims(1) - &dropped);
        // A token is known by how far it comes before the last one that is kept.
        let (last, is_kept) = (length - 1 - &dropped, |back: &Array| back.greater_equal(0) & back.less(&kept));
        let stays = is_kept(&(&last - indices(tokens, tokens.dim(1)))).expand_dims(2);
        for (layer, entry) in self.layers.iter_mut().zip(&journal.0) {
            if let Some((ring, x)) = layer.ring.as_mut().zip(entry.convolution.as_ref()) {
                let back = (batch.lengths.expand_dims(1) - &dropped - 1 - indices(x, ring.dim(1))) % ring.dim(1);
                let new = x.take_along_axis(&(&last - &back).maximum(0).expand_dims(2), 1);
                batch.set_per_row(ring, r#where(&is_kept(&back).expand_dims(2), new, batch.per_row(ring)));
            }
            if let Some((state, (k, v, log_decay, beta))) = layer.recurrent.as_mut().zip(entry.delta_rule.as_ref()) {
                // With zeros a token changes nothing, even if it has overflowed. Joined, the gates take one kernel.
                let [k, v] = [k, v].map(|x| r#where(&stays.expand_dims(3), x, 0.0));
                let gates = r#where(&stays, concatenate(&[log_decay, beta], 2), 0.0);
                let [log_decay, beta] = [0, v.dim(2)].map(|start| gates.slice(s![.., .., start..start + v.dim(2)]));
                let (_, updated) =
                    fast::normalized_gated_delta_rule(&k, &k, &v, &log_decay, &beta, &batch.per_row(state));
                batch.set_per_row(state, updated);
            }
        }
    }

    /// Starts to write zeros over the keys and values of a pass. A NaN would spread even from beyond a length.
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
