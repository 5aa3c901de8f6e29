//! Complex arrays. Each is only a handle to an `f32` array of (real, imaginary) pairs, and is never a node's input.
//!
//! So the transforms, the compiler and the back ends see real arrays alone.

mod functions;
mod lower;

use std::sync::{Arc, Weak};

pub(crate) use lower::lower;

use crate::error::ensure;
use crate::graph::{GraphLock, Node};
use crate::ops::{along, example};
use crate::{Array, DType, Result, shape, stack};

/// The real arrays behind a complex one.
pub(crate) struct Pairs {
    /// `[.., 2]`: each real part and then its imaginary part.
    array: Array,
    /// The real and the imaginary array that it was stacked from, so that a chain of ops interleaves only its last result.
    parts: Option<[Weak<Node>; 2]>,
}

/// The complex numbers with these real and imaginary parts, which broadcast and are converted to `f32`.
#[doc = example!(
    "let z = complex(&Array::from([1, 2]), &Array::scalar(3));",
    "assert_eq!(z.to_vec::<Complex32>()?, [Complex32::new(1.0, 3.0), Complex32::new(2.0, 3.0)]);",
)]
#[track_caller]
pub fn complex(real: &Array, imag: &Array) -> Array {
    Array::op("complex", &[real, imag], || {
        let shape = shape::broadcast([real.shape(), imag.shape()])?;
        join([real.cast(DType::F32)?.spread(&shape)?, imag.cast(DType::F32)?.spread(&shape)?])
    })
}

/// [`complex`] for `f32` arrays of one shape.
fn join(parts: [Array; 2]) -> Result<Array> {
    let array = stack(&parts, -1).checked()?;
    Ok(Array::from_pairs(Pairs { array, parts: Some(parts.map(|part| Arc::downgrade(&part.0))) }))
}

impl Pairs {
    pub fn array(&self) -> &Array {
        &self.array
    }
}

impl Array {
    /// The real part of each element. A real array is its own.
    #[doc = example!("assert_eq!(Array::scalar(Complex32::new(3.0, 4.0)).real().item::<f32>()?, 3.0);")]
    #[track_caller]
    pub fn real(&self) -> Array {
        Array::op("real", &[self], || if self.is_complex() { self.part(0) } else { Ok(self.clone()) })
    }

    /// The imaginary part of each element. That of a real array is zero.
    #[doc = example!("assert_eq!(Array::scalar(Complex32::new(3.0, 4.0)).imag().item::<f32>()?, 4.0);")]
    #[track_caller]
    pub fn imag(&self) -> Array {
        Array::op("imag", &[self], || if self.is_complex() { self.part(1) } else { Ok(self.zeros_like()) })
    }

    /// The complex conjugate of each element. A real array is its own.
    #[doc = example!("assert_eq!(Array::scalar(Complex32::I).conj().item::<Complex32>()?, -Complex32::I);")]
    #[track_caller]
    pub fn conj(&self) -> Array {
        Array::op("conj", &[self], || {
            if self.is_complex() { join([self.part(0)?, -self.part(1)?]) } else { Ok(self.clone()) }
        })
    }

    /// The angle of each element from the positive real axis, from `-π` to `π`. At 0 its gradient is 0.
    #[doc = example!("assert!(Array::scalar(Complex32::I).angle().degrees().allclose(90.0).item::<bool>()?);")]
    #[track_caller]
    pub fn angle(&self) -> Array {
        Array::op("angle", &[self], || Ok(functions::angle(&self.real(), &self.imag())))
    }

    /// A complex array as `f32`, with a new last axis of each element's real and imaginary part. Nothing is copied.
    #[doc = example!("assert_eq!(Array::scalar(Complex32::I).view_as_real().to_vec::<f32>()?, [0.0, 1.0]);")]
    #[track_caller]
    pub fn view_as_real(&self) -> Array {
        Array::op("view_as_real", &[self], || {
            ensure!(self.is_complex(), DType, "the array must be complex");
            Ok(self.lowered().clone())
        })
    }

    /// The inverse of [`Array::view_as_real`], for an `f32` array whose last axis has size 2.
    #[doc = example!("assert_eq!(Array::from([0.0f32, 1.0]).view_as_complex().item::<Complex32>()?, Complex32::I);")]
    #[track_caller]
    pub fn view_as_complex(&self) -> Array {
        Array::op("view_as_complex", &[self], || {
            ensure!(self.dtype() == DType::F32, DType, "the array must be f32");
            ensure!(self.dim(-1) == 2, Shape, "the last axis must have size 2");
            Ok(Array::from_pairs(Pairs { array: self.clone(), parts: None }))
        })
    }

    pub(crate) fn is_complex(&self) -> bool {
        self.dtype() == DType::C64
    }

    /// The pairs of a complex array, and any other array itself.
    pub(crate) fn lowered(&self) -> &Array {
        self.0.pairs.as_ref().map_or(self, |pairs| &pairs.array)
    }

    /// Undoes [`Array::lowered`] for an array that replaces one that `was_complex`.
    pub(crate) fn raised(self, was_complex: bool) -> Array {
        if was_complex && !self.is_complex() { self.view_as_complex() } else { self }
    }

    /// `|x|²`, which unlike the square of `abs` is smooth at 0.
    pub(crate) fn abs_squared(&self) -> Array {
        if self.is_complex() { self.real().square() + self.imag().square() } else { self.square() }
    }

    /// The arrays that a complex one was stacked from, unless it has been evaluated.
    fn separate_parts(&self) -> Option<[Array; 2]> {
        let [real, imag] = self.0.pairs.as_ref()?.parts.as_ref()?;
        let _lock = GraphLock::take();
        if self.lowered().0.state.lock().storage.is_some() {
            return None;
        }
        Some([Array(real.upgrade()?), Array(imag.upgrade()?)])
    }

    /// The real (0) or the imaginary (1) part of a complex array.
    fn part(&self, index: usize) -> Result<Array> {
        match self.separate_parts() {
            Some(parts) => Ok(parts[index].clone()),
            None => self.lowered().slice(&along(self.ndim(), index)).checked(),
        }
    }
}
