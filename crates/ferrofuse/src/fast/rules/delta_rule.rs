//! The gated delta rule and its gradient in the chunked form, by segments of tokens so that memory stays bounded.

use ferrofuse_ir::DeltaRule;

use super::chunks::{Chunks, indices, scan};
use super::{select, transposed};
use crate::fast::gated_delta_rule;
use crate::ops::working_type;
use crate::{Array, Result, concatenate, s, r#where};

/// The tokens whose chunks are worked on together.
const SEGMENT: usize = 1024;

/// What [`Op::DeltaRule`](crate::graph::Op) gives, for any float type and head size.
pub(crate) fn delta_rule_decomposed(inputs: &[Array]) -> Result<[Array; 2]> {
    let (mut parts, mut state) = (Vec::<Array>::new(), inputs[5].clone());
    for start in (0..inputs[0].dim(1)).step_by(SEGMENT) {
        let part = segment(inputs, start, &state, &Vec::from_iter(parts.last().cloned()));
        let Chunks { layout, q, from_start, scores, states, written, last_state, .. } = Chunks::new(&part);
        parts.push(layout.join(&((from_start * q).matmul(&states) + scores.matmul(&written)), &part[2]));
        state = last_state;
    }
    let out = concatenate(&parts, 1);
    out.check().and(state.check()).map(|()| [out, state])
}

/// The gradients of the `needed` inputs, from those of the outputs and of the last state.
pub(crate) fn delta_rule_vjp(inputs: &[Array], cotangents: [&Array; 2], needed: &[bool]) -> Result<Vec<Option<Array>>> {
    let mut states = vec![inputs[5].clone()];
    for end in (SEGMENT..inputs[0].dim(1)).step_by(SEGMENT) {
        let [q, k, v, g, beta, state] = segment(inputs, end - SEGMENT, &states[states.len() - 1], &[]);
        states.push(gated_delta_rule(&q, &k, &v, &g, &beta, &state).1);
    }
    let mut gradients: Vec<Array> = inputs[..5].iter().map(|x| Array::zeros(x.shape(), x.dtype())).collect();
    gradients.push(cotangents[1].clone());
    for (number, state) in states.iter().enumerate().rev() {
        let part = segment(inputs, number * SEGMENT, state, &gradients);
        let tokens = s![.., number * SEGMENT..number * SEGMENT + part[0].dim(1)];
        let (parts, dstate) = segment_vjp(&part, &cotangents[0].slice(tokens), &gradients[5]);
        let placed = gradients.iter().zip(parts).map(|(whole, part)| whole.slice_update(tokens, part));
        gradients = placed.chain([dstate]).collect();
    }
    select(gradients.into_iter().map(Some), needed)
}

/// The same where the queries and keys are [`normalized`] first.
pub(crate) fn normalized_delta_rule_vjp(
    inputs: &[Array],
    cotangents: [&Array; 2],
    needed: &[bool],
) -> Result<Vec<Option<Array>>> {
    let normalized_inputs: Vec<Array> = inputs[..2].iter().map(normalized).chain(inputs[2..].iter().cloned()).collect();
    let mut gradients = delta_rule_vjp(&normalized_inputs, cotangents, needed)?;
    for (gradient, x) in gradients.iter_mut().zip(&inputs[..2]) {
        let (wide, scale) = with_inverse_length(x);
        *gradient = gradient.take().map(|dunit| {
            let (unit, dunit) = (&wide * &scale, dunit.astype(wide.dtype()));
            ((&dunit - &unit * row_dots(&dunit, &unit)) * &scale).astype(x.dtype())
        });
    }
    Ok(gradients)
}

/// The last axis scaled to length 1.
pub(crate) fn normalized(x: &Array) -> Array {
    let (wide, scale) = with_inverse_length(x);
    (scale * wide).astype(x.dtype())
}

fn with_inverse_length(x: &Array) -> (Array, Array) {
    let wide = x.astype(working_type(x.dtype()));
    let scale = (wide.square().sum_keepdims(-1) + DeltaRule::NORM_EPS).rsqrt();
    (wide, scale)
}

/// The inputs of the segment that begins at token `start` with `state`. Work on them waits for `earlier`.
fn segment(inputs: &[Array], start: usize, state: &Array, earlier: &[Array]) -> [Array; 6] {
    let tokens = s![.., start..inputs[0].dim(1).min(start + SEGMENT)];
    std::array::from_fn(|input| if input < 5 { inputs[input].slice(tokens).depends(earlier) } else { state.clone() })
}

/// The gradients of a segment's `q`, `k`, `v`, `g` and `beta`, and that of its first state.
fn segment_vjp(inputs: &[Array], dout: &Array, dlast_state: &Array) -> ([Array; 5], Array) {
    let chunks = Chunks::new(inputs);
    let Chunks { layout, q, k, v, beta, from_start, between, to_end, overlaps, scores, states, written, .. } = &chunks;
    let dout = layout.split(dout);

    // From the last chunk to the first, the gradient of the state that each one leaves.
    let dwritten_here = transposed(scores).matmul(&dout);
    let offsets = transposed(&(from_start * q)).matmul(&dout) - transposed(&chunks.erased).matmul(&dwritten_here);
    let backward = |chunks: &Array| chunks.slice(s![..;-1]);
    let (dnext, dstate) = scan(dlast_state, &backward(&transposed(&chunks.transition)), &backward(&offsets));
    let dnext = backward(&dnext);

    // With `V' = T R`, the errors are `R = β (V - a K S)`.
    let derrors = transposed(&chunks.inverse).matmul(&(dwritten_here + (to_end * k).matmul(&dnext)));
    let dlower = layout.strictly_lower(-derrors.matmul(&transposed(written)));
    let dscores = dout.matmul(&transposed(written));
    let [dreading, drecalling] = [&dout, &derrors].map(|x| x.matmul(&transposed(states)));
    let dkeys_at_end = written.matmul(&transposed(&dnext));

    let (dqk, dkk) = (&dscores * between, &dlower * between * beta);
    let dq = from_start * &dreading + dqk.matmul(k);
    let dk_in_chunk = transposed(&dqk).matmul(q) + (&dkk + transposed(&dkk)).matmul(k);
    let dk = dk_in_chunk - beta * from_start * &drecalling + to_end * &dkeys_at_end;
    let recalled = from_start * row_dots(&drecalling, k);
    let dbeta = row_dots(&derrors, v) - &recalled + row_dots(&dlower, overlaps);

    // Each token's `g` gets the gradients of the logarithms of all decays whose span covers it.
    let is_last = indices(layout.size).0.equal(layout.size - 1);
    let dto_end = r#where(&is_last, transposed(&(to_end * row_dots(&dkeys_at_end, k))), 0.0);
    let dacross = r#where(&is_last, &chunks.across * (&dnext * states).sum_keepdims([-2, -1]), 0.0);
    let dbetween = dscores * scores + dlower * beta * overlaps + dto_end;
    let dfrom_start = from_start * row_dots(&dreading, q) - beta * recalled + dacross;
    let dg = layout.strictly_lower(reverse_cumsum(&dbetween)).sum_keepdims(-1) + reverse_cumsum(&dfrom_start);

    let gradients = [dq, dk, beta * derrors, dg, dbeta];
    (std::array::from_fn(|input| layout.join(&gradients[input], &inputs[input])), dstate)
}

fn row_dots(a: &Array, b: &Array) -> Array {
    (a * b).sum_keepdims(-1)
}

/// The sum of each row of a chunk's matrix and all later rows.
fn reverse_cumsum(matrices: &Array) -> Array {
    let reversed_rows = s![.., .., .., ..;-1];
    matrices.slice(reversed_rows).cumsum(-2).slice(reversed_rows)
}
