// What the kernels that walk along a sequence, attention and the delta rule, have in common.

#define LOG2_E 1.4426950408889634f

// A strided tensor, addressed by its first three axes.
template <class E> struct View {
    const E* data;
    i64 strides[3];

    DEVICE const E* at(i32 a, i32 b, i32 c) const { return data + a * strides[0] + b * strides[1] + c * strides[2]; }
};

// The row `count` steps of `stride` elements further on. The tuned kernels take strides whose bytes fit in 32 bits.
template <class E> DEVICE const E* rows_after(const E* row, i32 count, i64 stride) {
    return (const E*)((const u8*)row + (i64)count * (i32)(stride * sizeof(E)));
}

// The block's dynamic shared memory.
template <class S> DEVICE S& shared_as() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return *(S*)dynamic_shared;
}

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE constexpr i32 divide_up(i32 count, i32 unit) { return (count + unit - 1) / unit; }
DEVICE i32 clamp(i32 x, i32 low, i32 high) { return min(max(x, low), high); }

// 2 to the power of x, within two units in the last place.
DEVICE f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Prefetches a cache line into L2. That cache is coherent, so this may come before pdl_wait.
DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Named barriers for `threads` threads: the first waits for all of them, and the second only arrives.
DEVICE void named_barrier_sync(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
DEVICE void named_barrier_arrive(int number, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
