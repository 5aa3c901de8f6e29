// Attention for heads of a half type that are too wide for one warp, for any number of queries.
//
// A block has 16, 32 or 64 ROWS, and takes tiles of ROUND_KEYS keys through shared memory. Its warps share each tile in
// three ways, one after the other:
//
//     products    a warp has 16 rows and 16 keys; warps that are left over take turns along the depth
//     softmax     a group of threads has a row
//     sums        a warp has all rows, and its own columns of the values
//
// Two tiles are in flight at any time: a tile's values and the next keys, or, where KEYS_ARE_VALUES, the next two.
// KEY_WIDTH is a multiple of 16, and VALUE_WIDTH of 16 for each warp. With split-KV, `merge.cu` follows.

constexpr int THREADS = 32 * WARPS, KEYS = ROUND_KEYS;
constexpr int WARP_TILES = ROWS / 16 * (KEYS / 16), K_SLICES = WARPS / WARP_TILES;
constexpr int GROUP_THREADS = THREADS / ROWS, WARP_COLUMNS = VALUE_WIDTH / WARPS;

typedef Run<THREADS / (KEYS / 16)> TileRun;
typedef SharedTile<KEYS, KEY_WIDTH> KeyTile;
typedef SharedTile<KEYS, KEYS_ARE_VALUES ? KEY_WIDTH : VALUE_WIDTH> ValueTile;
typedef Tile Sums[ROWS / 16][WARP_COLUMNS / 8];

