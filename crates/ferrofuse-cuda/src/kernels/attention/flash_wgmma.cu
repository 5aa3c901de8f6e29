// Attention for many queries of a half type, on sm_90a. Keys and values have the same size: 64, 128 or 256.
//
// A block stays on its multiprocessor and takes one assignment after another. One warp feeds shared memory through the
// copy engine, in boxes of BOX keys that each lie in one page. Two warpgroups have 64 queries each. Each starts the
// product with the next keys and the one with the last values together, and weighs the scores while the second runs.
// The warpgroups take turns to start their products, so that one's softmax falls within another's products.

constexpr int WORKERS = 2, SLABS = KEY_SIZE / SLAB;
static_assert(ROWS == 64 * WORKERS);
// The numbers of each warpgroup's two barriers.
constexpr int TURN_BARRIER = 1, CLEAR_BARRIER = TURN_BARRIER + WORKERS;

typedef T Slabs[SLABS][KEYS][SLAB];

struct Shared {
    T q[SLABS][ROWS][SLAB];
    Slabs k[STAGES], v[STAGES];
    Ring<1> q_ring;
    Ring<STAGES> k_ring, v_ring;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// The assignment of this block in a round. Rounds run forward and backward in turn, which evens out the work.
DEVICE u32 assignment_number(u32 round) {
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}
DEVICE u32 assignment_count(const Problem& p) { return p.batch * HEADS * divide_up(p.queries, ROWS); }

// Lane n copies box n of a tile, which lies at its `slot`.
DEVICE void copy_boxes(Slabs (&to)[STAGES], Ring<STAGES>& ring, u32 use, const TensorMap& map, Slot slot, i32 kv_head) {
    Barrier& done = ring.begin_fill(use, sizeof(Slabs));
    if (lane_index() >= KEYS / BOX) return;
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
        copy_tile(to[use % STAGES][slab][lane_index() * BOX], map, {slab * SLAB, slot.index, kv_head, slot.page}, done);
    }
}

DEVICE void feed(const Problem& p, const TensorMap& q, const TensorMap& k, const TensorMap& v, Shared& shared) {
    u32 use = 0;
    for (u32 round = 0; assignment_number(round) < assignment_count(p); round++) {
        Assignment work(p, assignment_number(round));
        i32 box = lane_index() % (KEYS / BOX) * BOX;
        Slot slot = p.slot(work.sequence, work.tile_start(0) + box);
        copy_boxes(shared.k, shared.k_ring, use, k, slot, work.kv_head());

        Barrier& done = shared.q_ring.begin_fill(round, sizeof(shared.q));
        int slab = lane_index();
        if (slab < SLABS) copy_tile(shared.q[slab], q, {slab * SLAB, work.first, work.head, work.sequence}, done);

        _Pragma("unroll 1") for (i32 turn = 1; turn <= work.tiles; turn++) {
            Slot next = p.slot(work.sequence, work.tile_start(min(turn, work.tiles - 1)) + box);
            copy_boxes(shared.v, shared.v_ring, use++, v, slot, work.kv_head());
            slot = next;
            if (turn < work.tiles) copy_boxes(shared.k, shared.k_ring, use, k, slot, work.kv_head());
        }
    }
}

// One warpgroup's view of the pipeline.
struct Worker {
    Shared& shared;
    int index;

    DEVICE void await_turn() const { barrier_wait(TURN_BARRIER + index, WORKERS * WARPGROUP); }
    DEVICE void pass_turn() const { barrier_pass(TURN_BARRIER + 1 - index, WORKERS * WARPGROUP); }

    DEVICE void start_scores(Tile (&scores)[KEYS / 8], u32 use) const {
        Operand q(shared.q[0][64 * index], 16), k(shared.k[use % STAGES][0][0], 16);
        begin_products();
        UNROLL for (int column = 0; column < KEY_SIZE; column += 16) {
            int slab = column / SLAB, within = column % SLAB;
            Operand queries = q + (slab * ROWS * SLAB + within), keys = k + (slab * KEYS * SLAB + within);
            wgmma_transposed<KEYS>(scores, queries, keys, column > 0);
        }
        commit_products();
    }

