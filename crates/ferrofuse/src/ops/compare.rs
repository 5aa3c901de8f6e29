//! Ops that give bools: comparisons, logic, and tests of floats.

use ferrofuse_ir::{BinaryOp, UnaryOp};

use super::elementwise::{binary, binary_functions, same, unary_functions};
use super::helpers::example;
use super::promote::{AsTerm, Operand, Term, arrays_among, as_float, literal, working_type};
use crate::{Array, DType, Result};

/// The settings of [`Array::isclose_with`] and [`Array::allclose_with`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct CloseOptions {
    rtol: f64,
    atol: f64,
    equal_nan: bool,
}

impl CloseOptions {
    /// NumPy's defaults: `rtol` is 1e-5, `atol` is 1e-8, and a NaN is close to nothing.
    pub fn new() -> CloseOptions {
        CloseOptions { rtol: 1e-5, atol: 1e-8, equal_nan: false }
    }

    /// The relative tolerance, which is multiplied by the second operand's magnitude.
    pub fn rtol(self, rtol: f64) -> CloseOptions {
        CloseOptions { rtol, ..self }
    }

    /// The absolute tolerance.
    pub fn atol(self, atol: f64) -> CloseOptions {
        CloseOptions { atol, ..self }
    }

    /// Whether two NaNs are close.
    pub fn equal_nan(self, equal_nan: bool) -> CloseOptions {
        CloseOptions { equal_nan, ..self }
    }
}

impl Default for CloseOptions {
    fn default() -> CloseOptions {
        CloseOptions::new()
    }
}

impl Array {
    binary_functions! {
        /// Whether each pair is equal.
        equal => Eq(0, 1) in same, "[1, 2, 3]" with 2 gives bool "[false, true, false]";
        /// Whether each pair differs.
        not_equal => Ne(0, 1) in same, "[1, 2, 3]" with 2 gives bool "[true, false, true]";
        /// `self < other`.
        less => Lt(0, 1) in same, "[1, 2, 3]" with 2 gives bool "[true, false, false]";
        /// `self <= other`.
        less_equal => Le(0, 1) in same, "[1, 2, 3]" with 2 gives bool "[true, true, false]";
        /// `self > other`.
        greater => Lt(1, 0) in same, "[1, 2, 3]" with 2 gives bool "[false, false, true]";
        /// `self >= other`.
        greater_equal => Le(1, 0) in same, "[1, 2, 3]" with 2 gives bool "[false, true, true]";
        /// Whether both of each pair are true or not zero. For bools, this is `&`.
        logical_and => And(0, 1) in as_bool, "[0, 2]" with true gives bool "[false, true]";
        /// Whether either of each pair is true or not zero. For bools, this is `|`.
        logical_or => Or(0, 1) in as_bool, "[0, 2]" with false gives bool "[false, true]";
        /// Whether just one of each pair is true or not zero. For bools, this is `^`.
        logical_xor => Xor(0, 1) in as_bool, "[0, 2]" with true gives bool "[true, false]";
    }

    unary_functions! {
        /// Whether each element is false or zero. For bools, this is `!`.
        logical_not => |x| x.cast(DType::Bool)?.unary(UnaryOp::Not), "[0, 2]" gives bool "[true, false]";
        /// Whether each element is a NaN.
        isnan => |x| Ok(x.not_equal(x)), "[1.0, f32::NAN]" gives bool "[false, true]";
        /// Whether each element is infinite, with either sign.
        isinf => |x| is_infinite(x), "[1.0, -f32::INFINITY]" gives bool "[false, true]";
        /// Whether each element is plus infinity.
        isposinf => |x| Ok(x.as_floats()?.equal(literal(f64::INFINITY))),
            "[f32::INFINITY, -f32::INFINITY]" gives bool "[true, false]";
        /// Whether each element is minus infinity.
        isneginf => |x| Ok(x.as_floats()?.equal(literal(f64::NEG_INFINITY))),
            "[f32::INFINITY, -f32::INFINITY]" gives bool "[false, true]";
        /// Whether each element is neither infinite nor a NaN.
        isfinite => |x| is_finite(x),
            "[1.0, f32::INFINITY, f32::NAN]" gives bool "[true, false, false]";
    }

