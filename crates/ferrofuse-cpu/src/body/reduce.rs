//! The steps that combine the lanes of a register with each other.

use ferrofuse_ir::{DType, ReduceOp};

use super::register::CHUNK;
use super::step::{Frame, Step, StepFn};
use crate::element::Lane;
use crate::simd::{Vector, vectorized};

/// The step that reduces all lanes of a wide register to a uniform one. Its data is the identity of `op`.
pub(super) fn all_lanes<V: Vector>(op: ReduceOp, dtype: DType) -> StepFn {
    macro_rules! floats {
        ($combine:path) => {
            |step, frame| vectorized!(V, reduce_floats::<V>(step, frame, $combine))
        };
    }
    match (op, dtype) {
        (ReduceOp::Sum, DType::F32) => floats!(V::add),
        (ReduceOp::Prod, DType::F32) => floats!(V::mul),
        (ReduceOp::Min, DType::F32) => floats!(V::min),
        (ReduceOp::Max, DType::F32) => floats!(V::max),
        _ => all_lanes_portable(op, dtype),
    }
}

/// The step that calls `$function::<T>(step, frame, op)`, with `T` as the lanes of `$dtype` and with a constant `op`.
/// Sums and products of signed integers share the loops of unsigned ones.
macro_rules! reduction {
    ($function:ident, $op:expr, $dtype:expr) => {{
        use DType::*;
        use ReduceOp::*;
        macro_rules! each {
            ($T:ty, $a:ident or $b:ident) => {
                match $op {
                    $a => (|step, frame| $function::<$T>(step, frame, $a)) as StepFn,
                    _ => |step, frame| $function::<$T>(step, frame, $b),
                }
            };
        }
        match ($op, $dtype) {
            (Sum | Prod, F16 | BF16 | F32) => each!(f32, Sum or Prod),
            (Sum | Prod, F64) => each!(f64, Sum or Prod),
            (Sum | Prod, I64 | U64) => each!(u64, Sum or Prod),
            (Sum | Prod, _) => each!(u32, Sum or Prod),
            (_, F16 | BF16 | F32) => each!(f32, Min or Max),
            (_, F64) => each!(f64, Min or Max),
            (_, I64) => each!(i64, Min or Max),
            (_, U64) => each!(u64, Min or Max),
            (_, I8 | I16 | I32) => each!(i32, Min or Max),
            _ => each!(u32, Min or Max),
        }
    }};
}

fn all_lanes_portable(op: ReduceOp, dtype: DType) -> StepFn {
    reduction!(reduce_lanes, op, dtype)
}

/// The step that reduces the lanes that are the step's data apart, and gives each of them the result.
pub(super) fn strided_lanes(op: ReduceOp, dtype: DType) -> StepFn {
    reduction!(reduce_strided, op, dtype)
}

#[inline(always)]
fn reduce_strided<T: Lane>(step: &Step, frame: &Frame, op: ReduceOp) {
    let (from, to) = (frame.address::<T>(step.args[0]), frame.address::<T>(step.out));
    let (rows, lanes) = (step.data as usize, frame.block.lanes);
    for row in 0..rows {
        // SAFETY: both registers are wide, and hold lanes of this type.
        unsafe {
            let (mut total, mut lane) = (*from.add(row), row + rows);
            while lane < lanes {
                total = total.combine(op, *from.add(lane));
                lane += rows;
            }
            lane = row;
            while lane < lanes {
                *to.add(lane) = total;
                lane += rows;
            }
        }
    }
}

/// The lanes of a reduction's operand, padded to whole chunks with the identity.
#[inline(never)]
fn padded_lanes<'a, T: Lane>(step: &Step, frame: &'a Frame) -> &'a [T] {
    let (lanes, start) = (frame.block.lanes, frame.address::<T>(step.args[0]));
    // SAFETY: a wide register has an extra chunk, and the lanes past the block's end mean nothing.
    unsafe {
        if !lanes.is_multiple_of(CHUNK) {
            start.add(lanes).cast::<[T; CHUNK]>().write([T::from_word(step.data); CHUNK]);
        }
        std::slice::from_raw_parts(start, lanes.next_multiple_of(CHUNK))
    }
}

#[inline(always)]
fn reduce_lanes<T: Lane>(step: &Step, frame: &Frame, op: ReduceOp) {
    const CHAINS: usize = 8;
    let mut totals = [T::from_word(step.data); CHAINS];
    for lanes in padded_lanes::<T>(step, frame).as_chunks::<CHAINS>().0 {
        for (total, &lane) in totals.iter_mut().zip(lanes) {
            *total = total.combine(op, lane);
        }
    }
    let mut total = totals[0];
    for &other in &totals[1..] {
        total = total.combine(op, other);
    }
    frame.splat(step, total);
}

#[inline(always)]
fn reduce_floats<V: Vector>(step: &Step, frame: &Frame, combine: impl Fn(V, V) -> V) {
    const CHAINS: usize = 4;
    let lanes = padded_lanes::<f32>(step, frame);
    let (start, vectors) = (lanes.as_ptr(), lanes.len() / V::LANES);
    let [mut a, mut b, mut c, mut d] = [V::bits(step.data as u32); CHAINS];
    // SAFETY: each load is within the lanes.
    unsafe {
        for vector in 0..vectors % CHAINS {
            a = combine(a, V::load(start.add((vectors / CHAINS * CHAINS + vector) * V::LANES)));
        }
        for group in 0..vectors / CHAINS {
            let at = start.add(group * CHAINS * V::LANES);
            (a, b) = (combine(a, V::load(at)), combine(b, V::load(at.add(V::LANES))));
            (c, d) = (combine(c, V::load(at.add(2 * V::LANES))), combine(d, V::load(at.add(3 * V::LANES))));
        }
    }
    let mut total = combine(combine(a, b), combine(c, d));
    for _ in 0..const { V::LANES.ilog2() } {
        let [low, high] = total.zip(total);
        total = combine(low, high);
    }
    frame.splat(step, total.to_array()[0]);
}
