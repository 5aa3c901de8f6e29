//! The complex transform in ordinary ops, which is how it runs on a GPU.
//!
//! Cooley-Tukey steps reduce it to short transforms, and each of those is one real matrix product. A length with a
//! large prime factor becomes a convolution of a length without one, by Bluestein's algorithm.

use std::f64::consts::TAU;

use super::{resized, scaled};
use crate::error::ensure;
use crate::ops::literal;
use crate::{Array, Result, complex, stack, r#where};

/// The longest transform that is a single matrix product.
const MAX_RADIX: usize = 64;
/// Up to this length, the numerators of all phases fit in an `i32`.
const MAX_LENGTH: usize = 1 << 28;

/// The transform of each row, with `sign` in the exponent and without scaling.
pub(super) fn transform(x: &Array, sign: f64) -> Result<Array> {
    x.check()?;
    let n = x.dim(-1);
    ensure!(n <= MAX_LENGTH, Size, "a transform on {} has at most 2²⁸ points", x.device());
    transform_rows(&x.reshaped(&[x.size() / n, n])?, sign)?.reshaped(x.shape())
}

fn transform_rows(x: &Array, sign: f64) -> Result<Array> {
    x.check()?;
    let n = x.dim(1);
    match (2..=MAX_RADIX).rev().find(|&radix| n.is_multiple_of(radix)) {
        _ if n <= MAX_RADIX => by_matmul(x, sign),
        Some(radix) => cooley_tukey(x, radix, sign),
        None => bluestein(x, sign),
    }
}

/// Multiplies the pairs by the DFT matrix, with each of its elements as a real 2 × 2 rotation.
fn by_matmul(x: &Array, sign: f64) -> Result<Array> {
    let n = x.dim(-1);
    let matrix = twiddles(n, n, n, sign)?;
    let (cos, sin) = (matrix.real(), matrix.imag());
    let rotations = stack(&[stack(&[&cos, &sin], -1), stack(&[&-&sin, &cos], -1)], 1).reshaped(&[2 * n, 2 * n])?;
    let product = x.lowered().reshaped(&[x.size() / n, 2 * n])?.matmul(&rotations);
    product.reshaped(x.lowered().shape())?.view_as_complex().checked()
}

fn cooley_tukey(x: &Array, radix: usize, sign: f64) -> Result<Array> {
    let (rows, n, rest) = (x.dim(0), x.dim(1), x.dim(1) / radix);
    let columns = by_matmul(&x.reshaped(&[rows, radix, rest])?.matrix_transpose(), sign)?;
    let twiddled = (columns * twiddles(rest, radix, n, sign)?).matrix_transpose();
    let transformed = transform_rows(&twiddled.reshaped(&[rows * radix, rest])?, sign)?;
    transformed.reshaped(&[rows, radix, rest])?.matrix_transpose().reshaped(&[rows, n])
}

/// Since `2jk = j² + k² - (k - j)²`, the transform is a convolution with a chirp, between two products with it.
fn bluestein(x: &Array, sign: f64) -> Result<Array> {
    let (n, padded) = (x.dim(1), (2 * x.dim(1) - 1).next_power_of_two());
    let chirp = |steps: &Array, sign: f64| phases(&squares_modulo(steps, 2 * n), 2 * n, sign);
    let (weights, offsets) = (chirp(&Array::positions(&[n])?, sign), Array::positions(&[1, padded])?);
    // The filter wraps around. No result that is kept depends on its middle.
    let filter = transform_rows(&chirp(&offsets.minimum(-&offsets + padded).minimum(n), -sign), -1.0)?;
    let spectrum = transform_rows(&resized(&(x * &weights), 1, padded), -1.0)?;
    let convolved = resized(&transform_rows(&(spectrum * filter), 1.0)?, 1, n);
    (convolved * scaled(&weights, 1.0 / padded as f64)).checked()
}

/// `x² % modulus` for `x` below the modulus, digit by digit so that nothing overflows.
fn squares_modulo(x: &Array, modulus: usize) -> Array {
    let bits = modulus.ilog2() + 1;
    let digit_bits = 31 - bits;
    let mut sum = x.zeros_like();
    for index in (0..bits.div_ceil(digit_bits)).rev() {
        let digit = (x >> (index * digit_bits)) & ((1 << digit_bits) - 1);
        sum = ((sum << digit_bits) % modulus + x * digit % modulus) % modulus;
    }
    sum
}

/// The matrix of `exp(sign · 2πi jk/n)`.
fn twiddles(rows: usize, columns: usize, n: usize, sign: f64) -> Result<Array> {
    phases(&(Array::positions(&[rows, 1])? * Array::positions(&[columns])? % n), n, sign).checked()
}

/// `exp(sign · 2πi k/n)` for each `k` below `n`, with the angle reduced to `[-π, π]`.
fn phases(k: &Array, n: usize, sign: f64) -> Array {
    let angle = r#where(&(k * literal(2)).greater(n), k - n, k) * (sign * TAU / n as f64);
    complex(&angle.cos(), &angle.sin())
}
