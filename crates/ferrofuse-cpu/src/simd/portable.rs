//! Vectors in plain Rust, for any processor.

use std::array::from_fn;

use half::f16;

use super::bytes::{ByteDot, QUAD, UNIT, half_unit};
use super::vector::Vector;

/// Four lanes.
#[derive(Clone, Copy)]
pub(crate) struct Portable([f32; 4]);

/// The array of an expression for each of the four lanes `$i`.
macro_rules! lanes {
    ($i:ident => $lane:expr) => {
        lanes!($i => $lane; 0 1 2 3)
    };
    ($i:ident => $lane:expr; $($number:literal)+) => {
        [$({
            let $i: usize = $number;
            $lane
        }),+]
    };
}

/// Defines methods whose result is one expression of the lane `$i`.
macro_rules! each_lane {
    ($i:ident; $(fn $name:ident($($args:tt)*) = $lane:expr;)+) => {$(
        #[inline]
        fn $name($($args)*) -> Self {
            Self(lanes!($i => $lane))
        }
    )+};
}

macro_rules! lane_operators {
    ($($name:ident $method:ident $lane:expr;)+) => {$(
        impl std::ops::$name for Portable {
            type Output = Self;
            each_lane! { i; fn $method(self, other: Self) = $lane(self.0[i], other.0[i]); }
        }
    )+};
}

lane_operators! {
    Add add f32::add;
    Sub sub f32::sub;
    Mul mul f32::mul;
    Div div f32::div;
    BitAnd bitand |a: f32, b: f32| f32::from_bits(a.to_bits() & b.to_bits());
    BitOr bitor |a: f32, b: f32| f32::from_bits(a.to_bits() | b.to_bits());
    BitXor bitxor |a: f32, b: f32| f32::from_bits(a.to_bits() ^ b.to_bits());
}

impl Vector for Portable {
    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    const HAS_FMA: bool = false;
    const IS_PORTABLE: bool = true;
    /// All bits of a lane are set, or none.
    type Mask = [u32; 4];

    #[inline(always)]
    fn with_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the pointer.
        Self(unsafe { from.cast::<[f32; 4]>().read_unaligned() })
    }

    #[inline]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let bits = unsafe { from.cast::<[u16; 4]>().read() };
        Self(lanes!(i => f32::from_bits(u32::from(bits[i]) << 16)))
    }

    #[inline(never)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller vouches for the pointer.
        Self(unsafe { from.cast::<[f16; 4]>().read() }.map(f16::to_f32))
    }

    #[inline]
    unsafe fn load_u8(from: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let bytes = unsafe { *from.cast::<[u8; 4]>() };
        Self(lanes!(i => f32::from(bytes[i])))
    }

    #[inline]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<[f32; 4]>().write(self.0) }
    }

    #[inline]
    unsafe fn store_upper(self, to: *mut u16) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<[u16; 4]>().write(lanes!(i => (self.0[i].to_bits() >> 16) as u16)) }
    }

    #[inline(never)]
    unsafe fn store_f16(self, to: *mut u16) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<[f16; 4]>().write(self.0.map(f16::from_f32)) }
    }

    #[inline]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(never)]
    fn round_f16(self) -> Self {
        Self(self.0.map(|lane| f16::from_f32(lane).to_f32()))
    }

    each_lane! { i;
        fn mul_add(self, factor: Self, addend: Self) = self.0[i] * factor.0[i] + addend.0[i];
        fn sqrt(self) = self.0[i].sqrt();
        fn floor(self) = self.0[i].floor();
        fn ceil(self) = self.0[i].ceil();
        fn round(self) = self.0[i].round_ties_even();
        fn at_least(self, bound: Self) = if bound.0[i] > self.0[i] { bound.0[i] } else { self.0[i] };
        fn at_most(self, bound: Self) = if bound.0[i] < self.0[i] { bound.0[i] } else { self.0[i] };
        fn select(mask: [u32; 4], yes: Self, no: Self) =
            f32::from_bits(yes.0[i].to_bits() & mask[i] | no.0[i].to_bits() & !mask[i]);
        fn add_bits(self, other: Self) = f32::from_bits(self.0[i].to_bits().wrapping_add(other.0[i].to_bits()));
        fn shift_left(self, count: i32) = f32::from_bits(self.0[i].to_bits() << count);
        fn shift_right(self, count: i32) = f32::from_bits(self.0[i].to_bits() >> count);
        fn convert_bits(self) = self.0[i].to_bits() as i32 as f32;
    }

    #[inline]
    fn eq(self, other: Self) -> [u32; 4] {
        lanes!(i => u32::from(self.0[i] == other.0[i]).wrapping_neg())
    }

    #[inline]
    fn lt(self, other: Self) -> [u32; 4] {
        lanes!(i => u32::from(self.0[i] < other.0[i]).wrapping_neg())
    }

    #[inline]
    fn le(self, other: Self) -> [u32; 4] {
        lanes!(i => u32::from(self.0[i] <= other.0[i]).wrapping_neg())
    }

    #[inline]
    fn all(mask: [u32; 4]) -> bool {
        mask[0] & mask[1] & mask[2] & mask[3] != 0
    }

    #[inline]
    fn zip(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.0, other.0);
        [Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]])]
    }

    #[inline]
    fn fold_to_four(self) -> [f32; 4] {
        self.0
    }
}

impl ByteDot for Portable {
    type Codes = [u8; UNIT];

    #[inline(always)]
    fn with_dot_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn from_units(unit: impl Fn(usize) -> [u8; UNIT], number: usize) -> Self {
        half_unit(unit, number)
    }

    /// Out of line, since the loops around it are unrolled.
    #[inline(never)]
    fn add_products(self, codes: Self, input: Self, _bits: usize) -> Self {
        let (codes, input): ([u8; 16], [i8; 16]) = (bytemuck::cast(codes.0), bytemuck::cast(input.0));
        let products: [i32; 16] = from_fn(|i| i32::from(codes[i]) * i32::from(input[i]));
        let sums: [i32; 4] = from_fn(|lane| products[QUAD * lane..][..QUAD].iter().sum());
        self.add_bits(Self(bytemuck::cast(sums)))
    }

    #[inline]
    unsafe fn broadcast_groups(groups: *const f32, _shift: u32) -> Self {
        // SAFETY: the caller vouches for the pointer.
        Self::splat(unsafe { *groups })
    }
}
