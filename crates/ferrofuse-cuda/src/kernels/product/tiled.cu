// A product of many rows whose weights are packed or routed, on tensor cores. A block takes ROWS rows and SLOTS slots.
//
// Each warp takes TILES tiles of 16 slots, whose spans it stages for itself and decodes once for all rows. The block
// stages the input together, a step at a time. Both have two stages. With SPLIT_DEPTH, the blocks along z each take a
// part of the depth, and the last to finish adds all parts in their order.

constexpr int GROUPS = ROWS / 8, PITCH = SLOTS + 4, PIECES = STEP / 8, ALL_STEPS = (DEPTH + STEP - 1) / STEP;
constexpr int ROWS_AT_ONCE = THREADS / PIECES, PASSES = (ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;

// A step of the input is ROWS rows of PIECES pieces. The swizzle puts those that a quarter of a warp reads together in
// different banks.
constexpr int ROW_BYTES = 16 * PIECES, INPUT_STAGE_BYTES = ROWS * ROW_BYTES;

DEVICE u32 piece_offset(u32 row, u32 piece) { return row * ROW_BYTES + 16 * (piece ^ (row & 1) ^ (piece >> 3 << 1)); }

// The pieces of the input that a thread copies, and those that it multiplies.
struct Input {
    const T* starts[PASSES];
    u32 copied, multiplied[4];
    int rows_left;

    DEVICE Input(const Args& a, const Rows& rows) {
        const int row = threadIdx.x / PIECES;
        EACH(PASSES, 1) starts[i] = held(input_row(a, rows.input_row(min(i * ROWS_AT_ONCE + row, rows.count - 1), 0)) + 8 * piece());
        EACH(4, 1) multiplied[i] = held(piece_offset(fragment_row(), 4 * quarter() + i));
        copied = held(piece_offset(row, piece())), rows_left = held(rows.count - row);
    }

    static DEVICE int piece() { return threadIdx.x % PIECES; }
    static DEVICE u8* stage(u32 step) { return shared_memory + step % 2 * INPUT_STAGE_BYTES; }

    DEVICE void copy(int step) const {
        const bool is_inside = DEPTH % STEP == 0 || step * STEP + 8 * piece() < DEPTH;
        EACH(PASSES, 1) {
            if (i * ROWS_AT_ONCE < rows_left) copy_async(stage(step) + copied + i * ROWS_AT_ONCE * ROW_BYTES, starts[i] + step * STEP, is_inside);
        }
    }

    // One of the four pieces of this lane's run, in a group of 8 rows.
    DEVICE uint4 read(int step, int group, int number) const { return *(const uint4*)(stage(step) + multiplied[number] + group * 8 * ROW_BYTES); }
};

// Adds the products of the steps from `first` to `end` for the first USED groups of 8 rows. Warps with other formats, or
// with no slots, go through the same barriers.
template <class F, int USED>
DEVICE void multiply(const Input& input, const Source* tiles, Arrival* arrivals, bool has_slots, int first, int end,
                     Tile (&sums)[TILES][GROUPS]) {
    const int first_chunk = first / F::STEPS, warp = uniform_warp();
    // Spans are numbered from the block's first.
    const auto stage = [&](u32 span, int tile) {
        return shared_memory + 2 * INPUT_STAGE_BYTES + warp * RING_BYTES + (span % 2 * TILES + tile) * F::STAGE_BYTES;
    };
    const auto fetch = [&](u32 span) {
        const int chunk = first_chunk + span * SPAN;
        if (has_slots && chunk * F::STEPS < end) EACH(TILES, 1) F::template copy<1>(stage(span, i), tiles + TILE * i, chunk, arrivals[span % 2]);
    };
    input.copy(first);
    fetch(0);
    commit_copies();
    _Pragma("unroll 1") for (int chunk = first_chunk; chunk * F::STEPS < end; chunk++) {
        const u32 span = u32(chunk - first_chunk) / SPAN, in_span = u32(chunk - first_chunk) % SPAN;
        UNROLL for (int within = 0; within < F::STEPS; within++) {
            const int step = chunk * F::STEPS + within;
            if (ALL_STEPS % F::STEPS != 0 && step == end) break;
            // The next span of weights is the latest group of copies, and has until its own first step.
            if (within == 1 && !BULK) await_copies<1>();
            else await_copies<0>();
            asm volatile("barrier.sync 1;" ::: "memory");
            if (step + 1 < end) input.copy(step + 1);
            commit_copies();
            if (within == 0 && in_span == 0) fetch(span + 1);
            if (within == 0 && !BULK) commit_copies();
            if (!has_slots) continue;
            if (within == 0 && in_span == 0) arrivals[span % 2].wait(span / 2);

            UNROLL for (int half = 0; half < 2; half++) {
                Decoded weights[TILES];
                EACH(TILES, 1) {
                    const int fixed = within * STEP + half * HALF_RUN;
                    F::decode(F::line(stage(span, i), tiles + TILE * i, chunk - in_span, in_span, 0), fixed, weights[i].upper);
                    F::decode(F::line(stage(span, i), tiles + TILE * i, chunk - in_span, in_span, 1), fixed, weights[i].lower);
                }
                UNROLL for (int group = 0; group < USED; group++) {
                    uint4 inputs[2];
                    EACH(2, 1) inputs[i] = input.read(step, group, 2 * half + i);
                    EACH(TILES, 1) weights[i].multiply(sums[i][group], inputs);
                }
            }
        }
    }
    EACH(TILES, 4 * USED) sums[i][e / 4][e % 4] *= F::UNIT;
}

#if SPLIT_DEPTH
// Whether this block is the last for its rows and slots. If so, it now has the sums over the whole depth.
DEVICE bool join_parts(const Args& a, Tile (&sums)[TILES][GROUPS]) {
    constexpr int PART = TILES * GROUPS * THREADS;
    const int block = blockIdx.y * gridDim.x + blockIdx.x;
    float4* parts = a.parts + (i64)block * gridDim.z * PART + threadIdx.x;
    EACH(TILES, GROUPS) __stcg(parts + blockIdx.z * PART + (i * GROUPS + e) * THREADS, float4{sums[i][e][0], sums[i][e][1], sums[i][e][2], sums[i][e][3]});
    if (!arrives_last(a.counters + block, gridDim.z)) return false;
    EACH(TILES, 4 * GROUPS) sums[i][e / 4][e % 4] = 0;
    _Pragma("unroll 4") for (int part = 0; part < gridDim.z; part++) {
        EACH(TILES, GROUPS) {
            const float4 more = __ldcg(parts + part * PART + (i * GROUPS + e) * THREADS);
            sums[i][e][0] += more.x, sums[i][e][1] += more.y, sums[i][e][2] += more.z, sums[i][e][3] += more.w;
        }
    }
    return true;
}
#endif

KERNEL(THREADS, RESIDENT) product(const __grid_constant__ Args a) {
    __shared__ Source sources[SLOTS];
    Arrival* arrivals = make_arrivals<2 * THREADS / 32>(TILES) + 2 * uniform_warp();
    load_grids();
    if (ROUTING != UNROUTED) await_inputs();
    const Rows rows(a);
    if (rows.count <= 0) return;
    const Slots slots = find_sources(a, rows, sources, SLOTS, [](int, const Source&) {});
    const Input input(a, rows);
    if (ROUTING == UNROUTED) await_inputs();

    const int first = SPLIT_DEPTH ? blockIdx.z * a.steps : 0, end = SPLIT_DEPTH ? min(first + a.steps, ALL_STEPS) : ALL_STEPS;
    const int first_slot = uniform_warp() * TILES * TILE;
    const Source* tiles = sources + first_slot;
    Tile sums[TILES][GROUPS] = {};
    with_format(tiles->format, [&](auto format) {
        // An expert's last tile of rows is often nearly empty.
        const bool is_short = ROUTING != UNROUTED && GROUPS > 2 && rows.count <= ROWS / 4;
        if (is_short) multiply<decltype(format), (GROUPS + 3) / 4>(input, tiles, arrivals, first_slot < slots.count, first, end, sums);
        else multiply<decltype(format), GROUPS>(input, tiles, arrivals, first_slot < slots.count, first, end, sums);
    });
    release_next();
#if SPLIT_DEPTH
    if (!join_parts(a, sums)) return;
#else
    __syncthreads();
#endif

    f32* products = (f32*)shared_memory;
    EACH(TILES, 4 * GROUPS) {
        const int row = e / 4 * 8 + fragment_column() + e % 2, slot = first_slot + TILE * i + fragment_row() + e / 2 % 2 * 8;
        products[row * PITCH + slot] = sums[i][e / 4][e % 4];
    }
    finish(a, rows, products, PITCH, threadIdx.x, THREADS, [] { __syncthreads(); });
}
