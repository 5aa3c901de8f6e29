//! Vectors of `f32`, with one implementation for each instruction set.
//!
//! Kernels are generic over [`Vector`] and are inlined into [`Vector::enter`], which compiles them with that set's
//! instructions. A vector type is only named through [`with_vector`], for a set that the processor is known to have.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

/// Defines methods that are each one expression of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(unsafe fn $name:ident($($args:tt)*) $(-> $result:ty)? = $body:expr;)+) => {$(
        #[inline(always)]
        unsafe fn $name($($args)*) $(-> $result)? {
            // SAFETY: the processor has this instruction set, and the caller vouches for the pointer.
            unsafe { $body }
        }
    )+};
    ($(fn $name:ident($($args:tt)*) -> $result:ty = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name($($args)*) -> $result {
            // SAFETY: a vector type is only used where the processor has its instruction set.
            unsafe { $body }
        }
    )+};
}

/// Implements operators for a vector type, each by one intrinsic.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($generics:tt $vector:ty: $($name:ident $method:ident $intrinsic:ident),+) => {
        $(operators!(@one $generics $vector: $name $method $intrinsic);)+
    };
    (@one [$($generics:tt)*] $vector:ty: $name:ident $method:ident $intrinsic:ident) => {
        impl<$($generics)*> std::ops::$name for $vector {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self = Self($intrinsic(self.0, other.0)); }
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod bytes;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;

/// Evaluates an expression with `$V` as the vector type of an instruction set.
macro_rules! with_vector {
    ($set:expr, $V:ident => $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            $crate::InstructionSet::Avx512 => {
                type $V = $crate::simd::avx512::Avx512<false>;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::InstructionSet::Avx2 => {
                type $V = $crate::simd::avx2::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::InstructionSet::Neon => {
                type $V = $crate::simd::neon::Neon;
                $body
            }
            _ => {
                type $V = $crate::simd::portable::Portable;
                $body
            }
        }
    };
}
pub(crate) use with_vector;

/// Runs an expression with the instructions of the vector type `$V`.
macro_rules! vectorized {
    ($V:ty, $body:expr) => {
        <$V as $crate::simd::Vector>::enter(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(crate) use vectorized;

/// Repeats an expression with `$i` as each number below a constant of up to 16, whatever the optimiser would choose.
macro_rules! unrolled {
    ($i:ident < $count:expr, $body:expr) => {
        const { assert!($count <= 16) };
        $crate::simd::unrolled!(@each $i, $count, $body; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@each $i:ident, $count:expr, $body:expr; $($number:literal)+) => {$(
        if const { $number < $count } {
            let $i: usize = $number;
            $body;
        }
    )+};
}
pub(crate) use unrolled;

/// The lanes of the widest vector.
pub(crate) const MAX_LANES: usize = 16;

/// The bytes of a cache line.
pub(crate) const CACHE_LINE: usize = 64;

/// How many parts of an array are read side by side. One stream alone leaves the memory idle.
pub(crate) const STREAMS: usize = 4;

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
    const FUSED: bool = true;
    /// The elements in each lane of the operands of [`Vector::dot_add`]: one `f32`, or two `bf16`.
    const PER_WORD: usize = 1;
    /// A truth value for each lane.
    type Mask: Copy;

    /// Calls `work` with the instruction set enabled. Only code that is inlined into `work` gains from that.
    fn enter<R>(work: impl FnOnce() -> R) -> R;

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
    /// The nearest whole number, ties to even.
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

    /// The lanes of the two in turns: the first half of that sequence, and the second.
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
        self * math::power_of_two(half) * math::power_of_two(n - half)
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
        self & Self::bits(!math::SIGN)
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
    for _ in 0..V::LANES.ilog2() {
        let before = rows;
        for i in 0..V::LANES / 2 {
            [rows[2 * i], rows[2 * i + 1]] = before[i].zip(before[i + V::LANES / 2]);
        }
    }
    rows
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
