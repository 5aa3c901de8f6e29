// A product of up to ROWS rows with dense weights that are stored as [in, out].
//
// A thread takes VECTOR channels, whose weights are adjacent, at every THREAD_GROUPS-th run of AHEAD positions of the
// depth. Neighbouring threads take neighbouring channels.

constexpr int AHEAD = 8, LANES = CHANNELS / VECTOR, THREAD_GROUPS = THREADS / LANES;

DEVICE void multiply(const Args& a, const Rows& rows, const Source* sources, int channels, f32* sums) {
    const int channel = threadIdx.x % LANES * VECTOR, thread_group = threadIdx.x / LANES;
    const Source column = sources[min(channel, channels - VECTOR)];
    struct Batch {
        Weights weights[AHEAD];
    };
    Total totals[ROWS][VECTOR] = {};
    const auto fetch = [&](Batch& batch, int step) {
        const int first = (step * THREAD_GROUPS + thread_group) * AHEAD;
        if (first < DEPTH)
            EACH(AHEAD, 1) batch.weights[i] = stream(column.start + min(first + i, DEPTH - 1) * column.stride);
    };
    const auto use = [&](const Batch& batch, int step) {
        const int first = (step * THREAD_GROUPS + thread_group) * AHEAD;
        if (first >= DEPTH) return;
        UNROLL for (int row = 0; row < ROWS; row++) {
            const T* inputs = input_row(a, rows.row(min(row, rows.count - 1))) + first;
            EACH(AHEAD, VECTOR) {
                if (DEPTH % AHEAD != 0 && first + i >= DEPTH) continue;
                totals[row][e] = fma((Total)widen(bitcast<Pack<T, VECTOR>>(batch.weights[i]).at[e]),
                                     (Total)widen(inputs[i]), totals[row][e]);
            }
        }
    };
    pipeline<Batch>((DEPTH + THREAD_GROUPS * AHEAD - 1) / (THREAD_GROUPS * AHEAD), fetch,
                    [&](auto fetch_first) { prepare_input(a, fetch_first); }, use);
    // Each warp is a K slice.
    EACH(ROWS, VECTOR) {
        f32 sum = totals[i][e];
        UNROLL for (int step = LANES; step < 32; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
        if (threadIdx.x % 32 < LANES) sums[(threadIdx.x / 32 * ROWS + i) * CHANNELS + channel + e] = sum;
    }
}

KERNEL(THREADS + EPILOGUE_THREADS, ROWS == 1 ? 2 : 1) product(const __grid_constant__ Args a) {
    __shared__ Source sources[CHANNELS];
    f32* sums = (f32*)(shared_memory + INPUT_BYTES);
    const Rows rows(a);
    const Channels channels = find_sources(a, rows, sources, 1, [](int, const Source&) {});
    pdl_wait();
    multiply_then_epilogue(a, rows, sums, CHANNELS, [&] { multiply(a, rows, sources, channels.count, sums); });
}
