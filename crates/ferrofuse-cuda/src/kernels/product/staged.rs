//! The shapes of the kernels for packed or routed weights, which stage them in shared memory.

use super::epilogue::Deal;
use super::has_tensor_cores;
use super::routing::{self, Routing};
use super::shape::{Problem, Shape};
use crate::kernels::packed::{Decoder, Decoders, LARGEST_CHUNK, STEP, TILE};
use crate::kernels::sequence::{self, FRAGMENTS, HOPPER};
use crate::plan::{Plan, defines};

/// Static shared memory besides the decoders' own: for the driver, a prologue's reductions and a list of rows.
const RESERVED_BYTES: usize = 4 << 10;
/// Decoders read whole words, and so a little past the last stage.
const SLACK_BYTES: usize = 16;

/// The most rows that `streamed.cu` takes without a routing: those of one tensor-core instruction.
const STREAMED_ROWS: usize = 8;
/// The rows of an average expert from which `tiled.cu` takes over.
const TILED_ROWS_OF_EXPERT: usize = 6;

const STREAMED_WARPS: usize = 8;
/// The blocks of `streamed.cu` that share a multiprocessor, and the most columns of each.
const STREAMED_RESIDENT: usize = 2;
const STREAMED_SLOTS: usize = 256;
/// The weights that a team has on their way for each of its warps, and the most stages that they take.
const RING_BYTES: usize = 7168;
const MOST_STAGES: usize = 8;
/// The bytes of a line that the copy engine should get at once. Shorter runs leave it slower than the memory.
const RUN_BYTES: usize = 512;
/// The weights that each multiprocessor asks for while it waits for its inputs.
const PREFETCH_BYTES: usize = 64 << 10;
/// The most threads that a block has only for its epilogue.
const MOST_FINISHERS: usize = 64;

const TILED_WARPS: usize = 8;
/// The most rows of a block of `tiled.cu`, and the tiles of weights that each of its warps takes.
const TILED_ROWS: usize = 64;
const TILES_OF_WARP: usize = 1;
/// The chunks of its stages, if the copy engine fills them.
const TILED_SPAN: usize = 2;
/// The blocks for each multiprocessor that splitting the depth aims at.
const SPLIT_RESIDENT: usize = 2;

pub fn shape(problem: &Problem, decoders: &Decoders) -> Shape {
    let Problem { op, dtype, routing, target, .. } = *problem;
    let tensor_cores = has_tensor_cores(dtype, target.arch);
    let has_many_rows = match routing {
        Routing::Unrouted => op.rows() > STREAMED_ROWS,
        Routing::Grouped => op.rows() >= TILED_ROWS_OF_EXPERT * routing::experts(op),
        Routing::ByToken { .. } | Routing::Scanned => false,
    };
    // The copy engine cannot fill the rest of a line's last chunk with zeros, which dense weights need.
    let needs_zeros = !op.depth().is_multiple_of(STEP) && op.weights.iter().any(|weight| weight.packing.is_none());
    let bulk = target.arch >= 90 && !needs_zeros;
    let (mut shape, span) = if tensor_cores && has_many_rows {
        tiled(problem, decoders, bulk)
    } else {
        streamed(problem, decoders, tensor_cores, bulk)
    };
    shape.preamble += &defines(&[("TENSOR_CORES", &u8::from(tensor_cores)), ("BULK", &u8::from(bulk))]);
    shape.preamble += &sequence::source(dtype, &[], &[FRAGMENTS, if bulk { HOPPER } else { "" }]);
    shape.preamble += &decoders.source(span);
    shape.shared_bytes += SLACK_BYTES;
    shape
}

