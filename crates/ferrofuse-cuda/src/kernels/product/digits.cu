// The sums of one warp on the int8 tensor cores, for inputs of a half type and weights whose codes are integers. The
// codes are used as bytes, so no weight is converted, scaled or rounded.
//
// The activations are quantised: each run of 32 becomes 15-bit integers with a power-of-two scale, its `unit`, and each
// integer is split into a high and a low int8 *digit*. That moves no input by more than 2⁻¹⁴ of the largest in its run.
// Columns 2t and 2t + 1 of the B fragment hold the two digits for lane t of each quad and zeros for the others, so each
// lane gets the sums of its own run.

#if DIGITS_BYTES > 0
constexpr int RUNS = divide_up(DEPTH, 2 * STEP) * 2 * STEP / RUN;

// A run of the input. Its size is an odd multiple of 16 bytes, so that neighbours fall in different shared-memory
// banks.
struct Digits {
    // For each half of the run, the high digits and the low ones.
    uint4 halves[2][2];
    struct alignas(16) Terms {
        f32 unit, total, half_totals[2];
    } terms;
};
static_assert(ROWS * SUMMED_EXPERTS * RUNS * sizeof(Digits) == DIGITS_BYTES);

DEVICE Digits* shared_digits() { return (Digits*)(shared_memory + INPUT_BYTES); }

// The lanes of a quad turn a run into digits. An input that is not finite makes its unit NaN.
DEVICE void write_run(Digits& run, uint4 piece) {
    // A float of this size holds an integer in its lowest bits. The 128 rounds the high digit to the nearest.
    constexpr f32 SHIFTER = 0x1.8p23f + 128;
    f32 x[8], largest = 0x1p-112f, total = 0;
    EACH(4, 1) {
        const float2 pair = widen2<T>(bitcast<Words>(piece).at[i]);
        x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
    }
    EACH(8, 1) largest = fmaxf(largest, fabsf(x[i]));
    const u32 exponent = __float_as_uint(lanes_max<4>(largest)) & 0x7f800000;
    const f32 unit = __uint_as_float(exponent - (13 << 23)), inverse = __uint_as_float((267u << 23) - exponent);
    u32 pairs[4];
    EACH(8, 1) x[i] = fmaf(x[i], inverse, SHIFTER), total += x[i] - SHIFTER;
    EACH(4, 1) pairs[i] = __byte_perm(__float_as_uint(x[2 * i]), __float_as_uint(x[2 * i + 1]), 0x5140);
    uint2* to = (uint2*)run.halves[quad_lane() / 2] + quad_lane() % 2;
    to[0] = {__byte_perm(pairs[0], pairs[1], 0x7632), __byte_perm(pairs[2], pairs[3], 0x7632)};
    to[2] = {__byte_perm(pairs[0], pairs[1], 0x5410) ^ 0x80808080,
             __byte_perm(pairs[2], pairs[3], 0x5410) ^ 0x80808080};
    const f32 own = lanes_sum<2>(total), other = __shfl_xor_sync(ALL_LANES, own, 2), both = own + other;
    if (quad_lane() == 0) run.terms = {fmaf(both, 0.0f, unit), both * unit, {own * unit, other * unit}};
}

// Turns the block's rows of the input into digits, or all SUMMED_EXPERTS that its row of the epilogue needs.
DEVICE void write_digits(const Args& a, const Rows& rows) {
    constexpr int PIECES = 4 * RUNS, ROUNDS = divide_up(ROWS * SUMMED_EXPERTS * PIECES, THREADS),
                  BATCH = ROUNDS < 10 ? ROUNDS : 8;
    const u32 end = (ROWS == 1 ? SUMMED_EXPERTS : rows.count) * PIECES;
    _Pragma("unroll 1") for (u32 first = threadIdx.x; first < end; first += BATCH * THREADS) {
        uint4 pieces[BATCH];
        EACH(BATCH, 1) {
            const u32 piece = min(first + i * THREADS, end - 1), number = piece / PIECES;
            const int row = ROWS == 1 ? rows.input_row(0, number) : rows.input_row(number, 0);
            pieces[i] = input_piece<2 * STEP>(input_row(a, row), piece % PIECES * PIECE);
        }
        EACH(BATCH, 1) {
            if (first + i * THREADS < end) write_run(shared_digits()[(first + i * THREADS) / 4], pieces[i]);
        }
    }
    sync_first<THREADS>();
}

