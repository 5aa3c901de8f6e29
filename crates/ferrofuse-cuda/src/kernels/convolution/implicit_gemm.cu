// A convolution as an implicit GEMM. A block takes one tile of one group, and with split-K the part blockIdx.y of its
// depth.

struct Shared {
    Position rows[TILE_ROWS], columns[TILE_COLUMNS];
    union {
        struct {
            Left::Slice left;
            Right::Slice right;
        } stages[STAGES];
        Results results;
    };
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the plan has another size");

// Whether this block is the last of its tile. If so its sums become those of all parts, added in their order.
DEVICE bool reduce_split_k(const Args& a, Sums& sums) {
    constexpr int EACH_PART = ACCUMULATORS / 4 * THREADS;
    float4* parts = a.parts + (i64)blockIdx.x * gridDim.y * EACH_PART + threadIdx.x;
    UNROLL for (int n = 0; n < ACCUMULATORS; n += 4) {
        parts[blockIdx.y * EACH_PART + n / 4 * THREADS] = {sums[n], sums[n + 1], sums[n + 2], sums[n + 3]};
    }
    if (!is_last_block(a.counters + blockIdx.x, gridDim.y)) return false;
    UNROLL for (int n = 0; n < ACCUMULATORS; n++) sums[n] = 0;
    _Pragma("unroll 2") for (u32 part = 0; part < gridDim.y; part++) {
        UNROLL for (int n = 0; n < ACCUMULATORS; n += 4) {
            const float4 four = __ldcg(parts + part * EACH_PART + n / 4 * THREADS);
            sums[n] += four.x, sums[n + 1] += four.y, sums[n + 2] += four.z, sums[n + 3] += four.w;
        }
    }
    return true;
}

KERNEL(THREADS) convolution(const __grid_constant__ Args a) {
    Shared& shared = shared_as<Shared>();
    const u32 across = divide_up(a.columns, TILE_COLUMNS), band = blockIdx.x / across;
    const i32 first_column = blockIdx.x % across * TILE_COLUMNS, group = band % a.groups,
              top = band / a.groups * TILE_ROWS;
    const Left left = {a, Input::start(a, group), shared.rows};
    const Right right = {a, Matrix::start(a, group), shared.columns};
    left.find_lines(top, a.rows);
    right.find_lines(first_column, a.columns);
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();

    const i64 all_slices = divide_up(a.depth, SLICE);
    const i32 first = all_slices * blockIdx.y / gridDim.y, slices = all_slices * (blockIdx.y + 1) / gridDim.y - first;
    Sums sums;
    for (i32 slice = 1 - STAGES; slice < slices; slice++) {
        if (slice >= 0) {
            cp_async_wait<STAGES - 2>();
            __syncthreads();
        }
        // This is the stage of the slice before, which all warps have left.
        const i32 ahead = slice + STAGES - 1;
        if (ahead < slices) {
            left.gather(shared.stages[(u32)ahead % STAGES].left, (first + ahead) * SLICE);
            right.gather(shared.stages[(u32)ahead % STAGES].right, (first + ahead) * SLICE);
        }
        cp_async_commit();
        if (slice >= 0)
            sums.add(shared.stages[(u32)slice % STAGES].left, shared.stages[(u32)slice % STAGES].right, slice);
    }
    sums.end();
    if (gridDim.y > 1 && !reduce_split_k(a, sums)) return;

    __syncthreads();
    sums.write(shared.results);
    __syncthreads();
    constexpr int EACH_ROW = TILE_COLUMNS / EPILOGUE_WIDTH;
    const int column = threadIdx.x % EACH_ROW * EPILOGUE_WIDTH;
    if (first_column + column >= a.columns) return;
    const int height = min(TILE_ROWS, a.rows - top);
    _Pragma("unroll 4") for (int row = threadIdx.x / EACH_ROW; row < height; row += THREADS / EACH_ROW) {
        const u64 element = ((i64)(top + row) * a.groups + group) * a.columns + first_column + column;
        finish(a, element / EPILOGUE_WIDTH, load<EPILOGUE_WIDTH>(&shared.results.at[row][column]));
    }
}