    /// Whether each pair is equal, or finite with `|self - other| <= atol + rtol · |other|`; see [`CloseOptions::new`].
    #[doc = example!("assert_eq!(Array::from([1.000001f32, 1.1]).isclose(1.0).to_vec::<bool>()?, [true, false]);")]
    #[track_caller]
    pub fn isclose(&self, other: impl Operand) -> Array {
        let terms = [self.term(), other.term()];
        Array::op("isclose", &arrays_among(&terms), || close(terms, CloseOptions::new()))
    }

    /// [`Array::isclose`] with settings.
    #[doc = example!("assert!(Array::scalar(1.1f32).isclose_with(1, CloseOptions::new().rtol(0.2)).item::<bool>()?);")]
    #[track_caller]
    pub fn isclose_with(&self, other: impl Operand, options: CloseOptions) -> Array {
        let terms = [self.term(), other.term()];
        Array::op("isclose_with", &arrays_among(&terms), || close(terms, options))
    }

    /// Whether [`Array::isclose`] holds everywhere, as one bool.
    #[doc = example!("assert!(Array::from([1.000001f32, 1.0]).allclose(1.0).item::<bool>()?);")]
    #[track_caller]
    pub fn allclose(&self, other: impl Operand) -> Array {
        Array::op("allclose", &arrays_among(&[self.term(), other.term()]), || Ok(self.isclose(&other).all(..)))
    }

    /// [`Array::allclose`] with settings.
    #[doc = example!(
        "let x = Array::from([1.0, f32::NAN]);",
        "assert!(x.allclose_with(&x, CloseOptions::new().equal_nan(true)).item::<bool>()?);",
    )]
    #[track_caller]
    pub fn allclose_with(&self, other: impl Operand, options: CloseOptions) -> Array {
        let terms = [self.term(), other.term()];
        Array::op("allclose_with", &arrays_among(&terms), || Ok(close(terms, options)?.all(..)))
    }

    /// Whether two arrays have the same shape and equal elements, as one bool.
    #[doc = example!("assert!(Array::arange(2).array_equal(&Array::from([0, 1])).item::<bool>()?);")]
    #[track_caller]
    pub fn array_equal(&self, other: &Array) -> Array {
        Array::op("array_equal", &[self, other], || {
            if self.shape() == other.shape() { Ok(self.equal(other).all(..)) } else { Ok(Array::scalar(false)) }
        })
    }

    pub(super) fn as_floats(&self) -> Result<Array> {
        self.cast(as_float(self.dtype()))
    }
}

fn is_infinite(x: &Array) -> Result<Array> {
    if x.is_complex() {
        return Ok(x.real().isinf() | x.imag().isinf());
    }
    Ok(x.as_floats()?.abs().isposinf())
}

fn is_finite(x: &Array) -> Result<Array> {
    if x.is_complex() {
        return Ok(x.real().isfinite() & x.imag().isfinite());
    }
    Ok(x.as_floats()?.abs().less(literal(f64::INFINITY)))
}

fn as_bool(_: DType) -> DType {
    DType::Bool
}

fn close(terms: [Term; 2], options: CloseOptions) -> Result<Array> {
    let (shape, dtype) = (Term::common_shape(&terms)?, working_type(as_float(Term::common_type(&terms))));
    let (a, b) = (&*terms[0].spread(&shape, dtype)?, &*terms[1].spread(&shape, dtype)?);
    let near = (a - b).abs().less_equal(b.abs() * options.rtol + options.atol);
    let close = a.equal(b) | (near & b.isfinite());
    Ok(if options.equal_nan { close | (a.isnan() & b.isnan()) } else { close })
}
