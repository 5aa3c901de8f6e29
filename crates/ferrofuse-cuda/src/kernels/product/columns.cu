// A product of up to ROWS rows with dense weights that are stored as [in, out].
//
// A thread takes VECTOR slots, whose weights lie side by side, at every TEAMS-th run of AHEAD positions of the depth.
// Neighbouring threads take neighbouring slots.

constexpr int AHEAD = 8, LANES = SLOTS / VECTOR, TEAMS = THREADS / LANES;

DEVICE void multiply(const Args& a, const Rows& rows, const Source* sources, int slots, f32* sums) {
    const int slot = threadIdx.x % LANES * VECTOR, team = threadIdx.x / LANES;
    const Source column = sources[min(slot, slots - VECTOR)];
    struct Batch {
        Weights weights[AHEAD];
    };
    Total totals[ROWS][VECTOR] = {};
    const auto fetch = [&](Batch& batch, int step) {
        const int first = (step * TEAMS + team) * AHEAD;
        if (first < DEPTH) EACH(AHEAD, 1) batch.weights[i] = stream(column.start + min(first + i, DEPTH - 1) * column.stride);
    };
    const auto use = [&](const Batch& batch, int step) {
        const int first = (step * TEAMS + team) * AHEAD;
        if (first >= DEPTH) return;
        UNROLL for (int row = 0; row < ROWS; row++) {
            const T* inputs = input_row(a, rows.row(min(row, rows.count - 1))) + first;
            EACH(AHEAD, VECTOR) {
                if (DEPTH % AHEAD != 0 && first + i >= DEPTH) continue;
                totals[row][e] = fma((Total)widen(bitcast<Pack<T, VECTOR>>(batch.weights[i]).at[e]), (Total)widen(inputs[i]), totals[row][e]);
            }
        }
    };
    pipeline<Batch>((DEPTH + TEAMS * AHEAD - 1) / (TEAMS * AHEAD), fetch, [&](auto fetch_first) { prepare_input(a, fetch_first); }, use);
    // Each warp is a segment.
    EACH(ROWS, VECTOR) {
        f32 sum = totals[i][e];
        UNROLL for (int step = LANES; step < 32; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
        if (threadIdx.x % 32 < LANES) sums[(threadIdx.x / 32 * ROWS + i) * SLOTS + slot + e] = sum;
    }
}

KERNEL(THREADS + FINISHERS, ROWS == 1 ? 2 : 1) product(const __grid_constant__ Args a) {
    __shared__ Source sources[SLOTS];
    f32* sums = (f32*)(shared_memory + INPUT_BYTES);
    const Rows rows(a);
    const Slots slots = find_sources(a, rows, sources, 1, [](int, const Source&) {});
    await_inputs();
    multiply_and_finish(a, rows, sums, SLOTS, [&] { multiply(a, rows, sources, slots.count, sums); });
}
