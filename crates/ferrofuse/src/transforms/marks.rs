//! Ops that return their input, and only change how it is differentiated or when it is computed.

use crate::graph::Mark;
use crate::{Array, Arrays, Tree};

impl Array {
    /// The same values, as a constant for [`grad`](crate::grad) and the other derivatives.
    pub fn stop_gradient(&self) -> Array {
        if self.0.trace().is_some() { self.marked(Mark::StopGradient, &[], None) } else { self.clone() }
    }

    /// The same values, whose kernels run after those of `earlier` whenever one evaluation needs both.
    ///
    /// This is a way to finish with a large temporary before the next one is made. It never causes work of its own.
    ///
    /// ```
    /// # use ferrofuse::{Array, DType};
    /// let x = Array::ones(&[4], DType::F32);
    /// assert_eq!(x.sum(..).depends(&x.exp()).item::<f32>()?, 4.0);
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    pub fn depends(&self, earlier: &(impl Arrays + ?Sized)) -> Array {
        self.depends_on_all(earlier.arrays())
    }

    fn depends_on_all(&self, mut earlier: Vec<&Array>) -> Array {
        earlier.retain(|array| array.check().is_err() || (array.device() == self.device() && array.size() > 0));
        if earlier.is_empty() { self.clone() } else { self.marked(Mark::Identity, &earlier, None) }
    }
}

/// [`Array::stop_gradient`] for each array of a tree.
pub fn stop_gradient<T: Tree + Clone>(tree: &T) -> T {
    tree.map_arrays(Array::stop_gradient)
}
