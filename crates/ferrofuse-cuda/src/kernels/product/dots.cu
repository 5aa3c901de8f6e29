// A GEMV of up to ROWS rows with dense weights, on the CUDA cores.
//
// A thread group of LANES threads takes one task at a time: one K slice of one channel, in ROUNDS steps of LOADS
// vectors a thread.

constexpr int THREAD_GROUPS = THREADS / LANES, VECTORS = DEPTH / VECTOR;

struct Batch {
    Weights weights[LOADS];
};

// What a thread does in one step.
struct Step {
    int channel, k_slice, first_vector;
    bool live;

    DEVICE Step(u32 step, int channels) {
        const u32 task = step / ROUNDS * THREAD_GROUPS + threadIdx.x / LANES;
        channel = task / K_SLICES;
        k_slice = task % K_SLICES;
        first_vector = (k_slice * ROUNDS + step % ROUNDS) * LOADS * LANES + threadIdx.x % LANES;
        live = channel < channels;
    }

    // Whether a load lies inside the row, which most do in every step.
    DEVICE bool has(int load) const {
        const bool always = ((K_SLICES * ROUNDS - 1) * LOADS + load + 1) * LANES <= VECTORS;
        return always || first_vector + load * LANES < VECTORS;
    }
};

// Adds the products of a vector of weights and as many inputs to two running sums.
template <class T> DEVICE void accumulate(float2& sums, Weights weights, Weights inputs) {
    if constexpr (is_half<T> && VECTOR > 1) {
        typedef Pack<u32, VECTOR * sizeof(T) / 4> Pairs;
        const Pairs w = bitcast<Pairs>(weights), x = bitcast<Pairs>(inputs);
        EACH(VECTOR / 2, 1) {
            const float2 left = widen2<T>(w.at[i]), right = widen2<T>(x.at[i]);
            sums = {fmaf(left.x, right.x, sums.x), fmaf(left.y, right.y, sums.y)};
        }
    } else {
        const auto w = bitcast<Pack<T, VECTOR>>(weights), x = bitcast<Pack<T, VECTOR>>(inputs);
        EACH(VECTOR, 1) sums.x = fmaf(widen(w.at[i]), widen(x.at[i]), sums.x);
    }
}

DEVICE void multiply(const Args& a, const Rows& rows, const Source* sources, int channels, f32* sums) {
    Total totals[ROWS] = {};
    const auto fetch = [&](Batch& batch, int index) {
        const Step step(index, channels);
        if (!step.live) return;
        const T* source = sources[step.channel] + step.first_vector * VECTOR;
        EACH(LOADS, 1) batch.weights[i] = step.has(i) ? stream(source + i * LANES * VECTOR) : Weights{};
    };
    const auto begin = [&](auto fetch_first) { prepare_input(a, fetch_first); };
    const auto use = [&](const Batch& batch, int index) {
        const Step step(index, channels);
        float2 running[ROWS] = {};
        EACH(ROWS, LOADS) {
            const Weights* inputs =
                (const Weights*)input_row(a, rows.row(i == 0 ? 0 : min(i, rows.count - 1))) + step.first_vector;
            accumulate<T>(running[i], batch.weights[e], step.has(e) ? inputs[e * LANES] : Weights{});
        }
        EACH(1, ROWS) totals[e] += running[e].x + running[e].y;
        if (index % ROUNDS < ROUNDS - 1) return;
        EACH(1, ROWS) {
            const f32 sum = lanes_sum<LANES>(totals[e]);
            if (step.live && threadIdx.x % LANES == 0) sums[(step.k_slice * ROWS + e) * channels + step.channel] = sum;
            totals[e] = 0;
        }
    };
    pipeline<Batch>((channels * K_SLICES + THREAD_GROUPS - 1) / THREAD_GROUPS * ROUNDS, fetch, begin, use);
}

KERNEL(THREADS + EPILOGUE_THREADS, BLOCKS_PER_SM) product(const __grid_constant__ Args a) {
    __shared__ Source sources[CHANNELS];
    f32* sums = (f32*)(shared_memory + INPUT_BYTES);
    const Rows rows(a);
    const Channels channels = find_sources(a, rows, sources, 1, [&](int channel, Source source) {
        const i64 bytes = min(a.prefetch_bytes - (i64)channel * DEPTH * (i64)sizeof(T), DEPTH * (i64)sizeof(T));
        if (bytes > 0) prefetch(source, bytes);
    });
#if SHARED_INPUT
    if (blockIdx.x == 0 && threadIdx.x == THREADS) prefetch_body(a);
#endif
    pdl_wait();
    multiply_then_epilogue(a, rows, sums, channels.count, [&] { multiply(a, rows, sources, channels.count, sums); });
}
