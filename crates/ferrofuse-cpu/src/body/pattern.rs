//! The positions that the lanes of a block access, as runs with a fixed stride.

use std::mem::MaybeUninit;

use ferrofuse_ir::{Affine, ParamId, Strides};

use super::register::Register;
use super::space::{Cursor, Space};
use crate::memory::Address;

/// The most runs that are handed to a loop at a time.
const BATCH: usize = 64;

pub(super) struct AccessPattern {
    pub param: ParamId,
    offset: i64,
    strides: Strides,
    run: Axis,
    /// The axes that lead from run to run, innermost first.
    outer: Vec<Axis>,
    /// The distance to the same lane of the next block.
    advance: isize,
    pub indirect: Vec<IndirectIndex>,
    /// The loop over the runs.
    transfer: Transfer,
}

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: i64,
}

/// A part of a position that is read from a register. It is the same throughout a run.
pub(super) struct IndirectIndex {
    pub register: Register,
    pub stride: i64,
    pub extent: i64,
}

/// What an access does with an indirect index that is out of range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OutOfRange {
    Clamp,
    Skip,
}

/// Moves values between runs in memory and the lanes of a wide register.
pub(super) type Transfer = unsafe fn(&Runs);

/// Runs of equal length, in the order of their lanes.
pub(super) struct Runs<'a> {
    pub memory: Address,
    pub register: Address,
    pub starts: &'a [RunStart],
    pub length: usize,
    pub stride: isize,
    /// The distance to the same lane of the next block.
    pub advance: isize,
}

#[derive(Clone, Copy)]
pub(super) struct RunStart {
    pub lane: usize,
    pub position: i64,
}

impl AccessPattern {
    /// `indirect_axes` has a bit for each axis that an index in `indirect` varies along.
    pub fn new(
        param: ParamId,
        at: &Affine,
        indirect: Vec<IndirectIndex>,
        indirect_axes: u64,
        space: &Space,
        transfer: Transfer,
    ) -> AccessPattern {
        let mut run = Axis { size: 1, stride: 1 };
        let mut outer: Vec<Axis> = Vec::new();
        for &(axis, size) in space.lane_axes.iter().rev() {
            let stride = at.strides[axis];
            let may_extend_run = indirect_axes & (1 << axis) == 0;
            match outer.last_mut() {
                None if may_extend_run && run.size == 1 => run = Axis { size, stride },
                None if may_extend_run && stride == run.stride * run.size as i64 => run.size *= size,
                Some(last) if stride == last.stride * last.size as i64 => last.size *= size,
                _ => outer.push(Axis { size, stride }),
            }
        }
        let advance = space.advance(&at.strides) as isize;
        AccessPattern { param, offset: at.offset, strides: at.strides.clone(), run, outer, advance, indirect, transfer }
    }

    /// The affine part of the position of the block's first point.
    #[inline(never)]
    fn origin(&self, block: &Cursor) -> i64 {
        self.offset + self.strides.iter().zip(&block.point).map(|(stride, along)| stride * along).sum::<i64>()
    }

    /// Adds a lane's indirect indices, clamped, to `position`. Also says whether all were in range.
    #[inline(always)]
    fn add_indirect(&self, registers: Address, lane: usize, mut position: i64) -> (i64, bool) {
        let mut in_range = true;
        for &IndirectIndex { register, stride, extent } in &self.indirect {
            let (indices, lane) = (register.address(registers), if register.is_wide() { lane as i64 } else { 0 });
            // SAFETY: the register holds indices of this size, and has this lane.
            let index = unsafe {
                if register.lane_bytes == 4 { (*indices.at::<i32>(lane)).into() } else { *indices.at::<i64>(lane) }
            };
            in_range &= (0..extent).contains(&index);
            position += index.max(0).min(extent - 1) * stride;
        }
        (position, in_range)
    }

    /// The clamped position of the block's first point, and whether it was in range.
    #[inline(never)]
    pub fn first_position(&self, block: &Cursor, registers: Address) -> (i64, bool) {
        self.add_indirect(registers, 0, self.origin(block))
    }

    /// Passes all runs of a block to the pattern's loop. They must be in `memory`, and `register` must be wide.
    #[inline(never)]
    pub unsafe fn transfer(
        &self,
        block: &Cursor,
        registers: Address,
        register: Register,
        memory: Address,
        out_of_range: OutOfRange,
    ) {
        let transfer = |starts: &[RunStart], length: usize| {
            let (register, stride) = (register.address(registers), self.run.stride as isize);
            // SAFETY: the caller's promise.
            unsafe { (self.transfer)(&Runs { memory, register, starts, length, stride, advance: self.advance }) }
        };
        let (lanes, length, origin) = (block.lanes, self.run.size, self.origin(block));
        if self.outer.is_empty() && self.indirect.is_empty() {
            return transfer(&[RunStart { lane: 0, position: origin }], lanes);
        }

        let (&next, further) = self.outer.split_first().unwrap_or((&Axis { size: 1, stride: 0 }, &[]));
        let (mut batch, mut count, mut last) = ([MaybeUninit::uninit(); BATCH], 0, None);
        let (mut lane, mut plane) = (0, 0);
        while lane < lanes {
            let mut affine = if plane == 0 { origin } else { origin + offset_of(plane, further) };
            let end = lanes.min(lane + next.size * length);
            while lane < end {
                let (position, in_range) = self.add_indirect(registers, lane, affine);
                if in_range || out_of_range == OutOfRange::Clamp {
                    if lane + length > lanes {
                        last = Some(RunStart { lane, position });
                    } else {
                        batch[count % BATCH].write(RunStart { lane, position });
                        count += 1;
                    }
                }
                if count == BATCH {
                    // SAFETY: the whole batch has been written.
                    transfer(unsafe { batch.assume_init_ref() }, length);
                    count = 0;
                }
                (lane, affine) = (lane + length, affine + next.stride);
            }
            plane += 1;
        }
        // SAFETY: so much of the batch has been written.
        transfer(unsafe { batch[..count].assume_init_ref() }, length);
        // The end of the block may cut its last run short.
        if let Some(last) = last {
            transfer(&[last], lanes - last.lane);
        }
    }
}

/// The offset of the point with this number along `axes`, which come innermost first.
fn offset_of(mut number: usize, axes: &[Axis]) -> i64 {
    let mut offset = 0;
    for axis in axes {
        offset += (number % axis.size) as i64 * axis.stride;
        number /= axis.size;
    }
    offset
}
