//! The shapes of the kernels for packed or routed weights, which stage them in shared memory.

use super::epilogue::Deal;
use super::has_tensor_cores;
use super::routing::{self, Routing};
use super::shape::{Problem, Shape};
use crate::kernels::packed::{Decoders, LARGEST_CHUNK, STEP, TILE};
use crate::kernels::sequence::{self, FRAGMENTS};
use crate::plan::{Plan, defines};

/// Shared memory that a block needs besides what is counted here: for the driver, reductions, a list of rows, and reads
/// of whole words past the last stage.
const RESERVED_BYTES: usize = 6 << 10;
const SLACK_BYTES: usize = 16;

pub fn shape(problem: &Problem, decoders: &Decoders) -> Shape {
    let Problem { op, dtype, routing, target, .. } = *problem;
    let tensor_cores = has_tensor_cores(dtype, target.arch);
    let has_many_rows = match routing {
        Routing::Unrouted => op.rows() > 8,
        Routing::Grouped => op.rows() >= 6 * routing::experts(op),
        Routing::ByToken { .. } | Routing::Scanned => false,
    };
    let mut shape = if tensor_cores && has_many_rows {
        tiled(problem, decoders)
    } else {
        streamed(problem, decoders, tensor_cores)
    };
    let hint = ["\"\"", "\".L2::128B\"", "\".L2::256B\""][1];
    shape.preamble += &defines(&[("TENSOR_CORES", &u8::from(tensor_cores)), ("COPY_HINT", &hint)]);
    shape.preamble += &(sequence::source(dtype, &[], &[FRAGMENTS]) + &decoders.source());
    shape.shared_bytes += SLACK_BYTES;
    shape
}

/// The shape for `streamed.cu`.
fn streamed(problem: &Problem, decoders: &Decoders, tensor_cores: bool) -> Shape {
    const MOST_SLOTS: usize = 256;
    let Problem { op, routing, target, .. } = *problem;
    let most_rows = if tensor_cores { 8 } else { 4 };
    let (rows, row_tiles) = match routing {
        Routing::Unrouted => (op.rows().next_power_of_two().min(most_rows), op.rows().div_ceil(most_rows)),
        Routing::ByToken { .. } => (1, routing.tiles(op, 1)),
        Routing::Scanned | Routing::Grouped => (most_rows, op.rows().min(routing::experts(op))),
    };
    let stage_bytes = decoders.largest(|decoder| decoder.stage_bytes);
    let mut warps = 8;
    while warps * stage_bytes > target.shared_bytes / 2 {
        warps /= 2;
    }
    let wanted_resident = if row_tiles > 8 { 2 } else { 2 };
    let wave = (wanted_resident * target.multiprocessors / row_tiles).max(1);
    let mut deal =
        problem.in_waves(wave, Deal { slots: MOST_SLOTS, together: TILE, width: if rows > 1 { 4 } else { 1 } });
    if row_tiles > 8 {
        deal.slots = deal.slots.min(128.max(problem.fewest_slots(deal)));
    }

    let (tiles, chunks) = (deal.slots / TILE, op.depth().div_ceil(decoders.largest(|decoder| decoder.chunk)));
    // Rows of sums that are 4 more than a multiple of 16 apart fall in different banks.
    let pitch = deal.slots + 4;
    let sums_bytes = |segments: usize| segments * rows * pitch * 4;
    let choices = (0..=warps.ilog2()).rev().map(|power| 1 << power);
    let fitting = choices
        .filter(|&segments| segments <= chunks && (segments == 1 || sums_bytes(segments) <= target.shared_bytes / 12));
    let segments =
        fitting.min_by_key(|&segments| tiles.div_ceil(warps / segments) * chunks.div_ceil(segments)).unwrap_or(1);

    let runs_prologue = op.prologue.is_some() && routing == Routing::Unrouted && op.rows() <= rows;
    let is_small = problem.input_bytes() <= (target.shared_bytes / 5).min(48 << 10);
    let input_bytes = if runs_prologue && is_small { problem.input_bytes() } else { 0 };
    let others = RESERVED_BYTES + decoders.shared_bytes(MOST_SLOTS) + input_bytes + sums_bytes(segments);
    let room = (target.shared_bytes / 2).saturating_sub(others) / warps;
    let ring_bytes = if target.arch < 80 { stage_bytes } else { room.min(9472).max(stage_bytes) / 16 * 16 };

    let widest = problem.epilogues.iter().map(|epilogue| deal.slots / epilogue.columns()).max().unwrap_or(0);
    let finishers = (rows * widest / deal.width).next_multiple_of(32);
    let prefetch_bytes = (128 << 10) * target.multiprocessors / (problem.blocks(deal) * row_tiles);
    Shape {
        kernel: include_str!("streamed.cu"),
        preamble: defines(&[
            ("RESIDENT", &2),
            ("SLOTS", &MOST_SLOTS),
            ("SEGMENTS", &segments),
            ("RING_BYTES", &ring_bytes),
            ("EARLY_RELEASE", &0),
        ]),
        sizes: vec![
            ("pitch", pitch),
            ("prefetched_lines", prefetch_bytes / decoders.largest(|decoder| decoder.line_bytes)),
        ],
        threads: 32 * warps,
        finishers: if finishers <= 64 { finishers } else { 0 },
        rows,
        deal,
        depth_parts: 1,
        input_alignment: 16 / problem.dtype.size(),
        input_bytes,
        shared_bytes: input_bytes + warps * ring_bytes + sums_bytes(segments),
    }
}

/// The shape for `tiled.cu`.
fn tiled(problem: &Problem, decoders: &Decoders) -> Shape {
    let Problem { op, routing, target, .. } = *problem;
    let usual_rows = if routing == Routing::Grouped { 3 * op.rows() / routing::experts(op) / 2 } else { op.rows() };
    let mut rows = usual_rows.next_power_of_two().clamp(8, 64);
    let tiles = if rows >= 64 { 1 } else { 1 };
    let ring_bytes = 2 * tiles * decoders.largest(|decoder| decoder.stage_bytes);
    let deal = |warps: usize| Deal { slots: warps * tiles * TILE, together: tiles * TILE, width: 8 };
    let bytes =
        |rows: usize, warps: usize| (2 * rows * STEP * 2 + warps * ring_bytes).max(rows * (deal(warps).slots + 4) * 4);
    let all_bytes =
        |rows: usize, warps: usize| bytes(rows, warps) + decoders.shared_bytes(deal(warps).slots) + (2 << 10);
    let mut warps = 8;
    while all_bytes(rows, warps) > target.shared_bytes && rows > 8 {
        if warps > 4 { warps /= 2 } else { rows /= 2 }
    }
    let by_registers = (65_536 / (32 * warps * (56 + tiles * (rows / 2 + 24)))).max(1);
    let resident = (target.shared_bytes / all_bytes(rows, warps)).clamp(1, by_registers.min(3));

    let blocks = problem.blocks(deal(warps)) * routing.tiles(op, rows);
    let chunks = op.depth().div_ceil(LARGEST_CHUNK);
    let may_split = routing == Routing::Unrouted && blocks <= Plan::COUNTERS;
    let wave = resident.min(2) * target.multiprocessors;
    let chunks_each = chunks.div_ceil(if may_split { (wave / blocks).max(1) } else { 1 }).max(2);
    Shape {
        kernel: include_str!("tiled.cu"),
        preamble: defines(&[
            ("RESIDENT", &resident),
            ("SLOTS", &deal(warps).slots),
            ("SEGMENTS", &1),
            ("TILES", &tiles),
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
        shared_bytes: bytes(rows, warps),
    }
}
