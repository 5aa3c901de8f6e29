//! The gated delta rule, token by token.
//!
//! The columns of a state `S` are independent. Each task keeps a strip of them in the L1 cache, and makes one pass over
//! it for each token, which updates `S` and computes both the output `Sᵀq` and the next token's `Sᵀk`.

use ferrofuse_ir::{DeltaRule, Param};

use crate::dense::DenseLoops;
use crate::memory::{Address, Scratch};
use crate::pool::{self, Cost};
use crate::routine::Routine;
use crate::simd::{InstructionSet, MAX_LANES, Vector, vectorized, with_vector};
use crate::view::View;

/// The vectors across a strip.
const VECTORS: usize = 4;

pub(crate) struct DeltaRuleRoutine {
    op: DeltaRule,
    loops: &'static DenseLoops,
    /// Moves `f32` to and from the state.
    floats: &'static DenseLoops,
    advance: unsafe fn(&TokenPass),
}

/// One token's pass over a strip. `state` has `key_size` rows of a strip's width; `q`, `k` and `next_k` that many
/// elements; and the others one row.
struct TokenPass {
    state: *mut f32,
    key_size: usize,
    decay: f32,
    beta: f32,
    q: *mut f32,
    k: *mut f32,
    next_k: *mut f32,
    /// The value, which is replaced by the output.
    v: *mut f32,
    /// `Sᵀk`, which is replaced by `Sᵀ next_k`.
    prediction: *mut f32,
}

impl DeltaRuleRoutine {
    pub fn new(op: &DeltaRule, params: &[Param], set: InstructionSet) -> DeltaRuleRoutine {
        DeltaRuleRoutine {
            op: op.clone(),
            loops: DenseLoops::new(set, params[op.out].dtype),
            floats: DenseLoops::new(set, params[op.state].dtype),
            advance: with_vector!(set, V => advance::<V>),
        }
    }

    fn width(&self) -> usize {
        VECTORS * self.loops.lanes
    }

    /// Takes the strip from `column` on of one head of one sequence through all tokens.
    unsafe fn run_strip(&self, params: &[Address], [sequence, head, column]: [usize; 3]) {
        let DeltaRuleRoutine { op, loops, floats, .. } = self;
        let view = |tensor| View::<4>::new(tensor, params, loops.size);
        let (q, k, v) = (view(&op.q), view(&op.k), view(&op.v));
        let (g, beta) = (View::<3>::new(&op.g, params, floats.size), View::<3>::new(&op.beta, params, floats.size));
        let ([_, tokens, heads, value_size], [_, _, key_heads, key_size]) = (v.dims, k.dims);
        let (key_head, width) = (head / (heads / key_heads), self.width());
        let (columns, padded) = (width.min(value_size - column), key_size.next_multiple_of(MAX_LANES));
        let (_scratch, [state, query, key, next_k, value, prediction]) =
            Scratch::with_parts([key_size * width, padded, padded, padded, width, width]);
        let out = |token: usize| {
            let position = ((sequence * tokens + token) * heads + head) * value_size + column;
            params[op.out].element(position as i64, loops.size)
        };
        // SAFETY: there is a slot for each sequence.
        let slot_in =
            |slots| unsafe { View::<1>::new(slots, params, size_of::<i32>()).get::<u32>([sequence]) } as usize;
        let slot = op.slots.as_ref().map_or(sequence, slot_in);
        if slot >= op.states {
            // SAFETY: these columns belong to this task.
            return (0..tokens).for_each(|token| unsafe { out(token).0.write_bytes(0, columns * loops.size) });
        }
        let stored = |row: usize| {
            params[op.state]
                .element((((slot * heads + head) * key_size + row) * value_size + column) as i64, floats.size)
        };
        // SAFETY: the callers below give a row of `q` or `k`, and scratch memory with room for it.
        let widen_key = |from, to: *mut f32| unsafe {
            (loops.widen)(from, key_size, to);
            if op.normalizes {
                normalize(std::slice::from_raw_parts_mut(to, key_size));
            }
        };
        let mut pass =
            TokenPass { state, key_size, decay: 1.0, beta: 0.0, q: query, k: key, next_k, v: value, prediction };
        // SAFETY: all indices are in range, the scratch memory has room, and these columns belong to this task.
        unsafe {
            if columns < width {
                state.write_bytes(0, key_size * width);
            }
            (0..key_size).for_each(|row| (floats.widen)(stored(row), columns, state.add(row * width)));
            // A first pass that changes nothing computes `Sᵀk` for the first key.
            for (part, words) in [(query, padded), (key, padded), (value, width), (prediction, width)] {
                part.write_bytes(0, words);
            }
            widen_key(k.at([sequence, 0, key_head, 0]), pass.next_k);
            (self.advance)(&pass);
            for token in 0..tokens {
                std::mem::swap(&mut pass.k, &mut pass.next_k);
                widen_key(k.at([sequence, (token + 1).min(tokens - 1), key_head, 0]), pass.next_k);
                widen_key(q.at([sequence, token, key_head, 0]), query);
                (loops.widen)(v.at([sequence, token, head, column]), columns, value);
                (pass.decay, pass.beta) =
                    (g.get::<f32>([sequence, token, head]).exp(), beta.get([sequence, token, head]));
                (self.advance)(&pass);
                (loops.narrow)(value, columns, out(token));
            }
            (0..key_size).for_each(|row| (floats.narrow)(state.add(row * width), columns, stored(row)));
        }
    }
}

