// What every kernel starts with, in place of headers. Types have the names that Rust gives them.
//
// ARCH is 75, 80 or 90. Multiplies and adds are never contracted, so call fmaf where one rounding is wanted.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct alignas(64) TensorMap { u64 opaque[16]; };

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)
#define ALL_LANES 0xffffffffu

// Programmatic dependent launch (PDL): on sm_90 a kernel may start while earlier ones still run. Every thread calls
// this before it reads what a kernel may have written, and before it writes anything. Such reads must not go through
// __ldg or a const __restrict__ pointer, which the compiler is free to move above the wait.
DEVICE void pdl_wait() {
#if ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, up to its own pdl_wait, once every block has called this or ended.
DEVICE void pdl_launch_dependents() {
#if ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE f32 widen(f32 x) { return x; }
DEVICE f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
DEVICE f32 widen(f16 x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

// Rounds to the nearest even.
template <class T> DEVICE T narrow(f32 x);
template <> DEVICE f32 narrow<f32>(f32 x) { return x; }
template <> DEVICE f16 narrow<f16>(f32 x) {
    f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
    return half;
}
template <> DEVICE bf16 narrow<bf16>(f32 x) {
    bf16 half;
#if ARCH >= 80
    // The conversion of a pair runs at several times the rate of that of a single value.
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
    half.bits = pair >> 16;
#else
    u32 bits = __float_as_uint(x);
    half.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return half;
}

// Two values rounded to a half type, the first in the low bits.
template <class T> DEVICE u32 narrow2(f32 low, f32 high) {
    return narrow<T>(low).bits | (u32)narrow<T>(high).bits << 16;
}
#if ARCH >= 80
template <> DEVICE u32 narrow2<f16>(f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
template <> DEVICE u32 narrow2<bf16>(f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

// The inverse of narrow2.
template <class T> DEVICE float2 widen2(u32 pair) { return {widen(T{(u16)pair}), widen(T{(u16)(pair >> 16)})}; }
template <> DEVICE float2 widen2<bf16>(u32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

// N consecutive elements for vectorised accesses of up to 16 bytes. Their address is aligned to that size.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T at[N];
};
template <int N, class T> DEVICE Pack<T, N> load(const T* from) { return *(const Pack<T, N>*)from; }
template <int N, class T> DEVICE void store(T* to, Pack<T, N> pack) { *(Pack<T, N>*)to = pack; }

// Butterfly reductions: the sum and the maximum of each group of LANES consecutive lanes, in all of them.
template <int LANES = 32> DEVICE f32 lanes_sum(f32 x) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}
template <int LANES = 32> DEVICE f32 lanes_max(f32 x) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// Whether this block is the last of `blocks` to get here; if so it sees what the others wrote before they did, and the
// counter is zero again. All threads of the block call it.
DEVICE bool is_last_block(u32* counter, u32 blocks) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        u32 before;
        asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                     : "=r"(before) : "l"(counter), "r"(blocks - 1) : "memory");
        last = before == blocks - 1;
    }
    return __syncthreads_or(last);
}
