//! Ops that change an array's shape or the order of its elements. Most are views, which copy nothing.

use ferrofuse_ir::Dims;

use super::example;
use crate::error::{bail, ensure};
use crate::graph::Op;
use crate::{Array, Axes, Integer, Result, Shape, Slice, shape};

impl Array {
    /// The same elements in another shape. One size may be -1, and is then worked out.
    #[doc = example!("assert_eq!(Array::arange(6).reshape(&[2, -1]).shape(), [2, 3]);")]
    #[track_caller]
    pub fn reshape(&self, shape: impl Shape) -> Array {
        Array::op("reshape", &[self], || {
            let written = shape.integers();
            let open = written.iter().filter(|&&size| size == -1).count();
            let valid = open <= 1 && written.iter().all(|&size| size >= -1);
            ensure!(valid, Shape, "the shape {written:?} may have one -1 and no other negative size");
            let known =
                written.iter().try_fold(1usize, |product, size| product.checked_mul(size.unsigned_abs() as usize));
            let rest = match known {
                Some(known) if open == 0 && known == self.size() => 1,
                Some(known) if open == 1 && known > 0 && self.size().is_multiple_of(known) => self.size() / known,
                _ => bail!(Shape, "{} elements do not make the shape {written:?}", self.size()),
            };
            self.reshaped(&written.iter().map(|&size| usize::try_from(size).unwrap_or(rest)).collect::<Dims>())
        })
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Array> {
        if self.shape() == shape {
            Ok(self.clone())
        } else {
            Array::primitive(Op::Reshape, &[self], shape, self.dtype())
        }
    }

    /// The axes in another order: axis `i` of the result is axis `order[i]` of the array.
    #[doc = example!(
        "let x = Array::zeros(&[2, 3, 4], DType::F32);",
        "assert_eq!(x.transpose([2, 0, 1]).shape(), [4, 2, 3]);",
    )]
    #[track_caller]
    pub fn transpose(&self, order: impl Axes) -> Array {
        Array::op("transpose", &[self], || {
            let order = shape::axes(order, self.ndim())?;
            ensure!(order.len() == self.ndim(), Index, "the order names {} of {} axes", order.len(), self.ndim());
            let shape: Dims = order.iter().map(|&axis| self.shape()[axis]).collect();
            Array::primitive(Op::Transpose(order), &[self], &shape, self.dtype())
        })
    }

    /// The array with two axes exchanged.
    #[doc = example!(
        "let x = Array::zeros(&[2, 3, 4], DType::F32);",
        "assert_eq!(x.swapaxes(-1, -2).shape(), [2, 4, 3]);",
    )]
    #[track_caller]
    pub fn swapaxes(&self, a: impl Integer, b: impl Integer) -> Array {
        Array::op("swapaxes", &[self], || {
            let mut order: Vec<usize> = (0..self.ndim()).collect();
            order.swap(shape::axis(a, self.ndim())?, shape::axis(b, self.ndim())?);
            Ok(self.transpose(order))
        })
    }

    /// The array with its axes in reverse order, as NumPy's `.T`.
    #[doc = example!("assert_eq!(Array::from([[1, 2], [3, 4]]).t().to_vec::<i32>()?, [1, 3, 2, 4]);")]
    #[track_caller]
    pub fn t(&self) -> Array {
        Array::op("t", &[self], || Ok(self.transpose((0..self.ndim()).rev().collect::<Vec<_>>())))
    }

    /// The array with its last two axes exchanged, as NumPy's `.mT`.
    #[doc = example!("assert_eq!(Array::zeros(&[2, 3, 4], DType::F32).matrix_transpose().shape(), [2, 4, 3]);")]
    #[track_caller]
    pub fn matrix_transpose(&self) -> Array {
        Array::op("matrix_transpose", &[self], || Ok(self.swapaxes(-2, -1)))
    }

    /// The array with one axis moved to another place. The others keep their order.
    #[doc = example!(
        "let x = Array::zeros(&[2, 3, 4], DType::F32);",
        "assert_eq!(x.moveaxis(0, -1).shape(), [3, 4, 2]);",
    )]
    #[track_caller]
    pub fn moveaxis(&self, from: impl Integer, to: impl Integer) -> Array {
        Array::op("moveaxis", &[self], || {
            let mut order: Vec<usize> = (0..self.ndim()).collect();
            let moved = order.remove(shape::axis(from, self.ndim())?);
            order.insert(shape::axis(to, self.ndim())?, moved);
            Ok(self.transpose(order))
        })
    }

    /// The elements along one axis, in row-major order.
    #[doc = example!("assert_eq!(Array::zeros(&[2, 3, 4], DType::F32).flatten().shape(), [24]);")]
    #[track_caller]
    pub fn flatten(&self) -> Array {
        Array::op("flatten", &[self], || self.reshaped(&[self.size()]))
    }

    /// The array with the axes from `first` to `last`, both included, merged into one.
    #[doc = example!("assert_eq!(Array::zeros(&[2, 3, 4], DType::F32).flatten_axes(1, -1).shape(), [2, 12]);")]
    #[track_caller]
    pub fn flatten_axes(&self, first: impl Integer, last: impl Integer) -> Array {
        Array::op("flatten_axes", &[self], || {
            let (first, last) = (shape::axis(first, self.ndim())?, shape::axis(last, self.ndim())?);
            ensure!(first <= last, Index, "axis {first} comes after axis {last}");
            let merged = self.shape()[first..=last].iter().product();
            self.reshaped(&[&self.shape()[..first], &[merged], &self.shape()[last + 1..]].concat())
        })
    }

    /// The array with one axis split into axes of these sizes. One size may be -1, and is then worked out.
    #[doc = example!("assert_eq!(Array::zeros(&[2, 12], DType::F32).unflatten(1, &[3, -1]).shape(), [2, 3, 4]);")]
    #[track_caller]
    pub fn unflatten(&self, axis: impl Integer, sizes: impl Shape) -> Array {
        Array::op("unflatten", &[self], || {
            let axis = shape::axis(axis, self.ndim())?;
            let split = Array::positions(&[self.dim(axis)])?.reshape(sizes).checked()?;
            self.reshaped(&[&self.shape()[..axis], split.shape(), &self.shape()[axis + 1..]].concat())
        })
    }

    /// The array with new axes of size 1 at these places of the result.
    #[doc = example!("assert_eq!(Array::arange(3).expand_dims([0, -1]).shape(), [1, 3, 1]);")]
    #[track_caller]
    pub fn expand_dims(&self, axes: impl Axes) -> Array {
        Array::op("expand_dims", &[self], || {
            let Some(added) = axes.listed() else { bail!(Index, "the new axes must be named") };
            let mut places = shape::axes(axes, self.ndim() + added.len())?;
            places.sort_unstable();
            let mut shape = Dims::from_slice(self.shape());
            places.into_iter().for_each(|place| shape.insert(place, 1));
            self.reshaped(&shape)
        })
    }

    /// The array without these axes, which must have size 1. With `..`, without all axes of size 1.
    #[doc = example!(
        "let x = Array::zeros(&[1, 3, 1], DType::F32);",
        "assert_eq!((x.squeeze(0).shape(), x.squeeze(..).shape()), (&[3, 1][..], &[3][..]));",
    )]
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Array {
        Array::op("squeeze", &[self], || {
            let named = axes.listed().is_some();
            let mut axes = shape::axes(axes, self.ndim())?;
            if named && let Some(&axis) = axes.iter().find(|&&axis| self.dim(axis) != 1) {
                bail!(Shape, "axis {axis} has size {}, not 1", self.dim(axis));
            }
            axes.retain(|axis| self.dim(*axis) == 1);
            self.reshaped(&self.shape_without(&axes))
        })
    }

    /// The elements in reverse order along the axes.
    #[doc = example!("assert_eq!(Array::arange(3).flip(0).to_vec::<i32>()?, [2, 1, 0]);")]
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Array {
        Array::op("flip", &[self], || {
            let mut slices = vec![Slice::from(..); self.ndim()];
            shape::axes(axes, self.ndim())?.into_iter().for_each(|axis| slices[axis] = Slice::from(..).step(-1));
            Ok(self.slice(&slices))
        })
    }

    /// The array repeated along its axes of size 1 and along new leading ones.
    #[doc = example!("assert_eq!(Array::arange(2).broadcast_to(&[2, 2]).to_vec::<i32>()?, [0, 1, 0, 1]);")]
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl Shape) -> Array {
        Array::op("broadcast_to", &[self], || self.spread(&shape::sizes(shape)?))
    }

    pub(crate) fn spread(&self, shape: &[usize]) -> Result<Array> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        let mut pairs = self.shape().iter().rev().zip(shape.iter().rev());
        let fits = self.ndim() <= shape.len() && pairs.all(|(from, to)| from == to || *from == 1);
        ensure!(fits, Shape, "{:?} does not broadcast to {shape:?}", self.shape());
        Array::primitive(Op::Broadcast, &[self], shape, self.dtype())
    }

    /// The array in row-major memory of its own, which lets go of a larger array that it is a view of.
    #[doc = example!("assert_eq!(Array::arange(1000).slice(s![..2]).copy().to_vec::<i32>()?, [0, 1]);")]
    #[track_caller]
    pub fn copy(&self) -> Array {
        Array::op("copy", &[self], || Array::primitive(Op::Copy, &[self], self.shape(), self.dtype()))
    }
}

/// Views of arrays in the shape that all of them broadcast to.
#[doc = example!("assert_eq!(broadcast_arrays([&Array::arange(3), &Array::scalar(7)])[1].to_vec::<i32>()?, [7; 3]);")]
#[track_caller]
pub fn broadcast_arrays<const N: usize>(arrays: [&Array; N]) -> [Array; N] {
    Array::ops("broadcast_arrays", &arrays, || {
        let shape = shape::broadcast(arrays.map(Array::shape))?;
        Ok(arrays.map(|array| array.broadcast_to(&shape[..])))
    })
}
