// The sums of one warp over its chunks of a tile of the format F, with the weights decoded to floats.

constexpr int PIECE = 16 / sizeof(T);

// The 16 bytes of a row at a position, or zeros past its end.
template <int CHUNK> DEVICE uint4 input_piece(const T* row, int position) {
    return DEPTH % CHUNK == 0 || position < DEPTH ? *(const uint4*)(row + position) : uint4{};
}

#if TENSOR_CORES
// The lanes 4g to 4g + 3 supply column g of the right factor, and each half of a run has sums of its own. With few
// rows, the even columns are the first halves of rows and the odd ones the second, so a lane loads half as much.
template <class F> struct FloatSums {
    static constexpr int OWN_HALVES = ROWS <= 4 ? 1 : 2, OWN_PIECES = OWN_HALVES * HALF_RUN / PIECE;

    const T* row;
    bool has_row;
    Tile halves[2] = {};
    uint4 inputs[F::STEPS][OWN_PIECES] = {};

    DEVICE FloatSums(const Args& a, const Rows& rows, int load) {
        const int member = OWN_HALVES == 1 ? fragment_row() / 2 : fragment_row();
        row = input_row(a, rows.input_row(min(member, rows.count - 1), load)), has_row = member < rows.count;
    }

    DEVICE void load_inputs(int chunk) {
        const int first = chunk * F::CHUNK + RUN * quad_lane() + (OWN_HALVES == 1 ? fragment_row() % 2 * HALF_RUN : 0);
        if (has_row) EACH(F::STEPS, OWN_PIECES) inputs[i][e] = input_piece<F::CHUNK>(row, first + i * STEP + PIECE * e);
    }

    DEVICE void add(const Line& upper, const Line& lower) {
        EACH(F::STEPS, 2) {
            Decoded weights;
            F::decode(upper, i * STEP + e * HALF_RUN, weights.upper);
            F::decode(lower, i * STEP + e * HALF_RUN, weights.lower);
            weights.multiply(halves[e], inputs[i] + 2 * e % OWN_PIECES);
        }
    }

    DEVICE void store(f32* to, int pitch) const {
        EACH(2, OWN_HALVES) {
            const int row = OWN_HALVES * quad_lane() + e;
            const f32 sum = halves[0][2 * i + e] + halves[1][2 * i + (OWN_HALVES == 1 ? 1 : e)];
            if (row < ROWS) to[row * pitch + fragment_row() + 8 * i] = sum * F::UNIT;
        }
    }
};
#else
// The same on the CUDA cores, for f32 and for bf16 on sm_75.
template <class F> struct FloatSums {
    Total totals[2][ROWS] = {};
    const T* inputs[ROWS];
    int first;

    DEVICE FloatSums(const Args& a, const Rows& rows, int load) {
        EACH(ROWS, 1) inputs[i] = input_row(a, rows.input_row(min(i, rows.count - 1), load));
    }

    DEVICE void load_inputs(int chunk) { first = chunk * F::CHUNK + RUN * quad_lane(); }

    DEVICE void add(const Line& upper, const Line& lower) {
        UNROLL for (int part = 0; part < 2 * F::STEPS; part++) {
            const int fixed = part / 2 * STEP + part % 2 * HALF_RUN;
            f32 weights[2][HALF_RUN];
            F::decode(upper, fixed, weights[0]);
            F::decode(lower, fixed, weights[1]);
            UNROLL for (int row = 0; row < ROWS; row++) {
                uint4 pieces[HALF_RUN / PIECE];
                EACH(HALF_RUN / PIECE, 1) pieces[i] = input_piece<F::CHUNK>(inputs[row], first + fixed + PIECE * i);
                Pack<T, HALF_RUN> given;
                memcpy(&given, pieces, sizeof(given));
                f32 parts[2] = {};
                EACH(2, HALF_RUN) parts[i] = fmaf(weights[i][e], widen(given.at[e]), parts[i]);
                EACH(2, 1) totals[i][row] += parts[i];
            }
        }
    }

    DEVICE void store(f32* to, int pitch) const {
        EACH(2, ROWS) {
            const f32 sum = lanes_sum<4>(totals[i][e]);
            if (quad_lane() == 0) to[e * pitch + fragment_row() + 8 * i] = sum;
        }
    }
};
#endif
