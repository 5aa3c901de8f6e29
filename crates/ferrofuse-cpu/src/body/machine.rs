//! The steps of the bytecode, and the state that they work on.

use smallvec::SmallVec;

use super::Total;
use super::access::Walk;
use crate::memory::Address;

/// Loops over registers take this many lanes at a time. Lanes past the end of a block hold anything.
pub(super) const CHUNK: usize = 16;

/// The loop behind a step.
pub(super) type Run = fn(&Step, &Frame);

/// One instruction.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub run: Run,
    pub out: Slot,
    pub args: [Slot; 3],
    /// A constant's bits, or the number of a [`Walk`].
    pub data: u64,
}

/// A register: a *wide* one has a lane for each point of the block, and any other one chunk of equal lanes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Slot {
    /// Bytes from the start of the registers. Until they are placed, a number from 1 up.
    pub place: u32,
    /// The bytes from one chunk to the next: 0 unless the register is wide.
    pub stride: u16,
    pub lane_bytes: u16,
}

/// The registers of one thread, and the block that they stand for.
///
/// Steps rely on its making: every slot lies in `registers`, and every position of the block in its parameter.
pub(super) struct Frame<'a> {
    pub registers: Address,
    pub params: &'a [Address],
    pub walks: &'a [Walk],
    /// The first point of the block.
    pub point: SmallVec<[i64; 8]>,
    /// The points in the block.
    pub lanes: usize,
}

impl Slot {
    pub fn is_wide(self) -> bool {
        self.stride != 0
    }

    /// The size of the register, for blocks of up to `width` points. The spare chunk staggers it in the cache.
    pub fn bytes(self, width: usize) -> usize {
        usize::from(self.lane_bytes) * CHUNK + usize::from(self.stride) * width.div_ceil(CHUNK)
    }
}

impl Frame<'_> {
    #[inline(always)]
    pub fn address<T>(&self, slot: Slot) -> *mut T {
        self.registers.0.wrapping_add(slot.place as usize).cast()
    }

    /// Calls `work` with the addresses of each chunk of a step's result and operands.
    #[inline(always)]
    pub fn for_each_chunk(&self, step: &Step, work: impl Fn(*mut u8, [*const u8; 3])) {
        let Step { out, args: [a, b, c], .. } = *step;
        let (mut to, mut from) = (self.address::<u8>(out), [a, b, c].map(|slot| self.address::<u8>(slot).cast_const()));
        for _ in 0..if out.is_wide() { self.lanes.div_ceil(CHUNK) } else { 1 } {
            work(to, from);
            to = to.wrapping_add(out.stride.into());
            from = [
                from[0].wrapping_add(a.stride.into()),
                from[1].wrapping_add(b.stride.into()),
                from[2].wrapping_add(c.stride.into()),
            ];
        }
    }

    /// Sets every lane of a step's result to `work` of the same lane of three operands. Unused operands are `()`.
    #[inline(always)]
    pub fn lanewise<A: Copy, B: Copy, C: Copy, R: Copy + Default>(&self, step: &Step, work: impl Fn(A, B, C) -> R) {
        self.for_each_chunk(
            step,
            #[inline(always)]
            |to, [a, b, c]| {
                // SAFETY: the lowering chose these types for these registers.
                unsafe {
                    let (a, b, c) = (*a.cast::<[A; CHUNK]>(), *b.cast::<[B; CHUNK]>(), *c.cast::<[C; CHUNK]>());
                    let mut result = [R::default(); CHUNK];
                    for lane in 0..CHUNK {
                        result[lane] = work(a[lane], b[lane], c[lane]);
                    }
                    to.cast::<[R; CHUNK]>().write(result);
                }
            },
        );
    }

    /// Sets a step's result, which is not wide, to `value`.
    #[inline(always)]
    pub fn splat<T: Copy>(&self, step: &Step, value: T) {
        // SAFETY: the lowering chose this type for this register.
        unsafe { self.address::<[T; CHUNK]>(step.out).write([value; CHUNK]) }
    }

    /// Combines a copy of a total's register, which lies at `partial`, into that register.
    pub fn combine(&self, total: &Total, partial: Address) {
        let Total { slot, spare, combine } = *total;
        let bytes = slot.bytes(self.lanes.saturating_sub(CHUNK));
        // SAFETY: the copy and the spare register have the size of the total's.
        unsafe { self.address::<u8>(spare).copy_from_nonoverlapping(partial.0, bytes) };
        combine(&Step { run: combine, out: slot, args: [slot, spare, Slot::default()], data: 0 }, self);
    }
}

/// The [`Run`] that sets each lane to an expression of up to three operands, with the instructions of `$V`.
macro_rules! lanewise {
    ($V:ty, |$a:ident: $A:ty| $result:expr) => {
        $crate::body::machine::lanewise!($V, |$a: $A, _b: ()| $result)
    };
    ($V:ty, |$a:ident: $A:ty, $b:ident: $B:ty| $result:expr) => {
        $crate::body::machine::lanewise!($V, |$a: $A, $b: $B, _c: ()| $result)
    };
    ($V:ty, |$a:ident: $A:ty, $b:ident: $B:ty, $c:ident: $C:ty| $result:expr) => {
        (|step, frame| {
            $crate::simd::vectorized!(
                $V,
                frame.lanewise(
                    step,
                    #[inline(always)]
                    |$a: $A, $b: $B, $c: $C| $result
                )
            )
        }) as $crate::body::machine::Run
    };
}
pub(super) use lanewise;

/// Evaluates an expression with `$T` as the type of the lanes that hold values of a `DType`.
macro_rules! with_lane {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::body::machine::with_lane!($dtype, $T => $body;
            F16 | BF16 | F32 => f32, F64 => f64, I8 | I16 | I32 => i32, I64 => i64, U64 => u64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($($name:ident)|+ => $lane:ty),+) => {
        match $dtype {
            $($(ferrofuse_ir::DType::$name)|+ => {
                type $T = $lane;
                $body
            })+
            _ => {
                type $T = u32;
                $body
            }
        }
    };
}
pub(super) use with_lane;
