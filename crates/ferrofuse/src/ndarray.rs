//! Copies to and from the arrays of the `ndarray` crate.

use ndarray::{ArrayD, ArrayRef, Dimension};

use crate::{Array, Element, Result};

impl Array {
    /// An array on the current device with a copy of an `ndarray` array or view, whatever its strides.
    ///
    /// ```
    /// # use ferrofuse::Array;
    /// let x = Array::from_ndarray(&ndarray::array![[1, 2, 3], [4, 5, 6]].t());
    /// assert_eq!((x.shape(), x.to_vec::<i32>()?), (&[3, 2][..], vec![1, 4, 2, 5, 3, 6]));
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    #[track_caller]
    pub fn from_ndarray<T: Element, D: Dimension>(array: &ArrayRef<T, D>) -> Array {
        match array.as_slice() {
            Some(row_major) => Array::from_slice(row_major, array.shape()),
            None => Array::from_slice(&Vec::from_iter(array.iter().copied()), array.shape()),
        }
    }

    /// Computes the array and returns it as one of `ndarray`'s. `T` must be its element type.
    ///
    /// ```
    /// # use ferrofuse::Array;
    /// let x = Array::from_slice(&[1.0f32, 2.0], &[2, 1]) * 2;
    /// assert_eq!(x.to_ndarray::<f32>()?, ndarray::array![[2.0, 4.0]].t().into_dyn());
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        Ok(ArrayD::from_shape_vec(self.shape(), self.to_vec()?).expect("an array's shape is checked when it is made"))
    }
}
