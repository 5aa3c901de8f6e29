//! The batch metadata of a pass: each sequence's length, page table and slot, and from those each token's position.

use ferrofuse::{Array, Tree, s, r#where};

use super::Pool;

/// The sequences of one forward pass, and where each is stored in the cache. All arrays but the embeddings are `I32`.
#[derive(Clone, Debug, Tree)]
#[non_exhaustive]
pub struct Batch {
    /// `[batch]`: each sequence's length, including this pass's tokens.
    pub lengths: Array,
    /// `[batch, pages]`: each sequence's pages in order, which vLLM calls its block table. Entries past its length are
    /// not used.
    pub page_table: Array,
    /// The same for sliding-window layers, if they use other pages. Entries before the window may name any page of the
    /// sequence.
    pub window_page_table: Option<Array>,
    /// `[batch]`: how many of each row's tokens are real, if not all.
    ///
    /// Rows are padded on the left. Padding changes nothing in the cache, so a count of 0 idles a row.
    pub counts: Option<Array>,
    /// `[batch]`: each sequence's slot of recurrent state. Without it row `i` has slot `i`.
    pub slots: Option<Array>,
    /// `[batch]`: the length of each sequence's whole prompt, if a pass may end elsewhere.
    ///
    /// Dynamic NTK and LongRoPE then scale a prompt by its length, and each later token by its own position, however
    /// the prefill is chunked. Without it they use the last position of the pass.
    pub prompt_lengths: Option<Array>,
    /// What is added to each token's position for RoPE, if any sequence has an image.
    ///
    /// It is `[batch, 1, 1]` for text, and `[batch, tokens, 3]`, for time, row and column, where images are read.
    pub rotary_shifts: Option<Array>,
    /// Which tokens belong to images, `Bool [batch, tokens, 1]`, and the embeddings of those, `[batch, tokens, width]`.
    pub embeddings: Option<(Array, Array)>,
}

impl Batch {
    /// A batch without padding, in which row `i` has slot `i`.
    pub fn new(lengths: Array, page_table: Array) -> Batch {
        Batch {
            lengths,
            page_table,
            window_page_table: None,
            counts: None,
            slots: None,
            prompt_lengths: None,
            rotary_shifts: None,
            embeddings: None,
        }
    }

    /// Gathers each row's entry from an array that is indexed by slot.
    pub(crate) fn per_row(&self, slots: &Array) -> Array {
        self.slots.as_ref().map_or(slots.clone(), |chosen| slots.take(chosen, 0))
    }

    pub(crate) fn set_per_row(&self, slots: &mut Array, new: Array) {
        *slots = match &self.slots {
            Some(chosen) => {
                let mut column = chosen.clone();
                for _ in 1..new.ndim() {
                    column = column.expand_dims(1);
                }
                slots.put(0, &[&column], &new)
            }
            None => new,
        };
    }

    pub(super) fn table(&self, pool: Pool) -> &Array {
        match (pool, &self.window_page_table) {
            (Pool::Window, Some(table)) => table,
            _ => &self.page_table,
        }
    }
}

/// A rectangular part of a pass: one row of tokens for each sequence of its batch.
pub(super) struct Segment {
    pub batch: Batch,
    /// `[batch, tokens]`, as is the field below.
    pub positions: Array,
    /// Which tokens are not padding, if any may be.
    is_real: Option<Array>,
}

impl Segment {
    pub fn new(tokens: &Array, batch: &Batch) -> Segment {
        let from_end = tokens.dim(1) as i32 - indices(tokens, tokens.dim(1));
        Segment {
            batch: batch.clone(),
            positions: (batch.lengths.expand_dims(1) - &from_end).maximum(0),
            is_real: batch.counts.as_ref().map(|counts| from_end.less_equal(counts.expand_dims(1))),
        }
    }

    /// `[batch, tokens]` with `fill` for the padding.
    pub fn pad_with(&self, values: &Array, fill: i32) -> Array {
        self.is_real.as_ref().map_or(values.clone(), |is_real| r#where(is_real, values, fill))
    }

    /// `[batch, tokens, heads]`, with zeros for padding.
    pub fn zero_padding(&self, x: &Array) -> Array {
        self.is_real.as_ref().map_or(x.clone(), |is_real| r#where(&is_real.expand_dims(2), x, 0.0))
    }

    /// Whether each row has one token, as in a decode step.
    pub fn is_step(&self) -> bool {
        self.positions.dim(1) == 1
    }

    /// For a decode step: the ring buffer with `x` written into it, and the filter tap of each of its rows, as `[batch,
    /// taps, 1]`.
    ///
    /// Each element depends only on the same element of the old ring, so one kernel can read and update it in place.
    pub fn step_ring(&self, ring: &Array, x: &Array) -> (Array, Array) {
        let count = ring.dim(1);
        let taps = (indices(x, count).expand_dims(1) - self.batch.lengths.reshape(&[-1, 1, 1])) % count;
        let is_newest = taps.equal(count - 1);
        let is_written = self.is_real.as_ref().map_or(is_newest.clone(), |is_real| &is_newest & is_real.expand_dims(2));
        (r#where(&is_written, x, ring), taps)
    }

    /// The convolution's input, which is the ring buffer's last `taps - 1` rows followed by `x`, and the updated ring.
    pub fn through_ring(&self, ring: &Array, x: &Array) -> (Array, Array) {
        let (tokens, taps) = (x.dim(1), ring.dim(1));
        let count = taps - 1 + tokens;
        let from_end = count as i32 - indices(x, count).expand_dims(1);
        let ring_rows = (self.batch.lengths.reshape(&[-1, 1, 1]) - &from_end) % taps;
        // Rows from the ring stand in for the padding too, so the first real token sees the previous `taps - 1` inputs.
        let is_new = match &self.batch.counts {
            Some(counts) => from_end.less_equal(counts.reshape(&[-1, 1, 1])),
            None => from_end.less_equal(tokens),
        };
        let new = x.take(&(indices(x, count) - (taps - 1)).maximum(0), 1);
        let rows = r#where(&is_new, new, ring.take_along_axis(&ring_rows, 1));
        let updated = ring.put(1, &[&ring_rows.slice(s![.., tokens..])], &rows.slice(s![.., tokens..]));
        (rows, updated)
    }
}

/// `0..count` on the device of `like`.
pub(super) fn indices(like: &Array, count: usize) -> Array {
    like.device().scope(|| Array::arange(count))
}
