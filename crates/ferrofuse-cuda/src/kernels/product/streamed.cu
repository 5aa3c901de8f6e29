// A memory-bound product of up to ROWS rows whose weights are packed or routed.
//
// A thread group of K_SLICES consumer warps takes a tile of 16 channels at a time, and each of its warps every
// K_SLICES-th chunk of that. Each group has a ring of RING_STAGES stages in shared memory, and waits for no other until
// all its sums are done. With USE_TMA, producer warps keep the rings full and signal through mbarriers, so that not
// even the warps of a group wait for each other. Otherwise a group fills its own ring with `cp.async`.

constexpr int THREAD_GROUPS = THREADS / 32 / K_SLICES;

struct Rings {
    const Source* sources;
    int tiles;
    StageBarrier *full_barriers, *empty_barriers;

    DEVICE Rings(const Source* sources)
        : sources(sources),
          full_barriers(make_stage_barriers<0, THREAD_GROUPS * RING_STAGES>(TMA_ISSUERS)),
          empty_barriers(make_stage_barriers<1, THREAD_GROUPS * RING_STAGES>(K_SLICES)) {}
};

// A stage of a ring, and the phase of its mbarriers.
struct Cursor {
    int thread_group, stage = 0;
    u32 ring_phase = 0;

    DEVICE int number() const { return thread_group * RING_STAGES + stage; }
    DEVICE u8* memory() const { return shared_memory + INPUT_BYTES + DIGITS_BYTES + number() * RING_STAGE_BYTES; }

    DEVICE void advance() {
        if (++stage == RING_STAGES) stage = 0, ring_phase++;
    }
};

// The producer's state for one ring: the next span to load.
struct Producer {
    Cursor at;
    int tile, span;

    DEVICE void start(int thread_group) { at.thread_group = tile = thread_group, span = 0; }

    // WARPS neighbouring warps start to copy it, if there is one.
    template <int WARPS> DEVICE void fill(const Rings& rings) {
        if (tile < rings.tiles) {
            const Source* lines = rings.sources + TILE * tile;
            rings.empty_barriers[at.number()].wait(at.ring_phase - 1);
            // A lane that starts no copy must not fall a phase behind.
            if (USE_TMA) __syncwarp();
            with_format(lines->format, [&](auto format) {
                format.template copy<WARPS>(at.memory(), lines, span, rings.full_barriers[at.number()]);
                span += SPAN;
                if (span >= format.CHUNKS) tile += THREAD_GROUPS, span = 0;
            });
        }
        if (!USE_TMA) cp_async_commit();
        at.advance();
    }
};

#if USE_TMA
// The loop of a producer warp, which serves several rings in turn, or shares one with other warps.
DEVICE void run_producer(const Rings& rings) {
    constexpr int WARPS = PRODUCER_THREADS / 32, WARPS_PER_RING = divide_up(WARPS, THREAD_GROUPS),
                  RINGS_PER_WARP = THREAD_GROUPS * WARPS_PER_RING / WARPS;
    const int warp = uniform_warp() - THREADS / 32;
    if (warp >= WARPS) return;
    Producer producers[RINGS_PER_WARP];
    EACH(RINGS_PER_WARP, 1) producers[i].start(i * WARPS + warp / WARPS_PER_RING);
    for (bool has_work = true; has_work;) {
        has_work = false;
        EACH(RINGS_PER_WARP, 1) producers[i].fill<WARPS_PER_RING>(rings), has_work |= producers[i].tile < rings.tiles;
    }
}

// A consumer warp's position in its ring.
struct Consumer {
    Cursor at;

    DEVICE void start(const Rings&, int thread_group) { at.thread_group = thread_group; }
    DEVICE void consumer_wait(const Rings& rings) const { rings.full_barriers[at.number()].wait(at.ring_phase); }

    DEVICE void consumer_release(const Rings& rings) {
        __syncwarp();
        if (lane_index() == 0) rings.empty_barriers[at.number()].arrive();
        at.advance();
    }
};
#else
DEVICE void run_producer(const Rings&) {}

struct Consumer {
    Cursor at;
    Producer producer;

    DEVICE void start(const Rings& rings, int thread_group) {
        at.thread_group = thread_group, producer.start(thread_group);
        _Pragma("unroll 1") for (int stage = 0; stage < RING_STAGES; stage++) producer.fill<K_SLICES>(rings);
    }

    DEVICE void sync() const {
        if (K_SLICES == 1) __syncwarp();
        else named_barrier_sync(3 + at.thread_group, 32 * K_SLICES);
    }

    DEVICE void consumer_wait(const Rings&) const { cp_async_wait<RING_STAGES - 1>(), sync(); }
    DEVICE void consumer_release(const Rings& rings) { sync(), producer.fill<K_SLICES>(rings), at.advance(); }
};
#endif

