// Attention for up to 16 rows of a half type, at the speed of memory.
//
// Each of a block's WARPS takes its own steps of STEP_KEYS keys, which lie in one page, straight from memory into the
// operands of the tensor cores. The order of a sum is free, so every load is 16 neighbouring bytes:
//
//     scores = Q Kᵀ    lane (g, t) loads columns 8t..8t + 8 of each 32, of key g; Q is laid out to match
//     sumsᵀ = Vᵀ Pᵀ    it loads columns 8g..8g + 8 of each 64, of keys 2t, 2t + 1, 2t + 8 and 2t + 9
//
// KEY_WIDTH is a multiple of 32 and VALUE_WIDTH of 64.

constexpr int RUNS = STEP_KEYS / 16, HALVES = divide_up(ROWS, 8);
constexpr int KEY_LOADS = KEY_WIDTH / 32, VALUE_LOADS = VALUE_WIDTH / 64;

struct Shared {
    Words q[2 * KEY_LOADS][32];
    Partial results[WARPS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

typedef Words Keys[2 * RUNS][KEY_LOADS];
typedef Words Values[RUNS][4][VALUE_LOADS];

// Eight elements that are read once. Padding repeats the row's last columns.
template <int SIZE, int WIDTH> DEVICE Words stream(const T* row, int column) {
    Words w;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "l"(row + (SIZE == WIDTH ? column : min(column, SIZE - 8))));
    return w;
}

// One step of a warp. In place of a key that no row sees it reads one that some row does, which then gets no weight.
struct Step {
    i32 start;
    Slot slot;

    DEVICE Step(const Problem& p, const Rows& rows, i32 start) : start(start), slot(p.slot(rows.sequence, start)) {}

    DEVICE const T* row(const View<T>& cache, const Rows& rows, Range keys, int key) const {
        int nearest = min(WINDOW ? max(key, keys.first - start) : key, keys.end - 1 - start);
        return rows_after(cache.at(slot.page, rows.kv_head, slot.index), nearest, cache.strides[2]);
    }

    DEVICE void load_keys(const Problem& p, const Rows& rows, Range keys, Keys& k) const {
        UNROLL for (int tile = 0; tile < 2 * RUNS; tile++) {
            const T* from = row(p.k, rows, keys, 8 * tile + fragment_row());
            UNROLL for (int i = 0; i < KEY_LOADS; i++) {
                k[tile][i] = stream<KEY_SIZE, KEY_WIDTH>(from, 32 * i + 4 * fragment_column());
            }
        }
    }

    DEVICE void load_values(const Problem& p, const Rows& rows, Range keys, Values& v) const {
        UNROLL for (int n = 0; n < 4 * RUNS; n++) {
            const T* from = row(p.v, rows, keys, n / 2 * 8 + n % 2 + fragment_column());
            UNROLL for (int i = 0; i < VALUE_LOADS; i++) {
                v[n / 4][n % 4][i] = stream<VALUE_SIZE, VALUE_WIDTH>(from, 64 * i + 8 * fragment_row());
            }
        }
    }
};

// The first step of this warp. Without a window it does not wait for the length.
DEVICE Step first_step(const Problem& p, const Rows& rows, Range keys) {
    return Step(p, rows, (keys.first / STEP_KEYS + blockIdx.y * WARPS + warp_index()) * STEP_KEYS);
}

// Brings the first step into the L2 cache while the kernel before still runs. A stale length only spoils the guess.
DEVICE void prefetch_first_step(const Problem& p, const Rows& rows) {
    Range keys = rows.keys(p, p.length(rows.sequence));
    Step step = first_step(p, rows, keys);
    if (step.start >= keys.end) return;
    UNROLL for (int run = 0; run < RUNS; run++) {
        int key = 16 * run + lane_index() % 16;
        bool values = lane_index() >= 16;
        const T* from = values ? step.row(p.v, rows, keys, key) : step.row(p.k, rows, keys, key);
        for (int column = 0; column < (values ? VALUE_SIZE : KEY_SIZE); column += 64) prefetch_line(from + column);
    }
}

// Lays the queries out as the A of each product, padded with zeros.
DEVICE void stage_queries(const Problem& p, const Rows& rows, Shared& shared) {
    UNROLL for (int pass = 0; pass < divide_up(KEY_LOADS, WARPS); pass++) {
        int i = pass * WARPS + warp_index(), column = 32 * i + 4 * fragment_column();
        if (i >= KEY_LOADS) break;
        Words q[2] = {};
        UNROLL for (int half = 0; half < HALVES; half++) {
            int row = 8 * half + fragment_row();
            if (row < rows.count && column < KEY_SIZE) q[half] = *(const Words*)(rows.q(p, row) + column);
        }
        shared.q[2 * i][lane_index()] = {q[0].at[0], q[1].at[0], q[0].at[1], q[1].at[1]};
        shared.q[2 * i + 1][lane_index()] = {q[0].at[2], q[1].at[2], q[0].at[3], q[1].at[3]};
    }
}

DEVICE void multiply_keys(const Shared& shared, const Keys& k, Tile (&scores)[2 * RUNS]) {
    UNROLL for (int i = 0; i < 2 * KEY_LOADS; i++) {
        Words q = shared.q[i][lane_index()];
        UNROLL for (int tile = 0; tile < 2 * RUNS; tile++) {
            mma(scores[tile], q, k[tile][i / 2].at[i % 2 * 2], k[tile][i / 2].at[i % 2 * 2 + 1]);
        }
    }
}

// The running softmax of eight rows. A lane has the top and a share of the total of row g, and sums of rows 2t and
// 2t + 1: tile j of each load holds columns 8g + 2j and 8g + 2j + 1.
struct Running {
    f32 top = -INFINITY, total = 0.f;
    Tile sums[VALUE_LOADS][4] = {};
    u32 weights[2 * RUNS];

