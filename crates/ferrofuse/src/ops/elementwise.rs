//! Functions of each element, with broadcasting and promotion.

use ferrofuse_ir::{BinaryOp, UnaryOp};

use super::promote::{Operand, Term, arrays_among, as_float, literal, working_type};
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, DType, Result};

/// Takes `a` where `condition` is true or not zero, and `b` elsewhere. All three broadcast.
#[track_caller]
pub fn r#where(condition: &Array, a: impl Operand, b: impl Operand) -> Array {
    let terms = [condition.term(), a.term(), b.term()];
    Array::op("where", &arrays_among(&terms), || {
        let (shape, dtype) = (Term::common_shape(&terms)?, Term::common_type(&terms[1..]));
        let (a, b) = (terms[1].spread(&shape, dtype)?, terms[2].spread(&shape, dtype)?);
        Array::primitive(Op::Select, &[&*terms[0].spread(&shape, DType::Bool)?, &a, &b], &shape, dtype)
    })
}

/// Applies `op` in the type that `adjust` makes of the operands' common one.
#[track_caller]
pub(super) fn binary(name: &'static str, op: BinaryOp, terms: [Term; 2], adjust: fn(DType) -> DType) -> Array {
    Array::op(name, &arrays_among(&terms), || {
        let (shape, dtype) = (Term::common_shape(&terms)?, adjust(Term::common_type(&terms)));
        ensure!(op.accepts(dtype), DType, "it is not defined for {dtype}");
        let (a, b) = (terms[0].spread(&shape, dtype)?, terms[1].spread(&shape, dtype)?);
        Array::primitive(Op::Binary(op), &[&a, &b], &shape, if op.is_comparison() { DType::Bool } else { dtype })
    })
}

pub(super) fn same(dtype: DType) -> DType {
    dtype
}

macro_rules! float_functions {
    ($($(#[$doc:meta])* $name:ident => $op:ident;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Array {
            self.unary(stringify!($name), UnaryOp::$op, as_float(self.dtype()))
        }
    )+};
}

macro_rules! binary_functions {
    ($($(#[$doc:meta])* $name:ident($a:tt, $b:tt) => $op:ident;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Array {
            let terms = (self.term(), other.term());
            binary(stringify!($name), BinaryOp::$op, [terms.$a, terms.$b], same)
        }
    )+};
}

impl Array {
    /// The elements converted to another type.
    ///
    /// Floats round to the nearest even. To an integer they are cut toward zero and saturate, and NaN gives 0. Integers
    /// wrap.
    #[track_caller]
    pub fn astype(&self, dtype: DType) -> Array {
        Array::op("astype", &[self], || self.cast(dtype))
    }

    pub(crate) fn cast(&self, dtype: DType) -> Result<Array> {
        if self.dtype() == dtype { Ok(self.clone()) } else { Array::primitive(Op::Cast, &[self], self.shape(), dtype) }
    }

    /// The bits of each element as another type of the same size.
    #[track_caller]
    pub fn bitcast(&self, dtype: DType) -> Array {
        Array::op("bitcast", &[self], || {
            let fits = self.dtype().size() == dtype.size() && ![self.dtype(), dtype].contains(&DType::Bool);
            ensure!(fits, DType, "{} and {dtype} must be numbers of one size", self.dtype());
            Array::primitive(Op::Bitcast, &[self], self.shape(), dtype)
        })
    }

    #[track_caller]
    pub(super) fn unary(&self, name: &'static str, op: UnaryOp, dtype: DType) -> Array {
        Array::op(name, &[self], || {
            ensure!(op.accepts(dtype), DType, "it is not defined for {dtype}");
            Array::primitive(Op::Unary(op), &[&self.cast(dtype)?], self.shape(), dtype)
        })
    }

    /// The absolute value.
    #[track_caller]
    pub fn abs(&self) -> Array {
        self.unary("abs", UnaryOp::Abs, self.dtype())
    }

    /// Each element times itself.
    #[track_caller]
    pub fn square(&self) -> Array {
        Array::op("square", &[self], || Ok(self * self))
    }

    /// Each element brought into `low..=high`.
    #[track_caller]
    pub fn clip(&self, low: impl Operand, high: impl Operand) -> Array {
        Array::op("clip", &arrays_among(&[self.term(), low.term(), high.term()]), || {
            Ok(self.maximum(&low).minimum(&high))
        })
    }

    /// `ln(eᵃ + eᵇ)`, without overflow.
    #[track_caller]
    pub fn logaddexp(&self, other: impl Operand) -> Array {
        let terms = [self.term(), other.term()];
        Array::op("logaddexp", &arrays_among(&terms), || {
            let (shape, dtype) = (Term::common_shape(&terms)?, as_float(Term::common_type(&terms)));
            let (a, b) = (terms[0].spread(&shape, working_type(dtype))?, terms[1].spread(&shape, working_type(dtype))?);
            let first = a.greater(&*b);
            let (high, low) = (r#where(&first, &*a, &*b), r#where(&first, &*b, &*a));
            let tied = a.equal(&*b) & a.abs().equal(literal(f64::INFINITY));
            (&high + r#where(&tied, literal(0), low - &high).exp().log1p()).cast(dtype)
        })
    }

    float_functions! {
        /// `eˣ`.
        exp => Exp;
        /// The natural logarithm.
        log => Log;
        /// The square root.
        sqrt => Sqrt;
        /// One over the square root.
        rsqrt => Rsqrt;
        /// The sine.
        sin => Sin;
        /// The cosine.
        cos => Cos;
        /// The hyperbolic tangent.
        tanh => Tanh;
        /// `1 / (1 + e⁻ˣ)`.
        sigmoid => Sigmoid;
        /// `ln(1 + x)`, accurate near 0.
        log1p => Log1p;
        /// The error function.
        erf => Erf;
    }

    binary_functions! {
        /// The larger of each pair; NaN if either is.
        maximum(0, 1) => Max;
        /// The smaller of each pair; NaN if either is.
        minimum(0, 1) => Min;
        /// The quotient of integers, rounded toward minus infinity. Dividing by 0 gives 0.
        floor_divide(0, 1) => Div;
        /// Whether each pair is equal.
        equal(0, 1) => Eq;
        /// Whether each pair differs.
        not_equal(0, 1) => Ne;
        /// `self < other`.
        less(0, 1) => Lt;
        /// `self <= other`.
        less_equal(0, 1) => Le;
        /// `self > other`.
        greater(1, 0) => Lt;
        /// `self >= other`.
        greater_equal(1, 0) => Le;
    }
}
