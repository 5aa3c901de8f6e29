//! Moves operands into the forms that the inner loops read, and sums back into elements.

use std::mem::MaybeUninit;

use crate::element::{Float, padded};
use crate::memory::Address;
use crate::simd::{MAX_LANES, Vector, prefetch, transpose, unrolled, vectorized};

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

/// One vector of words.
#[inline(always)]
pub(super) unsafe fn load_words<V: Vector, E: Float>(from: *const E) -> V {
    // SAFETY: the caller vouches for the elements of a vector.
    unsafe { if const { V::PER_WORD == 1 } { E::load(from) } else { V::load(from.cast()) } }
}

pub(super) unsafe fn to_words<V: Vector, E: Float>(line: Address, length: usize, to: *mut f32) {
    vectorized!(V, {
        let (from, per_vector) = (line.at::<E>(0), V::PER_WORD * V::LANES);
        let (vectors, rest) = (length / per_vector, length % per_vector);
        // SAFETY: the caller vouches for both sides.
        unsafe {
            for vector in 0..vectors {
                load_words::<V, E>(from.add(vector * per_vector)).store(to.add(vector * V::LANES));
            }
            if rest > 0 {
                load_words::<V, E>(padded(from.add(length - rest), rest).as_ptr()).store(to.add(vectors * V::LANES));
            }
        }
    })
}

pub(super) unsafe fn pack_lines<V: Vector, E: Float>(lines: &[Address], length: usize, to: Panels) {
    let per_vector = V::PER_WORD * V::LANES;
    vectorized!(V, {
        let mut tails = MaybeUninit::uninit();
        for (group, lines) in lines.chunks(V::LANES).enumerate() {
            let (mut starts, mut out) = (line_starts::<E>(lines), to.lane(group * V::LANES));
            let (mut first, mut left) = (0, length);
            while left > 0 {
                let mut square = [V::zero(); MAX_LANES];
                // SAFETY: each line has `length` elements, and the panels have room for whole vectors of lanes.
                unsafe {
                    if left < per_vector {
                        pad_tails(&mut starts[..V::LANES], first, left, &mut tails);
                        first = 0;
                    }
                    unrolled!(i < V::LANES, max 16, square[i] = load_words(starts[i].add(first)));
                    let (square, words) = (transpose(square), left.div_ceil(V::PER_WORD));
                    unrolled!(i < V::LANES, max 16, if i < words { square[i].store(out.add(i * to.width)) });
                }
                (first, left) = (first + per_vector, left.saturating_sub(per_vector));
                out = out.wrapping_add(V::LANES * to.width);
            }
        }
    })
}

/// The starts of up to a vector of lines. The unused lanes repeat the last line.
#[inline(never)]
fn line_starts<E>(lines: &[Address]) -> [*const E; MAX_LANES] {
    let mut starts = [lines[lines.len() - 1].at::<E>(0).cast_const(); MAX_LANES];
    for (start, line) in starts.iter_mut().zip(lines) {
        *start = line.at(0);
    }
    starts
}

/// Copies the last `count` elements of each line, from `first` on, pads them with zeros, and points the line at its
/// copy.
#[inline(never)]
unsafe fn pad_tails<E: Float>(
    lines: &mut [*const E],
    first: usize,
    count: usize,
    copies: &mut MaybeUninit<[[E; 2 * MAX_LANES]; MAX_LANES]>,
) {
    let copies = copies.as_mut_ptr().cast::<[E; 2 * MAX_LANES]>();
    for (i, line) in lines.iter_mut().enumerate() {
        // SAFETY: the caller vouches for the elements, and passes no more lines than there are copies.
        unsafe {
            copies.add(i).write(padded(line.add(first), count));
            *line = copies.add(i).cast();
        }
    }
}

pub(super) unsafe fn pack_steps<V: Vector, E: Float>(steps: &[Address], lines: usize, to: Panels) {
    // Steps may be a page or more apart, where no hardware prefetcher follows them.
    const STEPS_AHEAD: usize = 16;
    let upcoming = |word: usize| steps[(word * V::PER_WORD + STEPS_AHEAD).min(steps.len() - 1)];
    vectorized!(V, {
        for (word, steps) in steps.chunks(V::PER_WORD).enumerate() {
            let upcoming = upcoming(word);
            let (mut panel, mut lane) = (to.start.wrapping_add(word * to.width), 0);
            for vector in 0..lines.div_ceil(V::LANES) {
                let first = vector * V::LANES;
                prefetch(upcoming.at::<E>(first as i64));
                // SAFETY: each step has an element for each line, and the panels have room for whole vectors.
                unsafe {
                    let mut words: V = E::load_up_to(steps[0].at(first as i64), lines - first);
                    if const { V::PER_WORD == 2 } {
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
    let rounded = E::round(sums);
    // SAFETY: the caller vouches for `count` elements, and the buffer holds a vector.
    unsafe {
        if count >= V::LANES {
            E::store(rounded, to);
        } else {
            let mut buffer = MaybeUninit::<[E; MAX_LANES]>::uninit();
            E::store(rounded, buffer.as_mut_ptr().cast());
            to.copy_from_nonoverlapping(buffer.as_ptr().cast(), count);
        }
    }
}

pub(super) unsafe fn narrow<V: Vector, E: Float>(from: *const f32, length: usize, to: Address) {
    vectorized!(V, {
        for vector in 0..length.div_ceil(V::LANES) {
            let first = vector * V::LANES;
            // SAFETY: the sums are padded to whole vectors, and the caller vouches for `length` elements.
            unsafe { store_up_to::<V, E>(V::load(from.add(first)), length - first, to.at(first as i64)) };
        }
    })
}

pub(super) unsafe fn narrow_columns<V: Vector, E: Float>(from: *const f32, stride: usize, rows: usize, to: &[Address]) {
    vectorized!(V, {
        for (group, to) in to.chunks(V::LANES).enumerate() {
            for vector in 0..rows.div_ceil(V::LANES) {
                let (first, mut square) = (vector * V::LANES, [V::zero(); MAX_LANES]);
                // SAFETY: the rows are padded to whole vectors, and each address has an element for each row.
                unsafe {
                    // The unused lanes repeat the last row.
                    let (from, last) = (from.add(group * V::LANES), rows - 1);
                    unrolled!(i < V::LANES, max 16, square[i] = V::load(from.add((first + i).min(last) * stride)));
                    for (&column, to) in transpose(square).iter().zip(to) {
                        store_up_to::<V, E>(column, rows - first, to.at(first as i64));
                    }
                }
            }
        }
    })
}