    DEVICE void weigh(const f32 (&scores)[4 * RUNS]) {
        f32 before = top;
        UNROLL for (int i = 0; i < 4 * RUNS; i++) top = fmaxf(top, scores[i]);
        top = lanes_max<4>(top);
        f32 fade = weight_of(before, top);
        total *= fade;
        UNROLL for (int tile = 0; tile < 2 * RUNS; tile++) {
            f32 even = weight_of(scores[2 * tile], top), odd = weight_of(scores[2 * tile + 1], top);
            total += even + odd;
            weights[tile] = narrow2<T>(even, odd);
        }
        UNROLL for (int odd = 0; odd < 2; odd++) {
            f32 row_fade = __shfl_sync(ALL_LANES, fade, 4 * (fragment_column() + odd));
            UNROLL for (int i = 0; i < 8 * VALUE_LOADS; i++) sums[i / 8][i / 2 % 4][i % 2 * 2 + odd] *= row_fade;
        }
    }

    DEVICE void add_values(const Values& v) {
        UNROLL for (int run = 0; run < RUNS; run++) {
            UNROLL for (int tile = 0; tile < 4 * VALUE_LOADS; tile++) {
                int i = tile / 4, j = tile % 4;
                Words a;
                UNROLL for (int n = 0; n < 4; n++) {
                    a.at[n] = __byte_perm(v[run][n & 2][i].at[j], v[run][n | 1][i].at[j], n % 2 ? 0x7632 : 0x5410);
                }
                mma(sums[i][j], a, weights[2 * run], weights[2 * run + 1]);
            }
        }
    }

    DEVICE void write(Partial& result, int first_row) const {
        f32 row_total = lanes_sum<4>(total);
        int row = first_row + fragment_row();
        if (row < ROWS && fragment_column() == 0) result.scales[row] = {top, row_total};
        UNROLL for (int odd = 0; odd < 2; odd++) {
            row = first_row + fragment_column() + odd;
            if (row >= ROWS) break;
            UNROLL for (int piece = 0; piece < 2 * VALUE_LOADS; piece++) {
                const Tile* tiles = &sums[piece / 2][piece % 2 * 2];
                result.sums[row][piece / 2 * 16 + 2 * fragment_row() + piece % 2] = {
                    tiles[0][odd], tiles[0][2 + odd], tiles[1][odd], tiles[1][2 + odd]};
            }
        }
    }
};

KERNEL(32 * WARPS, RESIDENT) attention_decode(const Problem p, Partial* scratch, u32* counters) {
    Shared& shared = shared_as<Shared>();
    Rows rows(p);
    release_next();
#ifndef NO_PREFETCH
    if (ARCH >= 90) prefetch_first_step(p, rows);
#endif
    await_inputs();
    i32 length = p.length(rows.sequence);
    Range keys = rows.keys(p, length);
    Step step = first_step(p, rows, keys);
    stage_queries(p, rows, shared);
    i32 blocks = blocks_sharing(keys);
    if (blockIdx.y >= blocks) return;

    Keys k;
    Values v;
    if (step.start < keys.end) {
        step.load_keys(p, rows, keys, k);
        step.load_values(p, rows, keys, v);
    }
    __syncthreads();

    // Each operand's next load starts as soon as its registers are free.
    Running running[HALVES];
    while (step.start < keys.end) {
        Step next(p, rows, step.start + blocks * WARPS * STEP_KEYS);
        Tile products[2 * RUNS] = {};
        multiply_keys(shared, k, products);
        if (next.start < keys.end) next.load_keys(p, rows, keys, k);
        UNROLL for (int half = 0; half < HALVES; half++) {
            Query query = rows.at(p, 8 * half + fragment_row(), length);
            f32 scores[4 * RUNS];
            UNROLL for (int i = 0; i < 4 * RUNS; i++) {
                i32 key = step.start + i / 2 * 8 + fragment_column() + i % 2;
                scores[i] = query.masked(p, key, products[i / 2][2 * half + i % 2] * p.scale);
            }
            running[half].weigh(scores);
            running[half].add_values(v);
        }
        if (next.start < keys.end) next.load_values(p, rows, keys, v);
        step = next;
    }

    UNROLL for (int half = 0; half < HALVES; half++) running[half].write(shared.results[warp_index()], 8 * half);
    finish<WARPS>(p, rows, shared.results, blocks, scratch, counters);
}
