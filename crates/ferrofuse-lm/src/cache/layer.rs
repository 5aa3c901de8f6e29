//! The ops that mix a layer's tokens with each other and with earlier ones: through the cache, or without one, as in
//! training.

use ferrofuse::fast::{self, AttentionOptions, RopeOptions};
use ferrofuse::{Array, DType, concatenate, s};

use super::batch::{Segment, indices};
use super::journal::{DeltaRuleInputs, Entry};
use super::pass::Placement;
use super::{KeyValues, Layer};

/// One layer's view of a [`Pass`](super::Pass).
///
/// # Panics
///
/// In a pass with a cache, a method panics if the layer has not declared the [`LayerState`](super::LayerState) for it.
pub struct LayerCache<'a> {
    pub(super) positions: &'a Array,
    pub(super) lengths: Option<&'a Array>,
    pub(super) placement: Option<&'a Placement>,
    pub(super) kept: Option<&'a mut Layer>,
    /// In a tentative pass, the inputs are recorded here and the recurrent state is not updated.
    pub(super) journal: Option<&'a mut Entry>,
    /// In the last layer, the flat indices of the tokens whose hidden states will be read, if not all will be.
    pub(super) outputs: Option<&'a Array>,
}

impl<'a> LayerCache<'a> {
    /// Each token's position in its sequence: `I32 [batch, tokens]`.
    pub fn positions(&self) -> &Array {
        self.positions
    }

    /// Applies RoPE to `[batch, heads, tokens, size]` at each token's position, including the shifts that images cause.
    pub fn rotate(&self, x: &Array, options: &RopeOptions) -> Array {
        let positions = &match self.placement.and_then(|placement| placement.rotary_shifts.as_ref()) {
            None => self.positions.clone(),
            Some(shifts) if shifts.dim(2) == 1 => self.positions + shifts.squeeze(2),
            Some(shifts) => self.positions + shifts.moveaxis(2, 0),
        };
        match self.placement.and_then(|placement| placement.rotation_lengths.as_ref()) {
            Some(lengths) => fast::rope_at_lengths(x, positions, lengths, options),
            None => fast::rope(x, positions, options),
        }
    }

    /// The rotary position of the token `distance` before each: `[batch, tokens]`, or `[3, batch, tokens]` with images.
    /// Before the start of a sequence it is 0.
    pub fn earlier_positions(&mut self, distance: usize) -> Array {
        let positions = (self.positions - distance).maximum(0);
        // Text alone has no shifts, and leaves the state at zero.
        let Some(shifts) = self.placement.and_then(|placement| placement.rotary_shifts.as_ref()) else {
            return positions;
        };
        let shifts = shifts.astype(DType::F32).broadcast_to(&[shifts.dim(0), shifts.dim(1), 3]);
        let delay = indices(&shifts, distance + 1).equal(0).astype(DType::F32).broadcast_to(&[3, distance + 1]);
        positions + self.convolve(&shifts, &delay).astype(DType::I32).moveaxis(2, 0)
    }

    /// Attention over the earlier keys and values and the new ones. All are `[batch, heads, tokens, size]`.
    ///
    /// `options` say whether it is causal, and give its window, its scale, any sinks for each head and any score body.
    /// The pages and the lengths are added here.
    pub fn attend(&mut self, q: &Array, k: &Array, v: &Array, options: &AttentionOptions) -> Array {
        let key_values = self.append(k, v);
        self.attend_to(q, &key_values, options)
    }

    /// The same where the options hold arrays that differ from token to token, such as sinks or the tables of a score
    /// body. Those are `per_token`, each `[batch, heads, tokens, ..]`.
    ///
    /// A ragged pass attends in parts, so `options` is given the part of each array that its queries have.
    pub fn attend_per_token<const N: usize>(
        &mut self,
        [q, k, v]: [&Array; 3],
        per_token: [&Array; N],
        options: impl Fn([Array; N]) -> AttentionOptions,
    ) -> Array {
        let key_values = self.append(k, v);
        self.attend_in_parts(q, &key_values, per_token, options)
    }

    /// The first half of [`LayerCache::attend`]: adds keys and values to those of the earlier tokens.
    pub fn append(&mut self, k: &Array, v: &Array) -> KeyValues {
        let Some((placement, paged)) = self.state("attention", |layer| &mut layer.paged) else {
            return KeyValues::whole(k, v);
        };
        paged.write(placement, k, v);
        paged.clone()
    }

    /// The second half: attention over the keys and values of this layer, or of an earlier one in the same pass.
    pub fn attend_to(&self, q: &Array, key_values: &KeyValues, options: &AttentionOptions) -> Array {
        self.attend_in_parts(q, key_values, [], |[]| options.clone())
    }

    fn attend_in_parts<const N: usize>(
        &self,
        q: &Array,
        key_values: &KeyValues,
        per_token: [&Array; N],
        options: impl Fn([Array; N]) -> AttentionOptions,
    ) -> Array {
        let Some((placement, pool)) = self.placement.zip(key_values.pool) else {
            let options = options(per_token.map(Array::clone));
            let options = if let Some(lengths) = self.lengths { options.lengths(lengths) } else { options };
            return key_values.attend(q, options);
        };
        let mixed = placement.join_segments(|segment, part_of| {
            let (own, table) = (|x: &Array| part_of(&x.swapaxes(1, 2)).swapaxes(1, 2), segment.batch.table(pool));
            let mut options = options(per_token.map(own)).page_table(table).lengths(&segment.batch.lengths);
            if placement.masks_first_key {
                options = options.mask(&indices(q, table.dim(1) * key_values.keys.dim(2)).greater(0));
            }
            key_values.attend(&own(q), options).swapaxes(1, 2)
        });
        mixed.swapaxes(1, 2)
    }

