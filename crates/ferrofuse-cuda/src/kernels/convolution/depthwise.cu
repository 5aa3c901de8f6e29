// A depthwise convolution. A thread takes EPILOGUE_WIDTH neighbouring channels of one window.

KERNEL(THREADS) depthwise(const __grid_constant__ Args a) {
    pdl_wait();
    pdl_launch_dependents();
    const i64 vector = (i64)blockIdx.x * THREADS + threadIdx.x;
    const u32 each_row = a.groups / EPILOGUE_WIDTH;
    const i64 row = vector >> 32 ? vector / each_row : (u32)vector / each_row;
    if (row >= a.rows) return;
    const i32 group = (vector - row * each_row) * EPILOGUE_WIDTH;
    const Position window = Input::line(a, row), filter = Matrix::line(a, 0);
    const T *input = Input::start(a, group) + window.offset, *matrix = Matrix::start(a, group) + filter.offset;

    f32 sums[EPILOGUE_WIDTH] = {};
    _Pragma("unroll 3") for (i32 tap = 0; tap < a.depth; tap++) {
        const Position left = Input::step(a, tap), right = Matrix::step(a, tap);
        Pack<T, EPILOGUE_WIDTH> x = {}, w = {};
        if (Input::is_inside(a, window, left)) x = load<EPILOGUE_WIDTH>(input + left.offset);
        if (Matrix::is_inside(a, filter, right)) w = load<EPILOGUE_WIDTH>(matrix + right.offset);
        UNROLL for (int n = 0; n < EPILOGUE_WIDTH; n++) sums[n] = fmaf(widen(x.at[n]), widen(w.at[n]), sums[n]);
    }
    Pack<T, EPILOGUE_WIDTH> results;
    UNROLL for (int n = 0; n < EPILOGUE_WIDTH; n++) results.at[n] = narrow<T>(sums[n]);
    finish(a, vector, results);
}
