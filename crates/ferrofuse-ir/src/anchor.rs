//! The operations that back ends implement with tuned kernels.
//!
//! No size here is 0. Unless a field says otherwise, an input may have any strides and offset, an output fills its
//! whole parameter in row-major order, and no output is also an input. Products and attention take `F32`, `BF16` or
//! `F16`, the same for all float operands, and accumulate in full `f32`.

use crate::{Layout, ParamId, ReduceOp, Scalar, ScoreBody};

/// A strided view of a parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    /// The parameter.
    pub param: ParamId,
    /// Where its elements are.
    pub layout: Layout,
}

/// `softmax(score(scale · q kᵀ) + mask) v`, over a KV cache that may be paged.
///
/// Key `j` of a sequence is slot `j % page_size` of its page number `j / page_size`. Query `i` stands at position
/// `length - queries + i`, which may be negative. With grouped-query attention (GQA), query head `h` uses KV head `h /
/// (heads / kv_heads)`. A query that sees no key gives zeros. Slots at or past a sequence's length may hold anything,
/// NaN too. The last stride of `q`, `k` and `v` is 1, and their last size is at most [`Attention::MAX_HEAD_SIZE`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// `[batch, heads, queries, key_size]`.
    pub q: Tensor,
    /// `[pages, kv_heads, page_size, key_size]`.
    pub k: Tensor,
    /// `[pages, kv_heads, page_size, value_size]`.
    pub v: Tensor,
    /// For a quantised KV cache, two of `F32 [pages, kv_heads, page_size]`. With them `k` and `v` are `I8`, and each
    /// key and each value stands for its integers times its scale. A back end may round that product to the type of
    /// `q`.
    pub scales: Option<[Tensor; 2]>,
    /// `I32 [batch, pages_per_sequence]`, clamped to the pages there are. Without it, sequence `b` is page `b` alone.
    pub page_table: Option<Tensor>,
    /// `I32 [batch]`: the keys of each sequence, clamped to `0..=capacity`. Without it, all of them.
    pub lengths: Option<Tensor>,
    /// `[batch, heads, queries, capacity]`: `Bool`, true where a key is visible, or the operands' type, added to the
    /// score. Minus infinity hides a key as false does.
    pub mask: Option<Tensor>,
    /// A function that is applied to each scaled product, before the mask. Minus infinity gives a key no weight.
    pub score: Option<ScoreBody>,
    /// What the score body looks up: `[batch, heads, queries, entries]`, each of any type.
    pub tables: Vec<Tensor>,
    /// `[batch, heads, queries]`, `F32` or the operands' type: attention sinks. Each is one more logit in a query's
    /// softmax, and has no value.
    pub sinks: Option<Tensor>,
    /// Whether a query sees only keys up to its own position.
    pub causal: bool,
    /// A sliding window: with `Some(w)`, a query at position `p` sees only keys after `p - w`.
    pub window: Option<usize>,
    /// An `F32`.
    pub scale: Scalar,
    /// `[batch, queries, heads, value_size]`: the heads of a token are contiguous.
    pub out: ParamId,
    /// `F32 [batch, queries, heads]`: the logarithm of the softmax's denominator, with the sink.
    pub log_sum_exp: Option<ParamId>,
}

