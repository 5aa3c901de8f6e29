//! Chooses how the points of a body are mapped to threads and blocks.

use ferrofuse_ir::{Expr, Param};

use super::space::{Space, largest_access};
use crate::plan::Target;

const THREADS: usize = 256;
const MAX_GROUP_THREADS: usize = 512;
/// The elements that a thread takes by default.
const DEFAULT_ELEMENTS: usize = 16;
/// The most elements of one value that a thread keeps in registers, and the most items that they come in.
const MAX_REGISTER_ELEMENTS: usize = 32;
const MAX_REGISTER_ITEMS: usize = 16;
/// The most reductions of a norm or a softmax.
const FEW_REDUCTIONS: usize = 4;
/// Up to this many points, latency counts and bandwidth does not, so each thread takes as few as it can.
const SMALL_POINTS: usize = 8192;
/// Up to this many, the default would leave most multiprocessors without a block, so each thread takes fewer.
const MEDIUM_POINTS: usize = 1 << 17;
const MEDIUM_ELEMENTS: usize = 4;
/// The most instructions that a body is unrolled to, which bounds the time to compile it.
const UNROLLED_INSTRUCTIONS: usize = 1024;

/// A thread group of threads takes a row in chunks. Of each chunk a thread takes `items` vectors.
pub struct Tiling {
    pub threads: usize,
    /// The threads of a thread group.
    pub thread_group: usize,
    /// The distance between them; above 1, neighbouring threads take neighbouring rows.
    pub spread: usize,
    pub items: usize,
    pub vector: Vector,
    /// The number of rows and their length, one of them counted in vectors.
    pub rows: usize,
    pub length: usize,
    /// Whether a thread group takes one chunk, and so keeps its values in registers from one reduction to the next.
    pub in_registers: bool,
    /// The blocks that cover the rows or, without a reduction, the chunks.
    pub blocks: usize,
    /// The blocks that share each row. With several, each round of reductions is a launch.
    pub parts: usize,
    /// Whether every block of a launch runs the whole body, in which case only the first stores to global memory.
    pub repeated: bool,
}

/// Neighbouring points along one axis that a thread takes together.
#[derive(Clone, Copy)]
pub struct Vector {
    pub axis: usize,
    pub width: usize,
}

impl Vector {
    pub const SINGLE: Vector = Vector { axis: 0, width: 1 };

    /// Fills 16 bytes of the largest access, if the axis divides into such vectors.
    fn widest(space: &Space, params: &[Param], axis: usize) -> Vector {
        let largest_access = largest_access(&space.body, params, space.accesses());
        let fitting = largest_access.map_or(1, |access| 16 / params[access.param].dtype.size());
        let size = space.body.dims.get(axis).copied().unwrap_or(1);
        Vector { axis, width: 1 << fitting.min(unrolling(space)).ilog2().min(size.trailing_zeros()) }
    }
}

impl Tiling {
    /// For a launch of its own.
    pub fn for_grid(space: &Space, params: &[Param], target: &Target) -> Tiling {
        if let Some(tiling) = Tiling::warp_per_row(space) {
            return tiling;
        }
        let across = runs_across_rows(space, params);
        let axis = if across { space.outer - 1 } else { space.body.dims.len().saturating_sub(1) };
        let elements = match space.body.size() {
            size if size <= SMALL_POINTS => 1,
            size if size <= MEDIUM_POINTS => MEDIUM_ELEMENTS.min(unrolling(space)),
            _ => DEFAULT_ELEMENTS.min(unrolling(space)),
        };
        let width = Vector::widest(space, params, axis).width.min(1 << elements.ilog2());
        let vector = if space.body.size() <= SMALL_POINTS { Vector::SINGLE } else { Vector { axis, width } };
        let mut tiling = Tiling::new(space, vector, THREADS, (elements / vector.width).clamp(1, 4));
        if across {
            tiling.spread = (space.body.dims[axis] / vector.width).next_power_of_two().min(32);
        }
        tiling.fit(space, if across { tiling.threads / tiling.spread } else { MAX_GROUP_THREADS });
        if !tiling.in_registers && !space.overwrites_shared_load() {
            tiling.parts = (8 * target.multiprocessors / tiling.blocks).clamp(1, tiling.chunks());
        }
        tiling
    }

