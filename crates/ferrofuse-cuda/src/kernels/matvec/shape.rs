//! Chooses a matvec's kernel, and how its columns and its depth are dealt out to blocks and threads.
//!
//! A wave of blocks is as many as the multiprocessors can hold. With room to spare, blocks that start early would crowd
//! onto the multiprocessors that came free first, and each of those draws no more than its share of the bandwidth.

use ferrofuse_ir::{DType, Matvec, Param, Tensor};

use super::epilogue::Epilogue;
use crate::kernels::packed;
use crate::plan::{Target, defines};

/// The threads of a block that multiply.
pub const THREADS: usize = 256;

/// The most columns and the most partial sums of a block of `block.cu`.
const MOST_SLOTS: usize = 256;
const MOST_SUMS: usize = 2048;

/// The sizes that the choice goes by.
pub struct Problem<'a> {
    pub dtype: DType,
    pub rows: usize,
    pub depth: usize,
    /// The weights in the widest load that every row of every dense product is aligned for.
    pub vector: usize,
    /// Whether any weights are packed.
    pub packed: bool,
    /// Whether a code of theirs lies in two bytes, which takes more registers.
    split_codes: bool,
    epilogues: &'a [Epilogue<'a>],
}

/// A kernel and the size of its blocks.
pub struct Shape {
    pub kernel: &'static str,
    /// The definitions that only this kernel needs.
    pub constants: String,
    /// Further threads that only run the epilogue.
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
        let packed = op.weights.iter().any(|weight| weight.packing.is_some());
        let blocks = op.weights.iter().filter_map(|weight| Some(weight.packing.as_ref()?.format.block()));
        let split_codes = blocks.filter_map(|block| block.codes.high).any(|high| high.runs[2].stride == 8);
        let dense = op.weights.iter().filter(|_| !packed).map(|weight| alignment(&weight.matrix));
        Problem {
            dtype,
            rows,
            depth,
            vector: dense.fold(16 / dtype.size(), usize::min),
            packed,
            split_codes,
            epilogues,
        }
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
        if problem.packed {
            return runs(problem, target);
        }
        let tensor_cores = target.arch >= 80 && problem.dtype.is_half() && problem.vector == 8;
        if tensor_cores && problem.rows > 1 { tiles(problem, target) } else { dots(problem, target) }
    }
}

/// The shape for `dots.cu`.
fn dots(problem: &Problem, target: &Target) -> Shape {
    const MOST_SEGMENTS: usize = 16;
    let (rows, vectors) = (problem.rows.next_power_of_two().min(4), problem.depth / problem.vector);
    let many_short = vectors < 128 && problem.columns() >= 48 * target.multiprocessors;
    let lanes = vectors.next_power_of_two().min(if many_short { 16 } else { 32 });
    let steps = vectors.div_ceil(lanes * if rows == 1 { 8 } else { 4 });
    let rounds = steps.div_ceil(MOST_SEGMENTS);
    let segments = steps.div_ceil(rounds);
    let loads = vectors.div_ceil(lanes * rounds * segments);

    let resident = if loads > 4 && lanes == 32 || rows > 1 { 2 } else { 3 };
    let most = MOST_SLOTS.min(MOST_SUMS / (segments * rows));
    let slots = problem.slots(resident * target.multiprocessors, most).max(THREADS / lanes / segments).min(most);
    let constants =
        defines(&[("LANES", &lanes), ("LOADS", &loads), ("ROUNDS", &rounds), ("STAGES", &2), ("LOAD_HINT", &"\"\"")]);
    let kernel = concat!(include_str!("stream.cu"), include_str!("block.cu"), include_str!("dots.cu"));
    Block { rows, slots, segments, resident }.shape(kernel, constants, problem, target)
}

/// The shape for `runs.cu`.
fn runs(problem: &Problem, target: &Target) -> Shape {
    /// How far the prefetches run ahead of each team of warps.
    const SLOTS_AHEAD: usize = 16;
    let rows = problem.rows.min(2);
    let segments = problem.depth.div_ceil(32 * packed::RUN).next_power_of_two().min(THREADS / 32);
    let resident = if rows > 1 || problem.split_codes { 2 } else { 3 };
    let slots = problem.slots(resident * target.multiprocessors, MOST_SLOTS.min(MOST_SUMS / (segments * rows)));
    let constants = defines(&[("AHEAD", &(SLOTS_AHEAD * THREADS / 32 / segments))]);
    let kernel = concat!(include_str!("block.cu"), include_str!("runs.cu"));
    Block { rows, slots: slots.next_multiple_of(8), segments, resident }.shape(kernel, constants, problem, target)
}

/// The sizes of `block.cu`.
struct Block {
    rows: usize,
    slots: usize,
    /// The partial sums of each product.
    segments: usize,
    /// The blocks on one multiprocessor.
    resident: usize,
}

impl Block {
    fn shape(self, kernel: &'static str, constants: String, problem: &Problem, target: &Target) -> Shape {
        const FINISHERS: usize = 32;
        let Block { rows, slots, segments, resident } = self;
        let input_bytes = (problem.rows * problem.depth * problem.dtype.size()).next_multiple_of(16);
        let shared_input = problem.rows <= rows && input_bytes <= target.shared_bytes / 3;
        let own = defines(&[
            ("FINISHERS", &FINISHERS),
            ("RESIDENT", &resident),
            ("SLOTS", &MOST_SLOTS),
            ("SEGMENTS", &segments),
            ("SHARED_INPUT", &u8::from(shared_input)),
        ]);
        let (input_bytes, sums_bytes) = (if shared_input { input_bytes } else { 0 }, segments * rows * slots * 4);
        Shape { kernel, constants: constants + &own, finishers: FINISHERS, rows, slots, input_bytes, sums_bytes }
    }
}

/// The shape for `tiles.cu`.
fn tiles(problem: &Problem, target: &Target) -> Shape {
    const MOST_TILES: usize = 8;
    /// The 16-byte vectors that a thread has on their way.
    const VECTORS_AHEAD: usize = 33;
    let (rows, segments) = (problem.rows.next_power_of_two().clamp(8, 32), THREADS / 32);
    let (tiles, groups) = (problem.slots(target.multiprocessors, 8 * MOST_TILES).div_ceil(8), rows / 8);
    // Rows of sums that are an odd number of tiles apart fall in different banks.
    let (slots, pitch) = (8 * tiles, 8 * (tiles | 1));
    let constants = defines(&[
        ("TYPE", &format!("{:?}", problem.dtype.name())),
        ("SLOTS", &slots),
        ("PITCH", &pitch),
        ("SEGMENTS", &segments),
        ("STAGES", &(VECTORS_AHEAD / (tiles + groups)).min(8)),
        // A warp takes only 64 bytes of each row at a time, and memory is fastest in longer runs.
        ("LOAD_HINT", &"\".L2::256B\""),
    ]);
    let sums_bytes = segments * rows * pitch * 4;
    let kernel = concat!(include_str!("stream.cu"), include_str!("tiles.cu"));
    Shape { kernel, constants, finishers: 0, rows, slots, input_bytes: 0, sums_bytes }
}

/// The largest power of two that divides the start and the length of each row of a matrix, in elements.
pub fn alignment(matrix: &Tensor) -> usize {
    let ([height, depth], [pitch, _]) = (matrix.dims(), matrix.strides());
    1 << (matrix.layout.offset | depth as i64 | if height > 1 { pitch } else { 0 }).trailing_zeros()
}
