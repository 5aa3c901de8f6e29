//! The array type: what it knows about itself, and how values get in and out.

use std::fmt;
use std::sync::Arc;

use ferrofuse_ir::HostBytes;

use crate::error::ensure;
use crate::graph::{HostSource, Node, Op, Shared};
use crate::{DType, Device, Element, Integer, Result, Shape, runtime, shape};

/// A lazy n-dimensional array.
///
/// Ops record what to compute and return at once. The work runs, fused into few kernels, when a value is asked for.
/// An array never changes, so clones are cheap and can go to any thread.
///
/// An op that is given bad input returns a *failed* array. It passes through later ops, and its error comes out of
/// [`eval`](crate::eval), [`to_vec`](Array::to_vec), [`item`](Array::item) or [`check`](Array::check).
#[derive(Clone)]
#[must_use = "arrays are lazy and never change: an op's result is a new array"]
pub struct Array(pub(crate) Arc<Node>);

impl Array {
    /// An array on the current device with a copy of `values`, in row-major order.
    ///
    /// ```
    /// # use ferrofuse::Array;
    /// let x = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2]);
    /// assert_eq!(x.t().to_vec::<f32>()?, [1.0, 3.0, 2.0, 4.0]);
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    #[track_caller]
    pub fn from_slice<T: Element>(values: &[T], shape: impl Shape) -> Array {
        Array::from_elements(bytemuck::cast_slice(values), &shape, T::DTYPE)
    }

    #[track_caller]
    fn from_elements(bytes: &[u8], shape: &dyn Shape, dtype: DType) -> Array {
        Array::op("from_slice", &[], || {
            let mut shape = shape::sizes(shape)?;
            check_length(&shape, dtype, bytes.len())?;
            let is_complex = dtype == DType::C64;
            if is_complex {
                shape.push(2);
            }
            let dtype = if is_complex { DType::F32 } else { dtype };
            Ok(Array::uploaded(bytes, &shape, dtype)?.raised(is_complex))
        })
    }

    /// An array of row-major, little-endian bytes that stay on the host until the array is needed.
    ///
    /// The CPU reads them in place, which suits a memory-mapped file. Other devices copy them and then drop them.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use ferrofuse::{Array, DType};
    /// let x = Array::from_host(Arc::new(vec![1u8, 0, 0, 1]), &[2], DType::U16);
    /// assert_eq!(x.to_vec::<u16>()?, [1, 256]);
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    #[track_caller]
    pub fn from_host(bytes: HostBytes, shape: impl Shape, dtype: DType) -> Array {
        Array::op("from_host", &[], || {
            let shape = shape::sizes(shape)?;
            check_length(&shape, dtype, (*bytes).as_ref().len())?;
            Ok(Array::from_source(Arc::new(bytes), &shape, dtype))
        })
    }

    /// [`Array::from_host`] with bytes of the right length that are fetched when the array is needed.
    #[track_caller]
    pub(crate) fn from_source(source: Arc<dyn HostSource>, shape: &[usize], dtype: DType) -> Array {
        if dtype == DType::Bool {
            return Array::from_source(source, shape, DType::U8).astype(DType::Bool);
        }
        Array::op("from_host", &[], || Array::primitive(Op::Host(Shared(source)), &[], &shape::sizes(shape)?, dtype))
    }

    /// The size of each axis. A failed array has none.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The size of one axis; a negative one counts from the back. It is 0 if there is no such axis.
    ///
    /// For a failed array it is 1, so that a loop over the axis runs once and passes the error on.
    pub fn dim(&self, axis: impl Integer) -> usize {
        if self.0.error.is_some() {
            return 1;
        }
        shape::axis(axis, self.ndim()).map_or(0, |axis| self.0.shape[axis])
    }

    /// The number of axes.
    pub fn ndim(&self) -> usize {
        self.0.shape.len()
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        self.0.shape.iter().product()
    }

    /// The bytes of all elements.
    pub fn nbytes(&self) -> usize {
        self.size() * self.dtype().size()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The device that computes and holds the array.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The error that a failed array carries. This computes nothing.
    pub fn check(&self) -> Result<()> {
        self.0.error.clone().map_or(Ok(()), Err)
    }

    /// The same values on another device, or on another stream of this one.
    ///
    /// ```
    /// # use ferrofuse::{Array, DType, Device};
    /// assert_eq!(Array::ones(&[2], DType::F32).to(&Device::cpu()).device(), &Device::cpu());
    /// ```
    #[track_caller]
    pub fn to(&self, device: &Device) -> Array {
        Array::op("to", &[self], || self.transfer(device))
    }

    /// Computes the array and returns its elements in row-major order. `T` must be its element type.
    ///
    /// It waits for this array only, not for work that was queued after it.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.expect_dtype("to_vec", T::DTYPE)?;
        self.read::<T::Raw>().map(T::from_raw)
    }

    /// Computes an array of one element and returns that element. `T` must be its element type.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        self.expect_single(T::DTYPE)?;
        Ok(self.to_vec()?[0])
    }

    /// Computes the array and returns its elements as row-major, little-endian bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read()
    }

    #[track_caller]
    fn expect_dtype(&self, op: &'static str, asked: DType) -> Result<()> {
        let checked = Array::op(op, &[self], || {
            let held = self.dtype();
            ensure!(held == asked, DType, "the elements are {held}, not {asked}: convert them with `astype`");
            Ok(self.clone())
        });
        checked.check()
    }

    #[track_caller]
    fn expect_single(&self, dtype: DType) -> Result<()> {
        let checked = Array::op("item", &[self], || {
            ensure!(self.size() == 1, Shape, "the array has {} elements, not one", self.size());
            Ok(self.clone())
        });
        checked.expect_dtype("item", dtype)
    }

    fn read<T: bytemuck::Pod>(&self) -> Result<Vec<T>> {
        self.check()?;
        if self.size() == 0 {
            return Ok(Vec::new());
        }
        runtime::read(self.lowered())
    }
}

fn check_length(shape: &[usize], dtype: DType, bytes: usize) -> Result<()> {
    shape::check_size(shape, dtype)?;
    let (size, unit) = (shape.iter().product::<usize>(), dtype.size());
    ensure!(bytes.is_multiple_of(unit), Shape, "{bytes} bytes are not a whole number of {dtype} elements");
    ensure!(size == bytes / unit, Shape, "the shape {shape:?} has {size} elements, but {} were given", bytes / unit);
    Ok(())
}

/// Describes the array without computing it.
impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.error {
            Some(error) => write!(f, "Array(failed: {error})"),
            None => write!(f, "Array({}{:?} on {})", self.dtype(), self.shape(), self.device()),
        }
    }
}
