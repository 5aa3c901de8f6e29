// A product of up to ROWS rows with dense weights of a half type, on tensor cores.
//
// Each warp is one segment: it takes every SEGMENTS-th run of 32 elements of all rows and slots, straight from memory
// into fragments. A thread's eight neighbours stand for other positions of the run than the instruction thinks, but for
// the same ones in both factors, which leaves the sums as they are.

constexpr int TILES = SLOTS / 8, GROUPS = ROWS / 8, ROW_TILES = (GROUPS + 1) / 2, STRIDE = 32 * SEGMENTS;

struct Batch {
    uint4 weights[TILES], inputs[GROUPS];
};

DEVICE void mma(f32 (&sums)[4], uint4 a, uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Adds the products of two groups of eight rows with a tile of eight slots.
DEVICE void multiply_tile(f32 (&sums)[4], uint4 upper, uint4 lower, uint4 weights) {
    mma(sums, {upper.x, lower.x, upper.y, lower.y}, {weights.x, weights.y});
    mma(sums, {upper.z, lower.z, upper.w, lower.w}, {weights.z, weights.w});
}

KERNEL(THREADS, 1) product(const __grid_constant__ Args a) {
    __shared__ const T* sources[SLOTS];
    const Rows rows(a);
    find_sources(a, rows, sources, SLOTS, [&](int, const T* source) {
        if (a.prefetch_bytes >= SLOTS) prefetch(source, min((i64)a.prefetch_bytes / SLOTS, DEPTH * (i64)sizeof(T)));
    });
    const int segment = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    const int start = 32 * segment + 8 * quarter;
    const T *weights[TILES], *inputs[GROUPS];
    EACH(TILES, 1) weights[i] = sources[8 * i + line] + start;
    EACH(GROUPS, 1) inputs[i] = input_row(a, rows.row(min(8 * i + line, rows.count - 1))) + start;
    await_inputs();

    f32 running[ROW_TILES][TILES][4] = {};
    const auto fetch = [&](Batch& batch, int step) {
        batch = {};
        if (start + step * STRIDE >= DEPTH) return;
        EACH(TILES, 1) batch.weights[i] = stream(weights[i] + step * STRIDE);
        EACH(GROUPS, 1) batch.inputs[i] = *(const uint4*)(inputs[i] + step * STRIDE);
    };
    const auto use = [&](const Batch& batch, int) {
        EACH(ROW_TILES, TILES) {
            const uint4 upper = batch.inputs[2 * i], lower = batch.inputs[min(2 * i + 1, GROUPS - 1)];
            multiply_tile(running[i][e], upper, lower, batch.weights[e]);
        }
    };
    pipeline<Batch>((DEPTH + STRIDE - 1) / STRIDE, fetch, [](auto fetch_first) { fetch_first(); }, use);
    release_next();

    f32* sums = (f32*)shared_memory;
    EACH(GROUPS, TILES) {
        const f32* pair = running[i / 2][e] + i % 2 * 2;
        *(float2*)&sums[(segment * ROWS + 8 * i + line) * PITCH + 8 * e + 2 * quarter] = {pair[0], pair[1]};
    }
    finish(a, rows, sums, PITCH, threadIdx.x, THREADS, [] { __syncthreads(); });
}
