// The gated delta rule a token at a time, in f32 arithmetic, for any type and size.
//
// The columns of a state never meet, so each warp keeps a few in registers and needs no other warp. COLUMN_LANES lanes
// lie side by side, with COLUMNS neighbours each; the rows are dealt out among the rest. A head takes SLICES blocks.

constexpr int ROW_LANES = 32 / COLUMN_LANES, LANE_ROWS = divide_up(KEY_SIZE, ROW_LANES);

typedef Pack<f32, COLUMNS> Columns;

DEVICE int row_of(int i) { return i * ROW_LANES + lane_index() / COLUMN_LANES; }
DEVICE bool has_row(int i) { return KEY_SIZE % ROW_LANES == 0 || row_of(i) < KEY_SIZE; }

// What a lane needs of one token.
struct Token {
    T q[LANE_ROWS], k[LANE_ROWS], v[COLUMNS];
    f32 g, beta;

    DEVICE Token(const Problem& p, Head head, i32 token, int column) : g(head.g(p, token)), beta(head.beta(p, token)) {
        UNROLL for (int i = 0; i < LANE_ROWS; i++) {
            k[i] = has_row(i) ? head.k(p, token)[row_of(i)] : T{};
            q[i] = has_row(i) ? head.q(p, token)[row_of(i)] : T{};
        }
        UNROLL for (int j = 0; j < COLUMNS; j++) v[j] = head.v(p, token)[column + j];
    }
};

// Sᵀx, in every lane that has those columns.
DEVICE Columns project(const Columns (&state)[LANE_ROWS], const T (&x)[LANE_ROWS]) {
    Columns sums = {};
    UNROLL for (int j = 0; j < COLUMNS; j++) {
        UNROLL for (int i = 0; i < LANE_ROWS; i++) sums.at[j] = fmaf(state[i].at[j], widen(x[i]), sums.at[j]);
        UNROLL for (int step = COLUMN_LANES; step < 32; step *= 2) {
            sums.at[j] += __shfl_xor_sync(ALL_LANES, sums.at[j], step);
        }
    }
    return sums;
}

DEVICE void absorb(Columns (&state)[LANE_ROWS], const Token& token) {
    f32 decay = expf(token.g);
    Columns recalled = project(state, token.k);
    UNROLL for (int j = 0; j < COLUMNS; j++) {
        f32 update = token.beta * fmaf(-decay, recalled.at[j], widen(token.v[j]));
        UNROLL for (int i = 0; i < LANE_ROWS; i++) {
            state[i].at[j] = fmaf(widen(token.k[i]), update, decay * state[i].at[j]);
        }
    }
}

KERNEL(32 * WARPS) delta_rule_recurrent(const Problem p) {
    Head head{blockIdx.x / SLICES};
    int wanted = ((blockIdx.x % SLICES * WARPS + warp_index()) * COLUMN_LANES + lane_index() % COLUMN_LANES) * COLUMNS;
    // Lanes past the last column repeat it, and store nothing.
    int column = min(wanted, VALUE_SIZE - COLUMNS);
    f32* stored = head.state(p) + column;

    release_next();
#ifndef NO_PREFETCH
    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
        if (ARCH >= 90 && has_row(i) && column % 32 == 0) prefetch_line(stored + row_of(i) * VALUE_SIZE);
    }
#endif
    await_inputs();
    Columns state[LANE_ROWS] = {};
    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
        if (has_row(i)) state[i] = load<COLUMNS>(stored + row_of(i) * VALUE_SIZE);
    }

    Token next(p, head, 0, column);
    for (i32 at = 0; at < (ONE_TOKEN ? 1 : p.tokens); at++) {
        Token token = next;
        if (!ONE_TOKEN && at + 1 < p.tokens) next = Token(p, head, at + 1, column);
        absorb(state, token);
        Columns sums = project(state, token.q);
        Pack<T, COLUMNS> out;
        UNROLL for (int j = 0; j < COLUMNS; j++) out.at[j] = narrow<T>(sums.at[j]);
        if (wanted == column && row_of(0) == 0) store(head.out(p, at) + column, out);
    }

    UNROLL for (int i = 0; i < LANE_ROWS; i++) {
        if (wanted == column && has_row(i)) store(stored + row_of(i) * VALUE_SIZE, state[i]);
    }
}
