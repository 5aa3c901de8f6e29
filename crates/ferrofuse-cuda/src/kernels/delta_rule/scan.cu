// Carries the state through the chunks, and writes the output.
//
// Every product is transposed, so that a warp keeps 16 columns of the state as tiles of D, each result is the A of the
// next product, and no warp needs another. A block has WARPS of them, and a head takes SLICES blocks. Four more warps
// copy the chunks to come into STAGES buffers. KEY_WIDTH is KEY_SIZE, padded to a multiple of 16.

constexpr int COPIERS = 128, THREADS = 32 * WARPS + COPIERS, SLICE = 16 * WARPS;

struct Stage {
    Staged<CHUNK, KEY_WIDTH> q, k;
    Staged<CHUNK, SLICE> v;
    Staged<CHUNK, CHUNK> inverse, scores;
    Decays decays;
};
typedef Stage Shared[STAGES];
static_assert(sizeof(Shared) == SHARED_BYTES);

// Both are transposed: 16 columns of the state, and those columns of a value for each token.
typedef Tile State[KEY_WIDTH / 8];
typedef Tile Tokens[CHUNK / 8];

DEVICE void meet() { barrier_wait(0, THREADS); }

DEVICE void copy_chunk(const Problem& p, const Scratch& scratch, Head head, int first_column, i32 chunk, Stage& stage) {
    u32 copier = threadIdx.x % COPIERS;
    i32 start = chunk * CHUNK, count = p.tokens - start;
    i64 index = scratch_index(p, head, chunk);
    copy_rows<CHUNK, KEY_SIZE, COPIERS>(stage.k, 0, head.k(p, start), p.k.strides[1], 0, count, copier);
    copy_rows<CHUNK, KEY_SIZE, COPIERS>(stage.q, 0, head.q(p, start), p.q.strides[1], 0, count, copier);
    // A thread copies the same columns of each row.
    bool within = first_column + copier % (SLICE / 8) * 8 < VALUE_SIZE;
    const T* v = head.v(p, start) + first_column;
    copy_rows<CHUNK, SLICE, COPIERS>(stage.v, 0, v, p.v.strides[1], 0, within ? count : 0, copier);
    UNROLL for (int block = 0; block < BLOCKS; block++) {
        int row = 16 * block + copier / 8, column = copier % 8 * 8;
        if (column / 16 > block) continue;
        copy_async(&stage.inverse.at[row][column], &scratch.inverse[index][row][column]);
        copy_async(&stage.scores.at[row][column], &scratch.scores[index][row][column]);
    }
    if (copier < sizeof(Decays) / 16) copy_async((Words*)&stage.decays + copier, (Words*)&scratch.decays[index] + copier);
}

// All warps meet when a chunk has arrived, which also frees the buffer of the one before.
DEVICE void feed(const Problem& p, const Scratch& scratch, Head head, int first_column, Shared& stages) {
    constexpr int AHEAD = STAGES > 1 ? STAGES - 2 : 0;
    i32 chunks = divide_up(p.tokens, CHUNK);
    for (i32 chunk = 0; chunk < chunks + AHEAD; chunk++) {
        if (chunk < chunks) copy_chunk(p, scratch, head, first_column, chunk, stages[chunk % STAGES]);
        commit_copies();
        if (chunk < AHEAD) continue;
        await_copies<AHEAD>();
        meet();
        if (STAGES == 1) meet();
    }
}

// Calls `visit` with each element of the state, in registers and in memory.
template <class Visit> DEVICE void each_element(State& state, f32* stored, int first_column, Visit visit) {
    UNROLL for (int i = 0; i < KEY_WIDTH / 2; i++) {
        int row = i / 4 * 8 + fragment_column() + i % 2, column = first_column + fragment_row() + i % 4 / 2 * 8;
        bool within = i / 4 * 8 < KEY_SIZE && (VALUE_SIZE % SLICE == 0 || column < VALUE_SIZE);
        if (within) visit(state[i / 4][i % 4], stored[row * VALUE_SIZE + column]);
    }
}

DEVICE void scale_tokens(Tokens& x, const f32* factors) {
    UNROLL for (int tile = 0; tile < CHUNK / 8; tile++) {
        Pack<f32, 2> pair = load<2>(factors + 8 * tile + fragment_column());
        UNROLL for (int i = 0; i < 4; i++) x[tile][i] *= pair.at[i % 2];
    }
}

// sums += triangle x.
DEVICE void add_triangular(Tokens& sums, const Staged<CHUNK, CHUNK>& triangle, const Tokens& x) {
    UNROLL for (int j = 0; j < BLOCKS; j++) {
        Words a = as_operand(x + 2 * j);
        UNROLL for (int i = j; i < BLOCKS; i++) mma_block(sums + 2 * i, a, triangle.b_transposed(16 * i, 16 * j));
    }
}

// Leaves V - e^G K S in `errors` and e^G Q S in `out`.
DEVICE void recall(const Stage& stage, const State& state, Tokens& errors, Tokens& out) {
    UNROLL for (int row = 0; row < KEY_WIDTH; row += 16) {
        Words a = as_operand(state + row / 8);
        UNROLL for (int token = 0; token < CHUNK; token += 16) {
            mma_block(errors + token / 8, a, stage.k.b_transposed(token, row));
            mma_block(out + token / 8, a, stage.q.b_transposed(token, row));
        }
    }
    scale_tokens(errors, stage.decays.since_start);
    scale_tokens(out, stage.decays.since_start);
    UNROLL for (int token = 0; token < CHUNK; token += 16) {
        Words v = stage.v.a_transposed(token, 16 * (warp_index() - COPIERS / 32));
        UNROLL for (int i = 0; i < 4; i++) {
            f32* pair = &errors[token / 8 + i / 2][i % 2 * 2];
            pair[0] = widen2<T>(v.at[i]).x - pair[0];
            pair[1] = widen2<T>(v.at[i]).y - pair[1];
        }
    }
}

DEVICE void absorb(const Stage& stage, State& state, Tokens& updates) {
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
            bool within = VALUE_SIZE % SLICE == 0 || first_column + 8 * half < VALUE_SIZE;
            if (within && start + 8 * tile + fragment_row() < p.tokens) {
                *(u32*)(to + 8ll * tile * VALUE_HEADS * VALUE_SIZE + 8 * half) = pair;
            }
        }
    }
}

KERNEL(THREADS, 1) delta_rule_scan(const Problem p, const Scratch scratch) {
    Shared& stages = shared_as<Shared>();
    Head head{blockIdx.x / SLICES};
    int first_column = blockIdx.x % SLICES * SLICE;
    await_inputs();
    if (threadIdx.x < COPIERS) return feed(p, scratch, head, first_column, stages);

    first_column += 16 * (warp_index() - COPIERS / 32);
    State state = {};
    each_element(state, head.state(p), first_column, [](f32& held, f32& stored) { held = stored; });
    for (i32 chunk = 0; chunk < divide_up(p.tokens, CHUNK); chunk++) {
        const Stage& stage = stages[chunk % STAGES];
        Tokens errors = {}, updates = {}, out = {};
        meet();
        recall(stage, state, errors, out);
        add_triangular(updates, stage.inverse, errors);
        add_triangular(out, stage.scores, updates);
        absorb(stage, state, updates);
        write_tokens(p, head, chunk * CHUNK, first_column, out);
        if (STAGES == 1) meet();
    }
    each_element(state, head.state(p), first_column, [](f32& held, f32& stored) { stored = held; });
}
