//! The values inside a kernel, and their arithmetic.

use std::ops;

use ferrofuse_ir::{BinaryOp, Expr, ReduceOp, Scalar, UnaryOp};

use super::Point;
use crate::DType;
use crate::error::ensure;
use crate::ops::working_type;

/// One element, at one [`Point`]. Nothing is promoted: both operands must have one type, which a Rust number takes on.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub(super) point: &'a Point,
    pub(super) id: ferrofuse_ir::Value,
    pub(super) dtype: DType,
    /// Whether it is known to be the same along the last axis.
    pub(super) is_row_invariant: bool,
}

/// A [`Value`], an `f64` or an `i32`.
pub trait IntoValue<'a>: Coerce<'a> {}

impl<'a> IntoValue<'a> for Value<'a> {}
impl IntoValue<'_> for f64 {}
impl IntoValue<'_> for i32 {}

/// The method of [`IntoValue`]. No other crate can name this trait, which seals that one.
pub trait Coerce<'a> {
    /// This as a value in the kernel of `other`. A Rust number takes the type of `other`.
    fn coerce(self, other: Value<'a>) -> Value<'a>;
}

impl<'a> Coerce<'a> for Value<'a> {
    fn coerce(self, _: Value<'a>) -> Value<'a> {
        self
    }
}

impl<'a> Coerce<'a> for f64 {
    fn coerce(self, Value { point, dtype, .. }: Value<'a>) -> Value<'a> {
        point.value(true, &|_| {
            let scalar = Scalar::from_f64(dtype, self);
            ensure!(dtype.is_float() || scalar.to_i128() as f64 == self, Value, "{self} does not fit in {dtype}");
            Ok((dtype, Expr::Arg(scalar)))
        })
    }
}

impl<'a> Coerce<'a> for i32 {
    fn coerce(self, other: Value<'a>) -> Value<'a> {
        f64::from(self).coerce(other)
    }
}

macro_rules! functions {
    ($method:ident: $kind:ident $arguments:tt; $($name:ident => $op:ident),+) => {$(
        functions!(@one $method, $name, $kind::$op, $arguments);
    )+};
    (@one $method:ident, $name:ident, $op:expr, ($($other:ident)?)) => {
        #[doc = concat!("As [`Array::", stringify!($name), "`](crate::Array::", stringify!($name), ").")]
        pub fn $name(self $(, $other: impl IntoValue<'a>)?) -> Value<'a> {
            self.$method($op $(, $other.coerce(self))?)
        }
    };
}

impl<'a> Value<'a> {
    /// The type of the element.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// As [`Array::astype`](crate::Array::astype).
    pub fn astype(self, dtype: DType) -> Value<'a> {
        if dtype == self.dtype { self } else { self.point.derived(&[self], &|_| Ok((dtype, Expr::Cast(self.id)))) }
    }

    /// `a` where this bool is true, and `b` elsewhere.
    pub fn select(self, a: Value<'a>, b: impl IntoValue<'a>) -> Value<'a> {
        let b = b.coerce(a);
        self.point.derived(&[self, a, b], &|_| {
            ensure!(self.dtype == DType::Bool, DType, "a condition must be a bool, not {}", self.dtype);
            Ok((a.shared_type(b)?, Expr::Select(self.id, a.id, b.id)))
        })
    }

    /// The sum along the last axis. Half types accumulate in `f32`.
    pub fn row_sum(self) -> Value<'a> {
        self.reduce(ReduceOp::Sum)
    }

    /// The largest along the last axis.
    pub fn row_max(self) -> Value<'a> {
        self.reduce(ReduceOp::Max)
    }

    /// The smallest along the last axis.
    pub fn row_min(self) -> Value<'a> {
        self.reduce(ReduceOp::Min)
    }

    functions!(unary: UnaryOp ();
        abs => Abs, floor => Floor, ceil => Ceil, round => Round, sqrt => Sqrt, rsqrt => Rsqrt, exp => Exp,
        expm1 => Expm1, log => Log, log1p => Log1p, sin => Sin, cos => Cos, tanh => Tanh, sigmoid => Sigmoid, erf => Erf);
    functions!(binary: BinaryOp (other);
        minimum => Min, maximum => Max, power => Pow, equal => Eq, not_equal => Ne, less => Lt, less_equal => Le);

    /// As [`Array::greater`](crate::Array::greater).
    pub fn greater(self, other: impl IntoValue<'a>) -> Value<'a> {
        other.coerce(self).less(self)
    }

    /// As [`Array::greater_equal`](crate::Array::greater_equal).
    pub fn greater_equal(self, other: impl IntoValue<'a>) -> Value<'a> {
        other.coerce(self).less_equal(self)
    }

    fn shared_type(self, other: Value) -> crate::Result<DType> {
        ensure!(self.dtype == other.dtype, DType, "{} meets {}: convert one with `astype`", self.dtype, other.dtype);
        Ok(self.dtype)
    }

    fn unary(self, op: UnaryOp) -> Value<'a> {
        self.point.derived(&[self], &|_| {
            ensure!(op.accepts(self.dtype), DType, "{op:?} is not defined for {}", self.dtype);
            Ok((self.dtype, Expr::Unary(op, self.id)))
        })
    }

    fn binary(self, op: BinaryOp, other: Value<'a>) -> Value<'a> {
        self.point.derived(&[self, other], &|_| {
            let dtype = self.shared_type(other)?;
            ensure!(op.accepts(dtype), DType, "{op:?} is not defined for {dtype}");
            Ok((if op.is_comparison() { DType::Bool } else { dtype }, Expr::Binary(op, self.id, other.id)))
        })
    }

    fn reduce(self, op: ReduceOp) -> Value<'a> {
        let wide = self.astype(working_type(self.dtype));
        let reduced = self.point.value(true, &|builder| {
            ensure!(!builder.body.dims.is_empty(), Shape, "a kernel without axes has no rows");
            ensure!(op.binary().accepts(wide.dtype), DType, "{op:?} is not defined for {}", wide.dtype);
            builder.body.row_axes = 1;
            Ok((wide.dtype, Expr::Reduce(op, wide.id)))
        });
        reduced.astype(self.dtype)
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident => $op:ident),+) => {$(
        impl<'a, T: IntoValue<'a>> ops::$trait<T> for Value<'a> {
            type Output = Value<'a>;

            fn $method(self, other: T) -> Value<'a> {
                self.binary(BinaryOp::$op, other.coerce(self))
            }
        }

        impl<'a> ops::$trait<Value<'a>> for f64 {
            type Output = Value<'a>;

            fn $method(self, other: Value<'a>) -> Value<'a> {
                self.coerce(other).binary(BinaryOp::$op, other)
            }
        }
    )+};
}

operators!(
    Add::add => Add, Sub::sub => Sub, Mul::mul => Mul, Div::div => Div, Rem::rem => Rem,
    BitAnd::bitand => And, BitOr::bitor => Or, BitXor::bitxor => Xor, Shl::shl => Shl, Shr::shr => Shr
);

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryOp::Neg)
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}
