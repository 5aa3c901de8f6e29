//! Vectors for x86 processors with AVX2, FMA and F16C.

use std::arch::x86_64::*;

use super::bytes::{ByteDot, Codes, Fields, UNIT};
use super::macros::{intrinsics, operators};
use super::vector::Vector;

/// Eight lanes.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256);

/// Whether the processor has everything that [`Avx2`] uses.
pub(crate) fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

operators!([] Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!([] Avx2: BitAnd bitand _mm256_and_ps, BitOr bitor _mm256_or_ps, BitXor bitxor _mm256_xor_ps);

impl Avx2 {
    intrinsics! {
        fn integers(self) -> __m256i = _mm256_castps_si256(self.0);
        fn from_integers(lanes: __m256i) -> Self = Self(_mm256_castsi256_ps(lanes));
        fn halves(self) -> __m128i = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0);
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type Mask = __m256;

    #[inline(always)]
    fn with_features<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: this type is only used where `is_available` holds.
        unsafe { enabled(work) }
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> Self = Self(_mm256_loadu_ps(from));
        unsafe fn load_bf16(from: *const u16) -> Self =
            Self::from_integers(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))).shift_left(16);
        unsafe fn load_f16(from: *const u16) -> Self = Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())));
        unsafe fn load_u8(from: *const u8) -> Self =
            Self::from_integers(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))).convert_bits();
        unsafe fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self.0);
        unsafe fn store_upper(self, to: *mut u16) = {
            let upper = self.shift_right(16).integers();
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(upper), _mm256_extracti128_si256::<1>(upper));
            _mm_storeu_si128(to.cast(), packed)
        };
        unsafe fn store_f16(self, to: *mut u16) = _mm_storeu_si128(to.cast(), self.halves());
    }

    intrinsics! {
        fn splat(value: f32) -> Self = Self(_mm256_set1_ps(value));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm256_fmadd_ps(self.0, factor.0, addend.0));
        fn sqrt(self) -> Self = Self(_mm256_sqrt_ps(self.0));
        fn floor(self) -> Self = Self(_mm256_floor_ps(self.0));
        fn ceil(self) -> Self = Self(_mm256_ceil_ps(self.0));
        fn round(self) -> Self = Self(_mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0));
        fn round_f16(self) -> Self = Self(_mm256_cvtph_ps(self.halves()));
        fn at_least(self, bound: Self) -> Self = Self(_mm256_max_ps(bound.0, self.0));
        fn at_most(self, bound: Self) -> Self = Self(_mm256_min_ps(bound.0, self.0));

        fn eq(self, other: Self) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0);
        fn lt(self, other: Self) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0);
        fn le(self, other: Self) -> __m256 = _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0);
        fn select(mask: __m256, yes: Self, no: Self) -> Self = Self(_mm256_blendv_ps(no.0, yes.0, mask));
        fn all(mask: __m256) -> bool = _mm256_movemask_ps(mask) == 0xff;

        fn add_bits(self, other: Self) -> Self = Self::from_integers(_mm256_add_epi32(self.integers(), other.integers()));
        fn shift_left(self, count: i32) -> Self =
            Self::from_integers(_mm256_sllv_epi32(self.integers(), _mm256_set1_epi32(count)));
        fn shift_right(self, count: i32) -> Self =
            Self::from_integers(_mm256_srlv_epi32(self.integers(), _mm256_set1_epi32(count)));
        fn convert_bits(self) -> Self = Self(_mm256_cvtepi32_ps(self.integers()));

        fn zip(self, other: Self) -> [Self; 2] = {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            [Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high))]
        };
        fn fold_to_four(self) -> [f32; 4] =
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0)));
    }
}

/// Partial sums have 16 bits, unless the codes are whole bytes: two of their products could overflow that.
impl ByteDot for Avx2 {
    type Codes = __m256i;
    const SIGNED: bool = true;
    const NARROW_SUMS: bool = true;

    #[inline(always)]
    fn with_dot_features<R>(work: impl FnOnce() -> R) -> R {
        <Avx2 as Vector>::with_features(work)
    }

    #[inline(always)]
    fn from_units(unit: impl Fn(usize) -> __m256i, number: usize) -> Self {
        Self::from_integers(unit(number))
    }

