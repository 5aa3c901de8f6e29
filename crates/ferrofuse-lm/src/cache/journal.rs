//! Takes back the tokens of a pass that turn out to be wrong.
//!
//! Pages need nothing for that, as a sequence's length says how much of them counts. Recurrent state cannot go back, so
//! a tentative pass leaves it alone and notes its inputs, and the tokens that are kept are replayed from those.

use ferrofuse::{Array, Tree, async_eval, fast};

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
        let counts = batch.counts.as_ref().map_or(tokens.dim(1) as i32 - dropped, |counts| counts - dropped);
        let kept = Batch { lengths: &batch.lengths - dropped, counts: Some(counts), ..batch.clone() };
        let segment = Segment::new(tokens, &kept);
        // The tokens that are kept move to the ends of their rows, where real ones belong.
        let places = (indices(tokens, tokens.dim(1)) - dropped.expand_dims(1)).maximum(0)
            + indices(tokens, tokens.dim(0)).expand_dims(1) * tokens.dim(1);
        let moved = |x: &Array| x.flatten_axes(0, 1).take(&places, 0);
        for (layer, entry) in self.layers.iter_mut().zip(&journal.0) {
            if let Some((ring, x)) = layer.ring.as_mut().zip(entry.convolution.as_ref()) {
                let (_, updated) = segment.through_ring(&kept.per_row(ring), &moved(x));
                kept.set_per_row(ring, updated);
            }
            if let Some((state, (k, v, log_decay, beta))) = layer.recurrent.as_mut().zip(entry.delta_rule.as_ref()) {
                let [k, v, log_decay, beta] = [k, v, log_decay, beta].map(|x| segment.zero_padding(&moved(x)));
                let (_, updated) =
                    fast::normalized_gated_delta_rule(&k, &k, &v, &log_decay, &beta, &kept.per_row(state));
                kept.set_per_row(state, updated);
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
