// The arithmetic of the IR: `Name::of` for each of its operations, `cast` and `bitcast`.

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T> constexpr bool is_float = is_half<T> || same<T, f32> || same<T, f64>;
template <class T> constexpr bool is_signed = same<T, i8> || same<T, i16> || same<T, i32> || same<T, i64>;

// The unsigned type in which arithmetic on an integer of this size wraps.
template <int BYTES> struct Wrapping { typedef u32 Type; };
template <> struct Wrapping<8> { typedef u64 Type; };
template <class T> DEVICE auto wrapping(T x) {
    if constexpr (is_float<T>) return x;
    else return (typename Wrapping<sizeof(T)>::Type)x;
}

// The first bytes of a value as another type.
template <class To, class From> DEVICE To bitcast(From x) {
    To y;
    memcpy(&y, &x, sizeof(To));
    return y;
}

template <class To, class From> DEVICE To saturate(From x) {
    if (x != x) return 0;
    if constexpr (same<To, i64>) return __double2ll_rz(x);
    else if constexpr (same<To, u64>) return __double2ull_rz(x);
    else if constexpr (same<To, u32>) return same<From, f32> ? __float2uint_rz(x) : __double2uint_rz(x);
    else {
        const i32 whole = same<From, f32> ? __float2int_rz(x) : __double2int_rz(x);
        constexpr i32 highest = (1ll << (8 * sizeof(To) - is_signed<To>)) - 1;
        return min(max(whole, is_signed<To> ? -highest - 1 : 0), highest);
    }
}

template <class To, class From> DEVICE To cast(From x) {
    if constexpr (is_half<From>) return cast<To>(widen(x));
    else if constexpr (is_half<To>) return narrow<To>((f32)x);
    else if constexpr (is_float<From> && !is_float<To> && !same<To, bool>) return saturate<To>(x);
    else return (To)x;
}

#define OPERATION(Name, parameters, widened, ...) \
    struct Name { \
        template <class T> static DEVICE T of parameters { \
            if constexpr (is_half<T>) return narrow<T>(of widened); \
            else { __VA_ARGS__; } \
        } \
    };
#define UNARY(Name, ...) OPERATION(Name, (T x), (widen(x)), __VA_ARGS__)
#define BINARY(Name, ...) OPERATION(Name, (T a, T b), (widen(a), widen(b)), __VA_ARGS__)
#define COMPARISON(Name, sign) \
    struct Name { \
        template <class T> static DEVICE bool of(T a, T b) { \
            if constexpr (is_half<T>) return widen(a) sign widen(b); \
            else return a sign b; \
        } \
    };

UNARY(Neg, return -wrapping(x))
UNARY(Abs, if constexpr (is_float<T>) return fabs(x); else return x > 0 || !is_signed<T> ? x : Neg::of(x))
UNARY(Not, if constexpr (same<T, bool>) return !x; else return ~x)
UNARY(Floor, return floor(x))
UNARY(Ceil, return ceil(x))
UNARY(Round, return rint(x))
UNARY(Sqrt, return sqrt(x))
UNARY(Rsqrt, return rsqrt(x))
UNARY(Exp, return exp(x))
UNARY(Expm1, return expm1(x))
UNARY(Log, return log(x))
UNARY(Log1p, return log1p(x))
UNARY(Sin, return sin(x))
UNARY(Cos, return cos(x))
UNARY(Tanh, return tanh(x))
UNARY(Sigmoid, return (T)1 / ((T)1 + exp(-x)))
UNARY(Erf, return erf(x))

template <class T> DEVICE T floor_quotient(T a, T b) {
    if (b == 0) return 0;
    if constexpr (is_signed<T>) return b == -1 ? Neg::of(a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
    else return a / b;
}

template <class T> DEVICE T floor_remainder(T a, T b) {
    if constexpr (is_float<T>) {
        const T truncated = fmod(a, b);
        return truncated == 0 ? copysign((T)0, b) : (truncated < 0) != (b < 0) ? truncated + b : truncated;
    } else {
        return b == 0 ? 0 : wrapping(a) - wrapping(floor_quotient(a, b)) * wrapping(b);
    }
}

template <class T> DEVICE T integer_power(T a, T b) {
    if constexpr (is_signed<T>) {
        if (b < 0) return a != 1 && a != -1 ? 0 : b & 1 ? a : 1;
    }
    auto power = wrapping((T)1), base = wrapping(a);
    for (auto bits = wrapping(b); bits != 0; bits >>= 1, base *= base) power *= bits & 1 ? base : 1;
    return power;
}

// The smaller or the larger of two values; NaN if either is.
template <bool LARGER, class T> DEVICE T extreme(T a, T b) {
    if constexpr (same<T, f32> && ARCH >= 80) {
        if constexpr (LARGER) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
        else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
        return a;
    } else if constexpr (is_float<T>) {
        return a != a || b != b ? a + b : LARGER ? fmax(a, b) : fmin(a, b);
    } else {
        return (a < b) == LARGER ? b : a;
    }
}

template <class T> DEVICE bool shifts_within(T by) { return wrapping(by) < 8 * sizeof(T); }

BINARY(Add, return wrapping(a) + wrapping(b))
BINARY(Sub, return wrapping(a) - wrapping(b))
BINARY(Mul, return wrapping(a) * wrapping(b))
BINARY(Div, if constexpr (is_float<T>) return a / b; else return floor_quotient(a, b))
BINARY(Rem, return floor_remainder(a, b))
BINARY(Pow, if constexpr (is_float<T>) return pow(a, b); else return integer_power(a, b))
BINARY(Atan2, return atan2(a, b))
BINARY(Min, return extreme<false>(a, b))
BINARY(Max, return extreme<true>(a, b))
BINARY(And, return a & b)
BINARY(Or, return a | b)
BINARY(Xor, return a ^ b)
BINARY(Shl, return shifts_within(b) ? wrapping(a) << b : 0)
BINARY(Shr, return shifts_within(b) ? a >> b : is_signed<T> ? a >> (8 * sizeof(T) - 1) : 0)
COMPARISON(Eq, ==)
COMPARISON(Ne, !=)
COMPARISON(Lt, <)
COMPARISON(Le, <=)

// The value that another lane of the warp holds, for any type.
template <class T> DEVICE T shuffle(T x, int lane) {
    u32 words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &x, sizeof(T));
    UNROLL for (u32& word : words) word = __shfl_sync(ALL_LANES, word, lane);
    memcpy(&x, words, sizeof(T));
    return x;
}
