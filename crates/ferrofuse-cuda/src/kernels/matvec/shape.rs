//! Chooses a matvec's kernel, and how its columns and its depth are dealt out to blocks and threads.

use ferrofuse_ir::{DType, Matvec, Param, Tensor};

use super::epilogue::Epilogue;
use crate::kernels::body::tune;
use crate::plan::{Target, defines};

/// The sizes that the choice goes by.
pub struct Problem<'a> {
    pub dtype: DType,
    pub rows: usize,
    pub depth: usize,
    /// The weights in the widest load that every row of every matrix is aligned for.
    pub vector: usize,
    epilogues: &'a [Epilogue<'a>],
}

/// A kernel and the size of its blocks.
pub struct Shape {
    pub kernel: &'static str,
    /// The definitions that only this kernel needs.
    pub constants: String,
    /// The threads that multiply, and those that only run the epilogue.
    pub threads: usize,
    pub finishers: usize,
    /// The rows and the columns of a block.
    pub rows: usize,
    pub slots: usize,
    /// Shared memory for the input; 0 if it is read from where it lies.
    pub input_bytes: usize,
    /// Shared memory for the partial sums.
    pub sums_bytes: usize,
}

impl<'a> Problem<'a> {
    pub fn new(op: &Matvec, params: &[Param], epilogues: &'a [Epilogue<'a>]) -> Self {
        let (dtype, [rows, depth]) = (params[op.input.param].dtype, op.input.dims());
        let vector = op.weights.iter().map(|weight| alignment(&weight.matrix)).fold(16 / dtype.size(), usize::min);
        Problem { dtype, rows, depth, vector, epilogues }
    }

    pub fn columns(&self) -> usize {
        self.epilogues.iter().map(|epilogue| epilogue.points() * epilogue.columns()).sum()
    }

    pub fn blocks(&self, slots: usize) -> usize {
        self.epilogues.iter().map(|epilogue| epilogue.blocks(slots)).sum()
    }

    /// The fewest of up to `most` slots a block that fit the work into whole waves of `wave` blocks.
    fn slots(&self, wave: usize, most: usize) -> usize {
        let blocks = self.blocks(most).next_multiple_of(wave);
        let widest = self.epilogues.iter().map(Epilogue::columns).max().unwrap_or(1);
        (widest.max(self.columns() / blocks)..most).find(|&slots| self.blocks(slots) <= blocks).unwrap_or(most)
    }
}

impl Shape {
    pub fn choose(problem: &Problem, target: &Target) -> Shape {
        let tensor_cores = target.arch >= 80 && problem.dtype.is_half() && problem.vector == 8;
        if tensor_cores && problem.rows > tune("DOT_ROWS", 2) { tiles(problem, target) } else { dots(problem, target) }
    }
}

/// The shape for `dots.cu`.
fn dots(problem: &Problem, target: &Target) -> Shape {
    const MOST_SEGMENTS: usize = 16;
    const MOST_SUMS: usize = 2048;
    let (threads, finishers, most_slots) = (tune("THREADS", 256), tune("FINISHERS", 32), tune("SLOTS", 256));
    let (rows, vectors) = (problem.rows.next_power_of_two().min(4), problem.depth / problem.vector);
    let wave = tune("WAVE", 2) * target.multiprocessors;
    let many_short = vectors < 128 && problem.columns() >= wave * threads / 16;
    let lanes = vectors.next_power_of_two().min(if many_short { 16 } else { 32 });
    let most_loads = tune("LOADS", 4);
    let steps = vectors.div_ceil(lanes * if vectors <= lanes * (most_loads + 2) { most_loads + 2 } else { most_loads });
    let rounds = steps.div_ceil(MOST_SEGMENTS);
    let segments = steps.div_ceil(rounds);
    let loads = vectors.div_ceil(lanes * rounds * segments);

    let most = most_slots.min(MOST_SUMS / (segments * rows));
    let slots = problem.slots(wave, most).max(threads / lanes / segments).min(most);
    let input_bytes = (problem.rows * problem.depth * problem.dtype.size()).next_multiple_of(16);
    let shared_input = problem.rows <= rows && input_bytes <= target.shared_bytes / 3;
    let constants = defines(&[
        ("FINISHERS", &finishers),
        ("RESIDENT", &if rows > 1 || target.arch < 80 { 2 } else { tune("RESIDENT", 3) }),
        ("SLOTS", &most_slots),
        ("LANES", &lanes),
        ("LOADS", &loads),
        ("ROUNDS", &rounds),
        ("SEGMENTS", &segments),
        ("STAGES", &tune("STAGES", 2)),
        ("SHARED_INPUT", &u8::from(shared_input)),
    ]);
    let (input_bytes, sums_bytes) = (if shared_input { input_bytes } else { 0 }, segments * rows * slots * 4);
    Shape { kernel: include_str!("dots.cu"), constants, threads, finishers, rows, slots, input_bytes, sums_bytes }
}

/// The shape for `tiles.cu`.
fn tiles(problem: &Problem, target: &Target) -> Shape {
    const WARPS: usize = 8;
    let rows = problem.rows.next_power_of_two().clamp(8, 64);
    let resident = tune("TILE_RESIDENT", 1);
    let slots = problem.slots(resident * target.multiprocessors, (2048 / rows).min(tune("TILE_SLOTS", 64)));
    let (tiles, groups) = (slots.div_ceil(8), rows / 8);
    // Rows of sums that are an odd number of tiles apart fall in different banks.
    let pitch = 8 * (tiles | 1);
    let constants = defines(&[
        ("RESIDENT", &resident),
        ("SLOTS", &(8 * tiles)),
        ("TYPE", &format!("{:?}", problem.dtype.name())),
        ("PITCH", &pitch),
        ("SEGMENTS", &WARPS),
        ("STAGES", &(tune("TILE_VECTORS", 33) / (tiles + groups)).clamp(2, 8)),
    ]);
    let kernel = include_str!("tiles.cu");
    let sums_bytes = WARPS * rows * pitch * 4;
    Shape { kernel, constants, threads: 32 * WARPS, finishers: 0, rows, slots: 8 * tiles, input_bytes: 0, sums_bytes }
}

/// The largest power of two that divides the start and the length of each row of a matrix, in elements.
pub fn alignment(matrix: &Tensor) -> usize {
    let ([height, depth], [pitch, _]) = (matrix.dims(), matrix.strides());
    1 << (matrix.layout.offset | depth as i64 | if height > 1 { pitch } else { 0 }).trailing_zeros()
}
