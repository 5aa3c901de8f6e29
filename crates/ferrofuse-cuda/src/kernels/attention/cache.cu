// Turns stored keys and values into operands of the tensor cores, in registers or in shared memory.

// Eight neighbouring elements, as they are stored.
typedef Pack<u32, 2 * sizeof(Stored)> Eight;

#if QUANTIZED
// An operand is its integer divided by this. That keeps a weight times a scale clear of the subnormals of f16.
constexpr f32 OPERAND_UNIT = IS_F16 ? 128.f : 1.f;

// (x & MASK) ^ BITS. Written so, it would become two instructions, since one holds only one constant.
template <u32 MASK, u32 BITS> DEVICE u32 mask_and_flip(u32 x) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "n"(MASK), "r"(BITS));
    return x;
}

// The operands of bytes 0 and 2, exactly. Each byte is put into the mantissa of a float, from which a constant is
// subtracted.
DEVICE u32 operand_pair(u32 bytes) {
    u32 pair;
#if IS_F16
    // (8 + (x + 128) / 128) - 9
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(mask_and_flip<0x00ff00ff, 0x48804880>(bytes)), "r"(0x48804880));
#else
    // (128 + the low seven bits) - (128 + the sign bit)
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(mask_and_flip<0x007f007f, 0x43004300>(bytes)), "r"(0x3f803f80),
          "r"(mask_and_flip<0x00800080, 0xc300c300>(bytes)));
#endif
    return pair;
}
#endif

// Elements 2n and 2n + 1, as a word of an operand.
DEVICE u32 neighbours(const Eight& x, int n) {
#if QUANTIZED
    return operand_pair(__byte_perm(x.at[n / 2], 0, n % 2 ? 0x3322 : 0x1100));
#else
    return x.at[n];
#endif
}

// One element of each of two rows, likewise.
DEVICE u32 across(const Eight& low, const Eight& high, int column) {
#if QUANTIZED
    return operand_pair(__byte_perm(low.at[column / 4], high.at[column / 4], 0x4400 + 0x1111 * (column % 4)));
#else
    return __byte_perm(low.at[column / 2], high.at[column / 2], column % 2 ? 0x7632 : 0x5410);
#endif
}

// The scale of the row `count` slots further on.
DEVICE f32 stored_scale(const KvCache& cache, Slot slot, i32 kv_head, i32 count) {
    return QUANTIZED ? cache.scales.at(slot.page, kv_head, slot.index)[count * cache.scales.strides[2]] : 1.f;
}

// Applies the scale of a quantised key or value to an operand, or to a product with one.
DEVICE f32 rescaled(f32 x, f32 scale) {
#if QUANTIZED
    return x * (scale * OPERAND_UNIT);
#else
    return x;
#endif
}

// The run of 16 keys of a tile that this thread helps to copy to shared memory, as one of LOADERS. It lies in one page.
template <int LOADERS> struct Run {
    i32 start;
    Slot slot;

    DEVICE static int top() { return threadIdx.x / LOADERS * 16; }

    DEVICE Run(const Problem& p, i32 sequence, i32 tile_start)
        : start(tile_start + top()), slot(p.slot(sequence, start)) {}

    // Starts the copy. Rows outside `keys`, and the columns past SIZE, become zeros.
    template <int SIZE, int HEIGHT, int WIDTH>
    DEVICE void copy(SharedTile<HEIGHT, WIDTH>& to, const KvCache& cache, i32 kv_head, Range keys) const {
        const Stored* from = cache.at(slot.page, kv_head, slot.index);
        u32 loader = threadIdx.x % LOADERS;
#if QUANTIZED
        constexpr u32 PER_ROW = WIDTH / 8, PASSES = divide_up(16 * PER_ROW, LOADERS);
        Eight pieces[PASSES] = {};
        f32 scales[PASSES] = {};
        UNROLL for (u32 pass = 0; pass < PASSES; pass++) {
            int row = (pass * LOADERS + loader) / PER_ROW, column = (pass * LOADERS + loader) % PER_ROW * 8;
            if (row >= 16 || !keys.has(start + row) || column >= SIZE) continue;
            pieces[pass] = *(const Eight*)rows_after(from + column, row, cache.strides[2]);
            scales[pass] = stored_scale(cache, slot, kv_head, row);
        }
        UNROLL for (u32 pass = 0; pass < PASSES; pass++) {
            int row = (pass * LOADERS + loader) / PER_ROW, column = (pass * LOADERS + loader) % PER_ROW * 8;
            Words scaled;
            UNROLL for (int n = 0; n < 4; n++) {
                float2 pair = widen2<T>(neighbours(pieces[pass], n));
                scaled.at[n] = narrow2<T>(rescaled(pair.x, scales[pass]), rescaled(pair.y, scales[pass]));
            }
            if (row < 16) *(Words*)&to.at[top() + row][column] = scaled;
        }
#else
        copy_rows<16, SIZE, LOADERS>(to, top(), from, cache.strides[2], keys.first - start, keys.end - start, loader);
#endif
    }
};
