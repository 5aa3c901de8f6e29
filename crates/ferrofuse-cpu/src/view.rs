//! Strided inputs of a known rank, bound to their memory.

use ferrofuse_ir::Tensor;

use crate::memory::Address;
use crate::simd::unrolled;

#[derive(Clone, Copy)]
pub(crate) struct View<const N: usize> {
    start: Address,
    size: usize,
    pub dims: [usize; N],
    pub strides: [i64; N],
}

impl<const N: usize> View<N> {
    /// `size` is the bytes of an element.
    #[inline(never)]
    pub fn new(tensor: &Tensor, params: &[Address], size: usize) -> View<N> {
        let start = params[tensor.param].element(tensor.layout.offset, size);
        View { start, size, dims: tensor.dims(), strides: tensor.strides() }
    }

    /// The address of an element.
    #[inline(always)]
    pub fn at(&self, index: [usize; N]) -> Address {
        let mut position = 0;
        unrolled!(axis < N, max 4, position += index[axis] as i64 * self.strides[axis]);
        self.start.element(position, self.size)
    }

    /// An element. The index must be in range, and `T` the elements' type.
    #[inline(always)]
    pub unsafe fn get<T: Copy>(&self, index: [usize; N]) -> T {
        // SAFETY: the caller's promise.
        unsafe { *self.at(index).at(0) }
    }
}