/// The gated delta rule. For each token in turn: `S ← eᵍ S`, `S ← S + k (β (v - Sᵀk))ᵀ`, `o = Sᵀq`.
///
/// Value head `h` uses key head `h / (value_heads / key_heads)`. The last stride of `q`, `k` and `v` is 1, and their
/// last size is at most [`DeltaRule::MAX_HEAD_SIZE`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DeltaRule {
    /// `[batch, tokens, key_heads, key_size]`.
    pub q: Tensor,
    /// `[batch, tokens, key_heads, key_size]`.
    pub k: Tensor,
    /// `[batch, tokens, value_heads, value_size]`.
    pub v: Tensor,
    /// `F32 [batch, tokens, value_heads]`: the logarithm of each token's decay, at most 0.
    pub g: Tensor,
    /// `F32 [batch, tokens, value_heads]`.
    pub beta: Tensor,
    /// Whether each query and key `x` is L2-normalised to `x / √(x · x + ε)`, in `f32`, with ε =
    /// [`DeltaRule::NORM_EPS`].
    pub normalizes: bool,
    /// `I32 [batch]`: the number of each sequence's state, if that is not its own. No two are the same. A sequence
    /// whose slot is out of range changes no state, and its output is zero.
    pub slots: Option<Tensor>,
    /// How many states there are: `batch`, unless there are slots.
    pub states: usize,
    /// `F32 [states, value_heads, key_size, value_size]`, row-major, updated in place.
    pub state: ParamId,
    /// `[batch, tokens, value_heads, value_size]`.
    pub out: ParamId,
}

/// The inclusive scan (a cumulative sum, product, minimum or maximum) along the middle axis. The type is never a half
/// type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    /// How values combine.
    pub op: ReduceOp,
    /// `[outer, length, inner]`.
    pub input: Tensor,
    /// `[outer, length, inner]`.
    pub out: ParamId,
}

/// The stable ascending order of each row, for any type. NaNs come last, and `-0.0` equals `0.0`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    /// `[rows, length]`.
    pub input: Tensor,
    /// `I32 [rows, length]`: the positions of a row's elements, from the smallest to the largest.
    pub order: ParamId,
}

/// For `j` in rising order, combines `updates[o, j, i]` into `target[o, indices[o, j, i], i]`.
///
/// Indices may repeat. One outside `0..extent` is dropped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    /// How an update is combined with the element; `None` replaces it. With `Sum` or `Prod` the type is never a half
    /// type.
    pub combine: Option<ReduceOp>,
    /// `I32` or `I64`, `[outer, count, inner]`.
    pub indices: Tensor,
    /// `[outer, count, inner]`.
    pub updates: Tensor,
    /// `[outer, extent, inner]`, row-major, updated in place.
    pub target: ParamId,
    /// The size of the target's middle axis.
    pub extent: usize,
}

impl Tensor {
    /// The sizes of a tensor whose rank is known to be `N`.
    pub fn dims<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|axis| self.layout.shape[axis])
    }

    /// The strides of a tensor whose rank is known to be `N`.
    pub fn strides<const N: usize>(&self) -> [i64; N] {
        std::array::from_fn(|axis| self.layout.strides[axis])
    }

    /// The view with its last two axes swapped.
    pub fn transposed(&self) -> Tensor {
        let rank = self.layout.shape.len();
        Tensor { param: self.param, layout: self.layout.select((0..rank - 2).chain([rank - 1, rank - 2])) }
    }
}

impl Attention {
    /// The largest key or value size.
    pub const MAX_HEAD_SIZE: usize = 576;

    /// The most tables of a score body.
    pub const MAX_TABLES: usize = 8;

    /// The inputs, starting with `q`, `k` and `v`.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let optional = [&self.page_table, &self.lengths, &self.mask, &self.sinks].into_iter().flatten();
        [&self.q, &self.k, &self.v].into_iter().chain(self.scales.iter().flatten()).chain(optional).chain(&self.tables)
    }

    /// The same, mutably.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let Attention { q, k, v, scales, page_table, lengths, mask, sinks, tables, .. } = self;
        let optional = [page_table, lengths, mask, sinks].into_iter().flatten();
        [q, k, v].into_iter().chain(scales.iter_mut().flatten()).chain(optional).chain(tables)
    }

    /// The most keys that a sequence can have.
    pub fn capacity(&self) -> usize {
        self.k.layout.shape[2] * self.page_table.as_ref().map_or(1, |table| table.layout.shape[1])
    }
}

impl DeltaRule {
    /// The largest key or value size.
    pub const MAX_HEAD_SIZE: usize = 256;

    /// See [`DeltaRule::normalizes`].
    pub const NORM_EPS: f32 = 1e-6;
}
