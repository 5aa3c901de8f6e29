//! The gated delta rule, the linear attention of hybrid models.

use ferrofuse_ir::DeltaRule;

use super::attention::integers;
use super::{common_float, rules};
use crate::error::{bail, ensure};
use crate::graph::Op;
use crate::ops::{is_tuned, working_type};
use crate::{Array, Result};

/// Longer inputs are normalised once beforehand, and may then go through a GPU's tensor cores in chunks.
const MAX_TOKENS_NORMALIZED_IN_KERNEL: usize = 15;

/// For each token in turn: `S ← eᵍ S`, `S ← S + k (β (v - Sᵀk))ᵀ`, `o = Sᵀq`. Returns the outputs and the last state.
///
/// | array | shape |
/// | --- | --- |
/// | `q`, `k` | `[batch, tokens, key_heads, key_size]` |
/// | `v`, the outputs | `[batch, tokens, value_heads, value_size]` |
/// | `g`, at most 0, and `beta` | `[batch, tokens, value_heads]` |
/// | `state` | `[batch, value_heads, key_size, value_size]` |
///
/// Value head `h` uses key head `h / (value_heads / key_heads)`. The state is `f32`, or `f64` for `f64` inputs, and is
/// updated in place if nothing else holds it. Sizes over 256 and `f64` run as ordinary ops, more slowly.
///
/// ```
/// use ferrofuse::fast::gated_delta_rule;
/// use ferrofuse::{Array, DType};
///
/// // One token stores a value under a key, and reads it back with the same key.
/// let key = Array::from_slice(&[0.0f32, 1.0], &[1, 1, 1, 2]);
/// let value = Array::from_slice(&[3.0f32, 4.0], &[1, 1, 1, 2]);
/// let (g, beta) = (Array::zeros(&[1, 1, 1], DType::F32), Array::ones(&[1, 1, 1], DType::F32));
/// let (out, state) = gated_delta_rule(&key, &key, &value, &g, &beta, &Array::zeros(&[1, 1, 2, 2], DType::F32));
/// assert_eq!(out.to_vec::<f32>()?, [3.0, 4.0]);
/// assert_eq!(state.to_vec::<f32>()?, [0.0, 0.0, 3.0, 4.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn gated_delta_rule(q: &Array, k: &Array, v: &Array, g: &Array, beta: &Array, state: &Array) -> (Array, Array) {
    apply("gated_delta_rule", [q, k, v, g, beta, state], None, false)
}

/// [`gated_delta_rule`] with each query and key `x` replaced by `x / √(x · x + 10⁻⁶)`, as in a Gated DeltaNet.
///
/// For a few tokens, as in decoding, the kernel does that itself, which saves a launch.
///
/// ```
/// use ferrofuse::fast::normalized_gated_delta_rule;
/// use ferrofuse::{Array, DType};
///
/// let key = Array::from_slice(&[0.0f32, 8.0], &[1, 1, 1, 2]);
/// let value = Array::from_slice(&[3.0f32, 4.0], &[1, 1, 1, 2]);
/// let (g, beta) = (Array::zeros(&[1, 1, 1], DType::F32), Array::ones(&[1, 1, 1], DType::F32));
/// let state = Array::zeros(&[1, 1, 2, 2], DType::F32);
/// let (out, _) = normalized_gated_delta_rule(&key, &key, &value, &g, &beta, &state);
/// assert!(out.allclose(&value).item::<bool>()?);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn normalized_gated_delta_rule(
    q: &Array,
    k: &Array,
    v: &Array,
    g: &Array,
    beta: &Array,
    state: &Array,
) -> (Array, Array) {
    apply("normalized_gated_delta_rule", [q, k, v, g, beta, state], None, true)
}

