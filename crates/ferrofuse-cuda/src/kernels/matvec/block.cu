// A block of a matvec that takes up to ROWS rows. `multiply` and `look_ahead` follow in dots.cu or runs.cu.
//
// THREADS threads run the prologue and then the products; FINISHERS more run the epilogue, so that its own loads are
// done by the time the products are.

DEVICE void multiply(const Args& a, const Source* sources, int slots, f32* sums);
DEVICE void look_ahead(const Args& a, int slot, const Source& source);

DEVICE const T* input_row(const Args& a, int row) {
#if SHARED_INPUT
    return shared_input() + (row == 0 ? 0 : min(row, a.rows - 1) * DEPTH);
#else
    return a.input + min(blockIdx.y * ROWS + row, a.rows - 1) * a.input_pitch;
#endif
}

// Fills the shared input, if there is one, and calls `meanwhile` as soon as that can overlap with it.
template <class F> DEVICE void prepare_input(const Args& a, F meanwhile) {
#if SHARED_INPUT
    run_whole_body(a, meanwhile);
    sync_first<THREADS>();
#else
    meanwhile();
#endif
}

KERNEL(THREADS + FINISHERS, RESIDENT) matvec(const __grid_constant__ Args a) {
    __shared__ Source sources[SLOTS];
    f32* sums = (f32*)(shared_memory + INPUT_BYTES);
    const int slots = find_sources(a, sources, 0, [&](int slot, Source source) { look_ahead(a, slot, source); });
#if SHARED_INPUT
    if (blockIdx.x == 0 && threadIdx.x == THREADS) prefetch_body(a);
#endif
    await_inputs();
    // The two kinds of thread reach this barrier from different places, which __syncthreads does not allow.
    const auto meet = [] { asm volatile("barrier.sync 2;" ::: "memory"); };
    if (threadIdx.x < THREADS) {
        multiply(a, sources, slots, sums);
        release_next();
        meet();
    } else {
        release_next();
        finish(a, sums, slots, threadIdx.x - THREADS, FINISHERS, meet);
    }
}
