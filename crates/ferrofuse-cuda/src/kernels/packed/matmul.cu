// Products of a few rows with a packed matrix, which they may choose. A warp takes a few neighbours of one result row.

typedef Format<0> Weights;

// `first` is the matrices' first row, and `steps` the bytes from row to row of its words and of what lies beside them.
struct Rows {
    const u8* first[3];
    i64 steps[2];
};

// `matrix` stands in for the right factor of `p`.
KERNEL(256) multiply_packed(const __grid_constant__ Product p, const __grid_constant__ Rows matrix) {
    constexpr int N = Weights::TOGETHER;
    await_inputs();
    release_next();
    const u32 across = (p.n + 8 * N - 1) / (8 * N), m = p.m, lane = threadIdx.x % 32;
    const i64 row = blockIdx.x % m, column = (blockIdx.x / m % across * 8 + threadIdx.x / 32) * (i64)N;
    const Matrices at = matrices(p, blockIdx.x / m / across);
    f32 sums[N] = {};
    for (u32 first = lane * RUN; first < p.k; first += 32 * RUN) {
        typename Weights::Run runs[N];
        EACH(N, 1) {
            const i64 line = at.chosen * p.n + min(column + i, p.n - 1), beside = line * matrix.steps[1];
            const u8* words = matrix.first[0] + line * matrix.steps[0];
            runs[i] = Weights::load({words, {matrix.first[1] + beside, matrix.first[2] + beside}}, first);
        }
        Bytes<RUN * sizeof(T), INPUT_ALIGNMENT> given;
        given.load((const u8*)(at.lhs + row * p.lhs_steps[0] + first));
        const Inputs inputs = prepare<Weights>(bitcast<Pack<T, RUN>>(given).at, true);
        EACH(N, 1) sums[i] += Weights::dot(runs[i], first, inputs);
    }
    const f32 sum = sum_each(sums);
    const i64 own = column + lane / (32 / N);
    if (lane % (32 / N) == 0 && own < p.n) at.out[row * p.n + own] = narrow<T>(sum);
}
