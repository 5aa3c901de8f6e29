//! What each operation gives for single values: the reference for back ends, and the means of constant folding.

use crate::{BinaryOp, DType, Scalar, UnaryOp};

impl UnaryOp {
    /// The result for one value. Floats are computed in `f64` and then rounded.
    ///
    /// # Panics
    /// May panic unless the operation [accepts](UnaryOp::accepts) the value's type.
    pub fn apply(self, x: Scalar) -> Scalar {
        let dtype = x.dtype();
        if dtype.is_float() {
            return Scalar::from_f64(dtype, self.of_float(x.to_f64()));
        }
        let x = x.to_i128();
        let result = match self {
            UnaryOp::Neg => -x,
            UnaryOp::Abs => x.abs(),
            UnaryOp::Not if dtype == DType::Bool => 1 - x,
            UnaryOp::Not => !x,
            _ => panic!("{self:?} is not defined for {dtype}"),
        };
        Scalar::from_i128(dtype, result)
    }

    fn of_float(self, x: f64) -> f64 {
        match self {
            UnaryOp::Neg => -x,
            UnaryOp::Abs => x.abs(),
            UnaryOp::Floor => x.floor(),
            UnaryOp::Ceil => x.ceil(),
            UnaryOp::Round => x.round_ties_even(),
            UnaryOp::Sqrt => x.sqrt(),
            UnaryOp::Rsqrt => 1.0 / x.sqrt(),
            UnaryOp::Exp => libm::exp(x),
            UnaryOp::Expm1 => libm::expm1(x),
            UnaryOp::Log => libm::log(x),
            UnaryOp::Log1p => libm::log1p(x),
            UnaryOp::Sin => libm::sin(x),
            UnaryOp::Cos => libm::cos(x),
            UnaryOp::Tanh => libm::tanh(x),
            UnaryOp::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
            UnaryOp::Erf => libm::erf(x),
            UnaryOp::Not => panic!("Not is not defined for floats"),
        }
    }
}

impl BinaryOp {
    /// The result for two values of one type. Floats are computed in `f64` and then rounded.
    ///
    /// # Panics
    /// May panic unless the operation [accepts](BinaryOp::accepts) the values' type.
    pub fn apply(self, a: Scalar, b: Scalar) -> Scalar {
        let dtype = a.dtype();
        let result = if self.is_comparison() { DType::Bool } else { dtype };
        if dtype.is_float() {
            Scalar::from_f64(result, self.of_floats(a.to_f64(), b.to_f64()))
        } else {
            Scalar::from_i128(result, self.of_integers(a.to_i128(), b.to_i128(), 8 * dtype.size() as i128))
        }
    }

    fn of_floats(self, a: f64, b: f64) -> f64 {
        use BinaryOp::*;
        match self {
            Add => a + b,
            Sub => a - b,
            Mul => a * b,
            Div => a / b,
            Rem => float_remainder(a, b),
            Pow => libm::pow(a, b),
            Atan2 => libm::atan2(a, b),
            Min | Max if a.is_nan() || b.is_nan() => f64::NAN,
            Min => std::cmp::min_by(a, b, f64::total_cmp),
            Max => std::cmp::max_by(a, b, f64::total_cmp),
            Eq => f64::from(a == b),
            Ne => f64::from(a != b),
            Lt => f64::from(a < b),
            Le => f64::from(a <= b),
            And | Or | Xor | Shl | Shr => panic!("{self:?} is not defined for floats"),
        }
    }

    /// The result, right in its lowest `width` bits.
    fn of_integers(self, a: i128, b: i128, width: i128) -> i128 {
        use BinaryOp::*;
        let shift = if (0..width).contains(&b) { b } else { width };
        match self {
            Add => a + b,
            Sub => a - b,
            Mul => a.wrapping_mul(b),
            Div | Rem if b == 0 => 0,
            Div => floor_quotient(a, b),
            Rem => a - floor_quotient(a, b) * b,
            Pow => integer_power(a, b),
            Min => a.min(b),
            Max => a.max(b),
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
            Shl => a << shift,
            Shr => a >> shift,
            Eq => i128::from(a == b),
            Ne => i128::from(a != b),
            Lt => i128::from(a < b),
            Le => i128::from(a <= b),
            Atan2 => panic!("Atan2 is defined for floats only"),
        }
    }
}

fn float_remainder(a: f64, b: f64) -> f64 {
    let truncated = a % b;
    if truncated == 0.0 {
        0f64.copysign(b)
    } else if (truncated < 0.0) != (b < 0.0) {
        truncated + b
    } else {
        truncated
    }
}

fn floor_quotient(a: i128, b: i128) -> i128 {
    if b < 0 { (-a).div_euclid(-b) } else { a.div_euclid(b) }
}

fn integer_power(mut base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut power, mut bits) = (1i128, exponent.unsigned_abs());
    while bits != 0 {
        if bits & 1 == 1 {
            power = power.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        bits >>= 1;
    }
    power
}
