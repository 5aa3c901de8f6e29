//! The reference implementation of attention.

use super::{Buffer, add_scaled, clamp, dot, pairs};
use crate::{Attention, DType, Expr, Scalar, ScoreExpr, Tensor, Value};

pub(super) fn run(op: &Attention, buffers: &mut [Buffer]) {
    let ([batch, heads, queries, _], [_, kv_heads, _, value_size]) = (op.q.dims(), op.v.dims());
    let mut out = vec![0.0; batch * queries * heads * value_size];
    let mut log_sum_exps = vec![0.0; batch * queries * heads];
    let group = heads / kv_heads;
    for (sequence, kv_head) in pairs(batch, kv_heads) {
        let scales = |which: usize| op.scales.as_ref().map(|scales| &scales[which]);
        let keys = paged(op, (&op.k, scales(0)), buffers, sequence, kv_head);
        let values = paged(op, (&op.v, scales(1)), buffers, sequence, kv_head);
        for (member, query) in pairs(group, queries) {
            let head = kv_head * group + member;
            let (at, row) = ([sequence, head, query], (sequence * queries + query) * heads + head);
            let scores = scores(op, buffers, at, &keys);
            let sink = op.sinks.as_ref().map(|sinks| sinks.at(buffers, &at).to_f64());
            let (largest, total) = denominator(scores.iter().map(|&(_, score)| score).chain(sink));
            for (key, score) in scores {
                add_scaled(
                    &mut out[row * value_size..][..value_size],
                    libm::exp(score - largest) / total,
                    &values[key],
                );
            }
            log_sum_exps[row] = largest + libm::log(total);
        }
    }
    buffers[op.out].set_floats(&out);
    if let Some(log_sum_exp) = op.log_sum_exp {
        buffers[log_sum_exp].set_floats(&log_sum_exps);
    }
}

/// The keys or the values of one head of a sequence, up to its length.
fn paged(
    op: &Attention,
    (cache, scales): (&Tensor, Option<&Tensor>),
    buffers: &[Buffer],
    sequence: usize,
    kv_head: usize,
) -> Vec<Vec<f64>> {
    let [pages, _, page_size, _] = cache.dims();
    let length = match &op.lengths {
        Some(lengths) => clamp(lengths.at(buffers, &[sequence]), op.capacity() + 1),
        None => op.capacity(),
    };
    let page = |number: usize| match &op.page_table {
        Some(table) => clamp(table.at(buffers, &[sequence, number]), pages),
        None => sequence,
    };
    let vector = |key: usize| {
        let slot = [page(key / page_size), kv_head, key % page_size];
        let scale = scales.map_or(1.0, |scales| scales.at(buffers, &slot).to_f64());
        cache.vector(buffers, &slot).into_iter().map(|element| element * scale).collect()
    };
    (0..length).map(vector).collect()
}

/// Each key that has a weight for a query, with its score.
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
        let score = modified(op, buffers, at, op.scale.to_f64() * dot(&q, &keys[key]), [position, key as i128]);
        (bias != f64::NEG_INFINITY && score != f64::NEG_INFINITY).then_some((key, score + bias))
    };
    (0..keys.len()).filter(in_reach).filter_map(score).collect()
}

/// What the score body, if there is one, makes of a score. `positions` are those of the query and of the key.
fn modified(op: &Attention, buffers: &[Buffer], at: [usize; 3], score: f64, positions: [i128; 2]) -> f64 {
    let Some(body) = &op.score else { return score };
    let mut values: Vec<Scalar> = Vec::with_capacity(body.instrs.len());
    for &(dtype, ref expr) in &body.instrs {
        let of = |value: Value| values[value.index()];
        let value = match *expr {
            ScoreExpr::Score => Scalar::from_f64(dtype, score),
            ScoreExpr::QueryPosition => Scalar::from_i128(dtype, positions[0]),
            ScoreExpr::KeyPosition => Scalar::from_i128(dtype, positions[1]),
            ScoreExpr::Lookup { table, index } => {
                let (table, [sequence, head, query]) = (&op.tables[table], at);
                table.at(buffers, &[sequence, head, query, clamp(of(index), table.layout.shape[3])])
            }
            ScoreExpr::Arithmetic(ref expr) => match *expr {
                Expr::Const(value) | Expr::Arg(value) => value,
                Expr::Unary(op, x) => op.apply(of(x)),
                Expr::Binary(op, a, b) => op.apply(of(a), of(b)),
                Expr::Select(condition, a, b) => of(if of(condition).bits() != 0 { a } else { b }),
                Expr::Cast(x) => of(x).cast(dtype),
                Expr::Bitcast(x) => Scalar::from_bits(dtype, of(x).bits()),
                Expr::Index(_) | Expr::Load(_) | Expr::Reduce(..) => unreachable!("the body has been verified"),
            },
        };
        values.push(value);
    }
    values[body.result.index()].to_f64()
}

/// The largest score, and the sum of the weights relative to it.
fn denominator(scores: impl Iterator<Item = f64> + Clone) -> (f64, f64) {
    let largest = scores.clone().fold(f64::MIN, f64::max);
    (largest, scores.map(|score| libm::exp(score - largest)).sum())
}
