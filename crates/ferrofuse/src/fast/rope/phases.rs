//! Frequencies in a form that gives exact angles at any position, on devices with no `f64` too.

use std::f64::consts::TAU;

use super::cache::{self, Contents};
use super::options::{RopeOptions, Source};
use super::scaling::{Rule, ntk_frequency};
use crate::{Array, DType, Result, shape};

/// The angle of one step of a 32-bit phase.
const UNIT: f64 = TAU / 4_294_967_296.0;

/// Dynamic NTK has frequencies from the host for each stretch whose `f32` bits are a multiple of this: 16 an octave.
const STRETCH_STEP: i32 = 1 << 19;
/// The stretches with frequencies of their own, from 1 to 2³².
const STRETCH_ROWS: i32 = 32 * 16 + 1;
const ONE: i32 = 1f32.to_bits() as i32;
/// The terms that take a series in something under 1/16 below the rounding of an `f32`.
const SERIES_TERMS: i32 = 6;

/// Each pair's turn for one position, in two parts, along the last axis.
pub(super) struct Phases {
    /// A fraction of a turn in 32 bits, whose product with a position wraps exactly.
    whole: Array,
    /// The tiny rest, in radians.
    rest: Array,
}

impl Phases {
    /// The phases in sequences that end at the positions `last`, `[batch, tokens or 1]`. The pairs are a third axis.
    pub fn new(options: &RopeOptions, last: &Array) -> Result<Phases> {
        let [whole, rest] = cache::get(options, Contents::Phases, || upload(options))?;
        let all = Phases { whole, rest };
        let Some(scaling) = &options.scaling else { return Ok(all) };
        // How far each sequence's length is past the trained one.
        let excess = |trained: usize| {
            let last_trained = (trained - 1).min(i32::MAX as usize);
            last.maximum(last_trained) - last_trained
        };
        Ok(match scaling.rule {
            Rule::LongRope { trained, .. } => all.rows(&excess(trained).minimum(1)),
            Rule::DynamicNtk { trained } => {
                all.stretched(&(excess(trained) * (f64::from(scaling.factor) / trained as f64) + 1.0))
            }
            _ => all,
        })
    }

    /// `position · frequency`, brought near `[-π, π]`. In `f32` it is off by a few times 1e-7 at any position.
    pub fn angles(&self, positions: &Array, dtype: DType) -> Array {
        (positions * &self.whole).astype(dtype) * UNIT + positions.astype(dtype) * &self.rest
    }

    fn rows(&self, rows: &Array) -> Phases {
        Phases { whole: self.whole.take(rows, 0), rest: self.rest.take(rows, 0) }
    }

    /// The phases of dynamic NTK at stretches that only the device knows.
    ///
    /// The nearest row below is corrected by the series of `(1 + excess)^-exponent`, so no device's `pow` has a say.
    fn stretched(&self, stretch: &Array) -> Phases {
        let stretch = stretch.minimum(row_stretch(STRETCH_ROWS - 1));
        let row = (stretch.bitcast(DType::I32) - ONE).floor_divide(STRETCH_STEP);
        let below = (&row * STRETCH_STEP + ONE).bitcast(DType::F32);
        let excess = ((stretch - &below) / below).expand_dims(-1);
        let pairs = self.whole.dim(-1);
        let exponent = Array::arange(pairs) * (1.0 / (pairs - 1).max(1) as f64);
        let factor = |term: i32| (&exponent + (term - 1)) * (-1.0 / f64::from(term)) * &excess;
        let change = (1..SERIES_TERMS).rev().fold(factor(SERIES_TERMS), |tail, term| (tail + 1.0) * factor(term));

        let Phases { whole, rest } = self.rows(&row);
        let units = (&rest * UNIT.recip() + &whole) * change;
        let whole_units = units.astype(DType::I32);
        Phases { rest: rest + (units - &whole_units) * UNIT, whole: whole + whole_units }
    }
}

fn row_stretch(row: i32) -> f32 {
    f32::from_bits((ONE + row * STRETCH_STEP) as u32)
}

/// Both parts as `[rows, pairs]`, with one row for each set of frequencies that a length can choose.
fn upload(options: &RopeOptions) -> Result<[Array; 2]> {
    let mut frequencies = options.frequencies(0)?;
    let pairs = frequencies.len();
    match (&options.source, options.scaling.as_ref().map(|scaling| &scaling.rule)) {
        (_, Some(Rule::LongRope { .. })) => frequencies.extend(options.frequencies(usize::MAX)?),
        (&Source::Base { dims, base }, Some(Rule::DynamicNtk { .. })) => {
            for row in 1..STRETCH_ROWS {
                frequencies.extend((0..pairs).map(|pair| ntk_frequency(pair, dims, base, row_stretch(row).into())));
            }
        }
        _ => {}
    }
    let split = |frequency: f32| {
        let units = f64::from(frequency) % TAU / UNIT;
        (units.round() as i64 as i32, ((units - units.round()) * UNIT) as f32)
    };
    let (whole, rest): (Vec<i32>, Vec<f32>) = frequencies.into_iter().map(split).unzip();
    let shape = shape![whole.len() / pairs, pairs];
    Ok([Array::from_slice(&whole, shape), Array::from_slice(&rest, shape)])
}
