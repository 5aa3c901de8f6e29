// Reads the fields of a format from a chunk of one line that lies in shared memory.
//
// The four lanes of a quad share a line, and each takes a RUN of every STEP numbers. So a number's index in the chunk
// is the lane's own part plus a `fixed` part that is known at compile time, and so is the position of its bits. Each
// read below is independent; the compiler merges those that need the same bytes.

constexpr int RUN = 32, STEP = 4 * RUN;

DEVICE u32 quad_lane() { return threadIdx.x % 4; }
constexpr int lowest_bit(int bits) { return bits & -bits; }

// Picks four bytes of two words. With 8 added, a selector gives the sign of its byte in all bits.
DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
    return low;
}

// The word at `base + offset`, where `base` is a multiple of ALIGNMENT and `offset` is known at compile time. It is
// shifted down by fewer than 8 bits, and any bits may come in at its top.
template <int ALIGNMENT> DEVICE u32 word_at(const u8* base, int offset, u32 shift = 0) {
    if constexpr (ALIGNMENT < 4) {
        const u32 skew = (shared_address(base) + offset % 4) % 4;
        const u32* words = (const u32*)(base + offset % 4 - skew) + offset / 4;
        return __funnelshift_r(words[0], words[1], 8 * skew + shift);
    } else {
        const auto aligned = [&](int word) {
            const auto vector = ((const typename Word<ALIGNMENT>::Type*)base)[word / (ALIGNMENT / 4)];
            auto words = bitcast<Pack<u32, ALIGNMENT / 4>>(vector);
            // With a use of all its words, the compiler cannot cut the load up before it has merged the equal ones.
            if constexpr (ALIGNMENT == 16)
                asm("" : "+r"(words.at[0]), "+r"(words.at[1]), "+r"(words.at[2]), "+r"(words.at[3]));
            if constexpr (ALIGNMENT == 8) asm("" : "+r"(words.at[0]), "+r"(words.at[1]));
            return words.at[word % (ALIGNMENT / 4)];
        };
        const u32 low = aligned(offset / 4);
        return offset % 4 == 0 ? low >> shift : __funnelshift_r(low, aligned(offset / 4 + 1), offset % 4 * 8 + shift);
    }
}

// Blocks of VALUES numbers in BYTES bytes. A chunk of them starts at a multiple of ALIGNMENT.
template <int VALUES_, int BYTES_, int ALIGNMENT_> struct Blocks {
    static constexpr int VALUES = VALUES_, BYTES = BYTES_, ALIGNMENT = ALIGNMENT_;

    static DEVICE u32 number(int fixed) { return RUN * quad_lane() / VALUES + fixed / VALUES; }
};

// WIDTH bits for every PER numbers, in a sequence that three nested loops walk through.
template <class B, int PER, int WIDTH_, int START, int OUTER_STRIDE, int MIDDLE, int MIDDLE_STRIDE, int INNER,
          int STRIDE_>
struct Bits {
    static constexpr int WIDTH = WIDTH_, STRIDE = STRIDE_;
    static constexpr u32 MASK = (1 << WIDTH) - 1;

    // The bits from those of a chunk's first number to those of another.
    static constexpr int distance(int index) {
        const int at = index % B::VALUES / PER;
        return index / B::VALUES * B::BYTES * 8 + at / INNER / MIDDLE * OUTER_STRIDE +
               at / INNER % MIDDLE * MIDDLE_STRIDE + at % INNER * STRIDE;
    }
    static constexpr int ODD = distance(RUN), UPPER = distance(2 * RUN);
    static constexpr int OWN_ALIGNMENT = lowest_bit(B::ALIGNMENT | ODD / 8 | UPPER / 8);

    // The lane's own distance, as whole units of so many bits and a shift. The shift may exceed a unit.
    template <int UNIT> static DEVICE u32 own_units() {
        return quad_lane() % 2 * (ODD / UNIT) + quad_lane() / 2 * (UPPER / UNIT);
    }
    template <int UNIT> static DEVICE u32 own_shift() {
        return quad_lane() % 2 * (ODD % UNIT) + quad_lane() / 2 * (UPPER % UNIT);
    }

