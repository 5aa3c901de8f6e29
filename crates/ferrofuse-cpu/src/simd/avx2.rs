//! Vectors for x86 processors with AVX2, FMA and F16C.

use std::arch::x86_64::*;

use super::Vector;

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
    fn enter<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: this type is only used where `is_available` holds.
        unsafe { enabled(work) }
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> Self = Self(_mm256_loadu_ps(from));
        unsafe fn load_bf16(from: *const u16) -> Self =
            Self::from_integers(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))).shift_left(16);
        unsafe fn load_f16(from: *const u16) -> Self = Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())));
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
