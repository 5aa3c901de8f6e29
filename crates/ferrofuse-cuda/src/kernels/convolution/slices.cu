// Gathers slices of a convolution's operands into shared memory: SLICE steps along the depth of a block's lines.

// The elements in the widest access.
constexpr int WIDEST = 16 / sizeof(T);

// A matrix in shared memory, padded as a `SharedTile` is.
template <int HEIGHT, int WIDTH> struct alignas(16) Padded {
    T at[HEIGHT][WIDTH + WIDEST];
};

// One operand of a block. A slice runs the way that the operand does in memory: its rows are lines if that is depth
// major, and else steps. A thread keeps its place along the rows, and takes every PASS-th row.
template <class Operand, int LINES> struct Slices {
    static constexpr bool IS_DEPTH_MAJOR = Operand::IS_DEPTH_MAJOR;
    static constexpr int HEIGHT = IS_DEPTH_MAJOR ? LINES : SLICE, WIDTH = IS_DEPTH_MAJOR ? SLICE : LINES;
    static constexpr int VECTOR = Operand::VECTOR, EACH_ROW = WIDTH / VECTOR, PASS = THREADS / EACH_ROW;
    typedef Padded<HEIGHT, WIDTH> Slice;

    const Args& a;
    const T* start;
    // Where each line starts. Those past the matrix repeat its last, and their results are dropped.
    Position* lines;

    // The block must synchronise before it gathers.
    DEVICE void find_lines(i32 first, i32 count) const {
        for (int line = threadIdx.x; line < LINES; line += THREADS) {
            lines[line] = Operand::line(a, min(first + line, count - (IS_DEPTH_MAJOR ? 1 : VECTOR)));
        }
    }

    // Starts to copy the slice from step `first` on. Steps past the depth are zeros.
    DEVICE void gather(Slice& to, i32 first) const {
        // Narrow loads are not asynchronous, so several are started before the first is stored.
        constexpr int PASSES = HEIGHT / PASS, BATCH = PASSES < 16 ? PASSES : 16;
        const int top = threadIdx.x / EACH_ROW, column = threadIdx.x % EACH_ROW * VECTOR;
        const Position fixed = IS_DEPTH_MAJOR ? Operand::step(a, first + column) : lines[column];
        UNROLL for (int batch = 0; batch < PASSES; batch += BATCH) {
            Pack<T, VECTOR> loaded[BATCH] = {};
            UNROLL for (int n = 0; n < BATCH; n++) {
                const int row = top + (batch + n) * PASS;
                const Position moving = IS_DEPTH_MAJOR ? lines[row] : Operand::step(a, first + row);
                const bool wanted =
                    first + (IS_DEPTH_MAJOR ? column : row) < a.depth && Operand::is_inside(a, fixed, moving);
                const T* from = start + (fixed.offset + moving.offset);
                if constexpr (VECTOR == WIDEST) cp_async(&to.at[row][column], from, wanted);
                else if (wanted) loaded[n] = load<VECTOR>(from);
            }
            if constexpr (VECTOR < WIDEST) {
                UNROLL for (int n = 0; n < BATCH; n++) store(&to.at[top + (batch + n) * PASS][column], loaded[n]);
            }
        }
    }
};

typedef Slices<Input, TILE_ROWS> Left;
typedef Slices<Matrix, TILE_COLUMNS> Right;
typedef Padded<TILE_ROWS, TILE_COLUMNS> Results;

// The sums of a tile that each thread holds.
constexpr int ACCUMULATORS = TILE_ROWS * TILE_COLUMNS / THREADS;
