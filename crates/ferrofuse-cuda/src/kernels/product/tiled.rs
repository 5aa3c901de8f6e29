//! The shape of `tiled.cu`, the staged kernel for many rows.

use super::epilogue::Deal;
use super::routing::{self, Routing};
use super::shape::{Problem, Shape};
use super::staged::reserved_bytes;
use crate::kernels::packed::{Copying, Decoders, LARGEST_CHUNK, STEP, Span, TILE};
use crate::plan::{Arg, Plan, defines};

/// The most rows of a block.
const MOST_ROWS: usize = 64;
/// The most blocks that share a multiprocessor, and its warps that splitting the depth aims at.
const MOST_RESIDENT: usize = 5;
const SPLIT_WARPS: usize = 16;

/// The warps that multiply together on sm_90.
const WARPGROUP: usize = 4;
const SPAN: Span = Span { chunks: 1, copying: Copying::Pieces };

pub fn shape(problem: &Problem, decoders: &Decoders) -> (Shape, Span) {
    let Problem { op, routing, target, .. } = *problem;
    let usual_rows = if routing == Routing::Grouped { 3 * op.rows() / routing::experts(op) / 2 } else { op.rows() };
    let mut rows = usual_rows.next_power_of_two().clamp(8, MOST_ROWS);

    // With many rows, each warp's own reading of the input would use up the shared memory's bandwidth.
    let of_warpgroups = Deal { slots: 2 * WARPGROUP * TILE, together: WARPGROUP * TILE, width: 8, in_runs: false };
    let by_warpgroups =
        target.arch >= 90 && rows == MOST_ROWS && problem.fewest_slots(of_warpgroups) <= of_warpgroups.slots;
    let deal = if by_warpgroups { of_warpgroups } else { Deal { slots: 4 * TILE, together: TILE, ..of_warpgroups } };
    let (warps, ring_bytes) = (deal.slots / TILE, 2 * decoders.largest(|decoder| decoder.stage_bytes(SPAN)));
    // The sums take the place of the stages.
    let dynamic_bytes = |rows: usize| (2 * rows * STEP * 2 + warps * ring_bytes).max(rows * (deal.slots + 4) * 4);
    let all_bytes = |rows| dynamic_bytes(rows) + reserved_bytes(decoders, 32 * warps, deal.slots);
    while all_bytes(rows) > target.shared_bytes && rows > 8 {
        rows /= 2;
    }
    // A thread needs about this many registers: its sums, and the rest.
    let registers = rows / 2 + 80;
    let resident = (target.shared_bytes / all_bytes(rows)).min(65_536 / (32 * warps * registers));
    let resident = resident.clamp(1, MOST_RESIDENT);

    let blocks = problem.blocks(deal) * routing.tiles(op, rows);
    let may_split = routing == Routing::Unrouted && blocks <= Plan::COUNTERS;
    let parts =
        if may_split { (resident.min(SPLIT_WARPS / warps) * target.multiprocessors / blocks).max(1) } else { 1 };
    let chunks = op.depth().div_ceil(LARGEST_CHUNK);
    let chunks_each = chunks.div_ceil(parts).max(2);
    let shape = Shape {
        kernel: match by_warpgroups {
            true => concat!(include_str!("step_wgmma.cu"), include_str!("tiled.cu")),
            false => concat!(include_str!("step_mma.cu"), include_str!("tiled.cu")),
        },
        preamble: defines(&[
            ("RESIDENT", &resident),
            ("SLOTS", &deal.slots),
            ("SEGMENTS", &1),
            ("RING_BYTES", &ring_bytes),
        ]),
        sizes: vec![("steps", Arg::int(chunks_each * LARGEST_CHUNK / STEP))],
        threads: 32 * warps,
        copiers: 0,
        finishers: 0,
        rows,
        deal,
        depth_parts: chunks.div_ceil(chunks_each),
        input_alignment: 8,
        input_bytes: 0,
        shared_bytes: dynamic_bytes(rows),
    };
    (shape, SPAN)
}
