//! The steps that compute. Floats up to 32 bits use vectors; the compiler vectorises what it can of the other types.

use ferrofuse_ir::{BinaryOp, DType, ReduceOp, UnaryOp};

use super::machine::{CHUNK, Frame, Run, Step, lanewise, with_lane};
use crate::element::Lane;
use crate::simd::portable::Portable;
use crate::simd::{Vector, math, vectorized};

/// The [`Run`] that sets each vector to an expression of one or two operands.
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
        }) as Run
    };
}

#[inline(always)]
fn each_vector<V: Vector>(step: &Step, frame: &Frame, work: impl Fn(V, V) -> V) {
    frame.for_each_chunk(
        step,
        #[inline(always)]
        |to, [a, b, _]| {
            for i in 0..CHUNK / V::LANES {
                let lane = i * V::LANES;
                // SAFETY: each address is that of a chunk of `f32`. An unused operand is the first register.
                unsafe {
                    let (a, b) = (V::load(a.cast::<f32>().add(lane)), V::load(b.cast::<f32>().add(lane)));
                    work(a, b).store(to.cast::<f32>().add(lane));
                }
            }
        },
    );
}

/// 1 as a bool where the mask is set, and else 0.
#[inline(always)]
fn truth<V: Vector>(mask: V::Mask) -> V {
    V::select(mask, V::bits(1), V::zero())
}

