//! Discrete Fourier transforms of any length, with NumPy's and MLX's names. They need the feature `fft`.
//!
//! A spectrum is `c64`, and a real signal comes back as `f32`. Inputs of other types are converted.
//!
//! ```
//! use ferrofuse::{Array, fft};
//!
//! let signal = (Array::arange(8) * 45).radians().cos(); // one period
//! let spectrum = fft::rfft(&signal, -1);
//! assert_eq!(spectrum.abs().argmax(-1).item::<i32>()?, 1);
//! assert!((fft::irfft(&spectrum, -1) - signal).abs().max(..).item::<f32>()? < 1e-6);
//! # Ok::<(), ferrofuse::Error>(())
//! ```

mod rows;
mod short_time;
mod stages;

use ferrofuse_fft::Transform;
use ferrofuse_ir::Dims;

pub use short_time::{StftOptions, istft, stft};

use crate::error::ensure;
use crate::ops::{along, example};
use crate::{Array, Axes, DType, Integer, Result, Shape, shape, r#where};

const NO_POINTS: &str = "a transform needs at least one point";

/// NumPy's `norm`: which direction is divided by the number of points.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Norm {
    /// The inverse transform.
    #[default]
    Backward,
    /// Both, each by the square root, which makes the transform unitary.
    Ortho,
    /// The forward transform.
    Forward,
}

/// The settings of [`fft_with`] and the other transforms.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct FftOptions {
    lengths: Option<Vec<i64>>,
    norm: Norm,
}

impl FftOptions {
    /// The input's own lengths, and [`Norm::Backward`].
    pub fn new() -> FftOptions {
        FftOptions::default()
    }

    /// The number of points along each transformed axis: NumPy's `s`. The input is truncated or zero-padded to fit.
    ///
    /// For an inverse real transform the last is that of the result, which is otherwise even.
    pub fn lengths(self, lengths: impl Shape) -> FftOptions {
        FftOptions { lengths: Some(lengths.integers().to_vec()), ..self }
    }

    /// [`FftOptions::lengths`] for one axis: NumPy's `n`.
    pub fn length(self, length: usize) -> FftOptions {
        self.lengths(&[length])
    }

    /// How the result is scaled.
    pub fn norm(self, norm: Norm) -> FftOptions {
        FftOptions { norm, ..self }
    }
}

/// Each entry names a transform along one axis, the last two, and any; it ends with a shape of its result for `[4, 6]`.
macro_rules! transforms {
    ($(
        $(#[$doc:meta])* $kind:ident: $one:ident, $one_with:ident, $two:ident, $two_with:ident, $any:ident, $any_with:ident
            => $shape:literal;
    )+) => {$(
        $(#[$doc])*
        #[doc = example!(
            concat!("assert_eq!(fft::", stringify!($one), "(&Array::ones(&[4, 6], DType::F32), -1).shape(), ", $shape, ");"),
        )]
        #[track_caller]
        pub fn $one(x: &Array, axis: impl Integer) -> Array {
            transform(stringify!($one), Transform::$kind, x, &axis, FftOptions::new())
        }

        #[doc = concat!("[`", stringify!($one), "()`] with settings.")]
        #[track_caller]
        pub fn $one_with(x: &Array, axis: impl Integer, options: FftOptions) -> Array {
            transform(stringify!($one_with), Transform::$kind, x, &axis, options)
        }

        #[doc = concat!("[`", stringify!($any), "`] along the last two axes.")]
        #[track_caller]
        pub fn $two(x: &Array) -> Array {
            transform(stringify!($two), Transform::$kind, x, &[-2, -1], FftOptions::new())
        }

        #[doc = concat!("[`", stringify!($two), "`] with settings.")]
        #[track_caller]
        pub fn $two_with(x: &Array, options: FftOptions) -> Array {
            transform(stringify!($two_with), Transform::$kind, x, &[-2, -1], options)
        }

        #[doc = concat!("[`", stringify!($one), "()`] along the last of `axes`, and the complex transform along the others.")]
        #[track_caller]
        pub fn $any(x: &Array, axes: impl Axes) -> Array {
            transform(stringify!($any), Transform::$kind, x, &axes, FftOptions::new())
        }

        #[doc = concat!("[`", stringify!($any), "`] with settings.")]
        #[track_caller]
        pub fn $any_with(x: &Array, axes: impl Axes, options: FftOptions) -> Array {
            transform(stringify!($any_with), Transform::$kind, x, &axes, options)
        }
    )+};
}

transforms! {
    /// The discrete Fourier transform along an axis.
    Forward: fft, fft_with, fft2, fft2_with, fftn, fftn_with => "[4, 6]";
    /// The inverse of [`fft()`].
    Inverse: ifft, ifft_with, ifft2, ifft2_with, ifftn, ifftn_with => "[4, 6]";
    /// The first `n / 2 + 1` frequencies of [`fft()`] of a real signal. The others are their conjugates.
    RealForward: rfft, rfft_with, rfft2, rfft2_with, rfftn, rfftn_with => "[4, 4]";
    /// The inverse of [`rfft`]. The result has an even length unless [`FftOptions::length`] gives another.
    RealInverse: irfft, irfft_with, irfft2, irfft2_with, irfftn, irfftn_with => "[4, 10]";
}