    // The bits of one integer.
    static DEVICE u32 read(const u8* chunk, int fixed) {
        constexpr int UNIT = B::ALIGNMENT < 4 ? 8 * B::ALIGNMENT : 32;
        typedef typename Word<UNIT / 8>::Type Unit;
        const int bit = START + distance(fixed);
        const Unit* units = (const Unit*)chunk + own_units<UNIT>() + bit / UNIT;
        if (ODD % UNIT + UPPER % UNIT + bit % UNIT + WIDTH <= UNIT)
            return units[0] >> own_shift<UNIT>() >> bit % UNIT & MASK;
        return (u32)((units[0] | (u64)units[1] << UNIT) >> own_shift<UNIT>() >> bit % UNIT) & MASK;
    }

    // Where the bits of four neighbours lie within their bytes, if each has a byte.
    static DEVICE u32 place(int fixed) { return own_shift<8>() + (START + distance(fixed)) % 8; }

    // The word that holds an integer of 4 bits, and the number of its nibble there. All lanes must have the same.
    static DEVICE u32 nibbles(const u8* chunk, int fixed) {
        static_assert(WIDTH == 4 && (START | ODD | UPPER) % 8 == 0);
        const int in_block = distance(fixed % B::VALUES);
        return word_at<OWN_ALIGNMENT>(chunk + own_units<8>(), (START + distance(fixed) - in_block % 32) / 8);
    }
    static DEVICE int nibble(int fixed) { return distance(fixed % B::VALUES) % 32 / 4; }

    // The bits of four neighbours, one in each byte. With IN_PLACE they are not shifted down from their `place`.
    template <bool IN_PLACE = false> static DEVICE u32 four(const u8* chunk, int fixed) {
        const int bit = START + distance(fixed);
        const u8* own = chunk + own_units<8>();
        if constexpr (STRIDE == 8) {
            const u32 word = word_at<OWN_ALIGNMENT>(own, bit / 8, IN_PLACE ? 0 : place(fixed));
            return word & MASK * 0x01010101 << (IN_PLACE ? place(fixed) : 0);
        } else {
            static_assert(STRIDE == WIDTH && ODD % 8 == 0 && UPPER % 8 == 0);
            const u32 word = word_at<OWN_ALIGNMENT>(own, bit / 32 * 4);
            if (WIDTH == 4) return __byte_perm(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, bit % 32 ? 0x7362 : 0x5140);
            const bool crosses = bit % 32 + 4 * WIDTH > 32;
            const u32 bits =
                __funnelshift_r(word, crosses ? word_at<OWN_ALIGNMENT>(own, bit / 32 * 4 + 4) : 0, bit % 32);
            if (WIDTH == 1) return (bits & 15) * 0x00204081 & 0x01010101;
            constexpr u32 TWO = (1 << 2 * WIDTH) - 1;
            const u32 pairs = (bits & TWO) | (bits << (16 - 2 * WIDTH) & TWO << 16);
            return (pairs & MASK * 0x00010001) | (pairs << (8 - WIDTH) & MASK * 0x01000100);
        }
    }
};

// What a field without high bits has in their place.
struct NoBits {
    static constexpr int WIDTH = 0;
    static DEVICE u32 read(const u8*, int) { return 0; }
    static DEVICE u32 four(const u8*, int) { return 0; }
};

template <class Low_, class High> struct Field {
    typedef Low_ Low;
    static constexpr int WIDTH = Low::WIDTH + High::WIDTH;

    static DEVICE u32 read(const u8* chunk, int fixed) {
        return High::read(chunk, fixed) << Low::WIDTH | Low::read(chunk, fixed);
    }
    static DEVICE u32 four(const u8* chunk, int fixed) {
        return High::four(chunk, fixed) << Low::WIDTH | Low::four(chunk, fixed);
    }
};

// The encodings of a field. For multipliers, `read` gives one. For codes, `four` gives the bytes of four consecutive
// ones: each is the code plus the zero point ZERO, and their range is centred on CENTRE.

template <class F, int ZERO_> struct ZeroPoint {
    static constexpr int ZERO = ZERO_, CENTRE = 1 << (F::WIDTH - 1);
    static constexpr bool CAN_STAY_IN_PLACE = F::Low::STRIDE == 8 && F::Low::WIDTH == F::WIDTH;
    typedef typename F::Low Low;

    static DEVICE f32 read(const u8* chunk, int fixed) { return (i32)F::read(chunk, fixed) - ZERO; }
    static DEVICE u32 four(const u8* chunk, int fixed) { return F::four(chunk, fixed); }
};

