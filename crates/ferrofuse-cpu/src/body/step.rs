//! The steps of the bytecode, and the state that they work on.

use super::pattern::AccessPattern;
use super::register::{CHUNK, Register};
use super::space::Cursor;
use crate::memory::Address;
use crate::simd::{Vector, unrolled};

/// The loop behind a step.
pub(super) type StepFn = fn(&Step, &Frame);

/// One instruction.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub run: StepFn,
    pub out: Register,
    pub args: [Register; 3],
    /// A constant's bits, or the number of an [`AccessPattern`].
    pub data: u64,
}

/// The registers of one thread, and the block that they stand for.
///
/// Steps rely on how it is made: `registers` holds every register, and each position of the block is in its parameter.
pub(super) struct Frame<'a> {
    pub registers: Address,
    pub params: &'a [Address],
    pub patterns: &'a [AccessPattern],
    pub block: Cursor,
}

/// The addresses of a step's result and operands, as they advance through their registers.
pub(super) struct Operands {
    pub out: *mut u8,
    pub args: [*const u8; 3],
    /// The bytes by which each advances.
    out_stride: usize,
    arg_strides: [usize; 3],
}

/// The lanes of one iteration of a step's loop: a chunk, or half of one to keep the portable loops compact.
pub(super) const fn iteration_lanes<V: Vector>() -> usize {
    if V::IS_PORTABLE { CHUNK / 2 } else { CHUNK }
}

impl Operands {
    #[inline(always)]
    pub fn advance(&mut self) {
        let ([a, b, c], [a_stride, b_stride, c_stride]) = (self.args, self.arg_strides);
        self.out = self.out.wrapping_add(self.out_stride);
        self.args = [a.wrapping_add(a_stride), b.wrapping_add(b_stride), c.wrapping_add(c_stride)];
    }
}

impl Frame<'_> {
    #[inline(always)]
    pub fn address<T>(&self, register: Register) -> *mut T {
        register.address(self.registers).0.cast()
    }

    /// The operands of a step, and the iterations of its loop.
    #[inline]
    pub fn operands<V: Vector>(&self, step: &Step) -> (Operands, usize) {
        let (lanes, parts) = const { (iteration_lanes::<V>(), CHUNK / iteration_lanes::<V>()) };
        let Step { out, args: [a, b, c], .. } = *step;
        // A uniform operand is read again and again, unless the result is uniform too: that may be written over it.
        let stride = |arg: Register| match parts {
            1 => usize::from(arg.stride),
            _ if arg.is_wide() || !out.is_wide() => usize::from(arg.lane_bytes) * lanes,
            _ => 0,
        };
        let operands = Operands {
            out: self.address(out),
            args: [self.address::<u8>(a), self.address::<u8>(b), self.address::<u8>(c)],
            out_stride: usize::from(out.lane_bytes) * lanes,
            arg_strides: [stride(a), stride(b), stride(c)],
        };
        (operands, if out.is_wide() { self.block.lanes.div_ceil(CHUNK) * parts } else { parts })
    }

    /// Sets every lane of a step's result to `work` of the same lane of three operands. Unused operands are `()`.
    #[inline(always)]
    pub fn lanewise<V: Vector, A: Copy, B: Copy, C: Copy, R: Copy + Default>(
        &self,
        step: &Step,
        work: impl Fn(A, B, C) -> R,
    ) {
        let lanes = const { iteration_lanes::<V>() };
        let (mut operands, iterations) = self.operands::<V>(step);
        for _ in 0..iterations {
            let ([a, b, c], mut result) = (operands.args, [R::default(); CHUNK]);
            // SAFETY: the lowering chose these types for these registers. The result may replace an operand, so all
            // lanes are read before any is written.
            unsafe {
                unrolled!(i < iteration_lanes::<V>(), max 16, {
                    result[i] = work(*a.cast::<A>().add(i), *b.cast::<B>().add(i), *c.cast::<C>().add(i));
                });
                operands.out.cast::<R>().copy_from_nonoverlapping(result.as_ptr(), lanes);
            }
            operands.advance();
        }
    }

    /// Calls `function` for each lane. For functions that cost far more than a call, which so share one loop.
    #[inline(never)]
    pub fn call_each<T: Copy>(&self, step: &Step, function: fn(T, T) -> T) {
        let [a, b, _] = step.args;
        // SAFETY: the lowering chose this type for these registers. A uniform one is read at its first lane.
        let result = |lane: usize| unsafe {
            let (in_a, in_b) = (if a.is_wide() { lane } else { 0 }, if b.is_wide() { lane } else { 0 });
            function(*self.address::<T>(a).add(in_a), *self.address::<T>(b).add(in_b))
        };
        if !step.out.is_wide() {
            return self.splat(step, result(0));
        }
        for lane in 0..self.block.lanes {
            // SAFETY: as above.
            unsafe { *self.address::<T>(step.out).add(lane) = result(lane) };
        }
    }

    /// Sets a step's result, which is uniform, to `value`.
    #[inline(always)]
    pub fn splat<T: Copy>(&self, step: &Step, value: T) {
        // SAFETY: the lowering chose this type for this register.
        unsafe { self.address::<[T; CHUNK]>(step.out).write([value; CHUNK]) }
    }
}

/// The [`StepFn`] that sets each lane to an expression of up to three operands, with the instructions of `$V`.
macro_rules! lanewise {
    ($V:ty, |$a:ident: $A:ty| $result:expr) => {
        $crate::body::step::lanewise!($V, |$a: $A, _b: ()| $result)
    };
    ($V:ty, |$a:ident: $A:ty, $b:ident: $B:ty| $result:expr) => {
        $crate::body::step::lanewise!($V, |$a: $A, $b: $B, _c: ()| $result)
    };
    ($V:ty, |$a:ident: $A:ty, $b:ident: $B:ty, $c:ident: $C:ty| $result:expr) => {
        (|step, frame| {
            $crate::simd::vectorized!(
                $V,
                frame.lanewise::<$V, _, _, _, _>(
                    step,
                    #[inline(always)]
                    |$a: $A, $b: $B, $c: $C| $result
                )
            )
        }) as $crate::body::step::StepFn
    };
}
pub(super) use lanewise;

/// The [`StepFn`] that calls a function of one or two operands for each lane.
macro_rules! call_each {
    (|$a:ident: $T:ty| $result:expr) => {
        $crate::body::step::call_each!(|$a: $T, _b| $result)
    };
    (|$a:ident: $T:ty, $b:ident| $result:expr) => {
        (|step, frame| frame.call_each::<$T>(step, |$a, $b| $result)) as $crate::body::step::StepFn
    };
}
pub(super) use call_each;
