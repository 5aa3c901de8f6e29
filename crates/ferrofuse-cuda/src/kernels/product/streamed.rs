//! The configuration of `streamed.cu`, the staged kernel for a few rows.

use ferrofuse_ir::Weight;

use super::config::{Config, Problem};
use super::epilogue::Partition;
use super::has_tensor_cores;
use super::routing::{self, Routing};
use super::staged::reserved_bytes;
use crate::kernels::packed::{CACHE_LINE, CopyMethod, Decoder, Decoders, Grids, LARGEST_CHUNK, STEP, Span, TILE};
use crate::plan::{Arg, defines};

/// The most columns of a block. Where their sums would crowd out the stages, it has half as many.
const MAX_CHANNELS: usize = 512;
/// The weights that a warp has in flight, and the most stages of a ring.
const RING_BYTES: usize = 10 << 10;
const MAX_STAGES: usize = 8;
/// The bytes that one TMA load should have. Shorter ones do not reach the memory's bandwidth.
const TMA_LOAD_BYTES: usize = 512;
/// Lines that are shorter than this are loaded a whole tile at a time, if they are contiguous.
const SHORT_LINE_BYTES: usize = 1024;
/// The weights that each multiprocessor prefetches into L2 before `pdl_wait`.
const PREFETCH_BYTES: usize = 64 << 10;
/// The most threads that a block has only for its epilogue.
const MAX_EPILOGUE_THREADS: usize = 64;
/// The largest input of several rows whose prologue each block runs for itself.
const PROLOGUE_BYTES: usize = 16 << 10;
/// The bytes that `digits.cu` takes for a chunk of a row.
const DIGITS_BYTES: usize = 640;
/// The most rows that it multiplies faster than `sums.cu`.
const DIGIT_ROWS: usize = 4;
/// Up to this mean number of rows for each expert, a block has room for 4 rows only.
const FEW_ROWS_OF_EXPERT: usize = 2;
/// The most tiles of rows that one wave of blocks is divided among.
const ONE_WAVE_ROW_TILES: usize = 8;

/// A block of one tile of rows keeps to half of the warps only if each takes at most so many chunks, and its prologue
/// gives fewer bytes than this.
const SMALL_CHUNKS: usize = 2;
const SMALL_PROLOGUE_BYTES: usize = 8 << 10;
/// The shared memory that the stages and buffers need for speed. Copies of the grids get the rest.
const WORKING_BYTES: usize = 128 << 10;

/// How blocks occupy a multiprocessor.
#[derive(Clone, Copy)]
struct Occupancy {
    /// The blocks of this launch that it takes at a time, and the blocks that it has room for.
    blocks: usize,
    resident: usize,
    /// The warps of a block that multiply.
    warps: usize,
    /// The shared memory of a block that copies of the grids may take.
    grids_room: usize,
}

/// The sizes that do not depend on the occupancy.
struct Work<'a> {
    problem: &'a Problem<'a>,
    decoders: &'a Decoders,
    /// The rows of a block, and about how many blocks with the same columns have any.
    rows: usize,
    row_tiles: usize,
}

/// The stages of one thread group of `k_slices` warps.
struct Ring {
    k_slices: usize,
    span: Span,
    stages: usize,
    /// The spans that the busiest thread group takes in all, and the chunks that one of its warps does.
    spans: usize,
    chunks: usize,
}

