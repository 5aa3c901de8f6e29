// The products of a matvec with packed weights.
//
// A thread keeps the inputs for one run of the depth in registers, and takes that run of one slot after the other.
// SEGMENTS warps lie side by side along the depth, and take it in as many rounds as it needs.

constexpr int RUNS = DEPTH / RUN, TEAMS = THREADS / 32 / SEGMENTS;

template <int NUMBER = 0, class Work> DEVICE void with_format(int number, Work work) {
    if constexpr (NUMBER + 1 < FORMATS) {
        if (number != NUMBER) return with_format<NUMBER + 1>(number, work);
    }
    work(Format<NUMBER>{});
}

DEVICE void prefetch_source(const Source& source) {
    with_format(source.format, [&](auto format) { format.prefetch_row(source, DEPTH); });
}

// Each slot is asked for AHEAD slots before its turn.
DEVICE void look_ahead(const Args&, int slot, const Source& source) {
    if (slot < AHEAD) prefetch_source(source);
}

// One round of the slots from `start` to `end`, which have one format.
template <class F>
DEVICE void multiply_round(const Args& a, const Source* sources, int start, int end, int slots, int round, f32* sums) {
    constexpr int N = F::TOGETHER;
    const int lane = threadIdx.x % 32, segment = threadIdx.x / 32 % SEGMENTS;
    const int wanted = (round * SEGMENTS + segment) * 32 + lane;
    if (round > 0 && wanted - lane >= RUNS) return;
    const u32 first = min(wanted, RUNS - 1) * RUN;
    Inputs inputs[ROWS];
    EACH(ROWS, 1) {
        T given[RUN];
        load_all(given, input_row(a, i) + first);
        inputs[i] = prepare<F>(given, wanted < RUNS);
    }
    _Pragma("unroll 1") for (int slot = start + threadIdx.x / 32 / SEGMENTS * N; slot < end; slot += TEAMS * N) {
        typename F::Run runs[N];
        EACH(N, 1) runs[i] = F::load(sources[min(slot + i, end - 1)], first);
        __syncwarp();
        for (int next = slot + segment; round == 0 && next < min(slot + N, end); next += SEGMENTS) {
            if (lane == 0 && next + AHEAD < slots) prefetch_source(sources[next + AHEAD]);
        }
        EACH(ROWS, 1) {
            f32 dots[N];
            UNROLL for (int n = 0; n < N; n++) dots[n] = F::dot(runs[n], first, inputs[i]);
            const f32 sum = sum_each(dots);
            const int own = slot + lane / (32 / N);
            f32& total = sums[(segment * ROWS + i) * slots + own];
            if (lane % (32 / N) == 0 && own < end) total = round == 0 ? sum : total + sum;
        }
    }
}

DEVICE void multiply(const Args& a, const Source* sources, int slots, f32* sums) {
    prepare_input(a, [] {});
    int each;
    with_share(a, blockIdx.x, [&](auto, int, int points) { each = FORMATS == 1 ? slots : points; });
    _Pragma("unroll 1") for (int start = 0; start < slots; start += each) {
        with_format(sources[start].format, [&](auto format) {
            _Pragma("unroll 1") for (int round = 0; round * SEGMENTS * 32 < RUNS; round++) {
                multiply_round<decltype(format)>(a, sources, start, start + each, slots, round, sums);
            }
        });
    }
}
