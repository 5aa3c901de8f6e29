// Attention in f32 arithmetic, for any type, size and alignment.
//
// A block takes 32 keys at a time through shared memory. Each warp has a few rows: for the scores a lane is a key, and
// for the sum of values it is every 32nd column. KEY_WIDTH and VALUE_WIDTH are multiples of 32.

constexpr int KEYS = ROUND_KEYS, WARP_ROWS = ROWS / WARPS, LANE_COLUMNS = VALUE_WIDTH / 32;

struct Shared {
    alignas(16) f32 q[ROWS][KEY_WIDTH];
    union {
        // The keys, and then their values.
        f32 tile[KEYS][(KEY_WIDTH > VALUE_WIDTH ? KEY_WIDTH : VALUE_WIDTH) + 4];
        Partial result;
    };
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// A warp widens a row, padded with zeros.
template <int SIZE, int WIDTH> DEVICE void stage_row(f32* to, const T* from, bool wanted) {
    UNROLL for (int i = 0; i < WIDTH / 32; i++) {
        int column = 32 * i + lane_index();
        to[column] = wanted && column < SIZE ? widen(from[column]) : 0.f;
    }
}

// Replaces the tile. Each lane brings the row of its own key.
template <int SIZE, int WIDTH> DEVICE void stage_tile(Shared& shared, const T* own, i32 start, Range keys) {
    __syncthreads();
    UNROLL for (int i = 0; i < KEYS / WARPS; i++) {
        int key = WARPS * i + warp_index();
        const T* from = (const T*)__shfl_sync(ALL_LANES, (u64)own, key);
        stage_row<SIZE, WIDTH>(shared.tile[key], from, keys.has(start + key));
    }
    __syncthreads();
}

DEVICE void multiply_keys(const Shared& shared, int first_row, f32 (&scores)[WARP_ROWS]) {
    _Pragma("unroll 4") for (int column = 0; column < KEY_WIDTH; column += 4) {
        Pack<f32, 4> k = load<4>(&shared.tile[lane_index()][column]);
        UNROLL for (int r = 0; r < WARP_ROWS; r++) {
            Pack<f32, 4> q = load<4>(&shared.q[first_row + r][column]);
            UNROLL for (int j = 0; j < 4; j++) scores[r] = fmaf(q.at[j], k.at[j], scores[r]);
        }
    }
}

DEVICE void add_values(const Shared& shared, const f32 (&weights)[WARP_ROWS], f32 (&sums)[WARP_ROWS][LANE_COLUMNS]) {
    _Pragma("unroll 4") for (int key = 0; key < KEYS; key++) {
        UNROLL for (int r = 0; r < WARP_ROWS; r++) {
            f32 weight = __shfl_sync(ALL_LANES, weights[r], key);
            UNROLL for (int i = 0; i < LANE_COLUMNS; i++) {
                sums[r][i] = fmaf(weight, shared.tile[key][32 * i + lane_index()], sums[r][i]);
            }
        }
    }
}

KERNEL(32 * WARPS, RESIDENT) attention_general(const Problem p, const Sharing sharing) {
    Shared& shared = shared_as<Shared>();
    Rows rows(p);
    release_next();
    await_inputs();
    i32 length = p.length(rows.sequence);
    Range keys = rows.keys(p, length);
    i32 blocks = sharing.blocks(keys);
    if (blockIdx.y >= blocks) return;

    int first_row = warp_index() * WARP_ROWS;
    f32 tops[WARP_ROWS], totals[WARP_ROWS] = {}, sums[WARP_ROWS][LANE_COLUMNS] = {};
    UNROLL for (int r = 0; r < WARP_ROWS; r++) {
        stage_row<KEY_SIZE, KEY_WIDTH>(shared.q[first_row + r], rows.q(p, first_row + r), first_row + r < rows.count);
        tops[r] = -INFINITY;
    }

    for (i32 start = keys.first + blockIdx.y * KEYS; start < keys.end; start += blocks * KEYS) {
        i32 key = start + lane_index();
        Slot slot = p.slot(rows.sequence, key);
        f32 scores[WARP_ROWS] = {}, weights[WARP_ROWS];
        stage_tile<KEY_SIZE, KEY_WIDTH>(shared, p.k.at(slot.page, rows.kv_head, slot.index), start, keys);
        multiply_keys(shared, first_row, scores);
        UNROLL for (int r = 0; r < WARP_ROWS; r++) {
            f32 score = rows.at(p, first_row + r, length).masked(p, key, scores[r] * p.scale);
            f32 top = fmaxf(tops[r], lanes_max(score)), fade = weight_of(tops[r], top);
            tops[r] = top;
            weights[r] = weight_of(score, top);
            totals[r] = fmaf(totals[r], fade, weights[r]);
            UNROLL for (int i = 0; i < LANE_COLUMNS; i++) sums[r][i] *= fade;
        }
        stage_tile<VALUE_SIZE, VALUE_WIDTH>(shared, p.v.at(slot.page, rows.kv_head, slot.index), start, keys);
        add_values(shared, weights, sums);
    }

    __syncthreads();
    UNROLL for (int r = 0; r < WARP_ROWS; r++) {
        f32* row = shared.result.sums[first_row + r][0].at;
        UNROLL for (int i = 0; i < LANE_COLUMNS; i++) row[32 * i + lane_index()] = sums[r][i];
        f32 total = lanes_sum(totals[r]);
        if (lane_index() == 0) shared.result.scales[first_row + r] = {tops[r], total};
    }
    __syncthreads();
    finish<1>(p, rows, &shared.result, 1, sharing, {(i32)blockIdx.y, blocks});
}
