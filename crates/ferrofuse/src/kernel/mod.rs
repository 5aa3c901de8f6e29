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
/// size 1. Like an op, this is lazy, and an error comes back as failed arrays.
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
    point.set_shape(&shape);
    let results = program(&point).map(|value| (value.id, value.is_row_invariant));
    let builder = point.0.into_inner();
    let inputs = builder.inputs.clone();
    Array::ops("kernel::run", &inputs.iter().collect::<Vec<_>>(), || {
        let arrays = builder.finish(&results)?;
        Ok(std::array::from_fn(|index| arrays[index].clone()))
    })
}

/// One point of a kernel's index space, from which its values start.
pub struct Point(RefCell<Builder>);

/// A body whose parameters are its inputs and then its results. The compiler fills in their strides and offsets.
#[derive(Default)]
struct Builder {
    body: Body,
    inputs: Vec<Array>,
    /// The first error.
    error: Option<Error>,
}

impl Point {
    /// This point's element of an array, which broadcasts to the kernel's shape. A view is read without a copy.
    pub fn load(&self, array: &Array) -> Value<'_> {
        self.value(array.dim(-1) <= 1, &|builder| {
            let broadcast = if array.check().is_ok() { array.spread(&builder.body.dims)? } else { array.clone() };
            Ok(builder.load(&broadcast, Vec::new()))
        })
    }

    /// The element of an array at `indices`, one `i32` or `i64` for each axis. One that is out of range is clamped.
    pub fn gather<'a>(&'a self, array: &Array, indices: &[Value<'a>]) -> Value<'a> {
        let part = |(index, &extent): (&Value, &usize)| Indirect { index: index.id, stride: 0, extent };
        let load = |builder: &mut Builder| {
            let load = builder.load(array, indices.iter().zip(array.shape()).map(part).collect());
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
        self.derived(indices, &load)
    }

    /// This point's position along an axis, as `i32`.
    pub fn index(&self, axis: impl Integer) -> Value<'_> {
        let rank = self.0.borrow().body.dims.len();
        let axis = shape::axis(axis, rank);
        self.value(axis.as_ref().is_ok_and(|axis| axis + 1 < rank), &|builder| {
            let axis = axis.clone()?;
            ensure!(builder.body.dims[axis] <= i32::MAX as usize, Size, "axis {axis} is too long for i32 positions");
            let strides = (0..rank).map(|other| i64::from(other == axis)).collect();
            Ok((DType::I32, Expr::Index(Affine { offset: 0, strides })))
        })
    }

    /// A number. Kernels that differ only in such numbers share their code.
    pub fn scalar<T: Element>(&self, value: T) -> Value<'_> {
        self.value(true, &|_| Ok((T::DTYPE, Expr::Arg(element::scalar(value)))))
    }

    fn set_shape(&self, shape: &dyn Shape) {
        match shape::sizes(shape) {
            Ok(dims) => self.0.borrow_mut().body.dims = dims,
            Err(error) => self.fail(error),
        }
    }

    /// Records an error, unless there is one already.
    fn fail(&self, error: Error) {
        self.0.borrow_mut().error.get_or_insert(error);
    }

    /// Adds an instruction. After an error the value is a dummy, since the kernel will never run.
    fn value(&self, is_row_invariant: bool, describe: Describe) -> Value<'_> {
        let added = self.0.borrow_mut().push(describe);
        let (id, dtype) = added.unwrap_or_else(|error| {
            self.fail(error);
            (ferrofuse_ir::Value(0), DType::F32)
        });
        Value { point: self, id, dtype, is_row_invariant }
    }

    /// Adds an instruction that uses `operands`.
    fn derived(&self, operands: &[Value], describe: Describe) -> Value<'_> {
        self.value(operands.iter().all(|operand| operand.is_row_invariant), &|builder| {
            let are_own = operands.iter().all(|operand| std::ptr::eq(operand.point, self));
            ensure!(are_own, Value, "a value of another kernel is used");
            describe(builder)
        })
    }
}

/// Gives the type and the expression of a new instruction.
type Describe<'a> = &'a dyn Fn(&mut Builder) -> Result<(DType, Expr)>;

impl Builder {
    fn push(&mut self, describe: Describe) -> Result<(ferrofuse_ir::Value, DType)> {
        let (dtype, expr) = describe(self)?;
        ensure!(dtype != DType::C64, DType, "a kernel has no complex values: give it `real` and `imag`");
        Ok((self.body.push(dtype, expr), dtype))
    }

    /// An access whose strides and offset the compiler has yet to fill in.
    fn access(&self, param: usize, indirect: Vec<Indirect>) -> Access {
        Access { param, at: Affine { offset: 0, strides: Strides::from_elem(0, self.body.dims.len()) }, indirect }
    }

    fn load(&mut self, array: &Array, indirect: Vec<Indirect>) -> (DType, Expr) {
        self.inputs.push(array.clone());
        (array.dtype(), Expr::Load(self.access(self.inputs.len() - 1, indirect)))
    }

    /// The arrays of `results`: values, each with whether it is the same along a row.
    fn finish(mut self, results: &[(ferrofuse_ir::Value, bool)]) -> Result<Vec<Array>> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        self.check_against(&Device::current(), results.len())?;
        let mut described: Vec<(Dims, DType)> = Vec::new();
        for &(value, is_row_invariant) in results {
            let mut shape = self.body.dims.clone();
            if is_row_invariant && self.body.row_axes > 0 {
                shape[self.body.dims.len() - 1] = 1;
            }
            let to = self.access(self.inputs.len() + described.len(), Vec::new());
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
