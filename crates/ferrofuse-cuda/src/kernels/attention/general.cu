// Attention in f32 arithmetic, for any type, size and alignment.
//
// A block takes 32 keys at a time through shared memory, PART columns of them at a time. Each warp has a few rows: for
// the scores a lane is a key, and for the sum of values it is every 32nd column. KEY_WIDTH, VALUE_WIDTH and PART are
// multiples of 32.

constexpr int KEYS = ROUND_KEYS, WARP_ROWS = ROWS / WARPS, LANE_COLUMNS = VALUE_WIDTH / 32;

// At the end a `Partial` takes its place.
struct Shared {
    alignas(16) f32 q[ROWS][KEY_WIDTH];
    // The keys, and then their values.
    f32 tile[KEYS][PART + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Partial) <= SHARED_BYTES);

// The columns first..end of a row.
struct Columns {
    int first, end;

    DEVICE static Columns part(int first, int width) { return {first, min(first + PART, width)}; }
};

// A warp widens some columns of a row, padded with zeros.
template <int SIZE, class E> DEVICE void stage_row(f32* to, const E* from, f32 scale, Columns columns, bool wanted) {
    UNROLL for (int first = columns.first; first < columns.end; first += 32) {
        int column = first + lane_index();
        f32 element = 0.f;
        if (wanted && column < SIZE) {
            if constexpr (sizeof(E) == 1) element = from[column] * scale;
            else element = widen(from[column]);
        }
        to[column - columns.first] = element;
    }
}

// Replaces the tile. Each lane brings the slot of its own key.
template <int SIZE>
DEVICE void stage_tile(Shared& shared, const KvCache& cache, Slot slot, i32 kv_head, i32 start, Range keys,
                       Columns columns) {
    const Stored* own = cache.at(slot.page, kv_head, slot.index);
    bool scaled = QUANTIZED && keys.has(start + lane_index());
    f32 own_scale = scaled ? *cache.scales.at(slot.page, kv_head, slot.index) : 1.f;
    __syncthreads();
    UNROLL for (int i = 0; i < KEYS / WARPS; i++) {
        int key = WARPS * i + warp_index();
        const Stored* from = (const Stored*)__shfl_sync(ALL_LANES, (u64)own, key);
        f32 scale = QUANTIZED ? __shfl_sync(ALL_LANES, own_scale, key) : 1.f;
        stage_row<SIZE>(shared.tile[key], from, scale, columns, keys.has(start + key));
    }
    __syncthreads();
}

DEVICE void multiply_keys(const Shared& shared, int first_row, Columns columns, f32 (&scores)[WARP_ROWS]) {
    _Pragma("unroll 4") for (int column = columns.first; column < columns.end; column += 4) {
        Pack<f32, 4> k = load<4>(&shared.tile[lane_index()][column - columns.first]);
        UNROLL for (int r = 0; r < WARP_ROWS; r++) {
            Pack<f32, 4> q = load<4>(&shared.q[first_row + r][column]);
            UNROLL for (int j = 0; j < 4; j++) scores[r] = fmaf(q.at[j], k.at[j], scores[r]);
        }
    }
}

DEVICE void add_values(const Shared& shared, const f32 (&weights)[WARP_ROWS], Columns columns,
                       f32 (&sums)[WARP_ROWS][LANE_COLUMNS]) {
    _Pragma("unroll 4") for (int key = 0; key < KEYS; key++) {
        UNROLL for (int r = 0; r < WARP_ROWS; r++) {
            f32 weight = __shfl_sync(ALL_LANES, weights[r], key);
            UNROLL for (int i = 0; i < LANE_COLUMNS; i++) {
                if (32 * i < columns.first || 32 * i >= columns.end) continue;
                sums[r][i] = fmaf(weight, shared.tile[key][32 * i - columns.first + lane_index()], sums[r][i]);
            }
        }
    }
}

KERNEL(32 * WARPS, BLOCKS_PER_SM) attention_general(const Problem p, const SplitKv split_kv) {
    Shared& shared = shared_as<Shared>();
    Rows rows(p);
    pdl_launch_dependents();
    pdl_wait();
    i32 length = p.length(rows.sequence);
    Range keys = rows.keys(p, length);
    i32 blocks = split_kv.blocks(keys);
    if (blockIdx.y >= blocks) return;

    int first_row = warp_index() * WARP_ROWS;
    f32 max_scores[WARP_ROWS], totals[WARP_ROWS] = {}, sums[WARP_ROWS][LANE_COLUMNS] = {};
    UNROLL for (int r = 0; r < WARP_ROWS; r++) {
        int row = first_row + r;
        stage_row<KEY_SIZE>(shared.q[row], rows.q(p, row), 1.f, {0, KEY_WIDTH}, row < rows.count);
        max_scores[r] = -INFINITY;
    }

    for (i32 start = keys.first + blockIdx.y * KEYS; start < keys.end; start += blocks * KEYS) {
        i32 key = start + lane_index();
        Slot slot = p.slot(rows.sequence, key);
        f32 scores[WARP_ROWS] = {}, weights[WARP_ROWS];
        UNROLL for (int first = 0; first < KEY_WIDTH; first += PART) {
            Columns columns = Columns::part(first, KEY_WIDTH);
            stage_tile<KEY_SIZE>(shared, p.k, slot, rows.kv_head, start, keys, columns);
            multiply_keys(shared, first_row, columns, scores);
        }
        UNROLL for (int r = 0; r < WARP_ROWS; r++) {
            f32 score = rows.at(p, first_row + r, length).masked(p, key, scores[r] * p.scale);
            f32 max_score = fmaxf(max_scores[r], lanes_max(score)), rescale = softmax_weight(max_scores[r], max_score);
            max_scores[r] = max_score;
            weights[r] = softmax_weight(score, max_score);
            totals[r] = fmaf(totals[r], rescale, weights[r]);
            UNROLL for (int i = 0; i < LANE_COLUMNS; i++) sums[r][i] *= rescale;
        }
        UNROLL for (int first = 0; first < VALUE_WIDTH; first += PART) {
            Columns columns = Columns::part(first, VALUE_WIDTH);
            stage_tile<VALUE_SIZE>(shared, p.v, slot, rows.kv_head, start, keys, columns);
            add_values(shared, weights, columns, sums);
        }
    }

    __syncthreads();
    Partial& result = shared_as<Partial>();
    UNROLL for (int r = 0; r < WARP_ROWS; r++) {
        f32* row = result.sums[first_row + r][0].at;
        UNROLL for (int i = 0; i < LANE_COLUMNS; i++) row[32 * i + lane_index()] = sums[r][i];
        f32 total = lanes_sum(totals[r]);
        if (lane_index() == 0) result.stats[first_row + r] = {max_scores[r], total};
    }
    __syncthreads();
    finish<1>(p, rows, &result, 1, split_kv, {(i32)blockIdx.y, blocks});
}
