//! RMSNorm and LayerNorm.

use crate::Array;
use crate::error::ensure;
use crate::ops::{as_float, working_type};

/// `x / √(mean(x²) + eps) · weight` along the last axis, computed in `f32` or wider and rounded to the type of `x` once.
///
/// `weight` has the size of that axis, or is `None`.
///
/// ```
/// use ferrofuse::{Array, fast};
///
/// let x = Array::from_slice(&[2.0f32, -2.0], &[1, 2]);
/// assert_eq!(fast::rms_norm(&x, &Array::full(&[2], 3.0f32), 0.0).to_vec::<f32>()?, [3.0, -3.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn rms_norm<'a>(x: &Array, weight: impl Into<Option<&'a Array>>, eps: f32) -> Array {
    normalize("rms_norm", x, weight.into(), None, eps, false)
}

/// `(x - mean(x)) / √(var(x) + eps) · weight + bias` along the last axis, computed as [`rms_norm`] is.
///
/// `weight` and `bias` each have the size of that axis, or are `None`.
///
/// ```
/// use ferrofuse::{Array, fast};
///
/// let x = Array::from_slice(&[1.0f32, 5.0], &[1, 2]);
/// assert_eq!(fast::layer_norm(&x, None, &Array::full(&[2], 10.0f32), 0.0).to_vec::<f32>()?, [9.0, 11.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn layer_norm<'a>(
    x: &Array,
    weight: impl Into<Option<&'a Array>>,
    bias: impl Into<Option<&'a Array>>,
    eps: f32,
) -> Array {
    normalize("layer_norm", x, weight.into(), bias.into(), eps, true)
}

#[track_caller]
fn normalize(
    name: &'static str,
    x: &Array,
    weight: Option<&Array>,
    bias: Option<&Array>,
    eps: f32,
    subtracts_mean: bool,
) -> Array {
    let inputs = [&[x], weight.as_slice(), bias.as_slice()].concat();
    Array::op(name, &inputs, || {
        ensure!(x.ndim() > 0, Shape, "x needs at least one axis");
        ensure!(eps >= 0.0, Value, "eps must be at least 0, not {eps}");
        let (size, dtype) = (x.dim(-1), as_float(x.dtype()));
        for (name, array) in [("weight", weight), ("bias", bias)] {
            ensure!(
                array.is_none_or(|a| a.shape() == [size]),
                Shape,
                "the {name} must be [{size}], as the last axis is"
            );
        }
        let mut y = x.cast(working_type(dtype))?;
        if subtracts_mean {
            y -= y.mean_keepdims(-1);
        }
        y *= (y.square().mean_keepdims(-1) + eps).rsqrt();
        if let Some(weight) = weight {
            y *= weight;
        }
        if let Some(bias) = bias {
            y += bias;
        }
        y.cast(dtype)
    })
}