/// [`normalized_gated_delta_rule`] where the states of many sequences lie in one array, as in a server.
///
/// `slots` are integers `[batch]`, no two the same, that index the first axis of `states`. The kernel updates those
/// states where they lie, and all states are returned. A sequence whose slot is out of range, or negative, is padding:
/// it changes nothing, and its outputs are zero.
///
/// ```
/// use ferrofuse::fast::normalized_gated_delta_rule_in_slots;
/// use ferrofuse::{Array, DType};
///
/// let (key, value) = (Array::full(&[1, 1, 1, 1], 8.0f32), Array::full(&[1, 1, 1, 1], 3.0f32));
/// let (g, beta) = (Array::zeros(&[1, 1, 1], DType::F32), Array::ones(&[1, 1, 1], DType::F32));
/// let (states, slots) = (Array::zeros(&[3, 1, 1, 1], DType::F32), Array::from([1]));
/// let (_, states) = normalized_gated_delta_rule_in_slots(&key, &key, &value, &g, &beta, &states, &slots);
/// assert!(states.reshape(&[3]).allclose(&Array::from([0.0f32, 3.0, 0.0])).item::<bool>()?);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn normalized_gated_delta_rule_in_slots(
    q: &Array,
    k: &Array,
    v: &Array,
    g: &Array,
    beta: &Array,
    states: &Array,
    slots: &Array,
) -> (Array, Array) {
    apply("normalized_gated_delta_rule_in_slots", [q, k, v, g, beta, states], Some(slots), true)
}

#[track_caller]
fn apply(name: &'static str, inputs: [&Array; 6], slots: Option<&Array>, normalizes: bool) -> (Array, Array) {
    let [out, state] = Array::ops(name, &Vec::from_iter(inputs.into_iter().chain(slots)), || {
        check_shapes(inputs, slots.is_some())?;
        let [q, k, v, g, beta, state] = inputs;
        let slots = slots.map(|slots| integers("the slots", slots, &[q.dim(0)])).transpose()?;
        let dtype = common_float([q, k, v]);
        let [q, k, v] = [q, k, v].map(|x| x.astype(dtype));
        let [g, beta, state] = [g, beta, state].map(|x| x.astype(working_type(dtype)));
        if q.size() == 0 || v.size() == 0 || state.size() == 0 {
            return Ok([Array::zeros(v.shape(), dtype), state]);
        }
        let has_kernel = is_tuned(dtype) && q.dim(3).max(v.dim(3)) <= DeltaRule::MAX_HEAD_SIZE;
        let in_kernel = normalizes && has_kernel && q.dim(1) <= MAX_TOKENS_NORMALIZED_IN_KERNEL;
        let [q, k] = [q, k].map(|x| if normalizes && !in_kernel { rules::normalized(&x) } else { x });
        if !has_kernel {
            let rule = |own| rules::delta_rule_decomposed(&[q, k, v, g, beta, own]);
            return match slots {
                Some(slots) => rules::Slots::new(&slots, &state).apply(&state, rule),
                None => rule(state),
            };
        }
        let results = [(v.shape(), dtype), (state.shape(), state.dtype())];
        let inputs = Vec::from_iter([&q, &k, &v, &g, &beta, &state].into_iter().chain(&slots));
        let results = Array::primitives(Op::DeltaRule { normalizes: in_kernel }, &inputs, &results)?;
        Ok([results[0].clone(), results[1].clone()])
    });
    (out, state)
}

fn check_shapes([q, k, v, g, beta, state]: [&Array; 6], has_slots: bool) -> Result<()> {
    let (&[batch, tokens, key_heads, key_size], &[_, _, value_heads, value_size]) = (q.shape(), v.shape()) else {
        bail!(Shape, "q, k and v must be [batch, tokens, heads, size]")
    };
    let states = state.shape().first().copied().filter(|_| has_slots).unwrap_or(batch);
    let expected: [(&str, &Array, &[usize]); 5] = [
        ("k", k, q.shape()),
        ("v", v, &[batch, tokens, value_heads, value_size]),
        ("g", g, &[batch, tokens, value_heads]),
        ("beta", beta, &[batch, tokens, value_heads]),
        ("the state", state, &[states, value_heads, key_size, value_size]),
    ];
    for (name, array, shape) in expected {
        ensure!(array.shape() == shape, Shape, "{name} must be {shape:?}, not {:?}", array.shape());
    }
    let grouped = value_heads.is_multiple_of(key_heads);
    ensure!(grouped, Shape, "{value_heads} value heads are no multiple of {key_heads} key heads");
    Ok(())
}
