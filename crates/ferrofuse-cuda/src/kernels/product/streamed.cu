// A product of up to ROWS rows whose weights are packed or routed. It runs at the rate of reading them.
//
// A team of SEGMENTS warps takes a tile of 16 slots at a time, and each of its warps every SEGMENTS-th chunk of that.
// Each team keeps a ring of stages on their way, and waits for no other until all its sums are done.

constexpr int TEAMS = THREADS / 32 / SEGMENTS, PIECE = 16 / sizeof(T);

// A place in a team's work.
struct Cursor {
    int tile, span, stage;

    template <class F> static constexpr int stages() {
        return RING_BYTES / F::STAGE_BYTES < MOST_STAGES ? RING_BYTES / F::STAGE_BYTES : MOST_STAGES;
    }

    // Moves on, and says whether that is to another tile.
    template <class F> DEVICE bool advance() {
        stage = stage + 1 == stages<F>() ? 0 : stage + 1;
        span += SPAN;
        if (span < F::CHUNKS) return false;
        tile += TEAMS, span = 0;
        return true;
    }
};

// A team's stages, and the cursor that fills them.
struct Pipeline {
    const int team, segment;
    const Source* const sources;
    Arrival* const arrivals;
    Cursor next;
    int end_tile;
    // A bit for each stage.
    u32 phases = 0;

    DEVICE Pipeline(const Source* sources, Arrival* all)
        : team(TEAMS == 1 ? 0 : uniform_warp() / SEGMENTS), segment(uniform_warp() % SEGMENTS), sources(sources),
          arrivals(all + team * MOST_STAGES) {}

    DEVICE Cursor start(int first_tile) const { return {first_tile + team, 0, 0}; }

    template <class F> DEVICE u8* staged(const Cursor& at) const {
        return shared_memory + INPUT_BYTES + team * RING_BYTES + at.stage * F::STAGE_BYTES;
    }

    DEVICE void sync() const {
        if (SEGMENTS == 1) __syncwarp();
        else barrier_wait(3 + team, 32 * SEGMENTS);
    }

    template <class F> DEVICE void fetch() {
        if (next.tile < end_tile) F::template copy<SEGMENTS>(staged<F>(next), sources + TILE * next.tile, next.span, arrivals[next.stage]);
        if (!BULK) commit_copies();
        next.advance<F>();
    }

    // Starts on the tiles from `first` to `end`, which have one format.
    template <class F> DEVICE void fill(int first, int end) {
        next = start(first), end_tile = end;
        _Pragma("unroll 1") for (int stage = 0; stage < Cursor::stages<F>(); stage++) fetch<F>();
    }

    template <class F> DEVICE void await(const Cursor& at) {
        arrivals[at.stage].wait(phases >> at.stage);
        phases ^= 1 << at.stage;
        if (!BULK) await_copies<Cursor::stages<F>() - 1>(), sync();
    }
};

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

// Multiplies the tiles that the pipeline has started on.
template <class F>
DEVICE void multiply(const Args& a, const Rows& rows, Pipeline& pipeline, int first_tile, int each_load, f32* partial_sums) {
    Sums<F> sums;
    Cursor now = pipeline.start(first_tile);
    _Pragma("unroll 1") while (now.tile < pipeline.end_tile) {
        const int tile = now.tile, load = FAN == 1 ? 0 : TILE * tile / each_load;
        const Source* lines = pipeline.sources + TILE * tile;
        const u8* stage = pipeline.staged<F>(now);
        _Pragma("unroll 1") for (int round = 0; round < SPAN / SEGMENTS; round++) {
            const int within = round * SEGMENTS + pipeline.segment;
            const bool is_inside = F::CHUNKS % SPAN == 0 || now.span + within < F::CHUNKS;
            if (is_inside) sums.load_inputs(a, rows, load, now.span + within);
            if (round == 0) pipeline.await<F>(now);
            if (is_inside) sums.add(F::line(stage, lines, now.span, within, 0), F::line(stage, lines, now.span, within, 1));
        }
        pipeline.sync();
        pipeline.fetch<F>();
        if (now.advance<F>()) sums.flush(partial_sums + pipeline.segment * ROWS * a.pitch + TILE * tile, a.pitch);
    }
}

KERNEL(THREADS + FINISHERS, RESIDENT) product(const __grid_constant__ Args a) {
    __shared__ Source sources[SLOTS];
    f32* sums = (f32*)(shared_memory + INPUT_BYTES + TEAMS * RING_BYTES);
    Arrival* arrivals = make_arrivals<TEAMS * MOST_STAGES>(1);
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
        Pipeline pipeline(sources, arrivals);
        const auto begin = [&](int first) {
            with_format(sources[TILE * first].format, [&](auto format) { pipeline.fill<decltype(format)>(first, first + together); });
        };
        prepare_input(a, [&] { begin(0); });
        _Pragma("unroll 1") for (int first = 0; first < tiles; first += together) {
            if (FORMATS > 1 && first > 0) begin(first);
            with_format(sources[TILE * first].format, [&](auto format) {
                multiply<decltype(format)>(a, rows, pipeline, first, slots.each_load, sums);
            });
        }
    });
}
