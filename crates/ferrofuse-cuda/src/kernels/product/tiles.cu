// A product of up to ROWS rows with dense weights of a half type, on tensor cores.
//
// Each warp is one K slice: it takes every K_SLICES-th run of 32 elements of all rows and channels, straight from
// memory into fragments. A thread loads eight consecutive elements, which permutes k against the instruction's layout,
// but equally in both factors, so the sums do not change.

constexpr int TILES = CHANNELS / 8, ROW_GROUPS = ROWS / 8, ROW_TILES = (ROW_GROUPS + 1) / 2, STRIDE = 32 * K_SLICES;

struct Batch {
    uint4 weights[TILES], inputs[ROW_GROUPS];
};

DEVICE void mma(f32 (&sums)[4], uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Adds the products of two groups of eight rows with a tile of eight channels.
DEVICE void multiply_tile(f32 (&sums)[4], uint4 upper, uint4 lower, uint4 weights) {
    mma(sums, {upper.x, lower.x, upper.y, lower.y}, {weights.x, weights.y});
    mma(sums, {upper.z, lower.z, upper.w, lower.w}, {weights.z, weights.w});
}

KERNEL(THREADS, 1) product(const __grid_constant__ Args a) {
    __shared__ const T* sources[CHANNELS];
    const Rows rows(a);
    find_sources(a, rows, sources, CHANNELS, [&](int, const T* source) {
        if (a.prefetch_bytes >= CHANNELS)
            prefetch(source, min((i64)a.prefetch_bytes / CHANNELS, DEPTH * (i64)sizeof(T)));
    });
    const int k_slice = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
    const int start = 32 * k_slice + 8 * quad_lane;
    const T *weights[TILES], *inputs[ROW_GROUPS];
    EACH(TILES, 1) weights[i] = sources[8 * i + line] + start;
    EACH(ROW_GROUPS, 1) inputs[i] = input_row(a, rows.row(min(8 * i + line, rows.count - 1))) + start;
    pdl_wait();

    f32 running[ROW_TILES][TILES][4] = {};
    const auto fetch = [&](Batch& batch, int step) {
        batch = {};
        if (start + step * STRIDE >= DEPTH) return;
        EACH(TILES, 1) batch.weights[i] = stream(weights[i] + step * STRIDE);
        EACH(ROW_GROUPS, 1) batch.inputs[i] = *(const uint4*)(inputs[i] + step * STRIDE);
    };
    const auto use = [&](const Batch& batch, int) {
        EACH(ROW_TILES, TILES) {
            const uint4 upper = batch.inputs[2 * i], lower = batch.inputs[min(2 * i + 1, ROW_GROUPS - 1)];
            multiply_tile(running[i][e], upper, lower, batch.weights[e]);
        }
    };
    pipeline<Batch>((DEPTH + STRIDE - 1) / STRIDE, fetch, [](auto fetch_first) { fetch_first(); }, use);
    pdl_launch_dependents();

    f32* sums = (f32*)shared_memory;
    EACH(ROW_GROUPS, TILES) {
        const f32* pair = running[i / 2][e] + i % 2 * 2;
        *(float2*)&sums[(k_slice * ROWS + 8 * i + line) * PITCH + 8 * e + 2 * quad_lane] = {pair[0], pair[1]};
    }
    run_epilogue(a, rows, sums, PITCH, threadIdx.x, THREADS, [] { __syncthreads(); });
}