// d += a b, for 16 x 32 unsigned bytes and 32 x 8 signed ones.
DEVICE void mma_bytes(i32 (&d)[4], Words a, u32 b0, u32 b1) {
#if ARCH >= 80
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
#else
    EACH(2, 2) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(d[2 * e]), "+r"(d[2 * e + 1])
            : "r"(a.at[2 * i + e]), "r"(i ? b1 : b0));
    }
#endif
}

// The sums of the first COUNT rows.
template <class F, int COUNT> struct IntegerSums {
    // The halves of a run that share a scale.
    static constexpr int TOGETHER = F::GROUP >= RUN ? 2 : 1;

    const Digits* const runs;
    const Digits* run;
    f32 totals[COUNT][2] = {};
    // The lanes that load no digits keep these zeros. Loads take the two sets in turn.
    uint4 digits[2][TOGETHER] = {};

    DEVICE IntegerSums(const Args&, const Rows&, int load) : runs(shared_digits() + load * RUNS + quad_lane()) {}

    DEVICE void load_inputs(int chunk) { run = runs + chunk * F::CHUNK / RUN; }

    DEVICE void add(const Line& upper, const Line& lower) {
        UNROLL for (int group = 0; group < 2 * F::STEPS / TOGETHER; group++) {
            const int step = group * TOGETHER / 2, half = group * TOGETHER % 2, start = step * STEP + half * HALF_RUN;
            Words codes[TOGETHER][2];
            EACH(TOGETHER, 2) {
                const int fixed = start + i * HALF_RUN + 8 * e;
                codes[i][e] = {F::codes(upper, fixed), F::codes(lower, fixed), F::codes(upper, fixed + 4),
                               F::codes(lower, fixed + 4)};
            }
            const typename F::Scaling scalings[2] = {{upper, start}, {lower, start}};
            UNROLL for (int row = 0; row < COUNT; row++) {
                const Digits& input = run[row * RUNS + 4 * step];
                uint4* given = digits[(group * COUNT + row) % 2];
                if (fragment_row() / 2 == quad_lane())
                    EACH(TOGETHER, 1) given[i] = input.halves[half + i][fragment_row() % 2];
                i32 d[4] = {};
                EACH(TOGETHER, 2)
                    mma_bytes(d, codes[i][e], bitcast<Words>(given[i]).at[2 * e],
                              bitcast<Words>(given[i]).at[2 * e + 1]);
                const Digits::Terms terms = input.terms;
                const f32 total = TOGETHER == 2 ? terms.total : terms.half_totals[half];
                EACH(2, 1) scalings[i].add(totals[row][i], (256 * d[2 * i] + d[2 * i + 1]) * terms.unit, total);
            }
        }
    }

    DEVICE void store(f32* to, int pitch) const {
        // The odd lanes take the lower line, and the even ones the upper.
        const bool is_odd = quad_lane() % 2;
        EACH(COUNT, 1) {
            const f32 own = is_odd ? totals[i][1] : totals[i][0], other = is_odd ? totals[i][0] : totals[i][1];
            f32 sum = own + __shfl_xor_sync(ALL_LANES, other, 1);
            sum += __shfl_xor_sync(ALL_LANES, sum, 2);
            if (quad_lane() < 2) to[i * pitch + fragment_row() + 8 * is_odd] = sum;
        }
    }
};
#else
template <class F, int COUNT> struct IntegerSums;
DEVICE void write_digits(const Args&, const Rows&) {}
#endif
