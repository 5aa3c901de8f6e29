// Warp-level tensor-core products (`mma.sync`) of the half type T, and the `ldmatrix` and `cp.async` that feed them.
//
// With g = lane / 4 and t = lane % 4, a lane holds these fragments of D = A B. A word is two consecutive halves,
// `Words` is the fragment of A or of two B, and a `Tile` is the accumulator fragment of D:
//
//     A, 16 x 16    words (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), each with the next column
//     B, 16 x 8     words (2t, g), (2t + 8, g), each with the next row
//     D, 16 x 8     floats (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
//
// So two adjacent tiles of D are, once rounded, the A of another product.

#define QUOTE(text) #text
#define NAME_OF(type) QUOTE(type)
#define OPERAND_TYPES ".f32." NAME_OF(T) "." NAME_OF(T)

typedef Pack<u32, 4> Words;
typedef f32 Tile[4];

DEVICE int fragment_row() { return lane_index() / 4; }
DEVICE int fragment_column() { return lane_index() % 4 * 2; }
DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// d += a b.
DEVICE void mma(Tile& d, Words a, u32 b0, u32 b1) {
#if ARCH >= 80
    asm("mma.sync.aligned.m16n8k16.row.col" OPERAND_TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col" OPERAND_TYPES ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a.at[2 * half]), "r"(a.at[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}

// Adds the product of `a` and a 16 x 16 block `b` to d[0] and d[1].
DEVICE void mma_block(Tile* d, Words a, Words b) {
    mma(d[0], a, b.at[0], b.at[1]);
    mma(d[1], a, b.at[2], b.at[3]);
}

// d[0] and d[1] as the A of another product.
template <class Half = T> DEVICE Words as_operand(const Tile* d) {
    Words a;
    UNROLL for (int i = 0; i < 4; i++) a.at[i] = narrow2<Half>(d[i / 2][i % 2 * 2], d[i / 2][i % 2 * 2 + 1]);
    return a;
}

// A matrix in shared memory. Its rows are padded so that `ldmatrix` reads eight of them without bank conflicts.
template <int HEIGHT, int WIDTH> struct alignas(16) SharedTile {
    T at[HEIGHT][WIDTH + 8];

    // The 16 x 16 block at (row, column), or its transpose, as an A or as a pair of B.
    DEVICE Words a(int row, int column) const { return block<false, false>(row, column); }
    DEVICE Words a_transposed(int row, int column) const { return block<true, true>(row, column); }
    DEVICE Words b(int row, int column) const { return block<false, true>(row, column); }
    DEVICE Words b_transposed(int row, int column) const { return block<true, false>(row, column); }

    // The four 8 x 8 quarters of a block, across then down or down then across, each as it is or flipped.
    template <bool ACROSS, bool FLIP> DEVICE Words block(int row, int column) const {
        int lane = lane_index(), first = lane / 8 % 2 * 8, second = lane / 16 * 8;
        u32 from = shared_address(&at[row + lane % 8 + (ACROSS ? second : first)][column + (ACROSS ? first : second)]);
        Words w;
#define LOAD_MATRICES(form)                                                              \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(w.at[0]), "=r"(w.at[1]), "=r"(w.at[2]), "=r"(w.at[3])            \
                 : "r"(from))
        if (FLIP) LOAD_MATRICES(".trans");
        else LOAD_MATRICES("");
        return w;
    }
};

// The transpose of an 8 x 8 matrix of which each lane holds the word (g, 2t).
DEVICE u32 transpose(u32 word) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    return word;
}

// A transposition within each quad: a row of four tiles of D becomes eight consecutive elements for each lane.
DEVICE Words gather_row(Words w) {
    UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
        bool upper = lane_index() & bit;
        UNROLL for (int low = 0; low < 4; low++) {
            if (low & bit) continue;
            u32 traded = __shfl_xor_sync(ALL_LANES, upper ? w.at[low] : w.at[low | bit], bit);
            w.at[low] = upper ? traded : w.at[low];
            w.at[low | bit] = upper ? w.at[low | bit] : traded;
        }
    }
    return w;
}

// Starts to copy 16 bytes to shared memory; unless `wanted`, it reads nothing and writes zeros.
DEVICE void cp_async(void* to, const void* from, bool wanted = true) {
#if ARCH >= 80
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(wanted * 16)
                 : "memory");
#else
    *(Words*)to = wanted ? *(const Words*)from : Words{};
#endif
}

// Commits the copies that this thread has started since the last commit as one group.
DEVICE void cp_async_commit() {
#if ARCH >= 80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest PENDING.
template <int PENDING> DEVICE void cp_async_wait() {
#if ARCH >= 80
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// LOADERS threads, of which this is number `loader`, copy COUNT rows of SIZE elements to the rows from `top` on. Row r
// comes from `from + r * stride` if it is in first..end; other rows, and the columns past SIZE, become zeros.
template <int COUNT, int SIZE, int LOADERS, int HEIGHT, int WIDTH>
DEVICE void copy_rows(SharedTile<HEIGHT, WIDTH>& to, int top, const T* from, i64 stride, int first, int end,
                      u32 loader) {
    constexpr u32 PER_ROW = WIDTH / 8;
    UNROLL for (u32 pass = 0; pass < divide_up(COUNT * PER_ROW, LOADERS); pass++) {
        u32 piece = pass * LOADERS + loader;
        int row = LOADERS % PER_ROW == 0 ? pass * (LOADERS / PER_ROW) + loader / PER_ROW : piece / PER_ROW;
        int column = (LOADERS % PER_ROW == 0 ? loader : piece) % PER_ROW * 8;
        if (COUNT * PER_ROW % LOADERS != 0 && row >= COUNT) break;
        bool wanted = row >= first && row < end && column < SIZE;
        cp_async(&to.at[top + row][column], rows_after(from + column, row, stride), wanted);
    }
}
