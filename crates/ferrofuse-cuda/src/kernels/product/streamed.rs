//! The shape of `streamed.cu`, the staged kernel for a few rows.

use super::epilogue::Deal;
use super::has_tensor_cores;
use super::routing::{self, Routing};
use super::shape::{Problem, Shape};
use super::staged::reserved_bytes;
use crate::kernels::packed::{Copying, Decoder, Decoders, LARGEST_CHUNK, STEP, Span, TILE};
use crate::plan::{Arg, defines};

/// The most columns of a block. Where their sums would crowd out the stages, it has half as many.
const MOST_SLOTS: usize = 512;
/// The weights that a warp has on their way, and the most stages of a ring.
const RING_BYTES: usize = 10 << 10;
const MOST_STAGES: usize = 8;
/// The bytes that the copy engine should get at once. Shorter runs leave it slower than the memory.
const RUN_BYTES: usize = 512;
/// Lines that are shorter than this come a whole tile at a time, if they lie together.
const SHORT_LINE_BYTES: usize = 1024;
/// The weights that each multiprocessor asks for while it waits for its inputs.
const PREFETCH_BYTES: usize = 64 << 10;
/// The most threads that a block has only for its epilogue.
const MOST_FINISHERS: usize = 64;
/// The largest input of several rows whose prologue each block runs for itself.
const PROLOGUE_BYTES: usize = 16 << 10;
/// The bytes that `digits.cu` takes for a chunk of a row.
const DIGITS_BYTES: usize = 640;
/// The most rows that it multiplies faster than `sums.cu`.
const DIGIT_ROWS: usize = 4;
/// The most rows of an average expert for which a block has room for only that many.
const FEW_ROWS_OF_EXPERT: usize = 2;
/// The most tiles of rows that one wave of blocks is shared out among.
const ONE_WAVE_ROW_TILES: usize = 8;

/// How a multiprocessor is shared out.
#[derive(Clone, Copy)]
struct Occupancy {
    /// The blocks of this launch that it takes at a time, and the blocks that it has room for.
    blocks: usize,
    resident: usize,
    /// The warps of a block that multiply.
    warps: usize,
}

/// What does not depend on that.
struct Work<'a> {
    problem: &'a Problem<'a>,
    decoders: &'a Decoders,
    /// The rows of a block, and about how many blocks with the same columns have any.
    rows: usize,
    row_tiles: usize,
}

/// The stages of one team of `segments` warps.
struct Ring {
    segments: usize,
    span: Span,
    stages: usize,
    /// The spans that the busiest team takes in all, and the chunks that one of its warps does.
    spans: usize,
    chunks: usize,
}

pub fn shape(problem: &Problem, decoders: &Decoders) -> (Shape, Span) {
    let Problem { op, dtype, routing, target, .. } = *problem;
    let most_rows = if has_tensor_cores(dtype, target.arch) { 8 } else { 4 };
    let (rows, row_tiles) = match routing {
        Routing::Unrouted => (op.rows().next_power_of_two().min(most_rows), op.rows().div_ceil(most_rows)),
        Routing::ByToken { .. } => (1, routing.tiles(op, 1)),
        Routing::Scanned | Routing::Grouped => {
            let experts = routing::experts(op);
            (if op.rows() <= FEW_ROWS_OF_EXPERT * experts { 4 } else { most_rows }, op.rows().min(experts))
        }
    };
    // The copy engine cannot fill the rest of a line's last chunk with zeros, which dense weights need.
    let needs_zeros = !op.depth().is_multiple_of(STEP) && op.weights.iter().any(|weight| weight.packing.is_none());
    let line_bytes = decoders.largest(Decoder::line_bytes) / decoders.largest(Decoder::planes);
    let lie_together = decoders.all.iter().all(Decoder::has_no_gaps)
        && problem.epilogues.iter().all(|epilogue| epilogue.has_runs_of(TILE));
    let ways = [
        (Copying::Tiles, target.arch >= 90 && !needs_zeros && line_bytes < SHORT_LINE_BYTES && lie_together),
        (Copying::Lines, target.arch >= 90 && !needs_zeros && line_bytes >= RUN_BYTES),
        (Copying::Pieces, true),
    ];

    // One block for each multiprocessor shares the tiles out best. A small one leaves room for the next kernel's.
    let blocks = if target.arch >= 90 && row_tiles <= ONE_WAVE_ROW_TILES { 1 } else { 2 };
    let first = Occupancy { blocks, resident: 2, warps: 8 };
    let alone = [16, 8, 4, 2, 1].map(|warps| Occupancy { blocks: 1, resident: 1, warps });
    let work = Work { problem, decoders, rows, row_tiles };
    let ways = ways.into_iter().filter_map(|(copying, suits)| suits.then_some(copying));
    let mut choices =
        [first].into_iter().chain(alone).flat_map(|occupancy| ways.clone().map(move |way| (occupancy, way)));
    choices
        .find_map(|(occupancy, way)| work.shape(occupancy, way))
        .expect("one warp and its stage fit beside the buffers")
}

