//! The launch configurations of the kernels for a few rows and dense weights, which go straight from memory into
//! registers.

use super::config::{Config, Problem, alignment};
use super::epilogue::Partition;
use crate::plan::{Arg, defines};

const THREADS: usize = 256;

/// The weights that each multiprocessor prefetches into L2 before `pdl_wait`. More only delays the inputs.
const PREFETCH_BYTES: usize = 32 << 10;

pub fn config(problem: &Problem) -> Config {
    let Problem { op, dtype, target, .. } = *problem;
    if !op.is_linear_layer() {
        return columns(problem);
    }
    // The weights in the widest load that every line is aligned for.
    let vector = op.weights.iter().map(|weight| alignment(&weight.matrix)).fold(16 / dtype.size(), usize::min);
    let tensor_cores = target.arch >= 80 && dtype.is_half() && vector == 8;
    let mut config = if tensor_cores && op.rows() > 1 { tiles(problem, vector) } else { dots(problem, vector) };
    config.preamble += &defines(&[("VECTOR", &vector), ("VECTOR_BYTES", &(vector * dtype.size()))]);
    config.preamble += &format!("typedef {dtype} T;\ntypedef const T* Source;\n");
    config
        .sizes
        .push(("prefetch_bytes", Arg::int(PREFETCH_BYTES * target.multiprocessors / problem.blocks(config.partition))));
    config
}

fn partition(channels: usize) -> Partition {
    Partition { channels, together: 1, width: 1, in_runs: false }
}

/// The configuration of `dots.cu`.
fn dots(problem: &Problem, vector: usize) -> Config {
    const MAX_K_SLICES: usize = 16;
    const MAX_CHANNELS: usize = 256;
    const MAX_SUMS: usize = 2048;
    let Problem { op, target, .. } = *problem;
    let (rows, vectors) = (op.rows().next_power_of_two().min(4), op.depth() / vector);
    let many_short = vectors < 128 && problem.columns() >= 48 * target.multiprocessors;
    let lanes = vectors.next_power_of_two().min(if many_short { 16 } else { 32 });
    let steps = vectors.div_ceil(lanes * if rows == 1 { 8 } else { 4 });
    let rounds = steps.div_ceil(MAX_K_SLICES);
    let k_slices = steps.div_ceil(rounds);
    let loads = vectors.div_ceil(lanes * rounds * k_slices);

    let resident = if loads > 4 && lanes == 32 || rows > 1 { 2 } else { 3 };
    let max_channels = MAX_CHANNELS.min(MAX_SUMS / (k_slices * rows));
    let channels = problem
        .in_waves(resident * target.multiprocessors, partition(max_channels))
        .channels
        .max(THREADS / lanes / k_slices)
        .min(max_channels);
    let is_shared = op.rows() <= rows && problem.input_bytes() <= target.shared_bytes / 3;
    let input_bytes = if is_shared { problem.input_bytes() } else { 0 };
    Config {
        kernel: concat!(include_str!("loads.cu"), include_str!("dots.cu")),
        preamble: defines(&[
            ("LANES", &lanes),
            ("LOADS", &loads),
            ("ROUNDS", &rounds),
            ("STAGES", &2),
            ("LOAD_HINT", &"\"\""),
            ("BLOCKS_PER_SM", &resident),
            ("CHANNELS", &MAX_CHANNELS),
            ("K_SLICES", &k_slices),
        ]),
        sizes: Vec::new(),
        threads: THREADS,
        producer_threads: 0,
        epilogue_threads: 32,
        rows,
        partition: partition(channels),
        k_splits: 1,
        input_alignment: vector,
        input_bytes,
        shared_bytes: input_bytes + k_slices * rows * channels * 4,
    }
}

/// The configuration of `tiles.cu`.
fn tiles(problem: &Problem, vector: usize) -> Config {
    const MAX_TILES: usize = 8;
    /// The 16-byte vectors that a thread has in flight.
    const VECTORS_AHEAD: usize = 33;
    let (rows, k_slices) = (problem.op.rows().next_power_of_two().clamp(8, 32), THREADS / 32);
    let tiles = problem.in_waves(problem.target.multiprocessors, partition(8 * MAX_TILES)).channels.div_ceil(8);
    // A pitch of an odd number of tiles avoids bank conflicts.
    let (channels, pitch) = (8 * tiles, 8 * (tiles | 1));
    Config {
        kernel: concat!(include_str!("loads.cu"), include_str!("tiles.cu")),
        preamble: defines(&[
            ("TYPE", &format!("{:?}", problem.dtype.name())),
            ("CHANNELS", &channels),
            ("PITCH", &pitch),
            ("K_SLICES", &k_slices),
            ("STAGES", &(VECTORS_AHEAD / (tiles + rows / 8)).min(8)),
            // A warp takes only 64 bytes of each row at a time, and memory is fastest in longer runs.
            ("LOAD_HINT", &"\".L2::256B\""),
        ]),
        sizes: Vec::new(),
        threads: THREADS,
        producer_threads: 0,
        epilogue_threads: 0,
        rows,
        partition: partition(channels),
        k_splits: 1,
        input_alignment: vector,
        input_bytes: 0,
        shared_bytes: k_slices * rows * pitch * 4,
    }
}

/// The configuration of `columns.cu`.
fn columns(problem: &Problem) -> Config {
    /// The smallest memory transaction.
    const SECTOR_BYTES: usize = 32;
    let Problem { op, dtype, target, .. } = *problem;
    let of_weights = op.weights.iter().map(|weight| alignment(&weight.matrix.transposed()));
    let of_loads = problem.epilogues.iter().map(|epilogue| epilogue.aligned_run());
    let vector = of_weights.chain(of_loads).fold(16 / dtype.size(), usize::min);
    let loads = problem.epilogues.iter().map(|epilogue| epilogue.columns()).max().unwrap_or(1);
    let channels = problem.columns().div_ceil(2 * target.multiprocessors).max(loads * SECTOR_BYTES / dtype.size());
    let channels = channels.next_power_of_two().min(32 * vector);
    let (rows, k_slices) = (op.rows().next_power_of_two(), THREADS / 32);
    let input_bytes = if problem.input_bytes() <= target.shared_bytes / 3 { problem.input_bytes() } else { 0 };
    Config {
        kernel: concat!(include_str!("loads.cu"), include_str!("columns.cu")),
        preamble: defines(&[
            ("CHANNELS", &channels),
            ("K_SLICES", &k_slices),
            ("STAGES", &2),
            ("LOAD_HINT", &"\"\""),
            ("VECTOR", &vector),
            ("VECTOR_BYTES", &(vector * dtype.size())),
        ]) + &format!("typedef {dtype} T;\nstruct Source {{ const T* start; i64 stride; }};\n"),
        sizes: Vec::new(),
        threads: THREADS,
        producer_threads: 0,
        epilogue_threads: 32,
        rows,
        partition: Partition { channels, together: vector, width: 1, in_runs: true },
        k_splits: 1,
        input_alignment: 1,
        input_bytes,
        shared_bytes: input_bytes + k_slices * rows * channels * 4,
    }
}
