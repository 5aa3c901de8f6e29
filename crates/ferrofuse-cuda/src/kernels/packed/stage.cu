// Brings SPAN chunks of a tile of 16 lines of weights into a stage in shared memory, as they are stored.
//
// Copies start at a multiple of COPY_ALIGNMENT, so a span keeps its misalignment (its skew) in its window of the stage.
// With USE_TMA, each line is one bulk load. The alternative, `cp.async`, makes several times as many requests of the L2
// cache, because lines are staggered over the banks, and that limits a card with memory as fast as Hopper's. With
// WHOLE_TILES too, the span is all of a line and the lines are contiguous, so one load takes a tile's whole plane.

constexpr int TILE = 16;
// The threads that issue the TMA loads of a stage.
constexpr int TMA_ISSUERS = WHOLE_TILES ? 1 : TILE;

// The shuffle tells the compiler that all lanes have the same number.
DEVICE int uniform_warp() { return __shfl_sync(ALL_LANES, warp_index(), 0); }

// The same value, which the compiler must now keep in a register instead of computing it again in each round of a loop.
template <class V> DEVICE V keep_in_register(V value) { return __shfl_sync(ALL_LANES, value, lane_index()); }
template <class V> DEVICE V* keep_in_register(V* pointer) { return (V*)keep_in_register((u64)pointer); }

// The start of a line in each plane, and the number of its format.
struct Source {
    const u8* planes[PLANES];
    int format;
};

// The mbarrier of a stage. `cp.async` needs none, since it is awaited by commit groups.
#if USE_TMA
typedef MBarrier StageBarrier;
#else
struct StageBarrier {
    DEVICE void init(u32) {}
    DEVICE void wait(u32) {}
};
#endif

// The set with this NUMBER of COUNT barriers, each for so many threads. The block must synchronise before their first
// use.
template <int NUMBER, int COUNT> DEVICE StageBarrier* make_stage_barriers(int threads) {
    __shared__ StageBarrier arrivals[COUNT];
    if (threadIdx.x < COUNT) arrivals[threadIdx.x].init(threads);
#if USE_TMA
    fence_proxy_async();
#endif
    return arrivals;
}

// Starts to copy the first `bytes` of 16 to an address in shared memory, and fills the rest with zeros.
DEVICE void copy_piece(u32 to, const u8* from, int bytes) {
#if ARCH >= 80
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
#else
    Words words = bytes > 0 ? bitcast<Words>(__ldcs((const uint4*)from)) : Words{};
    EACH(4, 1) words.at[i] &= __funnelshift_lc(~0u, 0, max(8 * bytes - 32 * i, 0));
    *(Words*)__cvta_shared_to_generic(to) = words;
#endif
}

// A plane whose lines have LINE_BYTES, of which a chunk needs BYTES. Chunks start at multiples of ALIGNMENT, and a span
// lies at START in a line of a stage. A span is named by its first chunk.
template <int NUMBER, int START, int BYTES, int LINE_BYTES, int ALIGNMENT> struct Plane {
    // Where one chunk's bytes are all of them, as for a scale of the whole line, each span takes them again.
    static constexpr int ADVANCE = LINE_BYTES > BYTES ? BYTES : 0, SPAN_BYTES = BYTES + (SPAN - 1) * ADVANCE;
    static constexpr int PIECES = divide_up(SPAN_BYTES + 16 - ALIGNMENT, 16);

    static DEVICE int skew(const Source& source, int span) {
        return ALIGNMENT == COPY_ALIGNMENT ? 0 : (u32)(u64)(source.planes[NUMBER] + span * ADVANCE) % COPY_ALIGNMENT;
    }
    static DEVICE const u8* window(const Source& source, int span) {
        return source.planes[NUMBER] + (span * ADVANCE - skew(source, span));
    }
    // From the start of the window to the end of the line.
    static DEVICE int left(const Source& source, int span) { return skew(source, span) + LINE_BYTES - span * ADVANCE; }

    // From the window of a tile's first line to another. Those that pad the tile repeat its last.
    static DEVICE u32 distance(const Source* tile, int line) {
        return (u32)(u64)tile[line].planes[NUMBER] - (u32)(u64)window(*tile, 0);
    }

#if USE_TMA
    static DEVICE u32 run_bytes(const Source* from, int span) {
        const u32 bytes = WHOLE_TILES ? distance(from, TILE - 1) + LINE_BYTES
                                      : min(skew(*from, span) + SPAN_BYTES, left(*from, span));
        return (bytes + 15) & ~15;
    }
    static DEVICE void copy(u32 line, const Source* from, int span, MBarrier& done) {
        tma_load_bulk(line + START, window(*from, span), run_bytes(from, span), done);
    }
#else
    template <int LOADERS, int PITCH> static DEVICE void copy(u32 stage, const Source* tile, int span, u32 loader) {
        EACH(divide_up(TILE * PIECES, LOADERS), 1) {
            const u32 piece = i * LOADERS + loader, line = piece / PIECES, own = 16 * (piece % PIECES);
            if (TILE * PIECES % LOADERS != 0 && line >= TILE) break;
            // Past its end a line reads as zeros.
            const bool is_inside = ALIGNMENT == 16 && LINE_BYTES % SPAN_BYTES == 0;
            const int bytes = is_inside ? 16 : clamp(left(tile[line], span) - (int)own, 0, 16);
            copy_piece(stage + line * PITCH + START + own, window(tile[line], span) + own, bytes);
        }
    }
#endif

    template <int PITCH>
    static DEVICE void find(Line& line, const u8* stage, const Source* tile, int number, int span, int within) {
        const u32 start = WHOLE_TILES ? distance(tile, number) : number * PITCH + skew(tile[number], span);
        line.planes[NUMBER] = stage + START + start + within * ADVANCE;
    }

    static DEVICE bool follows(const Source& line, const Source& before) {
        return line.planes[NUMBER] == before.planes[NUMBER] + LINE_BYTES;
    }
    static DEVICE void prefetch_lines(const Source& first, int count) {
        prefetch(first.planes[NUMBER], count * LINE_BYTES);
    }
};

