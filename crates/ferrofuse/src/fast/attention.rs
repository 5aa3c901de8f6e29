//! Scaled dot-product attention.

use ferrofuse_ir::{Attention, Scalar};

use super::{common_float, rules};
use crate::error::{bail, ensure};
use crate::graph::{self, Op};
use crate::ops::{is_tuned, working_type};
use crate::{Array, DType, Error, Result, promote_types};

/// Which keys each query of [`scaled_dot_product_attention`] sees, and where they lie.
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
}

impl AttentionOptions {
    /// Every query sees every key, and scores are divided by the root of the head size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the scores by this instead.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// A query sees only keys up to its own position. The last query stands at the last key.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// A query sees no key that is `size` or more positions before it.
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

    /// Integers `[batch, pages_each]`: the pages of each sequence, in order. Keys and values are then
    /// `[pages, kv_heads, page_size, size]`.
    pub fn page_table(self, page_table: &Array) -> Self {
        Self { page_table: Some(page_table.clone()), ..self }
    }

    fn settings(&self, size: usize, dtype: DType) -> Result<graph::AttentionOptions> {
        let scale = self.scale.map_or((size.max(1) as f64).sqrt().recip(), f64::from);
        ensure!(scale.is_finite(), Value, "the scale must be finite, not {scale}");
        ensure!(self.window != Some(0), Value, "a window must hold at least one key");
        Ok(graph::AttentionOptions {
            scale: Scalar::from_f64(working_type(dtype), scale),
            causal: self.causal,
            window: self.window,
            has_page_table: self.page_table.is_some(),
            has_lengths: self.lengths.is_some(),
            has_mask: self.mask.is_some(),
        })
    }
}

/// `softmax(scale · q kᵀ + mask) v`, without ever storing the scores.
///
/// `q` is `[batch, heads, queries, size]`, and `k` and `v` are `[batch, kv_heads, keys, size]`, where `kv_heads` divides
/// `heads`. The result is `[batch, heads, queries, value size]`. A query that sees no key gives zeros. Sizes over 256 and
/// `f64` run as ordinary ops on a block of queries at a time, as the gradient does.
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
    let AttentionOptions { page_table, lengths, mask, .. } = options;
    let inputs: Vec<&Array> = [q, k, v].into_iter().chain(page_table).chain(lengths).chain(mask).collect();
    Array::op("scaled_dot_product_attention", &inputs, || {
        let scores @ [batch, heads, queries, keys] = scores_shape(q, k, v, page_table.as_ref())?;
        let (dtype, size, value_size) = (common_float([q, k, v]), q.dim(3), v.dim(3));
        let settings = options.settings(size, dtype)?;
        let optional = [
            page_table.as_ref().map(|table| integers("the page table", table, table.shape())),
            lengths.as_ref().map(|lengths| integers("the lengths", lengths, &[batch])),
            mask.as_ref().map(|mask| spread_mask(mask, &scores, dtype)),
        ];
        let inputs = [q, k, v].map(|x| x.cast(dtype)).into_iter().chain(optional.into_iter().flatten());
        let inputs: Vec<Array> = inputs.collect::<Result<_>>()?;

        let shape = [batch, queries, heads, value_size];
        let out = if shape.contains(&0) || keys == 0 {
            Array::literal(0, &shape, dtype)?
        } else if is_tuned(dtype) && size > 0 && size.max(value_size) <= Attention::MAX_HEAD_SIZE {
            Array::primitive(Op::Attention(settings), &inputs.iter().collect::<Vec<_>>(), &shape, dtype)?
        } else {
            rules::attention_decomposed(&settings, &inputs)?
        };
        Ok(out.swapaxes(1, 2))
    })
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

/// Integers of any type as `i32` of this shape. Those that do not fit become the nearest that does.
fn integers(name: &str, array: &Array, shape: &[usize]) -> Result<Array> {
    ensure!(array.dtype().is_integer(), DType, "{name} must be integers, not {}", array.dtype());
    let fits = promote_types(array.dtype(), DType::I32) == DType::I32;
    let within = if fits { array.clone() } else { array.maximum(0).minimum(i32::MAX) };
    spread(name, &within.cast(DType::I32)?, shape)
}

fn spread_mask(mask: &Array, scores: &[usize], dtype: DType) -> Result<Array> {
    ensure!(!mask.dtype().is_integer(), DType, "the mask must be bools or floats, not {}", mask.dtype());
    spread("the mask", &mask.cast(if mask.dtype() == DType::Bool { DType::Bool } else { dtype })?, scores)
}

fn spread(name: &str, array: &Array, shape: &[usize]) -> Result<Array> {
    array.spread(shape).map_err(|error| Error::new(error.kind(), format!("{name}: {}", error.message())))
}
