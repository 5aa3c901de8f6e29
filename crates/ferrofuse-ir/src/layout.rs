//! Where the elements of a shape lie in a flat buffer.

use smallvec::SmallVec;

/// The size of each axis.
pub type Dims = SmallVec<[usize; 4]>;

/// The step of each axis, in elements. A step of 0 repeats, and a negative one walks backward.
pub type Strides = SmallVec<[i64; 4]>;

/// A shape whose element `[i, j, ..]` lies at `offset + i·strides[0] + j·strides[1] + ..`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The size of each axis.
    pub shape: Dims,
    /// The step of each axis. That of an axis of size 1 means nothing.
    pub strides: Strides,
    /// The position of the first element.
    pub offset: i64,
}

impl Layout {
    /// The row-major layout of `shape`.
    pub fn contiguous(shape: &[usize]) -> Layout {
        let mut strides = Strides::from_elem(0, shape.len());
        let mut step = 1i64;
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            *stride = step;
            step = step.saturating_mul(size as i64);
        }
        Layout { shape: Dims::from_slice(shape), strides, offset: 0 }
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// Each axis as its size and step.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, i64)> + ExactSizeIterator + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements are contiguous in row-major order, from any offset.
    pub fn is_contiguous(&self) -> bool {
        matches!(self.merged().strides[..], [] | [1])
    }

    /// The same elements in the same order with the fewest axes: none of size 1, and none that is contiguous with the
    /// next.
    pub fn merged(&self) -> Layout {
        let mut merged = Layout { shape: Dims::new(), strides: Strides::new(), offset: self.offset };
        for (size, stride) in self.axes().filter(|&(size, _)| size != 1) {
            match (merged.shape.last_mut(), merged.strides.last_mut()) {
                (Some(outer), Some(step)) if *step == stride * size as i64 => (*outer, *step) = (*outer * size, stride),
                _ => merged.push(size, stride),
            }
        }
        merged
    }

    /// Adds an innermost axis.
    pub fn push(&mut self, size: usize, stride: i64) {
        self.shape.push(size);
        self.strides.push(stride);
    }

    /// The layout of the given axes alone, in that order.
    pub fn select(&self, axes: impl IntoIterator<Item = usize>) -> Layout {
        let (shape, strides) = axes.into_iter().map(|axis| (self.shape[axis], self.strides[axis])).unzip();
        Layout { shape, strides, offset: self.offset }
    }

    /// The same elements under another shape of the same size, if strides can express that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Layout> {
        let merged = self.merged();
        let mut runs = merged.axes().rev();
        let (mut left, mut step) = (1, 1);
        let mut strides = Strides::from_elem(0, shape.len());
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            if left == 1 && size != 1 {
                (left, step) = runs.next()?;
            }
            if !left.is_multiple_of(size) {
                return None;
            }
            *stride = step;
            (left, step) = (left.checked_div(size)?, step * size as i64);
        }
        Some(Layout { shape: Dims::from_slice(shape), strides, offset: self.offset })
    }

    /// The lowest and the highest position of any element. The shape must not be empty.
    pub fn span(&self) -> (i64, i64) {
        self.axes().fold((self.offset, self.offset), |(low, high), (size, stride)| {
            let reach = stride * (size as i64 - 1);
            (low + reach.min(0), high + reach.max(0))
        })
    }

    /// The position of the element that comes `index`-th in row-major order.
    pub fn position(&self, mut index: usize) -> i64 {
        self.axes().rev().fold(self.offset, |position, (size, stride)| {
            let along = index % size;
            index /= size;
            position + along as i64 * stride
        })
    }
}
