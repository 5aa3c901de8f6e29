// Attention for heads of a half type that are too wide for one warp, for any number of queries.
//
// A block has 16, 32 or 64 ROWS, and takes tiles of ROUND_KEYS keys through shared memory. Its warps share each tile in
// three ways, one after the other:
//
//     products    a warp has 16 rows and 16 keys; warps that are left over take turns along the depth
//     softmax     a team of threads has a row
//     sums        a warp has all rows, and its own columns of the values
//
// Two tiles are on their way at any time: a tile's values and the next keys, or, where KEYS_ARE_VALUES, the next two.
// KEY_WIDTH is a multiple of 16, and VALUE_WIDTH of 16 for each warp. Where blocks share rows, `merge.cu` follows.

constexpr int THREADS = 32 * WARPS, KEYS = ROUND_KEYS;
constexpr int SQUARES = ROWS / 16 * (KEYS / 16), DEPTHS = WARPS / SQUARES;
constexpr int TEAM = THREADS / ROWS, WARP_COLUMNS = VALUE_WIDTH / WARPS;

typedef Run<THREADS / (KEYS / 16)> TileRun;
typedef Staged<KEYS, KEY_WIDTH> KeyTile;
typedef Staged<KEYS, KEYS_ARE_VALUES ? KEY_WIDTH : VALUE_WIDTH> ValueTile;
typedef Tile Sums[ROWS / 16][WARP_COLUMNS / 8];

struct Shared {
    Staged<ROWS, KEY_WIDTH> q;
    // Where keys are values, these two take turns.
    KeyTile k;
    ValueTile v;
    f32 products[DEPTHS][ROWS][KEYS + 8];
    Staged<ROWS, KEYS> weights;
    // What each row's sums must be multiplied by.
    f32 factors[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE void copy_queries(const Problem& p, const Rows& rows, Shared& shared) {
    for (int row = warp_index(); row < ROWS; row += WARPS) {
        const T* from = rows.q(p, min(row, rows.count - 1));
        for (int column = 8 * lane_index(); column < KEY_WIDTH; column += 8 * 32) {
            copy_async(&shared.q.at[row][column], from + column, column < KEY_SIZE);
        }
    }
}

DEVICE void multiply_keys(Shared& shared, const KeyTile& k) {
    int square = warp_index() % SQUARES, depth = warp_index() / SQUARES;
    int row = square / (KEYS / 16) * 16, key = square % (KEYS / 16) * 16;
    Tile products[2] = {};
    UNROLL for (int first = 0; first < KEY_WIDTH; first += 16 * DEPTHS) {
        int column = first + 16 * depth;
        if (KEY_WIDTH % (16 * DEPTHS) != 0 && column >= KEY_WIDTH) break;
        mma_block(products, shared.q.a(row, column), k.b_transposed(key, column));
    }
    UNROLL for (int i = 0; i < 4; i++) {
        f32* to = &shared.products[depth][row + i % 2 * 8 + fragment_row()][key + i / 2 * 8 + fragment_column()];
        *(float2*)to = {products[i / 2][i % 2 * 2], products[i / 2][i % 2 * 2 + 1]};
    }
}

// The running softmax of a row. Each thread of its team has the top, and a share of the total.
struct Running {
    int row = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
    f32 top = -INFINITY, total = 0.f;

    DEVICE void weigh(const Problem& p, const Query& query, i32 start, Shared& shared) {
        f32 scores[KEYS / TEAM], before = top;
        UNROLL for (int i = 0; i < KEYS / TEAM; i++) {
            int key = TEAM * i + member;
            f32 product = shared.products[0][row][key];
            UNROLL for (int depth = 1; depth < DEPTHS; depth++) product += shared.products[depth][row][key];
            scores[i] = query.masked(p, start + key, product * p.scale);
            top = fmaxf(top, scores[i]);
        }
        top = lanes_max<TEAM>(top);
        f32 fade = weight_of(before, top);
        total *= fade;
        UNROLL for (int i = 0; i < KEYS / TEAM; i++) {
            f32 weight = weight_of(scores[i], top);
            total += weight;
            shared.weights.at[row][TEAM * i + member] = narrow<T>(weight);
        }
        if (member == 0) shared.factors[row] = fade;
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

DEVICE void write_results(const Problem& p, const Rows& rows, const Running& running, Shared& shared, Sums& sums) {
    if (running.member == 0 && running.row < rows.count) {
        shared.factors[running.row] = rows.normaliser(p, running.row, running.top, running.total, true);
    }
    __syncthreads();
    apply_factors(shared, sums);
    each_pair(sums, [&](int row, int column, f32* pair) {
        if (row < rows.count && column < VALUE_SIZE) *(u32*)(rows.out(p, row) + column) = narrow2<T>(pair[0], pair[1]);
    });
}

DEVICE void write_partial(const Rows& rows, const Running& running, Sums& sums, Partial& result) {
    if (running.member == 0) result.scales[running.row] = {running.top, running.total};
    each_pair(sums, [&](int row, int column, f32* pair) {
        if (row < rows.count) *(float2*)((f32*)result.sums[row] + column) = {pair[0], pair[1]};
    });
}

KERNEL(THREADS, RESIDENT) attention_wide(const Problem p, const Sharing sharing) {
    Shared& shared = shared_as<Shared>();
    Rows rows(p);
    await_inputs();
    release_next();
    i32 length = p.length(rows.sequence);
    Range keys = rows.keys(p, length);
    i32 blocks = sharing.blocks(keys);
    if (blockIdx.y >= blocks) return;

    // Each call makes one group of copies, which is empty past the last tile.
    auto copy_keys = [&](KeyTile& to, const TileRun& run) {
        if (run.start - run.top() < keys.end) run.copy<KEY_SIZE>(to, p.k, rows.kv_head, keys);
        commit_copies();
    };
    auto copy_values = [&](ValueTile& to, const TileRun& run) {
        constexpr int SIZE = KEYS_ARE_VALUES ? KEY_SIZE : VALUE_SIZE;
        if (run.start - run.top() < keys.end) run.copy<SIZE>(to, p.v, rows.kv_head, keys);
        commit_copies();
    };
    i32 start = (keys.first / KEYS + blockIdx.y) * KEYS, step = blocks * KEYS;
    copy_queries(p, rows, shared);
    TileRun first(p, rows.sequence, start);
    copy_keys(shared.k, first);
    copy_values(shared.v, KEYS_ARE_VALUES ? TileRun(p, rows.sequence, start + step) : first);

    Running running;
    Query query = rows.at(p, running.row, length);
    Sums sums = {};
    for (int turn = 0; start < keys.end; start += step, turn++) {
        TileRun ahead(p, rows.sequence, start + (KEYS_ARE_VALUES ? 2 : 1) * step);
#if KEYS_ARE_VALUES
        KeyTile &k = turn % 2 ? shared.v : shared.k, &v = k;
#else
        KeyTile& k = shared.k;
        ValueTile& v = shared.v;
#endif
        await_copies<1>();
        __syncthreads();
        multiply_keys(shared, k);
        __syncthreads();
        if (!KEYS_ARE_VALUES) copy_keys(k, ahead);
        running.weigh(p, query, start, shared);
        await_copies<1>();
        __syncthreads();
        apply_factors(shared, sums);
        add_values(shared, v, sums);
        __syncthreads();
        copy_values(v, ahead);
    }
    await_copies<0>();

    running.total = lanes_sum<TEAM>(running.total);
    if (blocks == 1) write_results(p, rows, running, shared, sums);
    else write_partial(rows, running, sums, sharing.siblings()[blockIdx.y]);
}
