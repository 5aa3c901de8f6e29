// FlashAttention for many queries of a half type, with TMA and WGMMA on sm_90a. Keys and values have the same size: 64,
// 128 or 256.
//
// The kernel is persistent and warp-specialised: a block takes one work item after another. A producer warp fills
// shared memory through TMA, in boxes of BOX keys that are each in one page. Two consumer warpgroups have 64 queries
// each. Each issues the product with the next keys and the one with the previous values together, and runs the softmax
// while the second is in flight. The warpgroups take turns to issue their products (ping-pong scheduling), so that
// one's softmax overlaps the other's products.

constexpr int CONSUMERS = 2, SLABS = KEY_SIZE / SLAB;
static_assert(ROWS == 64 * CONSUMERS);
// The numbers of each warpgroup's two barriers.
constexpr int TURN_BARRIER = 1, CLEAR_BARRIER = TURN_BARRIER + CONSUMERS;

typedef T Slabs[SLABS][KEYS][SLAB];

struct Shared {
    T q[SLABS][ROWS][SLAB];
    Slabs k[STAGES], v[STAGES];
    Pipeline<1> q_pipeline;
    Pipeline<STAGES> k_pipeline, v_pipeline;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// The work item of this block in a round. Rounds run forward and backward in turn, which evens out the work.
DEVICE u32 work_index(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}
DEVICE u32 work_count(const Problem& p) { return p.batch * HEADS * divide_up(p.queries, ROWS); }

// Lane n copies box n of a tile, which lies at its `slot`.
DEVICE void copy_boxes(Slabs (&to)[STAGES], Pipeline<STAGES>& pipeline, u32 iteration, const TensorMap& map, Slot slot,
                       i32 kv_head) {
    MBarrier& done = pipeline.producer_acquire(iteration, sizeof(Slabs));
    if (lane_index() >= KEYS / BOX) return;
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        tma_load_tile(to[iteration % STAGES][slab][lane_index() * BOX], map,
                      {slab * SLAB, slot.index, kv_head, slot.page}, done);
    }
}

DEVICE void run_producer(const Problem& p, const TensorMap& q, const TensorMap& k, const TensorMap& v, Shared& shared) {
    u32 iteration = 0;
    for (u32 round = 0; work_index(round) < work_count(p); round++) {
        WorkItem work(p, work_index(round));
        i32 box = lane_index() % (KEYS / BOX) * BOX;
        Slot slot = p.slot(work.sequence, work.tile_start(0) + box);
        copy_boxes(shared.k, shared.k_pipeline, iteration, k, slot, work.kv_head());

        MBarrier& done = shared.q_pipeline.producer_acquire(round, sizeof(shared.q));
        int slab = lane_index();
        if (slab < SLABS) tma_load_tile(shared.q[slab], q, {slab * SLAB, work.first, work.head, work.sequence}, done);

        _Pragma("unroll 1") for (i32 turn = 1; turn <= work.tiles; turn++) {
            Slot next = p.slot(work.sequence, work.tile_start(min(turn, work.tiles - 1)) + box);
            copy_boxes(shared.v, shared.v_pipeline, iteration++, v, slot, work.kv_head());
            slot = next;
            if (turn < work.tiles) copy_boxes(shared.k, shared.k_pipeline, iteration, k, slot, work.kv_head());
        }
    }
}

// A consumer warpgroup.
struct Consumer {
    Shared& shared;
    int index;

    DEVICE void await_turn() const { named_barrier_sync(TURN_BARRIER + index, CONSUMERS * WARPGROUP); }
    DEVICE void pass_turn() const { named_barrier_arrive(TURN_BARRIER + 1 - index, CONSUMERS * WARPGROUP); }

    DEVICE void start_scores(Tile (&scores)[KEYS / 8], u32 iteration) const {
        MatrixDescriptor q(shared.q[0][64 * index], 16), k(shared.k[iteration % STAGES][0][0], 16);
        wgmma_fence();
        UNROLL for (int column = 0; column < KEY_SIZE; column += 16) {
            int slab = column / SLAB, within = column % SLAB;
            MatrixDescriptor queries = q + (slab * ROWS * SLAB + within), keys = k + (slab * KEYS * SLAB + within);
            wgmma_transposed<KEYS>(scores, queries, keys, column > 0);
        }
        wgmma_commit();
    }

