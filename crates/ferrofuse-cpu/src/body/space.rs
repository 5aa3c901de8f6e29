//! How the index space of a body is cut into blocks.
//!
//! The lanes of a block run along a row where that reads memory in order, and else across neighbouring rows. The shape
//! of the body alone decides, so the order of a sum never depends on the number of threads.

use std::ops::Range;

use ferrofuse_ir::Body;
use smallvec::SmallVec;

use super::register::CHUNK;

/// The most points in a block.
const BLOCK: usize = 1024;
/// A row up to this long is one block if that saves computing values again after a reduction.
const WHOLE_ROW: usize = 16 << 10;
/// A block with this many points does not take in a further axis.
const FULL_ENOUGH: usize = 256;
/// Rows shorter than this get a lane each.
const SHORT_ROW: usize = 32;
/// Rows are split into segments of at least this many points until there are [`ENOUGH_TASKS`].
const SEGMENT: usize = 32 << 10;
const ENOUGH_TASKS: usize = 32;

pub(super) struct Space {
    pub rank: usize,
    /// The axes that a block spans, with its size along each. That divides the axis, except for the first.
    pub lane_axes: Vec<(usize, usize)>,
    /// The most points in a block.
    pub width: usize,
    /// Whether neighbouring lanes belong to different rows.
    pub across_rows: bool,
    /// If so, how many points of each row a block holds. They are `width / points_per_row` lanes apart.
    pub points_per_row: usize,
    /// The loops that number the rows, and those within a row.
    pub outer: Nest,
    pub inner: Nest,
    /// How many tasks share a row.
    pub segments: usize,
}

/// One block of a space.
pub(super) struct Cursor {
    /// Its first point.
    pub point: SmallVec<[i64; 8]>,
    /// The number of its points.
    pub lanes: usize,
}

/// Loops that step from block to block, innermost first.
pub(super) struct Nest {
    loops: Vec<Loop>,
    pub count: usize,
}

struct Loop {
    axis: usize,
    size: usize,
    step: usize,
    count: usize,
    /// The lanes for each unit of the step, if blocks span this axis; else 0.
    lanes: usize,
}

impl Space {
    pub fn new(body: &Body) -> Space {
        let rank = body.dims.len();
        let (outer_axes, row_axes) = (0..rank - body.row_axes, rank - body.row_axes..rank);
        let across_rows = runs_across(body);
        let row: usize = body.split_dims().1.iter().product();
        let max_points =
            if !across_rows && row <= WHOLE_ROW && wants_whole_rows(body) { row.max(BLOCK) } else { BLOCK };
        let candidates = if across_rows { outer_axes.clone() } else { row_axes.clone() };
        let mut lane_axes = square(body).unwrap_or_else(|| span(&body.dims, candidates, max_points, across_rows));
        let points_per_row = if across_rows { row_points_per_block(body) } else { 1 };
        if points_per_row > 1 {
            lane_axes.insert(0, (rank - 1, points_per_row));
        }
        let width = lane_axes.iter().map(|&(_, size)| size).product();
        let (outer, inner) =
            (Nest::new(&body.dims, outer_axes, &lane_axes), Nest::new(&body.dims, row_axes, &lane_axes));
        let segments = (inner.count.saturating_mul(width) / SEGMENT).clamp(1, ENOUGH_TASKS.div_ceil(outer.count));
        Space { rank, lane_axes, width, across_rows, points_per_row, outer, inner, segments }
    }

    /// For a body without a reduction: blocks of whole runs along the last axis, and a few along the one before.
    pub fn by_rows(body: &Body) -> Space {
        let rank = body.dims.len();
        let (rows, columns) = (body.dims[rank - 2], body.dims[rank - 1]);
        let height = (BLOCK / 2).div_ceil(columns).min(rows);
        let lane_axes = vec![(rank - 2, height), (rank - 1, columns)];
        let (outer, inner) = (Nest::new(&body.dims, 0..rank, &lane_axes), Nest::new(&body.dims, rank..rank, &[]));
        Space {
            rank,
            lane_axes,
            width: height * columns,
            across_rows: true,
            points_per_row: 1,
            outer,
            inner,
            segments: 1,
        }
    }

    /// The axes that a block spans, one bit each.
    pub fn lane_mask(&self) -> u64 {
        self.lane_axes.iter().map(|&(axis, _)| 1 << axis).sum()
    }

    /// How far a position with these strides mostly moves from one block to the next.
    pub fn advance(&self, strides: &[i64]) -> i64 {
        let next = self.inner.loops.iter().chain(&self.outer.loops).find(|each| each.count > 1);
        next.map_or(0, |each| strides[each.axis] * each.step as i64)
    }

    /// Moves a cursor to the first block of the rows with this number.
    pub fn start_rows(&self, block: usize, cursor: &mut Cursor) {
        self.outer.seek(block, cursor);
        self.inner.seek(0, cursor);
    }
}

