//! Vectors for x86 processors with AVX-512.

use std::arch::x86_64::*;

use super::bytes::ByteDot;
use super::macros::{intrinsics, operators};
use super::vector::Vector;

/// Sixteen lanes. With `BF16_DOT`, products take two `bf16` in each lane.
#[derive(Clone, Copy)]
pub(crate) struct Avx512<const BF16_DOT: bool>(__m512);

/// Whether the processor has everything that `Avx512<false>` uses.
pub(crate) fn is_available() -> bool {
    super::avx2::is_available()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

/// Whether the processor has everything that `Avx512<true>` uses.
pub(crate) fn has_bf16_dot() -> bool {
    is_available() && is_x86_feature_detected!("avx512bf16")
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn enabled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn enabled_with_bf16_dot<R>(work: impl FnOnce() -> R) -> R {
    work()
}

operators!([const BF16_DOT: bool] Avx512<BF16_DOT>:
    Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps,
    BitAnd bitand _mm512_and_ps, BitOr bitor _mm512_or_ps, BitXor bitxor _mm512_xor_ps);

impl<const BF16_DOT: bool> Avx512<BF16_DOT> {
    intrinsics! {
        fn integers(self) -> __m512i = _mm512_castps_si512(self.0);
        fn from_integers(lanes: __m512i) -> Self = Self(_mm512_castsi512_ps(lanes));
        fn halves(self) -> __m256i = _mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0);
        fn pairs(self) -> __m512bh = std::mem::transmute::<__m512, __m512bh>(self.0);
    }
}

impl<const BF16_DOT: bool> Vector for Avx512<BF16_DOT> {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const PER_WORD: usize = if BF16_DOT { 2 } else { 1 };
    type Mask = __mmask16;

    #[inline(always)]
    fn with_features<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: this type is only used where `is_available` holds, and with `BF16_DOT` where `has_bf16_dot` does.
        unsafe { if const { BF16_DOT } { enabled_with_bf16_dot(work) } else { enabled(work) } }
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> Self = Self(_mm512_loadu_ps(from));
        unsafe fn load_bf16(from: *const u16) -> Self =
            Self::from_integers(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))).shift_left(16);
        unsafe fn load_f16(from: *const u16) -> Self = Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
        unsafe fn load_u8(from: *const u8) -> Self =
            Self::from_integers(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))).convert_bits();
        unsafe fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self.0);
        unsafe fn store_upper(self, to: *mut u16) =
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(self.shift_right(16).integers()));
        unsafe fn store_f16(self, to: *mut u16) = _mm256_storeu_si256(to.cast(), self.halves());
    }

    intrinsics! {
        fn splat(value: f32) -> Self = Self(_mm512_set1_ps(value));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm512_fmadd_ps(self.0, factor.0, addend.0));
        fn dot_add(self, other: Self, addend: Self) -> Self = if const { BF16_DOT } {
            Self(_mm512_dpbf16_ps(addend.0, self.pairs(), other.pairs()))
        } else {
            self.mul_add(other, addend)
        };
        fn scale(self, n: Self) -> Self = Self(_mm512_scalef_ps(self.0, n.0));
        fn sqrt(self) -> Self = Self(_mm512_sqrt_ps(self.0));
        fn floor(self) -> Self = Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0));
        fn ceil(self) -> Self = Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC }>(self.0));
        fn round(self) -> Self = Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0));
        fn round_f16(self) -> Self = Self(_mm512_cvtph_ps(self.halves()));
        fn at_least(self, bound: Self) -> Self = Self(_mm512_max_ps(bound.0, self.0));
        fn at_most(self, bound: Self) -> Self = Self(_mm512_min_ps(bound.0, self.0));

        fn eq(self, other: Self) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0);
        fn lt(self, other: Self) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0);
        fn le(self, other: Self) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0);
        fn select(mask: __mmask16, yes: Self, no: Self) -> Self = Self(_mm512_mask_blend_ps(mask, no.0, yes.0));
        fn all(mask: __mmask16) -> bool = _kortestc_mask16_u8(mask, mask) != 0;

        fn add_bits(self, other: Self) -> Self = Self::from_integers(_mm512_add_epi32(self.integers(), other.integers()));
        fn shift_left(self, count: i32) -> Self =
            Self::from_integers(_mm512_sllv_epi32(self.integers(), _mm512_set1_epi32(count)));
        fn shift_right(self, count: i32) -> Self =
            Self::from_integers(_mm512_srlv_epi32(self.integers(), _mm512_set1_epi32(count)));
        fn convert_bits(self) -> Self = Self(_mm512_cvtepi32_ps(self.integers()));

        fn zip(self, other: Self) -> [Self; 2] = {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0))]
        };
        fn fold_to_four(self) -> [f32; 4] = {
            let eight = _mm256_add_ps(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight)))
        };
    }
}

/// Whether the processor has everything that this module's [`ByteDot`] uses.
pub(crate) fn has_byte_dots() -> bool {
    is_available() && is_x86_feature_detected!("avx512vnni")
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn enabled_with_byte_dots<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[inline]
#[target_feature(enable = "avx512f")]
fn barrier(mut vector: __m512) -> __m512 {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

impl ByteDot for Avx512<false> {
    type Codes = __m256i;

    #[inline(always)]
    fn with_dot_features<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: this trait is only used where `has_byte_dots` holds.
        unsafe { enabled_with_byte_dots(work) }
    }

    intrinsics! {
        fn from_units(unit: impl Fn(usize) -> __m256i, number: usize) -> Self =
            Self::from_integers(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(unit(2 * number)), unit(2 * number + 1)));
        fn add_products(self, codes: Self, input: Self, _bits: usize) -> Self =
            Self::from_integers(_mm512_dpbusd_epi32(self.integers(), codes.integers(), input.integers()));
        fn barrier(self) -> Self = Self(barrier(self.0));
    }

    intrinsics! {
        unsafe fn broadcast_groups(groups: *const f32, shift: u32) -> Self = {
            let bytes = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60);
            let group = _mm512_srlv_epi32(bytes, _mm512_set1_epi32(shift as i32));
            Self(_mm512_permutevar_ps(_mm512_broadcast_f32x4(_mm_loadu_ps(groups)), group))
        };
    }
}
