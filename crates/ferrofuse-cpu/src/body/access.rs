//! The steps that move values between registers and parameters, and those that compute positions.

use ferrofuse_ir::DType;
use half::{bf16, f16};

use super::pattern::{OutOfRange, RunStart, Runs, Transfer};
use super::step::{Frame, Step, StepFn};
use crate::element::{Element, Float, Lane};
use crate::simd::{CACHE_LINE, STREAMS, Vector, prefetch, unrolled, vectorized};

/// The loops of an access to elements of one type.
#[derive(Clone, Copy)]
pub(super) struct AccessLoops {
    /// The step for a uniform register.
    uniform: StepFn,
    /// The step for a wide register, which hands its runs to `transfer`.
    wide: StepFn,
    pub transfer: Transfer,
}

impl AccessLoops {
    pub fn step(&self, wide: bool) -> StepFn {
        if wide { self.wide } else { self.uniform }
    }
}

/// Types whose lanes have the same bits share their loops.
pub(super) fn load<V: Vector>(dtype: DType) -> AccessLoops {
    let (uniform, transfer): (StepFn, Transfer) = match dtype {
        DType::BF16 => (load_uniform::<bf16>, load_vectors::<V, bf16>),
        DType::F16 => (load_uniform::<f16>, load_vectors::<V, f16>),
        DType::I8 => (load_uniform::<i8>, load_elements::<i8>),
        DType::I16 => (load_uniform::<i16>, load_elements::<i16>),
        _ => match dtype.size() {
            1 => (load_uniform::<u8>, load_elements::<u8>),
            2 => (load_uniform::<u16>, load_elements::<u16>),
            4 => (load_uniform::<f32>, load_vectors::<V, f32>),
            _ => (load_uniform::<u64>, load_elements::<u64>),
        },
    };
    AccessLoops { uniform, wide: load_wide, transfer }
}

pub(super) fn store<V: Vector>(dtype: DType) -> AccessLoops {
    let (uniform, transfer): (StepFn, Transfer) = match dtype {
        DType::BF16 => (store_uniform::<bf16>, store_vectors::<V, bf16>),
        DType::F16 => (store_uniform::<f16>, store_vectors::<V, f16>),
        _ => match dtype.size() {
            1 => (store_uniform::<u8>, store_elements::<u8>),
            2 => (store_uniform::<u16>, store_elements::<u16>),
            4 => (store_uniform::<f32>, store_vectors::<V, f32>),
            _ => (store_uniform::<u64>, store_elements::<u64>),
        },
    };
    AccessLoops { uniform, wide: store_wide, transfer }
}

/// The loops that write the positions themselves, as values of `dtype`.
pub(super) fn index(dtype: DType) -> AccessLoops {
    match dtype {
        DType::I64 => AccessLoops { uniform: index_uniform::<i64>, wide: load_wide, transfer: index_runs::<i64> },
        _ => AccessLoops { uniform: index_uniform::<i32>, wide: load_wide, transfer: index_runs::<i32> },
    }
}

fn load_wide(step: &Step, frame: &Frame) {
    let pattern = &frame.patterns[step.data as usize];
    // SAFETY: a verified access stays in its parameter.
    unsafe { pattern.transfer(&frame.block, frame.registers, step.out, frame.params[pattern.param], OutOfRange::Clamp) }
}

fn store_wide(step: &Step, frame: &Frame) {
    let (pattern, values) = (&frame.patterns[step.data as usize], step.args[0]);
    // SAFETY: a verified access stays in its parameter, and no other point uses these elements.
    unsafe { pattern.transfer(&frame.block, frame.registers, values, frame.params[pattern.param], OutOfRange::Skip) }
}

fn index_uniform<T: Lane>(step: &Step, frame: &Frame) {
    let (position, _) = frame.patterns[step.data as usize].first_position(&frame.block, frame.registers);
    frame.splat(step, T::from_word(position as u64));
}

fn load_uniform<E: Element>(step: &Step, frame: &Frame) {
    let pattern = &frame.patterns[step.data as usize];
    let (position, _) = pattern.first_position(&frame.block, frame.registers);
    // SAFETY: a verified access stays in its parameter.
    frame.splat(step, unsafe { *frame.params[pattern.param].at::<E>(position) }.widen());
}

fn store_uniform<E: Element>(step: &Step, frame: &Frame) {
    let pattern = &frame.patterns[step.data as usize];
    if let (position, true) = pattern.first_position(&frame.block, frame.registers) {
        // SAFETY: a verified access stays in its parameter, and no other point uses this element.
        unsafe { *frame.params[pattern.param].at::<E>(position) = E::narrow(*frame.address(step.args[0])) };
    }
}

unsafe fn index_runs<T: Lane>(runs: &Runs) {
    let Runs { register, length, stride, .. } = *runs;
    for &RunStart { lane, position } in runs.starts {
        let to = register.at::<T>(lane as i64);
        for i in 0..length {
            // SAFETY: the register has a lane for each point.
            unsafe { *to.add(i) = T::from_word((position + i as i64 * stride as i64) as u64) };
        }
    }
}