struct Shared {
    SharedTile<ROWS, KEY_WIDTH> q;
    // Where keys are values, these two take turns.
    KeyTile k;
    ValueTile v;
    f32 products[K_SLICES][ROWS][KEYS + 8];
    SharedTile<ROWS, KEYS> weights;
    // What each row's sums must be multiplied by.
    f32 factors[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE void copy_queries(const Problem& p, const Rows& rows, Shared& shared) {
    for (int row = warp_index(); row < ROWS; row += WARPS) {
        const T* from = rows.q(p, min(row, rows.count - 1));
        for (int column = 8 * lane_index(); column < KEY_WIDTH; column += 8 * 32) {
            cp_async(&shared.q.at[row][column], from + column, column < KEY_SIZE);
        }
    }
}

DEVICE void multiply_keys(Shared& shared, const KeyTile& k) {
    int warp_tile = warp_index() % WARP_TILES, depth = warp_index() / WARP_TILES;
    int row = warp_tile / (KEYS / 16) * 16, key = warp_tile % (KEYS / 16) * 16;
    Tile products[2] = {};
    UNROLL for (int first = 0; first < KEY_WIDTH; first += 16 * K_SLICES) {
        int column = first + 16 * depth;
        if (KEY_WIDTH % (16 * K_SLICES) != 0 && column >= KEY_WIDTH) break;
        mma_block(products, shared.q.a(row, column), k.b_transposed(key, column));
    }
    UNROLL for (int i = 0; i < 4; i++) {
        f32* to = &shared.products[depth][row + i % 2 * 8 + fragment_row()][key + i / 2 * 8 + fragment_column()];
        *(float2*)to = {products[i / 2][i % 2 * 2], products[i / 2][i % 2 * 2 + 1]};
    }
}

// The online softmax of a row. Each thread of the row's group has the running maximum, and a share of the total.
struct OnlineSoftmax {
    int row = threadIdx.x / GROUP_THREADS, member = threadIdx.x % GROUP_THREADS;
    f32 max_score = -INFINITY, total = 0.f;

    DEVICE void softmax_step(const Problem& p, const Query& query, i32 start, Shared& shared) {
        f32 scores[KEYS / GROUP_THREADS], before = max_score;
        UNROLL for (int i = 0; i < KEYS / GROUP_THREADS; i++) {
            int key = GROUP_THREADS * i + member;
            f32 product = shared.products[0][row][key];
            UNROLL for (int depth = 1; depth < K_SLICES; depth++) product += shared.products[depth][row][key];
            scores[i] = query.masked(p, start + key, product * p.scale);
            max_score = fmaxf(max_score, scores[i]);
        }
        max_score = lanes_max<GROUP_THREADS>(max_score);
        f32 rescale = softmax_weight(before, max_score);
        total *= rescale;
        UNROLL for (int i = 0; i < KEYS / GROUP_THREADS; i++) {
            f32 weight = softmax_weight(scores[i], max_score);
            total += weight;
            shared.weights.at[row][GROUP_THREADS * i + member] = narrow<T>(weight);
        }
        if (member == 0) shared.factors[row] = rescale;
    }
};

// Calls `visit` with the row, the column and the place of each two neighbours among this lane's sums.
template <class Visit> DEVICE void each_pair(Sums& sums, Visit visit) {
    UNROLL for (int half = 0; half < ROWS / 8; half++) {
        UNROLL for (int tile = 0; tile < WARP_COLUMNS / 8; tile++) {
            int column = WARP_COLUMNS * warp_index() + 8 * tile + fragment_column();
            visit(8 * half + fragment_row(), column, &sums[half / 2][tile][half % 2 * 2]);
        }
    }
}

DEVICE void apply_factors(const Shared& shared, Sums& sums) {
    each_pair(sums, [&](int row, int, f32* pair) {
        pair[0] *= shared.factors[row];
        pair[1] *= shared.factors[row];
    });
}

DEVICE void add_values(const Shared& shared, const ValueTile& v, Sums& sums) {
    UNROLL for (int key = 0; key < KEYS; key += 16) {
        Words weights[ROWS / 16];
        UNROLL for (int i = 0; i < ROWS / 16; i++) weights[i] = shared.weights.a(16 * i, key);
        UNROLL for (int column = 0; column < WARP_COLUMNS; column += 16) {
            Words values = v.b(key, WARP_COLUMNS * warp_index() + column);
            UNROLL for (int i = 0; i < ROWS / 16; i++) mma_block(sums[i] + column / 8, weights[i], values);
        }
    }
}

DEVICE void write_results(const Problem& p, const Rows& rows, const OnlineSoftmax& softmax, Shared& shared,
                          Sums& sums) {
    if (softmax.member == 0 && softmax.row < rows.count) {
        shared.factors[softmax.row] = rows.normaliser(p, softmax.row, softmax.max_score, softmax.total, true);
    }
    __syncthreads();
    apply_factors(shared, sums);
    each_pair(sums, [&](int row, int column, f32* pair) {
        if (row < rows.count && column < VALUE_SIZE) *(u32*)(rows.out(p, row) + column) = narrow2<T>(pair[0], pair[1]);
    });
}

DEVICE void write_partial(const Rows& rows, const OnlineSoftmax& softmax, Sums& sums, Partial& result) {
    if (softmax.member == 0) result.stats[softmax.row] = {softmax.max_score, softmax.total};
    each_pair(sums, [&](int row, int column, f32* pair) {
        if (row < rows.count) *(float2*)((f32*)result.sums[row] + column) = {pair[0], pair[1]};
    });
}

KERNEL(THREADS, BLOCKS_PER_SM) attention_wide(const Problem p, const SplitKv split_kv) {
    Shared& shared = shared_as<Shared>();
    Rows rows(p);
    pdl_wait();
    pdl_launch_dependents();
    i32 length = p.length(rows.sequence);
    Range keys = rows.keys(p, length);
    i32 blocks = split_kv.blocks(keys);
    if (blockIdx.y >= blocks) return;

    // Each call makes one group of copies, which is empty past the last tile.
    auto copy_keys = [&](KeyTile& to, const TileRun& run) {
        if (run.start - run.top() < keys.end) run.copy<KEY_SIZE>(to, p.k, rows.kv_head, keys);
        cp_async_commit();
    };
    auto copy_values = [&](ValueTile& to, const TileRun& run) {
        constexpr int SIZE = KEYS_ARE_VALUES ? KEY_SIZE : VALUE_SIZE;
        if (run.start - run.top() < keys.end) run.copy<SIZE>(to, p.v, rows.kv_head, keys);
        cp_async_commit();
    };
    i32 start = (keys.first / KEYS + blockIdx.y) * KEYS, step = blocks * KEYS;
    copy_queries(p, rows, shared);
    TileRun first(p, rows.sequence, start);
    copy_keys(shared.k, first);
    copy_values(shared.v, KEYS_ARE_VALUES ? TileRun(p, rows.sequence, start + step) : first);

    OnlineSoftmax softmax;
    Query query = rows.at(p, softmax.row, length);
    Sums sums = {};
    for (int turn = 0; start < keys.end; start += step, turn++) {
        TileRun ahead(p, rows.sequence, start + (KEYS_ARE_VALUES ? 2 : 1) * step);
#if KEYS_ARE_VALUES
        KeyTile &k = turn % 2 ? shared.v : shared.k, &v = k;
#else
        KeyTile& k = shared.k;
        ValueTile& v = shared.v;
#endif
        cp_async_wait<1>();
        __syncthreads();
        multiply_keys(shared, k);
        __syncthreads();
        if (!KEYS_ARE_VALUES) copy_keys(k, ahead);
        softmax.softmax_step(p, query, start, shared);
        cp_async_wait<1>();
        __syncthreads();
        apply_factors(shared, sums);
        add_values(shared, v, sums);
        __syncthreads();
        copy_values(v, ahead);
    }
    cp_async_wait<0>();

    softmax.total = lanes_sum<GROUP_THREADS>(softmax.total);
    if (blocks == 1) write_results(p, rows, softmax, shared, sums);
    else write_partial(rows, softmax, sums, split_kv.partials()[blockIdx.y]);
}
