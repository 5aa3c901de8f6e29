//! The shapes of the kernels for a few rows and dense weights, which go straight from memory into registers.

use super::epilogue::Deal;
use super::shape::{Problem, Shape, alignment};
use crate::plan::{Arg, defines};

const THREADS: usize = 256;

/// The weights that each multiprocessor asks for while it waits for its inputs. More only delays those inputs.
const PREFETCH_BYTES: usize = 32 << 10;

pub fn shape(problem: &Problem) -> Shape {
    let Problem { op, dtype, target, .. } = *problem;
    if !op.is_linear_layer() {
        return columns(problem);
    }
    // The weights in the widest load that every line is aligned for.
    let vector = op.weights.iter().map(|weight| alignment(&weight.matrix)).fold(16 / dtype.size(), usize::min);
    let tensor_cores = target.arch >= 80 && dtype.is_half() && vector == 8;
    let mut shape = if tensor_cores && op.rows() > 1 { tiles(problem, vector) } else { dots(problem, vector) };
    shape.preamble += &defines(&[("VECTOR", &vector), ("VECTOR_BYTES", &(vector * dtype.size()))]);
    shape.preamble += &format!("typedef {dtype} T;\ntypedef const T* Source;\n");
    shape
        .sizes
        .push(("prefetch_bytes", Arg::int(PREFETCH_BYTES * target.multiprocessors / problem.blocks(shape.deal))));
    shape
}

fn deal(slots: usize) -> Deal {
    Deal { slots, together: 1, width: 1, in_runs: false }
}

/// The shape for `dots.cu`.
fn dots(problem: &Problem, vector: usize) -> Shape {
    const MOST_SEGMENTS: usize = 16;
    const MOST_SLOTS: usize = 256;
    const MOST_SUMS: usize = 2048;
    let Problem { op, target, .. } = *problem;
    let (rows, vectors) = (op.rows().next_power_of_two().min(4), op.depth() / vector);
    let many_short = vectors < 128 && problem.columns() >= 48 * target.multiprocessors;
    let lanes = vectors.next_power_of_two().min(if many_short { 16 } else { 32 });
    let steps = vectors.div_ceil(lanes * if rows == 1 { 8 } else { 4 });
    let rounds = steps.div_ceil(MOST_SEGMENTS);
    let segments = steps.div_ceil(rounds);
    let loads = vectors.div_ceil(lanes * rounds * segments);

    let resident = if loads > 4 && lanes == 32 || rows > 1 { 2 } else { 3 };
    let most = MOST_SLOTS.min(MOST_SUMS / (segments * rows));
    let slots =
        problem.in_waves(resident * target.multiprocessors, deal(most)).slots.max(THREADS / lanes / segments).min(most);
    let is_shared = op.rows() <= rows && problem.input_bytes() <= target.shared_bytes / 3;
    let input_bytes = if is_shared { problem.input_bytes() } else { 0 };
    Shape {
        kernel: concat!(include_str!("loads.cu"), include_str!("dots.cu")),
        preamble: defines(&[
            ("LANES", &lanes),
            ("LOADS", &loads),
            ("ROUNDS", &rounds),
            ("STAGES", &2),
            ("LOAD_HINT", &"\"\""),
            ("RESIDENT", &resident),
            ("SLOTS", &MOST_SLOTS),
            ("SEGMENTS", &segments),
        ]),
        sizes: Vec::new(),
        threads: THREADS,
        copiers: 0,
        finishers: 32,
        rows,
        deal: deal(slots),
        depth_parts: 1,
        input_alignment: vector,
        input_bytes,
        shared_bytes: input_bytes + segments * rows * slots * 4,
    }
}

/// The shape for `tiles.cu`.
fn tiles(problem: &Problem, vector: usize) -> Shape {
    const MOST_TILES: usize = 8;
    /// The 16-byte vectors that a thread has on their way.
    const VECTORS_AHEAD: usize = 33;
    let (rows, segments) = (problem.op.rows().next_power_of_two().clamp(8, 32), THREADS / 32);
    let tiles = problem.in_waves(problem.target.multiprocessors, deal(8 * MOST_TILES)).slots.div_ceil(8);
    // Rows of sums that are an odd number of tiles apart fall in different banks.
    let (slots, pitch) = (8 * tiles, 8 * (tiles | 1));
    Shape {
        kernel: concat!(include_str!("loads.cu"), include_str!("tiles.cu")),
        preamble: defines(&[
            ("TYPE", &format!("{:?}", problem.dtype.name())),
            ("SLOTS", &slots),
            ("PITCH", &pitch),
            ("SEGMENTS", &segments),
            ("STAGES", &(VECTORS_AHEAD / (tiles + rows / 8)).min(8)),
            // A warp takes only 64 bytes of each row at a time, and memory is fastest in longer runs.
            ("LOAD_HINT", &"\".L2::256B\""),
        ]),
        sizes: Vec::new(),
        threads: THREADS,
        copiers: 0,
        finishers: 0,
        rows,
        deal: deal(slots),
        depth_parts: 1,
        input_alignment: vector,
        input_bytes: 0,
        shared_bytes: segments * rows * pitch * 4,
    }
}

/// The shape for `columns.cu`.
fn columns(problem: &Problem) -> Shape {
    /// The least that memory gives at a time.
    const SECTOR_BYTES: usize = 32;
    let Problem { op, dtype, target, .. } = *problem;
    let of_weights = op.weights.iter().map(|weight| alignment(&weight.matrix.transposed()));
    let of_loads = problem.epilogues.iter().map(|epilogue| epilogue.aligned_run());
    let vector = of_weights.chain(of_loads).fold(16 / dtype.size(), usize::min);
    let loads = problem.epilogues.iter().map(|epilogue| epilogue.columns()).max().unwrap_or(1);
    let slots = problem.columns().div_ceil(2 * target.multiprocessors).max(loads * SECTOR_BYTES / dtype.size());
    let slots = slots.next_power_of_two().min(32 * vector);
    let (rows, segments) = (op.rows().next_power_of_two(), THREADS / 32);
    let input_bytes = if problem.input_bytes() <= target.shared_bytes / 3 { problem.input_bytes() } else { 0 };
    Shape {
        kernel: concat!(include_str!("loads.cu"), include_str!("columns.cu")),
        preamble: defines(&[
            ("SLOTS", &slots),
            ("SEGMENTS", &segments),
            ("STAGES", &2),
            ("LOAD_HINT", &"\"\""),
            ("VECTOR", &vector),
            ("VECTOR_BYTES", &(vector * dtype.size())),
        ]) + &format!("typedef {dtype} T;\nstruct Source {{ const T* start; i64 stride; }};\n"),
        sizes: Vec::new(),
        threads: THREADS,
        copiers: 0,
        finishers: 32,
        rows,
        deal: Deal { slots, together: vector, width: 1, in_runs: true },
        depth_parts: 1,
        input_alignment: 1,
        input_bytes,
        shared_bytes: input_bytes + segments * rows * slots * 4,
    }
}
