// Attention with a running softmax, which never holds the scores.
//
// A *slot* is a query of one of the heads that share a key head. A team of threads takes SLOTS of them through the
// keys, four keys at a time, and each thread holds eight channels. With few slots, STREAMS teams share them and take
// turns at the keys, and several workgroups may each take a part of the keys.
const GROUP_SLOTS = THREADS / TEAM / STREAMS * SLOTS;
const LOWEST = -0x1.fffffep127f;

// The softmax of the keys so far: their top score, and the sums of weights and of weighted values relative to it.
struct Running { top: f32, total: f32, values: Eight }

// Where a slot's query lies.
struct Slot { batch: u32, head: u32, query: u32, member: u32 }

fn position_of(length: u32, query: u32) -> i32 {
    return i32(length) - i32(args.queries_left) + i32(query);
}

// The keys that a query may see, before any mask.
fn visible(length: u32, query: u32) -> vec2<u32> {
    let end = position_of(length, query) + 1;
    let start = select(0, max(end, 0) - i32(args.window), HAS_WINDOW);
    return vec2(u32(max(start, 0)), select(length, u32(max(end, 0)), IS_CAUSAL));
}

// The softmax before any key. The first of those who share a slot counts its sink.
fn before_keys(slot: Slot, is_first: bool) -> Running {
    let bits = sink(slot);
    let counts = is_first && bits != HIDDEN;
    return Running(bitcast<f32>(select(bitcast<u32>(LOWEST), bits, counts)), f32(counts), Eight());
}

fn add_value(values: Eight, is_seen: bool, weight: f32, value: Eight) -> Eight {
    // A hidden key may hold a NaN.
    let sum = values + value * weight;
    return Eight(select(values[0], sum[0], is_seen), select(values[1], sum[1], is_seen));
}

fn advance(running: Running, scores: vec4<f32>, seen: vec4<bool>, values: array<Eight, 4>) -> Running {
    let counted = select(vec4(LOWEST), scores, seen);
    let top = max(max(max(counted.x, counted.y), max(counted.z, counted.w)), running.top);
    let weights = select(vec4(0.0), exp(counted - top), seen);
    let fade = exp(running.top - top);
    var sum = add_value(running.values * fade, seen.x, weights.x, values[0]);
    sum = add_value(sum, seen.y, weights.y, values[1]);
    sum = add_value(sum, seen.z, weights.z, values[2]);
    sum = add_value(sum, seen.w, weights.w, values[3]);
    return Running(top, running.total * fade + dot(weights, vec4(1.0)), sum);
}

fn merge_streams(thread: u32, own: Running) -> Running {
    let top = streams_max(thread, own.top);
    let fade = exp(own.top - top);
    let values = Eight(streams_sum(thread, own.values[0] * fade), streams_sum(thread, own.values[1] * fade));
    return Running(top, streams_sum(thread, vec4(own.total * fade)).x, values);
}

// Stores the result; or, for a part of the keys, the running sums with the top and the total behind them.
fn finish(slot: Slot, part: u32, channel: u32, running: Running) {
    let start = out_at(slot.batch, slot.head, slot.query, slot.member, part, 0u);
    let values = running.values * select(select(1.0 / running.total, 0.0, is_zero_f32(running.total)), 1.0, IN_PARTS);
    for (var offset = 0u; offset < 8u; offset++) {
        if channel + offset < VALUE_SIZE {
            store_out(start + channel + offset, rounded(values[offset / 4u][offset % 4u]));
        }
    }
    if channel == 0u {
        write_log_sum_exp(slot, running);
    }
    if IN_PARTS && channel == 0u {
        store_out(start + VALUE_SIZE, running.top);
        store_out(start + VALUE_SIZE + 1u, running.total);
    }
}

fn run(group: u32, thread: u32) {
    let slot_count = args.queries * MEMBERS;
    let blocks = divide_up(slot_count, GROUP_SLOTS);
    var batch = group;
    let part = take_digit(&batch, args.parts);
    // The last queries see the most keys, so they start first.
    let group_first = (blocks - 1u - take_digit(&batch, blocks)) * GROUP_SLOTS;
    let head = take_digit(&batch, args.heads);
    let channel = thread % TEAM * 8u;
    let stream = thread / TEAM % STREAMS;
    let first_slot = group_first + thread / TEAM / STREAMS * SLOTS;
    let key_channels = select(remaining(KEY_SIZE, channel), 8u, KEY_SIZE == 8u * TEAM);
    let value_channels = select(remaining(VALUE_SIZE, channel), 8u, VALUE_SIZE == 8u * TEAM);

    var slots: array<Slot, SLOTS>;
    var queries: array<Eight, SLOTS>;
    var running: array<Running, SLOTS>;
    for (var index = 0u; index < SLOTS; index++) {
        let number = min(first_slot + index, slot_count - 1u);
        slots[index] = Slot(batch, head, number / MEMBERS, number % MEMBERS);
        queries[index] = load8_q(q_at(batch, head, number / MEMBERS, number % MEMBERS, channel), key_channels);
        running[index] = before_keys(slots[index], part == 0u && stream == 0u);
    }

    // All threads make the same trips: through this part of the keys that any of the group's queries sees.
    let length = length_of(batch);
    let lowest = visible(length, group_first / MEMBERS).x;
    let highest = visible(length, (min(group_first + GROUP_SLOTS, slot_count) - 1u) / MEMBERS).y;
    let share = divide_up(remaining(highest, lowest), args.parts * 4u * STREAMS) * 4u * STREAMS;
    let end = min(lowest + (part + 1u) * share, highest);
    for (var first = lowest + part * share; first < end; first += 4u * STREAMS) {
        let wanted = first + stream * 4u + vec4(0u, 1u, 2u, 3u);
        let numbers = min(wanted, vec4(end - 1u));
        var keys: array<Eight, 4>;
        var values: array<Eight, 4>;
        for (var index = 0u; index < 4u; index++) {
            let place = place_of(batch, numbers[index]);
            keys[index] = key_of(batch, head, place, channel, key_channels);
            values[index] = value_of(batch, head, place, channel, value_channels);
        }
        for (var index = 0u; index < SLOTS; index++) {
            let q = queries[index];
            let slot = slots[index];
            let own = vec4(dot_eight(q, keys[0]), dot_eight(q, keys[1]), dot_eight(q, keys[2]), dot_eight(q, keys[3]));
            let biases = vec4(
                bias(slot, numbers.x), bias(slot, numbers.y), bias(slot, numbers.z), bias(slot, numbers.w),
            );
            let range = visible(length, slot.query);
            var seen = (wanted >= vec4(range.x)) & (wanted < vec4(min(range.y, end))) & (biases != vec4(HIDDEN));
            let scores = scores_of(slot, position_of(length, slot.query), numbers, team_sum(thread, own));
            if HAS_SCORE_BODY {
                seen = seen & (bitcast<vec4<u32>>(scores) != vec4(HIDDEN));
            }
            running[index] = advance(running[index], scores + bitcast<vec4<f32>>(biases), seen, values);
        }
    }

    for (var index = 0u; index < SLOTS; index++) {
        if STREAMS > 1u {
            running[index] = merge_streams(thread, running[index]);
        }
        if stream == 0u && first_slot + index < slot_count {
            finish(slots[index], part, channel, running[index]);
        }
    }
}

// The bits of minus infinity. `bias` gives the bits of what is added to a score, and `sink` those of a sink.
const HIDDEN = 0xff800000u;