/// Whether neighbouring rows make better lanes than the points of one row.
fn runs_across(body: &Body) -> bool {
    let (outer, row) = body.split_dims();
    let last = |dims: &[usize]| dims.iter().rposition(|&size| size > 1);
    let (Some(outer_axis), Some(row_axis)) = (last(outer), last(row)) else { return last(row).is_none() };
    let (rows, length) = (outer.iter().product::<usize>(), row.iter().product::<usize>());
    if length < SHORT_ROW || rows < CHUNK / 2 {
        return rows > length;
    }
    let strided = |axis: usize| body.loads().filter(|load| load.at.strides[axis].unsigned_abs() > 1).count();
    strided(outer_axis) < strided(outer.len() + row_axis)
}

/// How many points of each row a block holds. It is more than 1 where the rows are too few to fill a block, as in a sum
/// over pixels.
fn row_points_per_block(body: &Body) -> usize {
    let (outer, row) = body.split_dims();
    let (rows, length) = (outer.iter().product::<usize>(), row.iter().product::<usize>());
    if !(2..FULL_ENOUGH).contains(&rows) || length < FULL_ENOUGH {
        return 1;
    }
    let max_points = (BLOCK / 2 / rows).min(length / 8);
    (1..=max_points).rfind(|&points| row[row.len() - 1].is_multiple_of(points)).unwrap_or(1)
}

/// Whether a body passes over its rows more than once, and is short enough for registers of a whole row.
fn wants_whole_rows(body: &Body) -> bool {
    let mut reductions = body.instrs.iter().filter(|instr| matches!(instr.expr, ferrofuse_ir::Expr::Reduce(..)));
    let stores_rows = body.stores.iter().any(|store| store.to.at.axes() & body.row_mask() != 0);
    body.instrs.len() <= 256 && (stores_rows || reductions.nth(1).is_some())
}

/// The axes of a square block, for a map that transposes. Such a block uses all of each cache line that it touches.
fn square(body: &Body) -> Option<Vec<(usize, usize)>> {
    let last = body.dims.len().checked_sub(1).filter(|&last| body.row_axes == 0 && body.dims[last] >= FULL_ENOUGH)?;
    let accesses = body.loads().chain(body.stores.iter().map(|store| &store.to));
    let mut strided = accesses.filter(|access| access.at.strides[last].unsigned_abs() >= CHUNK as u64);
    let other =
        strided.find_map(|access| (0..last).find(|&axis| access.at.strides[axis] == 1 && body.dims[axis] > 1))?;
    let side = (CHUNK..=4 * CHUNK).find(|&side| body.dims[last].is_multiple_of(side))?;
    Some(vec![(other, body.dims[other].min(BLOCK / side)), (last, side)])
}

/// The trailing axes among `axes` that a block of up to `max_points` points spans. With `may_stop` it stops at
/// [`FULL_ENOUGH`] points.
fn span(dims: &[usize], axes: Range<usize>, max_points: usize, may_stop: bool) -> Vec<(usize, usize)> {
    let (mut spanned, mut width) = (Vec::new(), 1);
    for axis in axes.rev().filter(|&axis| dims[axis] > 1) {
        let (size, room) = (dims[axis], max_points / width);
        if room < 2 || (may_stop && width >= FULL_ENOUGH) {
            break;
        }
        let even = size.div_ceil(size.div_ceil(room));
        let taken = if width == 1 { even.next_multiple_of(CHUNK).min(size) } else { even };
        spanned.insert(0, (axis, taken));
        width *= taken;
        if taken < size {
            break;
        }
    }
    spanned
}

impl Nest {
    fn new(dims: &[usize], axes: Range<usize>, lane_axes: &[(usize, usize)]) -> Nest {
        let mut loops = Vec::new();
        for axis in axes.rev().filter(|&axis| dims[axis] > 1) {
            let (step, lanes) = match lane_axes.iter().position(|&(spanned, _)| spanned == axis) {
                None => (1, 0),
                Some(0) => (lane_axes[0].1, lane_axes[1..].iter().map(|&(_, size)| size).product()),
                Some(i) if lane_axes[i].1 < dims[axis] => (lane_axes[i].1, 0),
                Some(_) => continue,
            };
            loops.push(Loop { axis, size: dims[axis], step, count: dims[axis].div_ceil(step), lanes });
        }
        Nest { count: loops.iter().map(|each| each.count).product(), loops }
    }

    /// Moves a cursor to the block with this number.
    pub fn seek(&self, mut block: usize, cursor: &mut Cursor) {
        for each in &self.loops {
            let along;
            (block, along) = if block < each.count { (0, block) } else { (block / each.count, block % each.count) };
            cursor.point[each.axis] = (along * each.step) as i64;
            if each.lanes > 0 {
                cursor.lanes = each.lanes * each.step.min(each.size - along * each.step);
            }
        }
    }
}
