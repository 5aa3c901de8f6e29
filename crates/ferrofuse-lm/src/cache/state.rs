//! What a layer declares that it keeps of a sequence. Memory is planned, allocated and paged from this alone.

/// What one layer keeps between passes. The default is nothing, and the parts combine.
///
/// ```
/// use ferrofuse_lm::LayerState;
///
/// let sliding = LayerState::default().attention(8, 128, 128, Some(4096));
/// let linear = LayerState::default().convolution(4, 8192).delta_rule(32, 128, 128);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerState {
    pub(super) attention: Option<AttentionState>,
    /// `[taps, channels]`.
    pub(super) convolution: Option<[usize; 2]>,
    /// Whether the convolution's inputs are kept in `f32`, whatever the model's type.
    pub(super) convolves_in_f32: bool,
    /// `[value heads, key size, value size]`.
    pub(super) delta_rule: Option<[usize; 3]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct AttentionState {
    pub heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub window: Option<usize>,
    /// Whether each value is a prefix of its key.
    pub keys_as_values: bool,
    pub may_quantize: bool,
}

impl LayerState {
    /// A paged KV cache, for [`LayerCache::attend`](super::LayerCache::attend).
    ///
    /// With a sliding `window`, earlier pages may be freed, so no query may attend beyond it.
    pub fn attention(self, kv_heads: usize, key_size: usize, value_size: usize, window: Option<usize>) -> LayerState {
        let attention =
            AttentionState { heads: kv_heads, key_size, value_size, window, keys_as_values: false, may_quantize: true };
        LayerState { attention: Some(attention), ..self }
    }

    /// After [`LayerState::attention`], for a layer whose values are its keys, or their first channels. Only keys are kept.
    pub fn keys_as_values(self) -> LayerState {
        LayerState { attention: self.attention.map(|state| AttentionState { keys_as_values: true, ..state }), ..self }
    }

    /// After [`LayerState::attention`], keeps the model's type whatever the [`CacheType`](super::CacheType). Attention
    /// over chosen blocks needs that.
    pub fn unquantized(self) -> LayerState {
        LayerState { attention: self.attention.map(|state| AttentionState { may_quantize: false, ..state }), ..self }
    }

    /// Each sequence's last inputs, for [`LayerCache::convolve`](super::LayerCache::convolve).
    pub fn convolution(self, taps: usize, channels: usize) -> LayerState {
        LayerState { convolution: Some([taps, channels]), ..self }
    }

    /// What [`LayerCache::earlier_positions`](super::LayerCache::earlier_positions) keeps, which takes a layer of its own.
    pub fn earlier_positions(distance: usize) -> LayerState {
        LayerState::default().convolution(distance + 1, 3).in_f32()
    }

    /// After [`LayerState::convolution`], for inputs that are `f32` whatever the model's type is, such as token ids.
    pub fn in_f32(self) -> LayerState {
        LayerState { convolves_in_f32: true, ..self }
    }

    /// Each sequence's recurrent state, for [`LayerCache::delta_rule`](super::LayerCache::delta_rule).
    pub fn delta_rule(self, value_heads: usize, key_size: usize, value_size: usize) -> LayerState {
        LayerState { delta_rule: Some([value_heads, key_size, value_size]), ..self }
    }

    /// The sliding window of its KV cache, if any.
    pub(crate) fn window(&self) -> Option<usize> {
        self.attention?.window
    }
}
