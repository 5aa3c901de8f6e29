// Decoders of packed weights, put together from a format's description. A thread takes a run of 16 numbers of a row.
//
// Codes are never converted to floats. Masked out of the low 24 bits of a word, a code already is one: a subnormal
// that stands for code · 2^(place - 149). The inputs are scaled to make up for that, so they must lie below 2^47.

constexpr int RUN = 16;
constexpr int INPUT_EXPONENT = 80;

DEVICE f32 two_to(int exponent) { return __int_as_float((127 + exponent) << 23); }

// A row of a matrix, its scales and biases if they lie beside it, and the number of its format.
struct Source {
    const u8 *words, *beside[2];
    int format;
};

// BYTES bytes from an address that is a multiple of ALIGNMENT, and a word of zeros after them.
template <int BYTES, int ALIGNMENT> struct Bytes {
    u32 words[(BYTES + 3) / 4 + 1] = {};

    DEVICE void load(const u8* from) {
        if constexpr (ALIGNMENT == 2 && BYTES == 16) {
            const u32 skipped = (u64)from & 2, *aligned = (const u32*)(from - skipped);
            EACH(5, 1) words[i] = aligned[i < 4 ? i : 3 + skipped / 2];
            EACH(4, 1) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * skipped);
        } else {
            typename Word<ALIGNMENT>::Type pieces[BYTES / ALIGNMENT];
            EACH(BYTES / ALIGNMENT, 1) pieces[i] = ((const typename Word<ALIGNMENT>::Type*)from)[i];
            memcpy(words, pieces, BYTES);
        }
    }

    DEVICE u32 from_bit(int bit) const { return __funnelshift_r(words[bit / 32], words[bit / 32 + 1], bit % 32); }
};

// WIDTH bits of each integer of a sequence that three nested loops walk through.
template <int WIDTH_, int START, int OUTER_STRIDE, int MIDDLE, int MIDDLE_STRIDE, int INNER, int STRIDE_, int ALIGNMENT>
struct Bits {
    static constexpr int WIDTH = WIDTH_, STRIDE = STRIDE_;
    static constexpr u32 MASK = (1 << WIDTH) - 1;
    typedef Bytes<RUN * STRIDE / 8, ALIGNMENT> Run;

    static DEVICE u32 position(u32 index) {
        return START + index / INNER / MIDDLE * OUTER_STRIDE + index / INNER % MIDDLE * MIDDLE_STRIDE +
               index % INNER * STRIDE;
    }

    static DEVICE u32 read(const u8* block, u32 index) {
        return block[position(index) / 8] >> position(index) % 8 & MASK;
    }

    // Integers 4 · word to 4 · word + 3 of the run that starts at `index`, one in each byte.
    static DEVICE u32 four(const Run& run, u32 index, int word) {
        static_assert(STRIDE == 8 || STRIDE == 1);
        if constexpr (STRIDE == 1) return (run.from_bit(4 * word) & 15) * 0x00204081 & 0x01010101;
        else return run.words[word] >> position(index) % 8 & MASK * 0x01010101;
    }
};

// What a field without high bits has in their place.
struct NoBits {
    static constexpr int WIDTH = 0;
    struct Run {
        DEVICE void load(const u8*) {}
    };
    static DEVICE u32 position(u32) { return 0; }
    static DEVICE u32 read(const u8*, u32) { return 0; }
    static DEVICE u32 four(const Run&, u32, int) { return 0; }
};

// What bits mean. `shifted` turns the bits in each byte into the integer plus ZERO.
template <int ZERO_> struct Less {
    static constexpr int ZERO = ZERO_;
    static DEVICE u32 shifted(u32 bytes) { return bytes; }
};
template <int WIDTH> struct Signed {
    static constexpr int ZERO = 1 << (WIDTH - 1);
    static DEVICE u32 shifted(u32 bytes) { return bytes ^ ZERO * 0x01010101u; }
};
template <u32 A, u32 B, u32 C, u32 D> struct Book {
    static constexpr int ZERO = 128;
    static DEVICE u32 shifted(u32 bytes) {
        const u32 entries = __byte_perm(bytes | bytes >> 4, 0, 0x4420), within = entries & 0x7777;
        return __byte_perm(__byte_perm(A, B, within), __byte_perm(C, D, within), 0x3210 | (entries & 0x8888) >> 1);
    }
};

template <class Low, class High, class Meaning> struct Field {
    static constexpr int ZERO = Meaning::ZERO, STRIDE = Low::STRIDE;
    static constexpr u32 MASK = STRIDE == 8 ? 0xff : Low::MASK;
    // The integers of a run that one shift brings into the low 24 bits.
    static constexpr int TOGETHER = 24 / STRIDE;

    struct Run {
        typename Low::Run low;
        typename High::Run high;
    };

    static DEVICE f32 read(const u8* block, u32 index) {
        const u32 bits = High::read(block, index) << Low::WIDTH | Low::read(block, index);
        return (i32)(Meaning::shifted(bits) & 0xff) - ZERO;
    }

    static DEVICE void load(Run& run, const u8* block, u32 index) {
        run.low.load(block + Low::position(index) / 8);
        run.high.load(block + High::position(index) / 8);
    }

    static DEVICE int place(int n) { return n % TOGETHER * STRIDE; }

    // Each integer plus ZERO, times 2^(place - 149).
    static DEVICE void decode(Run run, u32 index, f32 (&codes)[RUN]) {
        if constexpr (STRIDE == 8) {
            EACH(4, 1) {
                const u32 bits = High::four(run.high, index, i) << Low::WIDTH | Low::four(run.low, index, i);
                run.low.words[i] = Meaning::shifted(bits);
            }
        }
        EACH(RUN, 1) codes[i] = __uint_as_float(run.low.from_bit(i * STRIDE - place(i)) & MASK << place(i));
    }
};

