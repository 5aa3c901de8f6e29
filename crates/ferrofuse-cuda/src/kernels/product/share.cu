// How a block of a product finds its columns and finishes its points.
//
// A block takes some points of one epilogue. Each column that they load is a slot: first one for each point's first
// load, then one for each point's second, and so on. Each load's slots are padded to the epilogue's UNIT.

// What a thread adds the steps of a sum in. The rounding errors of a very long one would add up in f32.
#if DEPTH > 32768
typedef f64 Total;
#else
typedef f32 Total;
#endif

// Calls `work` with the block's epilogue, its first point and its number of points.
template <int INDEX = 0, class Work> DEVICE void with_share(const Args& a, int block, Work work) {
    const Epilogue<INDEX> epilogue{a};
    if constexpr (INDEX + 1 < EPILOGUES) {
        if (block >= epilogue.blocks()) return with_share<INDEX + 1>(a, block - epilogue.blocks(), work);
    }
    const int first = block * epilogue.share();
    work(epilogue, first, min(epilogue.share(), epilogue.points() - first));
}

template <class E> DEVICE int slots_of_load(E, int points) { return (points + E::UNIT - 1) / E::UNIT * E::UNIT; }

struct Slots {
    int count, each_load;
    // Whether all loads have weights of one format.
    bool is_uniform;
};

// Fills `sources` with the line of weights for each slot. Padding, and entries up to the next multiple of `unit`, repeat
// the slot before. For each real one, `ahead` gets the slot and its line.
template <class Ahead>
DEVICE Slots find_sources(const Args& a, const Rows& rows, Source* sources, int unit, Ahead ahead) {
    Slots slots;
    with_share(a, blockIdx.x, [&](auto epilogue, int first, int points) {
        const u32 each = slots_of_load(epilogue, points);
        slots = {(int)each * epilogue.COLUMNS, (int)each, epilogue.IS_UNIFORM};
        for (int entry = threadIdx.x; entry < (slots.count + unit - 1) / unit * unit; entry += blockDim.x) {
            const u32 slot = min(entry, slots.count - 1);
            const int load = slot / each, point = slot % each;
            sources[entry] = epilogue.weights(first + min(point, points - 1), load, rows.expert(a, load));
            if (entry < slots.count && point < points) ahead(slot, sources[entry]);
        }
    });
    __syncthreads();
    return slots;
}

// The products that neighbouring points of an epilogue load. They lie in shared memory as [SEGMENTS][ROWS][pitch] partial
// sums.
template <class Wait> struct Products {
    const f32* sums;
    int pitch, each_load;
    Wait wait;

    template <int N> DEVICE void read(int load, T (&products)[N]) const {
        f32 totals[N] = {};
        UNROLL for (int segment = 0; segment < SEGMENTS; segment++) {
            f32 parts[N];
            load_all(parts, sums + segment * ROWS * pitch + load * each_load);
            EACH(1, N) totals[e] += parts[e];
        }
        EACH(1, N) products[e] = narrow<T>(totals[e]);
    }
};

// Runs the block's epilogue on `threads` threads, of which this is number `thread`. Each calls `wait` once, when it
// has done all that it can without the products.
template <class Wait>
DEVICE void finish(const Args& a, const Rows& rows, const f32* sums, int pitch, int thread, int threads, Wait wait) {
    with_share(a, blockIdx.x, [&](auto epilogue, int first, int points) {
        constexpr int WIDTH = decltype(epilogue)::WIDTH;
        const u32 vectors = points / WIDTH;
        const int items = rows.count * vectors, each_load = slots_of_load(epilogue, points);
        _Pragma("unroll 1") for (int start = 0; start < items; start += threads) {
            const u32 item = min(start + thread, items - 1);
            const int member = ROWS == 1 ? 0 : item / vectors, vector = item - member * vectors;
            const auto wait_once = [&] { if (start == 0) wait(); };
            const Products<decltype(wait_once)> products{sums + member * pitch + vector * WIDTH, pitch, each_load, wait_once};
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

// Fills the shared input, if there is one, and calls `meanwhile` as soon as that can overlap with it.
template <class F> DEVICE void prepare_input(const Args& a, F meanwhile) {
#if SHARED_INPUT
    run_whole_body(a, meanwhile);
    sync_first<THREADS>();
#else
    meanwhile();
#endif
}

// THREADS threads run `multiply` and FINISHERS more the epilogue, so that its own loads are done by the time the products
// are. With no finishers, the first run both.
template <class Multiply>
DEVICE void multiply_and_finish(const Args& a, const Rows& rows, const f32* sums, int pitch, Multiply multiply) {
    // The two kinds of thread reach this barrier from different places, which __syncthreads does not allow.
    const auto meet = [] { asm volatile("barrier.sync 2, %0;" ::"n"(THREADS + FINISHERS) : "memory"); };
    if (threadIdx.x >= THREADS + FINISHERS) return;
    const bool multiplies = FINISHERS == 0 || threadIdx.x < THREADS;
    if (multiplies) multiply();
    release_next();
    if (FINISHERS == 0) finish(a, rows, sums, pitch, threadIdx.x, THREADS, meet);
    else if (multiplies) meet();
    else finish(a, rows, sums, pitch, threadIdx.x - THREADS, FINISHERS, meet);
}
