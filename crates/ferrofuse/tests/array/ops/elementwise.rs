//! The element-wise ops.

use ferrofuse::{CloseOptions, DType, r#where};

use super::harness::{case, check};

#[test]
fn arithmetic() {
    check(&[
        case!(NUMBERS, "x + y", |x, y| x + y),
        case!(NUMBERS, "x - y", |x, y| x - y),
        case!(NUMBERS, "x * y", |x, y| x * y),
        case!(NUMBERS, "x / y", |x, y| x / y),
        case!(NUMBERS, "x % y", |x, y| x % y),
        case!(NUMBERS, "-x", |x| -x),
        case!(NUMBERS, "x * 3", |x| x * 3),
        case!(NUMBERS, "2 - x", |x| 2 - x),
        case!(NUMBERS, "1.5 / x", |x| 1.5 / x),
        case!(NUMBERS, "1 / x", |x| x.reciprocal()),
        case!(FLOATS, "np.power(positive, y)", |positive, y| positive.power(y)),
        case!(INTEGERS, "np.power(x, abs(y))", |x, y| x.power(y.abs())),
        case!(NUMBERS, "x ** 2", |x| x.power(2)),
        case!(NUMBERS, "x ** 3", |x| x.power(3)),
        case!(NUMBERS, "np.clip(x, 1, 3)", |x| x.clip(1, 3)),
        case!(NUMBERS, "np.clip(m, v, c)", |m, v, c| m.clip(v, c)),
        case!(ALL, "np.where(c, m, v)", |c, m, v| r#where(c, m, v)),
        case!(NUMBERS, "np.where(x > 1, 2, x)", |x| r#where(&x.greater(1), 2, x)),
        case!(NUMBERS, "np.floor_divide(x, y)", |x, y| x.floor_divide(y)),
        case!(ALL, "np.maximum(x, y)", |x, y| x.maximum(y)),
        case!(ALL, "np.minimum(x, y)", |x, y| x.minimum(y)),
        case!(NUMBERS, "np.abs(x)", |x| x.abs()),
        case!(NUMBERS, "np.sign(x)", |x| x.sign()),
        case!(NUMBERS, "np.square(x)", |x| x.square()),
        case!(NUMBERS, "np.floor(x)", |x| x.floor()),
        case!(NUMBERS, "np.ceil(x)", |x| x.ceil()),
        case!(NUMBERS, "np.round(x)", |x| x.round()),
        case!(NUMBERS, "np.trunc(x)", |x| x.trunc()),
    ]);
}

#[test]
fn bits() {
    check(&[
        case!(BITS, "x & y", |x, y| x & y),
        case!(BITS, "x | y", |x, y| x | y),
        case!(BITS, "x ^ y", |x, y| x ^ y),
        case!(INTEGERS, "x << y", |x, y| x << y),
        case!(INTEGERS, "x >> y", |x, y| x >> y),
        case!(BITS, "~x", |x| !x),
        case!(INTEGERS, "1 << x", |x| 1 << x),
        case!(FLOATS, "m.astype('f4').view('i4')", |m| m.astype(DType::F32).bitcast(DType::I32)),
        case!(ALL, "m.astype('i2')", |m| m.astype(DType::I16)),
    ]);
}

#[test]
fn comparisons() {
    check(&[
        case!(ALL, "np.equal(x, y)", |x, y| x.equal(y)),
        case!(ALL, "np.not_equal(x, y)", |x, y| x.not_equal(y)),
        case!(ALL, "np.less(x, y)", |x, y| x.less(y)),
        case!(ALL, "np.less_equal(x, y)", |x, y| x.less_equal(y)),
        case!(ALL, "np.greater(x, y)", |x, y| x.greater(y)),
        case!(ALL, "np.greater_equal(x, y)", |x, y| x.greater_equal(y)),
        case!(ALL, "np.logical_and(x, y)", |x, y| x.logical_and(y)),
        case!(ALL, "np.logical_or(x, y)", |x, y| x.logical_or(y)),
        case!(ALL, "np.logical_xor(x, y)", |x, y| x.logical_xor(y)),
        case!(ALL, "np.logical_not(x)", |x| x.logical_not()),
        case!(ALL, "np.isnan(x)", |x| x.isnan()),
        case!(ALL, "np.isinf(x)", |x| x.isinf()),
        case!(ALL, "np.isfinite(x)", |x| x.isfinite()),
        case!(NUMBERS, "np.isposinf(x)", |x| x.isposinf()),
        case!(NUMBERS, "np.isneginf(x)", |x| x.isneginf()),
        case!(NUMBERS, "np.isclose(x, y)", |x, y| x.isclose(y)),
        case!(FLOATS, "np.isclose(x, y, 0.3, 0.9, True)", |x, y| x
            .isclose_with(y, CloseOptions::new().rtol(0.3).atol(0.9).equal_nan(true))),
        case!(NUMBERS, "np.allclose(x, x)", |x| x.allclose(x)),
        case!(NUMBERS, "np.allclose(x, y)", |x, y| x.allclose(y)),
        case!(FLOATS, "np.allclose(x, y, atol=8)", |x, y| x.allclose_with(y, CloseOptions::new().atol(8.0))),
        case!(ALL, "np.array_equal(x, x)", |x| x.array_equal(x)),
        case!(ALL, "np.array_equal(x, y)", |x, y| x.array_equal(y)),
    ]);
}

#[test]
fn exponentials() {
    check(&[
        case!(NUMBERS, "np.exp(x)", |x| x.exp()),
        case!(FLOATS, "np.exp2(x)", |x| x.exp2()),
        case!(FLOATS, "np.expm1(x)", |x| x.expm1()),
        case!(FLOATS, "np.sqrt(positive)", |positive| positive.sqrt()),
        case!(FLOATS, "np.log(positive)", |positive| positive.log()),
        case!(FLOATS, "np.log10(positive)", |positive| positive.log10()),
        case!(FLOATS, "np.log1p(positive)", |positive| positive.log1p()),
        case!(NUMBERS, "np.log2(positive)", |positive| positive.log2()),
        case!(NUMBERS, "np.logaddexp(x, y)", |x, y| x.logaddexp(y)),
        case!(FLOATS, "np.logaddexp(m, m)", |m| m.logaddexp(m)),
        case!(FLOATS, "t(positive).rsqrt()", |positive| positive.rsqrt()),
        case!(FLOATS, "t(x).sigmoid()", |x| x.sigmoid()),
        case!(FLOATS, "t(x).erf()", |x| x.erf()),
        case!(FLOATS, "t(unit).erfinv()", |unit| unit.erfinv()),
    ]);
}

#[test]
fn angles() {
    check(&[
        case!(FLOATS, "np.sin(x)", |x| x.sin()),
        case!(FLOATS, "np.cos(x)", |x| x.cos()),
        case!(FLOATS, "np.tan(x)", |x| x.tan()),
        case!(FLOATS, "np.arctan(x)", |x| x.arctan()),
        case!(FLOATS, "np.degrees(x)", |x| x.degrees()),
        case!(FLOATS, "np.radians(x)", |x| x.radians()),
        case!(FLOATS, "np.arcsin(unit)", |unit| unit.arcsin()),
        case!(FLOATS, "np.arccos(unit)", |unit| unit.arccos()),
        case!(NUMBERS, "np.arctan2(x, y)", |x, y| x.arctan2(y)),
    ]);
}

#[test]
fn hyperbolic_functions() {
    check(&[
        case!(FLOATS, "np.sinh(x)", |x| x.sinh()),
        case!(FLOATS, "np.cosh(x)", |x| x.cosh()),
        case!(FLOATS, "np.tanh(x)", |x| x.tanh()),
        case!(FLOATS, "np.arcsinh(x)", |x| x.arcsinh()),
        case!(FLOATS, "np.arccosh(above_one)", |above_one| above_one.arccosh()),
        case!(FLOATS, "np.arctanh(unit)", |unit| unit.arctanh()),
    ]);
}