struct SignedBytes {
    static constexpr int ZERO = 128, CENTRE = 128;
    static constexpr bool CAN_STAY_IN_PLACE = false;
};

template <class F> struct Signed : SignedBytes {
    static_assert(F::WIDTH == 8);
    static DEVICE f32 read(const u8* chunk, int fixed) { return (i8)F::read(chunk, fixed); }
    static DEVICE u32 four(const u8* chunk, int fixed) { return F::four(chunk, fixed) ^ 0x80808080; }
};

template <class F> struct Odd {
    static DEVICE f32 read(const u8* chunk, int fixed) { return (i32)(2 * F::read(chunk, fixed) + 1); }
};

// A codebook in registers, looked up by `prmt`. The four words hold the magnitudes of the sixteen entries, which are
// below 128; those of one half are negative. Four nibbles are looked up at once, without unpacking, and each in both
// halves. In the wrong half its top bit makes `prmt` replicate a sign bit, which is 0.
template <class F, bool STARTS_NEGATIVE, u32 A, u32 B, u32 C, u32 D> struct Codebook : SignedBytes {
    typedef typename F::Low Low;

    // Two neighbours among other codes: the first in byte `nibble % 4`, and the next a stride further.
    static DEVICE u32 looked_up(const u8* chunk, int fixed) {
        const u32 word = Low::nibbles(chunk, fixed), half = Low::nibble(fixed) / 4 * 16;
        // An instruction holds one constant. Adding threadIdx.y, which is 0, keeps the others in registers.
        const u32 first = permute(A + threadIdx.y, B, word >> half);
        const u32 second = permute(C + threadIdx.y, D, (word ^ 0x88888888) >> half);
        return STARTS_NEGATIVE ? 0x80808080 + second - first : 0x80808080 + first - second;
    }

    static DEVICE u32 four(const u8* chunk, int fixed) {
        if (Low::STRIDE == 4) return looked_up(chunk, fixed);
        return __byte_perm(looked_up(chunk, fixed), looked_up(chunk, fixed + 2),
                           Low::nibble(fixed) % 2 ? 0x7531 : 0x6420);
    }
};

// A vector codebook at START in shared memory, with COPIES of each entry of LENGTH codes side by side.
template <int START, int LENGTH, int COPIES> struct Table {
    static constexpr int WORDS = LENGTH / 4;

    template <int N> static DEVICE void load(const u32 (&stored)[N]) {
        _Pragma("unroll 4") for (u32 first = 4 * threadIdx.x; first < N * COPIES; first += 4 * blockDim.x) {
            u32 words[4];
            EACH(4, 1) words[i] = stored[(first + i) / (WORDS * COPIES) * WORDS + i % WORDS];
            store_all((u32*)(shared_memory + START) + first, words);
        }
    }

    // Four of an entry's codes.
    static DEVICE u32 four(u32 index, int fixed) {
        const auto* own = (const typename Word<LENGTH>::Type*)(shared_memory + START) + threadIdx.x % COPIES;
        return bitcast<Pack<u32, WORDS>>(own[index * COPIES]).at[fixed % LENGTH / 4];
    }
};

// Codes from such a table, which holds them with ZERO added.
template <class F, class Entries, class Signs> struct Grid : SignedBytes {
    static DEVICE u32 four(const u8* chunk, int fixed) {
        return Signs::apply(Entries::four(F::read(chunk, fixed), fixed), chunk, fixed);
    }
};

// Multipliers that move the bits 0 to 3, and 4 to 7, to the tops of four bytes. They add copies that are 7 bits apart,
// so up to seven bits give no carry.
constexpr u32 SPREAD_LOW = 0x10204080, SPREAD_HIGH = SPREAD_LOW >> 4;

// Reflects each of four codes about 128 if the top bit of its byte of `signs` is set. None is 0, so none borrows.
DEVICE u32 with_signs(u32 codes, u32 signs) {
    const u32 is_negative = permute(signs, 0, 0xba98);
    return (codes & ~is_negative) | ((0x01010100 - codes) & is_negative);
}

