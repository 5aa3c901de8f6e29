//! Moves operands into the forms that the inner loops read, and sums back into elements.

use crate::element::{Float, padded};
use crate::memory::Address;
use crate::packed::Unpacked;
use crate::simd::{MAX_LANES, Vector, transpose, vectorized};

/// Words of many lines, with a lane for each line. Lanes come in panels, and are padded to whole vectors.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    pub start: *mut f32,
    /// The lanes of a panel: the distance from one word of a line to its next.
    pub width: usize,
    /// The distance from one panel to the next.
    pub stride: usize,
}

impl Panels {
    /// A single panel.
    pub fn one(start: *mut f32, width: usize) -> Panels {
        Panels { start, width, stride: 0 }
    }

    /// The first word of a lane.
    #[inline(always)]
    pub fn lane(&self, lane: usize) -> *mut f32 {
        self.start.wrapping_add(lane / self.width * self.stride + lane % self.width)
    }
}

/// The first vector of words of a line that has `length` elements left.
#[inline(always)]
pub(super) unsafe fn load_words<V: Vector, E: Float>(line: *const E, length: usize) -> V {
    // SAFETY: the caller vouches for `length` elements, and the copy fills a vector.
    unsafe {
        match V::PER_WORD {
            1 => E::load_up_to(line, length),
            _ if length >= V::PER_WORD * V::LANES => V::load(line.cast()),
            _ => V::load(padded(line, length).as_ptr().cast()),
        }
    }
}

pub(super) unsafe fn to_words<V: Vector, E: Float>(line: Address, length: usize, to: *mut f32) {
    vectorized!(V, {
        for first in (0..length).step_by(V::PER_WORD * V::LANES) {
            // SAFETY: the caller vouches for both sides.
            unsafe { load_words::<V, E>(line.at(first as i64), length - first).store(to.add(first / V::PER_WORD)) };
        }
    })
}

pub(super) unsafe fn widen<V: Vector, E: Float>(from: Address, length: usize, to: *mut f32) {
    vectorized!(V, {
        for first in (0..length).step_by(V::LANES) {
            // SAFETY: the caller vouches for both sides.
            unsafe { E::load_up_to::<V>(from.at(first as i64), length - first).store(to.add(first)) };
        }
    })
}

pub(super) unsafe fn pack_lines<V: Vector, E: Float>(lines: &[Address], length: usize, to: Panels) {
    let each = V::PER_WORD * V::LANES;
    vectorized!(V, {
        for (group, lines) in lines.chunks(V::LANES).enumerate() {
            let lane = to.lane(group * V::LANES);
            for first in (0..length).step_by(each) {
                let mut square = [V::zero(); MAX_LANES];
                for (i, vector) in square.iter_mut().enumerate().take(V::LANES) {
                    // SAFETY: each line has `length` elements. Spare lanes repeat the last line.
                    *vector =
                        unsafe { load_words::<V, E>(lines[i.min(lines.len() - 1)].at(first as i64), length - first) };
                }
                let (square, words) = (transpose(square), (length - first).div_ceil(V::PER_WORD));
                for (i, vector) in square.iter().enumerate().take(V::LANES) {
                    if i < words {
                        // SAFETY: the panels have room for each word of whole vectors of lanes.
                        unsafe { vector.store(lane.add((first / V::PER_WORD + i) * to.width)) };
                    }
                }
            }
        }
    })
}

pub(super) unsafe fn pack_steps<V: Vector, E: Float>(steps: &[Address], lines: usize, to: Panels) {
    vectorized!(V, {
        for (word, steps) in steps.chunks(V::PER_WORD).enumerate() {
            let (mut panel, mut lane) = (to.start.wrapping_add(word * to.width), 0);
            for first in (0..lines).step_by(V::LANES) {
                // SAFETY: each step has an element for each line, and the panels have room for whole vectors.
                unsafe {
                    let mut words: V = E::load_up_to(steps[0].at(first as i64), lines - first);
                    if V::PER_WORD == 2 {
                        words = words.shift_right(16);
                        if let Some(second) = steps.get(1) {
                            words = words | E::load_up_to(second.at(first as i64), lines - first);
                        }
                    }
                    words.store(panel.add(lane));
                }
                lane += V::LANES;
                if lane == to.width {
                    (panel, lane) = (panel.wrapping_add(to.stride), 0);
                }
            }
        }
    })
}

/// Rounds the first `count` lanes, or all, to elements.
#[inline(always)]
pub(super) unsafe fn store_up_to<V: Vector, E: Float>(sums: V, count: usize, to: *mut E) {
    let mut spare = [E::default(); MAX_LANES];
    // SAFETY: the caller vouches for `count` elements, and the spare array holds a vector.
    unsafe {
        E::store(E::round(sums), if count >= V::LANES { to } else { spare.as_mut_ptr() });
        if count < V::LANES {
            to.copy_from_nonoverlapping(spare.as_ptr(), count);
        }
    }
}

pub(super) unsafe fn narrow<V: Vector, E: Float>(from: *const f32, length: usize, to: Address) {
    vectorized!(V, {
        for first in (0..length).step_by(V::LANES) {
            // SAFETY: the sums are padded to whole vectors, and the caller vouches for `length` elements.
            unsafe { store_up_to::<V, E>(V::load(from.add(first)), length - first, to.at(first as i64)) };
        }
    })
}

pub(super) unsafe fn narrow_columns<V: Vector, E: Float>(from: *const f32, stride: usize, rows: usize, to: &[Address]) {
    vectorized!(V, {
        for (group, to) in to.chunks(V::LANES).enumerate() {
            for first in (0..rows).step_by(V::LANES) {
                let mut square = [V::zero(); MAX_LANES];
                for (i, vector) in square.iter_mut().enumerate().take(V::LANES) {
                    // SAFETY: the rows are padded to whole vectors. Spare lanes repeat the last row.
                    *vector = unsafe { V::load(from.add((first + i).min(rows - 1) * stride + group * V::LANES)) };
                }
                for (&vector, to) in transpose(square).iter().zip(to) {
                    // SAFETY: each address has an element for each row.
                    unsafe { store_up_to::<V, E>(vector, rows - first, to.at(first as i64)) };
                }
            }
        }
    })
}

/// Unpacked numbers, in whole groups, and where they go as `f32`.
pub(crate) struct Decode {
    pub from: Unpacked,
    pub values: usize,
    pub group: usize,
    pub zero: f32,
    pub to: *mut f32,
}

pub(super) unsafe fn decode<V: Vector>(decode: &Decode) {
    vectorized!(V, {
        let Decode { from, values, group, zero, to } = *decode;
        let shift = group.trailing_zeros();
        for first in (0..values).step_by(MAX_LANES) {
            // SAFETY: the caller vouches for both sides, and no group is smaller than the widest vector.
            unsafe {
                let (scale, bias) = (*from.scales.add(first >> shift), *from.biases.add(first >> shift));
                for at in (0..MAX_LANES / V::LANES).map(|vector| first + vector * V::LANES) {
                    let numbers =
                        (V::load_u8(from.codes.add(at)) - V::splat(zero)).mul_add(V::splat(scale), V::splat(bias));
                    numbers.store(to.add(at));
                }
            }
        }
    })
}
