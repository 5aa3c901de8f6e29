//! Causal attention with sinks: a learned score for each head, which takes its share of the softmax and has no value.
//!
//! A sink is exactly one more key, with a key and a value of zeros, to whose score a mask adds the learned one.

use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
use ferrofuse::{Array, DType, s, shape, r#where};

use super::batch::indices;
use super::{Batch, KeyValues, LayerCache};

impl LayerCache<'_> {
    /// [`LayerCache::attend`], causal, with one of `sinks` for each head. The layer must have declared
    /// [`LayerState::sinks`](super::LayerState::sinks) and the same window. `options` give only the scale.
    pub fn attend_with_sinks(
        &mut self,
        [q, k, v]: [&Array; 3],
        sinks: &Array,
        window: Option<usize>,
        options: &AttentionOptions,
    ) -> Array {
        let stored = self.append(k, v);
        let sinks = Sinks { scores: sinks.astype(DType::F32).reshape(&[-1, 1, 1]), stored: &stored, options };
        let Some((placement, pool)) = self.placement.zip(stored.pool) else {
            let Some(window) = window else { return sinks.whole(q) };
            // Each sequence is one page.
            let rows = indices(q, q.dim(0));
            let batch = Batch::new(rows.zeros_like() + q.dim(2), rows.expand_dims(1));
            return sinks.in_window(&q.swapaxes(1, 2), &batch, &batch.page_table, window).swapaxes(1, 2);
        };
        let mixed = placement.by_segment([&q.swapaxes(1, 2)], |segment, [q]| match window {
            Some(window) => sinks.in_window(&q, &segment.batch, segment.batch.table(pool), window),
            None => sinks.paged(&q, &segment.batch.lengths, segment.batch.table(pool)),
        });
        mixed.swapaxes(1, 2)
    }
}

struct Sinks<'a> {
    /// `[heads, 1, 1]`.
    scores: Array,
    stored: &'a KeyValues,
    options: &'a AttentionOptions,
}

impl Sinks<'_> {
    /// Without a cache or a window, the sink is a key before the first. `q` is `[batch, heads, tokens, size]`.
    fn whole(&self, q: &Array) -> Array {
        let [k, v] = [&self.stored.keys, &self.stored.values].map(|x| x.pad(&[(0, 0), (0, 0), (1, 0), (0, 0)]));
        let mask = r#where(&indices(q, k.dim(2)).equal(0), &self.scores, 0.0);
        scaled_dot_product_attention(q, &k, &v, &self.options.clone().causal().mask(&mask))
    }

    /// With a cache, it is the first key of the spare page, which goes before each sequence's own pages.
    /// `q` and the result are `[batch, tokens, heads, size]`.
    fn paged(&self, q: &Array, lengths: &Array, table: &Array) -> Array {
        let KeyValues { keys, values, .. } = self.stored;
        let (spare_page, page_size) = (keys.dim(0) - 1, keys.dim(2));
        let table = table.pad_constant(&[(0, 0), (1, 0)], spare_page);
        let columns = indices(q, table.dim(1) * page_size);
        let mask = self.mask(&columns.equal(0), &columns.greater_equal(page_size));
        let options = self.options.clone().causal().page_table(&table).lengths(&(lengths + page_size)).mask(&mask);
        scaled_dot_product_attention(&q.swapaxes(1, 2), keys, values, &options).swapaxes(1, 2)
    }

    /// A window would hide that key. So each block of queries gathers the keys in its windows, after one for the sink.
    /// `q` and the result are `[batch, tokens, heads, size]`.
    fn in_window(&self, q: &Array, batch: &Batch, table: &Array, window: usize) -> Array {
        let KeyValues { keys, values, .. } = self.stored;
        let (rows, tokens, kv_heads, page_size) = (q.dim(0), q.dim(1), keys.dim(1), keys.dim(2));
        let window = window.min(table.dim(1) * page_size);
        let block = tokens.min(window).max(1);
        let (blocks, span) = (tokens.div_ceil(block), block + window);

        // Query `i` of a block stands at column `i + window`, and column 0 is the sink's.
        let (columns, queries) = (indices(q, span), indices(q, block).expand_dims(1));
        let lengths = batch.lengths.reshape(&[-1, 1, 1, 1]);
        let positions = &lengths - (tokens + window) + indices(q, blocks).reshape(&[-1, 1, 1]) * block + &columns;
        let is_seen = columns.greater(&queries) & columns.less_equal(&queries + window) & positions.greater_equal(0);
        let mask = self.mask(&columns.equal(0), &is_seen.reshape(shape![-1, 1, block, span]));

        // Only what real tokens see is read, since the rest of the cache may hold anything.
        let before_pass =
            batch.counts.as_ref().map_or(&lengths - tokens, |counts| &lengths - counts.reshape(&[-1, 1, 1, 1]));
        let read = positions.maximum(before_pass + 1 - window).minimum(&lengths - 1).maximum(0);
        let entries = read.floor_divide(page_size);
        let pages = table.take_along_axis(&entries.reshape(shape![rows, -1]), 1).reshape(read.shape());
        let slots = (pages * kv_heads + indices(q, kv_heads).expand_dims(1)) * page_size + (read - entries * page_size);
        let [k, v] = [keys, values].map(|pool| {
            let gathered = pool.reshape(shape![-1, pool.dim(3)]).take(&slots.reshape(shape![-1, kv_heads, span]), 0);
            r#where(&columns.equal(0).expand_dims(1), 0.0, gathered)
        });

        let padded = q.pad(&[(0, 0), (0, blocks * block - tokens), (0, 0), (0, 0)]);
        let in_blocks = padded.reshape(shape![-1, block, q.dim(2), q.dim(3)]).swapaxes(1, 2);
        let mixed = scaled_dot_product_attention(&in_blocks, &k, &v, &self.options.clone().mask(&mask)).swapaxes(1, 2);
        mixed.reshape(shape![rows, -1, q.dim(2), v.dim(3)]).slice(s![.., ..tokens])
    }

    fn mask(&self, is_sink: &Array, is_seen: &Array) -> Array {
        r#where(is_sink, &self.scores, r#where(is_seen, 0.0, f64::NEG_INFINITY))
    }
}
