//! Random floats.

use std::f64::consts::TAU;

use super::threefry::Keys;
use crate::error::ensure;
use crate::ops::{example, literal, working_type};
use crate::{Array, DType, Result, Shape, shape};

/// Uniformly distributed values in `[0, 1)`. For another range, scale and shift them.
#[doc = example!(
    "let x = random::uniform(&random::key(0), &[1000], DType::F32);",
    "assert!((x.greater_equal(0) & x.less(1)).all(..).item::<bool>()?);",
)]
#[track_caller]
pub fn uniform(key: &Array, shape: impl Shape, dtype: DType) -> Array {
    #[track_caller]
    #[inline(never)]
    fn inner(key: &Array, shape: &dyn Shape, dtype: DType) -> Array {
        Array::op("random::uniform", &[key], || {
            let word = word_type(dtype)?;
            let digits = match dtype {
                DType::BF16 => 8,
                DType::F16 => 11,
                DType::F32 => 23,
                _ => 52,
            };
            let mantissa = Keys::new(key)?.words(&shape::sizes(shape)?, word)? >> literal(width(word) - digits);
            (mantissa.cast(working_type(dtype))? * literal(0.5f64.powi(digits))).cast(dtype)
        })
    }
    inner(key, &shape, dtype)
}

/// Values from the normal distribution with mean 0 and standard deviation 1.
#[doc = example!(
    "let x = random::normal(&random::key(0), &[10_000], DType::F32);",
    "assert!((x.std(..).item::<f32>()? - 1.0).abs() < 0.05);",
)]
#[track_caller]
pub fn normal(key: &Array, shape: impl Shape, dtype: DType) -> Array {
    #[track_caller]
    #[inline(never)]
    fn inner(key: &Array, shape: &dyn Shape, dtype: DType) -> Array {
        Array::op("random::normal", &[key], || {
            // The Box-Muller transform.
            let [first, second] = Keys::new(key)?.word_pairs(&shape::sizes(shape)?, word_type(dtype)?)?;
            let radius = (open_unit(&first)?.log() * literal(-2)).sqrt();
            let angle = open_unit(&second)? * literal(TAU);
            (radius * angle.cos()).cast(dtype)
        })
    }
    inner(key, &shape, dtype)
}

/// Values from the standard Gumbel distribution. All are finite.
#[doc = example!(
    "let x = random::gumbel(&random::key(0), &[10_000], DType::F32);",
    "assert!((x.mean(..).item::<f32>()? - 0.577).abs() < 0.05);",
)]
#[track_caller]
pub fn gumbel(key: &Array, shape: impl Shape, dtype: DType) -> Array {
    Array::op("random::gumbel", &[key], || {
        // The upper tail, which decides a draw of a rare category, comes from fractions near 0, where floats are dense.
        let fraction = open_unit(&Keys::new(key)?.words(&shape::sizes(shape)?, word_type(dtype)?)?)?;
        let exponential = -(-fraction).log1p();
        (-exponential.log()).cast(dtype)
    })
}

/// The type of the random words behind floats of this type.
fn word_type(dtype: DType) -> Result<DType> {
    ensure!(dtype.is_float(), DType, "the type must be a float, not {dtype}");
    Ok(if dtype == DType::F64 { DType::U64 } else { DType::U32 })
}

fn width(word: DType) -> i32 {
    8 * word.size() as i32
}

/// Words as fractions strictly between 0 and 1, in the float type of their size.
fn open_unit(words: &Array) -> Result<Array> {
    let (dtype, below_one) = match words.dtype() {
        DType::U64 => (DType::F64, 1f64.next_down()),
        _ => (DType::F32, 1f32.next_down().into()),
    };
    let fraction = (words.cast(dtype)? + literal(0.5)) * literal(0.5f64.powi(width(words.dtype())));
    Ok(fraction.minimum(literal(below_one)))
}
