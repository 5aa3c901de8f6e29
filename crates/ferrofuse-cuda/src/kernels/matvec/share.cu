// How a block of a matvec finds its columns and finishes its points.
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
template <class Ahead> DEVICE int find_sources(const Args& a, Source* sources, int entries, Ahead ahead) {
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
