// Split-KV: divides the keys of a few queries among blocks, and merges the blocks' results in a fixed order.
//
// The queries that use one KV head are numbered `query * GQA_GROUP + head in the group`, and a block takes ROWS of
// them. The grid's x counts these sets of rows, then KV heads, then sequences. Its y counts the most blocks that can
// share one set, and the length decides how many do. A block takes ROUND_KEYS keys at a time. VALUE_WIDTH is
// VALUE_SIZE, padded.

constexpr u32 PIECES = divide_up(VALUE_SIZE, 4);

// The softmax over some of the keys, before it is normalised.
struct Partial {
    Pack<f32, 4> sums[ROWS][VALUE_WIDTH / 4];
    // The largest score, and the sum of the weights.
    float2 stats[ROWS];
};

// The rows of this block.
struct Rows {
    i32 sequence, kv_head, first, count;

    DEVICE Rows(const Problem& p) {
        u32 sets = divide_up(p.queries * GQA_GROUP, ROWS), owner = blockIdx.x / sets;
        sequence = owner / KV_HEADS;
        kv_head = owner % KV_HEADS;
        // The last queries see the most keys, so they go first.
        first = (sets - 1 - blockIdx.x % sets) * ROWS;
        count = min(p.queries * GQA_GROUP - first, ROWS);
    }
    DEVICE i32 query(u32 row) const { return (first + row) / GQA_GROUP; }
    DEVICE i32 head(u32 row) const { return kv_head * GQA_GROUP + (first + row) % GQA_GROUP; }
    DEVICE const T* q(const Problem& p, i32 row) const { return p.q.at(sequence, head(row), query(row)); }
    DEVICE Range keys(const Problem& p, i32 length) const { return p.visible_keys(length, query(0), query(count - 1)); }
    DEVICE f32 normaliser(const Problem& p, i32 row, f32 max_score, f32 total, bool owner) const {
        return ::normaliser(p, sequence, query(row), head(row), max_score, total, owner);
    }
    DEVICE T* out(const Problem& p, i32 row) const { return p.out_row(sequence, query(row), head(row)); }
    DEVICE Query at(const Problem& p, i32 row, i32 length) const {
        return Query(p, sequence, head(row), query(row), length);
    }
};

// The arguments of split-KV. Each field takes eight bytes.
struct SplitKv {
    Partial* scratch;
    u32* counters;
    // The blocks for each set of rows that together fill the card, and the most that there can be.
    alignas(8) i32 filling_splits, max_splits;

    // The number of splits of these keys. More than one cluster means a merge through global memory, so it must save
    // more than a few rounds. More than `filling_splits` is for a long sequence, which would else hold up a batch of
    // short ones.
    DEVICE i32 blocks(Range keys) const {
        i32 rounds = divide_up(keys.end - keys.first, ROUND_KEYS);
        i32 wanted = clamp(divide_up(rounds, MANY_ROUNDS), filling_splits, max_splits);
        return clamp(rounds, 1, rounds <= CLUSTER * FEW_ROUNDS ? CLUSTER : wanted);
    }

    // Where the blocks, or the clusters, of this block's rows leave their results.
    DEVICE Partial* partials() const { return scratch + blockIdx.x * (max_splits / CLUSTER); }
};

// The place of a block, or of a cluster, among those that share its rows.
struct Split {
    i32 index, count;
};

// Four neighbouring columns of a row.
struct Piece {
    f32 max_score = -INFINITY, total = 0.f;
    Pack<f32, 4> sums = {};
};

// Merges a piece of `count` partial results, of which BATCH are loaded at once.
template <int BATCH> DEVICE Piece merge(const Partial* parts, i32 count, i32 row, i32 piece) {
    Piece merged;
    for (i32 start = 0; start < count; start += BATCH) {
        float2 stats[BATCH];
        Pack<f32, 4> sums[BATCH];
        f32 max_score = merged.max_score;
        UNROLL for (int i = 0; i < BATCH; i++) {
            const Partial& part = parts[min(start + i, count - 1)];
            stats[i] = part.stats[row];
            sums[i] = part.sums[row][piece];
            max_score = fmaxf(max_score, stats[i].x);
        }
        f32 rescale = softmax_weight(merged.max_score, max_score);
        merged.max_score = max_score;
        merged.total *= rescale;
        UNROLL for (int j = 0; j < 4; j++) merged.sums.at[j] *= rescale;
        UNROLL for (int i = 0; i < BATCH; i++) {
            f32 weight = start + i < count ? softmax_weight(stats[i].x, max_score) : 0.f;
            merged.total = fmaf(weight, stats[i].y, merged.total);
            UNROLL for (int j = 0; j < 4; j++) merged.sums.at[j] = fmaf(weight, sums[i].at[j], merged.sums.at[j]);
        }
    }
    return merged;
}

DEVICE void write_piece(const Problem& p, const Rows& rows, i32 row, i32 piece, Piece merged) {
    T* to = rows.out(p, row) + 4 * piece;
    f32 factor = rows.normaliser(p, row, merged.max_score, merged.total, piece == 0);
    Pack<T, 4> values;
    UNROLL for (int j = 0; j < 4; j++) values.at[j] = narrow<T>(merged.sums.at[j] * factor);
    if (VALUE_SIZE % 4 == 0) {
        store(to, values);
    } else {
        UNROLL for (int j = 0; j < 4; j++) {
            if (4 * piece + j < VALUE_SIZE) to[j] = values.at[j];
        }
    }
}

// Shares the pieces of all rows among the block's threads.
template <class Visit> DEVICE void each_piece(const Rows& rows, Visit visit) {
    for (u32 item = threadIdx.x; item < rows.count * PIECES; item += blockDim.x) visit(item / PIECES, item % PIECES);
}

// Merges `count` results in shared memory, which are at most MOST. Where blocks share the rows, each leaves its own in
// the scratch memory, and the one that ends last merges them all.
template <int MOST>
DEVICE void finish(const Problem& p, const Rows& rows, const Partial* parts, i32 count, SplitKv split_kv, Split own) {
    Partial* partials = split_kv.partials();
    each_piece(rows, [&](i32 row, i32 piece) {
        Piece merged = merge<MOST>(parts, count, row, piece);
        if (own.count == 1) return write_piece(p, rows, row, piece, merged);
        partials[own.index].sums[row][piece] = merged.sums;
        if (piece == 0) partials[own.index].stats[row] = {merged.max_score, merged.total};
    });
    if (own.count == 1 || !is_last_block(split_kv.counters + blockIdx.x, own.count)) return;
    each_piece(rows, [&](i32 row, i32 piece) {
        write_piece(p, rows, row, piece, merge<8>(partials, own.count, row, piece));
    });
}
