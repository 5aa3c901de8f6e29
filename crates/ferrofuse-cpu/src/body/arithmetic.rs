//! The steps that compute. Floats up to 32 bits use vectors; the compiler vectorises what it can of the other types.

use ferrofuse_ir::{BinaryOp, DType, ReduceOp, UnaryOp};

use super::step::{Frame, Step, StepFn, call_each, iteration_lanes, lanewise};
use crate::element::Lane;
use crate::simd::portable::Portable;
use crate::simd::{SIGN, Vector, math, vectorized};

/// The [`StepFn`] that sets each vector to an expression of one or two operands.
macro_rules! vectors {
    ($V:ty, |$a:ident| $result:expr) => {
        vectors!($V, |$a, _b| $result)
    };
    ($V:ty, |$a:ident, $b:ident| $result:expr) => {
        (|step, frame| {
            vectorized!(
                $V,
                each_vector::<$V>(
                    step,
                    frame,
                    #[inline(always)]
                    |$a, $b| $result
                )
            )
        }) as StepFn
    };
}

#[inline(always)]
fn each_vector<V: Vector>(step: &Step, frame: &Frame, work: impl Fn(V, V) -> V) {
    let (mut operands, iterations) = frame.operands::<V>(step);
    for _ in 0..iterations {
        let (to, a, b) = (operands.out.cast::<f32>(), operands.args[0].cast::<f32>(), operands.args[1].cast::<f32>());
        for vector in 0..const { iteration_lanes::<V>() / V::LANES } {
            let lane = vector * V::LANES;
            // SAFETY: each address is within a chunk of `f32`. An unused operand is the first register.
            unsafe { work(V::load(a.add(lane)), V::load(b.add(lane))).store(to.add(lane)) };
        }
        operands.advance();
    }
}

/// 1 as a bool where the mask is set, and else 0.
#[inline(always)]
fn truth<V: Vector>(mask: V::Mask) -> V {
    V::select(mask, V::bits(1), V::zero())
}

/// The step for an operation on the lanes that hold `dtype`. Its result may still need narrowing.
pub(super) fn unary<V: Vector>(op: UnaryOp, dtype: DType) -> StepFn {
    use UnaryOp::*;
    match (op, dtype) {
        (_, DType::F64) => unary_f64(op),
        (Not, DType::Bool) => lanewise!(V, |x: u32| x ^ 1),
        (Not | Neg, DType::U64 | DType::I64) | (Abs, DType::I64) => unary_64_bit(op),
        (Not, _) => lanewise!(V, |x: u32| !x),
        (Neg, _) if dtype.is_integer() => lanewise!(V, |x: u32| x.wrapping_neg()),
        (Abs, DType::I8 | DType::I16 | DType::I32) => lanewise!(V, |x: i32| x.wrapping_abs()),
        (Abs, _) if dtype.is_integer() => copy::<V>(dtype),
        (Neg, _) => vectors!(V, |x| x ^ V::bits(SIGN)),
        (Abs, _) => vectors!(V, |x| x.abs()),
        (Floor, _) => vectors!(V, |x| x.floor()),
        (Ceil, _) => vectors!(V, |x| x.ceil()),
        (Round, _) => vectors!(V, |x| x.round()),
        (Sqrt, _) => vectors!(V, |x| x.sqrt()),
        (Rsqrt, _) => vectors!(V, |x| V::splat(1.0) / x.sqrt()),
        (Exp, _) => vectors!(V, |x| math::exp(x)),
        (Expm1, _) => vectors!(V, |x| math::expm1(x)),
        (Log, _) => vectors!(V, |x| math::log(x)),
        (Log1p, _) => vectors!(V, |x| math::log1p(x)),
        (Sin, _) => vectors!(V, |x| math::sin(x)),
        (Cos, _) => vectors!(V, |x| math::cos(x)),
        (Tanh, _) => vectors!(V, |x| math::tanh(x)),
        (Sigmoid, _) => vectors!(V, |x| math::sigmoid(x)),
        (Erf, _) => vectors!(V, |x| math::erf(x)),
    }
}

fn unary_64_bit(op: UnaryOp) -> StepFn {
    match op {
        UnaryOp::Not => lanewise!(Portable, |x: u64| !x),
        UnaryOp::Neg => lanewise!(Portable, |x: u64| x.wrapping_neg()),
        _ => lanewise!(Portable, |x: i64| x.wrapping_abs()),
    }
}