    DEVICE void start_sums(Tile (&sums)[VALUE_SIZE / 8], Words (&weights)[KEYS / 16], u32 use) const {
        constexpr int WIDTH = VALUE_SIZE < 128 ? VALUE_SIZE : 128;
        Operand v(shared.v[use % STAGES][0][0], KEYS * SLAB * sizeof(T));
        pin(sums);
        pin(weights);
        begin_products();
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            UNROLL for (int column = 0; column < VALUE_SIZE; column += WIDTH) {
                wgmma<WIDTH>(sums + column / 8, weights[key / 16], v + (column * KEYS + key * SLAB));
            }
        }
        commit_products();
    }

    // Waits for a tile of values, and clears the rows that no query sees: a weight of 0 would not hide a NaN there.
    DEVICE void await_values(Range keys, i32 start, u32 use) const {
        shared.v_ring.await(use);
        if (keys.covers(start, KEYS)) return;
        Words* pieces = (Words*)shared.v[use % STAGES];
        _Pragma("unroll 1") for (u32 piece = threadIdx.x % WARPGROUP; piece < sizeof(Slabs) / 16; piece += WARPGROUP) {
            if (!keys.has(start + piece / (SLAB / 8) % KEYS)) pieces[piece] = {};
        }
        publish_shared();
        barrier_wait(CLEAR_BARRIER + index, WARPGROUP);
    }

    // Does one assignment, whose first tile is use number `use` of the rings.
    DEVICE void attend(const Problem& p, const Assignment& work, u32 round, u32 use) const {
        Softmax softmax(p, work, 64 * index + warp_index() % 4 * 16);
        Tile scores[KEYS / 8], sums[VALUE_SIZE / 8] = {};
        Words weights[KEYS / 16];
        auto weigh = [&](i32 turn) {
            pin(scores);
            shared.k_ring.release(use + turn);
            if (turn == work.tiles - 1) shared.q_ring.release(round);
            softmax.weigh(p, work, work.tile_start(turn), scores);
            pin(scores);
            // This wait is a branch, which also keeps the compiler from moving the next one ahead of the softmax.
            await_values(work.keys, work.tile_start(turn), use + turn);
        };
        auto round_weights = [&] {
            UNROLL for (int i = 0; i < KEYS / 16; i++) weights[i] = as_operand(scores + 2 * i);
        };
        auto end_sums = [&](i32 turn) {
            await_products<0>();
            pin(sums);
            shared.v_ring.release(use + turn);
        };

        shared.q_ring.await(round);
        shared.k_ring.await(use);
        await_turn();
        start_scores(scores, use);
        pass_turn();
        await_products<0>();
        weigh(0);
        round_weights();

        for (i32 turn = 1; turn < work.tiles; turn++) {
            shared.k_ring.await(use + turn);
            await_turn();
            start_scores(scores, use + turn);
            start_sums(sums, weights, use + turn - 1);
            pass_turn();
            await_products<1>();
            weigh(turn);
            end_sums(turn - 1);
            round_weights();
            softmax.fade(sums);
        }

        start_sums(sums, weights, use + work.tiles - 1);
        end_sums(work.tiles - 1);
        softmax.write(p, work, sums);
    }
};

KERNEL((WORKERS + 1) * WARPGROUP, 1) attention_flash_wgmma(const Problem p, const __grid_constant__ TensorMap q,
                                                           const __grid_constant__ TensorMap k,
                                                           const __grid_constant__ TensorMap v) {
    Shared& shared = shared_as<Shared>();
    if (threadIdx.x == 0) {
        shared.q_ring.init(4 * WORKERS);
        shared.k_ring.init(4 * WORKERS);
        shared.v_ring.init(4 * WORKERS);
        publish_shared();
    }
    __syncthreads();
    release_next();
    await_inputs();

    // Through a shuffle, so that the compiler knows that a warp agrees on it.
    int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (warpgroup == 0) {
        shrink_registers<56>();
        if (warp_index() == 0) feed(p, q, k, v, shared);
    } else {
        grow_registers<224>();
        Worker worker{shared, warpgroup - 1};
        if (worker.index == WORKERS - 1) worker.pass_turn();
        u32 use = 0;
        for (u32 round = 0; assignment_number(round) < assignment_count(p); round++) {
            Assignment work(p, assignment_number(round));
            worker.attend(p, work, round, use);
            use += work.tiles;
        }
    }
}