    /// For the `threads` threads of one block, which take the blocks of this tiling in turn.
    pub fn for_block(space: &Space, params: &[Param], threads: usize) -> Tiling {
        let vector = Vector::widest(space, params, space.body.dims.len().saturating_sub(1));
        let items = (space.body.size() / vector.width).div_ceil(threads);
        let most = (MAX_REGISTER_ELEMENTS.min(unrolling(space)) / vector.width).clamp(1, MAX_REGISTER_ITEMS);
        let mut tiling = Tiling::new(space, vector, threads, items.min(most));
        tiling.fit(space, threads);
        Tiling { repeated: true, ..tiling }
    }

    /// A warp for each row, if rows are short and go through many reductions, as in a top-k. Those then need no
    /// barrier.
    fn warp_per_row(space: &Space) -> Option<Tiling> {
        let reductions = space.values().filter(|&value| matches!(space.expr(value), Expr::Reduce(..))).count();
        let items = space.count(space.row_axes()).div_ceil(32);
        (reductions > FEW_REDUCTIONS && items <= MAX_REGISTER_ITEMS).then(|| {
            let tiling = Tiling::new(space, Vector::SINGLE, THREADS / 4, items);
            Tiling { thread_group: 32, blocks: tiling.rows.div_ceil(tiling.threads / 32), ..tiling }
        })
    }

    pub fn chunks(&self) -> usize {
        self.length.div_ceil(self.thread_group * self.items)
    }

    fn new(space: &Space, vector: Vector, threads: usize, items: usize) -> Tiling {
        let [rows, length] = [space.outer_axes(), space.row_axes()]
            .map(|axes| space.count(axes.clone()) / if axes.contains(&vector.axis) { vector.width } else { 1 });
        Tiling {
            threads,
            thread_group: threads,
            spread: 1,
            items,
            vector,
            rows,
            length,
            in_registers: true,
            blocks: 1,
            parts: 1,
            repeated: false,
        }
    }

    /// Gives a row the smallest thread group whose threads take about the items that were asked for.
    fn fit(&mut self, space: &Space, max_group_threads: usize) {
        if !space.reduces {
            self.blocks = self.chunks();
            return;
        }
        let thread_group = self.length.div_ceil(self.items + self.items / 2).next_power_of_two().min(max_group_threads);
        let items = self.length.div_ceil(thread_group);
        self.in_registers =
            items <= (MAX_REGISTER_ELEMENTS.min(unrolling(space)) / self.vector.width).clamp(1, MAX_REGISTER_ITEMS);
        if self.in_registers {
            (self.thread_group, self.items, self.threads) = (thread_group, items, self.threads.max(thread_group));
        } else {
            self.thread_group = self.threads / self.spread;
        }
        self.blocks = self.rows.div_ceil(self.threads / self.thread_group);
    }
}

/// How many copies of the body one thread may run side by side.
fn unrolling(space: &Space) -> usize {
    (UNROLLED_INSTRUCTIONS / space.body.instrs.len().max(1)).max(1)
}

/// Whether neighbours in memory belong to neighbouring rows, as in a sum over columns.
fn runs_across_rows(space: &Space, params: &[Param]) -> bool {
    let (Some(outer), Some(inner)) = (space.outer_axes().last(), space.row_axes().last()) else { return false };
    let load = largest_access(&space.body, params, space.body.loads());
    load.is_some_and(|load| load.at.strides[outer].abs() == 1 && load.at.strides[inner].abs() != 1)
}
