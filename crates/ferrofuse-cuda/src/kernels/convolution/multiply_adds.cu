// The sums of a tile of 64 x 64 by multiply-adds. Each of 16 x 8 threads takes 4 rows and 8 columns.

// After this many slices a running sum moves into an f64, so that its rounding errors do not add up.
constexpr int SLICES_OF_A_RUN = 512 / SLICE;

// Line n of those that a thread takes, as one of GROUP_THREADS. The thread group's loads then fall in different
// shared-memory banks.
template <class Side, int GROUP_THREADS> DEVICE int line_of(int member, int n) {
    return Side::IS_DEPTH_MAJOR ? n * GROUP_THREADS + member : (n / 4 * GROUP_THREADS + member) * 4 + n % 4;
}

// Four steps of each of a thread's lines.
template <class Side, int GROUP_THREADS, int LINES>
DEVICE void read_steps(f32 (&to)[LINES][4], const typename Side::Slice& from, int member, int step) {
    UNROLL for (int n = 0; n < LINES; n++) {
        const int line = line_of<Side, GROUP_THREADS>(member, Side::IS_DEPTH_MAJOR ? n : n / 4 * 4);
        const Pack<T, 4> four = load<4>(Side::IS_DEPTH_MAJOR ? &from.at[line][step] : &from.at[step + n % 4][line]);
        UNROLL for (int k = 0; k < 4; k++) {
            if constexpr (Side::IS_DEPTH_MAJOR) to[n][k] = widen(four.at[k]);
            else to[n / 4 * 4 + k][n % 4] = widen(four.at[k]);
        }
    }
}

struct Sums {
    f32 sums[ACCUMULATORS] = {};
    f64 totals[ACCUMULATORS] = {};

    DEVICE void add(const Left::Slice& left, const Right::Slice& right, i32 slice) {
        UNROLL for (int step = 0; step < SLICE; step += 4) {
            f32 rows[4][4], columns[8][4];
            read_steps<Left, 16>(rows, left, threadIdx.x / 8, step);
            read_steps<Right, 8>(columns, right, threadIdx.x % 8, step);
            UNROLL for (int k = 0; k < 4; k++) {
                UNROLL for (int n = 0; n < ACCUMULATORS; n++)
                    sums[n] = fmaf(rows[n / 8][k], columns[n % 8][k], sums[n]);
            }
        }
        if ((slice + 1) % SLICES_OF_A_RUN != 0) return;
        UNROLL for (int n = 0; n < ACCUMULATORS; n++) totals[n] += sums[n], sums[n] = 0;
    }

    DEVICE void end() {
        UNROLL for (int n = 0; n < ACCUMULATORS; n++) sums[n] = totals[n] + sums[n];
    }
    DEVICE f32& operator[](int n) { return sums[n]; }

    DEVICE void write(Results& to) {
        UNROLL for (int n = 0; n < ACCUMULATORS; n++) {
            const int row = line_of<Left, 16>(threadIdx.x / 8, n / 8),
                      column = line_of<Right, 8>(threadIdx.x % 8, n % 8);
            to.at[row][column] = narrow<T>(sums[n]);
        }
    }
};
