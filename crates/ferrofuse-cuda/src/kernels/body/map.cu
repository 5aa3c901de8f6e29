// The launch of a body on its own.

KERNEL(THREADS) map(const __grid_constant__ Args a, int stage) {
    await_inputs();
    release_next();
    run_body(a, blockIdx.x, stage, [] {});
}