    /// A causal, depthwise convolution of `[batch, tokens, channels]` with `[channels, taps]`, summed in `f32`.
    ///
    /// Each token may also have filters of its own: `[batch, tokens, channels, taps]`.
    pub fn convolve(&mut self, x: &Array, filters: &Array) -> Array {
        let (taps, by_token) = (filters.dim(-1), filters.ndim() > 2);
        let filter = |rows: Array, filters: &Array| {
            let tokens = rows.dim(1) + 1 - taps.min(rows.dim(1));
            let weights = |tap| if by_token { filters.slice(s![.., .., .., tap]) } else { filters.slice(s![.., tap]) };
            let term = |tap: usize| rows.slice(s![.., tap..tap + tokens]).astype(DType::F32) * weights(tap);
            (1..taps).fold(term(0), |sum, tap| sum + term(tap)).astype(x.dtype())
        };
        let is_final = self.journal.is_none();
        if let Some(entry) = &mut self.journal {
            entry.convolution = Some(x.clone());
        }
        let Some((placement, ring)) = self.state("convolution", |layer| &mut layer.ring) else {
            return filter(concatenate(&[&zeros(x, &[x.dim(0), taps - 1, x.dim(2)], x.dtype()), x], 1), filters);
        };
        let mut through_ring = |segment: &Segment, x: &Array, filters: &Array| {
            let own = segment.batch.per_row(ring);
            let (filtered, updated) = if segment.is_step() {
                let (updated, order) = segment.step_ring(&own, x);
                let by_tap = if by_token { filters.squeeze(1) } else { filters.clone() }.swapaxes(-1, -2);
                let weights = by_tap.broadcast_to(updated.shape()).take_along_axis(&order, 1);
                ((updated.astype(DType::F32) * weights).sum_keepdims(1).astype(x.dtype()), updated)
            } else {
                let (rows, updated) = segment.through_ring(&own, x);
                (filter(rows, filters), updated)
            };
            if is_final {
                segment.batch.set_per_row(ring, updated);
            }
            filtered
        };
        if by_token {
            return placement.by_segment([x, filters], |segment, [x, filters]| through_ring(segment, &x, &filters));
        }
        placement.by_segment([x], |segment, [x]| through_ring(segment, &x, filters))
    }

    /// [`fast::normalized_gated_delta_rule`], from the state that the earlier tokens left.
    pub fn delta_rule(&mut self, q: &Array, k: &Array, v: &Array, log_decay: &Array, beta: &Array) -> Array {
        let is_final = self.journal.is_none();
        if let Some(entry) = &mut self.journal {
            let [k, v, log_decay, beta] = [k, v, log_decay, beta].map(Array::clone);
            entry.delta_rule = Some(DeltaRuleInputs { k, v, log_decay, beta });
        }
        let Some((placement, state)) = self.state("delta rule", |layer| &mut layer.recurrent) else {
            let empty = zeros(v, &[v.dim(0), v.dim(2), k.dim(3), v.dim(3)], DType::F32);
            return fast::normalized_gated_delta_rule(q, k, v, log_decay, beta, &empty).0;
        };
        placement.by_segment([q, k, v, log_decay, beta], |segment, [q, k, v, log_decay, beta]| {
            let (log_decay, beta) = (segment.zero_padding(&log_decay), segment.zero_padding(&beta));
            let (inputs, batch) = ([&q, &k, &v, &log_decay, &beta], &segment.batch);
            if !is_final {
                return delta_rule(inputs, &batch.per_row(state), None).0;
            }
            let out;
            (out, *state) = delta_rule(inputs, state, batch.slots.as_ref());
            out
        })
    }

    /// Applies a function that treats each token independently and keeps the shape, `[batch, tokens, width]`.
    ///
    /// It is for what ends a layer, such as its MLP. Of a prompt's last layer only the last token is read, so there the
    /// other tokens are skipped, and stay as they are.
    pub fn finish(&self, x: &Array, function: impl FnOnce(&Array) -> Array) -> Array {
        let Some(outputs) = self.outputs else { return function(x) };
        let flat = x.flatten_axes(0, 1).expand_dims(0);
        flat.put(1, &[&outputs.reshape(&[1, -1, 1])], &function(&flat.take(outputs, 1))).reshape(x.shape())
    }

    /// One part of the layer's cached state, if the pass has a cache.
    fn state<T>(&mut self, name: &str, part: fn(&mut Layer) -> &mut Option<T>) -> Option<(&'a Placement, &mut T)> {
        let placement = self.placement?;
        let state = self.kept.as_deref_mut().and_then(|layer| part(layer).as_mut());
        Some((placement, state.unwrap_or_else(|| panic!("the model has declared no state for this layer's {name}"))))
    }
}

/// The outputs and the next states of sequences whose states lie in `slots`, or else in their own order.
fn delta_rule([q, k, v, log_decay, beta]: [&Array; 5], states: &Array, slots: Option<&Array>) -> (Array, Array) {
    match slots {
        Some(slots) => fast::normalized_gated_delta_rule_in_slots(q, k, v, log_decay, beta, states, slots),
        None => fast::normalized_gated_delta_rule(q, k, v, log_decay, beta, states),
    }
}

fn zeros(like: &Array, shape: &[usize], dtype: DType) -> Array {
    like.device().scope(|| Array::zeros(shape, dtype))
}
