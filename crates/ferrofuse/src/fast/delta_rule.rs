//! The gated delta rule, the linear attention of hybrid models.

use ferrofuse_ir::DeltaRule;

use crate::error::{bail, ensure};
use crate::graph::Op;
use crate::ops::is_tuned;
use crate::{Array, DType, promote_types};

/// For each token in turn: `S ← eᵍ S`, `S ← S + k (β (v - Sᵀk))ᵀ`, `o = Sᵀq`. Returns the outputs and the last state.
///
/// `q` and `k` are `[batch, tokens, key_heads, key_size]`, `v` and the outputs `[batch, tokens, value_heads,
/// value_size]`, `g` and `beta` `[batch, tokens, value_heads]`, and the `f32` state `[batch, value_heads, key_size,
/// value_size]`. The state is updated in place if nothing else holds it.
#[track_caller]
pub fn gated_delta_rule(q: &Array, k: &Array, v: &Array, g: &Array, beta: &Array, state: &Array) -> (Array, Array) {
    let [out, state] = Array::ops("gated_delta_rule", &[q, k, v, g, beta, state], || {
        let (&[batch, tokens, key_heads, key_size], &[.., value_heads, value_size]) = (q.shape(), v.shape()) else {
            bail!(Shape, "q, k and v must be [batch, tokens, heads, size]")
        };
        let (gates, states) = ([batch, tokens, value_heads], [batch, value_heads, key_size, value_size]);
        let fits =
            k.shape() == q.shape() && v.shape().starts_with(&gates) && g.shape() == gates && beta.shape() == gates;
        ensure!(fits && state.shape() == states && value_heads.is_multiple_of(key_heads), Shape, "the shapes differ");
        let dtype = promote_types(promote_types(q.dtype(), k.dtype()), v.dtype());
        ensure!(is_tuned(dtype) && key_size.max(value_size) <= DeltaRule::MAX_HEAD_SIZE, DType, "no kernel for this");
        let [q, k, v] = [q, k, v].map(|x| x.astype(dtype));
        let [g, beta, state] = [g, beta, state].map(|x| x.astype(DType::F32));
        let results = [(v.shape(), dtype), (state.shape(), DType::F32)];
        let results = Array::primitives(Op::DeltaRule, &[&q, &k, &v, &g, &beta, &state], &results)?;
        Ok([results[0].clone(), results[1].clone()])
    });
    (out, state)
}
