//! Arithmetic that has no operator, and rounding.

use ferrofuse_ir::{BinaryOp, Kind, UnaryOp};

use super::elementwise::{binary, binary_functions, float_formula, same, unary_functions};
use super::helpers::example;
use super::promote::{AsTerm, Operand, Term, arrays_among, literal};
use crate::{Array, DType, Result, bf16, f16, r#where};

impl Array {
    unary_functions! {
        /// The absolute value.
        abs => |x| x.unary(UnaryOp::Abs), "[-2, 3]" gives i32 "[2, 3]";
        /// -1, 0 or 1, by the sign; NaN stays.
        sign => |x| Ok(sign(&x.stop_gradient())), "[-2, 0, 3]" gives i32 "[-1, 0, 1]";
        /// Each element times itself.
        square => |x| Ok(x * x), "[-2, 3]" gives i32 "[4, 9]";
        /// `1 / x`, as a float.
        reciprocal => |x| Ok(literal(1) / x), "[2, -4]" gives f32 "[0.5, -0.25]";
        /// The largest integer not above each element.
        floor => |x| x.rounded(UnaryOp::Floor), "[-1.5f32, 1.5]" gives f32 "[-2.0, 1.0]";
        /// The smallest integer not below each element.
        ceil => |x| x.rounded(UnaryOp::Ceil), "[-1.5f32, 1.5]" gives f32 "[-1.0, 2.0]";
        /// The nearest integer, with ties to even.
        round => |x| x.rounded(UnaryOp::Round), "[0.7f32, 1.5, 2.5]" gives f32 "[1.0, 2.0, 2.0]";
        /// Each element rounded toward zero.
        trunc => |x| Ok(r#where(&x.less(literal(0)), x.ceil(), x.floor())), "[-1.5f32, 1.5]" gives f32 "[-1.0, 1.0]";
    }

    binary_functions! {
        /// The larger of each pair; NaN if either is.
        maximum => Max(0, 1) in same, "[-2, 3]" with 0 gives i32 "[0, 3]";
        /// The smaller of each pair; NaN if either is.
        minimum => Min(0, 1) in same, "[-2, 3]" with 0 gives i32 "[-2, 0]";
    }

    /// Each element clamped to `low..=high`. Where `low` is above `high`, it is `high`.
    #[doc = example!("assert_eq!(Array::from([-2, 1, 5]).clip(0, 3).to_vec::<i32>()?, [0, 1, 3]);")]
    #[track_caller]
    pub fn clip(&self, low: impl Operand, high: impl Operand) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, low: Term, high: Term) -> Array {
            let inputs = arrays_among(&[x.term(), low, high]);
            Array::op("clip", &inputs, || {
                let at_least_low = binary("maximum", BinaryOp::Max, [x.term(), low], same);
                Ok(binary("minimum", BinaryOp::Min, [at_least_low.term(), high], same))
            })
        }
        inner(self, low.term(), high.term())
    }

    /// The quotient, rounded toward minus infinity, which matches the remainder of `%`.
    ///
    /// An integer divided by 0 gives 0, and the smallest one divided by -1 gives itself.
    #[doc = example!("assert_eq!(Array::from([-7, 7]).floor_divide(2).to_vec::<i32>()?, [-4, 3]);")]
    #[track_caller]
    pub fn floor_divide(&self, other: impl Operand) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, other: Term) -> Array {
            let terms = [x.term(), other];
            if Kind::of(Term::common_type(&terms)) == Kind::Float {
                float_formula("floor_divide", terms, floor_quotient)
            } else {
                binary("floor_divide", BinaryOp::Div, terms, same)
            }
        }
        inner(self, other.term())
    }

    /// Each element to a power. An integer to a negative power is 0, unless it is 1 or -1.
    #[doc = example!("assert_eq!(Array::from([2, -3]).power(5).to_vec::<i32>()?, [32, -243]);")]
    #[track_caller]
    pub fn power(&self, exponent: impl Operand) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, exponent: Term) -> Array {
            let terms = [x.term(), exponent];
            // Squares and cubes are common, and far cheaper as products.
            match (Kind::of(x.dtype()) == Kind::Float, terms[1]) {
                (true, Term::Integer(2) | Term::Float(2.0)) => {
                    float_formula("power", [terms[0]; 2], |base, _| base * base)
                }
                (true, Term::Integer(3) | Term::Float(3.0)) => {
                    float_formula("power", [terms[0]; 2], |base, _| base * base * base)
                }
                _ => binary("power", BinaryOp::Pow, terms, same),
            }
        }
        inner(self, exponent.term())
    }

    /// Each NaN as 0, and each infinity as the finite number nearest to it.
    #[doc = example!("assert_eq!(Array::from([f32::NAN, f32::INFINITY]).nan_to_num().to_vec::<f32>()?, [0.0, f32::MAX]);")]
    #[track_caller]
    pub fn nan_to_num(&self) -> Array {
        Array::op("nan_to_num", &[self], || {
            let largest = match self.dtype() {
                DType::C64 => return Ok(self.view_as_real().nan_to_num().view_as_complex()),
                DType::F16 => f16::MAX.into(),
                DType::BF16 => bf16::MAX.into(),
                DType::F32 => f32::MAX.into(),
                DType::F64 => f64::MAX,
                _ => return Ok(self.clone()),
            };
            Ok(r#where(&self.isnan(), literal(0), self).clip(literal(-largest), literal(largest)))
        })
    }

    fn rounded(&self, op: UnaryOp) -> Result<Array> {
        if Kind::of(self.dtype()) == Kind::Float { self.unary(op) } else { Ok(self.clone()) }
    }
}

fn sign(x: &Array) -> Array {
    r#where(&x.greater(literal(0)), literal(1), r#where(&x.less(literal(0)), literal(-1), x))
}

/// Uses the exact remainder, since `a / b` may round up to an integer above the true quotient.
fn floor_quotient(a: &Array, b: &Array) -> Array {
    let remainder = a % b;
    let quotient = r#where(&b.equal(literal(0)), a, a - &remainder) / b;
    r#where(&remainder.isinf(), literal(-1), quotient).round()
}