// The factors of a term, and what stands for a multiplier or a term that is not there.
template <int BYTE> struct InBlock {
    static DEVICE f32 read(const Source&, const u8* block, u32) { return widen(*(const f16*)(block + BYTE)); }
};
template <class Float, int WHICH> struct Beside {
    static DEVICE f32 read(const Source& row, const u8*, u32 block) {
        return widen(((const Float*)row.beside[WHICH])[block]);
    }
};
template <int VALUE> struct Always {
    template <class... Unused> static DEVICE f32 read(Unused...) { return VALUE; }
};

template <class Factor, class Multiplier, int SIGN> struct Term {
    static DEVICE f32 read(const Source& row, const u8* block, u32 number, u32 group) {
        return SIGN * (Factor::read(row, block, number) * Multiplier::read(block, group));
    }
};

// The inputs that meet a run, as a format wants them, and their sum.
struct Inputs {
    f32 at[RUN], sum;
};

template <int VALUES, int BYTES, int GROUP, class Codes, class Scale, class Bias, int BESIDE_BYTES, int TOGETHER_>
struct Packed {
    static constexpr int TOGETHER = TOGETHER_;

    struct Run {
        typename Codes::Run codes;
        f32 scale, bias;
    };

    static DEVICE void prefetch_row(const Source& row, u32 depth) {
        prefetch(row.words, depth / VALUES * BYTES);
        if (BESIDE_BYTES > 0) EACH(2, 1) prefetch(row.beside[i], depth / VALUES * BESIDE_BYTES);
    }

    static DEVICE f32 scaled(f32 input, int n) { return input * two_to(INPUT_EXPONENT - Codes::place(n)); }

    // The run that starts at the number `first` of a row.
    static DEVICE Run load(const Source& row, u32 first) {
        const u32 number = first / VALUES, group = first % VALUES / GROUP;
        const u8* block = row.words + number * BYTES;
        __builtin_assume(__isGlobal(block));
        Run run = {{}, Scale::read(row, block, number, group), Bias::read(row, block, number, group)};
        Codes::load(run.codes, block, first % VALUES);
        return run;
    }

    static DEVICE f32 dot(const Run& run, u32 first, const Inputs& inputs) {
        f32 codes[RUN], sum = 0;
        Codes::decode(run.codes, first % VALUES, codes);
        EACH(RUN, 1) sum = fmaf(codes[i], inputs.at[i], sum);
        sum = fmaf(sum, two_to(149 - INPUT_EXPONENT), -Codes::ZERO * inputs.sum);
        return fmaf(run.scale, sum, run.bias * inputs.sum);
    }
};

// Weights that are not packed, in a matvec whose others are.
template <int ALIGNMENT> struct Dense {
    static constexpr int TOGETHER = 2;
    typedef Bytes<RUN * sizeof(T), ALIGNMENT> Run;

    static DEVICE void prefetch_row(const Source& row, u32 depth) { prefetch(row.words, depth * sizeof(T)); }
    static DEVICE f32 scaled(f32 input, int) { return input; }

    static DEVICE Run load(const Source& row, u32 first) {
        Run run;
        run.load(row.words + first * sizeof(T));
        return run;
    }

    static DEVICE f32 dot(const Run& run, u32, const Inputs& inputs) {
        const auto weights = bitcast<Pack<T, RUN>>(run);
        f32 sum = 0;
        EACH(RUN, 1) sum = fmaf(widen(weights.at[i]), inputs.at[i], sum);
        return sum;
    }
};

template <class Format> DEVICE Inputs prepare(const T (&given)[RUN], bool live) {
    Inputs inputs = {};
    EACH(RUN, 1) {
        const f32 input = live ? widen(given[i]) : 0.0f;
        inputs.at[i] = Format::scaled(input, i);
        inputs.sum += input;
    }
    return inputs;
}

// Adds each of N values over the warp. Lane l gets the sum of value l · N / 32.
template <int N> DEVICE f32 sum_each(f32 (&values)[N]) {
    UNROLL for (int left = N / 2, step = 16; left > 0; left /= 2, step /= 2) {
        const bool upper = threadIdx.x & step;
        EACH(left, 1) {
            const f32 kept = upper ? values[left + i] : values[i], given = upper ? values[i] : values[left + i];
            values[i] = kept + __shfl_xor_sync(ALL_LANES, given, step);
        }
    }
    return lanes_sum<32 / N>(values[0]);
}
