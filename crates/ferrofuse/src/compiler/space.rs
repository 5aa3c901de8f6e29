//! The index space of a kernel under construction, and the maps from its points to elements of vertices.
//!
//! A map gives the row-major position in a vertex as an affine function of the point. Element-wise ops and reshapes
//! leave it as it is. A strided view turns it into another affine function, if need be after an axis of the space has
//! been split in two, so no kernel ever divides to find an element.

use ferrofuse_ir::{Affine, Dims, Layout, Strides};
use smallvec::SmallVec;

/// A row longer than this is better reduced by a kernel of its own, across the device, than by one thread block.
const LONG_ROW: usize = 1 << 18;
/// With this many rows, the rows alone keep a device busy.
const MANY_ROWS: usize = 64;

/// The index of a map in its [`IndexSpace`].
pub(super) type MapId = usize;

/// Axes, none of size 1, and distinct affine maps over them. The last `row_axes` axes are reduced.
#[derive(Clone)]
pub(super) struct IndexSpace {
    pub dims: Dims,
    pub row_axes: usize,
    maps: Vec<Affine>,
}

impl IndexSpace {
    /// The map that visits the elements of the kernel's root vertex in row-major order.
    pub const IDENTITY: MapId = 0;

    pub fn new(size: usize) -> IndexSpace {
        let layout = Layout::contiguous(&[size]).merged();
        IndexSpace { dims: layout.shape.clone(), row_axes: 0, maps: vec![layout.into()] }
    }

    pub fn map(&self, map: MapId) -> &Affine {
        &self.maps[map]
    }

    pub fn size(&self) -> usize {
        self.dims.iter().product()
    }

    /// How often a value with this map is computed, given that loop-invariant values are hoisted.
    pub fn evaluations(&self, map: MapId) -> usize {
        self.dims[..self.varying_prefix(map)].iter().product()
    }

    /// Whether `map` takes each of `size` elements once: at one point, or at all points of one row.
    pub fn covers(&self, map: MapId, size: usize, per_row: bool) -> bool {
        let prefix = self.varying_prefix(map);
        let mut axes: SmallVec<[(usize, i64); 4]> = self.map(map).over(&self.dims).axes().take(prefix).collect();
        // In some order, the axes must have the strides of a contiguous layout.
        let mut covered = 1;
        while let Some(next) = axes.iter().position(|&(_, stride)| stride.abs() == covered) {
            covered *= axes.remove(next).0 as i64;
        }
        axes.is_empty()
            && covered == size as i64
            && (per_row || prefix == self.dims.len() || prefix == self.outer_axes())
    }

    /// The composition of `map` with a strided `layout`, if it is affine or splitting axes makes it so.
    pub fn compose(&mut self, map: MapId, layout: &Layout) -> Option<MapId> {
        let layout = layout.merged();
        loop {
            if let Some(composed) = compose(&self.dims, self.map(map), &layout) {
                return Some(self.intern(composed));
            }
            let (axis, inner) = find_split(&self.dims, self.map(map), &layout)?;
            self.split(axis, inner);
        }
    }

    /// The map into the input, of `shape`, of a reduction along `axes` whose result `map` picks from.
    ///
    /// The reduced axes become the space's row. That fails, and changes nothing, if it has a different row already or
    /// would compute a result twice.
    pub fn reduce(&mut self, map: MapId, shape: &[usize], axes: &[usize]) -> Option<MapId> {
        let whole = Layout::contiguous(shape);
        let kept = whole.select((0..shape.len()).filter(|axis| !axes.contains(axis)));
        let reduced = whole.select(axes.iter().copied());
        let mut space = self.clone();
        let row = space.claim_row(map, reduced.size())?;
        let (outer, inner) = (space.compose(map, &kept)?, space.compose(row, &reduced)?);
        let (outer, inner) = (space.map(outer), space.map(inner));
        let strides = outer.strides.iter().zip(&inner.strides).map(|(a, b)| a + b).collect();
        let input = space.intern(Affine { offset: outer.offset + inner.offset, strides });
        *self = space;
        Some(input)
    }

