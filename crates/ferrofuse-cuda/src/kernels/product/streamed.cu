// A product of up to ROWS rows whose weights are packed or routed. It runs at the rate of reading them.
//
// A team of SEGMENTS warps takes a tile of 16 slots at a time, and each of its warps every SEGMENTS-th chunk of that.
// Each team has a ring of RING_STAGES stages, and waits for no other until all its sums are done. With BULK, further warps keep
// the rings full, so that not even the warps of a team wait for each other. Otherwise a team fills its own.

constexpr int TEAMS = THREADS / 32 / SEGMENTS;

struct Rings {
    const Source* sources;
    int tiles;
    Arrival *filled, *drained;

    DEVICE Rings(const Source* sources)
        : sources(sources), filled(make_arrivals<0, TEAMS * RING_STAGES>(STARTERS)), drained(make_arrivals<1, TEAMS * RING_STAGES>(SEGMENTS)) {}
};

// A place in a team's ring.
struct Cursor {
    int team, stage = 0;
    u32 lap = 0;

    DEVICE int number() const { return team * RING_STAGES + stage; }
    DEVICE u8* memory() const { return shared_memory + INPUT_BYTES + DIGITS_BYTES + number() * RING_STAGE_BYTES; }

    DEVICE void advance() {
        if (++stage == RING_STAGES) stage = 0, lap++;
    }
};

// The next span that a team's ring is to get.
struct Filler {
    Cursor at;
    int tile, span;

    DEVICE void start(int team) { at.team = tile = team, span = 0; }

    // WARPS neighbouring warps start to copy it, if there is one.
    template <int WARPS> DEVICE void fill(const Rings& rings) {
        if (tile < rings.tiles) {
            const Source* lines = rings.sources + TILE * tile;
            rings.drained[at.number()].wait(at.lap - 1);
            // A lane that starts no copy must not fall a lap behind.
            if (BULK) __syncwarp();
            with_format(lines->format, [&](auto format) {
                format.template copy<WARPS>(at.memory(), lines, span, rings.filled[at.number()]);
                span += SPAN;
                if (span >= format.CHUNKS) tile += TEAMS, span = 0;
            });
        }
        if (!BULK) commit_copies();
        at.advance();
    }
};

#if BULK
// The work of a copying warp, which serves some teams in turn, or shares one with others.
DEVICE void keep_full(const Rings& rings) {
    constexpr int WARPS = COPY_THREADS / 32, SHARERS = divide_up(WARPS, TEAMS), SERVED = TEAMS * SHARERS / WARPS;
    const int warp = uniform_warp() - THREADS / 32;
    if (warp >= WARPS) return;
    Filler fillers[SERVED];
    EACH(SERVED, 1) fillers[i].start(i * WARPS + warp / SHARERS);
    for (bool is_left = true; is_left;) {
        is_left = false;
        EACH(SERVED, 1) fillers[i].fill<SHARERS>(rings), is_left |= fillers[i].tile < rings.tiles;
    }
}

// A warp's way through its team's ring.
struct Reader {
    Cursor at;

    DEVICE void start(const Rings&, int team) { at.team = team; }
    DEVICE void await(const Rings& rings) const { rings.filled[at.number()].wait(at.lap); }

    DEVICE void release(const Rings& rings) {
        __syncwarp();
        if (lane_index() == 0) rings.drained[at.number()].arrive();
        at.advance();
    }
};
#else
DEVICE void keep_full(const Rings&) {}

struct Reader {
    Cursor at;
    Filler filler;

    DEVICE void start(const Rings& rings, int team) {
        at.team = team, filler.start(team);
        _Pragma("unroll 1") for (int stage = 0; stage < RING_STAGES; stage++) filler.fill<SEGMENTS>(rings);
    }

    DEVICE void sync() const {
        if (SEGMENTS == 1) __syncwarp();
        else barrier_wait(3 + at.team, 32 * SEGMENTS);
    }

    DEVICE void await(const Rings&) const { await_copies<RING_STAGES - 1>(), sync(); }
    DEVICE void release(const Rings& rings) { sync(), filler.fill<SEGMENTS>(rings), at.advance(); }
};
#endif

// Multiplies this warp's chunks of a tile.
template <class F, class Sums>
DEVICE void multiply(const Args& a, const Rows& rows, const Rings& rings, Reader& reader, int tile, int load, int segment, f32* to) {
    const Source* lines = rings.sources + TILE * tile;
    Sums sums(a, rows, load);
    _Pragma("unroll 1") for (int span = 0; span < F::CHUNKS; span += SPAN) {
        const u8* stage = reader.at.memory();
        _Pragma("unroll 1") for (int round = 0; round < SPAN / SEGMENTS; round++) {
            const int within = round * SEGMENTS + segment;
            const bool is_inside = F::CHUNKS % SPAN == 0 || span + within < F::CHUNKS;
            if (is_inside) sums.load_inputs(span + within);
            if (round == 0) reader.await(rings);
            if (is_inside) sums.add(F::line(stage, lines, span, within, 0), F::line(stage, lines, span, within, 1));
        }
        reader.release(rings);
    }
    sums.store(to + segment * ROWS * a.pitch + TILE * tile, a.pitch);
}

KERNEL(THREADS + (FINISHERS > COPY_THREADS ? FINISHERS : COPY_THREADS), RESIDENT) product(const __grid_constant__ Args a) {
    __shared__ Source sources[SLOTS];
    f32* sums = (f32*)(shared_memory + INPUT_BYTES + DIGITS_BYTES + TEAMS * RING_STAGES * RING_STAGE_BYTES);
    Rings rings(sources);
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
    rings.tiles = divide_up(slots.count, TILE);

    release_next();
    if (threadIdx.x >= THREADS) keep_full(rings);
    multiply_and_finish(a, rows, sums, a.pitch, [&] {
        const int team = TEAMS == 1 ? 0 : uniform_warp() / SEGMENTS, segment = uniform_warp() % SEGMENTS;
        Reader reader;
        prepare_input(a, [&] { reader.start(rings, team); });
        if (DIGITS_BYTES > 0) write_digits(a, rows);
        _Pragma("unroll 1") for (int tile = team; tile < rings.tiles; tile += TEAMS) {
            const int load = FAN == 1 ? 0 : TILE * tile / slots.each_load;
            with_format(sources[TILE * tile].format, [&](auto format) {
                typedef decltype(format) F;
                // Most experts have fewer rows than a block has room for.
                constexpr int FEWER = ROUTING == UNROUTED ? ROWS : divide_up(ROWS, 2), FEWEST = ROUTING == UNROUTED ? ROWS : divide_up(ROWS, 4);
                if constexpr (DIGITS_BYTES == 0 || !F::HAS_INTEGERS) multiply<F, FloatSums<F>>(a, rows, rings, reader, tile, load, segment, sums);
                else if (FEWEST < ROWS && rows.count <= FEWEST) multiply<F, IntegerSums<F, FEWEST>>(a, rows, rings, reader, tile, load, segment, sums);
                else if (FEWER < ROWS && rows.count <= FEWER) multiply<F, IntegerSums<F, FEWER>>(a, rows, rings, reader, tile, load, segment, sums);
                else multiply<F, IntegerSums<F, ROWS>>(a, rows, rings, reader, tile, load, segment, sums);
            });
        }
    });
}
