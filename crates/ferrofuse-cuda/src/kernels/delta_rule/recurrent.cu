// The gated delta rule a token at a time, in f32 arithmetic, for any type and size.
//
// The columns of a state are independent, so a head takes SLICES blocks that each keep a few in registers. Eight
// consecutive lanes take COLUMNS columns each, which makes a whole cache line; the rows are divided among the rest of
// the block's WARPS. With u = β (v - eᵍ Sᵀk), the output is eᵍ Sᵀq + (k · q) u, so a token needs one block-wide sum. If
// it NORMALIZES, that sum also gives the lengths of q and k, which then scale the other sums.

constexpr int COLUMN_LANES = 8, ROW_THREADS = 32 * WARPS / COLUMN_LANES, OWN_ROWS = divide_up(KEY_SIZE, ROW_THREADS);

constexpr int SLICE = COLUMN_LANES * COLUMNS;

typedef Pack<f32, COLUMNS> Columns;
typedef Columns State[OWN_ROWS];

DEVICE int row_of(int i) { return i * ROW_THREADS + threadIdx.x / COLUMN_LANES; }
DEVICE bool has_row(int i) { return KEY_SIZE % ROW_THREADS == 0 || row_of(i) < KEY_SIZE; }

// What a thread needs of one token.
struct Token {
    T q[OWN_ROWS], k[OWN_ROWS], v[COLUMNS];
    f32 g, beta;

    DEVICE Token(const Problem& p, Head head, i32 token, int column) : g(head.g(p, token)), beta(head.beta(p, token)) {
        UNROLL for (int i = 0; i < OWN_ROWS; i++) {
            k[i] = has_row(i) ? head.k(p, token)[row_of(i)] : T{};
            q[i] = has_row(i) ? head.q(p, token)[row_of(i)] : T{};
        }
        UNROLL for (int j = 0; j < COLUMNS; j++) v[j] = head.v(p, token)[column + j];
    }
};

// Sᵀk, Sᵀq, k · q, k · k and q · q, over some of the rows.
struct Sums {
    Columns with_key, with_query;
    f32 key_dot_query, key_square, query_square;
};

DEVICE f32 sum_over_warp(f32 x) {
    UNROLL for (int step = COLUMN_LANES; step < 32; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

DEVICE Sums warp_sums(const State& state, const Token& token) {
    Sums sums = {};
    UNROLL for (int i = 0; i < OWN_ROWS; i++) {
        f32 k = widen(token.k[i]), q = widen(token.q[i]);
        sums.key_dot_query = fmaf(k, q, sums.key_dot_query);
        if (NORMALIZES) {
            sums.key_square = fmaf(k, k, sums.key_square);
            sums.query_square = fmaf(q, q, sums.query_square);
        }
        UNROLL for (int j = 0; j < COLUMNS; j++) {
            sums.with_key.at[j] = fmaf(state[i].at[j], k, sums.with_key.at[j]);
            sums.with_query.at[j] = fmaf(state[i].at[j], q, sums.with_query.at[j]);
        }
    }
    sums.key_dot_query = sum_over_warp(sums.key_dot_query);
    if (NORMALIZES) {
        sums.key_square = sum_over_warp(sums.key_square);
        sums.query_square = sum_over_warp(sums.query_square);
    }
    UNROLL for (int j = 0; j < COLUMNS; j++) {
        sums.with_key.at[j] = sum_over_warp(sums.with_key.at[j]);
        sums.with_query.at[j] = sum_over_warp(sums.with_query.at[j]);
    }
    return sums;
}

// Tokens use two buffers in turn, so each needs only one barrier.
DEVICE Sums block_sums(Sums own, i32 token) {
    __shared__ Sums exchange[2][WARPS][COLUMN_LANES];
    if (lane_index() < COLUMN_LANES) exchange[token % 2][warp_index()][lane_index()] = own;
    __syncthreads();
    Sums sums = {};
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        Sums part = exchange[token % 2][warp][threadIdx.x % COLUMN_LANES];
        sums.key_dot_query += part.key_dot_query;
        sums.key_square += part.key_square;
        sums.query_square += part.query_square;
        UNROLL for (int j = 0; j < COLUMNS; j++) {
            sums.with_key.at[j] += part.with_key.at[j];
            sums.with_query.at[j] += part.with_query.at[j];
        }
    }
    return sums;
}

// Updates the state, and gives the token's output.
DEVICE Pack<T, COLUMNS> update_state(State& state, const Token& token, const Sums& sums) {
    f32 decay = expf(token.g);
    f32 key_scale = NORMALIZES ? rsqrtf(sums.key_square + NORM_EPS) : 1.0f;
    f32 query_scale = NORMALIZES ? rsqrtf(sums.query_square + NORM_EPS) : 1.0f;
    Pack<T, COLUMNS> out;
    UNROLL for (int j = 0; j < COLUMNS; j++) {
        f32 update = key_scale * token.beta * fmaf(-decay * key_scale, sums.with_key.at[j], widen(token.v[j]));
        out.at[j] = narrow<T>(query_scale * fmaf(sums.key_dot_query, update, decay * sums.with_query.at[j]));
        UNROLL for (int i = 0; i < OWN_ROWS; i++) {
            state[i].at[j] = fmaf(widen(token.k[i]), update, decay * state[i].at[j]);
        }
    }
    return out;
}

KERNEL(32 * WARPS, 1) delta_rule_recurrent(const Problem p) {
    Head head{blockIdx.x / SLICES};
    int wanted = blockIdx.x % SLICES * SLICE + threadIdx.x % COLUMN_LANES * COLUMNS;
    // Lanes past the last column repeat it, and store nothing.
    int column = min(wanted, VALUE_SIZE - COLUMNS);

    pdl_launch_dependents();
    if (const f32* likely = ARCH >= 90 && column % 32 == 0 ? head.state(p) : nullptr) {
        UNROLL for (int i = 0; i < OWN_ROWS; i++) {
            if (has_row(i)) prefetch_line(likely + column + row_of(i) * VALUE_SIZE);
        }
    }
    pdl_wait();
    f32* stored = head.state(p);
    if (SLOTS && !stored) return head.write_zeros<SLICE>(p, blockIdx.x % SLICES * SLICE);
    stored += column;
    State state = {};
    UNROLL for (int i = 0; i < OWN_ROWS; i++) {
        if (has_row(i)) state[i] = load<COLUMNS>(stored + row_of(i) * VALUE_SIZE);
    }
    Token next(p, head, 0, column);
    // Without this the compiler puts loads off until their use, and their latencies add up.
    __syncwarp();

    for (i32 at = 0; at < (ONE_TOKEN ? 1 : p.tokens); at++) {
        Token token = next;
        if (!ONE_TOKEN && at + 1 < p.tokens) next = Token(p, head, at + 1, column);
        Pack<T, COLUMNS> out = update_state(state, token, block_sums(warp_sums(state, token), at));
        if (wanted == column && row_of(0) == 0) store(head.out(p, at) + column, out);
    }

    UNROLL for (int i = 0; i < OWN_ROWS; i++) {
        if (wanted == column && has_row(i)) store(stored + row_of(i) * VALUE_SIZE, state[i]);
    }
}