    intrinsics! {
        fn add_products(self, codes: Self, input: Self, bits: usize) -> Self = if bits < 8 {
            Self::from_integers(_mm256_add_epi16(self.integers(), _mm256_maddubs_epi16(codes.integers(), input.integers())))
        } else {
            let signed = codes.integers();
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(signed), _mm256_sign_epi8(input.integers(), signed));
            self.add_bits(Self::from_integers(add_pairs(pairs)))
        };
    }

    intrinsics! {
        unsafe fn broadcast_groups(groups: *const f32, shift: u32) -> Self = match shift {
            4 => {
                let four = Self(_mm256_loadu2_m128(groups, groups)).barrier();
                Self(_mm256_permutevar_ps(four.0, _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1)))
            }
            _ => Self::splat(*groups),
        };
    }

    intrinsics! {
        fn barrier(self) -> Self = Self(barrier(self.0));
    }

    #[inline(always)]
    fn widen_sums(self, bits: usize) -> Self {
        if bits < 8 { Self::from_integers(add_pairs(self.integers())) } else { self }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn barrier(mut vector: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

intrinsics! {
    fn add_pairs(halves: __m256i) -> __m256i = _mm256_madd_epi16(halves, _mm256_set1_epi16(1));
}

impl Codes for __m256i {
    #[inline(always)]
    fn with_features<R>(work: impl FnOnce() -> R) -> R {
        <Avx2 as Vector>::with_features(work)
    }

    intrinsics! {
        unsafe fn from_layers(from: [*const u8; 2], shifts: [usize; 2], width: usize) -> Self = {
            let shifts = _mm256_setr_m128i(_mm_set1_epi32(shifts[0] as i32), _mm_set1_epi32(shifts[1] as i32));
            let shifted = _mm256_srlv_epi32(_mm256_loadu2_m128i(from[1].cast(), from[0].cast()), shifts);
            _mm256_and_si256(shifted, _mm256_set1_epi8((u8::MAX >> (8 - width)) as i8))
        };
        unsafe fn from_nibbles(from: *const u8) -> Self = {
            let bytes = _mm256_cvtepu8_epi16(_mm_loadu_si128(from.cast()));
            _mm256_and_si256(_mm256_or_si256(bytes, _mm256_slli_epi16::<4>(bytes)), _mm256_set1_epi8(15))
        };
        unsafe fn from_fields(from: *const u8, fields: Fields) -> Self = {
            let [bytes, masks, multipliers, shifts]: [Self; 4] =
                bytemuck::cast([fields.bytes, fields.masks, fields.multipliers, fields.shifts]);
            let window = Avx2::from_integers(_mm256_loadu2_m128i(from.cast(), from.cast())).barrier().integers();
            let parts = _mm256_and_si256(_mm256_shuffle_epi8(window, bytes), masks);
            _mm256_srlv_epi32(_mm256_maddubs_epi16(parts, multipliers), shifts)
        };
    }

    intrinsics! {
        fn from_bits(bits: u32) -> Self = {
            const ONES: i64 = 0x0101_0101_0101_0101;
            let bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(bits as i32), _mm256_setr_epi64x(0, ONES, 2 * ONES, 3 * ONES));
            let own = _mm256_and_si256(bytes, _mm256_set1_epi64x(0x8040_2010_0804_0201u64 as i64));
            _mm256_min_epu8(own, _mm256_set1_epi8(1))
        };
        fn from_words(words: [u64; 4]) -> Self = std::mem::transmute::<[u64; 4], Self>(words);
        fn with_high_bits(self, high: Self, width: usize) -> Self =
            _mm256_or_si256(self, _mm256_sllv_epi32(high, _mm256_set1_epi32(width as i32)));
        fn flip_top_bit(self) -> Self = _mm256_xor_si256(self, _mm256_set1_epi8(i8::MIN));
        fn lookup(self, codebook: &[i8; 16]) -> Self =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(codebook.as_ptr().cast())), self);
        fn to_bytes(self) -> [u8; UNIT] = std::mem::transmute::<Self, [u8; UNIT]>(self);
        fn dequantize(self, zero: i32, factor: u16) -> [f32; 8] = {
            let integers = _mm256_sub_epi32(_mm256_and_si256(self, _mm256_set1_epi32(0xff)), _mm256_set1_epi32(zero));
            bytemuck::cast(_mm256_mul_ps(_mm256_cvtepi32_ps(integers), _mm256_cvtph_ps(_mm_set1_epi16(factor as i16))))
        };
        fn max_abs(floats: &[f32; UNIT]) -> f32 = {
            let ([a, b, c, d], magnitude) = (bytemuck::cast::<_, [Self; 4]>(*floats), _mm256_set1_epi32(i32::MAX));
            let eight = _mm256_max_epi32(
                _mm256_max_epi32(_mm256_and_si256(a, magnitude), _mm256_and_si256(b, magnitude)),
                _mm256_max_epi32(_mm256_and_si256(c, magnitude), _mm256_and_si256(d, magnitude)),
            );
            let four = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
            let two = _mm_max_epi32(four, _mm_unpackhi_epi64(four, four));
            _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(two, _mm_srli_epi64::<32>(two))))
        };
        fn quantize(floats: &[f32; UNIT], factor: f32) -> (Self, [i32; 2]) = {
            let ([a, b, c, d], factor) = (bytemuck::cast::<_, [__m256; 4]>(*floats), _mm256_set1_ps(factor));
            let shuffled = _mm256_packs_epi16(
                _mm256_packs_epi32(_mm256_cvtps_epi32(_mm256_mul_ps(a, factor)), _mm256_cvtps_epi32(_mm256_mul_ps(b, factor))),
                _mm256_packs_epi32(_mm256_cvtps_epi32(_mm256_mul_ps(c, factor)), _mm256_cvtps_epi32(_mm256_mul_ps(d, factor))),
            );
            let bytes = _mm256_permutevar8x32_epi32(shuffled, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            let quarters = _mm256_sad_epu8(bytes.flip_top_bit(), _mm256_setzero_si256());
            let halves = _mm256_add_epi32(quarters, _mm256_unpackhi_epi64(quarters, quarters));
            let sums: [i32; 8] = bytemuck::cast(_mm256_sub_epi32(halves, _mm256_set1_epi32(128 * 16)));
            (bytes, [sums[0], sums[4]])
        };
        fn convert_f16(bits: [u16; 4]) -> [f32; 4] = {
            let [a, b, c, d] = bits;
            bytemuck::cast(_mm_cvtph_ps(_mm_setr_epi16(a as i16, b as i16, c as i16, d as i16, 0, 0, 0, 0)))
        };
    }
}
