// Attention with an online softmax, which never stores the scores.
//
// A *query row* is a query of one of the heads that share a KV head (GQA). A team of threads takes TEAM_ROWS of them
// through the keys, four keys at a time, and each thread holds eight channels. With few rows, STREAMS teams share them
// and take turns at the keys, and several workgroups may each take a split of the keys (split-KV).
const GROUP_ROWS = THREADS / TEAM / STREAMS * TEAM_ROWS;
const LOWEST = -0x1.fffffep127f;

// The softmax of the keys so far: their maximum score, and the sums of weights and of weighted values relative to it.
struct OnlineSoftmax { max_score: f32, total: f32, values: Eight }

// The position of a query row.
struct QueryRow { batch: u32, head: u32, query: u32, gqa_head: u32 }

fn position_of(length: u32, query: u32) -> i32 {
    return i32(length) - i32(args.queries_left) + i32(query);
}

// The keys that a query may see, before any mask.
fn visible(length: u32, query: u32) -> vec2<u32> {
    let end = position_of(length, query) + 1;
    let start = select(0, max(end, 0) - i32(args.window), HAS_WINDOW);
    return vec2(u32(max(start, 0)), select(length, u32(max(end, 0)), IS_CAUSAL));
}

// The softmax before any key. Of the teams and splits that share a row, the first counts its sink.
fn initial_softmax(row: QueryRow, is_first: bool) -> OnlineSoftmax {
    let bits = sink(row);
    let counts = is_first && bits != MASKED;
    return OnlineSoftmax(bitcast<f32>(select(bitcast<u32>(LOWEST), bits, counts)), f32(counts), Eight());
}

fn add_value(values: Eight, is_seen: bool, weight: f32, value: Eight) -> Eight {
    // A hidden key may hold a NaN.
    let sum = values + value * weight;
    return Eight(select(values[0], sum[0], is_seen), select(values[1], sum[1], is_seen));
}

fn advance(softmax: OnlineSoftmax, scores: vec4<f32>, seen: vec4<bool>, values: array<Eight, 4>) -> OnlineSoftmax {
    let counted = select(vec4(LOWEST), scores, seen);
    let max_score = max(max(max(counted.x, counted.y), max(counted.z, counted.w)), softmax.max_score);
    let weights = select(vec4(0.0), exp(counted - max_score), seen);
    let rescale = exp(softmax.max_score - max_score);
    var sum = add_value(softmax.values * rescale, seen.x, weights.x, values[0]);
    sum = add_value(sum, seen.y, weights.y, values[1]);
    sum = add_value(sum, seen.z, weights.z, values[2]);
    sum = add_value(sum, seen.w, weights.w, values[3]);
    return OnlineSoftmax(max_score, softmax.total * rescale + dot(weights, vec4(1.0)), sum);
}

fn merge_streams(thread: u32, own: OnlineSoftmax) -> OnlineSoftmax {
    let max_score = streams_max(thread, own.max_score);
    let rescale = exp(own.max_score - max_score);
    let values = Eight(streams_sum(thread, own.values[0] * rescale), streams_sum(thread, own.values[1] * rescale));
    return OnlineSoftmax(max_score, streams_sum(thread, vec4(own.total * rescale)).x, values);
}

// Stores the result. For a split of the keys it stores the running sums instead, followed by the maximum and the total.
fn finish(row: QueryRow, split: u32, channel: u32, softmax: OnlineSoftmax) {
    let start = out_at(row.batch, row.head, row.query, row.gqa_head, split, 0u);
    let values = softmax.values * select(select(1.0 / softmax.total, 0.0, is_zero_f32(softmax.total)), 1.0, IS_SPLIT);
    for (var offset = 0u; offset < 8u; offset++) {
        if channel + offset < VALUE_SIZE {
            store_out(start + channel + offset, rounded(values[offset / 4u][offset % 4u]));
        }
    }
    if channel == 0u {
        write_log_sum_exp(row, softmax);
    }
    if IS_SPLIT && channel == 0u {
        store_out(start + VALUE_SIZE, softmax.max_score);
        store_out(start + VALUE_SIZE + 1u, softmax.total);
    }
}

