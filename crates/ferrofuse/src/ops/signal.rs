//! Ops on sampled signals: windows, differences, the convolution of two vectors and the Hadamard transform.

use std::f64::consts::PI;

use super::helpers::{along, example};
use super::promote::{literal, working_type};
use crate::error::ensure;
use crate::{Array, ConvOptions, DType, Integer, Result, s, shape, stack};

/// Each entry is a formula in `t`, which runs from -1 to 1, and then the second point of five.
macro_rules! windows {
    ($($(#[$doc:meta])* $name:ident => |$t:ident| $formula:expr, $second:literal;)+) => {$(
        $(#[$doc])*
        ///
        /// It is symmetric, as in NumPy. For the periodic window of a spectrogram, make one more point and drop the last.
        #[doc = example!(
            concat!("let window = Array::", stringify!($name), "(5, DType::F32);"),
            concat!("assert!(window.slice(s![1]).allclose(", stringify!($second), ").item::<bool>()?);"),
        )]
        #[track_caller]
        pub fn $name(count: usize, dtype: DType) -> Array {
            Array::op(stringify!($name), &[], || window(count, dtype, |$t| $formula))
        }
    )+};
}

impl Array {
    windows! {
        /// The Hann window of `count` points: a raised cosine.
        hanning => |t| cosine(t, 1.0) * 0.5 + 0.5, 0.5;
        /// The Hamming window of `count` points: a raised cosine that ends at 0.08.
        hamming => |t| cosine(t, 1.0) * 0.46 + 0.54, 0.54;
        /// The Blackman window of `count` points: a sum of two cosines.
        blackman => |t| cosine(t, 1.0) * 0.5 + cosine(t, 2.0) * 0.08 + 0.42, 0.34;
        /// The Bartlett window of `count` points: a triangle.
        bartlett => |t| 1.0 - t.abs(), 0.5;
    }

    /// Each element along an axis minus the one before it, taken `order` times. For bools, whether the two differ.
    #[doc = example!("assert_eq!(Array::from([1, 4, 9, 16]).diff(2, 0).to_vec::<i32>()?, [2, 2]);")]
    #[track_caller]
    pub fn diff(&self, order: usize, axis: impl Integer) -> Array {
        Array::op("diff", &[self], || {
            let axis = shape::axis(axis, self.ndim())?;
            let mut x = self.cast(working_type(self.dtype()))?;
            for _ in 0..order.min(self.dim(axis)) {
                let (later, earlier) = (x.slice(&along(axis, 1..)), x.slice(&along(axis, ..x.dim(axis) - 1)));
                x = if x.dtype() == DType::Bool { later ^ earlier } else { later - earlier };
            }
            x.cast(self.dtype())
        })
    }

    /// The full convolution of two vectors, at every offset at which they overlap. NumPy's other modes are slices.
    #[doc = example!("assert_eq!(Array::from([1, 2]).convolve(&Array::from([1, 10])).to_vec::<i32>()?, [1, 12, 20]);")]
    #[track_caller]
    pub fn convolve(&self, other: &Array) -> Array {
        Array::op("convolve", &[self, other], || {
            let fits = [self, other].iter().all(|x| x.ndim() == 1 && x.size() > 0);
            ensure!(fits, Shape, "both arrays must be vectors that are not empty");
            let (long, short) = if self.size() >= other.size() { (self, other) } else { (other, self) };
            let (signal, taps) = (long.expand_dims([0, 2]), short.slice(s![..;-1]).expand_dims([0, 2]));
            Ok(signal.conv1d_with(&taps, ConvOptions::new().padding([short.size() - 1])).flatten())
        })
    }

    /// The orthonormal Walsh-Hadamard transform along the last axis, whose size must be a power of 2.
    #[doc = example!("assert_eq!(Array::from([1, 0, 1, 0]).hadamard_transform().to_vec::<f32>()?, [1., 1., 0., 0.]);")]
    #[track_caller]
    pub fn hadamard_transform(&self) -> Array {
        Array::op("hadamard_transform", &[self], || {
            let size = self.dim(-1);
            ensure!(size.is_power_of_two(), Shape, "the size of the last axis must be a power of 2");
            self.in_working_float(|x| {
                let mut rows = x.reshaped(&[x.size() / size, size])?;
                for _ in 0..size.ilog2() {
                    let [a, b] = rows.split(1);
                    rows = stack(&[&a + &b, a - b], 2).flatten_axes(1, 2);
                }
                (rows * (size as f64).sqrt().recip()).reshaped(x.shape())
            })
        })
    }
}

fn window(count: usize, dtype: DType, formula: fn(&Array) -> Array) -> Result<Array> {
    ensure!(dtype.is_float(), DType, "the type must be a float, not {dtype}");
    let edge = if count == 1 { 0.0 } else { 1.0 };
    formula(&Array::linspace(-edge, edge, count, working_type(dtype))).cast(dtype)
}

fn cosine(t: &Array, periods: f64) -> Array {
    (t * literal(periods * PI)).cos()
}