    DEVICE void start_sums(Tile (&sums)[VALUE_SIZE / 8], Words (&weights)[KEYS / 16], u32 iteration) const {
        constexpr int WIDTH = VALUE_SIZE < 128 ? VALUE_SIZE : 128;
        MatrixDescriptor v(shared.v[iteration % STAGES][0][0], KEYS * SLAB * sizeof(T));
        fence_operands(sums);
        fence_operands(weights);
        wgmma_fence();
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            UNROLL for (int column = 0; column < VALUE_SIZE; column += WIDTH) {
                wgmma<WIDTH>(sums + column / 8, weights[key / 16], v + (column * KEYS + key * SLAB));
            }
        }
        wgmma_commit();
    }

    // Waits for a tile of values, and clears the rows that no query sees: a weight of 0 would not hide a NaN there.
    DEVICE void await_values(Range keys, i32 start, u32 iteration) const {
        shared.v_pipeline.consumer_wait(iteration);
        if (keys.covers(start, KEYS)) return;
        Words* pieces = (Words*)shared.v[iteration % STAGES];
        _Pragma("unroll 1") for (u32 piece = threadIdx.x % WARPGROUP; piece < sizeof(Slabs) / 16; piece += WARPGROUP) {
            if (!keys.has(start + piece / (SLAB / 8) % KEYS)) pieces[piece] = {};
        }
        fence_proxy_async();
        named_barrier_sync(CLEAR_BARRIER + index, WARPGROUP);
    }

    // Runs one work item, whose first tile is this `iteration` of the pipelines.
    DEVICE void attend(const Problem& p, const WorkItem& work, u32 round, u32 iteration) const {
        Softmax softmax(p, work, 64 * index + warp_index() % 4 * 16);
        Tile scores[KEYS / 8], sums[VALUE_SIZE / 8] = {};
        Words weights[KEYS / 16];
        auto softmax_step = [&](i32 turn) {
            fence_operands(scores);
            shared.k_pipeline.consumer_release(iteration + turn);
            if (turn == work.tiles - 1) shared.q_pipeline.consumer_release(round);
            softmax.softmax_step(p, work, work.tile_start(turn), scores);
            fence_operands(scores);
            // This wait is a branch, which also keeps the compiler from moving the next one ahead of the softmax.
            await_values(work.keys, work.tile_start(turn), iteration + turn);
        };
        auto round_weights = [&] {
            UNROLL for (int i = 0; i < KEYS / 16; i++) weights[i] = as_operand(scores + 2 * i);
        };
        auto end_sums = [&](i32 turn) {
            wgmma_wait<0>();
            fence_operands(sums);
            shared.v_pipeline.consumer_release(iteration + turn);
        };

        shared.q_pipeline.consumer_wait(round);
        shared.k_pipeline.consumer_wait(iteration);
        await_turn();
        start_scores(scores, iteration);
        pass_turn();
        wgmma_wait<0>();
        softmax_step(0);
        round_weights();

        for (i32 turn = 1; turn < work.tiles; turn++) {
            shared.k_pipeline.consumer_wait(iteration + turn);
            await_turn();
            start_scores(scores, iteration + turn);
            start_sums(sums, weights, iteration + turn - 1);
            pass_turn();
            wgmma_wait<1>();
            softmax_step(turn);
            end_sums(turn - 1);
            round_weights();
            softmax.rescale(sums);
        }

        start_sums(sums, weights, iteration + work.tiles - 1);
        end_sums(work.tiles - 1);
        softmax.write(p, work, sums);
    }
};

KERNEL((CONSUMERS + 1) * WARPGROUP, 1) attention_flash_wgmma(const Problem p, const __grid_constant__ TensorMap q,
                                                           const __grid_constant__ TensorMap k,
                                                           const __grid_constant__ TensorMap v) {
    Shared& shared = shared_as<Shared>();
    if (threadIdx.x == 0) {
        shared.q_pipeline.init(4 * CONSUMERS);
        shared.k_pipeline.init(4 * CONSUMERS);
        shared.v_pipeline.init(4 * CONSUMERS);
        fence_proxy_async();
    }
    __syncthreads();
    pdl_launch_dependents();
    pdl_wait();

    // Through a shuffle, so that the compiler knows that a warp agrees on it.
    int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (warpgroup == 0) {
        setmaxnreg_dec<56>();
        if (warp_index() == 0) run_producer(p, q, k, v, shared);
    } else {
        setmaxnreg_inc<224>();
        Consumer consumer{shared, warpgroup - 1};
        if (consumer.index == CONSUMERS - 1) consumer.pass_turn();
        u32 iteration = 0;
        for (u32 round = 0; work_index(round) < work_count(p); round++) {
            WorkItem work(p, work_index(round));
            consumer.attend(p, work, round, iteration);
            iteration += work.tiles;
        }
    }
}
