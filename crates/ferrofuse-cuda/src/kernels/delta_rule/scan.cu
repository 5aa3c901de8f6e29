// Carries the state through the chunks, and writes the output.
//
// Every product is transposed, so that 16 columns of the state are the rows of a warp's tiles, and each result is the A
// of the next product. Such columns take a pair of warps: a state warp keeps the state, which is all that one chunk
// needs of the one before, and an output warp turns it into output. A block has PAIRS of them, and a head takes SLICES
// blocks. Four producer warps copy the next chunks into STAGES buffers. KEY_WIDTH is KEY_SIZE, padded to a multiple of
// 16.

constexpr int LOADERS = 128, THREADS = LOADERS + 64 * PAIRS, SLICE = 16 * PAIRS;

struct Stage {
    SharedTile<CHUNK, KEY_WIDTH> q, k;
    SharedTile<CHUNK, SLICE> v;
    SharedTile<CHUNK, CHUNK> inverse, scores;
    Decays decays;
};

// Both are transposed: 16 columns of the state, and those columns of a value for each token.
typedef Tile State[KEY_WIDTH / 8];
typedef Tile Tokens[CHUNK / 8];

// An A fragment split for precision: its rounded elements, and their rounding residuals.
struct SplitOperand {
    Words rounded, rest;
};

// What a state warp passes to its output warp through shared memory, for each lane.
struct Exchange {
    Words state[KEY_WIDTH / 16][32];
    Words rounded_updates[BLOCKS][32], rest_of_updates[BLOCKS][32];
};

