//! Causal attention with sinks: a learned score for each head, which takes its share of the softmax and has no value.
//!
//! A sink is exactly one more key, with a key and a value of zeros, to whose score a mask adds the learned one.

use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
use ferrofuse::{Array, DType, concatenate, s, shape, r#where};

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
        let scores = Scores::ByHead(sinks.astype(DType::F32).reshape(&[-1, 1, 1]));
        self.attend_with_scores([q, k, v], scores, window, options)
    }

    /// The same where each query has its own `sinks`, `[batch, tokens, heads]`, and adds to the score of the key `n`
    /// tokens before it entry `n` of its `bias`, `[batch, tokens, heads, distances]`. Keys further back get nothing.
    pub fn attend_by_distance(
        &mut self,
        [q, k, v]: [&Array; 3],
        sinks: &Array,
        bias: &Array,
        window: Option<usize>,
        options: &AttentionOptions,
    ) -> Array {
        let sinks = sinks.expand_dims(3);
        let table = concatenate(&[bias, &sinks.zeros_like(), &sinks], 3);
        self.attend_with_scores([q, k, v], Scores::ByQuery(table), window, options)
    }

    fn attend_with_scores(
        &mut self,
        [q, k, v]: [&Array; 3],
        scores: Scores,
        window: Option<usize>,
        options: &AttentionOptions,
    ) -> Array {
        let stored = self.append(k, v);
        let sinks = |scores| Sinks { scores, stored: &stored, options };
        let Some((placement, pool)) = self.placement.zip(stored.pool) else {
            let Some(window) = window else { return sinks(scores).whole(q) };
            // Each sequence is one page.
            let rows = indices(q, q.dim(0));
            let batch = Batch::new(rows.zeros_like() + q.dim(2), rows.expand_dims(1));
            return sinks(scores).in_window(&q.swapaxes(1, 2), &batch, &batch.page_table, window).swapaxes(1, 2);
        };
        let attend = |batch: &Batch, q: &Array, scores| match window {
            Some(window) => sinks(scores).in_window(q, batch, batch.table(pool), window),
            None => sinks(scores).paged(q, &batch.lengths, batch.table(pool)),
        };
        let q = q.swapaxes(1, 2);
        let mixed = match &scores {
            Scores::ByHead(_) => placement.by_segment([&q], |segment, [q]| attend(&segment.batch, &q, scores.clone())),
            Scores::ByQuery(table) => {
                placement.by_segment([&q, table], |segment, [q, own]| attend(&segment.batch, &q, Scores::ByQuery(own)))
            }
        };
        mixed.swapaxes(1, 2)
    }
}

/// What the mask adds.
#[derive(Clone)]
enum Scores {
    /// `[heads, 1, 1]`: to the sink.
    ByHead(Array),
    /// `[batch, tokens, heads, distances + 2]`: to the key at each distance, to any further back, and to the sink.
    ByQuery(Array),
}

impl Scores {
    /// `layout` makes `[batch, heads, queries, ..]` of `[batch, tokens, heads, ..]`, as it was done to the queries.
    fn mask(&self, is_sink: &Array, is_seen: &Array, distances: &Array, layout: impl Fn(&Array) -> Array) -> Array {
        let table = match self {
            Scores::ByHead(sinks) => return r#where(is_sink, sinks, r#where(is_seen, 0.0, f64::NEG_INFINITY)),
            Scores::ByQuery(table) => layout(table),
        };
        let sink = table.dim(3) as i32 - 1;
        let entries = r#where(is_sink, sink, distances.maximum(0).minimum(sink - 1));
        let entries = entries.reshape(shape![-1, 1, table.dim(2), entries.dim(-1)]);
        r#where(&(is_sink | is_seen), table.take_along_axis(&entries, 3), f64::NEG_INFINITY)
    }
}

struct Sinks<'a> {
    scores: Scores,
    stored: &'a KeyValues,
    options: &'a AttentionOptions,
}

impl Sinks<'_> {
    /// Without a cache or a window, the sink is a key before the first. `q` is `[batch, heads, tokens, size]`.
    fn whole(&self, q: &Array) -> Array {
        let [k, v] = self.stored.both().map(|x| x.pad(&[(0, 0), (0, 0), (1, 0), (0, 0)]));
        let columns = indices(q, k.dim(2));
        let distances = indices(q, q.dim(2)).expand_dims(1) + 1 - &columns;
        let mask = self.scores.mask(&columns.equal(0), &columns.greater(0), &distances, |x| x.swapaxes(1, 2));
        scaled_dot_product_attention(q, &k, &v, &self.options.clone().causal().mask(&mask))
    }

    /// With a cache, it is the first key of the spare page, which goes before each sequence's own pages.
    /// `q` and the result are `[batch, tokens, heads, size]`.
    fn paged(&self, q: &Array, lengths: &Array, table: &Array) -> Array {
        let [keys, values] = self.stored.both();
        let (spare_page, page_size) = (keys.dim(0) - 1, keys.dim(2));
        let table = table.pad_constant(&[(0, 0), (1, 0)], spare_page);
        let columns = indices(q, table.dim(1) * page_size);
        let own_columns = lengths.reshape(&[-1, 1, 1]) + page_size - q.dim(1) + indices(q, q.dim(1)).expand_dims(1);
        let (is_seen, distances) = (columns.greater_equal(page_size), own_columns - &columns);
        let mask = self.scores.mask(&columns.equal(0), &is_seen, &distances, |x| x.swapaxes(1, 2));
        let options = self.options.clone().causal().page_table(&table).lengths(&(lengths + page_size)).mask(&mask);
        scaled_dot_product_attention(&q.swapaxes(1, 2), keys, values, &options).swapaxes(1, 2)
    }

    /// A window would hide that key. So each block of queries gathers the keys in its windows, after one for the sink.
    /// `q` and the result are `[batch, tokens, heads, size]`.
    fn in_window(&self, q: &Array, batch: &Batch, table: &Array, window: usize) -> Array {
        let [keys, values] = self.stored.both();
        let (rows, tokens, kv_heads, page_size) = (q.dim(0), q.dim(1), keys.dim(1), keys.dim(2));
        let window = window.min(table.dim(1) * page_size);
        let block = tokens.min(window).max(1);
        let (blocks, span) = (tokens.div_ceil(block), block + window);

        // Query `i` of a block stands at column `i + window`, and column 0 is the sink's.
        let (columns, queries) = (indices(q, span), indices(q, block).expand_dims(1));
        let lengths = batch.lengths.reshape(&[-1, 1, 1, 1]);
        let positions = &lengths - (tokens + window) + indices(q, blocks).reshape(&[-1, 1, 1]) * block + &columns;
        let is_seen = columns.greater(&queries) & columns.less_equal(&queries + window) & positions.greater_equal(0);
        let in_blocks = |x: &Array| {
            let padded = x.pad(&[(0, 0), (0, blocks * block - tokens), (0, 0), (0, 0)]);
            padded.reshape(shape![-1, block, x.dim(2), x.dim(3)]).swapaxes(1, 2)
        };
        let (is_seen, distances) = (is_seen.reshape(shape![-1, 1, block, span]), &queries + window - &columns);
        let mask = self.scores.mask(&columns.equal(0), &is_seen, &distances, in_blocks);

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

        let mixed =
            scaled_dot_product_attention(&in_blocks(q), &k, &v, &self.options.clone().mask(&mask)).swapaxes(1, 2);
        mixed.reshape(shape![rows, -1, q.dim(2), v.dim(3)]).slice(s![.., ..tokens])
    }
}
