//! Ops that change an array's shape or the order of its elements. Most are views, which copy nothing.

use ferrofuse_ir::Dims;

use super::example;
use crate::error::{bail, ensure};
use crate::graph::Op;
use crate::{Array, Axes, Integer, Result, Shape, Slice, shape};

impl Array {
    /// The same elements in another shape. One size may be -1, and is then inferred.
    #[doc = example!("assert_eq!(Array::arange(6).reshape(&[2, -1]).shape(), [2, 3]);")]
    #[track_caller]
    pub fn reshape(&self, shape: impl Shape) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, shape: &dyn Shape) -> Array {
            Array::op("reshape", &[x], || {
                let written = shape.integers();
                let inferred_axes = written.iter().filter(|&&size| size == -1).count();
                let valid = inferred_axes <= 1 && written.iter().all(|&size| size >= -1);
                ensure!(valid, Shape, "the shape {written:?} may have one -1 and no other negative size");
                let known =
                    written.iter().try_fold(1usize, |product, size| product.checked_mul(size.unsigned_abs() as usize));
                let inferred = match known {
                    Some(known) if inferred_axes == 0 && known == x.size() => 1,
                    Some(known) if inferred_axes == 1 && known > 0 && x.size().is_multiple_of(known) => {
                        x.size() / known
                    }
                    _ => bail!(Shape, "{} elements do not make the shape {written:?}", x.size()),
                };
                x.reshaped(&written.iter().map(|&size| usize::try_from(size).unwrap_or(inferred)).collect::<Dims>())
            })
        }
        inner(self, &shape)
    }

    #[inline(never)]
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
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, order: &dyn Axes) -> Array {
            Array::op("transpose", &[x], || {
                let order = shape::axes(order, x.ndim())?;
                ensure!(order.len() == x.ndim(), Index, "the order names {} of {} axes", order.len(), x.ndim());
                let shape: Dims = order.iter().map(|&axis| x.shape()[axis]).collect();
                Array::primitive(Op::Transpose(order), &[x], &shape, x.dtype())
            })
        }
        inner(self, &order)
    }

    /// The array with two axes exchanged.
    #[doc = example!(
        "let x = Array::zeros(&[2, 3, 4], DType::F32);",
        "assert_eq!(x.swapaxes(-1, -2).shape(), [2, 4, 3]);",
    )]
    #[track_caller]
    pub fn swapaxes(&self, a: impl Integer, b: impl Integer) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, a: i64, b: i64) -> Array {
            Array::op("swapaxes", &[x], || {
                let mut order: Vec<usize> = (0..x.ndim()).collect();
                order.swap(shape::axis(a, x.ndim())?, shape::axis(b, x.ndim())?);
                Ok(x.transpose(order))
            })
        }
        inner(self, a.to_i64(), b.to_i64())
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

    /// The array with one axis moved to another position. The others keep their order.
    #[doc = example!(
        "let x = Array::zeros(&[2, 3, 4], DType::F32);",
        "assert_eq!(x.moveaxis(0, -1).shape(), [3, 4, 2]);",
    )]
    #[track_caller]
    pub fn moveaxis(&self, from: impl Integer, to: impl Integer) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, from: i64, to: i64) -> Array {
            Array::op("moveaxis", &[x], || {
                let mut order: Vec<usize> = (0..x.ndim()).collect();
                let moved = order.remove(shape::axis(from, x.ndim())?);
                order.insert(shape::axis(to, x.ndim())?, moved);
                Ok(x.transpose(order))
            })
        }
        inner(self, from.to_i64(), to.to_i64())
    }

    /// All elements as a vector, in row-major order.
    #[doc = example!("assert_eq!(Array::zeros(&[2, 3, 4], DType::F32).flatten().shape(), [24]);")]
    #[track_caller]
    #[inline(never)]
    pub fn flatten(&self) -> Array {
        Array::op("flatten", &[self], || self.reshaped(&[self.size()]))
    }

    /// The array with the axes from `first` to `last`, both included, merged into one.
    #[doc = example!("assert_eq!(Array::zeros(&[2, 3, 4], DType::F32).flatten_axes(1, -1).shape(), [2, 12]);")]
    #[track_caller]
    pub fn flatten_axes(&self, first: impl Integer, last: impl Integer) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, first: i64, last: i64) -> Array {
            Array::op("flatten_axes", &[x], || {
                let (first, last) = (shape::axis(first, x.ndim())?, shape::axis(last, x.ndim())?);
                ensure!(first <= last, Index, "axis {first} comes after axis {last}");
                let merged = x.shape()[first..=last].iter().product();
                x.reshaped(&[&x.shape()[..first], &[merged], &x.shape()[last + 1..]].concat())
            })
        }
        inner(self, first.to_i64(), last.to_i64())
    }

    /// The array with one axis split into axes of these sizes. One size may be -1, and is then inferred.
    #[doc = example!("assert_eq!(Array::zeros(&[2, 12], DType::F32).unflatten(1, &[3, -1]).shape(), [2, 3, 4]);")]
    #[track_caller]
    pub fn unflatten(&self, axis: impl Integer, sizes: impl Shape) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, axis: i64, sizes: &dyn Shape) -> Array {
            Array::op("unflatten", &[x], || {
                let axis = shape::axis(axis, x.ndim())?;
                let split = Array::positions(&[x.dim(axis)])?.reshape(sizes).checked()?;
                x.reshaped(&[&x.shape()[..axis], split.shape(), &x.shape()[axis + 1..]].concat())
            })
        }
        inner(self, axis.to_i64(), &sizes)
    }

    /// The array with new axes of size 1 at these positions of the result.
    #[doc = example!("assert_eq!(Array::arange(3).expand_dims([0, -1]).shape(), [1, 3, 1]);")]
    #[track_caller]
    pub fn expand_dims(&self, axes: impl Axes) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, axes: &dyn Axes) -> Array {
            Array::op("expand_dims", &[x], || {
                let Some(added) = axes.listed() else { bail!(Index, "the new axes must be named") };
                let rank = x.ndim() + added.len();
                let added = shape::axes(axes, rank)?;
                let mut shape = Dims::from_slice(x.shape());
                for axis in (0..rank).filter(|axis| added.contains(axis)) {
                    shape.insert(axis, 1);
                }
                x.reshaped(&shape)
            })
        }
        inner(self, &axes)
    }

    /// The array without these axes, which must have size 1. With `..`, without all axes of size 1.
    #[doc = example!(
        "let x = Array::zeros(&[1, 3, 1], DType::F32);",
        "assert_eq!((x.squeeze(0).shape(), x.squeeze(..).shape()), (&[3, 1][..], &[3][..]));",
    )]
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, axes: &dyn Axes) -> Array {
            Array::op("squeeze", &[x], || {
                let named = axes.listed().is_some();
                let mut axes = shape::axes(axes, x.ndim())?;
                if named && let Some(&axis) = axes.iter().find(|&&axis| x.dim(axis) != 1) {
                    bail!(Shape, "axis {axis} has size {}, not 1", x.dim(axis));
                }
                axes.retain(|axis| x.dim(*axis) == 1);
                x.reshaped(&x.shape_without(&axes))
            })
        }
        inner(self, &axes)
    }

    /// The elements in reverse order along the axes.
    #[doc = example!("assert_eq!(Array::arange(3).flip(0).to_vec::<i32>()?, [2, 1, 0]);")]
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, axes: &dyn Axes) -> Array {
            Array::op("flip", &[x], || {
                let mut slices = vec![Slice::from(..); x.ndim()];
                for axis in shape::axes(axes, x.ndim())? {
                    slices[axis] = Slice::from(..).step(-1);
                }
                Ok(x.slice(&slices))
            })
        }
        inner(self, &axes)
    }

    /// The array repeated along its axes of size 1 and along new leading ones.
    #[doc = example!("assert_eq!(Array::arange(2).broadcast_to(&[2, 2]).to_vec::<i32>()?, [0, 1, 0, 1]);")]
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl Shape) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, shape: &dyn Shape) -> Array {
            Array::op("broadcast_to", &[x], || x.spread(&shape::sizes(shape)?))
        }
        inner(self, &shape)
    }

    #[inline(never)]
    pub(crate) fn spread(&self, shape: &[usize]) -> Result<Array> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        let mut pairs = self.shape().iter().rev().zip(shape.iter().rev());
        let fits = self.ndim() <= shape.len() && pairs.all(|(from, to)| from == to || *from == 1);
        ensure!(fits, Shape, "{:?} does not broadcast to {shape:?}", self.shape());
        Array::primitive(Op::Broadcast, &[self], shape, self.dtype())
    }

    /// A contiguous, row-major copy. Unlike a view, it does not keep a larger array alive.
    #[doc = example!("assert_eq!(Array::arange(1000).slice(s![..2]).copy().to_vec::<i32>()?, [0, 1]);")]
    #[track_caller]
    #[inline(never)]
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
