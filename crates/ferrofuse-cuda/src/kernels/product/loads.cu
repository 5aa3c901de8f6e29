// Loads of dense weights, and the software pipeline that prefetches them into registers.

typedef Word<sizeof(T) * VECTOR>::Type Weights;

// Loads weights, which are used once and so bypass L1.
DEVICE Weights stream(const T* from) {
#if ARCH >= 80 && VECTOR_BYTES == 16
    uint4 words;
    asm volatile("ld.global.L1::no_allocate" LOAD_HINT ".v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from)
                 : "memory");
    return words;
#else
    return __ldcs((const Weights*)from);
#endif
}

// Runs `steps` steps, each fetched STAGES steps before it is used. `begin` gets a function that fetches the first.
template <class Batch, class Fetch, class Begin, class Use>
DEVICE void pipeline(int steps, Fetch fetch, Begin begin, Use use) {
    Batch ring[STAGES] = {};
    begin([&] {
        // The two barriers keep the assembler from moving these loads before the prologue's own, or after its sums.
        __syncwarp();
        fetch(ring[0], 0);
        __syncwarp();
    });
    UNROLL for (int stage = 1; stage < STAGES; stage++) fetch(ring[stage], stage);
    _Pragma("unroll 1") for (int step = 0; step < steps; step += STAGES) {
        UNROLL for (int stage = 0; stage < STAGES; stage++) {
            if (stage > 0 && step + stage >= steps) return;
            use(ring[stage], step + stage);
            fetch(ring[stage], step + stage + STAGES);
        }
    }
}
