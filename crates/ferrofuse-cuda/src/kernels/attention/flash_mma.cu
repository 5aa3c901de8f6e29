// FlashAttention for many queries of a half type, with `mma.sync` on sm_75 and later.
//
// The values of a tile arrive while its keys are multiplied, and the next keys while its values are. Each aligned run
// of 16 keys is in one page. KEY_WIDTH and VALUE_WIDTH are multiples of 32.

constexpr int THREADS = ROWS / 16 * 32;
// The threads that copy each run of 16 keys.
constexpr int LOADERS = THREADS / (KEYS / 16);

struct Shared {
    SharedTile<ROWS, KEY_WIDTH> q;
    SharedTile<KEYS, KEY_WIDTH> k;
    SharedTile<KEYS, VALUE_WIDTH> v;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

DEVICE Run<LOADERS> run_of(const Problem& p, const WorkItem& work, i32 turn) {
    return {p, work.sequence, work.tile_start(min(turn, work.tiles - 1))};
}

DEVICE void await_tile() {
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
}

KERNEL(THREADS) attention_flash_mma(const Problem p) {
    Shared& shared = shared_as<Shared>();
    pdl_launch_dependents();
    pdl_wait();
    WorkItem work(p, blockIdx.x);
    int first_row = 16 * warp_index();

    const T* q = p.q.at(work.sequence, work.head, work.first);
    copy_rows<ROWS, KEY_SIZE, THREADS>(shared.q, 0, q, p.q.strides[2], 0, p.queries - work.first, threadIdx.x);
    Run<LOADERS> run = run_of(p, work, 0);
    run.copy<KEY_SIZE>(shared.k, p.k, work.kv_head(), work.keys);

    Softmax softmax(p, work, first_row);
    Tile sums[VALUE_WIDTH / 8] = {};
    for (i32 turn = 0; turn < work.tiles; turn++) {
        await_tile();
        run.copy<VALUE_SIZE>(shared.v, p.v, work.kv_head(), work.keys);
        run = run_of(p, work, turn + 1);
        Tile scores[KEYS / 8] = {};
        UNROLL for (int column = 0; column < KEY_WIDTH; column += 16) {
            Words queries = shared.q.a(first_row, column);
            UNROLL for (int key = 0; key < KEYS; key += 16) {
                mma_block(scores + key / 8, queries, shared.k.b_transposed(key, column));
            }
        }

        await_tile();
        if (turn + 1 < work.tiles) run.copy<KEY_SIZE>(shared.k, p.k, work.kv_head(), work.keys);
        softmax.softmax_step(p, work, work.tile_start(turn), scores);
        softmax.rescale(sums);
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            Words weights = as_operand(scores + key / 8);
            UNROLL for (int column = 0; column < VALUE_WIDTH; column += 16) {
                mma_block(sums + column / 8, weights, shared.v.b(key, column));
            }
        }
    }
    softmax.write(p, work, sums);
}
