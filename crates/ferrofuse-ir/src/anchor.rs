//! The operations that back ends implement with tuned kernels.
//!
//! No size here is 0. Unless a field says otherwise, an input may have any strides and offset, an output fills its
//! whole parameter in row-major order, and no output is also an input. Products and attention take `F32`, `BF16` or
//! `F16`, the same for all float operands, and accumulate in full `f32`.

use crate::{Body, Layout, Packing, ParamId, ReduceOp, Scalar};

/// A strided view of a parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    /// The parameter.
    pub param: ParamId,
    /// Where the elements lie in it.
    pub layout: Layout,
}

/// A batched matrix product.
///
/// The matrices of each operand are row-major or column-major: one of the last two strides is 1, and the other is at
/// least the size of that unit-stride axis, even where a size is 1. Batch strides are arbitrary, and 0 where an operand
/// is broadcast.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    /// `[batch.., m, k]`.
    pub lhs: Tensor,
    /// `[batch.., k, n]`, or `[choices, k, n]` with `choice`.
    pub rhs: Tensor,
    /// `I32 [batch..]`: which matrix of `rhs` each product uses, clamped to those there are.
    pub choice: Option<Tensor>,
    /// `[batch.., m, n]`.
    pub out: ParamId,
}

/// Products of a few rows with one or more weight matrices, fused with the work before and after them.
///
/// It means: run the prologue, then every product, then every epilogue. Only local parameters pass between those
/// stages, and an element that an epilogue stores is touched by no other stage or epilogue. So on a GPU each group of
/// threads can run the whole prologue for itself, take some points of an epilogue, and compute just the columns that
/// those points load.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matvec {
    /// Fills `input`, which is then local and contiguous, and stores nothing else. It may reduce. It loads no local
    /// parameter, and its stores have no indirect part.
    pub prologue: Option<Body>,
    /// `[rows, depth]`, with a last stride of 1.
    pub input: Tensor,
    /// The matrices that multiply the input.
    pub weights: Vec<Weight>,
    /// Bodies without reductions whose first axis has the size `rows`, even when that is 1.
    ///
    /// Each has from one to [`Matvec::MAX_COLUMNS`] loads from the results. Such a load has no indirect part and its
    /// first stride is the result's width, so its offset and other axes choose a column. Together the loads take no
    /// column twice. An epilogue loads no other local parameter and stores to none.
    pub epilogues: Vec<Body>,
}

/// One product of a [`Matvec`]: `result = input · matrixᵀ`, rounded to the operands' type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Weight {
    /// `[width, depth]`, with a last stride of 1, or `[width, words]` with `packing`.
    pub matrix: Tensor,
    /// What `matrix` means, if it is packed.
    pub packing: Option<Packing>,
    /// A local parameter, `[rows, width]`.
    pub result: ParamId,
}

/// `softmax(scale · q kᵀ + mask) v`, over keys and values that lie in pages.
///
/// Key `j` of a sequence is slot `j % page_size` of its page number `j / page_size`. Query `i` stands at position
/// `length - queries + i`, which may be negative. Query head `h` uses key head `h / (heads / kv_heads)`. A query that
/// sees no key gives zeros. Slots at or past a sequence's length may hold anything, NaN too. The last stride of `q`,
/// `k` and `v` is 1, and their last size is at most [`Attention::MAX_HEAD_SIZE`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// `[batch, heads, queries, key_size]`.
    pub q: Tensor,
    /// `[pages, kv_heads, page_size, key_size]`.
    pub k: Tensor,
    /// `[pages, kv_heads, page_size, value_size]`.
    pub v: Tensor,
    /// `I32 [batch, pages_each]`, clamped to the pages there are. Without it, sequence `b` is page `b` alone.
    pub page_table: Option<Tensor>,
    /// `I32 [batch]`: the keys of each sequence, clamped to `0..=capacity`. Without it, all of them.
    pub lengths: Option<Tensor>,
    /// `[batch, heads, queries, capacity]`: `Bool`, true where a key is seen, or the operands' type, added to the score.
    /// Minus infinity hides a key as false does.
    pub mask: Option<Tensor>,
    /// Whether a query sees only keys up to its own position.
    pub causal: bool,
    /// With `Some(w)`, a query at position `p` sees only keys after `p - w`.
    pub window: Option<usize>,
    /// An `F32`.
    pub scale: Scalar,
    /// `[batch, queries, heads, value_size]`: the heads of a token lie together.
    pub out: ParamId,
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
    /// `F32 [batch, value_heads, key_size, value_size]`, row-major, updated in place.
    pub state: ParamId,
    /// `[batch, tokens, value_heads, value_size]`.
    pub out: ParamId,
}

/// The inclusive running combination along the middle axis. The type is never a half type.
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
    /// How an update meets the element; `None` replaces it. With `Sum` or `Prod` the type is never a half type.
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
}

impl Weight {
    /// A product with a matrix that is not packed.
    pub fn dense(matrix: Tensor, result: ParamId) -> Weight {
        Weight { matrix, packing: None, result }
    }

    /// The matrix, and what lies beside it.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.matrix].into_iter().chain(self.packing.iter().flat_map(|packing| &packing.beside))
    }
}

impl Matvec {
    /// The most columns of the results that one point of an epilogue loads.
    pub const MAX_COLUMNS: usize = 4;
}

impl Attention {
    /// The largest key or value size.
    pub const MAX_HEAD_SIZE: usize = 256;

    /// The most keys that a sequence can have.
    pub fn capacity(&self) -> usize {
        self.k.layout.shape[2] * self.page_table.as_ref().map_or(1, |table| table.layout.shape[1])
    }
}

impl DeltaRule {
    /// The largest key or value size.
    pub const MAX_HEAD_SIZE: usize = 256;
}
