// The launch of a body on its own.

KERNEL(THREADS) map(const __grid_constant__ Args a, int stage) {
    pdl_wait();
    pdl_launch_dependents();
    run_body(a, blockIdx.x, stage, [] {});
}
