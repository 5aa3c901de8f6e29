// A product of up to ROWS rows whose weights are packed or routed. It runs at the rate of reading them.
//
// A team of SEGMENTS warps takes a tile of 16 slots at a time, and each of its warps every SEGMENTS-th chunk of that.
// Each warp keeps a ring of stages on their way, and waits for no other until all its sums are done.

constexpr int TEAMS = THREADS / 32 / SEGMENTS, PIECE = 16 / sizeof(T);

// A warp's place in its work.
struct Cursor {
    int tile, chunk, stage;

    DEVICE Cursor(int first_tile) : tile(first_tile + warp_index() / SEGMENTS), chunk(warp_index() % SEGMENTS), stage(0) {}

    template <class F> static constexpr int stages() { return RING_BYTES / F::STAGE_BYTES < 8 ? RING_BYTES / F::STAGE_BYTES : 8; }

    template <class F> DEVICE u8* staged() const {
        return shared_memory + INPUT_BYTES + warp_index() * RING_BYTES + stage * F::STAGE_BYTES;
    }

    // Moves on, and says whether that is to another tile.
    template <class F> DEVICE bool advance() {
        stage = stage + 1 == stages<F>() ? 0 : stage + 1;
        chunk += SEGMENTS;
        if (chunk < F::CHUNKS) return false;
        tile += TEAMS, chunk = warp_index() % SEGMENTS;
        return true;
    }
};

template <class F> DEVICE void fetch(Cursor& next, const Source* sources, int end_tile) {
    if (next.tile < end_tile) F::copy(next.staged<F>(), sources + TILE * next.tile, next.chunk);
    commit_copies();
    next.advance<F>();
}

template <class F> DEVICE void fill_ring(Cursor& next, const Source* sources, int end_tile) {
    _Pragma("unroll 1") for (int stage = 0; stage < Cursor::stages<F>(); stage++) fetch<F>(next, sources, end_tile);
}

// The 16 bytes of a row at a position, or zeros past its end.
template <class F> DEVICE uint4 input_piece(const T* row, int position) {
    return DEPTH % F::CHUNK == 0 || position < DEPTH ? *(const uint4*)(row + position) : uint4{};
}

#if TENSOR_CORES
// The sums of a tile. The lanes 4g to 4g + 3 supply row g of the input.
template <class F> struct Sums {
    Tile halves[2] = {};
    uint4 inputs[F::STEPS][RUN / PIECE] = {};

    DEVICE void load_inputs(const Args& a, const Rows& rows, int load, int chunk) {
        if (fragment_row() >= rows.count) return;
        const T* row = input_row(a, rows.input_row(fragment_row(), load));
        EACH(F::STEPS, RUN / PIECE) inputs[i][e] = input_piece<F>(row, chunk * F::CHUNK + i * STEP + RUN * quarter() + PIECE * e);
    }

    DEVICE void add(const Line& upper, const Line& lower) {
        EACH(F::STEPS, 2) {
            Decoded weights;
            F::decode(upper, i * STEP + e * HALF_RUN, weights.upper);
            F::decode(lower, i * STEP + e * HALF_RUN, weights.lower);
            weights.multiply(halves[e], inputs[i] + 2 * e);
        }
    }

    DEVICE void flush(f32* to, int pitch) {
        EACH(2, 2) {
            const int row = fragment_column() + e;
            if (row < ROWS) to[row * pitch + fragment_row() + 8 * i] = (halves[0][2 * i + e] + halves[1][2 * i + e]) * F::UNIT;
            halves[0][2 * i + e] = halves[1][2 * i + e] = 0;
        }
    }
};
#else
// The same on the ordinary arithmetic units, for f32 and for bf16 on sm_75.
template <class F> struct Sums {
    Total totals[2][ROWS] = {};
    const T* inputs[ROWS];
    int first;

    DEVICE void load_inputs(const Args& a, const Rows& rows, int load, int chunk) {
        EACH(ROWS, 1) inputs[i] = input_row(a, rows.input_row(min(i, rows.count - 1), load));
        first = chunk * F::CHUNK + RUN * quarter();
    }

    DEVICE void add(const Line& upper, const Line& lower) {
        UNROLL for (int part = 0; part < 2 * F::STEPS; part++) {
            const int fixed = part / 2 * STEP + part % 2 * HALF_RUN;
            f32 weights[2][HALF_RUN];
            F::decode(upper, fixed, weights[0]);
            F::decode(lower, fixed, weights[1]);
            UNROLL for (int row = 0; row < ROWS; row++) {
                uint4 pieces[HALF_RUN / PIECE];
                EACH(HALF_RUN / PIECE, 1) pieces[i] = input_piece<F>(inputs[row], first + fixed + PIECE * i);
                Pack<T, HALF_RUN> given;
                memcpy(&given, pieces, sizeof(given));
                f32 parts[2] = {};
                EACH(2, HALF_RUN) parts[i] = fmaf(weights[i][e], widen(given.at[e]), parts[i]);
                EACH(2, 1) totals[i][row] += parts[i];
            }
        }
    }

    DEVICE void flush(f32* to, int pitch) {
        EACH(2, ROWS) {
            const f32 sum = lanes_sum<4>(totals[i][e]);
            if (quarter() == 0) to[e * pitch + fragment_row() + 8 * i] = sum;
            totals[i][e] = 0;
        }
    }
};
#endif

