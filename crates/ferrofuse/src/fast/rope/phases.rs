//! Frequencies in a form that gives exact angles at any position, on devices with no `f64` too.

use std::f64::consts::TAU;

use super::cache::{self, Contents};
use super::options::{RopeOptions, Source};
use super::scaling::{Rule, ntk_frequency};
use crate::{Array, DType, Result, shape};

/// The angle of one step of a 32-bit phase.
const UNIT: f64 = TAU / 4_294_967_296.0;

/// For dynamic NTK, the host tabulates the frequencies of each factor whose `f32` bits are a multiple of this: 16 for
/// each octave.
const FACTOR_STEP: i32 = 1 << 19;
/// The factors in that table, from 1 to 2³².
const FACTOR_ROWS: i32 = 32 * 16 + 1;
const ONE: i32 = 1f32.to_bits() as i32;
/// Enough terms of a series in `x < 1/16` for its error to be below the rounding of an `f32`.
const SERIES_TERMS: i32 = 6;

/// Each pair's angle for one position, in two parts, along the last axis.
pub(super) struct Phases {
    /// A fraction of a full turn in 32-bit fixed point, whose product with a position wraps exactly.
    fixed_point: Array,
    /// The tiny remainder, in radians.
    remainder: Array,
}

impl Phases {
    /// The phases in sequences that end at the positions `last`, `[batch, tokens or 1]`. The pairs are a third axis.
    pub fn new(options: &RopeOptions, last: &Array) -> Result<Phases> {
        let [fixed_point, remainder] = cache::get(options, Contents::Phases, || upload(options))?;
        let all = Phases { fixed_point, remainder };
        let Some(scaling) = &options.scaling else { return Ok(all) };
        // How far each sequence's length is past the trained one.
        let excess = |trained: usize| {
            let last_trained = (trained - 1).min(i32::MAX as usize);
            last.maximum(last_trained) - last_trained
        };
        Ok(match scaling.rule {
            Rule::LongRope { trained, .. } => all.rows(&excess(trained).minimum(1)),
            Rule::DynamicNtk { trained } => {
                all.at_ntk_factor(&(excess(trained) * (f64::from(scaling.factor) / trained as f64) + 1.0))
            }
            _ => all,
        })
    }

    /// `position · frequency`, brought near `[-π, π]`. In `f32` it is off by a few times 1e-7 at any position.
    pub fn angles(&self, positions: &Array, dtype: DType) -> Array {
        (positions * &self.fixed_point).astype(dtype) * UNIT + positions.astype(dtype) * &self.remainder
    }

    fn rows(&self, rows: &Array) -> Phases {
        Phases { fixed_point: self.fixed_point.take(rows, 0), remainder: self.remainder.take(rows, 0) }
    }

    /// The phases of dynamic NTK at NTK factors that only the device knows.
    ///
    /// The nearest row below is corrected by the series of `(1 + excess)^-exponent`, so no device's `pow` affects the result.
    fn at_ntk_factor(&self, factor: &Array) -> Phases {
        let factor = factor.minimum(row_factor(FACTOR_ROWS - 1));
        let row = (factor.bitcast(DType::I32) - ONE).floor_divide(FACTOR_STEP);
        let below = (&row * FACTOR_STEP + ONE).bitcast(DType::F32);
        let excess = ((factor - &below) / below).expand_dims(-1);
        let pairs = self.fixed_point.dim(-1);
        let exponent = Array::arange(pairs) * (1.0 / (pairs - 1).max(1) as f64);
        let ratio = |term: i32| (&exponent + (term - 1)) * (-1.0 / f64::from(term)) * &excess;
        let mut change = ratio(SERIES_TERMS);
        for term in (1..SERIES_TERMS).rev() {
            change = (change + 1.0) * ratio(term);
        }

        let Phases { fixed_point, remainder } = self.rows(&row);
        let units = (&remainder * UNIT.recip() + &fixed_point) * change;
        let fixed_units = units.astype(DType::I32);
        Phases { remainder: remainder + (units - &fixed_units) * UNIT, fixed_point: fixed_point + fixed_units }
    }
}

fn row_factor(row: i32) -> f32 {
    f32::from_bits((ONE + row * FACTOR_STEP) as u32)
}

/// Both parts as `[rows, pairs]`, with one row for each set of frequencies that a length can choose.
fn upload(options: &RopeOptions) -> Result<[Array; 2]> {
    let mut frequencies = options.frequencies(0)?;
    let pairs = frequencies.len();
    match (&options.source, options.scaling.as_ref().map(|scaling| &scaling.rule)) {
        (_, Some(Rule::LongRope { .. })) => frequencies.extend(options.frequencies(usize::MAX)?),
        (&Source::Base { dims, base }, Some(Rule::DynamicNtk { .. })) => {
            for row in 1..FACTOR_ROWS {
                frequencies.extend((0..pairs).map(|pair| ntk_frequency(pair, dims, base, row_factor(row).into())));
            }
        }
        _ => {}
    }
    let split = |frequency: f32| {
        let units = f64::from(frequency) % TAU / UNIT;
        (units.round() as i64 as i32, ((units - units.round()) * UNIT) as f32)
    };
    let (fixed_point, remainder): (Vec<i32>, Vec<f32>) = frequencies.into_iter().map(split).unzip();
    let shape = shape![fixed_point.len() / pairs, pairs];
    Ok([Array::from_slice(&fixed_point, shape), Array::from_slice(&remainder, shape)])
}
