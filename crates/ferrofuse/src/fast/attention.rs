//! Scaled dot-product attention.

use ferrofuse_ir::{Attention, Scalar};

use super::{common_float, rules};
use crate::error::{bail, ensure};
use crate::graph::{self, AttentionInputs, Op};
use crate::kernel::Value;
use crate::kernel::score::{Score, ScoreMod};
use crate::ops::{as_float, is_tuned, working_type};
use crate::{Array, DType, Device, Error, Result, promote_types, r#where};

/// Which keys each query of [`scaled_dot_product_attention`] sees, where they are stored, and how they are scored.
///
/// ```
/// use ferrofuse::Array;
/// use ferrofuse::fast::AttentionOptions;
///
/// let sliding = AttentionOptions::new().causal().window(4096);
/// // Two sequences of 70 and 3 keys, in pages of 64.
/// let (pages, lengths) = (Array::from_slice(&[2, 0, 1, 0], &[2, 2]), Array::from_slice(&[70, 3], &[2]));
/// let paged = AttentionOptions::new().causal().page_table(&pages).lengths(&lengths);
/// ```
#[derive(Clone, Debug, Default)]
pub struct AttentionOptions {
    scale: Option<f32>,
    causal: bool,
    window: Option<usize>,
    mask: Option<Array>,
    lengths: Option<Array>,
    page_table: Option<Array>,
    scales: Option<[Array; 2]>,
    sinks: Option<Array>,
    score_mod: Option<ScoreMod>,
}

impl AttentionOptions {
    /// Every query sees every key, and scores are divided by the square root of the head size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the scores by this instead.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// A query sees only keys up to its own position. The last query is aligned with the last key.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Sliding-window attention: a query sees no key that is `size` or more positions before it.
    pub fn window(self, size: impl Into<Option<usize>>) -> Self {
        Self { window: size.into(), ..self }
    }

    /// Bools that are true where a key is seen, or floats that are added to the scores. They broadcast to
    /// `[batch, heads, queries, keys]`.
    pub fn mask(self, mask: &Array) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Integers `[batch]`: how many keys each sequence has. Those past its length may hold anything.
    pub fn lengths(self, lengths: &Array) -> Self {
        Self { lengths: Some(lengths.clone()), ..self }
    }

    /// For a paged KV cache, integers `[batch, pages_each]`: the pages of each sequence, in order. Keys and values
    /// are then `[pages, kv_heads, page_size, size]`.
    pub fn page_table(self, page_table: &Array) -> Self {
        Self { page_table: Some(page_table.clone()), ..self }
    }

    /// For a KV cache that is quantised to `i8`: floats of the shape of `k` without its last axis. Each key and each value
    /// is its integers times its scale, and the result has the type of `q`.
    pub fn scales(self, key_scales: &Array, value_scales: &Array) -> Self {
        Self { scales: Some([key_scales.clone(), value_scales.clone()]), ..self }
    }

    /// Attention sinks: one more logit for each query, which counts in the softmax and has no value. They are `[heads]`,
    /// or broadcast to `[batch, heads, queries]`.
    pub fn sinks(self, sinks: &Array) -> Self {
        Self { sinks: Some(sinks.clone()), ..self }
    }

    /// Replaces each score by a function of it, inside the kernel and before the mask. Minus infinity gives a key no
    /// weight. The function is traced at once, and gradients reach the tables that it looks up.
    ///
    /// ```
    /// use ferrofuse::Array;
    /// use ferrofuse::fast::AttentionOptions;
    ///
    /// let capped = AttentionOptions::new().score_mod(|score| (score.value / 50.0).tanh() * 50.0);
    /// // Each of two heads adds a bias by distance. Keys further back get the last one.
    /// let biases = Array::from_slice(&[0.0f32, -0.1, -0.5, 0.0, 0.2, 0.3], &[2, 1, 3]);
    /// let biased = AttentionOptions::new().causal().score_mod(|score| score.value + score.look_up(&biases, score.distance()));
    /// ```
    pub fn score_mod(self, function: impl FnOnce(Score<'_>) -> Value<'_>) -> Self {
        Self { score_mod: Some(ScoreMod::trace(function)), ..self }
    }

    fn tables(&self) -> &[Array] {
        self.score_mod.as_ref().map_or(&[], |score_mod| &score_mod.tables)
    }

    /// All arrays of a call.
    fn arrays<'a>(&'a self, qkv: [&'a Array; 3]) -> Vec<&'a Array> {
        let mut arrays = qkv.to_vec();
        if let Some(scales) = &self.scales {
            arrays.extend(scales);
        }
        for optional in [&self.page_table, &self.lengths, &self.mask, &self.sinks] {
            arrays.extend(optional.as_ref());
        }
        arrays.extend(self.tables());
        arrays
    }

    fn settings(&self, size: usize, dtype: DType, gives_log_sum_exp: bool) -> Result<graph::AttentionParams> {
        let scale = self.scale.map_or((size.max(1) as f64).sqrt().recip(), f64::from);
        ensure!(scale.is_finite(), Value, "the scale must be finite, not {scale}");
        ensure!(self.window != Some(0), Value, "a window must hold at least one key");
        Ok(graph::AttentionParams {
            scale: Scalar::from_f64(working_type(dtype), scale),
            causal: self.causal,
            window: self.window,
            score: self.score_mod.as_ref().map(|score_mod| score_mod.body.clone()).transpose()?,
            gives_log_sum_exp,
            has_scales: self.scales.is_some(),
            has_page_table: self.page_table.is_some(),
            has_lengths: self.lengths.is_some(),
            has_mask: self.mask.is_some(),
            has_sinks: self.sinks.is_some(),
        })
    }

    /// The inputs of the primitive, in their types and shapes.
    fn inputs(&self, [q, k, v]: [&Array; 3], scores: &[usize; 4]) -> Result<AttentionInputs<Array>> {
        let (dtype, stored) = match self.scales {
            Some(_) => (as_float(q.dtype()), DType::I8),
            None => (common_float([q, k, v]), common_float([q, k, v])),
        };
        let (wide, by_query) = (working_type(dtype), &scores[..3]);
        let scales = |[of_keys, of_values]: &[Array; 2]| {
            ensure!(k.dtype() == stored && v.dtype() == stored, DType, "with scales, k and v must be i8");
            let pages = &k.shape()[..3];
            Ok([
                floats("the keys' scales", of_keys, pages, wide)?,
                floats("the values' scales", of_values, pages, wide)?,
            ])
        };
        let sinks = |sinks: &Array| {
            let sinks = if sinks.ndim() == 1 { sinks.expand_dims(1) } else { sinks.clone() };
            floats("the sinks", &sinks, by_query, if sinks.dtype() == dtype { dtype } else { wide })
        };
        let table = |table: &Array| broadcast_named("a table", table, &[by_query, &[table.dim(-1)]].concat());
        let AttentionOptions { page_table, lengths, mask, .. } = self;
        Ok(AttentionInputs {
            scales: self.scales.as_ref().map(scales).transpose()?,
            q: q.cast(dtype)?,
            k: k.cast(stored)?,
            v: v.cast(stored)?,
            page_table: page_table
                .as_ref()
                .map(|table| integers("the page table", table, table.shape()))
                .transpose()?,
            lengths: lengths.as_ref().map(|lengths| integers("the lengths", lengths, &scores[..1])).transpose()?,
            mask: mask.as_ref().map(|mask| broadcast_mask(mask, scores, dtype)).transpose()?,
            sinks: self.sinks.as_ref().map(sinks).transpose()?,
            tables: self.tables().iter().map(table).collect::<Result<_>>()?,
        })
    }
}

/// `softmax(scale · q kᵀ + mask) v`, without ever storing the scores, as in FlashAttention.
///
/// `q` is `[batch, heads, queries, size]`, and `k` and `v` are `[batch, kv_heads, keys, size]`, where `kv_heads` divides
/// `heads` (GQA). The result is `[batch, heads, queries, value size]`. A query that sees no key gives zeros. Sizes over
/// 576 and `f64` run as ordinary ops on a block of queries at a time, as the gradient does.
///
/// ```
/// use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
/// use ferrofuse::{Array, DType};
///
/// // With equal scores, each query gets the mean of the values that it sees.
/// let same = Array::ones(&[1, 1, 2, 8], DType::F32);
/// let values = Array::from_slice(&[2.0f32, 4.0], &[1, 1, 2, 1]);
/// let out = scaled_dot_product_attention(&same, &same, &values, &AttentionOptions::new().causal());
/// assert_eq!(out.to_vec::<f32>()?, [2.0, 3.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn scaled_dot_product_attention(q: &Array, k: &Array, v: &Array, options: &AttentionOptions) -> Array {
    Array::op("scaled_dot_product_attention", &options.arrays([q, k, v]), || {
        Ok(attend([q, k, v], options, false)?[0].swapaxes(1, 2))
    })
}

/// [`scaled_dot_product_attention`], and the logarithm of each softmax's denominator: `[batch, heads, queries]`, in `f32`
/// or `f64`. That counts the sink, and is minus infinity for a query with neither keys nor a sink.
///
/// With it, attention over parts of the keys can be joined:
///
/// ```
/// use ferrofuse::fast::{AttentionOptions, attention_with_logsumexp};
/// use ferrofuse::{Array, DType};
///
/// let ones = |keys: usize| Array::ones(&[1, 1, keys, 1], DType::F32);
/// let part = |keys, value: f32| attention_with_logsumexp(&ones(1), &ones(keys), &(ones(keys) * value), &AttentionOptions::new());
/// let ((a, a_total), (b, b_total)) = (part(1, 8.0), part(3, 4.0));
/// let share = (a_total - b_total).sigmoid().expand_dims(-1);
/// assert!(((&b + share * (a - &b)).item::<f32>()? - 5.0).abs() < 1e-5);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn attention_with_logsumexp(q: &Array, k: &Array, v: &Array, options: &AttentionOptions) -> (Array, Array) {
    let [out, log_sum_exp] = Array::ops("attention_with_logsumexp", &options.arrays([q, k, v]), || {
        let results = attend([q, k, v], options, true)?;
        Ok([0, 1].map(|result| results[result].swapaxes(1, 2)))
    });
    (out, log_sum_exp)
}

/// The output and, if it is asked for, the log-sum-exp. Both are `[batch, queries, heads, ..]`.
fn attend([q, k, v]: [&Array; 3], options: &AttentionOptions, gives_log_sum_exp: bool) -> Result<Vec<Array>> {
    let scores @ [batch, heads, queries, _] = scores_shape(q, k, v, options.page_table.as_ref())?;
    let inputs = options.inputs([q, k, v], &scores)?;
    let (dtype, shape) = (inputs.q.dtype(), [batch, queries, heads, v.dim(3)]);
    let settings = options.settings(q.dim(3), dtype, gives_log_sum_exp)?;
    if scores.contains(&0) {
        let log_sum_exp = inputs.sinks.unwrap_or_else(|| Array::full(&scores[..3], f32::NEG_INFINITY));
        return Ok(vec![Array::literal(0, &shape, dtype)?, log_sum_exp.swapaxes(1, 2).astype(working_type(dtype))]);
    }

    let has_kernel = is_tuned(dtype)
        && [q, v].iter().all(|x| (1..=Attention::MAX_HEAD_SIZE).contains(&x.dim(3)))
        && inputs.tables.len() <= Attention::MAX_TABLES;
    let inputs = inputs.into_list();
    let params = inputs.len() + 1 + usize::from(gives_log_sum_exp);
    if !has_kernel || params > Device::current().queue()?.capabilities().max_params {
        return rules::attention_decomposed(&settings, &inputs);
    }
    let (op, inputs) = (Op::Attention(Box::new(settings)), inputs.iter().collect::<Vec<_>>());
    if gives_log_sum_exp {
        Array::primitives(op, &inputs, &[(&shape, dtype), (&shape[..3], DType::F32)])
    } else {
        Ok(vec![Array::primitive(op, &inputs, &shape, dtype)?])
    }
}

/// `[batch, heads, queries, keys]`, if the operands fit each other.
fn scores_shape(q: &Array, k: &Array, v: &Array, page_table: Option<&Array>) -> Result<[usize; 4]> {
    let (&[batch, heads, queries, size], &[pages, kv_heads, page_size, key_size], 4) = (q.shape(), k.shape(), v.ndim())
    else {
        bail!(Shape, "q, k and v must be [batch, heads, tokens, size]")
    };
    ensure!(key_size == size, Shape, "the queries have size {size}, but the keys {key_size}");
    ensure!(v.shape()[..3] == k.shape()[..3], Shape, "k and v must agree in all axes but the last");
    ensure!(heads.is_multiple_of(kv_heads), Shape, "{kv_heads} key heads do not divide {heads} query heads");
    let Some(table) = page_table else {
        ensure!(pages == batch, Shape, "q has a batch of {batch}, but k and v one of {pages}");
        return Ok([batch, heads, queries, page_size]);
    };
    ensure!(table.ndim() == 2 && table.dim(0) == batch, Shape, "the page table must be [{batch}, pages_each]");
    ensure!(pages > 0 || table.size() == 0, Index, "the page table names pages, but there are none");
    Ok([batch, heads, queries, table.dim(1).saturating_mul(page_size)])
}

/// Integers of any type as `i32` of this shape. Those of a wider type are clamped to `-1..=i32::MAX`.
pub(super) fn integers(name: &str, array: &Array, shape: &[usize]) -> Result<Array> {
    ensure!(array.dtype().is_integer(), DType, "{name} must be integers, not {}", array.dtype());
    let fits = promote_types(array.dtype(), DType::I32) == DType::I32;
    let saturated = || r#where(&array.less(0), -1, array.minimum(i32::MAX).astype(DType::I32));
    broadcast_named(name, &if fits { array.cast(DType::I32)? } else { saturated().checked()? }, shape)
}

fn floats(name: &str, array: &Array, shape: &[usize], dtype: DType) -> Result<Array> {
    ensure!(array.dtype().is_float(), DType, "{name} must be floats, not {}", array.dtype());
    broadcast_named(name, &array.cast(dtype)?, shape)
}

fn broadcast_mask(mask: &Array, scores: &[usize], dtype: DType) -> Result<Array> {
    ensure!(!mask.dtype().is_integer(), DType, "the mask must be bools or floats, not {}", mask.dtype());
    broadcast_named("the mask", &mask.cast(if mask.dtype() == DType::Bool { DType::Bool } else { dtype })?, scores)
}

/// The array broadcast to a shape, with an error that names it.
fn broadcast_named(name: &str, array: &Array, shape: &[usize]) -> Result<Array> {
    array.spread(shape).map_err(|error| Error::new(error.kind(), format!("{name}: {}", error.message())))
}