template <class B> struct Each {
    static DEVICE u32 apply(u32 codes, const u8* chunk, int fixed) {
        const u32 eight = B::read(chunk, fixed);
        return with_signs(codes, fixed % 8 == 0 ? (eight & 0x0f) * SPREAD_LOW : (eight & 0xf0) * SPREAD_HIGH);
    }
};
template <class B> struct EvenParity {
    static DEVICE u32 apply(u32 codes, const u8* chunk, int fixed) {
        const u32 seven = B::read(chunk, fixed);
        return with_signs(codes, fixed % 8 == 0 ? seven * SPREAD_LOW : seven * SPREAD_HIGH + (__popc(seven) << 31));
    }
};
template <class B> struct Offset {
    static DEVICE u32 apply(u32 codes, const u8* chunk, int fixed) {
        return codes + 0x01010101 - B::read(chunk, fixed) * 0x02020202;
    }
};

// An E4M3 float has the exponent and mantissa of an f16 that is 2⁸ times smaller.
DEVICE f32 from_e4m3(u32 byte) { return widen(f16{(u16)((byte & 0x80) << 8 | (byte & 0x7f) << 7)}) * 256.0f; }

// Codes that are floats: `four` gives them as they are.
template <class F> struct E4M3 : F {};

template <class F> struct UE4M3 {
    static DEVICE f32 read(const u8* chunk, int fixed) {
        const u32 bits = F::read(chunk, fixed);
        return bits == 0x7f ? 0.0f : from_e4m3(bits);
    }
};

// Two neighbouring codes, each in the low byte of 16 bits whose high byte is `above`.
template <class Codes> DEVICE u32 two_codes(Codes, const u8* chunk, int fixed, u32 above) {
    return __byte_perm(Codes::four(chunk, fixed / 4 * 4), above, fixed % 4 == 0 ? 0x4140 : 0x4342);
}
template <class F, bool STARTS_NEGATIVE, u32 A, u32 B, u32 C, u32 D>
DEVICE u32 two_codes(Codebook<F, STARTS_NEGATIVE, A, B, C, D> codes, const u8* chunk, int fixed, u32 above) {
    const int first = F::Low::nibble(fixed) % 4, second = first + F::Low::STRIDE / 4;
    return __byte_perm(codes.looked_up(chunk, fixed), above, 0x4040 | second << 8 | first);
}

// The codes of a ZeroPoint, each left at its place in its byte.
template <class Low> struct InPlace {
    static DEVICE u32 four(const u8* chunk, int fixed) { return Low::template four<true>(chunk, fixed); }
};

// The chunk of one line in each of its planes: the blocks, and any external scales and biases.
struct Line {
    const u8* planes[PLANES];
    // The numbers from the start of this lane's first run to the end of the line.
    int left;
};

struct E8M0 { u8 exponent; };
DEVICE f32 widen(E8M0 x) { return __uint_as_float(x.exponent == 0 ? 1 << 22 : x.exponent << 23); }

// The factors of a term.
template <class B, class Float, int BYTE> struct InBlock {
    static DEVICE f32 read(const Line& line, int fixed) {
        return widen(*(const Float*)(line.planes[0] + B::number(fixed) * B::BYTES + BYTE));
    }
};
template <class B, int BIT, int WIDTH, int STRIDE> struct SplitHalf {
    static DEVICE f32 read(const Line& line, int fixed) {
        const u8* block = line.planes[0] + B::number(fixed) * B::BYTES;
        u32 bits = 0;
        EACH(16 / WIDTH, 1)
            bits |= (block[(BIT + i * STRIDE) / 8] >> (BIT + i * STRIDE) % 8 & (1 << WIDTH) - 1) << i * WIDTH;
        return widen(f16{(u16)bits});
    }
};
template <class B, class Float, int PLANE, bool PER_BLOCK> struct External {
    static DEVICE f32 read(const Line& line, int fixed) {
        return widen(((const Float*)line.planes[PLANE])[PER_BLOCK ? B::number(fixed) : 0]);
    }
};

struct NoMultiplier {
    static DEVICE f32 read(const u8*, int) { return 1.0f; }
};
struct NoBias {};

// A scale or a bias: factor · multiplier / DIVISOR. It is 0 past the end of the line, where a stage may hold anything.
template <class Factor, class Multiplier, int DIVISOR> struct Term {
    static DEVICE f32 read(const Line& line, int fixed) {
        const f32 term = Factor::read(line, fixed) * (1.0f / DIVISOR) * Multiplier::read(line.planes[0], fixed);
        return DEPTH % (2 * STEP) == 0 || fixed < line.left ? term : 0.0f;
    }
};
