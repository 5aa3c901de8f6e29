//! Sparse attention: an indexer chooses blocks of earlier tokens for each query, which then attends to those alone.

use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
use ferrofuse::{Array, DType, concatenate, s, shape, r#where};

use super::batch::indices;
use super::{Batch, KeyValues, LayerCache};

/// Gathering a key for one query costs about as much as scoring it for this many queries under a mask.
const MAX_MASKED_QUERIES: usize = 16;
/// The queries whose keys and values are gathered together, which bounds the scratch memory.
const GATHERED_QUERIES: usize = 64;

impl LayerCache<'_> {
    /// For each query, the `count` whole blocks of `block` tokens up to it that score highest, as
    /// `I32 [batch, tokens, count]`. Where there are fewer, the rest name a block beyond any sequence.
    ///
    /// A block has the key of its last token, and its score is the sum over the heads of the positive products with
    /// that. `q` is `[batch, heads, tokens, size]` and `k` has one head. The layer must have declared
    /// [`LayerState::keys_as_values`](super::LayerState::keys_as_values), without a window.
    ///
    /// This and [`LayerCache::attend_to_blocks`] need [`LayerState::unquantized`](super::LayerState::unquantized).
    pub fn choose_blocks(&mut self, q: &Array, k: &Array, block: usize, count: usize) -> Array {
        let (stored, none) = (self.append(k, k), i32::MAX / block as i32 - 1);
        self.by_sequence(&stored, [&q.swapaxes(1, 2), self.positions], |batch, [q, positions]| {
            let blocks = capacity(&stored, batch).div_ceil(block);
            let ends = indices(&q, blocks) * block + (block - 1);
            let keys = read(&stored.keys, batch, &ends.expand_dims(0)).squeeze(1).astype(DType::F32);
            let products = q.astype(DType::F32).reshape(shape![q.dim(0), -1, q.dim(3)]).matmul(&keys.swapaxes(1, 2));
            let scores = products.reshape(shape![q.dim(0), q.dim(1), -1, blocks]).maximum(0.0).sum(2);
            let is_whole = ends.less_equal(positions.expand_dims(2));
            let (best, chosen) = r#where(&is_whole, scores, -1.0).topk(count.min(blocks), -1);
            r#where(&best.less(0.0), none, chosen).pad_constant(&[(0, 0), (0, 0), (0, count - count.min(blocks))], none)
        })
    }

    /// [`LayerCache::attend`], causal, over the blocks that [`LayerCache::choose_blocks`] has `chosen` and over the
    /// tokens after the last whole block. The layer has no window, and `options` give only the scale.
    ///
    /// Only those keys and values are read. The exceptions read all of them once, under a mask: a pass without a cache,
    /// and queries that together choose more keys than there are, while those are at most 16 times as many as one chooses.
    pub fn attend_to_blocks(
        &mut self,
        [q, k, v]: [&Array; 3],
        chosen: &Array,
        block: usize,
        options: &AttentionOptions,
    ) -> Array {
        let stored = self.append(k, v);
        let unfinished = (self.positions + 1).floor_divide(block).expand_dims(2);
        let arrays = [&q.swapaxes(1, 2), &concatenate(&[chosen, &unfinished], 2), self.positions];
        let mixed = self.by_sequence(&stored, arrays, |batch, [q, chosen, positions]| {
            let (rows, tokens, keys_per_query, all) =
                (q.dim(0), q.dim(1), chosen.dim(2) * block, capacity(&stored, batch));
            if stored.pool.is_none() || all <= keys_per_query * tokens.min(MAX_MASKED_QUERIES) {
                let unmarked = q.device().scope(|| Array::zeros(&[rows, tokens, all.div_ceil(block)], DType::I32));
                let marked = unmarked.put(2, &[&chosen], &(chosen.zeros_like() + 1));
                let mask = marked.take(&indices(&q, all).floor_divide(block), 2).greater(0).expand_dims(1);
                let options =
                    options.clone().causal().page_table(&batch.page_table).lengths(&batch.lengths).mask(&mask);
                let [keys, values] = stored.both();
                return scaled_dot_product_attention(&q.swapaxes(1, 2), keys, values, &options).swapaxes(1, 2);
            }
            let part = |start: usize| {
                let own =
                    [&q, &chosen, &positions].map(|x| x.slice(s![.., start..tokens.min(start + GATHERED_QUERIES)]));
                attend_to_gathered(&stored, batch, own, block, options)
            };
            concatenate(&(0..tokens).step_by(GATHERED_QUERIES).map(part).collect::<Vec<_>>(), 1)
        });
        mixed.swapaxes(1, 2)
    }

    /// Applies `op` to the `[batch, tokens, ..]` of each batch in the pass. Without a cache, a sequence is one page.
    fn by_sequence<const N: usize>(
        &self,
        stored: &KeyValues,
        arrays: [&Array; N],
        op: impl Fn(&Batch, [Array; N]) -> Array,
    ) -> Array {
        let Some(placement) = self.placement else {
            let rows = indices(&stored.keys, stored.keys.dim(0));
            return op(
                &Batch::new(rows.zeros_like() + stored.keys.dim(2), rows.expand_dims(1)),
                arrays.map(Array::clone),
            );
        };
        placement.by_segment(arrays, |segment, own| op(&segment.batch, own))
    }
}

