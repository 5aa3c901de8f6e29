// Products of many rows that choose among few matrices, as in a mixture of experts. The rows are gathered into tiles
// that share a matrix, which tensor cores then multiply. A row's result does not depend on its place in a tile.

constexpr i32 NO_ROW = -1;

// One block fills `members`, [tiles][ROWS], with the rows of each matrix in turn, padded to whole tiles.
KERNEL(1024) group_rows(const __grid_constant__ Product p, i32 rows, i32 tiles, i32* members) {
    i32* places = &shared_as<i32>();
    const auto chosen = [&](u32 row) { return matrices(p, row / (u32)p.m).chosen; };
    for (int group = threadIdx.x; group < p.choices; group += blockDim.x) places[group] = 0;
    await_inputs();
    release_next();
    for (int place = threadIdx.x; place < tiles * ROWS; place += blockDim.x) members[place] = NO_ROW;
    __syncthreads();
    for (int row = threadIdx.x; row < rows; row += blockDim.x) atomicAdd(&places[chosen(row)], 1);
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int group = 0, start = 0; group < p.choices; group++) {
            const int count = places[group];
            places[group] = start;
            start += divide_up(count, ROWS) * ROWS;
        }
    }
    __syncthreads();
    for (int row = threadIdx.x; row < rows; row += blockDim.x) members[atomicAdd(&places[chosen(row)], 1)] = row;
}

constexpr int THREADS = 256, PIECES = SLICE / 8, ROWS_AT_ONCE = THREADS / PIECES;

// SLICE steps along k of a tile's rows, and below them of its columns.
typedef Staged<ROWS + COLUMNS, SLICE> Slice;

// Adds a slice to a warp's 32 x 32 sums.
DEVICE void multiply_slice(Tile (&sums)[2][4], const Slice& slice, int top, int left) {
    UNROLL for (int k = 0; k < SLICE; k += 16) {
        const Words rows[2] = {slice.a(top, k), slice.a(top + 16, k)};
        UNROLL for (int across = 0; across < 2; across++) {
            const Words columns = slice.b_transposed(ROWS + left + 16 * across, k);
            UNROLL for (int down = 0; down < 2; down++) mma_block(&sums[down][2 * across], rows[down], columns);
        }
    }
}

// A block takes COLUMNS columns of one tile.
KERNEL(THREADS) multiply_groups(const __grid_constant__ Product p, i32, i32, const i32* members) {
    Slice* slices = &shared_as<Slice>();
    const u32 across = (p.n + COLUMNS - 1) / COLUMNS, m = p.m;
    const i64 first_column = (i64)(blockIdx.x % across) * COLUMNS;
    await_inputs();
    release_next();
    members += blockIdx.x / across * ROWS;
    if (members[0] == NO_ROW) return;

    // The lines that this thread copies a piece of. Those that do not exist repeat one that does.
    const int line = threadIdx.x / PIECES, piece = threadIdx.x % PIECES * 8;
    const T *sources[(ROWS + COLUMNS) / ROWS_AT_ONCE], *matrix = matrices(p, members[0] / m).rhs;
    UNROLL for (int n = 0; n < (ROWS + COLUMNS) / ROWS_AT_ONCE; n++) {
        const int at = n * ROWS_AT_ONCE + line;
        if (n < ROWS / ROWS_AT_ONCE) {
            const u32 row = members[members[at] == NO_ROW ? 0 : at];
            sources[n] = matrices(p, row / m).lhs + row % m * p.lhs_steps[0];
        } else {
            sources[n] = matrix + min(first_column + at - ROWS, p.n - 1) * p.rhs_steps[1];
        }
    }
    const int steps = (p.k + SLICE - 1) / SLICE;
    const auto fetch = [&](int step) {
        const i64 k = (i64)step * SLICE + piece;
        UNROLL for (int n = 0; n < (ROWS + COLUMNS) / ROWS_AT_ONCE; n++) {
            T* to = &slices[step % STAGES].at[n * ROWS_AT_ONCE + line][piece];
            if (step < steps) copy_async(to, sources[n] + min(k, p.k - 8), k < p.k);
        }
        commit_copies();
    };

    const int top = warp_index() / 4 * 32, left = warp_index() % 4 * 32;
    const bool has_rows = members[top] != NO_ROW;
    Tile sums[2][4] = {};
    for (int step = 0; step < STAGES - 1; step++) fetch(step);
    for (int step = 0; step < steps; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        if (has_rows) multiply_slice(sums, slices[step % STAGES], top, left);
    }

    UNROLL for (int down = 0; down < 4; down++) {
        const i32 row = members[top + 8 * down + fragment_row()];
        UNROLL for (int n = 0; n < 8; n++) {
            const i64 column = first_column + left + n / 2 * 8 + fragment_column() + n % 2;
            const f32 sum = sums[down / 2][n / 2][down % 2 * 2 + n % 2];
            if (row != NO_ROW && column < p.n) p.out[row * p.n + column] = narrow<T>(sum);
        }
    }
}
