//! Rotary position embedding.

use std::f64::consts::TAU;

use crate::error::{bail, ensure};
use crate::ops::working_type;
use crate::{Array, DType, Operand, Result, concatenate, s, shape};

/// How [`rope`] turns the channels of a head.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeOptions {
    frequencies: Vec<f32>,
}

impl RopeOptions {
    /// Turns the first `dims` channels, pairing `i` with `i + dims / 2` at the frequency `1 / base^(2i / dims)`.
    pub fn new(dims: usize, base: f32) -> RopeOptions {
        RopeOptions::with_frequencies((0..dims / 2).map(|i| 1.0 / base.powf((2 * i) as f32 / dims as f32)).collect())
    }

    /// Turns one pair of channels for each of these frequencies, in radians a position.
    pub fn with_frequencies(frequencies: Vec<f32>) -> RopeOptions {
        RopeOptions { frequencies }
    }
}

/// Turns pairs of channels of `x`, `[batch, heads, tokens, size]`, by their positions times a frequency for each pair.
///
/// `positions` is the first token's position, as an integer, or as an array for all sequences (`[]`) or each of them
/// (`[batch]`). Or it is each token's own (`[batch, tokens]`).
#[track_caller]
pub fn rope(x: &Array, positions: impl Operand, options: &RopeOptions) -> Array {
    let positions = positions.term();
    Array::op("rope", &[x].into_iter().chain(positions.array()).collect::<Vec<_>>(), || {
        let (half, size) = (options.frequencies.len(), x.dim(-1));
        ensure!(x.ndim() == 4 && x.dtype().is_float(), Shape, "x must be floats of [batch, heads, tokens, size]");
        ensure!(half > 0 && 2 * half <= size, Value, "{} channels of {size} cannot be turned", 2 * half);
        let given = positions.spread(positions.array().map_or(&[], Array::shape), DType::I32)?;
        let positions = match given.ndim() {
            0 | 1 => given.reshape(&[-1, 1]) + Array::arange(x.dim(2)),
            2 => given.into_owned(),
            _ => bail!(Shape, "the positions must be [], [batch] or [batch, tokens]"),
        };
        let angles =
            angles(&positions.reshape(shape![positions.dim(0), 1, positions.dim(1), 1]), &options.frequencies)?;
        let (cos, sin) = (angles.cos(), angles.sin());
        let channels = |from: usize| x.slice(s![.., .., .., from..from + half]).astype(working_type(x.dtype()));
        let (low, high) = (channels(0), channels(half));
        let turned = concatenate(&[&low * &cos - &high * &sin, &high * &cos + &low * &sin], -1).cast(x.dtype())?;
        Ok(if 2 * half == size { turned } else { x.slice_update(s![.., .., .., ..2 * half], turned) })
    })
}

/// `position · frequency`, brought near `[-π, π]` with an error of about 2e-7 at any position, and with no `f64`.
///
/// The turns of one position are split into a 32-bit fraction, whose product wraps exactly, and a tiny rest.
fn angles(positions: &Array, frequencies: &[f32]) -> Result<Array> {
    const UNIT: f64 = TAU / 4_294_967_296.0;
    let split = |&frequency: &f32| {
        let units = f64::from(frequency) / UNIT;
        (units.round() as i64 as i32, ((units - units.round()) * UNIT) as f32)
    };
    let (whole, rest): (Vec<i32>, Vec<f32>) = frequencies.iter().map(split).unzip();
    let (whole, rest) = (Array::from_slice(&whole, &[whole.len()]), Array::from_slice(&rest, &[rest.len()]));
    Ok((positions * whole).cast(DType::F32)? * UNIT + positions.cast(DType::F32)? * rest)
}
