//! The reference implementation of the gated delta rule.

use super::{Buffer, add_scaled, pairs};
use crate::DeltaRule;

pub(super) fn run(op: &DeltaRule, buffers: &mut [Buffer]) {
    let ([batch, tokens, key_heads, key_size], [_, _, heads, value_size]) = (op.q.dims(), op.v.dims());
    let state_size = key_size * value_size;
    let mut states: Vec<f64> =
        (0..op.states * heads * state_size).map(|at| buffers[op.state].get(at).to_f64()).collect();
    let mut out = vec![0.0; batch * tokens * heads * value_size];
    for (sequence, head) in pairs(batch, heads) {
        let slot = op.slots.as_ref().map_or(sequence as f64, |slots| slots.at(buffers, &[sequence]).to_f64());
        if !(0.0..op.states as f64).contains(&slot) {
            continue;
        }
        let state = &mut states[(slot as usize * heads + head) * state_size..][..state_size];
        for token in 0..tokens {
            let at = [sequence, token, head];
            let [q, k] = [&op.q, &op.k].map(|x| x.vector(buffers, &[sequence, token, head / (heads / key_heads)]));
            let [q, k] = if op.normalizes { [q, k].map(normalized) } else { [q, k] };
            let [g, beta] = [&op.g, &op.beta].map(|x| x.at(buffers, &at).to_f64());

            let decay = libm::exp(g);
            state.iter_mut().for_each(|element| *element *= decay);
            let mut error = op.v.vector(buffers, &at);
            add_scaled(&mut error, -1.0, &recall(state, &k));
            state.chunks_mut(value_size).zip(&k).for_each(|(row, k)| add_scaled(row, beta * k, &error));
            let start = ((sequence * tokens + token) * heads + head) * value_size;
            out[start..][..value_size].copy_from_slice(&recall(state, &q));
        }
    }
    buffers[op.state].set_floats(&states);
    buffers[op.out].set_floats(&out);
}

fn normalized(vector: Vec<f64>) -> Vec<f64> {
    let length = (vector.iter().map(|x| x * x).sum::<f64>() + f64::from(DeltaRule::NORM_EPS)).sqrt();
    vector.iter().map(|x| x / length).collect()
}

/// `stateᵀ key`.
fn recall(state: &[f64], key: &[f64]) -> Vec<f64> {
    let mut value = vec![0.0; state.len() / key.len()];
    state.chunks(value.len()).zip(key).for_each(|(row, &weight)| add_scaled(&mut value, weight, row));
    value
}
