// What Hopper (sm_90a) adds: mbarriers, the Tensor Memory Accelerator (TMA) and warpgroup products (WGMMA).
//
// WGMMA operands in shared memory are stored as slabs with the 128-byte swizzle: rows of 64 halves, from an address
// aligned to 1024, with the 16-byte pieces of each row permuted. A wider matrix is several slabs.

constexpr int SLAB = 64;
constexpr int WARPGROUP = 128;

// An mbarrier. A phase completes when all arrivals, and all expected transaction bytes, have come.
struct MBarrier {
    u64 state;

    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    DEVICE void arrive_expect_tx(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    // Waits for the end of a phase, which must be the current one or the one before. Phase -1 is over from the start.
    DEVICE void wait(u32 phase) {
        asm volatile("{ .reg .pred over;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                     "@!over bra again; }" ::"r"(shared_address(this)), "r"(phase & 1)
                     : "memory");
    }
};

// Orders this thread's writes to shared memory before later accesses through the async proxy: by TMA and WGMMA.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts a TMA load of the box at a position, innermost axis first. Its bytes complete the transaction of `done`.
DEVICE void tma_load_tile(void* to, const TensorMap& map, int4 at, MBarrier& done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2,%3,%4,%5}], [%6];" ::"r"(shared_address(to)), "l"(&map),
                 "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&done))
                 : "memory");
}

// Starts a one-dimensional TMA load. Both addresses and the length are multiples of 16.
DEVICE void tma_load_bulk(u32 to, const void* from, u32 bytes, MBarrier& done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
}

// The mbarriers of a ring of LENGTH stages, which a producer warp fills and consumer warps drain. Iterations are
// numbered from 0, and each uses the next stage.
template <int LENGTH> struct Pipeline {
    MBarrier full[LENGTH], empty[LENGTH];

    DEVICE void init(u32 consumer_warps) {
        for (int stage = 0; stage < LENGTH; stage++) {
            full[stage].init(1);
            empty[stage].init(consumer_warps);
        }
    }
    // Waits until the stage is free, and gives the mbarrier that now expects `bytes` from TMA.
    DEVICE MBarrier& producer_acquire(u32 iteration, u32 bytes) {
        empty[iteration % LENGTH].wait(iteration / LENGTH - 1);
        if (lane_index() == 0) full[iteration % LENGTH].arrive_expect_tx(bytes);
        __syncwarp();
        return full[iteration % LENGTH];
    }
    DEVICE void consumer_wait(u32 iteration) { full[iteration % LENGTH].wait(iteration / LENGTH); }
    DEVICE void consumer_release(u32 iteration) {
        if (lane_index() == 0) empty[iteration % LENGTH].arrive();
    }
};

// Register reallocation for warp specialisation: the producer warpgroup gives registers back, and consumers wait for
// them.
template <int COUNT> DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// The WGMMA descriptor of an operand in shared memory: its address, the bytes from one slab to the next, 1024 bytes
// from eight rows to the next eight, and the 128-byte swizzle. Addresses count in units of 16 bytes.
struct MatrixDescriptor {
    u32 low;

    DEVICE MatrixDescriptor(u32 bits) : low(bits) {}
    DEVICE MatrixDescriptor(const T* start, u32 slab_bytes)
        : low((shared_address(start) & 0x3ffff) / 16 | slab_bytes / 16 << 16) {}
    DEVICE MatrixDescriptor operator+(int elements) const { return MatrixDescriptor(low + elements / 8); }
    DEVICE u64 bits() const { return 1ull << 62 | u64(1024 / 16) << 32 | low; }
};

// WGMMA runs asynchronously, in committed groups. Its registers must not be touched between the fence and the wait.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across the adjacent fence or wait.
template <int N> DEVICE void fence_operands(Tile (&d)[N]) {
    UNROLL for (int i = 0; i < 4 * N; i++) asm volatile("" : "+f"(d[i / 4][i % 4])::"memory");
}
template <int N> DEVICE void fence_operands(Words (&a)[N]) {
    UNROLL for (int i = 0; i < 4 * N; i++) asm volatile("" : "+r"(a[i / 4].at[i % 4])::"memory");
}

#define TILES_1(d) "+f"((d)[0][0]), "+f"((d)[0][1]), "+f"((d)[0][2]), "+f"((d)[0][3])
#define TILES_4(d) TILES_1(d), TILES_1(d + 1), TILES_1(d + 2), TILES_1(d + 3)
#define TILES_8(d) TILES_4(d), TILES_4(d + 4)
#define TILES_16(d) TILES_8(d), TILES_8(d + 8)
#define REGISTERS_32                                             \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
    "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define REGISTERS_64                                                                \
    REGISTERS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
             "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(width) "wgmma.mma_async.sync.aligned.m64n" #width "k16" OPERAND_TYPES

// d = a bᵀ, plus d if `keep`, for 64 x 16 of `a` and WIDTH x 16 of `b`. Each warp gets 16 rows, as tiles of D.
template <int WIDTH> DEVICE void wgmma_transposed(Tile* d, MatrixDescriptor a, MatrixDescriptor b, bool keep) {
    if constexpr (WIDTH == 64) {
        asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %34, 0;\n"
                     WGMMA(64) " {" REGISTERS_32 "}, %32, %33, keep, 1, 1, 0, 0; }"
                     : TILES_8(d) : "l"(a.bits()), "l"(b.bits()), "r"((u32)keep));
    } else {
        asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %66, 0;\n"
                     WGMMA(128) " {" REGISTERS_64 "}, %64, %65, keep, 1, 1, 0, 0; }"
                     : TILES_16(d) : "l"(a.bits()), "l"(b.bits()), "r"((u32)keep));
    }
}

// d += a b, for each warp's own A and 16 x WIDTH of `b`.
template <int WIDTH> DEVICE void wgmma(Tile* d, const Words& a, MatrixDescriptor b) {
    if constexpr (WIDTH == 64) {
        asm volatile(WGMMA(64) " {" REGISTERS_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                     : TILES_8(d) : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b.bits()));
    } else {
        asm volatile(WGMMA(128) " {" REGISTERS_64 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                     : TILES_16(d) : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b.bits()));
    }
}