fn run(group: u32, thread: u32) {
    let row_count = args.queries * GQA_GROUP;
    let blocks = divide_up(row_count, GROUP_ROWS);
    var batch = group;
    let split = divmod(&batch, args.splits);
    // The last queries see the most keys, so they start first.
    let group_first = (blocks - 1u - divmod(&batch, blocks)) * GROUP_ROWS;
    let head = divmod(&batch, args.heads);
    let channel = thread % TEAM * 8u;
    let stream = thread / TEAM % STREAMS;
    let first_row = group_first + thread / TEAM / STREAMS * TEAM_ROWS;
    let key_channels = select(remaining(KEY_SIZE, channel), 8u, KEY_SIZE == 8u * TEAM);
    let value_channels = select(remaining(VALUE_SIZE, channel), 8u, VALUE_SIZE == 8u * TEAM);

    var rows: array<QueryRow, TEAM_ROWS>;
    var queries: array<Eight, TEAM_ROWS>;
    var softmax: array<OnlineSoftmax, TEAM_ROWS>;
    for (var index = 0u; index < TEAM_ROWS; index++) {
        let number = min(first_row + index, row_count - 1u);
        rows[index] = QueryRow(batch, head, number / GQA_GROUP, number % GQA_GROUP);
        queries[index] = load8_q(q_at(batch, head, number / GQA_GROUP, number % GQA_GROUP, channel), key_channels);
        softmax[index] = initial_softmax(rows[index], split == 0u && stream == 0u);
    }

    // All threads make the same trips: through this split of the keys that any of the group's queries sees.
    let length = length_of(batch);
    let lowest = visible(length, group_first / GQA_GROUP).x;
    let highest = visible(length, (min(group_first + GROUP_ROWS, row_count) - 1u) / GQA_GROUP).y;
    let share = divide_up(remaining(highest, lowest), args.splits * 4u * STREAMS) * 4u * STREAMS;
    let end = min(lowest + (split + 1u) * share, highest);
    for (var first = lowest + split * share; first < end; first += 4u * STREAMS) {
        let wanted = first + stream * 4u + vec4(0u, 1u, 2u, 3u);
        let numbers = min(wanted, vec4(end - 1u));
        var keys: array<Eight, 4>;
        var values: array<Eight, 4>;
        for (var index = 0u; index < 4u; index++) {
            let slot = slot_of(batch, numbers[index]);
            keys[index] = key_of(batch, head, slot, channel, key_channels);
            values[index] = value_of(batch, head, slot, channel, value_channels);
        }
        for (var index = 0u; index < TEAM_ROWS; index++) {
            let q = queries[index];
            let row = rows[index];
            let own = vec4(dot_eight(q, keys[0]), dot_eight(q, keys[1]), dot_eight(q, keys[2]), dot_eight(q, keys[3]));
            let biases = vec4(
                bias(row, numbers.x), bias(row, numbers.y), bias(row, numbers.z), bias(row, numbers.w),
            );
            let range = visible(length, row.query);
            var seen = (wanted >= vec4(range.x)) & (wanted < vec4(min(range.y, end))) & (biases != vec4(MASKED));
            let scores = scores_of(row, position_of(length, row.query), numbers, team_sum(thread, own));
            if HAS_SCORE_BODY {
                seen = seen & (bitcast<vec4<u32>>(scores) != vec4(MASKED));
            }
            softmax[index] = advance(softmax[index], scores + bitcast<vec4<f32>>(biases), seen, values);
        }
    }

    for (var index = 0u; index < TEAM_ROWS; index++) {
        if STREAMS > 1u {
            softmax[index] = merge_streams(thread, softmax[index]);
        }
        if stream == 0u && first_row + index < row_count {
            finish(rows[index], split, channel, softmax[index]);
        }
    }
}

// The bits of minus infinity. `bias` gives the bits of what is added to a score, and `sink` those of a sink.
const MASKED = 0xff800000u;