#[inline(never)]
unsafe fn load_elements<E: Element>(runs: &Runs) {
    // SAFETY: the caller's promise.
    unsafe { load_each::<E>(runs) }
}

#[inline(always)]
unsafe fn load_each<E: Element>(runs: &Runs) {
    let Runs { memory, register, length, stride, .. } = *runs;
    for run in runs.starts {
        let (from, to) = (memory.at::<E>(run.position), register.at::<E::Lane>(run.lane as i64));
        // SAFETY: the caller vouches for the runs, and the register has a lane for each point.
        unsafe {
            if stride == 0 {
                std::slice::from_raw_parts_mut(to, length).fill((*from).widen());
                continue;
            }
            for i in 0..length {
                *to.add(i) = (*from.offset(i as isize * stride)).widen();
            }
        }
    }
}

#[inline(never)]
unsafe fn store_elements<E: Element>(runs: &Runs) {
    // SAFETY: the caller's promise.
    unsafe { store_each::<E>(runs) }
}

#[inline(always)]
unsafe fn store_each<E: Element>(runs: &Runs) {
    let Runs { memory, register, length, stride, .. } = *runs;
    for run in runs.starts {
        let (from, to) = (register.at::<E::Lane>(run.lane as i64), memory.at::<E>(run.position));
        for i in 0..length {
            // SAFETY: the caller vouches for the runs, and the register has a lane for each point.
            unsafe { *to.offset(i as isize * stride) = E::narrow(*from.add(i)) };
        }
    }
}

unsafe fn load_vectors<V: Vector, E: Float>(runs: &Runs) {
    vectorized!(V, {
        let Runs { memory, register, length, stride, advance, .. } = *runs;
        // SAFETY: the caller vouches for the runs. A broadcast may overrun into the lanes of later runs, which are
        // written afterwards, or into the register's extra chunk.
        unsafe {
            if stride == 0 {
                for run in runs.starts {
                    let (value, to) =
                        (V::splat((*memory.at::<E>(run.position)).widen()), register.at::<f32>(run.lane as i64));
                    for vector in 0..length.div_ceil(V::LANES) {
                        value.store(to.add(vector * V::LANES));
                    }
                }
            } else if stride == 1 && length >= V::LANES {
                for run in runs.starts {
                    load_contiguous::<V, E>(memory.at(run.position), register.at(run.lane as i64), length, advance);
                }
            } else if const { E::NEEDS_FEATURES } {
                load_each::<E>(runs)
            } else {
                load_elements::<E>(runs)
            }
        }
    })
}

/// Loads at least a vector of elements. The same run of the next block is `advance` elements further.
#[inline(always)]
unsafe fn load_contiguous<V: Vector, E: Float>(from: *const E, to: *mut f32, length: usize, advance: isize) {
    let cache_line = const { CACHE_LINE / size_of::<E>() };
    let rounds = length / (STREAMS * cache_line);
    // SAFETY: both sides have `length` elements. The last vector may overlap the one before.
    unsafe {
        for round in 0..rounds {
            unrolled!(stream < STREAMS, max 4, {
                // One part of each of the next blocks is prefetched, the first part of the furthest.
                let block = from.wrapping_offset((STREAMS - stream) as isize * advance);
                prefetch(block.wrapping_add((stream * rounds + round) * cache_line));
                let at = (round * STREAMS + stream) * cache_line;
                for vector in 0..cache_line / V::LANES {
                    E::load::<V>(from.add(at + vector * V::LANES)).store(to.add(at + vector * V::LANES));
                }
            });
        }
        for vector in rounds * STREAMS * cache_line / V::LANES..length.div_ceil(V::LANES) {
            let at = (vector * V::LANES).min(length - V::LANES);
            prefetch(from.wrapping_add(at).wrapping_offset(advance));
            E::load::<V>(from.add(at)).store(to.add(at));
        }
    }
}

unsafe fn store_vectors<V: Vector, E: Float>(runs: &Runs) {
    vectorized!(V, {
        let Runs { memory, register, length, stride, .. } = *runs;
        // SAFETY: the caller vouches for the runs. The last vector of each may overlap the one before.
        unsafe {
            if stride == 1 && length >= V::LANES {
                for run in runs.starts {
                    let (from, to) = (register.at::<f32>(run.lane as i64), memory.at::<E>(run.position));
                    for vector in 0..(length - 1) / V::LANES {
                        E::store(V::load(from.add(vector * V::LANES)), to.add(vector * V::LANES));
                    }
                    E::store(V::load(from.add(length - V::LANES)), to.add(length - V::LANES));
                }
            } else if const { E::NEEDS_FEATURES } {
                store_each::<E>(runs)
            } else {
                store_elements::<E>(runs)
            }
        }
    })
}
