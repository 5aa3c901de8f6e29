// Memory-bound attention for decoding: up to 16 rows of a half type, with split-KV (as in Flash-Decoding).
//
// Each of a block's WARPS takes its own steps of 16 keys, which lie in one page, straight from memory into the
// operands of the tensor cores. The order of a sum is free, so every load is 8 neighbouring elements:
//
//     scores = Q Kᵀ    lane (g, t) loads columns 8t..8t + 8 of each 32, of key g; Q is laid out to match
//     sumsᵀ = Vᵀ Pᵀ    it loads columns 8g..8g + 8 of each 64, of keys 2t, 2t + 1, 2t + 8 and 2t + 9
//
// KEY_WIDTH is a multiple of 32 and VALUE_WIDTH of 64. The scales of a quantised cache go into the scores and weights.

constexpr int STEP_KEYS = 16, HALVES = divide_up(ROWS, 8);
constexpr int KEY_LOADS = KEY_WIDTH / 32, VALUE_LOADS = VALUE_WIDTH / 64;

struct Shared {
    Words q[2 * KEY_LOADS][32];
    Partial results[WARPS];
#if CLUSTER > 1
    Inbox inbox;
#endif
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// The four keys of a step whose scores this lane has, and whose values it loads.
DEVICE int own_key(int n) { return n / 2 * 8 + n % 2 + fragment_column(); }

struct Keys {
    Eight at[2][KEY_LOADS];
    f32 scales[4];
};
struct Values {
    Eight at[4][VALUE_LOADS];
    f32 scales[4];
};

// Eight elements that are read once.
DEVICE Words stream(const T* from) {
    Words w;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])
                 : "l"(from));
    return w;
}
DEVICE Pack<u32, 2> stream(const i8* from) {
    Pack<u32, 2> w;
    asm volatile("ld.global.L2::128B.v2.u32 {%0,%1}, [%2];" : "=r"(w.at[0]), "=r"(w.at[1]) : "l"(from));
    return w;
}

// Padding repeats the row's last columns.
template <int SIZE, int WIDTH> DEVICE Eight stream_padded(const Stored* row, int column) {
    return stream(row + (SIZE == WIDTH ? column : min(column, SIZE - 8)));
}

// One step of a warp. In place of a key that no row sees it reads one that some row does, which then gets no weight.
struct Step {
    i32 start;
    Slot slot;

    DEVICE Step next(const Problem& p, const Rows& rows, Range keys, i32 blocks) const {
        i32 later = start + blocks * ROUND_KEYS;
        return {later, later < keys.end ? p.slot(rows.sequence, later) : slot};
    }

    DEVICE int nearest(Range keys, int key) const {
        return min(WINDOW ? max(key, keys.first - start) : key, keys.end - 1 - start);
    }

    DEVICE const Stored* row(const KvCache& cache, const Rows& rows, Range keys, int key) const {
        return rows_after(cache.at(slot.page, rows.kv_head, slot.index), nearest(keys, key), cache.strides[2]);
    }

    DEVICE void prefetch(const Problem& p, const Rows& rows, Range keys) const {
        int key = lane_index() % STEP_KEYS;
        bool values = lane_index() >= STEP_KEYS;
        const Stored* from = values ? row(p.v, rows, keys, key) : row(p.k, rows, keys, key);
        for (int column = 0; column < (values ? VALUE_SIZE : KEY_SIZE); column += 128 / sizeof(Stored)) {
            prefetch_line(from + column);
        }
    }

    DEVICE void load_scales(const KvCache& cache, const Rows& rows, Range keys, f32 (&scales)[4]) const {
        UNROLL for (int n = 0; n < 4; n++) {
            scales[n] = stored_scale(cache, slot, rows.kv_head, nearest(keys, own_key(n)));
        }
    }

    DEVICE void load_keys(const Problem& p, const Rows& rows, Range keys, Keys& k) const {
        UNROLL for (int tile = 0; tile < 2; tile++) {
            const Stored* from = row(p.k, rows, keys, 8 * tile + fragment_row());
            UNROLL for (int i = 0; i < KEY_LOADS; i++) {
                k.at[tile][i] = stream_padded<KEY_SIZE, KEY_WIDTH>(from, 32 * i + 4 * fragment_column());
            }
        }
        load_scales(p.k, rows, keys, k.scales);
    }

