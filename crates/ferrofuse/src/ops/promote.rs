//! The operands of element-wise ops, and type promotion.

use std::borrow::Cow;

use ferrofuse_ir::{Dims, Kind, Scalar};
use half::{bf16, f16};
use smallvec::SmallVec;

use super::helpers::example;
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, Complex32, DType, Result, element, shape};

/// An array, a reference to one, or a Rust scalar. Scalars are weakly typed: one takes the type of the array that it
/// meets if it is of the same kind or a lower one, so it never widens an array.
///
/// The operators `+ - * / % & | ^ << >>` and their assigning forms take one on the right, and an array, an `f64` or an
/// `i32` on the left. `/` always gives floats, and `%` has the sign of the divisor. `-` negates, and `!` inverts bits.
#[doc = example!(
    "let x = Array::from([-7, 8]);",
    "assert_eq!((1 - &x * 2).to_vec::<i32>()?, [15, -15]);",
    "assert_eq!((&x / 2).to_vec::<f32>()?, [-3.5, 4.0]);",
    "assert_eq!((&x % 3).to_vec::<i32>()?, [2, 2]);",
    "assert_eq!((!(x >> 1) & 15).to_vec::<i32>()?, [3, 11]);",
)]
pub trait Operand: AsTerm {}

/// The method of [`Operand`]. No other crate can name this trait, which seals that one.
pub trait AsTerm {
    fn term(&self) -> Term<'_>;
}

/// An operand, whatever its Rust type was.
#[derive(Clone, Copy)]
pub enum Term<'a> {
    Array(&'a Array),
    Bool(bool),
    Integer(i128),
    Float(f64),
    Complex(Complex32),
    /// See [`literal`].
    Literal(f64),
}

/// A number in the formula of a composed op. See [`literal`].
#[derive(Clone, Copy)]
pub(crate) struct Literal(f64);

/// An operand that never varies between calls, so that kernels may embed it in their code. It takes the type of the
/// other operand, whatever that is.
pub(crate) fn literal(value: impl Into<f64>) -> Literal {
    Literal(value.into())
}

impl Operand for Literal {}

impl AsTerm for Literal {
    fn term(&self) -> Term<'_> {
        Term::Literal(self.0)
    }
}

impl Operand for Array {}

impl AsTerm for Array {
    fn term(&self) -> Term<'_> {
        Term::Array(self)
    }
}

impl<T: Operand> Operand for &T {}

impl<T: AsTerm> AsTerm for &T {
    fn term(&self) -> Term<'_> {
        (**self).term()
    }
}

macro_rules! scalars {
    ($($($type:ty),+ => |$value:ident| $term:expr;)+) => {$($(
        impl Operand for $type {}

        impl AsTerm for $type {
            fn term(&self) -> Term<'_> {
                let $value = *self;
                $term
            }
        }
    )+)+};
}

scalars! {
    bool => |value| Term::Bool(value);
    u8, u16, u32, u64, usize, i8, i16, i32, i64, isize => |value| Term::Integer(value as i128);
    f16, bf16, f32 => |value| Term::Float(value.into());
    f64 => |value| Term::Float(value);
    Complex32 => |value| Term::Complex(value);
}

/// The type of a result whose operands are arrays of the types `a` and `b`.
///
/// | operands | result |
/// | --- | --- |
/// | of one kind | the wider; `f16` with `bf16` gives `f32` |
/// | `bool` with any other | the other |
/// | an integer with a float | the float |
/// | `c64` with any other | `c64` |
/// | unsigned with signed | the narrowest signed type that holds both; with `u64`, `f64` |
///
/// ```
/// # use ferrofuse::{DType, promote_types};
/// assert_eq!(promote_types(DType::U8, DType::I8), DType::I16);
/// assert_eq!(promote_types(DType::I64, DType::BF16), DType::BF16);
/// ```
pub fn promote_types(a: DType, b: DType) -> DType {
    let (low, high) = if (Kind::of(a), a.size()) <= (Kind::of(b), b.size()) { (a, b) } else { (b, a) };
    match (Kind::of(low), Kind::of(high)) {
        _ if a == DType::C64 || b == DType::C64 => DType::C64,
        (Kind::Float, Kind::Float) if low != high && high.is_half() => DType::F32,
        (Kind::Unsigned, Kind::Signed) if low.size() >= high.size() => match low.size() {
            1 => DType::I16,
            2 => DType::I32,
            4 => DType::I64,
            _ => DType::F64,
        },
        _ => high,
    }
}

/// The type itself if it is a float, real or complex, and else `f32`.
pub(crate) fn as_float(dtype: DType) -> DType {
    if Kind::of(dtype) == Kind::Float { dtype } else { DType::F32 }
}

/// The type that a composed op computes in before it rounds once: `f32` for the half types.
pub(crate) fn working_type(dtype: DType) -> DType {
    if dtype.is_half() { DType::F32 } else { dtype }
}

/// The terms that are arrays.
pub(crate) fn arrays_among<'a>(terms: &[Term<'a>]) -> SmallVec<[&'a Array; 3]> {
    terms.iter().filter_map(|term| term.array()).collect()
}

impl<'a> Term<'a> {
    pub(crate) fn array(self) -> Option<&'a Array> {
        if let Term::Array(array) = self { Some(array) } else { None }
    }

    /// The type that several terms promote to.
    pub(crate) fn common_type(terms: &[Term]) -> DType {
        let arrays = terms.iter().filter_map(|term| term.array());
        let mut dtype = arrays.map(Array::dtype).reduce(promote_types).unwrap_or(DType::Bool);
        for term in terms {
            dtype = match term {
                Term::Integer(_) if dtype == DType::Bool => DType::I32,
                Term::Float(_) => as_float(dtype),
                Term::Complex(_) => DType::C64,
                _ => dtype,
            };
        }
        dtype
    }

    /// The shape that several terms broadcast to.
    pub(crate) fn common_shape(terms: &[Term]) -> Result<Dims> {
        shape::broadcast(terms.iter().filter_map(|term| term.array()).map(Array::shape))
    }

    /// The term as an array of this shape and type.
    #[inline(never)]
    pub(crate) fn spread(self, shape: &[usize], dtype: DType) -> Result<Cow<'a, Array>> {
        let op = match self {
            Term::Array(array) if array.dtype() == dtype && array.shape() == shape => return Ok(Cow::Borrowed(array)),
            Term::Array(array) => return Ok(Cow::Owned(array.cast(dtype)?.spread(shape)?)),
            Term::Literal(value) => Op::Literal(Scalar::from_f64(dtype, value)),
            _ => Op::Constant(self.constant(dtype)?.expect("any other term is a Rust scalar")),
        };
        Array::primitive(op, &[], shape, dtype).map(Cow::Owned)
    }

    /// The term as an element of this type, if it is a Rust scalar.
    pub(crate) fn constant(self, dtype: DType) -> Result<Option<Scalar>> {
        Ok(Some(match self {
            Term::Array(_) | Term::Literal(_) => return Ok(None),
            Term::Bool(value) => Scalar::from_i128(dtype, value.into()),
            Term::Float(value) => Scalar::from_f64(dtype, value),
            Term::Complex(value) => {
                ensure!(dtype == DType::C64, DType, "a complex number does not convert to {dtype}");
                element::scalar(value)
            }
            Term::Integer(value) => {
                let scalar = Scalar::from_i128(dtype, value);
                ensure!(!dtype.is_integer() || scalar.to_i128() == value, Value, "{value} does not fit in {dtype}");
                scalar
            }
        }))
    }
}
