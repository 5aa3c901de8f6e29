// How a block of a product finds its weights and runs its epilogue.
//
// A block takes some points of one epilogue. Each output column that they load is a channel of the block: first one for
// each point's first load, then one for each point's second, and so on. Each load's channels are padded to the
// epilogue's UNIT.

// The type of a thread's running total. In f32 the rounding errors of a very long sum would add up.
#if DEPTH > 32768
typedef f64 Total;
#else
typedef f32 Total;
#endif

// Calls `work` with the block's epilogue, its first point and its number of points.
template <int INDEX = 0, class Work> DEVICE void with_block_points(const Args& a, int block, Work work) {
    const Epilogue<INDEX> epilogue{a};
    if constexpr (INDEX + 1 < EPILOGUES) {
        if (block >= epilogue.blocks()) return with_block_points<INDEX + 1>(a, block - epilogue.blocks(), work);
    }
    const int first = block * epilogue.block_points();
    work(epilogue, first, min(epilogue.block_points(), epilogue.points() - first));
}

template <class E> DEVICE int channels_per_load(E, int points) { return (points + E::UNIT - 1) / E::UNIT * E::UNIT; }

struct Channels {
    int count, per_load;
    // Whether all loads have weights of one format.
    bool is_uniform;
};

// Fills `sources` with the line of weights for each channel. Padding, and entries up to the next multiple of `unit`,
// repeat the channel before. For each real one, `visit` gets the channel and its line.
template <class Visit>
DEVICE Channels find_sources(const Args& a, const Rows& rows, Source* sources, int unit, Visit visit) {
    Channels channels;
    with_block_points(a, blockIdx.x, [&](auto epilogue, int first, int points) {
        const u32 each = channels_per_load(epilogue, points);
        channels = {(int)each * epilogue.COLUMNS, (int)each, epilogue.IS_UNIFORM};
        for (int entry = threadIdx.x; entry < (channels.count + unit - 1) / unit * unit; entry += blockDim.x) {
            const u32 channel = min(entry, channels.count - 1);
            const int load = channel / each, point = channel % each;
            sources[entry] = epilogue.weights(first + min(point, points - 1), load, rows.expert(a, load));
            if (entry < channels.count && point < points) visit(channel, sources[entry]);
        }
    });
    __syncthreads();
    return channels;
}

// The products that neighbouring points of an epilogue load. They lie in shared memory as [K_SLICES][ROWS][pitch]
// partial sums.
template <class Wait> struct Products {
    const f32* sums;
    int pitch, per_load;
    Wait wait;

    template <int N> DEVICE void read(int load, T (&products)[N]) const {
        f32 totals[N] = {};
        UNROLL for (int k_slice = 0; k_slice < K_SLICES; k_slice++) {
            f32 parts[N];
            load_all(parts, sums + k_slice * ROWS * pitch + load * per_load);
            EACH(1, N) totals[e] += parts[e];
        }
        EACH(1, N) products[e] = narrow<T>(totals[e]);
    }
};

// Runs the block's epilogue on `threads` threads, of which this is number `thread`. Each calls `wait` once, when it
// has done all that it can without the products.
template <class Wait>
DEVICE void run_epilogue(const Args& a, const Rows& rows, const f32* sums, int pitch, int thread, int threads,
                         Wait wait) {
    with_block_points(a, blockIdx.x, [&](auto epilogue, int first, int points) {
        constexpr int WIDTH = decltype(epilogue)::WIDTH;
        const u32 vectors = points / WIDTH;
        const int items = rows.count * vectors, per_load = channels_per_load(epilogue, points);
        _Pragma("unroll 1") for (int start = 0; start < items; start += threads) {
            const u32 item = min(start + thread, items - 1);
            const int member = ROWS == 1 ? 0 : item / vectors, vector = item - member * vectors;
            const auto wait_once = [&] { if (start == 0) wait(); };
            const Products<decltype(wait_once)> products{sums + member * pitch + vector * WIDTH, pitch, per_load,
                                                         wait_once};
            epilogue.run(rows.row(member), first / WIDTH + vector, start + thread < items, products);
        }
    });
}

// The start of a row of the input.
DEVICE const T* input_row(const Args& a, int row) {
#if SHARED_INPUT
    return shared_input() + (ROWS == 1 ? 0 : row * DEPTH);
#else
    return input_start(a, row);
#endif
}

// Fills the shared input, if there is one, and calls `overlapped` as soon as that can overlap with it.
template <class F> DEVICE void prepare_input(const Args& a, F overlapped) {
#if SHARED_INPUT
    run_whole_body(a, overlapped);
    sync_first<THREADS>();
#else
    overlapped();
#endif
}

// Warp specialisation: THREADS threads run `multiply`, and EPILOGUE_THREADS more run the epilogue, so that its own
// loads are done by the time the products are. Without epilogue threads, the former run both.
template <class Multiply>
DEVICE void multiply_then_epilogue(const Args& a, const Rows& rows, const f32* sums, int pitch, Multiply multiply) {
    // The two kinds of thread reach this barrier from different places, which __syncthreads does not allow.
    const auto sync_with_epilogue = [] {
        asm volatile("barrier.sync 2, %0;" ::"n"(THREADS + EPILOGUE_THREADS) : "memory");
    };
    if (threadIdx.x >= THREADS + EPILOGUE_THREADS) return;
    const bool multiplies = EPILOGUE_THREADS == 0 || threadIdx.x < THREADS;
    if (multiplies) multiply();
    pdl_launch_dependents();
    if (EPILOGUE_THREADS == 0) run_epilogue(a, rows, sums, pitch, threadIdx.x, THREADS, sync_with_epilogue);
    else if (multiplies) sync_with_epilogue();
    else run_epilogue(a, rows, sums, pitch, threadIdx.x - THREADS, EPILOGUE_THREADS, sync_with_epilogue);
}
