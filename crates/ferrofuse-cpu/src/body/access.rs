//! The steps that move values between registers and parameters, and those that count positions.

use ferrofuse_ir::{Affine, DType, ParamId, Strides};
use half::{bf16, f16};
use smallvec::SmallVec;

use super::machine::{Frame, Run, Slot, Step};
use super::space::Space;
use crate::element::{Element, Float, Lane, with_element};
use crate::simd::{CACHE_LINE, STREAMS, Vector, prefetch, vectorized};

/// The positions that the lanes of a block take: runs with a fixed step, one after another.
pub(super) struct Walk {
    param: ParamId,
    offset: i64,
    strides: Strides,
    /// The lanes of a run, and the step between them.
    run: (usize, i64),
    /// The axes that lead from run to run as sizes and steps, innermost first.
    outer: SmallVec<[(usize, i64); 2]>,
    /// The distance to the same lane of the next block.
    advance: isize,
    pub indirect: Vec<Part>,
}

/// An indirect part of a position. Its index is the same throughout a run.
pub(super) struct Part {
    pub index: Slot,
    pub stride: i64,
    pub extent: i64,
}

impl Walk {
    /// `indirect_axes` has a bit for each axis that an index in `indirect` varies along.
    pub fn new(param: ParamId, at: &Affine, indirect: Vec<Part>, indirect_axes: u64, space: &Space) -> Walk {
        let mut run = (1, 1);
        let mut outer = SmallVec::<[(usize, i64); 2]>::new();
        for &(axis, size) in space.lane_axes.iter().rev() {
            let stride = at.strides[axis];
            let extends = outer.is_empty() && indirect_axes & (1 << axis) == 0;
            match outer.last_mut() {
                None if extends && run.0 == 1 => run = (size, stride),
                None if extends && stride == run.1 * run.0 as i64 => run.0 *= size,
                Some(last) if stride == last.1 * last.0 as i64 => last.0 *= size,
                _ => outer.push((size, stride)),
            }
        }
        Walk {
            param,
            offset: at.offset,
            strides: at.strides.clone(),
            run,
            outer,
            advance: space.advance(&at.strides) as isize,
            indirect,
        }
    }

    /// The affine part of the position of the block's first point.
    #[inline(always)]
    fn origin(&self, frame: &Frame) -> i64 {
        self.strides.iter().zip(&frame.point).fold(self.offset, |sum, (stride, along)| sum + stride * along)
    }

    /// Adds the indirect parts of a lane, clamped, to `position`. Also says whether all were in range.
    #[inline(always)]
    fn displace(&self, frame: &Frame, lane: usize, mut position: i64) -> (i64, bool) {
        let mut inside = true;
        for part in &self.indirect {
            let lane = if part.index.is_wide() { lane } else { 0 };
            // SAFETY: the register holds indices of this size, and has this lane.
            let index = unsafe {
                match part.index.lane_bytes {
                    4 => i64::from(*frame.address::<i32>(part.index).add(lane)),
                    _ => *frame.address::<i64>(part.index).add(lane),
                }
            };
            inside &= (0..part.extent).contains(&index);
            position += index.max(0).min(part.extent - 1) * part.stride;
        }
        (position, inside)
    }

    /// Calls `visit` with each run's first lane, its length, its first position and whether that is in range.
    #[inline(always)]
    fn for_each_run(&self, frame: &Frame, mut visit: impl FnMut(usize, usize, i64, bool)) {
        let (lanes, length, origin) = (frame.lanes, self.run.0, self.origin(frame));
        let (&(size, stride), further) = self.outer.split_first().unwrap_or((&(1, 0), &[]));
        let (mut lane, mut plane) = (0, 0);
        while lane < lanes {
            let mut position = if plane == 0 { origin } else { origin + offset_of(plane, further) };
            let end = lanes.min(lane + size * length);
            while lane < end {
                let (displaced, inside) = self.displace(frame, lane, position);
                visit(lane, length.min(end - lane), displaced, inside);
                (lane, position) = (lane + length, position + stride);
            }
            plane += 1;
        }
    }
}

/// The offset of the point with this number along `axes`, which come innermost first.
fn offset_of(mut number: usize, axes: &[(usize, i64)]) -> i64 {
    let mut offset = 0;
    for &(size, stride) in axes {
        offset += (number % size) as i64 * stride;
        number /= size;
    }
    offset
}

/// The step that loads a value of `dtype`, into a wide register or not.
pub(super) fn load<V: Vector>(dtype: DType, wide: bool) -> Run {
    match dtype {
        _ if !wide => with_element!(dtype, E => load_one::<E>),
        DType::F32 | DType::I32 | DType::U32 => load_vectors::<V, f32>,
        DType::BF16 => load_vectors::<V, bf16>,
        DType::F16 => load_vectors::<V, f16>,
        _ => with_element!(dtype, E => |step, frame| load_runs::<E>(step, frame, |_, _, _| 0)),
    }
}

/// The step that stores a value of `dtype`, from each lane or only from the first.
pub(super) fn store<V: Vector>(dtype: DType, wide: bool) -> Run {
    match dtype {
        _ if !wide => with_element!(dtype, E => store_one::<E>),
        DType::F32 | DType::I32 | DType::U32 => store_vectors::<V, f32>,
        DType::BF16 => store_vectors::<V, bf16>,
        DType::F16 => store_vectors::<V, f16>,
        _ => with_element!(dtype, E => |step, frame| store_runs::<E>(step, frame, |_, _, _| 0)),
    }
}

