// A depthwise convolution. A thread takes FINISHED neighbouring channels of one window.

KERNEL(THREADS) depthwise(const __grid_constant__ Args a) {
    await_inputs();
    release_next();
    const i64 vector = (i64)blockIdx.x * THREADS + threadIdx.x;
    const u32 each_row = a.groups / FINISHED;
    const i64 row = vector >> 32 ? vector / each_row : (u32)vector / each_row;
    if (row >= a.rows) return;
    const i32 group = (vector - row * each_row) * FINISHED;
    const Position window = Input::line(a, row), filter = Matrix::line(a, 0);
    const T *input = Input::start(a, group) + window.offset, *matrix = Matrix::start(a, group) + filter.offset;

    f32 sums[FINISHED] = {};
    _Pragma("unroll 3") for (i32 tap = 0; tap < a.depth; tap++) {
        const Position left = Input::step(a, tap), right = Matrix::step(a, tap);
        Pack<T, FINISHED> x = {}, w = {};
        if (Input::holds(a, window, left)) x = load<FINISHED>(input + left.offset);
        if (Matrix::holds(a, filter, right)) w = load<FINISHED>(matrix + right.offset);
        UNROLL for (int n = 0; n < FINISHED; n++) sums[n] = fmaf(widen(x.at[n]), widen(w.at[n]), sums[n]);
    }
    Pack<T, FINISHED> results;
    UNROLL for (int n = 0; n < FINISHED; n++) results.at[n] = narrow<T>(sums[n]);
    finish(a, vector, results);
}
