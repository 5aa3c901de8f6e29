// The online softmax of the FlashAttention kernels for prefill, in which a warp has 16 queries of one head as tiles of
// D.
//
// A block takes ROWS queries, and their keys in tiles of KEYS from the last to the first. The scale is positive.

// A score body and an added mask need scaled products. Otherwise the scale is folded into the exponent's fmaf.
constexpr bool SCALES_FIRST = SCORE_BODY || MASK_IS_ADDED;

// The queries of a block.
struct WorkItem {
    i32 sequence, head, first, length;
    Range keys;
    // The tiles that hold those keys; at least one.
    i32 last_tile, tiles;

    // Within a sequence the last queries, which see the most keys, come first.
    DEVICE WorkItem(const Problem& p, u32 number) {
        u32 sets = divide_up(p.queries, ROWS);
        head = number % HEADS;
        first = (sets - 1 - number / HEADS % sets) * ROWS;
        sequence = number / HEADS / sets;
        length = p.length(sequence);
        keys = p.visible_keys(length, first, first + ROWS - 1);
        last_tile = max(keys.end - 1, 0) / KEYS;
        tiles = max(last_tile - keys.first / KEYS + 1, 1);
    }
    DEVICE i32 kv_head() const { return (u32)head / GQA_GROUP; }
    DEVICE i32 tile_start(i32 turn) const { return (last_tile - turn) * KEYS; }
};

// A lane has the running maximum and a share of the total of rows g and g + 8.
struct Softmax {
    i32 first_query;
    // The keys that all 16 queries see.
    Range common;
    f32 max_scores[2] = {-INFINITY, -INFINITY}, totals[2] = {}, rescales[2];

    DEVICE Softmax(const Problem& p, const WorkItem& work, i32 first_row)
        : first_query(work.first + first_row), common(p.visible_keys(work.length, first_query + 15, first_query)) {}

    DEVICE void apply_mask(const Problem& p, const WorkItem& work, i32 start, Tile (&scores)[KEYS / 8]) const {
        if (!MASK_IS_BOOL && !SCALES_FIRST && common.covers(start, KEYS)) return;
        UNROLL for (int half = 0; half < 2; half++) {
            Query query(p, work.sequence, work.head, first_query + 8 * half + fragment_row(), work.length);
            UNROLL for (int i = 0; i < KEYS / 4; i++) {
                f32& score = scores[i / 2][2 * half + i % 2];
                i32 key = start + fragment_column() + i / 2 * 8 + i % 2;
                score = query.masked(p, key, SCALES_FIRST ? score * p.scale : score);
            }
        }
    }

    // Turns the products with a tile of keys into weights. The sums so far must then be rescaled.
    DEVICE void softmax_step(const Problem& p, const WorkItem& work, i32 start, Tile (&scores)[KEYS / 8]) {
        apply_mask(p, work, start, scores);
        f32 rate = SCALES_FIRST ? LOG2_E : p.scale * LOG2_E;
        UNROLL for (int half = 0; half < 2; half++) {
            f32 highs[2] = {max_scores[half], max_scores[half]};
            UNROLL for (int i = 0; i < KEYS / 4; i++) {
                highs[i % 2] = fmaxf(highs[i % 2], scores[i / 2][2 * half + i % 2]);
            }
            f32 max_score = lanes_max<4>(fmaxf(highs[0], highs[1]));
            f32 base = max_score == -INFINITY ? 0.f : max_score;
            rescales[half] = fast_exp2((max_scores[half] - base) * rate);
            max_scores[half] = max_score;
            f32 shift = -base * rate, total = totals[half] * rescales[half];
            UNROLL for (int i = 0; i < KEYS / 4; i++) {
                f32& score = scores[i / 2][2 * half + i % 2];
                score = fast_exp2(SCALES_FIRST ? (score - base) * rate : fmaf(score, rate, shift));
                total += score;
            }
            totals[half] = total;
        }
    }

    template <int N> DEVICE void rescale(Tile (&sums)[N]) const {
        if (__all_sync(ALL_LANES, rescales[0] == 1.f && rescales[1] == 1.f)) return;
        UNROLL for (int i = 0; i < 4 * N; i++) sums[i / 4][i % 4] *= rescales[i % 4 / 2];
    }

    template <int N> DEVICE void write(const Problem& p, const WorkItem& work, const Tile (&sums)[N]) const {
        UNROLL for (int half = 0; half < 2; half++) {
            i32 query = first_query + 8 * half + fragment_row();
            f32 max_score = SCALES_FIRST ? max_scores[half] : max_scores[half] * p.scale,
                total = lanes_sum<4>(totals[half]);
            bool owner = query < p.queries && fragment_column() == 0;
            f32 factor = normaliser(p, work.sequence, min(query, p.queries - 1), work.head, max_score, total, owner);
            T* to = p.out_row(work.sequence, query, work.head);
            UNROLL for (int tile = 0; tile < N; tile += 4) {
                Words w;
                UNROLL for (int i = 0; i < 4; i++) {
                    w.at[i] = narrow2<T>(sums[tile + i][2 * half] * factor, sums[tile + i][2 * half + 1] * factor);
                }
                w = gather_row(w);
                int column = 8 * tile + 4 * fragment_column();
                if (query < p.queries && column < VALUE_SIZE) *(Words*)(to + column) = w;
            }
        }
    }
};
