//! What all element-wise ops are built from: casts, `where`, and primitives with broadcasting and promotion.

use ferrofuse_ir::{BinaryOp, UnaryOp};

use super::helpers::example;
use super::promote::{AsTerm, Operand, Term, arrays_among, as_float, working_type};
use crate::error::ensure;
use crate::graph::Op;
use crate::runtime::times_kernels;
use crate::{Array, DType, Result};

/// Takes `a` where `condition` is true or not zero, and `b` elsewhere. All three broadcast.
#[doc = example!(
    "let x = Array::from([-2, 3]);",
    "assert_eq!(r#where(&x.greater(0), &x, 0).to_vec::<i32>()?, [0, 3]);",
)]
#[track_caller]
#[inline(never)]
pub fn r#where(condition: &Array, a: impl Operand, b: impl Operand) -> Array {
    select([condition.term(), a.term(), b.term()])
}

#[track_caller]
fn select(terms: [Term; 3]) -> Array {
    Array::op("where", &arrays_among(&terms), || {
        let (shape, dtype) = (Term::common_shape(&terms)?, Term::common_type(&terms[1..]));
        let (a, b) = (terms[1].spread(&shape, dtype)?, terms[2].spread(&shape, dtype)?);
        Array::primitive(Op::Select, &[&*terms[0].spread(&shape, DType::Bool)?, &a, &b], &shape, dtype)
    })
}

/// Applies `op` in the type that `adjust` makes of the operands' common one.
#[track_caller]
pub(super) fn binary(name: &'static str, op: BinaryOp, terms: [Term; 2], adjust: fn(DType) -> DType) -> Array {
    if let Some(result) = binary_without_conversion(op, &terms, adjust) {
        return result;
    }
    Array::op(name, &arrays_among(&terms), || {
        let (shape, dtype) = (Term::common_shape(&terms)?, adjust(Term::common_type(&terms)));
        ensure!(op.accepts(dtype), DType, "it is not defined for {dtype}");
        let (a, result) = (terms[0].spread(&shape, dtype)?, if op.is_comparison() { DType::Bool } else { dtype });
        match terms[1].constant(dtype)?.filter(|_| a.0.trace().is_none()) {
            Some(b) => Array::primitive(Op::WithConstant(op, b), &[&a], &shape, result),
            None => Array::primitive(Op::Binary(op), &[&a, &*terms[1].spread(&shape, dtype)?], &shape, result),
        }
    })
}

/// The fast path of [`binary`], for operands that need neither promotion nor broadcasting.
///
/// It makes a single node, so it can do without the frame of [`Array::op`], which costs about as much as the node. All
/// errors are left to the general path.
fn binary_without_conversion(op: BinaryOp, terms: &[Term; 2], adjust: fn(DType) -> DType) -> Option<Array> {
    let (a, dtype) = (terms[0].array()?, adjust(Term::common_type(terms)));
    if a.dtype() != dtype || a.is_complex() || !op.accepts(dtype) || times_kernels() {
        return None;
    }
    let result = if op.is_comparison() { DType::Bool } else { dtype };
    match terms[1].array() {
        Some(b) if b.dtype() == dtype && b.shape() == a.shape() => {
            Array::primitive(Op::Binary(op), &[a, b], a.shape(), result).ok()
        }
        None if a.0.trace().is_none() => {
            let constant = terms[1].constant(dtype).ok().flatten()?;
            Array::primitive(Op::WithConstant(op, constant), &[a], a.shape(), result).ok()
        }
        _ => None,
    }
}

pub(super) fn same(dtype: DType) -> DType {
    dtype
}

/// Runs `formula` on both operands as floats of at least 32 bits, and rounds its result once.
#[track_caller]
pub(super) fn float_formula(name: &'static str, terms: [Term; 2], formula: fn(&Array, &Array) -> Array) -> Array {
    Array::op(name, &arrays_among(&terms), || {
        let (shape, dtype) = (Term::common_shape(&terms)?, as_float(Term::common_type(&terms)));
        let [a, b] = terms.map(|term| term.spread(&shape, working_type(dtype)));
        formula(&*a?, &*b?).cast(dtype)
    })
}

/// Methods of one array. Each entry has a formula and, for its example, inputs and the type and values of the results.
macro_rules! unary_functions {
    ($(
        $(#[$doc:meta])* $name:ident => |$x:ident| $body:expr, $input:literal gives $type:ident $result:literal;
    )+) => {$(
        $(#[$doc])*
        #[doc = $crate::ops::example!(
            concat!("let y = Array::from(", $input, ").", stringify!($name), "();"),
            concat!("assert_eq!(y.to_vec::<", stringify!($type), ">()?, ", $result, ");"),
        )]
        #[track_caller]
        #[inline(never)]
        pub fn $name(&self) -> Array {
            let $x = self;
            Array::op(stringify!($name), &[self], || $body)
        }
    )+};
}

/// Methods of two operands that are one primitive, with the order of its operands and a function that adjusts their type.
macro_rules! binary_functions {
    ($(
        $(#[$doc:meta])* $name:ident => $op:ident($a:tt, $b:tt) in $adjust:expr,
        $input:literal with $other:literal gives $type:ident $result:literal;
    )+) => {$(
        $(#[$doc])*
        #[doc = $crate::ops::example!(
            concat!("let y = Array::from(", $input, ").", stringify!($name), "(", stringify!($other), ");"),
            concat!("assert_eq!(y.to_vec::<", stringify!($type), ">()?, ", $result, ");"),
        )]
        #[track_caller]
        #[inline(never)]
        pub fn $name(&self, other: impl Operand) -> Array {
            let terms = (self.term(), other.term());
            binary(stringify!($name), BinaryOp::$op, [terms.$a, terms.$b], $adjust)
        }
    )+};
}

pub(super) use {binary_functions, unary_functions};

impl Array {
    /// The elements converted to another type.
    ///
    /// Floats round to the nearest even. To an integer they are truncated and saturate, and NaN gives 0. Integers
    /// wrap. A complex number converts only to a bool.
    #[doc = example!("assert_eq!(Array::from([1.9f32, 300.0]).astype(DType::U8).to_vec::<u8>()?, [1, 255]);")]
    #[track_caller]
    #[inline(never)]
    pub fn astype(&self, dtype: DType) -> Array {
        Array::op("astype", &[self], || self.cast(dtype))
    }

    #[inline(never)]
    pub(crate) fn cast(&self, dtype: DType) -> Result<Array> {
        if self.dtype() == dtype { Ok(self.clone()) } else { Array::primitive(Op::Cast, &[self], self.shape(), dtype) }
    }

    /// The bits of each element as another type of the same size.
    #[doc = example!("assert_eq!(Array::scalar(1.0f32).bitcast(DType::U32).item::<u32>()?, 0x3f80_0000);")]
    #[track_caller]
    #[inline(never)]
    pub fn bitcast(&self, dtype: DType) -> Array {
        Array::op("bitcast", &[self], || {
            let fits = self.dtype().size() == dtype.size() && ![self.dtype(), dtype].contains(&DType::Bool);
            ensure!(fits, DType, "{} and {dtype} must be numbers of one size", self.dtype());
            Array::primitive(Op::Bitcast, &[self], self.shape(), dtype)
        })
    }

    /// Applies `op` in the array's own type.
    pub(super) fn unary(&self, op: UnaryOp) -> Result<Array> {
        ensure!(op.accepts(self.dtype()) || self.is_complex(), DType, "it is not defined for {}", self.dtype());
        Array::primitive(Op::Unary(op), &[self], self.shape(), self.dtype())
    }
}