fn unary_f64(op: UnaryOp) -> StepFn {
    use UnaryOp::*;
    match op {
        Neg | Not => lanewise!(Portable, |x: f64| -x),
        Abs => lanewise!(Portable, |x: f64| x.abs()),
        Floor => lanewise!(Portable, |x: f64| x.floor()),
        Ceil => lanewise!(Portable, |x: f64| x.ceil()),
        Round => lanewise!(Portable, |x: f64| x.round_ties_even()),
        Sqrt => lanewise!(Portable, |x: f64| x.sqrt()),
        Rsqrt => lanewise!(Portable, |x: f64| 1.0 / x.sqrt()),
        Exp => call_each!(|x: f64| x.exp()),
        Expm1 => call_each!(|x: f64| x.exp_m1()),
        Log => call_each!(|x: f64| x.ln()),
        Log1p => call_each!(|x: f64| x.ln_1p()),
        Sin => call_each!(|x: f64| x.sin()),
        Cos => call_each!(|x: f64| x.cos()),
        Tanh => call_each!(|x: f64| x.tanh()),
        Sigmoid => call_each!(|x: f64| 1.0 / (1.0 + (-x).exp())),
        Erf => call_each!(|x: f64| libm::erf(x)),
    }
}

/// The step for an operation on the lanes that hold `dtype`. Its result may still need narrowing.
pub(super) fn binary<V: Vector>(op: BinaryOp, dtype: DType) -> StepFn {
    use BinaryOp::*;
    match (op, dtype) {
        (Add, DType::F64) => lanewise!(V, |a: f64, b: f64| a + b),
        (_, DType::F64) => binary_f64(op),
        // Signed integers share the loops of unsigned ones where the bits of the result are the same.
        (Div | Rem | Pow | Shr | Min | Max | Lt | Le, DType::I64) => i64::by_sign::<Portable>(op),
        (Div | Rem | Pow | Shr | Min | Max | Lt | Le, DType::I8 | DType::I16 | DType::I32) => i32::by_sign::<V>(op),
        (_, DType::I64 | DType::U64) => u64::binary::<Portable>(op),
        _ if !dtype.is_float() => u32::binary::<V>(op),
        (Add, _) => vectors!(V, |a, b| a + b),
        (Sub, _) => vectors!(V, |a, b| a - b),
        (Mul, _) => vectors!(V, |a, b| a * b),
        (Div, _) => vectors!(V, |a, b| a / b),
        (Pow, _) => vectors!(V, |a, b| math::pow(a, b)),
        (Min, _) => vectors!(V, |a, b| a.min(b)),
        (Max, _) => vectors!(V, |a, b| a.max(b)),
        (Eq, _) => vectors!(V, |a, b| truth(a.eq(b))),
        (Ne, _) => vectors!(V, |a, b| truth::<V>(a.eq(b)) ^ V::bits(1)),
        (Lt, _) => vectors!(V, |a, b| truth(a.lt(b))),
        (Le, _) => vectors!(V, |a, b| truth(a.le(b))),
        _ => scalar_f32(op),
    }
}

fn scalar_f32(op: BinaryOp) -> StepFn {
    match op {
        BinaryOp::Atan2 => call_each!(|a: f32, b| a.atan2(b)),
        _ => call_each!(|a: f32, b| remainder(a.into(), b.into()) as f32),
    }
}

/// The operations that depend on the order of a type.
fn order<V: Vector, T: Lane>(op: BinaryOp) -> StepFn {
    match op {
        BinaryOp::Min => lanewise!(V, |a: T, b: T| a.combine(ReduceOp::Min, b)),
        BinaryOp::Max => lanewise!(V, |a: T, b: T| a.combine(ReduceOp::Max, b)),
        BinaryOp::Lt => lanewise!(V, |a: T, b: T| u32::from(a < b)),
        _ => lanewise!(V, |a: T, b: T| u32::from(a <= b)),
    }
}

fn binary_f64(op: BinaryOp) -> StepFn {
    match op {
        BinaryOp::Sub => lanewise!(Portable, |a: f64, b: f64| a - b),
        BinaryOp::Mul => lanewise!(Portable, |a: f64, b: f64| a * b),
        BinaryOp::Div => lanewise!(Portable, |a: f64, b: f64| a / b),
        BinaryOp::Rem => call_each!(|a: f64, b| remainder(a, b)),
        BinaryOp::Pow => call_each!(|a: f64, b| a.powf(b)),
        BinaryOp::Atan2 => call_each!(|a: f64, b| a.atan2(b)),
        BinaryOp::Eq => lanewise!(Portable, |a: f64, b: f64| u32::from(a == b)),
        BinaryOp::Ne => lanewise!(Portable, |a: f64, b: f64| u32::from(a != b)),
        _ => order::<Portable, f64>(op),
    }
}

/// The remainder with the sign of `b`.
fn remainder(a: f64, b: f64) -> f64 {
    match a % b {
        0.0 => 0f64.copysign(b),
        rest if (rest < 0.0) != (b < 0.0) => rest + b,
        rest => rest,
    }
}

trait Integer: Lane {
    /// The quotient, rounded down, and the remainder. Both are 0 for a divisor of 0.
    fn divide(self, divisor: Self) -> (Self, Self);
    fn power(self, exponent: Self) -> Self;
    /// The step for an operation whose result depends on whether the type is signed.
    fn by_sign<V: Vector>(op: BinaryOp) -> StepFn;
}

