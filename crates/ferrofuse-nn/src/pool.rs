//! Pooling layers. Channels come last.

use ferrofuse::{Array, ErrorKind, Result, Slice};

use crate::Module;
use crate::numbers::{in_full_precision, require};

/// The largest element or the mean of each window over `N` axes of `[batch, axes.., channels]`.
///
/// ```
/// # use ferrofuse::Array;
/// # use ferrofuse_nn::Pool;
/// let x = Array::from([1.0f32, 3.0, 4.0, 2.0]).reshape(&[1, 4, 1]);
/// assert_eq!(Pool::max([2]).forward(&x).to_vec::<f32>()?, [3.0, 4.0]);
/// assert_eq!(Pool::mean([2]).stride([1]).forward(&x).to_vec::<f32>()?, [2.0, 3.5, 3.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Module)]
#[must_use]
pub struct Pool<const N: usize> {
    #[module(setting)]
    takes_max: bool,
    #[module(setting)]
    window: [usize; N],
    #[module(setting)]
    stride: [usize; N],
    #[module(setting)]
    padding: [usize; N],
}

impl<const N: usize> Pool<N> {
    /// Max pooling. The stride starts as the window's size.
    ///
    /// Elements that tie share a window's gradient, not always evenly. PyTorch gives all of it to the first.
    pub fn max(window: [usize; N]) -> Self {
        Pool { takes_max: true, window, stride: window, padding: [0; N] }
    }

    /// Average pooling. The stride starts as the window's size.
    pub fn mean(window: [usize; N]) -> Self {
        Pool { takes_max: false, ..Pool::max(window) }
    }

    /// The step from one window to the next along each axis.
    pub fn stride(self, stride: [usize; N]) -> Self {
        Pool { stride, ..self }
    }

    /// Pads both ends of each axis by at most half a window. A mean counts the padding as zeros.
    pub fn padding(self, padding: [usize; N]) -> Self {
        Pool { padding, ..self }
    }

    /// From `[batch, axes.., channels]` to `[batch, windows.., channels]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        Array::op("Pool::forward", &[x], || {
            self.check(x)?;
            let widths = [&[(0, 0)], &self.padding.map(|width| (width, width))[..], &[(0, 0)]].concat();
            let outside = if self.takes_max { f64::NEG_INFINITY } else { 0.0 };
            Ok(in_full_precision(x, |x| {
                let mut pooled = x.pad_constant(&widths, outside);
                for axis in 0..N {
                    pooled = self.along(&pooled, axis);
                }
                pooled
            }))
        })
    }

    fn check(&self, x: &Array) -> Result<()> {
        let Pool { window, stride, padding, .. } = self;
        let valid = (0..N).all(|axis| window[axis] > 0 && stride[axis] > 0 && padding[axis] <= window[axis] / 2);
        let rule = "a pool's window and stride must be at least 1, and its padding at most half the window";
        require(valid, ErrorKind::Value, || rule.to_owned())?;
        let fits = x.ndim() == N + 2 && (0..N).all(|axis| x.dim(axis + 1) >= window[axis] - 2 * padding[axis]);
        require(fits, ErrorKind::Shape, || {
            format!("windows of {window:?} do not fit the inner axes of {:?}", x.shape())
        })
    }

    /// Pools one axis. Doing so for each in turn reads fewer elements than whole windows would.
    fn along(&self, x: &Array, axis: usize) -> Array {
        let window = self.window[axis];
        let starts = x.dim(axis + 1) + 1 - self.window[axis];
        let tap = |offset: usize| {
            let mut slices = vec![Slice::from(..); axis + 1];
            slices.push(Slice::from(offset..offset + starts).step(self.stride[axis]));
            x.slice(&slices)
        };
        match self.takes_max {
            true => (1..window).map(tap).fold(tap(0), |most, tap| most.maximum(tap)),
            false => (1..window).map(tap).fold(tap(0), |sum, tap| sum + tap) / window,
        }
    }
}
