//! How a layer meets the tokens before its input: through the cache, or with none, as in training.

use ferrofuse::fast::{self, AttentionOptions, RopeOptions};
use ferrofuse::{Array, DType, concatenate, s, r#where};

use super::{Batch, Layer};

/// Where the tokens of a pass stand in their sequences and in the cache. All layers share it.
pub(crate) struct Placement {
    batch: Batch,
    /// `[batch, tokens]`, as are the fields below.
    positions: Array,
    /// Which tokens are not padding, if any may be.
    is_real: Option<Array>,
    /// The page that each token is written to. For padding there is no such page.
    pages: Array,
    /// The place in that page.
    offsets: Array,
}

impl Placement {
    pub fn new(tokens: &Array, batch: &Batch, page_size: usize) -> Placement {
        let from_end = tokens.dim(1) as i32 - indices(tokens, tokens.dim(1));
        let positions = (batch.lengths.expand_dims(1) - &from_end).maximum(0);
        let is_real = batch.counts.as_ref().map(|counts| from_end.less_equal(counts.expand_dims(1)));
        let entries = positions.floor_divide(page_size);
        let mut pages = batch.page_table.take_along_axis(&entries, 1);
        if let Some(is_real) = &is_real {
            pages = r#where(is_real, &pages, i32::MAX);
        }
        Placement { batch: batch.clone(), offsets: &positions - entries * page_size, positions, is_real, pages }
    }

    /// The tokens with 0 for padding, whose own ids may lie outside the vocabulary.
    pub fn embeddable(&self, tokens: &Array) -> Array {
        self.is_real.as_ref().map_or(tokens.clone(), |is_real| r#where(is_real, tokens, 0))
    }

    /// Writes `[batch, heads, tokens, size]` into a pool of pages.
    fn write(&self, pool: &mut Array, new: &Array) {
        let per_token = |index: &Array| index.expand_dims(1).expand_dims(3);
        *pool = pool.put([0, 2], &[&per_token(&self.pages), &per_token(&self.offsets)], new);
    }

    /// The recurrent state of this pass's sequences.
    fn load(&self, slots: &Array) -> Array {
        self.batch.slots.as_ref().map_or(slots.clone(), |chosen| slots.take(chosen, 0))
    }

    fn store(&self, slots: &mut Array, new: Array) {
        *slots = match &self.batch.slots {
            Some(chosen) => {
                let column = (1..new.ndim()).fold(chosen.clone(), |column, _| column.expand_dims(1));
                slots.put(0, &[&column], &new)
            }
            None => new,
        };
    }

    /// The rows of a ring that come before `x` and then those of `x`, and the ring with the last of them.
    fn through_ring(&self, ring: &Array, x: &Array) -> (Array, Array) {
        let (tokens, taps) = (x.dim(1), ring.dim(1));
        let count = taps - 1 + tokens;
        let from_end = count as i32 - indices(x, count).expand_dims(1);
        let places = (self.batch.lengths.reshape(&[-1, 1, 1]) - &from_end) % taps;
        if tokens == 1 && self.batch.counts.is_none() {
            // A decode step writes one row, and moves none.
            let ring = ring.put(1, &[&places.slice(s![.., -1..])], x);
            return (ring.take_along_axis(&places, 1), ring);
        }
        // Rows from the ring stand in for the padding too, so the first real token sees the previous `taps - 1` inputs.
        let is_new = match &self.batch.counts {
            Some(counts) => from_end.less_equal(counts.reshape(&[-1, 1, 1])),
            None => from_end.less_equal(tokens),
        };
        let new = x.take(&(indices(x, count) - (taps - 1)).maximum(0), 1);
        let rows = r#where(&is_new, new, ring.take_along_axis(&places, 1));
        let updated = ring.put(1, &[&places.slice(s![.., tokens..])], &rows.slice(s![.., tokens..]));
        (rows, updated)
    }

    /// `[batch, tokens, heads]`, with zeros for padding.
    fn zero_padding(&self, x: &Array) -> Array {
        self.is_real.as_ref().map_or(x.clone(), |is_real| r#where(&is_real.expand_dims(2), x, 0.0))
    }
}

/// One layer's view of what came before a pass.
pub(crate) struct Past<'a> {
    positions: Array,
    cached: Option<(&'a Placement, &'a mut Layer)>,
}

impl<'a> Past<'a> {
    /// For any number of layers, when `tokens` are whole sequences and nothing is to be kept.
    pub fn nothing(tokens: &Array) -> impl Iterator<Item = Past<'a>> + use<'a> {
        let positions = Past::whole(tokens).positions;
        std::iter::repeat_with(move || Past { positions: positions.clone(), cached: None })
    }

    /// The same for one layer.
    pub fn whole(tokens: &Array) -> Past<'a> {
        Past { positions: indices(tokens, tokens.dim(1)).broadcast_to(tokens.shape()), cached: None }
    }

    pub(super) fn stored(placement: &'a Placement, layer: &'a mut Layer) -> Past<'a> {
        Past { positions: placement.positions.clone(), cached: Some((placement, layer)) }
    }

    /// Rotates `[batch, heads, tokens, size]` by each token's position in its sequence.
    pub fn rotate(&self, x: &Array, options: &RopeOptions) -> Array {
        match self.cached.as_ref().and_then(|(placement, _)| placement.batch.prompt_lengths.as_ref()) {
            Some(prompt_lengths) => {
                let lengths = (&self.positions + 1).maximum(prompt_lengths.expand_dims(1));
                fast::rope_at_lengths(x, &self.positions, &lengths, options)
            }
            None => fast::rope(x, &self.positions, options),
        }
    }

    /// Causal attention over the earlier keys and values and the new ones. All are `[batch, heads, tokens, size]`.
    pub fn attend(&mut self, q: &Array, k: &Array, v: &Array, window: Option<usize>) -> Array {
        let options = AttentionOptions::new().causal().window(window);
        let Some((placement, Layer::Paged { keys, values })) = &mut self.cached else {
            return fast::scaled_dot_product_attention(q, k, v, &options);
        };
        placement.write(keys, k);
        placement.write(values, v);
        let options = options.page_table(&placement.batch.page_table).lengths(&placement.batch.lengths);
        fast::scaled_dot_product_attention(q, keys, values, &options)
    }

    /// `[batch, taps - 1 + tokens, channels]`: a convolution's input `x`, after the rows that came before it.
    pub fn with_earlier_rows(&mut self, x: &Array, taps: usize) -> Array {
        let Some((placement, Layer::Recurrent { ring, .. })) = &mut self.cached else {
            return concatenate(&[&zeros(x, &[x.dim(0), taps - 1, x.dim(2)], x.dtype()), x], 1);
        };
        let (rows, updated) = placement.through_ring(&placement.load(ring), x);
        placement.store(ring, updated);
        rows
    }

    /// The gated delta rule, from the state that the earlier tokens left.
    pub fn delta_rule(&mut self, q: &Array, k: &Array, v: &Array, log_decay: &Array, beta: &Array) -> Array {
        let Some((placement, Layer::Recurrent { state, .. })) = &mut self.cached else {
            let empty = zeros(v, &[v.dim(0), v.dim(2), k.dim(3), v.dim(3)], DType::F32);
            return fast::gated_delta_rule(q, k, v, log_decay, beta, &empty).0;
        };
        let (log_decay, beta) = (placement.zero_padding(log_decay), placement.zero_padding(beta));
        let (out, updated) = fast::gated_delta_rule(q, k, v, &log_decay, &beta, &placement.load(state));
        placement.store(state, updated);
        out
    }
}

fn indices(beside: &Array, count: usize) -> Array {
    beside.device().scope(|| Array::arange(count))
}

fn zeros(beside: &Array, shape: &[usize], dtype: DType) -> Array {
    beside.device().scope(|| Array::zeros(shape, dtype))
}