impl Work<'_> {
    /// The shape, if its stages fit.
    fn shape(&self, occupancy: Occupancy, copying: Copying) -> Option<(Shape, Span)> {
        let (&Work { problem, decoders, rows, row_tiles }, Occupancy { blocks, resident, warps }) = (self, occupancy);
        let Problem { dtype, target, .. } = *problem;
        let wave = (blocks * target.multiprocessors / row_tiles).max(1);
        let width = if rows > 1 { 4 } else { 1 };
        let most_slots = if rows == 1 || resident == 1 && rows <= 4 { MOST_SLOTS } else { MOST_SLOTS / 2 };
        let most = Deal { slots: most_slots, together: TILE, width, in_runs: copying == Copying::Tiles };
        let deal = problem.in_waves(wave, most);
        let slots = deal.slots.next_power_of_two().max(128);

        let reserved_bytes = reserved_bytes(decoders, 32 * warps, slots);
        let [input_bytes, digits_bytes] = self.buffers(target.shared_bytes - reserved_bytes);
        let room = (target.shared_bytes / resident).checked_sub(reserved_bytes + input_bytes + digits_bytes)?;
        // Rows of sums that are 4 more than a multiple of 16 apart fall in different banks.
        let pitch = deal.slots + 4;
        let sums_bytes = |segments: usize| segments * rows * pitch * 4;
        let rings = (0..=warps.ilog2()).rev().map(|power| 1 << power).filter_map(|segments| {
            let spare = room.checked_sub(sums_bytes(segments))?;
            self.ring([warps, segments], deal.slots / TILE, copying, spare)
        });
        let ring = rings.min_by_key(|ring| ring.chunks)?;
        let is_small = ring.stages == ring.spans && problem.blocks(deal) <= wave;
        if blocks < resident && !is_small {
            return None;
        }

        let most_points = problem.epilogues.iter().map(|epilogue| deal.slots / epilogue.columns()).max().unwrap_or(0);
        let finishers = (rows * most_points / width).next_multiple_of(32);
        // A warp starts a copy about every 80 cycles, so a multiprocessor needs four.
        let copying_warps = match copying {
            Copying::Pieces => 0,
            Copying::Lines => {
                if blocks == 1 {
                    warps.min(4)
                } else {
                    2
                }
            }
            Copying::Tiles => 1,
        };
        let prefetch_bytes = PREFETCH_BYTES * target.multiprocessors / (problem.blocks(deal) * row_tiles);
        let stage_bytes = decoders.largest(|decoder| decoder.stage_bytes(ring.span));
        let rings_bytes = warps / ring.segments * ring.stages * stage_bytes;
        let shape = Shape {
            kernel: concat!(include_str!("sums.cu"), include_str!("digits.cu"), include_str!("streamed.cu")),
            preamble: defines(&[
                ("RESIDENT", &resident),
                ("SLOTS", &slots),
                ("SEGMENTS", &ring.segments),
                ("RING_STAGES", &ring.stages),
                ("RING_STAGE_BYTES", &stage_bytes),
                ("DIGITS_BYTES", &digits_bytes),
            ]),
            sizes: vec![
                ("pitch", Arg::int(pitch)),
                (
                    "prefetched_lines",
                    Arg::Prefetch(
                        problem.op.weights[0].matrix.param,
                        prefetch_bytes / decoders.largest(Decoder::line_bytes),
                    ),
                ),
            ],
            threads: 32 * warps,
            copiers: 32 * copying_warps,
            finishers: if finishers <= MOST_FINISHERS.max(32 * copying_warps) { finishers } else { 0 },
            rows,
            deal,
            depth_parts: 1,
            input_alignment: 16 / dtype.size(),
            input_bytes,
            shared_bytes: input_bytes + digits_bytes + rings_bytes + sums_bytes(ring.segments),
        };
        Some((shape, ring.span))
    }

    /// The bytes for the result of the prologue and for the digits of the input. Each is 0 past its share of the room.
    fn buffers(&self, room: usize) -> [usize; 2] {
        let Problem { op, dtype, routing, .. } = *self.problem;
        let most_input_bytes = if self.rows == 1 { room / 5 } else { PROLOGUE_BYTES.min(room / 5) };
        let runs_prologue = op.prologue.is_some() && routing == Routing::Unrouted && op.rows() <= self.rows;
        let input_bytes = self.problem.input_bytes();
        let digits_bytes = self.rows * routing.fan() * op.depth().div_ceil(LARGEST_CHUNK) * DIGITS_BYTES;
        let has_digits =
            self.rows <= DIGIT_ROWS && dtype.is_half() && self.decoders.all.iter().any(|decoder| decoder.has_integers);
        [
            if runs_prologue && input_bytes <= most_input_bytes { input_bytes } else { 0 },
            if has_digits && digits_bytes <= room / 3 { digits_bytes } else { 0 },
        ]
    }

    /// The ring of a team, if all teams' fit in `spare` bytes with two stages, or with all that they need.
    fn ring(&self, [warps, segments]: [usize; 2], tiles: usize, copying: Copying, spare: usize) -> Option<Ring> {
        let Work { problem, decoders, .. } = *self;
        let chunks = problem.op.depth().div_ceil(decoders.largest(|decoder| decoder.chunk));
        let (teams, all_rounds) = (warps / segments, chunks.div_ceil(segments));
        // Each warp takes some rounds of chunks from a stage.
        let rounds = match copying {
            Copying::Pieces => 1..=1,
            Copying::Lines => {
                let run_bytes = segments * decoders.largest(Decoder::chunk_bytes) / decoders.largest(Decoder::planes);
                1..=RUN_BYTES.div_ceil(run_bytes).min(all_rounds)
            }
            Copying::Tiles => {
                let all = decoders.largest(|decoder| problem.op.depth().div_ceil(decoder.chunk)).div_ceil(segments);
                all..=all
            }
        };
        rounds.rev().find_map(|rounds| {
            let span = Span { chunks: segments * rounds, copying };
            let spans = chunks.div_ceil(span.chunks) * tiles.div_ceil(teams);
            // Before sm_80 copies are not asynchronous, so further stages would gain nothing.
            let most = if problem.target.arch < 80 || warps == 1 { 1 } else { MOST_STAGES.min(spans) };
            let stage_bytes = decoders.largest(|decoder| decoder.stage_bytes(span));
            let wanted = (segments * RING_BYTES / stage_bytes).max(2).min(most);
            let stages = wanted.min(spare / teams / stage_bytes);
            let chunks = all_rounds * tiles.div_ceil(teams);
            (stages >= most.min(2)).then_some(Ring { segments, span, stages, spans, chunks })
        })
    }
}
