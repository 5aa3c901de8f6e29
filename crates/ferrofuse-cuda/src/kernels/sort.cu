// The stable order of each line of a tensor of T: tiles are sorted on chip, and then merged WAYS runs at a time.

// An element's key and its position. No two are equal, so any way of sorting them is stable.
template <bool WIDE> struct Keyed {
    u64 both;
    static DEVICE Keyed of(u64 key, u32 position) { return {key << 32 | position}; }
    DEVICE u32 position() const { return both; }
    DEVICE bool operator<(Keyed other) const { return both < other.both; }
};
template <> struct alignas(16) Keyed<true> {
    u64 key, place;
    static DEVICE Keyed of(u64 key, u32 position) { return {key, position}; }
    DEVICE u32 position() const { return place; }
    DEVICE bool operator<(Keyed other) const { return key != other.key ? key < other.key : place < other.place; }
};
typedef Keyed<sizeof(T) == 8> Entry;

// An unsigned number that orders as the value does.
template <class T> DEVICE u64 key_of(T x) {
    typedef typename Wrapping<sizeof(T)>::Type Bits;
    constexpr Bits SIGN = (Bits)1 << (8 * sizeof(Bits) - 1);
    if constexpr (is_half<T>) {
        return key_of(widen(x));
    } else if constexpr (is_float<T>) {
        const Bits bits = x == 0 ? 0 : bitcast<Bits>(x);
        return x != x ? ~(Bits)0 : bits & SIGN ? ~bits : bits | SIGN;
    } else {
        return is_signed<T> ? (Bits)x ^ SIGN : (Bits)x;
    }
}

// Each TILE threads sort one tile with a bitonic network. A line of one tile goes to `order`, and others to `runs`.
KERNEL(THREADS) sort_tiles(Lines<T> in, Entry* runs, i32* order) {
    __shared__ Entry exchange[2][THREADS];
    pdl_wait();
    pdl_launch_dependents();
    const i64 tiles = (in.length + TILE - 1) / TILE, tile = (i64)blockIdx.x * (THREADS / TILE) + threadIdx.x / TILE;
    const u32 member = threadIdx.x % TILE;
    const i64 line = tile / tiles, position = tile % tiles * TILE + member;
    const bool live = line < in.count && position < in.length;
    Entry mine = Entry::of(live ? key_of(in.start(line)[position * in.step]) : ~0ull, position);
    int side = 0;
    UNROLL for (int size = 2; size <= TILE; size *= 2) {
        UNROLL for (int step = size / 2; step > 0; step /= 2) {
            Entry other;
            if (step < 32) {
                other = shuffle(mine, threadIdx.x ^ step);
            } else {
                side ^= 1;
                exchange[side][threadIdx.x] = mine;
                __syncthreads();
                other = exchange[side][threadIdx.x ^ step];
            }
            const bool keeps_smaller = ((member & size) == 0) == ((member & step) == 0);
            if ((other < mine) == keeps_smaller) mine = other;
        }
    }
    if (live && order) order[line * in.length + position] = mine.position();
    if (live && runs) runs[line * in.length + position] = mine;
}

// Each thread finds its entry's rank among WAYS sorted runs, by binary searches that advance together.
KERNEL(256) merge_runs(const Entry* from, i64 entries, i64 length, i64 run, Entry* to, i32* order) {
    pdl_wait();
    pdl_launch_dependents();
    const i64 index = (i64)blockIdx.x * 256 + threadIdx.x;
    if (index >= entries) return;
    const i64 position = index % length, group = position / (run * WAYS) * (run * WAYS),
              start = index - position + group;
    const Entry mine = from[index];
    from += start;
    u32 below[WAYS], ends[WAYS];
    UNROLL for (int n = 0; n < WAYS; n++) {
        below[n] = min(n * run, length - group);
        ends[n] = min((n + 1) * run, length - group);
    }
    for (u32 step = 1u << (63 - __clzll(run)); step > 0; step /= 2) {
        Entry probes[WAYS];
        UNROLL for (int n = 0; n < WAYS; n++) probes[n] = from[min(below[n] + step, ends[n]) - 1];
        UNROLL for (int n = 0; n < WAYS; n++) below[n] += below[n] + step <= ends[n] && probes[n] < mine ? step : 0;
    }
    i64 rank = start;
    UNROLL for (int n = 0; n < WAYS; n++) rank += below[n] - min(n * run, length - group);
    if (order) order[rank] = mine.position();
    else to[rank] = mine;
}
