//! The gated delta rule, token by token.
//!
//! The columns of a state are independent. Each task keeps a strip of them in the L1 cache, and passes over it once for
//! each token: that updates it, reads the output, and reads what it holds for the next token's key.

use ferrofuse_ir::{DeltaRule, Param};

use crate::InstructionSet;
use crate::memory::{Address, Scratch};
use crate::pool::{self, Cost};
use crate::product::Products;
use crate::program::Routine;
use crate::simd::{MAX_LANES, Vector, vectorized, with_vector};
use crate::view::View;

/// The vectors across a strip.
const VECTORS: usize = 4;

pub(crate) struct Plan {
    op: DeltaRule,
    products: &'static Products,
    /// Moves `f32` to and from the state.
    floats: &'static Products,
    advance: unsafe fn(&Pass),
}

/// One token's pass over a strip. `state` has `key_size` rows of a strip's width; `q`, `k` and `next_k` that many
/// elements; and the others one row.
struct Pass {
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
    recalled: *mut f32,
}

impl Plan {
    pub fn new(op: &DeltaRule, params: &[Param], set: InstructionSet) -> Plan {
        Plan {
            op: op.clone(),
            products: Products::new(set, params[op.out].dtype),
            floats: Products::new(set, params[op.state].dtype),
            advance: with_vector!(set, V => advance::<V>),
        }
    }

    fn width(&self) -> usize {
        VECTORS * self.products.lanes
    }

    /// Takes the strip from `column` on of one head of one sequence through all tokens.
    unsafe fn run_strip(&self, params: &[Address], [sequence, head, column]: [usize; 3]) {
        let Plan { op, products, floats, .. } = self;
        let [q, k, v] = [&op.q, &op.k, &op.v].map(|tensor| View::<4>::new(tensor, params, products.size));
        let [g, beta] = [&op.g, &op.beta].map(|tensor| View::<3>::new(tensor, params, floats.size));
        let ([_, tokens, heads, value_size], [_, _, key_heads, key_size]) = (v.dims, k.dims);
        let (key_head, width) = (head / (heads / key_heads), self.width());
        let (columns, padded) = (width.min(value_size - column), key_size.next_multiple_of(MAX_LANES));
        let (_scratch, [state, query, key, next_k, value, recalled]) =
            Scratch::with_parts([key_size * width, padded, padded, padded, width, width]);
        let stored = |row: usize| {
            params[op.state]
                .element((((sequence * heads + head) * key_size + row) * value_size + column) as i64, floats.size)
        };
        // SAFETY: the callers below give a row of `q` or `k`, and scratch memory with room for it.
        let widen_key = |from, to: *mut f32| unsafe {
            (products.widen)(from, key_size, to);
            if op.normalizes {
                normalize(std::slice::from_raw_parts_mut(to, key_size));
            }
        };
        let mut pass = Pass { state, key_size, decay: 1.0, beta: 0.0, q: query, k: key, next_k, v: value, recalled };
        // SAFETY: all indices are in range, the scratch memory has room, and these columns belong to this task.
        unsafe {
            if columns < width {
                state.write_bytes(0, key_size * width);
            }
            (0..key_size).for_each(|row| (floats.widen)(stored(row), columns, state.add(row * width)));
            // A first pass that changes nothing reads what the state holds for the first key.
            for (part, words) in [(query, padded), (key, padded), (value, width), (recalled, width)] {
                part.write_bytes(0, words);
            }
            widen_key(k.at([sequence, 0, key_head, 0]), pass.next_k);
            (self.advance)(&pass);
            for token in 0..tokens {
                std::mem::swap(&mut pass.k, &mut pass.next_k);
                widen_key(k.at([sequence, (token + 1).min(tokens - 1), key_head, 0]), pass.next_k);
                widen_key(q.at([sequence, token, key_head, 0]), query);
                (products.widen)(v.at([sequence, token, head, column]), columns, value);
                (pass.decay, pass.beta) =
                    (g.get::<f32>([sequence, token, head]).exp(), beta.get([sequence, token, head]));
                (self.advance)(&pass);
                let position = ((sequence * tokens + token) * heads + head) * value_size + column;
                (products.narrow)(value, columns, params[op.out].element(position as i64, products.size));
            }
            (0..key_size).for_each(|row| (floats.narrow)(state.add(row * width), columns, stored(row)));
        }
    }
}

fn normalize(vector: &mut [f32]) {
    let length = (vector.iter().map(|x| x * x).sum::<f32>() + DeltaRule::NORM_EPS).sqrt();
    vector.iter_mut().for_each(|x| *x /= length);
}

unsafe fn advance<V: Vector>(pass: &Pass) {
    vectorized!(V, {
        let Pass { state, key_size, q, k, next_k, v, recalled, .. } = *pass;
        let decay = V::splat(pass.decay);
        let [mut change, mut output, mut next] = [[V::zero(); VECTORS]; 3];
        // SAFETY: the caller vouches for each address.
        unsafe {
            for (i, change) in change.iter_mut().enumerate() {
                let (wanted, held) = (V::load(v.add(i * V::LANES)), V::load(recalled.add(i * V::LANES)));
                *change = V::splat(pass.beta) * (wanted - decay * held);
            }
            for row in 0..key_size {
                let (q, k, next_k) = (V::splat(*q.add(row)), V::splat(*k.add(row)), V::splat(*next_k.add(row)));
                for i in 0..VECTORS {
                    let at = state.add((row * VECTORS + i) * V::LANES);
                    let updated = k.mul_add(change[i], decay * V::load(at));
                    updated.store(at);
                    (output[i], next[i]) = (q.mul_add(updated, output[i]), next_k.mul_add(updated, next[i]));
                }
            }
            for i in 0..VECTORS {
                output[i].store(v.add(i * V::LANES));
                next[i].store(recalled.add(i * V::LANES));
            }
        }
    })
}

impl Routine for Plan {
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
