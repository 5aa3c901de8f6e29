//! The [`Vector`] trait, over which the inner loops are generic.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

use super::macros::unrolled;

/// The lanes of the widest vector.
pub(crate) const MAX_LANES: usize = 16;

/// The sign bit of an `f32`.
pub(crate) const SIGN: u32 = 0x8000_0000;
pub(super) const MANTISSA_BITS: i32 = 23;

/// 1.5 · 2²³. Adding this to a small number rounds it to an integer, which is then in the low bits of the mantissa.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// One register of 32-bit lanes. Loads and stores need no alignment beyond that of their elements.
pub(crate) trait Vector:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + 'static
{
    /// The number of lanes.
    const LANES: usize;
    /// How many such registers the processor has.
    const REGISTERS: usize;
    /// Whether [`Vector::mul_add`] rounds only once.
    const HAS_FMA: bool = true;
    /// Whether this is the fallback in plain Rust, whose loops are kept compact instead of unrolled and specialised.
    const IS_PORTABLE: bool = false;
    /// The elements in each lane of the operands of [`Vector::dot_add`]: one `f32`, or two `bf16`.
    const PER_WORD: usize = 1;
    /// A truth value for each lane.
    type Mask: Copy;

    /// Calls `work` with the instruction set's target features enabled. Only code that is inlined into `work` can use
    /// them.
    fn with_features<R>(work: impl FnOnce() -> R) -> R;

    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_bf16(from: *const u16) -> Self;
    unsafe fn load_f16(from: *const u16) -> Self;
    /// Converts unsigned bytes.
    unsafe fn load_u8(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// Stores the upper half of each lane.
    unsafe fn store_upper(self, to: *mut u16);
    unsafe fn store_f16(self, to: *mut u16);

    fn splat(value: f32) -> Self;
    /// `self · factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    fn ceil(self) -> Self;
    /// The nearest integer, ties to even.
    fn round(self) -> Self;
    /// The nearest `f16`.
    fn round_f16(self) -> Self;
    /// The larger of the two. A NaN in `self` stays.
    fn at_least(self, bound: Self) -> Self;
    /// The smaller of the two. A NaN in `self` stays.
    fn at_most(self, bound: Self) -> Self;

    fn eq(self, other: Self) -> Self::Mask;
    fn lt(self, other: Self) -> Self::Mask;
    fn le(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;
    fn all(mask: Self::Mask) -> bool;

    /// The wrapping sum of the lanes as integers.
    fn add_bits(self, other: Self) -> Self;
    fn shift_left(self, count: i32) -> Self;
    /// Shifts zeros in.
    fn shift_right(self, count: i32) -> Self;
    /// Converts lanes that hold signed integers.
    fn convert_bits(self) -> Self;

    /// Interleaves the lanes of the two, and returns the first half of that sequence and the second.
    fn zip(self, other: Self) -> [Self; 2];
    /// For each `i` below 4, the sum of the lanes `i`, `i + 4` and so on.
    fn fold_to_four(self) -> [f32; 4];

    /// `addend` plus, in each lane, the products of the [`Vector::PER_WORD`] elements there.
    #[inline(always)]
    fn dot_add(self, other: Self, addend: Self) -> Self {
        self.mul_add(other, addend)
    }

    /// `self · 2ⁿ`, for whole `n` from -250 to 250.
    #[inline(always)]
    fn scale(self, n: Self) -> Self {
        let half = (n * Self::splat(0.5)).floor();
        self * power_of_two(half) * power_of_two(n - half)
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn bits(bits: u32) -> Self {
        Self::splat(f32::from_bits(bits))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self & Self::bits(!SIGN)
    }

    /// The nearest `bf16`.
    #[inline(always)]
    fn round_bf16(self) -> Self {
        let odd = self.shift_right(16) & Self::bits(1);
        let rounded = self.add_bits(Self::bits(0x7fff)).add_bits(odd);
        Self::select(self.eq(self), rounded, Self::splat(f32::NAN)) & Self::bits(0xffff_0000)
    }

    /// The larger of the two; NaN if either is.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self::select(other.eq(other), self.at_least(other), other)
    }

    /// The smaller of the two; NaN if either is.
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self::select(other.eq(other), self.at_most(other), other)
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array holds the widest vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    #[inline(always)]
    fn from_array(lanes: [f32; MAX_LANES]) -> Self {
        // SAFETY: the array holds the widest vector.
        unsafe { Self::load(lanes.as_ptr()) }
    }
}

/// Runs an expression with the instructions of the vector type `$V`.
macro_rules! vectorized {
    ($V:ty, $body:expr) => {
        <$V as $crate::simd::Vector>::with_features(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(crate) use vectorized;

/// `2ⁿ` for integers `n` from -126 to 127.
#[inline(always)]
pub(super) fn power_of_two<V: Vector>(n: V) -> V {
    (n + V::splat(ROUNDER + 127.0)).shift_left(MANTISSA_BITS)
}

/// The sum of the lanes of each of four vectors.
#[inline(always)]
pub(crate) fn sum_each<V: Vector>([a, b, c, d]: [V; 4]) -> [f32; 4] {
    let ([ac_low, ac_high], [bd_low, bd_high]) = (a.zip(c), b.zip(d));
    let [low, high] = (ac_low + ac_high).zip(bd_low + bd_high);
    (low + high).fold_to_four()
}

/// Transposes the square that the first [`Vector::LANES`] vectors form.
#[inline(always)]
pub(crate) fn transpose<V: Vector>(mut rows: [V; MAX_LANES]) -> [V; MAX_LANES] {
    unrolled!(_round < V::LANES.ilog2(), max 4, rows = zip_halves(rows));
    rows
}

/// Zips each vector of the first half with its counterpart in the second.
#[inline(always)]
fn zip_halves<V: Vector>(rows: [V; MAX_LANES]) -> [V; MAX_LANES] {
    let mut zipped = rows;
    unrolled!(i < V::LANES / 2, max 8, [zipped[2 * i], zipped[2 * i + 1]] = rows[i].zip(rows[i + V::LANES / 2]));
    zipped
}
