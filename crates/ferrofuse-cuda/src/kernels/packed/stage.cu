// Brings a chunk of 16 lines of weights into a stage in shared memory, as they are stored.
//
// The four lanes that will decode lines g and g + 8 copy them, so a warp waits for no other. Copies are aligned, so a
// chunk lies in its window as far from the start as it is from a multiple of 16 bytes in memory.

constexpr int TILE = 16;

// The start of a line in each plane, and the number of its format.
struct Source {
    const u8* planes[PLANES];
    int format;
};

// If `is_needed`, starts to copy the first `bytes` of 16 to an address in shared memory, and fills the rest with zeros.
DEVICE void copy_piece(u32 to, const u8* from, int bytes, bool is_needed) {
#if ARCH >= 80
    asm volatile("{ .reg .pred needed; setp.ne.b32 needed, %3, 0;\n"
                 "@needed cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(to), "l"(from), "r"(bytes),
                 "r"((u32)is_needed)
                 : "memory");
#else
    if (!is_needed) return;
    Words words = bytes > 0 ? bitcast<Words>(__ldcs((const uint4*)from)) : Words{};
    EACH(4, 1) words.at[i] &= __funnelshift_lc(~0u, 0, max(8 * bytes - 32 * i, 0));
    *(Words*)__cvta_shared_to_generic(to) = words;
#endif
}

// A plane whose lines have LINE_BYTES, of which a chunk needs BYTES. Chunks start at multiples of ALIGNMENT, and lie at
// START in a line of a stage.
template <int NUMBER, int START, int BYTES, int LINE_BYTES, int ALIGNMENT> struct Plane {
    // Where one chunk's bytes are all of them, as for a scale of the whole line, each chunk takes them again.
    static constexpr int ADVANCE = LINE_BYTES > BYTES ? BYTES : 0, PIECES = (BYTES + 16 - ALIGNMENT + 15) / 16;

    static DEVICE const u8* start(const Source& source, int chunk) { return source.planes[NUMBER] + chunk * ADVANCE; }
    static DEVICE int skew(const Source& source, int chunk) { return ALIGNMENT == 16 ? 0 : (u32)(u64)start(source, chunk) % 16; }

    static DEVICE void copy(u32 to, const Source& source, int chunk) {
        const int skipped = skew(source, chunk), own = 16 * quarter(), left = skipped + LINE_BYTES - chunk * ADVANCE - own;
        const u8* from = source.planes[NUMBER] + (chunk * ADVANCE - skipped + own);
        EACH(divide_up(PIECES, 4), 1) {
            const bool is_needed = 64 * i + 48 < BYTES || 64 * i + own < skipped + BYTES;
            // Past its end a line reads as zeros, which every format decodes to finite numbers.
            const int bytes = LINE_BYTES % BYTES == 0 ? 16 : clamp(left - 64 * i, 0, 16);
            copy_piece(to + own + START + 64 * i, from + 64 * i, bytes, is_needed);
        }
    }

    static DEVICE void find(Line& line, const u8* staged, const Source& source, int chunk) {
        line.planes[NUMBER] = staged + START + skew(source, chunk);
    }

    static DEVICE void prefetch_line(const Source& source) { prefetch(source.planes[NUMBER], LINE_BYTES); }
};

// A decoder and the planes that it reads. A chunk has CHUNK numbers, and takes PITCH bytes of a stage.
template <class Decoder, int CHUNK_, int PITCH, class... Planes> struct Staging : Decoder {
    static constexpr int CHUNK = CHUNK_, CHUNKS = (DEPTH + CHUNK - 1) / CHUNK, STEPS = CHUNK / STEP, STAGE_BYTES = TILE * PITCH;

    static DEVICE void copy(u8* stage, const Source* tile, int chunk) {
        const Source lines[2] = {tile[fragment_row()], tile[fragment_row() + 8]};
        const u32 upper = shared_address(stage) + fragment_row() * PITCH;
        EACH(2, 1) (Planes::copy(upper + 8 * PITCH * i, lines[i], chunk), ...);
    }

    // This lane's upper or lower line.
    static DEVICE Line line(const u8* stage, const Source* tile, int chunk, int lower) {
        const int number = fragment_row() + 8 * lower;
        Line line;
        (Planes::find(line, stage + number * PITCH, tile[number], chunk), ...);
        return line;
    }

    static DEVICE void prefetch_line(const Source& source) { (Planes::prefetch_line(source), ...); }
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
// Half a run of a lane's two lines, as the left factors of four products. A lane's numbers stand for other positions
// along the depth than the instruction thinks, but for the same ones in both factors, which leaves the sums as they are.
struct Decoded {
    u32 upper[HALF_RUN / 2], lower[HALF_RUN / 2];

    // `inputs` are the same 16 positions of the row that this lane stands for.
    DEVICE void multiply(Tile& sums, const uint4* inputs) const {
        EACH(4, 1) {
            const Words pairs = bitcast<Words>(inputs[i / 2]);
            mma(sums, {upper[2 * i], lower[2 * i], upper[2 * i + 1], lower[2 * i + 1]}, pairs.at[i % 2 * 2], pairs.at[i % 2 * 2 + 1]);
        }
    }
};
#endif
