//! A layer's keys and values, in the model's type or in 8 bits.

use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
use ferrofuse::{Array, DType, Tree, s};

use super::pass::Placement;
use super::state::AttentionState;
use super::{CacheSize, Pool};

/// How the KV cache holds keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// In the model's own type.
    #[default]
    Auto,
    /// As `i8`, with an `f32` scale for each head of each token.
    Q8,
}

/// A layer's keys and values up to the end of a pass, which later layers may attend to as well.
#[derive(Clone, Tree)]
pub struct KeyValues {
    pub(super) keys: Array,
    /// Absent if each value is a prefix of its key, as in latent attention.
    values: Option<Array>,
    /// The scales of quantised keys and values: `F32` in their shape, with a last size of 1.
    key_scales: Option<Array>,
    value_scales: Option<Array>,
    #[tree(skip)]
    value_size: usize,
    /// Absent without a cache.
    #[tree(skip)]
    pub(super) pool: Option<Pool>,
}

impl KeyValues {
    /// Empty pages on the current device.
    pub(super) fn paged(state: AttentionState, dtype: DType, cache_type: CacheType, size: CacheSize) -> KeyValues {
        let pool = if state.window.is_some() { Pool::Window } else { Pool::Full };
        let pages = |width, dtype| Array::zeros(&[size.pages_in(pool), state.heads, size.page_size, width], dtype);
        let is_quantized = cache_type == CacheType::Q8 && state.may_quantize;
        let (stored, has_values) = (if is_quantized { DType::I8 } else { dtype }, !state.keys_as_values);
        KeyValues {
            keys: pages(state.key_size, stored),
            values: has_values.then(|| pages(state.value_size, stored)),
            key_scales: is_quantized.then(|| pages(1, DType::F32)),
            value_scales: (is_quantized && has_values).then(|| pages(1, DType::F32)),
            value_size: state.value_size,
            pool: Some(pool),
        }
    }

    /// The keys and values of a pass without a cache.
    pub(super) fn whole(k: &Array, v: &Array) -> KeyValues {
        let (keys, values) = (k.clone(), Some(v.clone()));
        KeyValues { keys, values, key_scales: None, value_scales: None, value_size: v.dim(3), pool: None }
    }

    /// The keys, and the array that holds the values.
    pub(super) fn both(&self) -> [&Array; 2] {
        [&self.keys, self.values.as_ref().unwrap_or(&self.keys)]
    }

    pub(super) fn arrays_mut(&mut self) -> impl Iterator<Item = &mut Array> {
        let KeyValues { keys, values, key_scales, value_scales, .. } = self;
        [keys].into_iter().chain([values, key_scales, value_scales].into_iter().flatten())
    }

    /// Writes the keys and values of a pass, `[batch, heads, tokens, size]`, into their pages.
    pub(super) fn write(&mut self, placement: &Placement, k: &Array, v: &Array) {
        let pool = self.pool.unwrap_or(Pool::Full);
        let write = |pages: &mut Array, scales: &mut Option<Array>, new: &Array| {
            let Some(scales) = scales else { return placement.write(pool, pages, new) };
            let (integers, new_scales) = quantize(new);
            placement.write(pool, pages, &integers);
            placement.write(pool, scales, &new_scales);
        };
        write(&mut self.keys, &mut self.key_scales, k);
        if let Some(values) = &mut self.values {
            write(values, &mut self.value_scales, v);
        }
    }

    /// `options` must have the page table and the lengths.
    pub(super) fn attend(&self, q: &Array, mut options: AttentionOptions) -> Array {
        if let Some(key_scales) = &self.key_scales {
            let value_scales = self.value_scales.as_ref().unwrap_or(key_scales);
            options = options.scales(&key_scales.squeeze(3), &value_scales.squeeze(3));
        }
        let values = self.values.clone().unwrap_or_else(|| self.keys.slice(s![.., .., .., ..self.value_size]));
        scaled_dot_product_attention(q, &self.keys, &values, &options)
    }
}

/// Each vector along the last axis as integers from -127 to 127, and its scale.
fn quantize(x: &Array) -> (Array, Array) {
    let wide = x.astype(DType::F32);
    let scales = wide.abs().max_keepdims(-1) / 127.0;
    // A vector of zeros gives NaN here, which becomes 0.
    ((wide / &scales).round().astype(DType::I8), scales)
}