/// The shape for `streamed.cu`, and the chunks of a stage.
fn streamed(problem: &Problem, decoders: &Decoders, tensor_cores: bool, bulk: bool) -> (Shape, usize) {
    let Problem { op, routing, target, .. } = *problem;
    let most_rows = if tensor_cores { 8 } else { 4 };
    // The rows of a block, and about how many blocks with the same columns have any.
    let (rows, row_tiles) = match routing {
        Routing::Unrouted => (op.rows().next_power_of_two().min(most_rows), op.rows().div_ceil(most_rows)),
        Routing::ByToken { .. } => (1, routing.tiles(op, 1)),
        Routing::Scanned | Routing::Grouped => (most_rows, op.rows().min(routing::experts(op))),
    };
    let wave = (STREAMED_RESIDENT * target.multiprocessors / row_tiles).max(1);
    let width = if rows > 1 { 4 } else { 1 };
    let deal = problem.in_waves(wave, Deal { slots: STREAMED_SLOTS, together: TILE, width });

    // The input and the sums take at most their shares of the memory, and each warp at least a stage of the rest.
    let room = target.shared_bytes - RESERVED_BYTES - decoders.shared_bytes(STREAMED_SLOTS);
    let (stage_bytes, mut warps) = (|span| decoders.largest(|decoder| decoder.stage_bytes(span)), STREAMED_WARPS);
    while warps > 1 && warps * stage_bytes(1) > room / 2 {
        warps /= 2;
    }
    let runs_prologue = op.prologue.is_some() && routing == Routing::Unrouted && op.rows() <= rows;
    let input_bytes = if runs_prologue && problem.input_bytes() <= room / 5 { problem.input_bytes() } else { 0 };
    // Rows of sums that are 4 more than a multiple of 16 apart fall in different banks.
    let pitch = deal.slots + 4;
    let segment_bytes = rows * pitch * 4;
    let chunks = op.depth().div_ceil(decoders.largest(|decoder| decoder.chunk));
    let segments = segments(warps, [deal.slots / TILE, chunks], room / 11 / segment_bytes);
    let taken = target.shared_bytes - room + input_bytes + segments * segment_bytes;
    let teams = warps / segments;
    let spare = ((target.shared_bytes / STREAMED_RESIDENT).saturating_sub(taken) / teams).min(segments * RING_BYTES);
    // Each warp takes some rounds of chunks from a stage. Two stages must fit, unless one holds all of a team's work.
    let wanted = if bulk { RUN_BYTES.div_ceil(segments * decoders.largest(Decoder::chunk_bytes)) } else { 1 };
    let stages = |span| (chunks.div_ceil(span) * (deal.slots / TILE).div_ceil(teams)).min(2);
    let mut spans = (1..=wanted.min(chunks.div_ceil(segments))).rev().map(|rounds| segments * rounds);
    let span = spans.find(|&span| stages(span) * stage_bytes(span) <= spare).unwrap_or(segments);
    // Before sm_80 copies are not asynchronous, so further stages would gain nothing.
    let ring_bytes =
        stage_bytes(span) * if target.arch < 80 { 1 } else { (spare / stage_bytes(span)).clamp(1, MOST_STAGES) };

    let most_points = problem.epilogues.iter().map(|epilogue| deal.slots / epilogue.columns()).max().unwrap_or(0);
    let finishers = (rows * most_points / width).next_multiple_of(32);
    let prefetch_bytes = PREFETCH_BYTES * target.multiprocessors / (problem.blocks(deal) * row_tiles);
    let prefetched_lines = prefetch_bytes / decoders.largest(Decoder::line_bytes);
    let shape = Shape {
        kernel: include_str!("streamed.cu"),
        preamble: defines(&[
            ("RESIDENT", &STREAMED_RESIDENT),
            ("SLOTS", &STREAMED_SLOTS),
            ("SEGMENTS", &segments),
            ("RING_BYTES", &ring_bytes),
            ("MOST_STAGES", &MOST_STAGES),
        ]),
        sizes: vec![("pitch", pitch), ("prefetched_lines", prefetched_lines)],
        threads: 32 * warps,
        finishers: if finishers <= MOST_FINISHERS { finishers } else { 0 },
        rows,
        deal,
        depth_parts: 1,
        input_alignment: 16 / problem.dtype.size(),
        input_bytes,
        shared_bytes: input_bytes + teams * ring_bytes + segments * segment_bytes,
    };
    (shape, span)
}

/// How many of a block's warps share a tile, up to `most`, so that the busiest has the fewest chunks.
fn segments(warps: usize, [tiles, chunks]: [usize; 2], most: usize) -> usize {
    let choices = (0..=warps.min(chunks).min(most).max(1).ilog2()).rev().map(|power| 1 << power);
    choices.min_by_key(|&segments| tiles.div_ceil(warps / segments) * chunks.div_ceil(segments)).unwrap_or(1)
}

/// The shape for `tiled.cu`, and the chunks of a stage.
fn tiled(problem: &Problem, decoders: &Decoders, bulk: bool) -> (Shape, usize) {
    let Problem { op, routing, target, .. } = *problem;
    let span = if bulk { TILED_SPAN } else { 1 };
    let ring_bytes = 2 * TILES_OF_WARP * decoders.largest(|decoder| decoder.stage_bytes(span));
    let deal = |warps: usize| Deal { slots: warps * TILES_OF_WARP * TILE, together: TILES_OF_WARP * TILE, width: 8 };
    // The sums take the place of the stages.
    let dynamic_bytes =
        |rows: usize, warps: usize| (2 * rows * STEP * 2 + warps * ring_bytes).max(rows * (deal(warps).slots + 4) * 4);
    let all_bytes = |rows: usize, warps: usize| {
        dynamic_bytes(rows, warps) + decoders.shared_bytes(deal(warps).slots) + RESERVED_BYTES
    };

    let usual_rows = if routing == Routing::Grouped { 3 * op.rows() / routing::experts(op) / 2 } else { op.rows() };
    let (mut rows, mut warps) = (usual_rows.next_power_of_two().clamp(8, TILED_ROWS), TILED_WARPS);
    let fits = |rows, warps| all_bytes(rows, warps) <= target.shared_bytes;
    while !fits(rows, warps) && warps > 4 {
        warps /= 2;
    }
    while !fits(rows, warps) && rows > 8 {
        rows /= 2;
    }
    // A thread needs about this many registers: its sums, its decoded weights, and the rest.
    let registers = TILES_OF_WARP * (rows / 2 + 24) + 56;
    let resident = (target.shared_bytes / all_bytes(rows, warps)).min(65_536 / (32 * warps * registers)).clamp(1, 3);

    let blocks = problem.blocks(deal(warps)) * routing.tiles(op, rows);
    let may_split = routing == Routing::Unrouted && blocks <= Plan::COUNTERS;
    let parts = if may_split { (resident.min(SPLIT_RESIDENT) * target.multiprocessors / blocks).max(1) } else { 1 };
    let chunks = op.depth().div_ceil(LARGEST_CHUNK);
    let chunks_each = chunks.div_ceil(parts).max(2);
    let shape = Shape {
        kernel: include_str!("tiled.cu"),
        preamble: defines(&[
            ("RESIDENT", &resident),
            ("SLOTS", &deal(warps).slots),
            ("SEGMENTS", &1),
            ("TILES", &TILES_OF_WARP),
            ("RING_BYTES", &ring_bytes),
        ]),
        sizes: vec![("steps", chunks_each * LARGEST_CHUNK / STEP)],
        threads: 32 * warps,
        finishers: 0,
        rows,
        deal: deal(warps),
        depth_parts: chunks.div_ceil(chunks_each),
        input_alignment: 8,
        input_bytes: 0,
        shared_bytes: dynamic_bytes(rows, warps),
    };
    (shape, span)
}
