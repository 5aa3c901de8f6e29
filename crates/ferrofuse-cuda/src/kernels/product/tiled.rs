//! The configuration of `tiled.cu`, the staged kernel for many rows.

use super::config::{Config, Problem};
use super::epilogue::Partition;
use super::routing::{self, Routing};
use super::staged::reserved_bytes;
use crate::kernels::packed::{CopyMethod, Decoders, Grids, LARGEST_CHUNK, STEP, Span, TILE};
use crate::plan::{Arg, LaunchPlan, defines};

/// The most rows of a block.
const MAX_ROWS: usize = 64;
/// The most blocks that share a multiprocessor.
const MAX_BLOCKS_PER_SM: usize = 5;
/// The warps for each multiprocessor that split-K aims at.
const SPLIT_WARPS: usize = 16;

/// The warps of one WGMMA instruction.
const WARPGROUP: usize = 4;
const SPAN: Span = Span { chunks: 1, copy_method: CopyMethod::CpAsync };

pub fn config(problem: &Problem, decoders: &Decoders) -> (Config, Span, Grids) {
    let Problem { op, routing, target, .. } = *problem;
    let typical_rows = if routing == Routing::Grouped { 3 * op.rows() / routing::experts(op) / 2 } else { op.rows() };
    let mut rows = typical_rows.next_power_of_two().clamp(8, MAX_ROWS);

    // With many rows, each warp's own reading of the input would use up the shared memory's bandwidth.
    let wgmma_partition =
        Partition { channels: 2 * WARPGROUP * TILE, together: WARPGROUP * TILE, width: 8, in_runs: false };
    let uses_wgmma =
        target.arch >= 90 && rows == MAX_ROWS && problem.min_channels(wgmma_partition) <= wgmma_partition.channels;
    let partition =
        if uses_wgmma { wgmma_partition } else { Partition { channels: 4 * TILE, together: TILE, ..wgmma_partition } };
    let (warps, ring_bytes) = (partition.channels / TILE, 2 * decoders.largest(|decoder| decoder.stage_bytes(SPAN)));
    // The sums take the place of the stages.
    let dynamic_bytes =
        |rows: usize| (2 * rows * STEP * 2 + warps * ring_bytes).max(rows * (partition.channels + 4) * 4);
    let grids = decoders.grids(0);
    let all_bytes = |rows| dynamic_bytes(rows) + reserved_bytes(decoders, &grids, 32 * warps, partition.channels);
    while all_bytes(rows) > target.shared_bytes && rows > 8 {
        rows /= 2;
    }
    // A thread needs about this many registers: its sums, and the rest.
    let registers = rows / 2 + 80;
    let resident = (target.shared_bytes / all_bytes(rows)).min(65_536 / (32 * warps * registers));
    let resident = resident.clamp(1, MAX_BLOCKS_PER_SM);

    let blocks = problem.blocks(partition) * routing.tiles(op, rows);
    let may_split = routing == Routing::Unrouted && blocks <= LaunchPlan::COUNTERS;
    let k_splits =
        if may_split { (resident.min(SPLIT_WARPS / warps) * target.multiprocessors / blocks).max(1) } else { 1 };
    let chunks = op.depth().div_ceil(LARGEST_CHUNK);
    let chunks_per_split = chunks.div_ceil(k_splits).max(2);
    let config = Config {
        kernel: match uses_wgmma {
            true => concat!(include_str!("step_wgmma.cu"), include_str!("tiled.cu")),
            false => concat!(include_str!("step_mma.cu"), include_str!("tiled.cu")),
        },
        preamble: defines(&[
            ("BLOCKS_PER_SM", &resident),
            ("CHANNELS", &partition.channels),
            ("K_SLICES", &1),
            ("RING_BYTES", &ring_bytes),
        ]),
        sizes: vec![("steps", Arg::int(chunks_per_split * LARGEST_CHUNK / STEP))],
        threads: 32 * warps,
        producer_threads: 0,
        epilogue_threads: 0,
        rows,
        partition,
        k_splits: chunks.div_ceil(chunks_per_split),
        input_alignment: 8,
        input_bytes: 0,
        shared_bytes: dynamic_bytes(rows),
    };
    (config, SPAN, grids)
}
