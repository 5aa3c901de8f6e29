// Inclusive scans, by Op, along the lines of an [outer, length, inner] tensor of T.

constexpr int THREADS = 256, ITEMS = 4;

// One thread takes a whole line.
KERNEL(THREADS) scan_by_threads(Lines<T> in, T* out, T identity) {
    constexpr int AHEAD = 8;
    pdl_wait();
    const i64 line = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (line >= in.count) return;
    const T* from = in.start(line);
    out += in.contiguous_start(line);
    T running = identity;
    for (i64 first = 0; first < in.length; first += AHEAD) {
        T values[AHEAD];
        UNROLL for (int n = 0; n < AHEAD; n++) values[n] = from[min(first + n, in.length - 1) * in.step];
        UNROLL for (int n = 0; n < AHEAD; n++) {
            running = Op::of(running, values[n]);
            if (first + n < in.length) out[(first + n) * in.inner] = running;
        }
    }
}

// Gives `carry` combined with the values of all earlier threads, and combines those of all threads into `carry`.
DEVICE T scan_block(T value, T& carry) {
    __shared__ T warps[THREADS / 32];
    const int lane = threadIdx.x % 32;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const T earlier = shuffle(value, lane - step);
        if (lane >= step) value = Op::of(earlier, value);
    }
    __syncthreads();
    if (lane == 31) warps[threadIdx.x / 32] = value;
    __syncthreads();
    T before = carry;
    UNROLL for (int warp = 0; warp < THREADS / 32; warp++) {
        if (warp == threadIdx.x / 32) before = carry;
        carry = Op::of(carry, warps[warp]);
    }
    const T earlier = shuffle(value, lane - 1);
    return lane > 0 ? Op::of(before, earlier) : before;
}

// Reduce-then-scan. A block takes `span` elements of a line. The first launch has no `out`, and only writes the block's
// total to `totals`; the second starts from the totals of the earlier blocks.
KERNEL(THREADS) scan_by_blocks(Lines<T> in, T* out, T identity, i64 span, T* totals) {
    pdl_wait();
    pdl_launch_dependents();
    const i64 line = blockIdx.x, end = min((blockIdx.y + 1) * span, in.length);
    const T* from = in.start(line);
    totals += line * gridDim.y;
    T carry = identity;
    if (out && blockIdx.y > 0) scan_block(threadIdx.x < blockIdx.y ? totals[threadIdx.x] : identity, carry);
    for (i64 tile = blockIdx.y * span; tile < end; tile += THREADS * ITEMS) {
        const i64 first = tile + threadIdx.x * ITEMS;
        T values[ITEMS];
        UNROLL for (int n = 0; n < ITEMS; n++) values[n] = first + n < end ? from[(first + n) * in.step] : identity;
        UNROLL for (int n = 1; n < ITEMS; n++) values[n] = Op::of(values[n - 1], values[n]);
        const T before = scan_block(values[ITEMS - 1], carry);
        T* to = out + in.contiguous_start(line);
        UNROLL for (int n = 0; n < ITEMS; n++) {
            if (out && first + n < end) to[(first + n) * in.inner] = Op::of(before, values[n]);
        }
    }
    if (!out && threadIdx.x == 0) totals[blockIdx.y] = carry;
}