// Multiplies the tiles from `first_tile` to `end_tile`, which have one format. `next` has filled the ring.
template <class F>
DEVICE void multiply(const Args& a, const Rows& rows, const Source* sources, int first_tile, int end_tile, int each_load,
                     Cursor& next, f32* partial_sums) {
    Sums<F> sums;
    Cursor now(first_tile);
    _Pragma("unroll 1") while (now.tile < end_tile) {
        const int tile = now.tile;
        sums.load_inputs(a, rows, FAN == 1 ? 0 : TILE * tile / each_load, now.chunk);
        await_copies<Cursor::stages<F>() - 1>();
        __syncwarp();
        const Source* lines = sources + TILE * tile;
        sums.add(F::line(now.staged<F>(), lines, now.chunk, 0), F::line(now.staged<F>(), lines, now.chunk, 1));
        __syncwarp();
        fetch<F>(next, sources, end_tile);
        if (now.advance<F>()) sums.flush(partial_sums + warp_index() % SEGMENTS * ROWS * a.pitch + TILE * tile, a.pitch);
    }
}

KERNEL(THREADS + FINISHERS, RESIDENT) product(const __grid_constant__ Args a) {
    __shared__ Source sources[SLOTS];
    f32* sums = (f32*)(shared_memory + INPUT_BYTES + THREADS / 32 * RING_BYTES);
    const auto look_ahead = [&](int slot, const Source& source) {
        if (slot < a.prefetched_lines) with_format(source.format, [&](auto format) { format.prefetch_line(source); });
    };
    const auto no_look_ahead = [](int, const Source&) {};
    load_grids();
#if ROUTING == UNROUTED
    const Rows rows(a);
    const Slots slots = find_sources(a, rows, sources, TILE, look_ahead);
#if SHARED_INPUT
    if (blockIdx.x == 0 && threadIdx.x == THREADS - 1) prefetch_body(a);
#endif
    await_inputs();
#else
    // A sum over experts follows another product with the same routing, which is therefore likely to be there already. If
    // it is not, this only prefetches the wrong lines.
    if (FAN > 1 && Rows(a).count > 0) find_sources(a, Rows(a), sources, TILE, look_ahead);
    await_inputs();
    const Rows rows(a);
    if (rows.count == 0) return;
    const Slots slots = find_sources(a, rows, sources, TILE, no_look_ahead);
#endif

    multiply_and_finish(a, rows, sums, a.pitch, [&] {
        const int tiles = divide_up(slots.count, TILE), together = FORMATS == 1 || slots.is_uniform ? tiles : slots.each_load / TILE;
        Cursor next(0);
        const auto begin = [&](int first) {
            next = Cursor(first);
            with_format(sources[TILE * first].format, [&](auto format) { fill_ring<decltype(format)>(next, sources, first + together); });
        };
        prepare_input(a, [&] { begin(0); });
        _Pragma("unroll 1") for (int first = 0; first < tiles; first += together) {
            if (FORMATS > 1 && first > 0) begin(first);
            with_format(sources[TILE * first].format, [&](auto format) {
                multiply<decltype(format)>(a, rows, sources, first, first + together, slots.each_load, next, sums);
            });
        }
    });
}