/// The frequency of each element of [`fft()`], in cycles per unit, for `n` samples that are `spacing` apart.
#[doc = example!("assert_eq!(fft::fftfreq(4, 0.25).to_vec::<f32>()?, [0.0, 1.0, -2.0, -1.0]);")]
#[track_caller]
pub fn fftfreq(n: usize, spacing: f64) -> Array {
    Array::op("fftfreq", &[], || {
        ensure!(n > 0, Shape, "{NO_POINTS}");
        let cycles = Array::positions(&[n])?;
        Ok(r#where(&cycles.less(n.div_ceil(2)), &cycles, &cycles - n) / (n as f64 * spacing))
    })
}

/// [`fftfreq`] for [`rfft`].
#[doc = example!("assert_eq!(fft::rfftfreq(4, 0.25).to_vec::<f32>()?, [0.0, 1.0, 2.0]);")]
#[track_caller]
pub fn rfftfreq(n: usize, spacing: f64) -> Array {
    Array::op("rfftfreq", &[], || {
        ensure!(n > 0, Shape, "{NO_POINTS}");
        Ok(Array::positions(&[n / 2 + 1])? / (n as f64 * spacing))
    })
}

/// A spectrum with the frequency 0 moved to the middle of each axis.
#[doc = example!("assert_eq!(fft::fftshift(&Array::from([0, 1, -1]), ..).to_vec::<i32>()?, [-1, 0, 1]);")]
#[track_caller]
pub fn fftshift(x: &Array, axes: impl Axes) -> Array {
    Array::op("fftshift", &[x], || rolled_by_half(x, &axes, 1))
}

/// The inverse of [`fftshift`].
#[doc = example!("assert_eq!(fft::ifftshift(&Array::from([-1, 0, 1]), ..).to_vec::<i32>()?, [0, 1, -1]);")]
#[track_caller]
pub fn ifftshift(x: &Array, axes: impl Axes) -> Array {
    Array::op("ifftshift", &[x], || rolled_by_half(x, &axes, -1))
}

fn rolled_by_half(x: &Array, axes: &dyn Axes, direction: i64) -> Result<Array> {
    let mut rolled = x.clone();
    for axis in shape::axes(axes, x.ndim())? {
        rolled = rolled.roll(direction * (x.dim(axis) / 2) as i64, axis);
    }
    Ok(rolled)
}

/// Applies `last` along the last of `axes`, and the complex transform of its direction along the others.
#[track_caller]
fn transform(name: &'static str, last: Transform, x: &Array, axes: &dyn Axes, options: FftOptions) -> Array {
    Array::op(name, &[x], || {
        let axes = shape::axes(axes, x.ndim())?;
        ensure!(!axes.is_empty(), Index, "there is no axis to transform");
        let lengths = lengths(last, x, &axes, options.lengths)?;
        let is_inverse = matches!(last, Transform::Inverse | Transform::RealInverse);
        let complex = if is_inverse { Transform::Inverse } else { Transform::Forward };
        let mut y = x.clone();
        for step in 0..axes.len() {
            // A real transform is the first step forward, and the last step back.
            let index = if last == Transform::RealInverse { step } else { axes.len() - 1 - step };
            let kind = if index == axes.len() - 1 { last } else { complex };
            y = along_axis(kind, &y, axes[index], lengths[index])?;
        }
        let points: f64 = lengths.iter().map(|&n| n as f64).product();
        Ok(match (options.norm, is_inverse) {
            (Norm::Ortho, _) => scaled(&y, points.sqrt().recip()),
            (Norm::Backward, true) | (Norm::Forward, false) => scaled(&y, points.recip()),
            _ => y,
        })
    })
}

/// The points of the transform along each axis.
fn lengths(last: Transform, x: &Array, axes: &[usize], given: Option<Vec<i64>>) -> Result<Dims> {
    let mut lengths: Dims = axes.iter().map(|&axis| x.dim(axis)).collect();
    if let Some(given) = given {
        ensure!(given.len() == axes.len(), Value, "{} lengths are given for {} axes", given.len(), axes.len());
        lengths = shape::sizes(given)?;
    } else if last == Transform::RealInverse {
        lengths[axes.len() - 1] = 2 * lengths[axes.len() - 1].saturating_sub(1);
    }
    ensure!(!lengths.contains(&0), Shape, "{NO_POINTS}");
    Ok(lengths)
}

fn along_axis(kind: Transform, x: &Array, axis: usize, n: usize) -> Result<Array> {
    let dtype = if kind == Transform::RealForward { DType::F32 } else { DType::C64 };
    let x = resized(&x.cast(dtype)?, axis, if kind == Transform::RealInverse { n / 2 + 1 } else { n });
    rows::transform(kind, n, &x.swapaxes(axis, -1).checked()?)?.swapaxes(axis, -1).checked()
}

/// The array truncated or zero-padded to a size along an axis.
fn resized(x: &Array, axis: usize, size: usize) -> Array {
    let mut widths = vec![(0, 0); x.ndim()];
    match widths.get_mut(axis) {
        Some(width) if size > x.dim(axis) => {
            width.1 = size - x.dim(axis);
            x.pad(&widths)
        }
        _ => x.slice(&along(axis, ..size)),
    }
}

/// `x · factor`, in one pass over the pairs of a complex array.
fn scaled(x: &Array, factor: f64) -> Array {
    (x.lowered() * factor).raised(x.is_complex())
}
