//! Norms of vectors and matrices, and the cross product.

use super::svdvals;
use crate::error::{bail, ensure};
use crate::ops::{along, example, literal, working_type};
use crate::{Array, Axes, Integer, Result, broadcast_arrays, promote_types, shape, r#where};

/// The settings of [`norm_with`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct NormOptions {
    kind: Kind,
    keepdims: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Kind {
    #[default]
    Euclidean,
    Order(f64),
    Nuclear,
}

impl NormOptions {
    /// The norm of [`norm`], without the reduced axes.
    pub fn new() -> NormOptions {
        NormOptions::default()
    }

    /// NumPy's `ord`, for one axis or two.
    ///
    /// | order | of a vector | of a matrix |
    /// | --- | --- | --- |
    /// | ∞, -∞ | the largest or smallest magnitude | the largest or smallest sum of magnitudes in a row |
    /// | 1, -1 | as any other | the same for a column |
    /// | 2, -2 | as any other | the largest or smallest singular value |
    /// | 0 | how many elements are not zero | |
    /// | any other `p` | the sum of magnitudes to the power `p`, to the power `1/p` | |
    pub fn order(self, order: f64) -> NormOptions {
        NormOptions { kind: Kind::Order(order), ..self }
    }

    /// The sum of the singular values of a matrix.
    pub fn nuclear(self) -> NormOptions {
        NormOptions { kind: Kind::Nuclear, ..self }
    }

    /// Whether each reduced axis stays, at size 1.
    pub fn keepdims(self, keepdims: bool) -> NormOptions {
        NormOptions { keepdims, ..self }
    }
}

/// The square root of the sum of squared magnitudes along the axes: the length of a vector, and the Frobenius norm of a
/// matrix. It takes complex arrays. At 0 its gradient is 0.
#[doc = example!("assert_eq!(linalg::norm(&Array::from([3, 4]), ..).item::<f32>()?, 5.0);")]
#[track_caller]
pub fn norm(x: &Array, axes: impl Axes) -> Array {
    Array::op("norm", &[x], || Ok(norm_with(x, axes, NormOptions::new())))
}

/// [`norm`] with settings.
#[doc = example!("assert_eq!(linalg::norm_with(&Array::from([3, -4]), 0, linalg::NormOptions::new().order(1.0)).item::<f32>()?, 7.0);")]
#[track_caller]
pub fn norm_with(x: &Array, axes: impl Axes, options: NormOptions) -> Array {
    Array::op("norm_with", &[x], || {
        let axes = shape::axes(&axes, x.ndim())?;
        let norms = x.in_working_float(|x| match (options.kind, axes.len()) {
            (Kind::Euclidean, _) | (Kind::Order(2.0), 1) => Ok(root(&x.abs_squared().sum(&axes[..]), Array::sqrt)),
            (Kind::Order(order), 1) => Ok(of_vectors(&x.with_last(&axes)?.abs(), order)),
            (Kind::Order(order), 2) => of_matrices(&x.with_last(&axes)?, order),
            (Kind::Nuclear, 2) => Ok(svdvals(&x.with_last(&axes)?).sum(-1)),
            _ => bail!(Value, "this norm is not defined over {} axes", axes.len()),
        })?;
        Ok(if options.keepdims { norms.expand_dims(&axes[..]) } else { norms })
    })
}

/// A root whose gradient at 0 is 0.
fn root(x: &Array, take_root: impl Fn(&Array) -> Array) -> Array {
    let is_zero = x.equal(literal(0));
    r#where(&is_zero, literal(0), take_root(&r#where(&is_zero, literal(1), x)))
}

fn of_vectors(magnitudes: &Array, order: f64) -> Array {
    match order {
        f64::INFINITY => magnitudes.max(-1),
        f64::NEG_INFINITY => magnitudes.min(-1),
        0.0 => magnitudes.count_nonzero(-1).astype(magnitudes.dtype()),
        1.0 => magnitudes.sum(-1),
        // Below 1 the power has an infinite slope at 0. As in PyTorch, such an element gets the gradient 0.
        0.0..1.0 => root(&root(magnitudes, |x| x.power(order)).sum(-1), |sums| sums.power(order.recip())),
        _ => root(&magnitudes.power(order).sum(-1), |sums| sums.power(order.recip())),
    }
}

fn of_matrices(x: &Array, order: f64) -> Result<Array> {
    let candidates = match order.abs() {
        f64::INFINITY => x.abs().sum(-1),
        1.0 => x.abs().sum(-2),
        2.0 => svdvals(x),
        _ => bail!(Value, "a matrix has no norm of the order {order}"),
    };
    Ok(if order > 0.0 { candidates.max(-1) } else { candidates.min(-1) })
}

/// The cross products of the vectors along an axis of both arrays, which broadcast. A vector of 2 has a third element 0.
#[doc = example!("assert_eq!(linalg::cross(&Array::from([1, 0, 0]), &Array::from([0, 2]), -1).to_vec::<i32>()?, [0, 0, 2]);")]
#[track_caller]
pub fn cross(a: &Array, b: &Array, axis: impl Integer) -> Array {
    Array::op("cross", &[a, b], || {
        let dtype = promote_types(a.dtype(), b.dtype());
        let as_3d = |x: &Array| {
            let vectors = x.cast(working_type(dtype))?.moveaxis(axis, -1).checked()?;
            ensure!(matches!(vectors.dim(-1), 2 | 3), Shape, "the vectors must have 2 or 3 elements");
            let zeros = Array::literal(0, &vectors.shape_with(x.ndim() - 1, 3), vectors.dtype())?;
            zeros.slice_update(&along(x.ndim() - 1, ..vectors.dim(-1)), &vectors).checked()
        };
        let [a, b] = broadcast_arrays([&as_3d(a)?, &as_3d(b)?]);
        (a.roll(-1, -1) * b.roll(1, -1) - a.roll(1, -1) * b.roll(-1, -1)).moveaxis(-1, axis).cast(dtype)
    })
}
