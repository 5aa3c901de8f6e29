//! The delta rule's inputs split into chunks of tokens, and all that follows from each chunk before its state is known.
//!
//! Arrays are `[chunks, batch, value_heads, rows, columns]`, in the state's type. With `S` the state before a chunk:
//!
//! ```text
//! A = strictly_lower(β K Kᵀ ⊙ D)    T = (I + A)⁻¹    W = T (β a K)    V' = T (β V) - W S
//! O = a Q S + (Q Kᵀ ⊙ D) V'         S' = a[last] S + (D[last]ᵀ K)ᵀ V'
//! ```

use super::transposed;
use crate::{Array, DType, concatenate, s, shape, r#where};

/// The tokens of a full chunk.
const CHUNK: usize = 64;

/// How tokens are laid out as chunks, the last of which is padded with tokens that leave the state alone.
#[derive(Clone, Copy)]
pub(super) struct ChunkLayout {
    tokens: usize,
    heads: usize,
    /// The tokens of a chunk: a power of two.
    pub size: usize,
    dtype: DType,
}

pub(super) struct Chunks {
    pub layout: ChunkLayout,
    pub q: Array,
    pub k: Array,
    pub v: Array,
    pub beta: Array,
    /// `a`: the decay from the start of the chunk through each token.
    pub from_start: Array,
    /// `D`: the decay from the token of a column to that of a row, and 0 above the diagonal.
    pub between: Array,
    /// `D[last]ᵀ`: the decay from each token to the end of the chunk.
    pub to_end: Array,
    /// `a[last]`: the decay of the whole chunk.
    pub across: Array,
    /// `A` without its factor `β`.
    pub overlaps: Array,
    /// `Q Kᵀ ⊙ D`.
    pub scores: Array,
    /// `T`.
    pub inverse: Array,
    /// `W`.
    pub erased: Array,
    /// The matrix by which a chunk multiplies its state.
    pub transition: Array,
    /// `S`.
    pub states: Array,
    /// `V'`: what each token adds to the state under its key.
    pub written: Array,
    /// The state after the last chunk, `[batch, value_heads, key_size, value_size]`.
    pub last_state: Array,
}

impl ChunkLayout {
    /// Chunks of `[batch, tokens, heads, size]`, with each key head repeated for its value heads.
    pub fn split(self, x: &Array) -> Array {
        let (batch, heads, width, count) = (x.dim(0), x.dim(2), x.dim(3), self.tokens.div_ceil(self.size));
        let mut x = x.astype(self.dtype);
        if !self.tokens.is_multiple_of(self.size) {
            let zeros = Array::zeros(&[batch, count * self.size, heads, width], self.dtype);
            x = zeros.slice_update(s![.., ..self.tokens], x);
        }
        let chunks = x.reshape(&[batch, count, self.size, heads, 1, width]).transpose([1, 0, 3, 4, 2, 5]);
        let repeated = chunks.broadcast_to(&[count, batch, heads, self.heads / heads, self.size, width]);
        repeated.reshape(&[count, batch, self.heads, self.size, width]).copy()
    }

    /// Chunks as tokens again, with the shape and type of `like`. The value heads of a key head add up.
    pub fn join(self, chunks: &Array, like: &Array) -> Array {
        let (count, batch, heads, width) = (chunks.dim(0), chunks.dim(1), like.dim(2), chunks.dim(4));
        let summed = chunks.reshape(&[count, batch, heads, self.heads / heads, self.size, width]).sum(3);
        let padded = summed.transpose([1, 0, 3, 2, 4]).reshape(&[batch, count * self.size, heads, width]);
        padded.slice(s![.., ..self.tokens]).reshape(like.shape()).astype(like.dtype())
    }

    /// The matrices with zeros on and above the diagonal.
    pub fn strictly_lower(self, matrices: impl crate::Operand) -> Array {
        let (row, column) = indices(self.size);
        r#where(&row.greater(column), matrices, 0.0)
    }
}

impl Chunks {
    pub fn new(inputs: &[Array]) -> Chunks {
        let (tokens, state) = (inputs[0].dim(1), &inputs[5]);
        let size = tokens.next_power_of_two().min(CHUNK);
        let layout = ChunkLayout { tokens, heads: state.dim(1), size, dtype: state.dtype() };
        let [q, k, v] = [0, 1, 2].map(|input| layout.split(&inputs[input]));
        let [g, beta] = [3, 4].map(|input| layout.split(&inputs[input].expand_dims(-1)));

        // Each span has a sum of its own. A difference of two running sums would cancel after a steep decay.
        let (row, column) = indices(size);
        let between = r#where(&row.less(column), 0.0, layout.strictly_lower(&g).cumsum(-2).exp());
        let from_start = g.cumsum(-2).exp();
        let last_row = |matrices: &Array| matrices.slice(s![.., .., .., size - 1..]);
        let (to_end, across) = (transposed(&last_row(&between)), last_row(&from_start));

        let overlaps = layout.strictly_lower(k.matmul(&transposed(&k)) * &between);
        let scores = q.matmul(&transposed(&k)) * &between;
        let inverse = unit_lower_inverse(&(&beta * &overlaps));
        let (erased, fresh) = (inverse.matmul(&(&beta * &from_start * &k)), inverse.matmul(&(&beta * &v)));
        let keys_at_end = transposed(&(&to_end * &k));
        let transition = identity(k.dim(-1), layout.dtype) * &across - keys_at_end.matmul(&erased);
        let (states, last_state) = scan(state, &transition, &keys_at_end.matmul(&fresh));
        let written = fresh - erased.matmul(&states);
        Chunks {
            layout,
            q,
            k,
            v,
            beta,
            from_start,
            between,
            to_end,
            across,
            overlaps,
            scores,
            inverse,
            erased,
            transition,
            states,
            written,
            last_state,
        }
    }
}

/// Runs `state ← matrices[i] · state + offsets[i]`. Returns the state before each step, and that after the last.
pub(super) fn scan(start: &Array, matrices: &Array, offsets: &Array) -> (Array, Array) {
    let mut state = start.expand_dims(0);
    let mut before = Vec::new();
    for step in 0..matrices.dim(0) {
        let next = matrices.slice(s![step..step + 1]).matmul(&state) + offsets.slice(s![step..step + 1]);
        before.push(std::mem::replace(&mut state, next));
    }
    (concatenate(&before, 0), state.reshape(start.shape()))
}

/// `(I + lower)⁻¹` for strictly lower matrices whose size is a power of two.
///
/// Each round joins the inverses of two neighbouring diagonal blocks. The shorter product of `I + (-lower)^(2ⁿ)` would
/// lose every digit when keys repeat.
fn unit_lower_inverse(lower: &Array) -> Array {
    let size = lower.dim(-1);
    let (row, column) = indices(size);
    let together = |block: usize| row.floor_divide(block).equal(column.floor_divide(block));
    let mut inverse = identity(size, lower.dtype()) - r#where(&together(2), lower, 0.0);
    for block in (1..size.ilog2()).map(|round| 1 << round) {
        let corners = r#where(&together(2 * block).not_equal(together(block)), lower, 0.0);
        inverse = &inverse - inverse.matmul(&corners).matmul(&inverse);
    }
    inverse
}

/// The row and the column of each element of a square matrix.
pub(super) fn indices(size: usize) -> (Array, Array) {
    (Array::arange(size).reshape(shape![size, 1]), Array::arange(size))
}

fn identity(size: usize, dtype: DType) -> Array {
    let (row, column) = indices(size);
    row.equal(column).astype(dtype)
}
