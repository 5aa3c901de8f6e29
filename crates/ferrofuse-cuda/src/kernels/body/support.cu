// What the code that is generated for a body builds on: indexing, wide accesses and reductions.

// A thread holds several items of a row, `i`, each of several neighbouring elements, `e`.
#define EACH(items, elements) UNROLL for (int i = 0; i < items; i++) UNROLL for (int e = 0; e < elements; e++)
#pragma nv_diag_suppress 177, 780
constexpr int i = 0, e = 0;

// Divides `rest` by `size` and gives the remainder. The 32-bit form uses a magic number: `reciprocal` holds the
// multiplier in its low word and the shift in its high one.
DEVICE i32 divmod(i32& rest, i32 size, u64 reciprocal) {
    const i32 whole = rest;
    rest = (__umulhi(whole, (u32)reciprocal) + whole) >> (u32)(reciprocal >> 32);
    return whole - rest * size;
}
DEVICE i64 divmod(i64& rest, i64 size, u64) {
    const i64 whole = rest;
    rest = (u64)whole / size;
    return whole - rest * size;
}

template <class T, class Index> DEVICE bool inside(T index, Index extent) { return index >= 0 && index < extent; }
template <class T, class Index> DEVICE Index clamped(T index, Index extent) {
    return index < 0 ? 0 : index < extent ? index : extent - 1;
}

template <int BYTES> struct Word { typedef uint4 Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<4> { typedef u32 Type; };
template <> struct Word<2> { typedef u16 Type; };
template <> struct Word<1> { typedef u8 Type; };

// Moves neighbours between registers and memory that is aligned to their size, or to 16 bytes.
template <class T, int N> DEVICE void load_all(T (&to)[N], const T* from) {
    typedef typename Word<sizeof(to)>::Type Wide;
    Wide words[sizeof(to) / sizeof(Wide)];
    EACH(1, sizeof(to) / sizeof(Wide)) words[e] = ((const Wide*)from)[e];
    memcpy(to, words, sizeof(to));
}
template <class T, int N> DEVICE void store_all(T* to, const T (&from)[N]) {
    typedef typename Word<sizeof(from)>::Type Wide;
    Wide words[sizeof(from) / sizeof(Wide)];
    memcpy(words, from, sizeof(from));
    EACH(1, sizeof(from) / sizeof(Wide)) ((Wide*)to)[e] = words[e];
}

// Prefetches into L2 through TMA. That changes no value, so it may come before pdl_wait.
DEVICE void prefetch(const void* from, u32 bytes) {
#if ARCH >= 90
    const u64 start = (u64)from & ~15ull;
    const u32 length = ((u64)from + bytes - start + 15) & ~15u;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(length));
#endif
}

// A barrier for the first THREADS threads of the block.
template <int THREADS> DEVICE void sync_first() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

template <int THREADS> DEVICE u64* exchange() {
    __shared__ u64 words[THREADS];
    return words;
}

// The items that a thread takes from one chunk of a row. Those past the row's end repeat its last, and are not live.
template <class Index, int ITEMS> struct Span {
    Index at[ITEMS];
    bool live[ITEMS];
};

// The SIZE threads that work on one row. Their indices are SPREAD apart, interleaved with those of neighbouring rows.
template <class Index, int THREADS, int SIZE, int SPREAD> struct ThreadGroup {
    Index row;
    bool live;
    int member;

    DEVICE ThreadGroup(Index block, Index rows) {
        const u32 thread = threadIdx.x;
        __builtin_assume(thread < THREADS);
        const Index wanted = block * (THREADS / SIZE) + thread / (SIZE * SPREAD) * SPREAD + thread % SPREAD;
        live = wanted < rows;
        row = live ? wanted : rows - 1;
        member = thread / SPREAD % SIZE;
    }

    template <int ITEMS> DEVICE Span<Index, ITEMS> span(Index chunk, Index length) const {
        Span<Index, ITEMS> span;
        EACH(ITEMS, 1) {
            const Index at = (chunk * ITEMS + i) * SIZE + member;
            span.live[i] = at < length;
            span.at[i] = min(at, length - 1);
        }
        return span;
    }

    DEVICE void sync() const { sync_first<THREADS>(); }

    // An all-reduce over the group: by shuffles within a warp, and through shared memory across warps.
    template <class Op, class T> DEVICE T reduce(T x) const {
        constexpr int WIDTH = SIZE * SPREAD;
#if ARCH >= 80
        if constexpr (SIZE == 32 && SPREAD == 1 && same<T, i32> && (same<Op, Max> || same<Op, Min>)) {
            return same<Op, Max> ? __reduce_max_sync(ALL_LANES, x) : __reduce_min_sync(ALL_LANES, x);
        }
#endif
        UNROLL for (int step = SPREAD; step < WIDTH && step < 32; step *= 2) {
            x = Op::of(x, shuffle(x, threadIdx.x ^ step));
        }
        if constexpr (WIDTH > 32) {
            T* values = (T*)exchange<THREADS>();
            sync();
            values[threadIdx.x] = x;
            sync();
            values += threadIdx.x / WIDTH * WIDTH + threadIdx.x % SPREAD;
            x = values[0];
            UNROLL for (int warp = 1; warp < WIDTH / 32; warp++) x = Op::of(x, values[32 * warp]);
        }
        return x;
    }
};
