//! The types that memory holds, and the wider ones that arithmetic uses for them.

use ferrofuse_ir::ReduceOp;
use half::{bf16, f16};

use crate::simd::{MAX_LANES, Vector};

/// A type that arithmetic is done in.
pub(crate) trait Lane: Copy + Default + PartialOrd + 'static {
    /// The type of a long running sum.
    type Total: Lane;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn to_total(self) -> Self::Total;
    fn from_total(total: Self::Total) -> Self;
    /// The value whose bits are the low ones of `bits`.
    fn from_word(bits: u64) -> Self;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    #[inline(always)]
    fn combine(self, op: ReduceOp, other: Self) -> Self {
        match op {
            ReduceOp::Sum => self.plus(other),
            ReduceOp::Prod => self.times(other),
            ReduceOp::Min if self < other || self.is_nan() => self,
            ReduceOp::Max if self > other || self.is_nan() => self,
            ReduceOp::Min | ReduceOp::Max => other,
        }
    }
}

macro_rules! lanes {
    ($($lane:ty: $total:ty, $plus:path, $times:path, $from_word:expr;)+) => {$(
        impl Lane for $lane {
            type Total = $total;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            #[inline(always)]
            fn to_total(self) -> $total {
                self as $total
            }

            #[inline(always)]
            fn from_total(total: $total) -> Self {
                total as $lane
            }

            #[inline(always)]
            fn from_word(bits: u64) -> Self {
                $from_word(bits as _)
            }
        }
    )+};
}

lanes! {
    u32: u32, u32::wrapping_add, u32::wrapping_mul, std::convert::identity::<u32>;
    i32: i32, i32::wrapping_add, i32::wrapping_mul, u32::cast_signed;
    u64: u64, u64::wrapping_add, u64::wrapping_mul, std::convert::identity::<u64>;
    i64: i64, i64::wrapping_add, i64::wrapping_mul, u64::cast_signed;
    f32: f64, std::ops::Add::add, std::ops::Mul::mul, f32::from_bits;
    f64: f64, std::ops::Add::add, std::ops::Mul::mul, f64::from_bits;
}

/// A type that memory holds.
pub(crate) trait Element: Copy + Default + 'static {
    type Lane: Lane;

    fn widen(self) -> Self::Lane;
    /// Wraps an integer. A float must be a value of this type already.
    fn narrow(lane: Self::Lane) -> Self;
}

macro_rules! elements {
    ($($element:ty => $lane:ty),+; $widen:expr, $narrow:expr) => {$(
        impl Element for $element {
            type Lane = $lane;

            #[inline(always)]
            fn widen(self) -> $lane {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(lane: $lane) -> Self {
                $narrow(lane)
            }
        }
    )+};
}

elements!(u8 => u32, u16 => u32, u32 => u32, u64 => u64; Into::into, |lane| lane as Self);
elements!(i8 => i32, i16 => i32, i32 => i32, i64 => i64; Into::into, |lane| lane as Self);
elements!(f32 => f32, f64 => f64; Into::into, Into::into);
elements!(f16 => f32; f16::to_f32, f16::from_f32);
elements!(bf16 => f32;
    |x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16),
    |lane: f32| bf16::from_bits((lane.to_bits() >> 16) as u16));

/// Evaluates an expression with `$E` as the [`Element`] of a [`DType`](ferrofuse_ir::DType).
macro_rules! with_element {
    ($dtype:expr, $E:ident => $body:expr) => {
        $crate::element::with_element!($dtype, $E => $body;
            U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    ($dtype:expr, $E:ident => $body:expr; $($name:ident $element:ty),+) => {
        match $dtype {
            $(ferrofuse_ir::DType::$name => {
                type $E = $element;
                $body
            })+
            _ => {
                type $E = u8;
                $body
            }
        }
    };
}
pub(crate) use with_element;

/// An element that vectors load and store.
pub(crate) trait Float: Element<Lane = f32> {
    /// Whether converting a single element needs an instruction that only some instruction sets have.
    const NEEDS_FEATURES: bool;

    unsafe fn load<V: Vector>(from: *const Self) -> V;
    /// Stores lanes that are values of this type already.
    unsafe fn store<V: Vector>(lanes: V, to: *mut Self);
    /// Lanes that [`Float::store`] turns into the nearest values of this type.
    fn round<V: Vector>(lanes: V) -> V;

    /// Loads `count` elements if they are fewer than a vector, with zeros after them.
    #[inline(always)]
    unsafe fn load_up_to<V: Vector>(from: *const Self, count: usize) -> V {
        // SAFETY: the caller vouches for `count` elements, and the copy holds the widest vector.
        unsafe {
            let copy;
            Self::load(if count >= V::LANES {
                from
            } else {
                copy = padded(from, count);
                copy.as_ptr()
            })
        }
    }
}

/// A few elements, followed by enough zeros to fill any vector.
#[inline(never)]
pub(crate) unsafe fn padded<E: Element>(from: *const E, count: usize) -> [E; 2 * MAX_LANES] {
    let mut elements = [E::default(); 2 * MAX_LANES];
    // SAFETY: the caller vouches for `count` elements.
    elements[..count].copy_from_slice(unsafe { std::slice::from_raw_parts(from, count) });
    elements
}

macro_rules! floats {
    ($($element:ty: $load:ident, $store:ident, $round:path, $needs_features:literal;)+) => {$(
        impl Float for $element {
            const NEEDS_FEATURES: bool = $needs_features;

            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self) -> V {
                // SAFETY: the caller vouches for the pointer.
                unsafe { V::$load(from.cast()) }
            }

            #[inline(always)]
            unsafe fn store<V: Vector>(lanes: V, to: *mut Self) {
                // SAFETY: the caller vouches for the pointer.
                unsafe { lanes.$store(to.cast()) }
            }

            #[inline(always)]
            fn round<V: Vector>(lanes: V) -> V {
                $round(lanes)
            }
        }
    )+};
}

floats! {
    f32: load, store, std::convert::identity, false;
    f16: load_f16, store_f16, std::convert::identity, true;
    bf16: load_bf16, store_upper, Vector::round_bf16, false;
}
