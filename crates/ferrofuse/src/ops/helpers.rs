//! What the ops share: helpers for shapes, and the macro for their examples.

use ferrofuse_ir::Dims;

use crate::{Array, Result, Slice};

/// Lines of code as a tested example in an op's docs, with the crate's names in scope and `?` allowed.
macro_rules! example {
    ($($line:expr),+ $(,)?) => {
        concat!("\n```\n# use ferrofuse::*;\n", $($line, "\n",)+ "# Ok::<(), Error>(())\n```")
    };
}

pub(crate) use example;

impl Array {
    /// The array unless it has failed. An op needs this before it looks at the shape or type of an intermediate array.
    #[inline(never)]
    pub(crate) fn checked(self) -> Result<Array> {
        self.check().map(|()| self)
    }

    /// The shape as three axes: all before `axis`, `axis` itself, and all after it.
    #[inline(never)]
    pub(crate) fn around(&self, axis: usize) -> [usize; 3] {
        let shape = self.shape();
        [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
    }

    /// The array with these axes moved to the end, in this order.
    pub(crate) fn with_last(&self, axes: &[usize]) -> Result<Array> {
        let others = (0..self.ndim()).filter(|axis| !axes.contains(axis));
        self.transpose(others.chain(axes.iter().copied()).collect::<Vec<_>>()).checked()
    }

    /// The shape with another size along one axis.
    #[inline(never)]
    pub(crate) fn shape_with(&self, axis: usize, size: usize) -> Dims {
        let mut shape = Dims::from_slice(self.shape());
        shape[axis] = size;
        shape
    }

    /// The shape without some axes.
    #[inline(never)]
    pub(super) fn shape_without(&self, axes: &[usize]) -> Dims {
        (0..self.ndim()).filter(|axis| !axes.contains(axis)).map(|axis| self.dim(axis)).collect()
    }
}

/// The slices that take `part` of one axis and all of the others.
pub(crate) fn along(axis: usize, part: impl Into<Slice>) -> Vec<Slice> {
    #[inline(never)]
    fn inner(axis: usize, part: Slice) -> Vec<Slice> {
        let mut slices = vec![Slice::from(..); axis + 1];
        slices[axis] = part;
        slices
    }
    inner(axis, part.into())
}

/// The order of axes that undoes a transpose by `order`.
pub(crate) fn inverse_permutation(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (position, &axis) in order.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}