trait Unsigned: Integer {
    fn binary<V: Vector>(op: BinaryOp) -> StepFn;
}

macro_rules! integers {
    ($($T:ty),+) => {$(
        impl Integer for $T {
            fn divide(self, divisor: $T) -> ($T, $T) {
                if divisor == 0 {
                    return (0, 0);
                }
                let (quotient, rest) = (self.wrapping_div(divisor), self.wrapping_rem(divisor));
                if rest != 0 && (rest > 0) != (divisor > 0) { (quotient - 1, rest + divisor) } else { (quotient, rest) }
            }

            fn power(mut self, exponent: $T) -> $T {
                if i128::from(exponent) < 0 && i128::from(self).abs() != 1 {
                    return 0;
                }
                let (mut result, mut left): ($T, _) = (1, i128::from(exponent).unsigned_abs());
                while left > 0 {
                    result = result.wrapping_mul(if left & 1 == 1 { self } else { 1 });
                    (self, left) = (self.wrapping_mul(self), left >> 1);
                }
                result
            }

            fn by_sign<V: Vector>(op: BinaryOp) -> StepFn {
                const BITS: u64 = <$T>::BITS as u64;
                match op {
                    BinaryOp::Shr => {
                        lanewise!(V, |a: $T, b: $T| if (b as u64) < BITS { a >> b } else { a >> (BITS - 1) >> 1 })
                    }
                    BinaryOp::Div | BinaryOp::Rem | BinaryOp::Pow => scalar_integer::<$T>(op),
                    _ => order::<V, $T>(op),
                }
            }
        }
    )+};
}

integers!(u32, i32, u64, i64);

macro_rules! unsigned {
    ($($T:ty),+) => {$(
        impl Unsigned for $T {
            fn binary<V: Vector>(op: BinaryOp) -> StepFn {
                match op {
                    BinaryOp::Add => lanewise!(V, |a: $T, b: $T| a.wrapping_add(b)),
                    BinaryOp::Sub => lanewise!(V, |a: $T, b: $T| a.wrapping_sub(b)),
                    BinaryOp::Mul => lanewise!(V, |a: $T, b: $T| a.wrapping_mul(b)),
                    BinaryOp::And => lanewise!(V, |a: $T, b: $T| a & b),
                    BinaryOp::Or => lanewise!(V, |a: $T, b: $T| a | b),
                    BinaryOp::Xor => lanewise!(V, |a: $T, b: $T| a ^ b),
                    BinaryOp::Shl => lanewise!(V, |a: $T, b: $T| if b < <$T>::BITS as $T { a << b } else { 0 }),
                    BinaryOp::Eq => lanewise!(V, |a: $T, b: $T| u32::from(a == b)),
                    BinaryOp::Ne => lanewise!(V, |a: $T, b: $T| u32::from(a != b)),
                    _ => Self::by_sign::<V>(op),
                }
            }
        }
    )+};
}

unsigned!(u32, u64);

fn scalar_integer<T: Integer>(op: BinaryOp) -> StepFn {
    match op {
        BinaryOp::Div => call_each!(|a: T, b| a.divide(b).0),
        BinaryOp::Rem => call_each!(|a: T, b| a.divide(b).1),
        _ => call_each!(|a: T, b| a.power(b)),
    }
}

/// The step that adds values of a type to their running sums.
pub(super) fn add_to_sum<V: Vector>(dtype: DType) -> StepFn {
    match dtype {
        DType::F32 => lanewise!(V, |total: f64, x: f32| total + f64::from(x)),
        _ => binary::<V>(BinaryOp::Add, dtype),
    }
}

/// The step that rounds lanes to a half type.
pub(super) fn round<V: Vector>(dtype: DType) -> StepFn {
    if dtype == DType::F16 { vectors!(V, |x| x.round_f16()) } else { vectors!(V, |x| x.round_bf16()) }
}

pub(super) fn select<V: Vector>(dtype: DType) -> StepFn {
    match dtype.size() {
        8 => select_64_bit(),
        _ => lanewise!(V, |condition: u32, a: u32, b: u32| if condition != 0 { a } else { b }),
    }
}

pub(super) fn copy<V: Vector>(dtype: DType) -> StepFn {
    if dtype.size() == 8 { copy_64_bit() } else { vectors!(V, |x| x) }
}

// Like the other choosers of portable loops, these two are not generic: a closure in a generic function is compiled
// again for each instance of that function.
fn select_64_bit() -> StepFn {
    lanewise!(Portable, |condition: u32, a: u64, b: u64| if condition != 0 { a } else { b })
}

fn copy_64_bit() -> StepFn {
    lanewise!(Portable, |x: u64| x)
}

/// The step that fills a register, which is not wide, with the step's data.
pub(super) fn constant(dtype: DType) -> StepFn {
    match dtype.size() {
        8 => |step, frame| frame.splat(step, step.data),
        _ => |step, frame| frame.splat(step, step.data as u32),
    }
}
