//! The meaning of attention and of the gated delta rule.

use super::{Buffer, clamp, dot, pairs};
use crate::{Attention, DType, DeltaRule, Tensor};

pub(super) fn attention(op: &Attention, buffers: &mut [Buffer]) {
    let ([batch, heads, queries, _], [_, kv_heads, _, value_size]) = (op.q.dims(), op.v.dims());
    let mut out = vec![0.0; batch * queries * heads * value_size];
    let group = heads / kv_heads;
    for (sequence, kv_head) in pairs(batch, kv_heads) {
        let [keys, values] = [&op.k, &op.v].map(|cache| paged(op, cache, buffers, sequence, kv_head));
        for (member, query) in pairs(group, queries) {
            let head = kv_head * group + member;
            let row = &mut out[((sequence * queries + query) * heads + head) * value_size..][..value_size];
            for (key, weight) in softmax(scores(op, buffers, [sequence, head, query], &keys)) {
                add_scaled(row, weight, &values[key]);
            }
        }
    }
    buffers[op.out].set_floats(&out);
}

/// The keys or the values of one head of a sequence, up to its length.
fn paged(op: &Attention, cache: &Tensor, buffers: &[Buffer], sequence: usize, kv_head: usize) -> Vec<Vec<f64>> {
    let [pages, _, page_size, _] = cache.dims();
    let length = match &op.lengths {
        Some(lengths) => clamp(lengths.at(buffers, &[sequence]), op.capacity() + 1),
        None => op.capacity(),
    };
    let page = |number: usize| match &op.page_table {
        Some(table) => clamp(table.at(buffers, &[sequence, number]), pages),
        None => sequence,
    };
    (0..length).map(|key| cache.vector(buffers, &[page(key / page_size), kv_head, key % page_size])).collect()
}

/// Each key that a query sees, with its score.
fn scores(op: &Attention, buffers: &[Buffer], at: [usize; 3], keys: &[Vec<f64>]) -> Vec<(usize, f64)> {
    let ([sequence, head, query], [_, _, queries, _]) = (at, op.q.dims());
    let q = op.q.vector(buffers, &at);
    let position = keys.len() as i128 - queries as i128 + query as i128;
    let in_reach = |&key: &usize| {
        let age = position - key as i128;
        (!op.causal || age >= 0) && op.window.is_none_or(|window| age < window as i128)
    };
    let score = |key: usize| {
        let bias = match op.mask.as_ref().map(|mask| mask.at(buffers, &[sequence, head, query, key])) {
            None => 0.0,
            Some(seen) if seen.dtype() == DType::Bool => [f64::NEG_INFINITY, 0.0][seen.bits() as usize],
            Some(bias) => bias.to_f64(),
        };
        (bias != f64::NEG_INFINITY).then(|| (key, op.scale.to_f64() * dot(&q, &keys[key]) + bias))
    };
    (0..keys.len()).filter(in_reach).filter_map(score).collect()
}

fn softmax(mut scores: Vec<(usize, f64)>) -> impl Iterator<Item = (usize, f64)> {
    let largest = scores.iter().fold(f64::NEG_INFINITY, |largest, &(_, score)| largest.max(score));
    scores.iter_mut().for_each(|(_, score)| *score = libm::exp(*score - largest));
    let sum: f64 = scores.iter().map(|(_, weight)| weight).sum();
    scores.into_iter().map(move |(key, weight)| (key, weight / sum))
}

pub(super) fn delta_rule(op: &DeltaRule, buffers: &mut [Buffer]) {
    let ([batch, tokens, key_heads, key_size], [_, _, heads, value_size]) = (op.q.dims(), op.v.dims());
    let state_size = key_size * value_size;
    let mut states: Vec<f64> = (0..batch * heads * state_size).map(|at| buffers[op.state].get(at).to_f64()).collect();
    let mut out = vec![0.0; batch * tokens * heads * value_size];
    for ((sequence, head), state) in pairs(batch, heads).zip(states.chunks_mut(state_size)) {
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

fn add_scaled(sum: &mut [f64], weight: f64, vector: &[f64]) {
    sum.iter_mut().zip(vector).for_each(|(sum, element)| *sum += weight * element);
}