    /// Makes the axes that `map` does not vary along a row of `length` points, and returns the map that counts them.
    fn claim_row(&mut self, map: MapId, length: usize) -> Option<MapId> {
        let outer = self.varying_prefix(map);
        if self.map(map).strides[..outer].contains(&0) || (self.row_axes > 0 && outer != self.outer_axes()) {
            return None;
        }
        if outer == self.dims.len() {
            self.dims.push(length);
            self.maps.iter_mut().for_each(|map| map.strides.push(0));
        } else if length > LONG_ROW && self.size() / length < MANY_ROWS {
            return None;
        }
        let row = Layout::contiguous(&self.dims[outer..]);
        self.row_axes = row.shape.len();
        let strides = std::iter::repeat_n(0, outer).chain(row.strides.iter().copied()).collect();
        (row.size() == length).then(|| self.intern(Affine { offset: 0, strides }))
    }

    fn outer_axes(&self) -> usize {
        self.dims.len() - self.row_axes
    }

    /// The number of axes up to and including the last one that `map` varies along.
    fn varying_prefix(&self, map: MapId) -> usize {
        self.map(map).strides.iter().rposition(|&stride| stride != 0).map_or(0, |last| last + 1)
    }

    fn intern(&mut self, map: Affine) -> MapId {
        self.maps.iter().position(|known| *known == map).unwrap_or_else(|| {
            self.maps.push(map);
            self.maps.len() - 1
        })
    }

    fn split(&mut self, axis: usize, inner: usize) {
        self.row_axes += usize::from(axis >= self.outer_axes());
        split_axis(&mut self.dims, &mut self.maps, axis, inner);
    }
}

/// Replaces an axis by two, of which the second has the size `inner`.
pub(super) fn split_axis<'a>(
    dims: &mut Dims,
    maps: impl IntoIterator<Item = &'a mut Affine>,
    axis: usize,
    inner: usize,
) {
    dims[axis] /= inner;
    dims.insert(axis + 1, inner);
    for map in maps {
        map.strides.insert(axis, map.strides[axis] * inner as i64);
    }
}

/// Composes a row-major position with a strided layout.
///
/// `flat` is written in mixed radix, with one digit for each axis of `layout`. The result is affine as long as no digit
/// carries into the next.
pub(super) fn compose(dims: &[usize], flat: &Affine, layout: &Layout) -> Option<Affine> {
    let mut composed = Affine { offset: layout.offset, strides: Strides::from_elem(0, dims.len()) };
    let mut place_value = 1;
    for (size, stride) in layout.axes().rev() {
        let digit = |value: i64| value / place_value % size as i64;
        let digits = Affine { offset: digit(flat.offset), strides: flat.strides.iter().map(|&s| digit(s)).collect() };
        let (low, high) = digits.over(dims).span();
        if low < 0 || high >= size as i64 {
            return None;
        }
        composed.offset += digits.offset * stride;
        composed.strides.iter_mut().zip(&digits.strides).for_each(|(total, digit)| *total += digit * stride);
        place_value *= size as i64;
    }
    Some(composed)
}

/// An axis that runs across a boundary between two axes of `layout`, and the size of its part below that boundary.
fn find_split(dims: &[usize], flat: &Affine, layout: &Layout) -> Option<(usize, usize)> {
    let boundaries = Layout::contiguous(&layout.shape).strides;
    dims.iter().zip(&flat.strides).enumerate().find_map(|(axis, (&size, stride))| {
        let step = stride.unsigned_abs() as usize;
        let parts =
            boundaries.iter().map(|&boundary| boundary as usize).filter(|boundary| boundary.is_multiple_of(step));
        let inner =
            parts.map(|boundary| boundary / step).find(|&inner| 1 < inner && inner < size && size % inner == 0)?;
        Some((axis, inner))
    })
}
