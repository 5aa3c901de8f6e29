// The arguments of every attention kernel, and which keys a query sees.
//
// The source fixes T, HEADS, KV_HEADS, KEY_SIZE and VALUE_SIZE; whether there are PAGES, LENGTHS, a CAUSAL limit and a
// WINDOW; a SCORE_BODY, SINKS and a LOG_SUM_EXP; MASK_IS_BOOL or MASK_IS_ADDED; whether the cache is QUANTIZED; and
// PAGE_SIZE, which is 0 where it may follow a sequence's length. `Args` and `ScoreBody` are generated.

// Grouped-query attention (GQA): the query heads that share a KV head.
constexpr int GQA_GROUP = HEADS / KV_HEADS;

#if MASK_IS_BOOL
typedef u8 MaskElement;
#else
typedef T MaskElement;
#endif

#if SINKS_ARE_F32
typedef f32 Sink;
#else
typedef T Sink;
#endif

#if QUANTIZED
typedef i8 Stored;
#else
typedef T Stored;
#endif

// The keys or the values of the paged KV cache.
struct KvCache : View<Stored> {
    View<f32> scales;
};

// The keys first..end.
struct Range {
    i32 first, end;

    DEVICE bool has(i32 key) const { return key >= first && key < end; }
    DEVICE bool covers(i32 start, i32 count) const { return start >= first && start + count <= end; }
};

// A key's slot in the KV cache.
struct Slot {
    i32 page, index;
};

// Each field takes eight bytes.
struct Problem : Args {
    View<T> q;
    KvCache k, v;
    View<Sink> sinks;
    View<MaskElement> mask;
    i64 mask_key_stride;
    const i32* page_table;
    i64 page_table_strides[2];
    const i32* lengths;
    i64 length_stride;
    T* out;
    f32* log_sum_exp;
    alignas(8) i32 batch, queries, pages, pages_per_sequence, page_size, capacity, window;

    // The length and the page table are read past L1, so a speculative read before pdl_wait leaves no stale line there.
    DEVICE i32 length(i32 sequence) const {
        return LENGTHS ? clamp(*(const volatile i32*)(lengths + sequence * length_stride), 0, capacity) : capacity;
    }

    // The page is one that exists, whatever the key.
    DEVICE Slot slot(i32 sequence, u32 key) const {
        if (!PAGES) return {sequence, (i32)key};
        u32 size = PAGE_SIZE ? PAGE_SIZE : page_size;
        i32 number = min(key / size, pages_per_sequence - 1);
        i32 page =
            *(const volatile i32*)(page_table + sequence * page_table_strides[0] + number * page_table_strides[1]);
        return {clamp(page, 0, pages - 1), (i32)(key - number * size)};
    }

    // The keys that any of the queries low..=high can see, the mask aside. Queries past the last count as the last.
    DEVICE Range visible_keys(i32 length, i32 low, i32 high) const {
        i32 start = length - queries;
        i32 first = WINDOW ? max(start + min(low, queries - 1) - window + 1, 0) : 0;
        return {first, CAUSAL ? clamp(start + high + 1, 0, length) : length};
    }

    DEVICE i64 row_number(i32 sequence, i32 query, i32 head) const {
        return (sequence * (i64)queries + query) * HEADS + head;
    }
    DEVICE T* out_row(i32 sequence, i32 query, i32 head) const {
        return out + row_number(sequence, query, head) * VALUE_SIZE;
    }
};

// One query of one head.
struct Query {
    Range keys;
    const MaskElement* mask;
    ScoreBody body;

    DEVICE Query(const Problem& p, i32 sequence, i32 head, i32 query, i32 length)
        : keys(p.visible_keys(length, query, query)), mask(p.mask.at(sequence, head, min(query, p.queries - 1))),
          body(p, sequence, head, min(query, p.queries - 1), length - p.queries + query) {}

    // A score after the body and the mask; minus infinity for a key that is not seen, even if the score is NaN.
    DEVICE f32 masked(const Problem& p, i32 key, f32 score) const {
        if (!keys.has(key)) return -INFINITY;
        score = body.apply(p, key, score);
#if MASK_IS_BOOL
        return mask[key * p.mask_key_stride] ? score : -INFINITY;
#elif MASK_IS_ADDED
        f32 bias = widen(mask[key * p.mask_key_stride]);
        return bias == -INFINITY ? bias : score + bias;
#else
        return score;
#endif
    }
};

// exp(score - max_score): 0 for minus infinity, also when that is the maximum.
DEVICE f32 softmax_weight(f32 score, f32 max_score) {
    return fast_exp2((score - (max_score == -INFINITY ? 0.f : max_score)) * LOG2_E);
}

// The factor that normalises a row whose weights, relative to `max_score`, add up to `total` without the sink. A query
// that saw no key gets zeros. One of the threads that have the row is its `owner`, and writes the log-sum-exp.
DEVICE f32 normaliser(const Problem& p, i32 sequence, i32 query, i32 head, f32 max_score, f32 total, bool owner) {
    f32 rescale = 1.f;
    if (SINKS) {
        f32 sink = widen(*p.sinks.at(sequence, head, query)), before = max_score;
        max_score = fmaxf(max_score, sink);
        rescale = softmax_weight(before, max_score);
        total = fmaf(total, rescale, softmax_weight(sink, max_score));
    }
    if (LOG_SUM_EXP && owner) p.log_sum_exp[p.row_number(sequence, query, head)] = max_score + logf(total);
    return total == 0.f ? 0.f : __fdividef(rescale, total);
}
