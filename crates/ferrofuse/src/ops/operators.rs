//! Rust's operators on arrays: owned or borrowed, with a scalar on either side.

use std::ops;

use ferrofuse_ir::{BinaryOp, UnaryOp};

use super::elementwise::{binary, same};
use super::promote::{AsTerm, Literal, Operand, as_float};
use crate::Array;

/// On the left there is one float and one integer type, so that a literal there needs no suffix.
macro_rules! binary_operators {
    ($(
        $trait:ident::$method:ident, $assign:ident::$assign_method:ident => $name:literal, $op:ident, $adjust:ident;
    )+) => {$(
        binary_operators!(@one $trait::$method, $name, $op, $adjust: [T: Operand] Array, T);
        binary_operators!(@one $trait::$method, $name, $op, $adjust: [T: Operand] &Array, T);
        binary_operators!(@one $trait::$method, $name, $op, $adjust: [] f64, Array);
        binary_operators!(@one $trait::$method, $name, $op, $adjust: [] f64, &Array);
        binary_operators!(@one $trait::$method, $name, $op, $adjust: [] i32, Array);
        binary_operators!(@one $trait::$method, $name, $op, $adjust: [] i32, &Array);
        binary_operators!(@one $trait::$method, $name, $op, $adjust: [] Literal, Array);
        binary_operators!(@one $trait::$method, $name, $op, $adjust: [] Literal, &Array);

        impl<T: Operand> ops::$assign<T> for Array {
            #[track_caller]
            #[inline(never)]
            fn $assign_method(&mut self, other: T) {
                *self = ops::$trait::$method(&*self, other);
            }
        }
    )+};
    (@one $trait:ident::$method:ident, $name:literal, $op:ident, $adjust:ident: [$($bounds:tt)*] $left:ty, $right:ty) => {
        impl<$($bounds)*> ops::$trait<$right> for $left {
            type Output = Array;

            #[track_caller]
            #[inline(never)]
            fn $method(self, other: $right) -> Array {
                binary($name, BinaryOp::$op, [self.term(), other.term()], $adjust)
            }
        }
    };
}

binary_operators! {
    Add::add, AddAssign::add_assign => "add", Add, same;
    Sub::sub, SubAssign::sub_assign => "subtract", Sub, same;
    Mul::mul, MulAssign::mul_assign => "multiply", Mul, same;
    Div::div, DivAssign::div_assign => "divide", Div, as_float;
    Rem::rem, RemAssign::rem_assign => "remainder", Rem, same;
    BitAnd::bitand, BitAndAssign::bitand_assign => "bitwise_and", And, same;
    BitOr::bitor, BitOrAssign::bitor_assign => "bitwise_or", Or, same;
    BitXor::bitxor, BitXorAssign::bitxor_assign => "bitwise_xor", Xor, same;
    Shl::shl, ShlAssign::shl_assign => "left_shift", Shl, same;
    Shr::shr, ShrAssign::shr_assign => "right_shift", Shr, same;
}

macro_rules! unary_operators {
    ($($trait:ident::$method:ident for $type:ty => $name:literal, $op:ident;)+) => {$(
        impl ops::$trait for $type {
            type Output = Array;

            #[track_caller]
            #[inline(never)]
            fn $method(self) -> Array {
                Array::op($name, &[&self], || self.unary(UnaryOp::$op))
            }
        }
    )+};
}

unary_operators! {
    Neg::neg for Array => "negative", Neg;
    Neg::neg for &Array => "negative", Neg;
    Not::not for Array => "invert", Not;
    Not::not for &Array => "invert", Not;
}
