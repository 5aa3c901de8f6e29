//! Kernels of your own: say what one point of an index space computes, and it runs as one kernel on any device.
//!
//! Ops fuse by themselves, so this is for when you want to be sure of it, or to work with indices. A kernel cannot
//! reach outside its arrays. It has no derivative until [`custom_vjp`](crate::custom_vjp) gives it one.

pub(crate) mod score;
mod value;

use std::cell::RefCell;
use std::sync::Arc;

use ferrofuse_ir::{Access, Affine, Body, Dims, Expr, Indirect, Store, Strides};

pub use self::value::{IntoValue, Value};
use crate::error::{bail, ensure};
use crate::graph::{Op, Shared};
use crate::{Array, DType, Device, Element, Error, Integer, Result, Shape, element, shape};

/// Runs `program` at each point of `shape` in one kernel, and returns an array of each value that it gives.
///
/// A result has that shape. If it is the same along the last axis because it comes from a reduction, that axis has
/// size 1. Like an op, this is lazy, and a mistake comes back as failed arrays.
///
/// ```
/// # use ferrofuse::{Array, kernel};
/// let x = Array::from_slice(&[1.0f32, 3.0, 2.0, 2.0], &[2, 2]);
/// let [shares, totals] = kernel::run(x.shape(), |point| {
///     let x = point.load(&x);
///     let total = x.row_sum();
///     [x / total, total]
/// });
/// assert_eq!(shares.to_vec::<f32>()?, [0.25, 0.75, 0.5, 0.5]);
/// assert_eq!(totals.shape(), [2, 1]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn run<const N: usize>(shape: impl Shape, program: impl FnOnce(&Point) -> [Value<'_>; N]) -> [Array; N] {
    let point = Point(RefCell::default());
    point.attempt(|draft| shape::sizes(shape).map(|dims| draft.body.dims = dims));
    let results = program(&point).map(|value| (value.id, value.per_row));
    let draft = point.0.into_inner();
    let inputs = draft.inputs.clone();
    Array::ops("kernel::run", &inputs.iter().collect::<Vec<_>>(), || {
        let arrays = draft.finish(&results)?;
        Ok(std::array::from_fn(|index| arrays[index].clone()))
    })
}

/// One point of a kernel's index space, from which its values start.
pub struct Point(RefCell<Draft>);

/// A body whose parameters are its inputs and then its results. The compiler fills in where their elements lie.
#[derive(Default)]
struct Draft {
    body: Body,
    inputs: Vec<Array>,
    /// The first mistake.
    error: Option<Error>,
}

