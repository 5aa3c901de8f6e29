//! Derivatives of slices and their updates.
//!
//! Splitting an array into `n` parts or concatenating `n` parts costs one pass over it in the gradient too, not `n`: windows
//! that cannot overlap share one array.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::{Pass, TapeNode};
use crate::graph::Op;
use crate::slice::Window;
use crate::transforms::tape::zeros_for;
use crate::{Array, Result, concatenate};

/// Zeros with the cotangents of some slices written into them.
pub(super) struct SliceCotangents {
    pub padded: Array,
    bounds: Bounds,
    /// The only cotangent so far, if its window keeps the order of the elements.
    only: Option<Array>,
}

impl SliceCotangents {
    /// The concatenation of `g` and the only cotangent so far, if they are the two halves. It fuses, and needs no zeros.
    fn completed_by(&self, window: &Window, g: &Array) -> Option<Array> {
        let other = self.only.as_ref().filter(|other| other.shape() == g.shape() && has_unit_steps(window))?;
        let axis = (0..g.ndim()).find(|&axis| 2 * g.dim(axis) == self.padded.dim(axis))?;
        let fills = 2 * g.size() == self.padded.size() && self.bounds.is_disjoint(&Bounds::of(window, g.shape()));
        fills.then(|| concatenate(&if window.starts[axis] == 0 { [g, other] } else { [other, g] }, axis))
    }
}

fn has_unit_steps(window: &Window) -> bool {
    window.steps.iter().all(|&step| step == 1)
}

/// By the node id of a cotangent in which windows were zeroed: the original cotangent, and the bounds of those windows.
pub(super) type Cleared = FxHashMap<u64, (Array, Bounds)>;

/// A bounding box: the lowest and the highest position along each axis.
pub(super) struct Bounds(SmallVec<[(i64, i64); 4]>);

impl Bounds {
    fn of(window: &Window, sizes: &[usize]) -> Bounds {
        let along = |((&start, step), &size): ((&usize, &i64), &usize)| {
            let (first, last) = (start as i64, start as i64 + step * (size as i64 - 1));
            (first.min(last), first.max(last))
        };
        Bounds(window.starts.iter().zip(&window.steps).zip(sizes).map(along).collect())
    }

    fn is_disjoint(&self, other: &Bounds) -> bool {
        self.0.iter().zip(&other.0).any(|(a, b)| a.1 < b.0 || b.1 < a.0)
    }

    fn union(&self, other: &Bounds) -> Bounds {
        Bounds(self.0.iter().zip(&other.0).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1))).collect())
    }
}

fn read(whole: &Array, window: &Window, sizes: &[usize]) -> Result<Array> {
    Array::primitive(Op::Slice(Box::new(window.clone())), &[whole], sizes, whole.dtype())
}

fn write(whole: &Array, window: &Window, part: &Array) -> Result<Array> {
    Array::primitive(Op::SliceUpdate(Box::new(window.clone())), &[whole, part], whole.shape(), whole.dtype())
}

impl Pass<'_> {
    /// Adds to a cotangent as an update in place. Plain sums would fuse into one kernel that keeps every term until
    /// the last has come, which for a weight that many checkpoints share is a copy of it for each.
    pub(super) fn add_in_place(&mut self, at: usize, term: Array) -> Result<()> {
        let before = self.sums[at].clone();
        self.add(at, term)?;
        if let (Some(before), Some(sum)) = (before, &mut self.sums[at]) {
            let all = Window { starts: smallvec![0; sum.ndim()], steps: smallvec![1; sum.ndim()] };
            *sum = write(&before, &all, sum)?;
        }
        Ok(())
    }

    pub(super) fn slice(&mut self, node: TapeNode, window: &Window, g: Array) -> Result<()> {
        let (at, whole) = (node.input_indices()[0], node.input(0));
        if g.shape() == whole.shape() {
            // A window of everything can only reverse axes, and so undoes itself.
            return self.add(at, read(&g, window, g.shape())?);
        }
        let own = Bounds::of(window, g.shape());
        let earlier = self.of_slices.remove(&at);
        if let Some(joined) = earlier.as_ref().and_then(|slices| slices.completed_by(window, &g)) {
            return self.add(at, joined);
        }
        let (padded, bounds, only) = match earlier {
            Some(SliceCotangents { padded, bounds, .. }) if bounds.is_disjoint(&own) => {
                (padded, bounds.union(&own), None)
            }
            overlapping => {
                overlapping.map_or(Ok(()), |slices| self.add(at, slices.padded))?;
                (zeros_for(whole)?, own, has_unit_steps(window).then(|| g.clone()))
            }
        };
        self.of_slices.insert(at, SliceCotangents { padded: write(&padded, window, &g)?, bounds, only });
        Ok(())
    }

    pub(super) fn slice_update(&mut self, node: TapeNode, window: &Window, g: Array) -> Result<()> {
        let update = node.input(1);
        let own = Bounds::of(window, update.shape());
        let (original, bounds) = match self.cleared.remove(&g.0.id) {
            Some((original, bounds)) if bounds.is_disjoint(&own) => (original, bounds.union(&own)),
            _ => (g.clone(), own),
        };
        self.add(node.input_indices()[1], read(&original, window, update.shape())?)?;
        let rest = write(&g, window, &zeros_for(update)?)?;
        self.cleared.insert(rest.0.id, (original, bounds));
        self.add(node.input_indices()[0], rest)
    }
}