    DEVICE void load_values(const Problem& p, const Rows& rows, Range keys, Values& v) const {
        UNROLL for (int n = 0; n < 4; n++) {
            const Stored* from = row(p.v, rows, keys, own_key(n));
            UNROLL for (int i = 0; i < VALUE_LOADS; i++) {
                v.at[n][i] = stream_padded<VALUE_SIZE, VALUE_WIDTH>(from, 64 * i + 8 * fragment_row());
            }
        }
        load_scales(p.v, rows, keys, v.scales);
    }
};

// Where a warp starts, by the length and the page table as they are now.
struct Start {
    i32 length;
    Range keys;
    i32 blocks;
    Step step;

    // Without a window, the read of the page table does not wait for the length.
    DEVICE Start(const Problem& p, const Rows& rows, SplitKv split_kv)
        : length(p.length(rows.sequence)), keys(rows.keys(p, length)), blocks(split_kv.blocks(keys)) {
        i32 start = (keys.first / STEP_KEYS + blockIdx.y * WARPS + warp_index()) * STEP_KEYS;
        step = {start, p.slot(rows.sequence, start)};
    }
    DEVICE bool has_work() const { return blockIdx.y < blocks && step.start < keys.end; }
    DEVICE bool operator==(const Start& other) const {
        return length == other.length && step.slot.page == other.step.slot.page;
    }
};

// Loads the first step speculatively, by the length and the page table as they were before pdl_wait, and again if they
// have changed. That takes the length and the page table off the critical path to the first product.
DEVICE Start load_first_step(const Problem& p, const Rows& rows, SplitKv split_kv, Start guess, Keys& k, Values& v) {
    while (true) {
        if (guess.has_work()) {
            guess.step.load_keys(p, rows, guess.keys, k);
            guess.step.load_values(p, rows, guess.keys, v);
        }
        if (ARCH < 90) return guess;
        Start actual(p, rows, split_kv);
        if (actual == guess) return guess;
        guess = actual;
    }
}

// This thread's part of the queries, to be staged in shared memory, where they are the A of each product.
struct Queries {
    static constexpr int PASSES = divide_up(KEY_LOADS, WARPS);
    Words words[PASSES][2] = {};

    DEVICE Queries(const Problem& p, const Rows& rows) {
        UNROLL for (int i = 0; i < PASSES * HALVES; i++) {
            int row = i % HALVES * 8 + fragment_row();
            int column = 32 * (i / HALVES * WARPS + warp_index()) + 4 * fragment_column();
            if (row >= rows.count || column >= KEY_SIZE) continue;
            words[i / HALVES][i % HALVES] = stream(rows.q(p, row) + column);
        }
    }

    DEVICE void stage(Shared& shared) const {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            int i = pass * WARPS + warp_index();
            if (i >= KEY_LOADS) break;
            const u32 *upper = words[pass][0].at, *lower = words[pass][1].at;
            shared.q[2 * i][lane_index()] = {upper[0], lower[0], upper[1], lower[1]};
            shared.q[2 * i + 1][lane_index()] = {upper[2], lower[2], upper[3], lower[3]};
        }
    }
};

DEVICE void multiply_keys(const Shared& shared, const Keys& k, Tile (&scores)[2]) {
    UNROLL for (int i = 0; i < 2 * KEY_LOADS; i++) {
        Words q = shared.q[i][lane_index()];
        UNROLL for (int tile = 0; tile < 2; tile++) {
            const Eight& key = k.at[tile][i / 2];
            mma(scores[tile], q, neighbours(key, i % 2 * 2), neighbours(key, i % 2 * 2 + 1));
        }
    }
    UNROLL for (int i = 0; i < 8; i++) {
        f32& score = scores[i / 4][i % 4];
        score = rescaled(score, k.scales[i / 4 * 2 + i % 2]);
    }
}

// The online softmax of eight rows. A lane has the running maximum and a share of the total of row g, and sums of rows
// 2t and 2t + 1: tile j of each load holds columns 8g + 2j and 8g + 2j + 1.
struct OnlineSoftmax {
    f32 max_score = -INFINITY, total = 0.f;
    Tile sums[VALUE_LOADS][4] = {};
    u32 weights[2];

