//! Vectors for 64-bit Arm processors, which all have NEON.

use std::arch::aarch64::*;

use super::bytes::{ByteDot, UNIT, half_unit};
use super::macros::{intrinsics, operators};
use super::vector::Vector;

/// Four lanes.
#[derive(Clone, Copy)]
pub(crate) struct Neon(float32x4_t);

operators!([] Neon: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

/// Implements operators on the bits of the lanes.
macro_rules! bit_operators {
    ($($name:ident $method:ident $intrinsic:ident),+) => {$(
        impl std::ops::$name for Neon {
            type Output = Self;
            intrinsics! {
                fn $method(self, other: Self) -> Self = Self(floats($intrinsic(integers(self.0), integers(other.0))));
            }
        }
    )+};
}

bit_operators!(BitAnd bitand vandq_u32, BitOr bitor vorrq_u32, BitXor bitxor veorq_u32);

intrinsics! {
    fn integers(lanes: float32x4_t) -> uint32x4_t = vreinterpretq_u32_f32(lanes);
    fn floats(lanes: uint32x4_t) -> float32x4_t = vreinterpretq_f32_u32(lanes);
}

impl Vector for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    type Mask = uint32x4_t;

    #[inline(always)]
    fn with_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics! {
        unsafe fn load(from: *const f32) -> Self = Self(from.cast::<float32x4_t>().read_unaligned());
        unsafe fn load_bf16(from: *const u16) -> Self = Self(floats(vshll_n_u16::<16>(vld1_u16(from))));
        unsafe fn load_f16(from: *const u16) -> Self = Self(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))));
        unsafe fn load_u8(from: *const u8) -> Self = {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            Self(vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes)))))
        };
        unsafe fn store(self, to: *mut f32) = vst1q_f32(to, self.0);
        unsafe fn store_upper(self, to: *mut u16) = vst1_u16(to, vshrn_n_u32::<16>(integers(self.0)));
        unsafe fn store_f16(self, to: *mut u16) = vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(self.0)));
    }

    intrinsics! {
        fn splat(value: f32) -> Self = Self(vdupq_n_f32(value));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(vfmaq_f32(addend.0, self.0, factor.0));
        fn sqrt(self) -> Self = Self(vsqrtq_f32(self.0));
        fn floor(self) -> Self = Self(vrndmq_f32(self.0));
        fn ceil(self) -> Self = Self(vrndpq_f32(self.0));
        fn round(self) -> Self = Self(vrndnq_f32(self.0));
        fn round_f16(self) -> Self = Self(vcvt_f32_f16(vcvt_f16_f32(self.0)));
        fn at_least(self, bound: Self) -> Self = Self(vmaxq_f32(self.0, bound.0));
        fn at_most(self, bound: Self) -> Self = Self(vminq_f32(self.0, bound.0));

        fn eq(self, other: Self) -> uint32x4_t = vceqq_f32(self.0, other.0);
        fn lt(self, other: Self) -> uint32x4_t = vcltq_f32(self.0, other.0);
        fn le(self, other: Self) -> uint32x4_t = vcleq_f32(self.0, other.0);
        fn select(mask: uint32x4_t, yes: Self, no: Self) -> Self = Self(vbslq_f32(mask, yes.0, no.0));
        fn all(mask: uint32x4_t) -> bool = vminvq_u32(mask) != 0;

        fn add_bits(self, other: Self) -> Self = Self(floats(vaddq_u32(integers(self.0), integers(other.0))));
        fn shift_left(self, count: i32) -> Self = Self(floats(vshlq_u32(integers(self.0), vdupq_n_s32(count))));
        fn shift_right(self, count: i32) -> Self = Self(floats(vshlq_u32(integers(self.0), vdupq_n_s32(-count))));
        fn convert_bits(self) -> Self = Self(vcvtq_f32_s32(vreinterpretq_s32_f32(self.0)));

        fn zip(self, other: Self) -> [Self; 2] = [Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))];
        fn fold_to_four(self) -> [f32; 4] = std::mem::transmute::<float32x4_t, [f32; 4]>(self.0);
    }
}

/// Whether the processor has everything that this module's [`ByteDot`] uses.
pub(crate) fn has_byte_dots() -> bool {
    std::arch::is_aarch64_feature_detected!("dotprod")
}

#[target_feature(enable = "dotprod")]
fn enabled_with_byte_dots<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Adds to each lane the products of its four bytes.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl ByteDot for Neon {
    type Codes = [u8; UNIT];
    const SIGNED: bool = true;

    #[inline(always)]
    fn with_dot_features<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: this trait is only used where `has_byte_dots` holds.
        unsafe { enabled_with_byte_dots(work) }
    }

    #[inline(always)]
    fn from_units(unit: impl Fn(usize) -> [u8; UNIT], number: usize) -> Self {
        half_unit(unit, number)
    }

    intrinsics! {
        fn add_products(self, codes: Self, input: Self, _bits: usize) -> Self = Self(signed_dot(self.0, codes.0, input.0));
    }

    intrinsics! {
        unsafe fn broadcast_groups(groups: *const f32, _shift: u32) -> Self = Self::splat(*groups);
    }
}
