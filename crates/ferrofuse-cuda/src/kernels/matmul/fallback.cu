// Products on the CUDA cores, for what neither cuBLASLt nor a fused kernel takes.

constexpr int THREADS = 256, TILE = 64, TILE_K = 16;

// After this many terms a running sum moves into an f64, so that its rounding errors do not add up.
constexpr int TERMS = 512;

// Copies TILE_K steps along k of TILE rows or columns, with neighbouring threads on neighbouring elements.
DEVICE void load_slice(f32 (&to)[TILE_K][TILE + 4], const T* from, i64 lines, i64 line_step, i64 depth,
                       i64 depth_step) {
    UNROLL for (int n = 0; n < TILE * TILE_K / THREADS; n++) {
        const int item = n * THREADS + threadIdx.x;
        const int line = depth_step == 1 ? item / TILE_K : item % TILE;
        const int at = depth_step == 1 ? item % TILE_K : item / TILE;
        to[at][line] = line < lines && at < depth ? widen(from[line * line_step + at * depth_step]) : 0.0f;
    }
}

// A block takes a tile of the result, and a thread 4 × 4 of that.
KERNEL(THREADS) multiply_tiled(const __grid_constant__ Product p) {
    __shared__ __align__(16) f32 left[TILE_K][TILE + 4], right[TILE_K][TILE + 4];
    pdl_wait();
    const i64 across = (p.n + TILE - 1) / TILE, down = (p.m + TILE - 1) / TILE;
    const i64 top = blockIdx.x / across % down * TILE, start = blockIdx.x % across * TILE;
    const Matrices at = matrices(p, blockIdx.x / (across * down));
    const int row = threadIdx.x / 16 * 4, column = threadIdx.x % 16 * 4;
    const T *lhs = at.lhs + top * p.lhs_steps[0], *rhs = at.rhs + start * p.rhs_steps[1];
    f32 sums[4][4] = {};
    f64 totals[4][4] = {};
    for (i64 k = 0; k < p.k; k += TILE_K) {
        load_slice(left, lhs + k * p.lhs_steps[1], p.m - top, p.lhs_steps[0], p.k - k, p.lhs_steps[1]);
        load_slice(right, rhs + k * p.rhs_steps[0], p.n - start, p.rhs_steps[1], p.k - k, p.rhs_steps[0]);
        __syncthreads();
        UNROLL for (int step = 0; step < TILE_K; step++) {
            const Pack<f32, 4> a = load<4>(&left[step][row]), b = load<4>(&right[step][column]);
            UNROLL for (int n = 0; n < 16; n++) sums[n / 4][n % 4] = fmaf(a.at[n / 4], b.at[n % 4], sums[n / 4][n % 4]);
        }
        __syncthreads();
        if ((k + TILE_K) % TERMS != 0) continue;
        UNROLL for (int n = 0; n < 16; n++) totals[n / 4][n % 4] += sums[n / 4][n % 4], sums[n / 4][n % 4] = 0;
    }
    UNROLL for (int n = 0; n < 16; n++) {
        const i64 y = top + row + n / 4, x = start + column + n % 4;
        if (y < p.m && x < p.n) at.out[y * p.n + x] = narrow<T>(totals[n / 4][n % 4] + sums[n / 4][n % 4]);
    }
}

// A warp takes one element of the result. Both factors have unit strides along k, and are aligned for VECTOR elements.
KERNEL(THREADS) multiply_thin(const __grid_constant__ Product p) {
    pdl_wait();
    pdl_launch_dependents();
    const i64 across = (p.n + THREADS / 32 - 1) / (THREADS / 32), row = blockIdx.x % p.m;
    const i64 column = blockIdx.x / p.m % across * (THREADS / 32) + threadIdx.x / 32;
    if (column >= p.n) return;
    const Matrices at = matrices(p, blockIdx.x / (p.m * across));
    const T *lhs = at.lhs + row * p.lhs_steps[0], *rhs = at.rhs + column * p.rhs_steps[1];
    f64 total = 0;
    for (i64 start = 0; start < p.k; start += 32 * TERMS) {
        const i64 end = min(start + 32 * TERMS, p.k);
        f32 part = 0;
        _Pragma("unroll 4") for (i64 k = start + threadIdx.x % 32 * VECTOR; k < end; k += 32 * VECTOR) {
            const Pack<T, VECTOR> a = load<VECTOR>(lhs + k), b = load<VECTOR>(rhs + k);
            UNROLL for (int n = 0; n < VECTOR; n++) part = fmaf(widen(a.at[n]), widen(b.at[n]), part);
        }
        total += part;
    }
    const f32 sum = lanes_sum((f32)total);
    if (threadIdx.x % 32 == 0) at.out[row * p.n + column] = narrow<T>(sum);
}
