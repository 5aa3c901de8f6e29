//! Macros for implementing vector types, and for unrolling loops.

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

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use {intrinsics, operators};

/// Repeats an expression with `$i` as each number below a constant `$count`, which is at most 2, 4, 8 or 16.
///
/// This guarantees the unrolling, so that arrays of accumulators stay in registers. It also compiles faster than a loop
/// over iterators, which the optimiser must take apart in every instance.
macro_rules! unrolled {
    ($i:ident < $count:expr, max 2, $body:expr) => {
        $crate::simd::unrolled!(@each $i, $count, 2, $body; 0 1)
    };
    ($i:ident < $count:expr, max 4, $body:expr) => {
        $crate::simd::unrolled!(@each $i, $count, 4, $body; 0 1 2 3)
    };
    ($i:ident < $count:expr, max 8, $body:expr) => {
        $crate::simd::unrolled!(@each $i, $count, 8, $body; 0 1 2 3 4 5 6 7)
    };
    ($i:ident < $count:expr, max 16, $body:expr) => {
        $crate::simd::unrolled!(@each $i, $count, 16, $body; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@each $i:ident, $count:expr, $max:literal, $body:expr; $($number:literal)+) => {{
        const { assert!($count <= $max) };
        $(if const { $number < $count } {
            let $i: usize = $number;
            $body;
        })+
    }};
}
pub(crate) use unrolled;
