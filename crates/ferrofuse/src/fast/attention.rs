//! Scaled dot-product attention.

use ferrofuse_ir::{Attention, Scalar};

use crate::error::{bail, ensure};
use crate::graph::{self, Op};
use crate::ops::is_tuned;
use crate::{Array, DType, Result, promote_types};

/// Which keys each query of [`scaled_dot_product_attention`] sees, and where they lie.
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
}

/// `softmax(scale · q kᵀ + mask) v`, without ever storing the scores.
///
/// `q` is `[batch, heads, queries, size]`, and `k` and `v` are `[batch, kv_heads, keys, size]`, where `kv_heads` divides
/// `heads`. The result is `[batch, heads, queries, value size]`. A query that sees no key gives zeros.
#[track_caller]
pub fn scaled_dot_product_attention(q: &Array, k: &Array, v: &Array, options: &AttentionOptions) -> Array {
    let AttentionOptions { page_table, lengths, mask, .. } = options;
    let inputs: Vec<&Array> = [q, k, v].into_iter().chain(page_table).chain(lengths).chain(mask).collect();
    Array::op("scaled_dot_product_attention", &inputs, || {
        let (&[batch, heads, queries, size], &[pages, kv_heads, page_size, key_size], &[.., value_size]) =
            (q.shape(), k.shape(), v.shape())
        else {
            bail!(Shape, "q, k and v must be [batch, heads, tokens, size]")
        };
        ensure!(key_size == size && v.shape() == [pages, kv_heads, page_size, value_size], Shape, "q, k and v differ");
        ensure!(heads.is_multiple_of(kv_heads), Shape, "{kv_heads} key heads do not divide {heads} query heads");
        ensure!(page_table.is_some() || pages == batch, Shape, "q and k have different batch sizes");
        let dtype = promote_types(promote_types(q.dtype(), k.dtype()), v.dtype());
        ensure!(is_tuned(dtype) && size.max(value_size) <= Attention::MAX_HEAD_SIZE, DType, "no kernel for this");
        let pages_each = page_table.as_ref().map_or(1, |table| table.dim(1));
        let integers = |array: &Array, shape: &[usize]| array.cast(DType::I32)?.spread(shape);
        let scores = [batch, heads, queries, pages_each * page_size];
        let mask_type = |mask: &Array| if mask.dtype() == DType::Bool { DType::Bool } else { dtype };
        let optional = [
            page_table.as_ref().map(|table| integers(table, &[batch, pages_each])),
            lengths.as_ref().map(|lengths| integers(lengths, &[batch])),
            mask.as_ref().map(|mask| mask.cast(mask_type(mask))?.spread(&scores)),
        ];
        let inputs = [q, k, v].map(|x| x.cast(dtype)).into_iter().chain(optional.into_iter().flatten());
        let inputs: Vec<Array> = inputs.collect::<Result<_>>()?;
        let op = Op::Attention(graph::AttentionOptions {
            scale: Scalar::from_f64(DType::F32, options.scale.map_or((size as f64).sqrt().recip(), f64::from)),
            causal: options.causal,
            window: options.window,
            has_page_table: page_table.is_some(),
            has_lengths: lengths.is_some(),
            has_mask: mask.is_some(),
        });
        let out =
            Array::primitive(op, &inputs.iter().collect::<Vec<_>>(), &[batch, queries, heads, value_size], dtype)?;
        Ok(out.swapaxes(1, 2))
    })
}