pub fn config(problem: &Problem, decoders: &Decoders) -> (Config, Span, Grids) {
    let Problem { op, dtype, routing, target, .. } = *problem;
    let max_rows = if has_tensor_cores(dtype, target.arch) { 8 } else { 4 };
    let (rows, row_tiles) = match routing {
        Routing::Unrouted => (op.rows().next_power_of_two().min(max_rows), op.rows().div_ceil(max_rows)),
        Routing::ByToken { .. } => (1, routing.tiles(op, 1)),
        Routing::Scanned | Routing::Grouped => {
            let experts = routing::experts(op);
            (if op.rows() <= FEW_ROWS_OF_EXPERT * experts { 4 } else { max_rows }, op.rows().min(experts))
        }
    };
    // TMA cannot fill the rest of a line's last chunk with zeros, which dense weights need.
    let needs_zeros = !op.depth().is_multiple_of(STEP) && op.weights.iter().any(|weight| weight.packing.is_none());
    let line_bytes = decoders.largest(Decoder::line_bytes) / decoders.largest(Decoder::planes);
    let are_contiguous = decoders.all.iter().all(Decoder::is_contiguous)
        && problem.epilogues.iter().all(|epilogue| epilogue.has_runs_of(TILE));
    let methods = [
        (CopyMethod::TmaTile, target.arch >= 90 && !needs_zeros && line_bytes < SHORT_LINE_BYTES && are_contiguous),
        (CopyMethod::TmaLines, target.arch >= 90 && !needs_zeros && line_bytes >= TMA_LOAD_BYTES),
        (CopyMethod::CpAsync, true),
    ];

    // One block for each multiprocessor balances the tiles best. A small one leaves room for the next kernel's, which
    // PDL starts early.
    let blocks = if target.arch >= 90 && row_tiles <= ONE_WAVE_ROW_TILES { 1 } else { 2 };
    let small = Occupancy { blocks, resident: 2, warps: 8, grids_room: 0 };
    let alone = [16, 8, 4, 2, 1].map(|warps| Occupancy { blocks: 1, resident: 1, warps, grids_room: 0 });
    let grids_room = target.shared_bytes.saturating_sub(WORKING_BYTES);
    let has_copies = routing == Routing::Unrouted && decoders.grids(grids_room).bytes() > decoders.grids(0).bytes();
    let with_copies = has_copies.then_some(Occupancy { grids_room, ..alone[0] });
    let work = Work { problem, decoders, rows, row_tiles };
    let methods = methods.into_iter().filter_map(|(copy_method, suits)| suits.then_some(copy_method));
    let mut choices = with_copies
        .into_iter()
        .chain([small])
        .chain(alone)
        .flat_map(|occupancy| methods.clone().map(move |method| (occupancy, method)));
    choices
        .find_map(|(occupancy, method)| work.config(occupancy, method))
        .expect("one warp and its stage fit with the buffers")
}

