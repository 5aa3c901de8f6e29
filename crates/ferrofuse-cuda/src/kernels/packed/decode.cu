// Dequantises 16 consecutive weights of a line to floats, or to pairs of the half type T for the tensor cores.
//
// No integer-to-float conversion is used. A byte b already is the subnormal bf16 b · 2⁻¹³³, and below the bits 0x64 it
// is the f16 1024 + b. One packed multiply-add then applies the scale and the bias. In bf16 the weights come out times
// 2⁻⁵³, which keeps the multiplier finite for any scale below 2⁴⁷; UNIT undoes that in the sums.

constexpr int HALF_RUN = RUN / 2;
constexpr bool IS_BF16 = same<T, bf16>;

DEVICE f32 two_to(int exponent) { return __int_as_float((127 + exponent) << 23); }

#if TENSOR_CORES
DEVICE u32 both(f32 x) { return narrow2<T>(x, x); }

DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
    asm("fma.rn." NAME_OF(T) "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
#endif

template <class Codes> constexpr bool is_e4m3 = false;
template <class F> constexpr bool is_e4m3<E4M3<F>> = true;

// GROUP numbers share a scale and a bias.
template <class Codes, int GROUP_, class Scale, class Bias> struct Packed {
    static constexpr int GROUP = GROUP_;
    static constexpr bool HAS_BIAS = !same<Bias, NoBias>, HAS_INTEGERS = !is_e4m3<Codes>;
    static constexpr f32 UNIT = TENSOR_CORES && IS_BF16 ? 0x1p53f : 1.0f;

    // Whether `codes` leaves them at their place in their bytes, which it can if that is the same throughout a group.
    static constexpr bool stays_in_place() {
        if constexpr (Codes::CAN_STAY_IN_PLACE) return GROUP < RUN || Codes::Low::distance(HALF_RUN) % 8 == 0;
        return false;
    }

    // Four neighbouring codes as unsigned bytes.
    static DEVICE u32 codes(const Line& line, int fixed) {
        if constexpr (stays_in_place()) return InPlace<typename Codes::Low>::four(line.planes[0], fixed);
        else return Codes::four(line.planes[0], fixed);
    }

    // How those bytes give the weights of a group.
    struct Scaling {
        f32 scale, offset;

        DEVICE Scaling(const Line& line, int fixed) : scale(Scale::read(line, fixed)), offset(-Codes::ZERO * scale) {
            if constexpr (HAS_BIAS)
                offset = Codes::ZERO == 0 ? Bias::read(line, fixed) : offset + Bias::read(line, fixed);
            if constexpr (stays_in_place()) scale *= two_to(-Codes::Low::place(fixed));
        }

        // Adds the dot product of the weights with some inputs, given `sum`, that of the raw bytes with the inputs, and
        // `total`, the sum of the inputs.
        DEVICE void add(f32& to, f32 sum, f32 total) const {
            to = fmaf(scale, sum, to);
            if (HAS_BIAS || Codes::ZERO != 0) to = fmaf(offset, total, to);
        }
    };

    static DEVICE void decode(const Line& line, int fixed, f32 (&numbers)[HALF_RUN]) {
        const f32 scale = Scale::read(line, fixed);
        EACH(HALF_RUN, 1) {
            const u32 byte = two_codes(Codes{}, line.planes[0], fixed + i / 2 * 2, 0) >> i % 2 * 16 & 0xff;
            if constexpr (is_e4m3<Codes>) numbers[i] = scale * from_e4m3(byte);
            else numbers[i] = scale * ((i32)byte - Codes::ZERO);
            if constexpr (HAS_BIAS) numbers[i] += Bias::read(line, fixed);
        }
    }

#if TENSOR_CORES
    static DEVICE void decode(const Line& line, int fixed, u32 (&pairs)[HALF_RUN / 2]) {
        if constexpr (is_e4m3<Codes>) decode_floats(line, fixed, pairs);
        else decode_integers(line, fixed, pairs);
    }

    // An E4M3's sign, exponent and mantissa, moved to their places in T, are its value times 2⁻¹²⁰ or 2⁻⁸.
    static DEVICE void decode_floats(const Line& line, int fixed, u32 (&pairs)[HALF_RUN / 2]) {
        const u32 scale = both(Scale::read(line, fixed) * two_to(IS_BF16 ? 120 - 53 : 8));
        EACH(HALF_RUN / 4, 2) {
            const u32 extended = permute(Codes::four(line.planes[0], fixed + 4 * i), 0, e == 0 ? 0x9180 : 0xb3a2);
            const u32 codes = IS_BF16 ? extended << 4 & 0x87f087f0 : extended << 7 & 0xbf80bf80;
            pairs[2 * i + e] = multiply_add(codes, scale, 0x80008000);
        }
    }

    static DEVICE void decode_integers(const Line& line, int fixed, u32 (&pairs)[HALF_RUN / 2]) {
        constexpr bool IN_PLACE = IS_BF16 && Codes::CAN_STAY_IN_PLACE;
        // With a bias, codes count from their centre, so that rounding the two terms costs no more than the result's
        // own.
        constexpr int ORIGIN = HAS_BIAS ? Codes::CENTRE : Codes::ZERO;
        // The product of the scale with a power of two is exact, so it can stand in for a subtraction.
        constexpr bool SUBTRACTS = HAS_BIAS || !IS_BF16 || lowest_bit(ORIGIN) != ORIGIN;

        const f32 scale = Scale::read(line, fixed);
        f32 bias = SUBTRACTS ? 0.0f : -ORIGIN * scale;
        if constexpr (HAS_BIAS) bias = fmaf(scale, ORIGIN - Codes::ZERO, Bias::read(line, fixed));
        u32 place = 0;
        if constexpr (IN_PLACE) place = Codes::Low::place(fixed);
        const u32 scales = both(IS_BF16 ? scale * two_to(133 - 53 - place) : scale),
                  biases = both(bias * (1.0f / UNIT));
        const u32 above = IS_BF16 ? 0 : 0x64, minus_origin = (0x8000 | above << 8 | ORIGIN << place) * 0x00010001;

        EACH(HALF_RUN / 2, 1) {
            u32 codes;
            if constexpr (IN_PLACE)
                codes = two_codes(InPlace<typename Codes::Low>{}, line.planes[0], fixed + 2 * i, above);
            else codes = two_codes(Codes{}, line.planes[0], fixed + 2 * i, above);
            if (SUBTRACTS) codes = multiply_add(codes, IS_BF16 ? 0x3f803f80 : 0x3c003c00, minus_origin);
            pairs[i] = multiply_add(codes, scales, biases);
        }
    }
#endif
};

// Weights that are not packed. A chunk of them starts at a multiple of ALIGNMENT.
template <int ALIGNMENT> struct Dense {
    static constexpr bool HAS_INTEGERS = false;
    static constexpr f32 UNIT = 1.0f;

    template <int N> static DEVICE void decode(const Line& line, int fixed, u32 (&words)[N]) {
        EACH(N, 1)
            words[i] = word_at<ALIGNMENT>(line.planes[0] + RUN * sizeof(T) * quad_lane(), fixed * sizeof(T) + 4 * i);
    }

    static DEVICE void decode(const Line& line, int fixed, f32 (&numbers)[HALF_RUN]) {
        Pack<u32, HALF_RUN * sizeof(T) / 4> words;
        decode(line, fixed, words.at);
        EACH(HALF_RUN, 1) numbers[i] = widen(bitcast<Pack<T, HALF_RUN>>(words).at[i]);
    }
};
