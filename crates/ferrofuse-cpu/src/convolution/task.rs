//! The part of a convolution that one thread computes at a time.

use std::ops::Range;

/// Some rows and columns of some groups: either one group, or all columns.
pub(super) struct Task {
    pub groups: Range<usize>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}
