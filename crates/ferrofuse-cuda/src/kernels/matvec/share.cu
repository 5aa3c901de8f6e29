// How a block of a matvec finds its columns, streams their weights and finishes its points.
//
// A block takes some points of one epilogue. Each column that they load is a slot: first one for each point's first
// load, then one for each point's second, and so on.

// Calls `work` with the block's epilogue, its first point and its number of points.
template <int INDEX = 0, class Work> DEVICE void with_share(const Args& a, int block, Work work) {
    const Epilogue<INDEX> epilogue{a};
    if constexpr (INDEX + 1 < EPILOGUES) {
        if (block >= epilogue.blocks()) return with_share<INDEX + 1>(a, block - epilogue.blocks(), work);
    }
    const int first = block * epilogue.share();
    work(epilogue, first, min(epilogue.share(), epilogue.points() - first));
}

// Fills `sources` with the row of weights for each slot, and gives the number of slots. Entries past those repeat the
// last. For each real one, `ahead` gets the slot and its row.
template <class Ahead> DEVICE int find_sources(const Args& a, const T** sources, int entries, Ahead ahead) {
    int slots;
    with_share(a, blockIdx.x, [&](auto epilogue, int first, int points) {
        slots = points * epilogue.COLUMNS;
        for (int entry = threadIdx.x; entry < max(slots, entries); entry += blockDim.x) {
            const u32 slot = min(entry, slots - 1);
            sources[entry] = epilogue.weights(first + slot % points, slot / points);
            if (entry < slots) ahead(slot, sources[entry]);
        }
    });
    __syncthreads();
    return slots;
}

typedef Word<sizeof(T) * VECTOR>::Type Weights;

// Loads weights, which are used once and so pass L1 by.
DEVICE Weights stream(const T* from) {
#if ARCH >= 80 && VECTOR_BYTES == 16
    uint4 words;
    asm volatile("ld.global.L1::no_allocate" LOAD_HINT ".v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from)
                 : "memory");
    return words;
#else
    return __ldcs((const Weights*)from);
#endif
}

// Runs `steps` steps, each fetched STAGES steps before it is used. `begin` gets a function that fetches the first.
template <class Batch, class Fetch, class Begin, class Use>
DEVICE void pipeline(int steps, Fetch fetch, Begin begin, Use use) {
    Batch ring[STAGES] = {};
    begin([&] {
        // The two barriers keep the assembler from moving these loads before the prologue's own, or after its sums.
        __syncwarp();
        fetch(ring[0], 0);
        __syncwarp();
    });
    UNROLL for (int stage = 1; stage < STAGES; stage++) fetch(ring[stage], stage);
    _Pragma("unroll 1") for (int step = 0; step < steps; step += STAGES) {
        UNROLL for (int stage = 0; stage < STAGES; stage++) {
            if (stage > 0 && step + stage >= steps) return;
            use(ring[stage], step + stage);
            fetch(ring[stage], step + stage + STAGES);
        }
    }
}

// The products that one point of an epilogue loads. They lie in shared memory as [SEGMENTS][ROWS][pitch] partial sums.
template <class Wait> struct Products {
    const f32* sums;
    int pitch, points;
    Wait wait;

    DEVICE T operator[](int load) const {
        f32 sum = 0;
        UNROLL for (int segment = 0; segment < SEGMENTS; segment++) sum += sums[segment * ROWS * pitch + load * points];
        return narrow<T>(sum);
    }
};

// Runs the block's epilogue on `threads` threads, of which this is number `thread`. Each calls `wait` once, when it
// has done all that it can without the products.
template <class Wait>
DEVICE void finish(const Args& a, const f32* sums, int pitch, int thread, int threads, Wait wait) {
    const int first_row = blockIdx.y * ROWS, rows = min(ROWS, a.rows - first_row);
    with_share(a, blockIdx.x, [&](auto epilogue, int first, int points) {
        _Pragma("unroll 1") for (int start = 0; start < rows * points; start += threads) {
            const u32 item = min(start + thread, rows * points - 1);
            const int row = ROWS == 1 ? 0 : item / points, point = item - row * points;
            const auto wait_once = [&] { if (start == 0) wait(); };
            const Products<decltype(wait_once)> products{sums + row * pitch + point, pitch, points, wait_once};
            epilogue.run(first_row + row, first + point, start + thread < rows * points, products);
        }
    });
}