/// The step for an operation on the lanes that hold `dtype`. Its result may still need narrowing.
pub(super) fn unary<V: Vector>(op: UnaryOp, dtype: DType) -> Run {
    use UnaryOp::*;
    match (op, dtype) {
        (_, DType::F64) => unary_f64(op),
        (Not, DType::Bool) => lanewise!(V, |x: u32| x ^ 1),
        (Not, DType::U64 | DType::I64) => lanewise!(Portable, |x: u64| !x),
        (Not, _) => lanewise!(V, |x: u32| !x),
        (Neg, DType::U64 | DType::I64) => lanewise!(Portable, |x: u64| x.wrapping_neg()),
        (Neg, _) if dtype.is_integer() => lanewise!(V, |x: u32| x.wrapping_neg()),
        (Abs, DType::I64) => lanewise!(Portable, |x: i64| x.wrapping_abs()),
        (Abs, DType::I8 | DType::I16 | DType::I32) => lanewise!(V, |x: i32| x.wrapping_abs()),
        (Abs, _) if dtype.is_integer() => copy::<V>(dtype),
        (Neg, _) => vectors!(V, |x| x ^ V::bits(math::SIGN)),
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

fn unary_f64(op: UnaryOp) -> Run {
    macro_rules! each {
        ($($ops:pat => $function:expr,)+) => {
            match op { $($ops => lanewise!(Portable, |x: f64| $function(x)),)+ }
        };
    }
    use UnaryOp::*;
    each! {
        Neg | Not => std::ops::Neg::neg,
        Abs => f64::abs,
        Floor => f64::floor,
        Ceil => f64::ceil,
        Round => f64::round_ties_even,
        Sqrt => f64::sqrt,
        Rsqrt => |x: f64| 1.0 / x.sqrt(),
        Exp => f64::exp,
        Expm1 => f64::exp_m1,
        Log => f64::ln,
        Log1p => f64::ln_1p,
        Sin => f64::sin,
        Cos => f64::cos,
        Tanh => f64::tanh,
        Sigmoid => |x: f64| 1.0 / (1.0 + (-x).exp()),
        Erf => libm::erf,
    }
}

/// The step for an operation on the lanes that hold `dtype`. Its result may still need narrowing.
pub(super) fn binary<V: Vector>(op: BinaryOp, dtype: DType) -> Run {
    use BinaryOp::*;
    match (op, dtype) {
        (Add, DType::F64) => lanewise!(V, |a: f64, b: f64| a + b),
        (_, DType::F64) => binary_f64(op),
        (_, DType::I64) => i64::binary::<Portable>(op),
        (_, DType::U64) => u64::binary::<Portable>(op),
        (_, DType::I8 | DType::I16 | DType::I32) => i32::binary::<V>(op),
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

fn scalar_f32(op: BinaryOp) -> Run {
    match op {
        BinaryOp::Atan2 => lanewise!(Portable, |a: f32, b: f32| a.atan2(b)),
        _ => lanewise!(Portable, |a: f32, b: f32| remainder(a.into(), b.into()) as f32),
    }
}

/// The comparisons, and the smaller or larger, of lanes of any type.
fn order<V: Vector, T: Lane>(op: BinaryOp) -> Run {
    match op {
        BinaryOp::Min => lanewise!(V, |a: T, b: T| a.combine(ReduceOp::Min, b)),
        BinaryOp::Max => lanewise!(V, |a: T, b: T| a.combine(ReduceOp::Max, b)),
        BinaryOp::Eq => lanewise!(V, |a: T, b: T| u32::from(a == b)),
        BinaryOp::Ne => lanewise!(V, |a: T, b: T| u32::from(a != b)),
        BinaryOp::Lt => lanewise!(V, |a: T, b: T| u32::from(a < b)),
        _ => lanewise!(V, |a: T, b: T| u32::from(a <= b)),
    }
}

fn binary_f64(op: BinaryOp) -> Run {
    match op {
        BinaryOp::Sub => lanewise!(Portable, |a: f64, b: f64| a - b),
        BinaryOp::Mul => lanewise!(Portable, |a: f64, b: f64| a * b),
        BinaryOp::Div => lanewise!(Portable, |a: f64, b: f64| a / b),
        BinaryOp::Rem => lanewise!(Portable, |a: f64, b: f64| remainder(a, b)),
        BinaryOp::Pow => lanewise!(Portable, |a: f64, b: f64| a.powf(b)),
        BinaryOp::Atan2 => lanewise!(Portable, |a: f64, b: f64| a.atan2(b)),
        _ => order::<Portable, f64>(op),
    }
}

/// The remainder with the sign of `b`.
#[inline(never)]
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
    fn binary<V: Vector>(op: BinaryOp) -> Run;
}

macro_rules! integers {
    ($($T:ty),+) => {$(
        impl Integer for $T {
            #[inline(never)]
            fn divide(self, divisor: $T) -> ($T, $T) {
                if divisor == 0 {
                    return (0, 0);
                }
                let (quotient, rest) = (self.wrapping_div(divisor), self.wrapping_rem(divisor));
                if rest != 0 && (rest > 0) != (divisor > 0) { (quotient - 1, rest + divisor) } else { (quotient, rest) }
            }

            #[inline(never)]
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

            fn binary<V: Vector>(op: BinaryOp) -> Run {
                const BITS: u64 = <$T>::BITS as u64;
                match op {
                    BinaryOp::Add => lanewise!(V, |a: $T, b: $T| a.plus(b)),
                    BinaryOp::Sub => lanewise!(V, |a: $T, b: $T| a.wrapping_sub(b)),
                    BinaryOp::Mul => lanewise!(V, |a: $T, b: $T| a.times(b)),
                    BinaryOp::And => lanewise!(V, |a: $T, b: $T| a & b),
                    BinaryOp::Or => lanewise!(V, |a: $T, b: $T| a | b),
                    BinaryOp::Xor => lanewise!(V, |a: $T, b: $T| a ^ b),
                    BinaryOp::Shl => lanewise!(V, |a: $T, b: $T| if (b as u64) < BITS { a << b } else { 0 }),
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

fn scalar_integer<T: Integer>(op: BinaryOp) -> Run {
    match op {
        BinaryOp::Div => lanewise!(Portable, |a: T, b: T| a.divide(b).0),
        BinaryOp::Rem => lanewise!(Portable, |a: T, b: T| a.divide(b).1),
        _ => lanewise!(Portable, |a: T, b: T| a.power(b)),
    }
}

/// The step that adds values of a type to their running sums.
pub(super) fn add_to_total<V: Vector>(dtype: DType) -> Run {
    match dtype {
        DType::F32 => lanewise!(V, |total: f64, x: f32| total + f64::from(x)),
        _ => binary::<V>(BinaryOp::Add, dtype),
    }
}

/// The step that rounds lanes to a half type.
pub(super) fn round<V: Vector>(dtype: DType) -> Run {
    if dtype == DType::F16 { vectors!(V, |x| x.round_f16()) } else { vectors!(V, |x| x.round_bf16()) }
}

pub(super) fn select<V: Vector>(dtype: DType) -> Run {
    match dtype.size() {
        8 => lanewise!(Portable, |condition: u32, a: u64, b: u64| if condition != 0 { a } else { b }),
        _ => lanewise!(V, |condition: u32, a: u32, b: u32| if condition != 0 { a } else { b }),
    }
}

pub(super) fn copy<V: Vector>(dtype: DType) -> Run {
    if dtype.size() == 8 { lanewise!(Portable, |x: u64| x) } else { vectors!(V, |x| x) }
}

/// The step that fills a register, which is not wide, with the step's data.
pub(super) fn constant(dtype: DType) -> Run {
    match dtype.size() {
        8 => |step, frame| frame.splat(step, step.data),
        _ => |step, frame| frame.splat(step, step.data as u32),
    }
}

/// The step that combines all lanes of a wide register. Its data is the identity of `op`.
pub(super) fn fold<V: Vector>(op: ReduceOp, dtype: DType) -> Run {
    macro_rules! floats {
        ($combine:path) => {
            |step, frame| vectorized!(V, fold_floats::<V>(step, frame, $combine))
        };
    }
    match (op, dtype) {
        (ReduceOp::Sum, DType::F32) => floats!(V::add),
        (ReduceOp::Prod, DType::F32) => floats!(V::mul),
        (ReduceOp::Min, DType::F32) => floats!(V::min),
        (ReduceOp::Max, DType::F32) => floats!(V::max),
        _ => fold_any(op, dtype),
    }
}

fn fold_any(op: ReduceOp, dtype: DType) -> Run {
    with_lane!(dtype, T => match op {
        ReduceOp::Sum => |step, frame| fold_lanes::<T>(step, frame, ReduceOp::Sum),
        ReduceOp::Prod => |step, frame| fold_lanes::<T>(step, frame, ReduceOp::Prod),
        ReduceOp::Min => |step, frame| fold_lanes::<T>(step, frame, ReduceOp::Min),
        ReduceOp::Max => |step, frame| fold_lanes::<T>(step, frame, ReduceOp::Max),
    })
}

/// The step that combines the lanes that lie the step's data apart, and gives each of them the result.
pub(super) fn unstack(op: ReduceOp, dtype: DType) -> Run {
    with_lane!(dtype, T => match op {
        ReduceOp::Sum => |step, frame| unstack_lanes::<T>(step, frame, ReduceOp::Sum),
        ReduceOp::Prod => |step, frame| unstack_lanes::<T>(step, frame, ReduceOp::Prod),
        ReduceOp::Min => |step, frame| unstack_lanes::<T>(step, frame, ReduceOp::Min),
        ReduceOp::Max => |step, frame| unstack_lanes::<T>(step, frame, ReduceOp::Max),
    })
}

fn unstack_lanes<T: Lane>(step: &Step, frame: &Frame, op: ReduceOp) {
    let (from, to, rows) = (frame.address::<T>(step.args[0]), frame.address::<T>(step.out), step.data as usize);
    for row in 0..rows {
        let lanes = (row..frame.lanes).step_by(rows);
        // SAFETY: both registers are wide, and hold lanes of this type.
        unsafe {
            let total = lanes.clone().skip(1).fold(*from.add(row), |total, lane| total.combine(op, *from.add(lane)));
            lanes.for_each(|lane| *to.add(lane) = total);
        }
    }
}

/// The chunks of a fold's operand, with the identity in the lanes past the block's end.
#[inline(always)]
fn padded_chunks<'a, T: Lane>(step: &Step, frame: &'a Frame) -> &'a [[T; CHUNK]] {
    let (lanes, start) = (frame.lanes, frame.address::<T>(step.args[0]));
    // SAFETY: a wide register has a spare chunk, and the lanes past the block's end mean nothing.
    unsafe {
        if !lanes.is_multiple_of(CHUNK) {
            start.add(lanes).cast::<[T; CHUNK]>().write([T::from_word(step.data); CHUNK]);
        }
        std::slice::from_raw_parts(start.cast(), lanes.div_ceil(CHUNK))
    }
}

#[inline(always)]
fn fold_lanes<T: Lane>(step: &Step, frame: &Frame, op: ReduceOp) {
    let identity = T::from_word(step.data);
    let mut totals = [identity; CHUNK];
    for chunk in padded_chunks::<T>(step, frame) {
        for (total, &lane) in totals.iter_mut().zip(chunk) {
            *total = total.combine(op, lane);
        }
    }
    frame.splat(step, totals.into_iter().fold(identity, |a, b| a.combine(op, b)));
}

#[inline(always)]
fn fold_floats<V: Vector>(step: &Step, frame: &Frame, combine: impl Fn(V, V) -> V) {
    const CHAINS: usize = 4;
    let groups = padded_chunks::<f32>(step, frame).as_flattened().chunks_exact(CHAINS * V::LANES);
    let mut totals = [V::bits(step.data as u32); CHAINS];
    // SAFETY: each load lies in the slice that it is taken from.
    unsafe {
        for vector in groups.remainder().chunks_exact(V::LANES) {
            totals[0] = combine(totals[0], V::load(vector.as_ptr()));
        }
        for group in groups {
            for (chain, total) in totals.iter_mut().enumerate() {
                *total = combine(*total, V::load(group.as_ptr().add(chain * V::LANES)));
            }
        }
    }
    let mut total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
    for _ in 0..V::LANES.ilog2() {
        let [low, high] = total.zip(total);
        total = combine(low, high);
    }
    frame.splat(step, total.to_array()[0]);
}