impl Point {
    /// This point's element of an array, which broadcasts to the kernel's shape. A view is read where it lies.
    pub fn load(&self, array: &Array) -> Value<'_> {
        self.value(array.dim(-1) <= 1, |draft| {
            let spread = if array.check().is_ok() { array.spread(&draft.body.dims)? } else { array.clone() };
            Ok(draft.load(&spread, Vec::new()))
        })
    }

    /// The element of an array at `indices`, one `i32` or `i64` for each axis. One that is out of range is clamped.
    pub fn gather<'a>(&'a self, array: &Array, indices: &[Value<'a>]) -> Value<'a> {
        let part = |(index, &extent): (&Value, &usize)| Indirect { index: index.id, stride: 0, extent };
        let load = |draft: &mut Draft| {
            let load = draft.load(array, indices.iter().zip(array.shape()).map(part).collect());
            let rank = array.ndim();
            ensure!(indices.len() == rank, Index, "{} indices for {rank} axes", indices.len());
            ensure!(array.size() > 0, Index, "an empty array has no element to gather");
            let integers = indices.iter().all(|index| matches!(index.dtype(), DType::I32 | DType::I64));
            ensure!(integers, DType, "indices must be i32 or i64");
            Ok(load)
        };
        if array.ndim() == 0 && indices.is_empty() {
            return self.load(array);
        }
        self.derived(indices, load)
    }

    /// This point's position along an axis, as `i32`.
    pub fn index(&self, axis: impl Integer) -> Value<'_> {
        let rank = self.0.borrow().body.dims.len();
        let axis = shape::axis(axis, rank);
        self.value(axis.as_ref().is_ok_and(|axis| axis + 1 < rank), |draft| {
            let axis = axis?;
            ensure!(draft.body.dims[axis] <= i32::MAX as usize, Size, "axis {axis} is too long for i32 positions");
            let strides = (0..rank).map(|other| i64::from(other == axis)).collect();
            Ok((DType::I32, Expr::Index(Affine { offset: 0, strides })))
        })
    }

    /// A number. Kernels that differ only in such numbers share their code.
    pub fn scalar<T: Element>(&self, value: T) -> Value<'_> {
        self.value(true, |_| Ok((T::DTYPE, Expr::Arg(element::scalar(value)))))
    }

    /// Runs a step of the draft, and keeps its error if that is the first.
    fn attempt<T>(&self, step: impl FnOnce(&mut Draft) -> Result<T>) -> Option<T> {
        let draft = &mut *self.0.borrow_mut();
        step(draft).map_err(|error| _ = draft.error.get_or_insert(error)).ok()
    }

    /// Adds an instruction. After a mistake the value is a stand-in, since the kernel will never run.
    fn value(&self, per_row: bool, describe: impl FnOnce(&mut Draft) -> Result<(DType, Expr)>) -> Value<'_> {
        let added = self.attempt(|draft| {
            let (dtype, expr) = describe(draft)?;
            ensure!(dtype != DType::C64, DType, "a kernel has no complex values: give it `real` and `imag`");
            Ok((draft.body.push(dtype, expr), dtype))
        });
        let (id, dtype) = added.unwrap_or((ferrofuse_ir::Value(0), DType::F32));
        Value { point: self, id, dtype, per_row }
    }

    /// Adds an instruction that uses `operands`.
    fn derived(&self, operands: &[Value], describe: impl FnOnce(&mut Draft) -> Result<(DType, Expr)>) -> Value<'_> {
        self.value(operands.iter().all(|operand| operand.per_row), |draft| {
            let own = operands.iter().all(|operand| std::ptr::eq(operand.point, self));
            ensure!(own, Value, "a value of another kernel is used");
            describe(draft)
        })
    }
}

impl Draft {
    fn unplaced(&self, param: usize, indirect: Vec<Indirect>) -> Access {
        Access { param, at: Affine { offset: 0, strides: Strides::from_elem(0, self.body.dims.len()) }, indirect }
    }

    fn load(&mut self, array: &Array, indirect: Vec<Indirect>) -> (DType, Expr) {
        self.inputs.push(array.clone());
        (array.dtype(), Expr::Load(self.unplaced(self.inputs.len() - 1, indirect)))
    }

    /// The arrays of `results`: values, each with whether it is the same along a row.
    fn finish(mut self, results: &[(ferrofuse_ir::Value, bool)]) -> Result<Vec<Array>> {
        self.error.take().map_or(Ok(()), Err)?;
        self.check_against(&Device::current(), results.len())?;
        let mut described: Vec<(Dims, DType)> = Vec::new();
        for &(value, per_row) in results {
            let mut shape = self.body.dims.clone();
            if per_row && self.body.row_axes > 0 {
                shape[self.body.dims.len() - 1] = 1;
            }
            let to = self.unplaced(self.inputs.len() + described.len(), Vec::new());
            self.body.stores.push(Store { to, value });
            described.push((shape, self.body.dtype(value)));
        }
        let described: Vec<(&[usize], DType)> = described.iter().map(|(shape, dtype)| (&shape[..], *dtype)).collect();
        Array::primitives(Op::Kernel(Shared(Arc::new(self.body))), &self.inputs.iter().collect::<Vec<_>>(), &described)
    }

    fn check_against(&self, device: &Device, results: usize) -> Result<()> {
        let (arrays, limit) = (self.inputs.len() + results, device.queue()?.capabilities().max_params);
        ensure!(arrays <= limit, Size, "the kernel has {arrays} loads and results, but {device} takes {limit}");
        if let Some(instr) = self.body.instrs.iter().find(|instr| !device.supports(instr.dtype)) {
            bail!(DType, "{device} cannot compute in {}", instr.dtype);
        }
        ensure!(self.body.row_axes == 0 || self.body.dims.last() != Some(&0), Shape, "an empty row cannot be reduced");
        Ok(())
    }
}