    DEVICE void softmax_step(const f32 (&scores)[4], const Values& v) {
        f32 before = max_score;
        UNROLL for (int i = 0; i < 4; i++) max_score = fmaxf(max_score, scores[i]);
        max_score = lanes_max<4>(max_score);
        f32 rescale = softmax_weight(before, max_score);
        total *= rescale;
        UNROLL for (int tile = 0; tile < 2; tile++) {
            f32 even = softmax_weight(scores[2 * tile], max_score),
                odd = softmax_weight(scores[2 * tile + 1], max_score);
            total += even + odd;
            weights[tile] = narrow2<T>(rescaled(even, v.scales[2 * tile]), rescaled(odd, v.scales[2 * tile + 1]));
        }
        UNROLL for (int odd = 0; odd < 2; odd++) {
            f32 row_rescale = __shfl_sync(ALL_LANES, rescale, 4 * (fragment_column() + odd));
            UNROLL for (int i = 0; i < 8 * VALUE_LOADS; i++) sums[i / 8][i / 2 % 4][i % 2 * 2 + odd] *= row_rescale;
        }
    }

    DEVICE void add_values(const Values& v) {
        UNROLL for (int tile = 0; tile < 4 * VALUE_LOADS; tile++) {
            int i = tile / 4, j = tile % 4;
            Words a;
            UNROLL for (int n = 0; n < 4; n++) a.at[n] = across(v.at[n & 2][i], v.at[n | 1][i], 2 * j + n % 2);
            mma(sums[i][j], a, weights[0], weights[1]);
        }
    }

    DEVICE void write(Partial& result, int first_row) const {
        f32 row_total = lanes_sum<4>(total);
        int row = first_row + fragment_row();
        if (row < ROWS && fragment_column() == 0) result.stats[row] = {max_score, row_total};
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

// Takes this warp's steps, of which the first is in `k` and `v`. Each is reloaded as soon as it has been used.
DEVICE void take_steps(const Problem& p, const Rows& rows, Start start, Keys& k, Values& v, Shared& shared) {
    Range keys = start.keys;
    OnlineSoftmax softmax[HALVES];
    for (Step step = start.step, next; step.start < keys.end; step = next) {
        next = step.next(p, rows, keys, start.blocks);
        Tile products[2] = {};
        multiply_keys(shared, k, products);
        if (next.start < keys.end) next.load_keys(p, rows, keys, k);
        UNROLL for (int half = 0; half < HALVES; half++) {
            Query query = rows.at(p, 8 * half + fragment_row(), start.length);
            f32 scores[4];
            UNROLL for (int i = 0; i < 4; i++) {
                scores[i] = query.masked(p, step.start + own_key(i), products[i / 2][2 * half + i % 2] * p.scale);
            }
            softmax[half].softmax_step(scores, v);
            softmax[half].add_values(v);
        }
        if (next.start < keys.end) next.load_values(p, rows, keys, v);
    }
    UNROLL for (int half = 0; half < HALVES; half++) softmax[half].write(shared.results[warp_index()], 8 * half);
}

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(1, CLUSTER, 1)
#else
#define IN_CLUSTERS
#endif

KERNEL(32 * WARPS, BLOCKS_PER_SM) IN_CLUSTERS attention_decode(const Problem p, const SplitKv split_kv) {
    Shared& shared = shared_as<Shared>();
    Rows rows(p);
    // The kernel before may yet change the length and the page table, but whatever they hold leads to keys in bounds.
    Start guess(p, rows, split_kv);
    if (ARCH >= 90 && guess.has_work()) guess.step.prefetch(p, rows, guess.keys);
#if CLUSTER > 1
    shared.inbox.open();
#endif
    pdl_wait();
    // A decoder layer measures faster with this after the wait than before it.
    pdl_launch_dependents();

    Queries queries(p, rows);
    Keys k;
    Values v;
    Start start = load_first_step(p, rows, split_kv, guess, k, v);
    if (blockIdx.y >= start.blocks) return;
    queries.stage(shared);
    __syncthreads();
    take_steps(p, rows, start, k, v, shared);
    __syncthreads();
    Split own{(i32)blockIdx.y, start.blocks};
#if CLUSTER > 1
    finish_in_clusters<WARPS>(p, rows, shared.results, split_kv, own, shared.inbox);
#else
    finish<WARPS>(p, rows, shared.results, WARPS, split_kv, own);
#endif
}