// Prefetches the first lines of a block into L2. A warp issues only one such instruction at a time, so a lane takes all
// the lines after its own that follow each other in memory.
DEVICE void prefetch_lines(const Source* sources, int count) {
    for (int first = 32 * warp_index(); first < count; first += blockDim.x) {
        const int line = first + lane_index();
        const Source source = sources[min(line, count - 1)], before = sources[min(max(line - 1, first), count - 1)];
        bool follows = false;
        with_format(source.format, [&](auto format) { follows = format.follows(source, before); });
        const u32 later_starts = __ballot_sync(ALL_LANES, !follows) >> 1 >> lane_index();
        const int run = later_starts ? __ffs(later_starts) : 32 - lane_index();
        const bool is_padding = lane_index() > 0 && source.planes[0] == before.planes[0];
        if (follows || is_padding) continue;
        with_format(source.format, [&](auto format) { format.prefetch_lines(source, run); });
    }
}

// Multiplies this warp's chunks of a tile.
template <class F, class Sums>
DEVICE void multiply(const Args& a, const Rows& rows, const Rings& rings, Consumer& consumer, int tile, int load,
                     int k_slice, f32* to) {
    const Source* lines = rings.sources + TILE * tile;
    Sums sums(a, rows, load);
    _Pragma("unroll 1") for (int span = 0; span < F::CHUNKS; span += SPAN) {
        const u8* stage = consumer.at.memory();
        _Pragma("unroll 1") for (int round = 0; round < SPAN / K_SLICES; round++) {
            const int within = round * K_SLICES + k_slice;
            const bool is_inside = F::CHUNKS % SPAN == 0 || span + within < F::CHUNKS;
            if (is_inside) sums.load_inputs(span + within);
            if (round == 0) consumer.consumer_wait(rings);
            if (is_inside) sums.add(F::line(stage, lines, span, within, 0), F::line(stage, lines, span, within, 1));
        }
        consumer.consumer_release(rings);
    }
    sums.store(to + k_slice * ROWS * a.pitch + TILE * tile, a.pitch);
}

KERNEL(THREADS + (EPILOGUE_THREADS > PRODUCER_THREADS ? EPILOGUE_THREADS : PRODUCER_THREADS), BLOCKS_PER_SM)
product(const __grid_constant__ Args a) {
    __shared__ Source sources[CHANNELS];
    f32* sums = (f32*)(shared_memory + INPUT_BYTES + DIGITS_BYTES + THREAD_GROUPS * RING_STAGES * RING_STAGE_BYTES);
    Rings rings(sources);
    const bool is_producer = threadIdx.x >= THREADS;
    const auto no_visit = [](int, const Source&) {};
    load_grids();
#if ROUTING == UNROUTED
    const Rows rows(a);
    const Channels channels = find_sources(a, rows, sources, TILE, no_visit);
#if SHARED_INPUT
    if (blockIdx.x == 0 && threadIdx.x == THREADS - 1) prefetch_body(a);
#endif
    // Weights that no earlier kernel writes can fill the rings while that kernel runs.
    const bool loads_early = USE_TMA && a.weights_are_constant;
    if (!loads_early) prefetch_lines(sources, min(channels.count, a.prefetched_lines));
    if (!(loads_early && is_producer)) pdl_wait();
#else
    // A sum over experts follows another product with the same routing, which is therefore likely to be there already.
    // If it is not, this only prefetches the wrong lines.
    if (SUMMED_EXPERTS > 1 && Rows(a).count > 0) {
        prefetch_lines(sources, min(find_sources(a, Rows(a), sources, TILE, no_visit).count, a.prefetched_lines));
        __syncthreads();
    }
    pdl_wait();
    const Rows rows(a);
    if (rows.count == 0) return;
    const Channels channels = find_sources(a, rows, sources, TILE, no_visit);
#endif
    rings.tiles = divide_up(channels.count, TILE);

    if (is_producer) run_producer(rings), pdl_wait();
    else pdl_launch_dependents();
    multiply_then_epilogue(a, rows, sums, a.pitch, [&] {
        const int thread_group = THREAD_GROUPS == 1 ? 0 : uniform_warp() / K_SLICES,
                  k_slice = uniform_warp() % K_SLICES;
        Consumer consumer;
        prepare_input(a, [&] { consumer.start(rings, thread_group); });
        if (DIGITS_BYTES > 0) write_digits(a, rows);
        _Pragma("unroll 1") for (int tile = thread_group; tile < rings.tiles; tile += THREAD_GROUPS) {
            const int load = SUMMED_EXPERTS == 1 ? 0 : TILE * tile / channels.per_load;
            with_format(sources[TILE * tile].format, [&](auto format) {
                typedef decltype(format) F;
                // Most experts have fewer rows than a block has room for.
                constexpr int FEWER = ROUTING == UNROUTED ? ROWS : divide_up(ROWS, 2),
                              FEWEST = ROUTING == UNROUTED ? ROWS : divide_up(ROWS, 4);
                if constexpr (DIGITS_BYTES == 0 || !F::HAS_INTEGERS)
                    multiply<F, FloatSums<F>>(a, rows, rings, consumer, tile, load, k_slice, sums);
                else if (FEWEST < ROWS && rows.count <= FEWEST)
                    multiply<F, IntegerSums<F, FEWEST>>(a, rows, rings, consumer, tile, load, k_slice, sums);
                else if (FEWER < ROWS && rows.count <= FEWER)
                    multiply<F, IntegerSums<F, FEWER>>(a, rows, rings, consumer, tile, load, k_slice, sums);
                else multiply<F, IntegerSums<F, ROWS>>(a, rows, rings, consumer, tile, load, k_slice, sums);
            });
        }
    });
}
