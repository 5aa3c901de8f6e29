//! Normalisation along the last axis.

use crate::Array;
use crate::error::ensure;
use crate::ops::{as_float, working_type};

/// `x / √(mean(x²) + eps) · weight` along the last axis, computed in `f32` or wider and rounded to the type of `x` once.
///
/// `weight` has the size of that axis, or is `None`.
#[track_caller]
pub fn rms_norm<'a>(x: &Array, weight: impl Into<Option<&'a Array>>, eps: f32) -> Array {
    let weight = weight.into();
    Array::op("rms_norm", &[x].into_iter().chain(weight).collect::<Vec<_>>(), || {
        ensure!(
            weight.is_none_or(|w| w.shape() == [x.dim(-1)]),
            Shape,
            "the weight must have the size of the last axis"
        );
        let dtype = as_float(x.dtype());
        let x = x.cast(working_type(dtype))?;
        let normal = &x * (x.square().mean_keepdims(-1) + eps).rsqrt();
        weight.map_or(normal.clone(), |weight| normal * weight).cast(dtype)
    })
}