impl Work<'_> {
    /// The configuration, if its stages fit.
    fn config(&self, occupancy: Occupancy, copy_method: CopyMethod) -> Option<(Config, Span, Grids)> {
        let (&Work { problem, decoders, rows, row_tiles }, Occupancy { blocks, resident, warps, .. }) =
            (self, occupancy);
        let Problem { dtype, target, .. } = *problem;
        let wave = (blocks * target.multiprocessors / row_tiles).max(1);
        let width = if rows > 1 { 4 } else { 1 };
        let max_channels = if rows == 1 || resident == 1 && rows <= 4 { MAX_CHANNELS } else { MAX_CHANNELS / 2 };
        let most =
            Partition { channels: max_channels, together: TILE, width, in_runs: copy_method == CopyMethod::TmaTile };
        let partition = problem.in_waves(wave, most);
        let channels = partition.channels.next_power_of_two().max(128);

        let (grids, reserved) = (decoders.grids(occupancy.grids_room), |grids: &Grids| {
            reserved_bytes(decoders, grids, 32 * warps, channels)
        });
        let [input_bytes, digits_bytes] = self.buffers(target.shared_bytes - reserved(&decoders.grids(0)));
        let room = (target.shared_bytes / resident).checked_sub(reserved(&grids) + input_bytes + digits_bytes)?;
        // A pitch of 4 more than a multiple of 16 avoids bank conflicts.
        let pitch = partition.channels + 4;
        let sums_bytes = |k_slices: usize| k_slices * rows * pitch * 4;
        let rings = (0..=warps.ilog2()).rev().map(|power| 1 << power).filter_map(|k_slices| {
            let spare = room.checked_sub(sums_bytes(k_slices))?;
            self.ring([warps, k_slices], partition.channels / TILE, copy_method, spare)
        });
        let ring = rings.min_by_key(|ring| ring.chunks)?;
        let is_quick = (ring.chunks <= SMALL_CHUNKS || row_tiles > 1) && input_bytes < SMALL_PROLOGUE_BYTES;
        let is_small = is_quick && ring.stages == ring.spans && problem.blocks(partition) <= wave;
        if blocks < resident && !is_small {
            return None;
        }

        let max_points =
            problem.epilogues.iter().map(|epilogue| partition.channels / epilogue.columns()).max().unwrap_or(0);
        let epilogue_threads = (rows * max_points / width).next_multiple_of(32);
        // A producer warp issues a TMA load about every 80 cycles, so a multiprocessor needs four.
        let producer_warps = match copy_method {
            CopyMethod::CpAsync => 0,
            CopyMethod::TmaLines if blocks == 1 => warps.min(4),
            CopyMethod::TmaLines => 2,
            CopyMethod::TmaTile => 1,
        };
        let prefetch_bytes = PREFETCH_BYTES * target.multiprocessors / (problem.blocks(partition) * row_tiles);
        let stage_bytes = decoders.largest(|decoder| decoder.stage_bytes(ring.span));
        let rings_bytes = warps / ring.k_slices * ring.stages * stage_bytes;
        let weights = problem.op.weights.iter().flat_map(Weight::tensors);
        let config = Config {
            kernel: concat!(include_str!("sums.cu"), include_str!("digits.cu"), include_str!("streamed.cu")),
            preamble: defines(&[
                ("BLOCKS_PER_SM", &resident),
                ("CHANNELS", &channels),
                ("K_SLICES", &ring.k_slices),
                ("RING_STAGES", &ring.stages),
                ("RING_STAGE_BYTES", &stage_bytes),
                ("DIGITS_BYTES", &digits_bytes),
            ]),
            sizes: vec![
                ("pitch", Arg::int(pitch)),
                ("weights_are_constant", Arg::AreConstant(weights.map(|tensor| tensor.param).collect())),
                (
                    "prefetched_lines",
                    Arg::Prefetch(
                        problem.op.weights[0].matrix.param,
                        prefetch_bytes / decoders.largest(Decoder::line_bytes),
                    ),
                ),
            ],
            threads: 32 * warps,
            producer_threads: 32 * producer_warps,
            epilogue_threads: if epilogue_threads <= MAX_EPILOGUE_THREADS.max(32 * producer_warps) {
                epilogue_threads
            } else {
                0
            },
            rows,
            partition,
            k_splits: 1,
            input_alignment: 16 / dtype.size(),
            input_bytes,
            shared_bytes: input_bytes + digits_bytes + rings_bytes + sums_bytes(ring.k_slices),
        };
        Some((config, ring.span, grids))
    }

    /// The bytes for the result of the prologue and for the digits of the input. Each is 0 past its share of the room.
    fn buffers(&self, room: usize) -> [usize; 2] {
        let Problem { op, dtype, routing, .. } = *self.problem;
        let max_input_bytes = if self.rows == 1 { room / 5 } else { PROLOGUE_BYTES.min(room / 5) };
        let runs_prologue = op.prologue.is_some() && routing == Routing::Unrouted && op.rows() <= self.rows;
        let input_bytes = self.problem.input_bytes().next_multiple_of(CACHE_LINE);
        let digits_bytes = self.rows * routing.summed_experts() * op.depth().div_ceil(LARGEST_CHUNK) * DIGITS_BYTES;
        let has_digits =
            self.rows <= DIGIT_ROWS && dtype.is_half() && self.decoders.all.iter().any(|decoder| decoder.has_integers);
        [
            if runs_prologue && input_bytes <= max_input_bytes { input_bytes } else { 0 },
            if has_digits && digits_bytes <= room / 3 { digits_bytes } else { 0 },
        ]
    }

    /// The ring of a thread group, if the rings of all groups fit in `spare` bytes with two stages, or with all that
    /// they need.
    fn ring(&self, [warps, k_slices]: [usize; 2], tiles: usize, copy_method: CopyMethod, spare: usize) -> Option<Ring> {
        let Work { problem, decoders, .. } = *self;
        let chunks = problem.op.depth().div_ceil(decoders.largest(|decoder| decoder.chunk));
        let (thread_groups, all_rounds) = (warps / k_slices, chunks.div_ceil(k_slices));
        // Each warp takes some rounds of chunks from a stage.
        let rounds = match copy_method {
            CopyMethod::CpAsync => 1..=1,
            CopyMethod::TmaLines => {
                let run_bytes = k_slices * decoders.largest(Decoder::chunk_bytes) / decoders.largest(Decoder::planes);
                1..=TMA_LOAD_BYTES.div_ceil(run_bytes).min(all_rounds)
            }
            CopyMethod::TmaTile => {
                let all = decoders.largest(|decoder| problem.op.depth().div_ceil(decoder.chunk)).div_ceil(k_slices);
                all..=all
            }
        };
        rounds.rev().find_map(|rounds| {
            let span = Span { chunks: k_slices * rounds, copy_method };
            let spans = chunks.div_ceil(span.chunks) * tiles.div_ceil(thread_groups);
            // Before sm_80 copies are not asynchronous, so further stages would gain nothing.
            let most = if problem.target.arch < 80 || warps == 1 { 1 } else { MAX_STAGES.min(spans) };
            let stage_bytes = decoders.largest(|decoder| decoder.stage_bytes(span));
            let wanted = (k_slices * RING_BYTES / stage_bytes).max(2).min(most);
            let stages = wanted.min(spare / thread_groups / stage_bytes);
            let chunks = all_rounds * tiles.div_ceil(thread_groups);
            (stages >= most.min(2)).then_some(Ring { k_slices, span, stages, spans, chunks })
        })
    }
}