/// The step that computes positions as values of `dtype`.
pub(super) fn index(dtype: DType) -> Run {
    if dtype == DType::I64 { count::<i64> } else { count::<i32> }
}

fn count<T: Lane>(step: &Step, frame: &Frame) {
    let walk = &frame.walks[step.data as usize];
    if !step.out.is_wide() {
        return frame.splat(step, T::from_word(walk.origin(frame) as u64));
    }
    let (out, stride) = (frame.address::<T>(step.out), walk.run.1);
    walk.for_each_run(frame, |lane, length, position, _| {
        for i in 0..length {
            // SAFETY: the register has a lane for each point.
            unsafe { out.add(lane + i).write(T::from_word((position + i as i64 * stride) as u64)) };
        }
    });
}

fn load_one<E: Element>(step: &Step, frame: &Frame) {
    let walk = &frame.walks[step.data as usize];
    let (position, _) = walk.displace(frame, 0, walk.origin(frame));
    // SAFETY: a verified access stays in its parameter.
    frame.splat(step, unsafe { *frame.params[walk.param].at::<E>(position) }.widen());
}

fn store_one<E: Element>(step: &Step, frame: &Frame) {
    let walk = &frame.walks[step.data as usize];
    if let (position, true) = walk.displace(frame, 0, walk.origin(frame)) {
        // SAFETY: a verified access stays in its parameter, and no other point uses this element.
        unsafe { *frame.params[walk.param].at::<E>(position) = E::narrow(*frame.address(step.args[0])) };
    }
}

fn load_vectors<V: Vector, E: Float>(step: &Step, frame: &Frame) {
    let advance = frame.walks[step.data as usize].advance;
    vectorized!(V, {
        load_runs::<E>(
            step,
            frame,
            #[inline(always)]
            |from, to, length| {
                let line = CACHE_LINE / size_of::<E>();
                let rounds = length / (STREAMS * line);
                for round in 0..rounds {
                    for stream in 0..STREAMS {
                        // One part of each of the next blocks is fetched, the first part of the furthest.
                        let block = from.wrapping_offset((STREAMS - stream) as isize * advance);
                        prefetch(block.wrapping_add((stream * rounds + round) * line));
                        for vector in 0..line / V::LANES {
                            let at = (round * STREAMS + stream) * line + vector * V::LANES;
                            // SAFETY: both sides have `length` elements.
                            unsafe { E::load::<V>(from.add(at)).store(to.add(at)) };
                        }
                    }
                }
                for vector in rounds * STREAMS * line / V::LANES..length / V::LANES {
                    prefetch(from.wrapping_add(vector * V::LANES).wrapping_offset(advance));
                    // SAFETY: as above.
                    unsafe { E::load::<V>(from.add(vector * V::LANES)).store(to.add(vector * V::LANES)) };
                }
                length - length % V::LANES
            },
        )
    })
}

fn store_vectors<V: Vector, E: Float>(step: &Step, frame: &Frame) {
    vectorized!(V, {
        store_runs::<E>(
            step,
            frame,
            #[inline(always)]
            |from, to, length| {
                for i in 0..length / V::LANES {
                    // SAFETY: both sides have `length` elements.
                    unsafe { E::store(V::load(from.add(i * V::LANES)), to.add(i * V::LANES)) };
                }
                length - length % V::LANES
            },
        )
    })
}

/// Loads each run. `quickly` takes the front of a contiguous one, and says how much that was.
#[inline(always)]
fn load_runs<E: Element>(step: &Step, frame: &Frame, quickly: impl Fn(*const E, *mut E::Lane, usize) -> usize) {
    let walk = &frame.walks[step.data as usize];
    let (param, out, stride) = (frame.params[walk.param], frame.address::<E::Lane>(step.out), walk.run.1 as isize);
    walk.for_each_run(
        frame,
        #[inline(always)]
        |lane, length, position, _| {
            let (from, to) = (param.at::<E>(position), out.wrapping_add(lane));
            // SAFETY: a verified access stays in its parameter, and the register has a lane for each point.
            unsafe {
                if stride == 0 {
                    return std::slice::from_raw_parts_mut(to, length).fill((*from).widen());
                }
                for i in if stride == 1 { quickly(from, to, length) } else { 0 }..length {
                    *to.add(i) = (*from.offset(i as isize * stride)).widen();
                }
            }
        },
    );
}

/// Stores each run that is in range. `quickly` takes the front of a contiguous one, and says how much that was.
#[inline(always)]
fn store_runs<E: Element>(step: &Step, frame: &Frame, quickly: impl Fn(*const E::Lane, *mut E, usize) -> usize) {
    let walk = &frame.walks[step.data as usize];
    let (param, values) = (frame.params[walk.param], frame.address::<E::Lane>(step.args[0]));
    let stride = walk.run.1 as isize;
    walk.for_each_run(
        frame,
        #[inline(always)]
        |lane, length, position, inside| {
            let (from, to) = (values.wrapping_add(lane), param.at::<E>(position));
            if inside {
                for i in if stride == 1 { quickly(from, to, length) } else { 0 }..length {
                    // SAFETY: a verified access stays in its parameter, and no other point uses these elements.
                    unsafe { *to.offset(i as isize * stride) = E::narrow(*from.add(i)) };
                }
            }
        },
    );
}
