// One K step of tiled.cu with `mma.sync`, by each warp for itself.

constexpr int ROW_GROUPS = ROWS / 8, PIECES = STEP / 8, ROWS_AT_ONCE = THREADS / PIECES,
              PASSES = divide_up(ROWS, ROWS_AT_ONCE);
constexpr int ROW_BYTES = 16 * PIECES, INPUT_STAGE_BYTES = ROWS * ROW_BYTES;
// Whether a warp without channels must multiply all the same.
constexpr bool ALL_WARPS_MULTIPLY = false;

// A step of the input is ROWS rows of PIECES pieces. An XOR swizzle avoids bank conflicts among those that a quarter of
// a warp reads together.
DEVICE u32 piece_offset(u32 row, u32 piece) { return row * ROW_BYTES + 16 * (piece ^ (row & 1) ^ (piece >> 3 << 1)); }

// The pieces of the input that a thread copies, and those that it multiplies.
struct Input {
    const T* starts[PASSES];
    u32 copied, multiplied[4];
    int rows_left;

    DEVICE Input(const Args& a, const Rows& rows) {
        const int row = threadIdx.x / PIECES;
        EACH(PASSES, 1)
            starts[i] = keep_in_register(input_row(a, rows.input_row(min(i * ROWS_AT_ONCE + row, rows.count - 1), 0)) +
                                         8 * piece());
        EACH(4, 1) multiplied[i] = keep_in_register(piece_offset(fragment_row(), 4 * quad_lane() + i));
        copied = keep_in_register(piece_offset(row, piece())), rows_left = keep_in_register(rows.count - row);
    }

    static DEVICE int piece() { return threadIdx.x % PIECES; }
    static DEVICE u8* stage(u32 step) { return shared_memory + step % 2 * INPUT_STAGE_BYTES; }

    DEVICE void begin_copy(int step) {
        const bool is_inside = DEPTH % STEP == 0 || step * STEP + 8 * piece() < DEPTH;
        EACH(PASSES, 1) {
            if (i * ROWS_AT_ONCE < rows_left)
                cp_async(stage(step) + copied + i * ROWS_AT_ONCE * ROW_BYTES, starts[i] + step * STEP, is_inside);
        }
    }
    DEVICE void end_copy(int) {}

    // Adds the products with the first USED groups of 8 rows. `decode` gives half a run, and `overlapped` must be
    // called.
    template <int USED, class Decode, class Overlapped>
    DEVICE void multiply(int step, Tile (&sums)[ROW_GROUPS], Decode decode, Overlapped overlapped) {
        UNROLL for (int half = 0; half < 2; half++) {
            const Decoded weights = decode(half);
            UNROLL for (int group = 0; group < USED; group++) {
                uint4 inputs[2];
                EACH(2, 1) inputs[i] = *(const uint4*)(stage(step) + multiplied[2 * half + i] + group * 8 * ROW_BYTES);
                weights.multiply(sums[group], inputs);
            }
        }
        overlapped();
    }
};