/// Attention of each query, as a batch of its own, to a copy of its blocks. All arrays are `[batch, tokens, ..]`.
fn attend_to_gathered(
    stored: &KeyValues,
    batch: &Batch,
    [q, chosen, positions]: [Array; 3],
    block: usize,
    options: &AttentionOptions,
) -> Array {
    let (rows, tokens, keys_per_query) = (q.dim(0), q.dim(1), chosen.dim(2) * block);
    let wanted = (chosen.expand_dims(3) * block + indices(&q, block)).reshape(shape![rows, tokens, keys_per_query]);
    let mask = wanted.less_equal(positions.expand_dims(2)).reshape(shape![-1, 1, 1, keys_per_query]);
    let [k, v] = stored.both().map(|pool| {
        let (heads, size) = (pool.dim(1), pool.dim(3));
        let found = read(pool, batch, &wanted.reshape(shape![rows, -1]));
        found.reshape(shape![rows, heads, tokens, keys_per_query, size]).swapaxes(1, 2).reshape(shape![
            -1,
            heads,
            keys_per_query,
            size
        ])
    });
    let alone = q.reshape(shape![-1, q.dim(2), 1, q.dim(3)]);
    let mixed = scaled_dot_product_attention(&alone, &k, &v, &options.clone().mask(&mask));
    mixed.reshape(shape![rows, tokens, q.dim(2), -1])
}

/// The tokens that each sequence's pages hold.
fn capacity(stored: &KeyValues, batch: &Batch) -> usize {
    batch.page_table.dim(1) * stored.keys.dim(2)
}

/// Gathers each sequence's entries at `[batch, count]` positions, as `[batch, heads, count, size]`. A position past its
/// end gives its last token's, since the rest of the cache may hold anything.
fn read(pool: &Array, batch: &Batch, positions: &Array) -> Array {
    let (heads, page_size) = (pool.dim(1), pool.dim(2));
    let positions = positions.minimum(batch.lengths.expand_dims(1) - 1).maximum(0);
    let entries = positions.floor_divide(page_size);
    let pages = batch.page_table.take_along_axis(&entries, 1).expand_dims(1);
    let offsets = (positions - entries * page_size).expand_dims(1);
    let flat_rows = (pages * heads + indices(pool, heads).expand_dims(1)) * page_size + offsets;
    pool.reshape(shape![-1, pool.dim(3)]).take(&flat_rows, 0)
}
