// One K step of tiled.cu with WGMMA, on sm_90: the weights are A, in registers, and the input is B, in swizzled shared
// memory.
//
// WGMMA takes k in its own order, while a lane's weights are a RUN of consecutive ones. So the input is transposed as
// it is staged: piece p of a row holds word p of each of the four runs.

static_assert(4 * ROWS == THREADS);
constexpr int ROW_GROUPS = ROWS / 8, SLAB_BYTES = ROWS * 2 * SLAB, INPUT_STAGE_BYTES = 2 * SLAB_BYTES;
// Whether a warp without channels must multiply all the same.
constexpr bool ALL_WARPS_MULTIPLY = true;

// d += a bᵀ, for each warp's own A and WIDTH x 16 of `b`.
template <int WIDTH> DEVICE void wgmma_rows(Tile* d, const Words& a, MatrixDescriptor b) {
    if constexpr (WIDTH == 16) {
        asm volatile(WGMMA(16) " {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, 1, 1, 1, 0;"
                     : TILES_1(d), TILES_1(d + 1)
                     : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b.bits()));
    } else {
        asm volatile(WGMMA(64) " {" REGISTERS_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
                     : TILES_8(d) : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b.bits()));
    }
}

// A thread loads the same four words of each run of a row.
struct Input {
    const T* start;
    bool has_row;
    // Where the first of its four pieces lies in a stage.
    u32 first_piece;
    Words runs[4];

    DEVICE Input(const Args& a, const Rows& rows) {
        const int row = threadIdx.x / 4;
        start = keep_in_register(input_row(a, rows.input_row(min(row, rows.count - 1), 0)) + 8 * quad_lane());
        has_row = keep_in_register((int)(row < rows.count));
        first_piece =
            keep_in_register(quad_lane() / 2 * SLAB_BYTES + row * 2 * SLAB + 16 * (quad_lane() % 2 * 4 ^ row % 8));
    }

    static DEVICE u8* stage(u32 step) { return &shared_as<u8>() + step % 2 * INPUT_STAGE_BYTES; }

    DEVICE void begin_copy(int step) {
        if (!has_row) return;
        EACH(4, 1) {
            const bool is_inside = DEPTH % STEP == 0 || step * STEP + i * RUN + 8 * quad_lane() < DEPTH;
            runs[i] = is_inside ? bitcast<Words>(__ldca((const uint4*)(start + step * STEP + i * RUN))) : Words{};
        }
    }

    DEVICE void end_copy(int step) {
        if (!has_row) return;
        EACH(4, 1)
            *(Words*)(stage(step) + (first_piece ^ 16 * i)) = {runs[0].at[i], runs[1].at[i], runs[2].at[i],
                                                               runs[3].at[i]};
        fence_proxy_async();
    }

    // Adds the products with the first USED groups of 8 rows. `decode` gives half a run, and `overlapped` must be
    // called.
    template <int USED, class Decode, class Overlapped>
    DEVICE void multiply(int step, Tile (&sums)[ROW_GROUPS], Decode decode, Overlapped overlapped) {
        const MatrixDescriptor input((const T*)stage(step), SLAB_BYTES);
        const Decoded halves[2] = {decode(0), decode(1)};
        Words factors[8];
        EACH(2, 4) factors[4 * i + e] = halves[i].factor(e);
        fence_operands(factors);
        wgmma_fence();
        EACH(2, 4) wgmma_rows<8 * USED>(sums, factors[4 * i + e], input + (i * SLAB_BYTES / 2 + 16 * e));
        wgmma_commit();
        overlapped();
        wgmma_wait<0>();
        fence_operands(factors), fence_operands(sums);
    }
};
