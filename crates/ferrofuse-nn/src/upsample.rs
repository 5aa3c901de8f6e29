//! Upsampling by interpolation. Channels come last.

use ferrofuse::{Array, ErrorKind, Result};

use crate::Module;
use crate::numbers::{in_full_precision, require};

/// Resizes `N` axes of `[batch, axes.., channels]` by a factor each, as PyTorch's `Upsample` does. Sizes are rounded down.
///
/// ```
/// # use ferrofuse::Array;
/// # use ferrofuse_nn::Upsample;
/// let x = Array::from([0.0f32, 4.0]).reshape(&[1, 2, 1]);
/// assert_eq!(Upsample::nearest([2.0]).forward(&x).to_vec::<f32>()?, [0.0, 0.0, 4.0, 4.0]);
/// assert_eq!(Upsample::linear([2.0]).forward(&x).to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Module)]
#[must_use]
pub struct Upsample<const N: usize> {
    #[module(setting)]
    mode: Mode,
    #[module(setting)]
    factors: [f64; N],
    #[module(setting)]
    aligns_corners: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Mode {
    Nearest,
    Linear,
    Cubic,
}

impl<const N: usize> Upsample<N> {
    /// Repeats elements.
    pub fn nearest(factors: [f64; N]) -> Self {
        Upsample { mode: Mode::Nearest, factors, aligns_corners: false }
    }

    /// Interpolates between two neighbours along each axis: linear, bilinear or trilinear.
    pub fn linear(factors: [f64; N]) -> Self {
        Upsample { mode: Mode::Linear, ..Upsample::nearest(factors) }
    }

    /// Interpolates between four neighbours along each axis, by Keys' cubic kernel with `a = -0.75`.
    pub fn cubic(factors: [f64; N]) -> Self {
        Upsample { mode: Mode::Cubic, ..Upsample::nearest(factors) }
    }

    /// Aligns the first and the last elements of each axis with those of the input. It is an error with [`Upsample::nearest`].
    pub fn align_corners(self) -> Self {
        Upsample { aligns_corners: true, ..self }
    }

    /// From `[batch, axes.., channels]` to `[batch, resized axes.., channels]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        Array::op("Upsample::forward", &[x], || {
            let sizes = self.sizes(x)?;
            let resize = |x: &Array| (0..N).fold(x.clone(), |x, axis| self.along(&x, axis, sizes[axis]));
            Ok(if self.mode == Mode::Nearest { resize(x) } else { in_full_precision(x, resize) })
        })
    }

    fn sizes(&self, x: &Array) -> Result<[usize; N]> {
        let factors = self.factors;
        let shape = x.shape();
        let interpolates = self.mode != Mode::Nearest;
        require(interpolates || !self.aligns_corners, ErrorKind::Value, || "nearest has no corners to align".into())?;
        require(x.ndim() == N + 2, ErrorKind::Shape, || format!("{N} factors need {} axes, not {shape:?}", N + 2))?;
        let sizes: [f64; N] = std::array::from_fn(|axis| (shape[1 + axis] as f64 * factors[axis]).floor());
        let valid = sizes.iter().all(|size| (1.0..=f64::from(i32::MAX)).contains(size));
        require(valid, ErrorKind::Value, || format!("the factors {factors:?} give {shape:?} axes of sizes {sizes:?}"))?;
        Ok(sizes.map(|size| size as usize))
    }

    fn along(&self, x: &Array, axis: usize, size: usize) -> Array {
        let factor = self.factors[axis];
        let last = x.dim(1 + axis) as f64 - 1.0;
        if self.mode == Mode::Nearest && factor.fract() == 0.0 {
            return x.repeat(factor as usize, 1 + axis);
        }
        if self.mode == Mode::Linear && size == x.dim(1 + axis) {
            return x.clone();
        }
        // The source coordinate of each output index.
        let source = |index: f64| match self.mode {
            // PyTorch rounds this product to `f32`, which decides between two neighbours.
            Mode::Nearest => f64::from(index as f32 * (1.0 / factor) as f32),
            _ if self.aligns_corners => index * last / (size as f64 - 1.0).max(1.0),
            _ => (index + 0.5) / factor - 0.5,
        };
        let sources: Vec<f64> = (0..size).map(|index| source(index as f64)).collect();
        let neighbour = |offset: f64| {
            let indices: Vec<i32> =
                sources.iter().map(|source| (source.floor() + offset).clamp(0.0, last) as i32).collect();
            x.take(&Array::from_slice(&indices, &[size]), 1 + axis)
        };
        let (offsets, kernel): (&[f64], fn(f64) -> f64) = match self.mode {
            Mode::Nearest => return neighbour(0.0),
            Mode::Linear => (&[0.0, 1.0], |distance| 1.0 - distance),
            Mode::Cubic => (&[-1.0, 0.0, 1.0, 2.0], cubic),
        };
        let term = |offset: f64| {
            let weights: Vec<f32> =
                sources.iter().map(|source| kernel((source.floor() + offset - source).abs()) as f32).collect();
            neighbour(offset) * Array::from_slice(&weights, [&[size][..], &[1; N][axis..]].concat())
        };
        offsets[1..].iter().fold(term(offsets[0]), |sum, &offset| sum + term(offset))
    }
}

fn cubic(distance: f64) -> f64 {
    const A: f64 = -0.75;
    if distance <= 1.0 {
        ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0
    } else {
        A * (((distance - 5.0) * distance + 8.0) * distance - 4.0)
    }
}
