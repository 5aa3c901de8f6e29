// Groups the rows of a routed product by expert: a counting sort in one block. A row's result does not depend on its
// place in a group.
//
// The table has an entry for each of `tiles` tiles: its count of rows, its expert, and room for ROWS rows.

KERNEL(1024) group_rows(const __grid_constant__ Args a, i32 experts, i32 tiles, i32* table) {
    constexpr int ENTRY = 2 + ROWS;
    // First the count of each expert's rows, and then the next free place for one.
    extern __shared__ i32 places[];
    __shared__ i32 used_tiles;
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) places[expert] = 0;
    pdl_wait();
    pdl_launch_dependents();
    __syncthreads();
    _Pragma("unroll 4") for (int row = threadIdx.x; row < a.rows; row += blockDim.x)
        atomicAdd(&places[expert_of(a, row)], 1);
    __syncthreads();

    if (threadIdx.x < 32) {
        int first_tile = 0;
        for (int expert = threadIdx.x; expert - (int)threadIdx.x < experts; expert += 32) {
            const int count = expert < experts ? places[expert] : 0, own = (count + ROWS - 1) / ROWS;
            int through = own;
            UNROLL for (int step = 1; step < 32; step *= 2) {
                const int earlier = __shfl_up_sync(ALL_LANES, through, step);
                if (threadIdx.x >= step) through += earlier;
            }
            const int start = first_tile + through - own;
            for (int tile = 0; tile < own; tile++) {
                i32* entry = table + (i64)(start + tile) * ENTRY;
                entry[0] = min(ROWS, count - tile * ROWS), entry[1] = expert;
            }
            if (expert < experts) places[expert] = start * ROWS;
            first_tile += __shfl_sync(ALL_LANES, through, 31);
        }
        used_tiles = first_tile;
    }
    __syncthreads();

    for (int tile = used_tiles + threadIdx.x; tile < tiles; tile += blockDim.x) table[(i64)tile * ENTRY] = 0;
    _Pragma("unroll 4") for (int row = threadIdx.x; row < a.rows; row += blockDim.x) {
        const int place = atomicAdd(&places[expert_of(a, row)], 1);
        table[(i64)(place / ROWS) * ENTRY + 2 + place % ROWS] = row;
    }
}