struct Shared {
    Stage stages[STAGES];
    Exchange exchanges[PAIRS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// The warps of a pair, and their columns.
struct Pair {
    Head head;
    int index, first_column;

    // The two synchronise once in each chunk: the updates are there, and the old state has been read.
    DEVICE void sync() const { named_barrier_sync(1 + index, 64); }
};

// All warps synchronise when a chunk has arrived, which also frees the buffer of the one before. A single buffer cannot
// be refilled until they have synchronised again.
DEVICE void begin_chunk() { named_barrier_sync(0, THREADS); }
DEVICE void end_chunk() {
    if (STAGES == 1) named_barrier_sync(0, THREADS);
}

DEVICE bool has_column(int column) { return VALUE_SIZE % SLICE == 0 || column < VALUE_SIZE; }

DEVICE void copy_chunk(const Problem& p, const Scratch& scratch, Head head, int first_column, i32 chunk, Stage& stage) {
    u32 loader = threadIdx.x % LOADERS;
    i32 start = chunk * CHUNK, count = p.tokens - start;
    i64 index = scratch_index(p, head, chunk);
    copy_rows<CHUNK, KEY_SIZE, LOADERS>(stage.k, 0, head.k(p, start), p.k.strides[1], 0, count, loader);
    copy_rows<CHUNK, KEY_SIZE, LOADERS>(stage.q, 0, head.q(p, start), p.q.strides[1], 0, count, loader);
    // A thread copies the same columns of each row.
    bool within = has_column(first_column + loader % (SLICE / 8) * 8);
    const T* v = head.v(p, start) + first_column;
    copy_rows<CHUNK, SLICE, LOADERS>(stage.v, 0, v, p.v.strides[1], 0, within ? count : 0, loader);
    UNROLL for (int block = 0; block < BLOCKS; block++) {
        int row = 16 * block + loader / 8, column = loader % 8 * 8;
        if (column / 16 > block) continue;
        cp_async(&stage.inverse.at[row][column], &scratch.inverse[index][row][column]);
        cp_async(&stage.scores.at[row][column], &scratch.scores[index][row][column]);
    }
    if (loader < sizeof(Decays) / sizeof(Words)) {
        cp_async((Words*)&stage.decays + loader, (Words*)&scratch.decays[index] + loader);
    }
}

DEVICE void run_producer(const Problem& p, const Scratch& scratch, Head head, int first_column, Shared& shared) {
    constexpr int AHEAD = STAGES > 1 ? STAGES - 2 : 0;
    i32 chunks = divide_up(p.tokens, CHUNK);
    for (i32 chunk = 0; chunk < chunks + AHEAD; chunk++) {
        if (chunk < chunks) copy_chunk(p, scratch, head, first_column, chunk, shared.stages[chunk % STAGES]);
        cp_async_commit();
        if (chunk < AHEAD) continue;
        cp_async_wait<AHEAD>();
        begin_chunk();
        end_chunk();
    }
}

// Calls `visit` with each element of the state, in registers and in memory.
template <class Visit> DEVICE void each_element(State& state, f32* stored, int first_column, Visit visit) {
    f32* own = stored + (fragment_column() * VALUE_SIZE + first_column + fragment_row());
    UNROLL for (int i = 0; i < KEY_SIZE / 2; i++) {
        int row = i / 4 * 8 + i % 2, column = i % 4 / 2 * 8;
        if (has_column(first_column + column)) visit(state[i / 4][i % 4], own[row * VALUE_SIZE + column]);
    }
}

DEVICE void scale_tokens(Tokens& x, const f32* factors) {
    UNROLL for (int tile = 0; tile < CHUNK / 8; tile++) {
        Pack<f32, 2> pair = load<2>(factors + 8 * tile + fragment_column());
        UNROLL for (int i = 0; i < 4; i++) x[tile][i] *= pair.at[i % 2];
    }
}

DEVICE SplitOperand as_split_operand(const Tile* x) {
    SplitOperand a{as_operand(x)};
    UNROLL for (int i = 0; i < 4; i++) {
        const f32* pair = &x[i / 2][i % 2 * 2];
        float2 kept = widen2<T>(a.rounded.at[i]);
        a.rest.at[i] = narrow2<T>(pair[0] - kept.x, pair[1] - kept.y);
    }
    return a;
}

// Adds the product of 16 columns of a triangle with their tokens. The terms largely cancel, so the tokens come with
// their residuals.
DEVICE void add_triangular(Tokens& sums, const SharedTile<CHUNK, CHUNK>& triangle, int block, SplitOperand x) {
    UNROLL for (int i = 0; i < BLOCKS; i++) {
        if (i < block) continue;
        Words b = triangle.b_transposed(16 * i, 16 * block);
        mma_block(sums + 2 * i, x.rounded, b);
        mma_block(sums + 2 * i, x.rest, b);
    }
}

// sums = e^G X S, where X is the keys or the queries.
DEVICE void multiply_state(Tokens& sums, const SharedTile<CHUNK, KEY_WIDTH>& x, const Exchange& exchange,
                           const Decays& decays) {
    UNROLL for (int row = 0; row < KEY_WIDTH; row += 16) {
        Words a = exchange.state[row / 16][lane_index()];
        UNROLL for (int i = 0; i < BLOCKS; i++) mma_block(sums + 2 * i, a, x.b_transposed(16 * i, row));
    }
    scale_tokens(sums, decays.since_start);
}

// updates = inverse (V - e^G K S).
DEVICE void find_updates(Tokens& updates, const Stage& stage, const Exchange& exchange, Pair pair) {
    Tokens errors = {};
    multiply_state(errors, stage.k, exchange, stage.decays);
    UNROLL for (int block = 0; block < BLOCKS; block++) {
        Words v = stage.v.a_transposed(16 * block, 16 * pair.index);
        UNROLL for (int i = 0; i < 4; i++) {
            f32* two = &errors[2 * block + i / 2][i % 2 * 2];
            two[0] = widen2<T>(v.at[i]).x - two[0];
            two[1] = widen2<T>(v.at[i]).y - two[1];
        }
        add_triangular(updates, stage.inverse, block, as_split_operand(errors + 2 * block));
    }
}

DEVICE void update_state(const Stage& stage, State& state, Tokens& updates) {
    f32 decay = stage.decays.since_start[CHUNK - 1];
    UNROLL for (int i = 0; i < KEY_WIDTH / 2; i++) state[i / 4][i % 4] *= decay;
    scale_tokens(updates, stage.decays.until_end);
    UNROLL for (int token = 0; token < CHUNK; token += 16) {
        Words a = as_operand(updates + token / 8);
        UNROLL for (int row = 0; row < KEY_WIDTH; row += 16) mma_block(state + row / 8, a, stage.k.b(token, row));
    }
}

DEVICE void write_tokens(const Problem& p, Head head, i32 start, int first_column, const Tokens& out) {
    T* to = head.out(p, start + fragment_row()) + first_column + fragment_column();
    UNROLL for (int tile = 0; tile < CHUNK / 8; tile++) {
        UNROLL for (int half = 0; half < 2; half++) {
            u32 pair = transpose(narrow2<T>(out[tile][2 * half], out[tile][2 * half + 1]));
            if (has_column(first_column + 8 * half) && start + 8 * tile + fragment_row() < p.tokens) {
                *(u32*)(to + 8ll * tile * VALUE_HEADS * VALUE_SIZE + 8 * half) = pair;
            }
        }
    }
}

DEVICE void run_state_warp(const Problem& p, Shared& shared, Pair pair) {
    Exchange& exchange = shared.exchanges[pair.index];
    State state = {};
    each_element(state, pair.head.state(p), pair.first_column, [](f32& held, f32& stored) { held = stored; });
    for (i32 chunk = 0; chunk < divide_up(p.tokens, CHUNK); chunk++) {
        const Stage& stage = shared.stages[chunk % STAGES];
        UNROLL for (int i = 0; i < KEY_WIDTH / 16; i++) exchange.state[i][lane_index()] = as_operand(state + 2 * i);
        begin_chunk();
        Tokens updates = {};
        find_updates(updates, stage, exchange, pair);
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            SplitOperand a = as_split_operand(updates + 2 * block);
            exchange.rounded_updates[block][lane_index()] = a.rounded;
            exchange.rest_of_updates[block][lane_index()] = a.rest;
        }
        pair.sync();
        update_state(stage, state, updates);
        end_chunk();
    }
    each_element(state, pair.head.state(p), pair.first_column, [](f32& held, f32& stored) { stored = held; });
}

DEVICE void run_output_warp(const Problem& p, const Shared& shared, Pair pair) {
    const Exchange& exchange = shared.exchanges[pair.index];
    for (i32 chunk = 0; chunk < divide_up(p.tokens, CHUNK); chunk++) {
        const Stage& stage = shared.stages[chunk % STAGES];
        begin_chunk();
        Tokens out = {};
        multiply_state(out, stage.q, exchange, stage.decays);
        pair.sync();
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            SplitOperand a{exchange.rounded_updates[block][lane_index()],
                           exchange.rest_of_updates[block][lane_index()]};
            add_triangular(out, stage.scores, block, a);
        }
        write_tokens(p, pair.head, chunk * CHUNK, pair.first_column, out);
        end_chunk();
    }
}

KERNEL(THREADS, 1) delta_rule_scan(const Problem p, const Scratch scratch) {
    Shared& shared = shared_as<Shared>();
    Head head{blockIdx.x / SLICES};
    int first_column = blockIdx.x % SLICES * SLICE, warp = warp_index() - LOADERS / 32;
    Pair pair{head, warp % PAIRS, first_column + warp % PAIRS * 16};
    pdl_launch_dependents();
    pdl_wait();
    if (SLOTS && !head.state(p)) head.write_zeros<SLICE>(p, first_column);
    else if (warp < 0) run_producer(p, scratch, head, first_column, shared);
    else if (warp < PAIRS) run_state_warp(p, shared, pair);
    else run_output_warp(p, shared, pair);
}