fn normalize(vector: &mut [f32]) {
    let length = (vector.iter().map(|x| x * x).sum::<f32>() + DeltaRule::NORM_EPS).sqrt();
    vector.iter_mut().for_each(|x| *x /= length);
}

unsafe fn advance<V: Vector>(pass: &TokenPass) {
    vectorized!(V, {
        let TokenPass { state, key_size, q, k, next_k, v, prediction, .. } = *pass;
        let decay = V::splat(pass.decay);
        let [mut delta, mut output, mut next] = [[V::zero(); VECTORS]; 3];
        // SAFETY: the caller vouches for each address.
        unsafe {
            for (i, delta) in delta.iter_mut().enumerate() {
                let (value, predicted) = (V::load(v.add(i * V::LANES)), V::load(prediction.add(i * V::LANES)));
                *delta = V::splat(pass.beta) * (value - decay * predicted);
            }
            for row in 0..key_size {
                let (q, k, next_k) = (V::splat(*q.add(row)), V::splat(*k.add(row)), V::splat(*next_k.add(row)));
                for i in 0..VECTORS {
                    let at = state.add((row * VECTORS + i) * V::LANES);
                    let updated = k.mul_add(delta[i], decay * V::load(at));
                    updated.store(at);
                    (output[i], next[i]) = (q.mul_add(updated, output[i]), next_k.mul_add(updated, next[i]));
                }
            }
            for i in 0..VECTORS {
                output[i].store(v.add(i * V::LANES));
                next[i].store(prediction.add(i * V::LANES));
            }
        }
    })
}

impl Routine for DeltaRuleRoutine {
    fn cost(&self) -> Cost {
        let [batch, tokens, heads, value_size] = self.op.v.dims();
        self.floats.cost(batch * heads * value_size * self.op.k.layout.shape[3], 4 * (tokens + 1))
    }

    unsafe fn run(&self, params: &[Address]) {
        let [batch, _, heads, value_size] = self.op.v.dims();
        let strips = value_size.div_ceil(self.width());
        pool::for_each(batch * heads * strips, self.cost(), &|task| {
            let strip = [task / strips / heads, task / strips % heads, task % strips * self.width()];
            // SAFETY: the caller vouches for the parameters.
            unsafe { self.run_strip(params, strip) }
        });
    }
}