// A decoder and the planes that it reads. A chunk has CHUNK numbers, and a stage so many bytes.
template <class Decoder, int CHUNK_, int STAGE_BYTES_, class... Planes> struct Staging : Decoder {
    static constexpr int CHUNK = CHUNK_, CHUNKS = (DEPTH + CHUNK - 1) / CHUNK, STEPS = CHUNK / STEP;
    static constexpr int STAGE_BYTES = STAGE_BYTES_, PITCH = STAGE_BYTES / TILE;

    // WARPS neighbouring warps start to fill a stage.
    template <int WARPS> static DEVICE void copy(u8* stage, const Source* tile, int span, StageBarrier& barrier) {
#if USE_TMA
        constexpr int LINES = TMA_ISSUERS / WARPS;
        if (lane_index() >= LINES) return;
        const int line = warp_index() % WARPS * LINES + lane_index();
        barrier.arrive_expect_tx((Planes::run_bytes(tile + line, span) + ...));
        (Planes::copy(shared_address(stage) + line * PITCH, tile + line, span, barrier), ...);
#else
        (Planes::template copy<32 * WARPS, PITCH>(shared_address(stage), tile, span, threadIdx.x % (32 * WARPS)), ...);
#endif
    }

    // One of the span's chunks of this lane's upper or lower line.
    static DEVICE Line line(const u8* stage, const Source* tile, int span, int within, int lower) {
        const int number = fragment_row() + 8 * lower;
        Line line;
        line.left = DEPTH - (span + within) * CHUNK - RUN * quad_lane();
        (Planes::template find<PITCH>(line, stage, tile, number, span, within), ...);
        return line;
    }

    // Whether a line starts where another ends, in all planes.
    static DEVICE bool follows(const Source& line, const Source& before) {
        return (Planes::follows(line, before) && ...);
    }
    static DEVICE void prefetch_lines(const Source& first, int count) { (Planes::prefetch_lines(first, count), ...); }
};

template <int NUMBER> struct Format;

// Calls `work` with the format of this number.
template <int NUMBER = 0, class Work> DEVICE void with_format(int number, Work work) {
    if constexpr (NUMBER + 1 < FORMATS) {
        if (number != NUMBER) return with_format<NUMBER + 1>(number, work);
    }
    work(Format<NUMBER>{});
}

#if TENSOR_CORES
// Half a run of a lane's two lines, as the A fragments of four `mma`. Its k index is permuted against the instruction's
// layout, but equally in both factors, so the sums do not change.
struct Decoded {
    u32 upper[HALF_RUN / 2], lower[HALF_RUN / 2];

    DEVICE Words factor(int number) const {
        return {upper[2 * number], lower[2 * number], upper[2 * number + 1], lower[2 * number + 1]};
    }

    // `inputs` are the same 16 positions of the row that this lane stands for.
    DEVICE void multiply(Tile& sums, const uint4* inputs) const {
        EACH(4, 1) {
            const Words pairs = bitcast<Words>(inputs[i / 2]);
            mma(sums, factor(i), pairs.at[i % 2 * 2], pairs.at[i % 2 * 2 + 1]);
        }
    }
};
#endif
