//! Operations on single values give what NumPy and C give.

use std::f64::consts::{E, FRAC_PI_4, LN_2};

use ferrofuse_ir::BinaryOp::*;
use ferrofuse_ir::DType::*;
use ferrofuse_ir::UnaryOp::*;
use ferrofuse_ir::{BinaryOp, DType, Scalar};

fn floats(op: BinaryOp, dtype: DType, a: f64, b: f64) -> f64 {
    op.apply(Scalar::from_f64(dtype, a), Scalar::from_f64(dtype, b)).to_f64()
}

#[test]
fn integers_floor_wrap_and_never_trap() {
    let (min, max) = (i128::from(i64::MIN), i128::from(u64::MAX));
    let cases = [
        (Div, I32, -7, 2, -4),
        (Div, I32, 7, -2, -4),
        (Div, I32, -7, -2, 3),
        (Div, U8, 7, 0, 0),
        (Div, I64, min, -1, min),
        (Rem, I32, -7, 2, 1),
        (Rem, I32, 7, -2, -1),
        (Rem, I32, 7, 0, 0),
        (Rem, I64, min, -1, 0),
        (Add, I8, 127, 1, -128),
        (Sub, U16, 0, 1, 65535),
        (Mul, U64, max, max, 1),
        (Pow, I32, -2, 3, -8),
        (Pow, U8, 3, 7, 139),
        (Pow, I32, 0, 0, 1),
        (Pow, I32, 2, -1, 0),
        (Pow, I32, -1, -3, -1),
        (Shl, I8, 1, 7, -128),
        (Shl, U64, max, 64, 0),
        (Shl, I32, 1, -1, 0),
        (Shr, I32, -8, 1, -4),
        (Shr, I32, -8, 32, -1),
        (Shr, U32, 1 << 31, 32, 0),
        (Lt, U64, 1, max, 1),
        (Max, Bool, 0, 1, 1),
        (Xor, Bool, 1, 1, 0),
    ];
    for (op, dtype, a, b, expected) in cases {
        let result = op.apply(Scalar::from_i128(dtype, a), Scalar::from_i128(dtype, b));
        assert_eq!(result.to_i128(), expected, "{op:?}({a}, {b}) in {dtype}");
    }
    for (op, dtype, x, expected) in [(Abs, I8, -128, -128), (Neg, U8, 1, 255), (Not, Bool, 1, 0), (Not, I32, 5, -6)] {
        assert_eq!(op.apply(Scalar::from_i128(dtype, x)).to_i128(), expected, "{op:?}({x}) in {dtype}");
    }
}

#[test]
fn float_functions_match_known_values() {
    let cases = [
        (Round, 2.5, 2.0),
        (Round, -3.5, -4.0),
        (Floor, -0.5, -1.0),
        (Ceil, 0.1, 1.0),
        (Rsqrt, 16.0, 0.25),
        (Exp, 1.0, E),
        (Log, 2.0, LN_2),
        (Expm1, 1e-20, 1e-20),
        (Log1p, 1e-20, 1e-20),
        (Sin, 1e5, 0.03574879797201651),
        (Cos, 1e5, -0.9993608074382124),
        (Tanh, 50.0, 1.0),
        (Sigmoid, -1000.0, 0.0),
        (Sigmoid, LN_2, 2.0 / 3.0),
        (Erf, 1.0, 0.8427007929497149),
    ];
    for (op, x, expected) in cases {
        let result = op.apply(Scalar::from_f64(F64, x)).to_f64();
        assert!((result - expected).abs() <= 1e-15 * expected.abs(), "{op:?}({x}) = {result}");
    }
}

#[test]
fn float_pairs_follow_numpy() {
    assert_eq!(floats(Pow, F32, -2.0, 3.0), -8.0);
    assert_eq!(floats(Pow, F32, f64::NAN, 0.0), 1.0);
    assert_eq!(floats(Rem, F32, -7.5, 2.0), 0.5);
    assert_eq!(floats(Rem, F32, -1.0, f64::INFINITY), f64::INFINITY);
    assert!(floats(Rem, F32, 4.0, -2.0).is_sign_negative());
    assert_eq!(floats(Atan2, F64, 1.0, 1.0), FRAC_PI_4);
    assert!(floats(Max, F32, 1.0, f64::NAN).is_nan() && floats(Min, F32, f64::NAN, 1.0).is_nan());
    assert_eq!([Eq, Ne, Lt, Le].map(|op| floats(op, F32, f64::NAN, f64::NAN)), [0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn results_round_to_their_own_type() {
    assert_eq!(floats(Add, BF16, 256.0, 1.0), 256.0);
    assert_eq!(floats(Add, BF16, 256.0, 3.0), 260.0);
    assert_eq!(floats(Mul, F16, 256.0, 256.0), f64::INFINITY);
    assert_eq!(floats(Div, F32, 1.0, 3.0), f64::from(1.0f32 / 3.0));
}
