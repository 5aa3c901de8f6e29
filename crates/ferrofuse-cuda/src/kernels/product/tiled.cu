// A product of many rows whose weights are packed or routed, on tensor cores. A block takes ROWS rows and CHANNELS
// channels.
//
// Each warp takes a tile of 16 channels, whose chunks it stages for itself and decodes once for all rows. The block
// stages the input together, a step at a time. Both are double-buffered. With split-K, the blocks along z each take a
// part of the depth, and the last to finish adds all parts in a fixed order, so the result is deterministic.

constexpr int PITCH = CHANNELS + 4, ALL_STEPS = divide_up(DEPTH, STEP);

// Adds the products of the steps from `first` to `end` for the first USED groups of 8 rows. Warps with other formats,
// or with no channels, go through the same barriers.
template <class F, int USED>
DEVICE void multiply(Input& input, const Source* tile, bool is_idle, int first, int end, Tile (&sums)[ROW_GROUPS]) {
    const int warp = uniform_warp();
    const auto stage = [&](u32 chunk) {
        return shared_memory + 2 * INPUT_STAGE_BYTES + warp * RING_BYTES + chunk % 2 * F::STAGE_BYTES;
    };
    const auto fetch = [&](int chunk) {
        StageBarrier unused;
        if (!is_idle && chunk * F::STEPS < end) F::template copy<1>(stage(chunk), tile, chunk, unused);
    };
    input.begin_copy(first);
    fetch(first / F::STEPS);
    cp_async_commit();
    input.end_copy(first);
    _Pragma("unroll 1") for (int chunk = first / F::STEPS; chunk * F::STEPS < end; chunk++) {
        UNROLL for (int within = 0; within < F::STEPS; within++) {
            const int step = chunk * F::STEPS + within;
            if (ALL_STEPS % F::STEPS != 0 && step == end) break;
            // The next chunk of weights is the latest group of copies, and has until its own first step.
            if (within == 1) cp_async_wait<1>();
            else cp_async_wait<0>();
            asm volatile("barrier.sync 1;" ::: "memory");
            if (step + 1 < end) input.begin_copy(step + 1);
            cp_async_commit();
            if (within == 0) fetch(chunk + 1), cp_async_commit();
            if (is_idle) continue;

            const auto decode = [&](int half) {
                Decoded weights;
                F::decode(F::line(stage(chunk), tile, chunk, 0, 0), within * STEP + half * HALF_RUN, weights.upper);
                F::decode(F::line(stage(chunk), tile, chunk, 0, 1), within * STEP + half * HALF_RUN, weights.lower);
                return weights;
            };
            input.multiply<USED>(step, sums, decode, [&] { input.end_copy(step + 1); });
        }
    }
    EACH(USED, 4) sums[i][e] *= F::UNIT;
}

#if SPLIT_K
// Whether this block is the last for its rows and channels. If so, it now has the sums over the whole depth.
DEVICE bool reduce_split_k(const Args& a, Tile (&sums)[ROW_GROUPS]) {
    constexpr int PART = ROW_GROUPS * THREADS;
    const int block = blockIdx.y * gridDim.x + blockIdx.x;
    float4* parts = a.parts + (i64)block * gridDim.z * PART + threadIdx.x;
    EACH(ROW_GROUPS, 1)
        __stcg(parts + blockIdx.z * PART + i * THREADS, float4{sums[i][0], sums[i][1], sums[i][2], sums[i][3]});
    if (!is_last_block(a.counters + block, gridDim.z)) return false;
    EACH(ROW_GROUPS, 4) sums[i][e] = 0;
    _Pragma("unroll 4") for (int part = 0; part < gridDim.z; part++) {
        EACH(ROW_GROUPS, 1) {
            const float4 more = __ldcg(parts + part * PART + i * THREADS);
            sums[i][0] += more.x, sums[i][1] += more.y, sums[i][2] += more.z, sums[i][3] += more.w;
        }
    }
    return true;
}
#endif

KERNEL(THREADS, BLOCKS_PER_SM) product(const __grid_constant__ Args a) {
    __shared__ Source sources[CHANNELS];
    load_grids();
    if (ROUTING != UNROUTED) pdl_wait();
    const Rows rows(a);
    if (rows.count <= 0) return;
    const Channels channels = find_sources(a, rows, sources, CHANNELS, [](int, const Source&) {});
    Input input(a, rows);
    if (ROUTING == UNROUTED) pdl_wait();

    const int first = SPLIT_K ? blockIdx.z * a.steps : 0, end = SPLIT_K ? min(first + a.steps, ALL_STEPS) : ALL_STEPS;
    const int first_channel = uniform_warp() * TILE;
    const bool is_idle = !ALL_WARPS_MULTIPLY && first_channel >= channels.count;
    const Source* tile = sources + first_channel;
    Tile sums[ROW_GROUPS] = {};
    with_format(tile->format, [&](auto format) {
        // An expert's last tile of rows is often nearly empty.
        const bool is_short = ROUTING != UNROUTED && ROW_GROUPS > 2 && rows.count <= ROWS / 4;
        if (is_short) multiply<decltype(format), (ROW_GROUPS + 3) / 4>(input, tile, is_idle, first, end, sums);
        else multiply<decltype(format), ROW_GROUPS>(input, tile, is_idle, first, end, sums);
    });
    pdl_launch_dependents();
#if SPLIT_K
    if (!reduce_split_k(a, sums)) return;
#else
    __syncthreads();
#endif

    f32* products = (f32*)shared_memory;
    EACH(ROW_GROUPS, 4)
        products[(8 * i + fragment_column() + e % 2) * PITCH + first_channel + fragment_row() + e / 2 * 8] = sums[i][e];
    run_epilogue(a, rows, products, PITCH, threadIdx.x, THREADS, [] { __syncthreads(); });
}
