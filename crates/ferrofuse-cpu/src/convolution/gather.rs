//! Implicit im2col: reads the lines of a gathered matrix in place if they are contiguous, and else through a small
//! buffer.

use std::array::from_fn;
use std::cell::{Ref, RefCell};
use std::ops::Range;

use ferrofuse_ir::{Addressing, Position};

use crate::dense::{DenseLoops, Panels, TILE_ROWS, Tile};
use crate::matmul::{Broadcast, Pack};
use crate::memory::{Address, Scratch};
use crate::simd::{CACHE_LINE, MAX_LANES, prefetch};

/// One group of an operand, bound to its memory.
pub(super) struct Operand<'a> {
    pub addressing: &'a Addressing,
    start: Address,
    /// The bytes of an element.
    size: usize,
    extents: [u64; Position::MAX_PADDED],
}

/// The lowest and the highest index of some positions on each padded axis.
pub(super) struct Bounds {
    low: Position,
    high: Position,
}

/// Some consecutive steps along the depth, or some consecutive lines, as runs of neighbours in memory.
struct Runs {
    range: Range<usize>,
    /// The start and the length of each. A run is wholly in the tensor, or wholly in its padding.
    runs: Vec<(Position, usize)>,
    /// The same where none is in the padding, with the runs that continue each other joined.
    joined: Vec<(i64, usize)>,
    bounds: Bounds,
}

/// The lines of an operand that one task multiplies.
pub(super) struct Lines<'a> {
    operand: &'a Operand<'a>,
    range: Range<usize>,
    is_depth_major: bool,
    /// If the operand is read along its depth, where each line starts.
    starts: Vec<Position>,
    /// The runs of the part of the depth that was used last.
    runs: RefCell<Option<Runs>>,
}

/// The position of each index of a range, relative to index 0. An index is a mixed-radix number with these digits.
pub(super) fn positions(digits: &[(usize, Position)], range: Range<usize>) -> Vec<Position> {
    let step = digits[digits.len() - 1].1;
    let mut positions = Vec::with_capacity(range.len());
    for (start, length) in stretches(digits, range) {
        positions.extend((0..length).map(|along| start + step * along as i64));
    }
    positions
}

/// The start and the length of each stretch of a range in which only the last digit changes.
pub(super) fn stretches(digits: &[(usize, Position)], range: Range<usize>) -> Vec<(Position, usize)> {
    let last_size = digits[digits.len() - 1].0;
    let (mut stretches, mut index) = (Vec::with_capacity(range.len() / last_size + 2), range.start);
    while index < range.end {
        let (mut start, mut rest) = (Position::default(), index);
        for &(size, step) in digits.iter().rev() {
            start = start + step * (rest % size) as i64;
            rest /= size;
        }
        let length = (range.end - index).min(last_size - index % last_size);
        stretches.push((start, length));
        index += length;
    }
    stretches
}

/// Copies bytes. The runs of an image with few channels are so short that a call would cost more than moving them.
#[inline(always)]
unsafe fn copy_run(from: *const u8, to: *mut u8, bytes: usize) {
    #[inline(always)]
    unsafe fn both_ends<const END: usize>(from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller vouches for `bytes`, which are at least `END`.
        unsafe {
            to.copy_from_nonoverlapping(from, END);
            to.add(bytes - END).copy_from_nonoverlapping(from.add(bytes - END), END);
        }
    }
    // SAFETY: the caller vouches for both sides, and the two ends together cover them.
    unsafe {
        match bytes {
            8..16 => both_ends::<8>(from, to, bytes),
            16..32 => both_ends::<16>(from, to, bytes),
            32..64 => both_ends::<32>(from, to, bytes),
            64..128 => both_ends::<64>(from, to, bytes),
            _ => to.copy_from_nonoverlapping(from, bytes),
        }
    }
}

impl<'a> Operand<'a> {
    pub fn new(addressing: &'a Addressing, params: &[Address], group: usize, size: usize) -> Operand<'a> {
        let start = params[addressing.param].element(group as i64 * addressing.group_stride, size);
        let extents = from_fn(|axis| addressing.extents.get(axis).map_or(1, |&extent| extent as u64));
        Operand { addressing, start, size, extents }
    }

    /// The first element of each of some lines.
    pub fn line_starts(&self, lines: Range<usize>) -> Vec<Position> {
        let mut starts = positions(&self.addressing.lines, lines);
        for start in &mut starts {
            *start = self.addressing.origin + *start;
        }
        starts
    }

    #[inline]
    pub fn address(&self, offset: i64) -> Address {
        self.start.element(offset, self.size)
    }

    /// Whether a position is not in the padding.
    #[inline]
    pub fn is_inside(&self, position: Position) -> bool {
        (0..Position::MAX_PADDED).all(|axis| (position.padded[axis] as u64) < self.extents[axis])
    }

    /// Whether no position within `bounds` of `start` is in the padding.
    #[inline]
    pub fn is_all_inside(&self, start: Position, Bounds { low, high }: &Bounds) -> bool {
        self.is_inside(start + *low) && self.is_inside(start + *high)
    }

    /// The elements of `runs` from `start` on, as one contiguous array: in place, or else copied to `buffer`, which
    /// must have room.
    unsafe fn fetch(&self, start: Position, runs: &Runs, buffer: Address) -> Address {
        let mut to = buffer;
        let mut append = |offset: Option<i64>, length: usize| {
            // SAFETY: a position that is not in the padding is in its parameter, and the caller vouches for the room.
            unsafe {
                match offset {
                    Some(offset) => copy_run(self.address(offset).0, to.0, length * self.size),
                    None => to.0.write_bytes(0, length * self.size),
                }
            }
            to = to.element(length as i64, self.size);
        };
        if !self.is_all_inside(start, &runs.bounds) {
            for &(run, length) in &runs.runs {
                append(self.is_inside(start + run).then_some(start.offset + run.offset), length);
            }
        } else if let [(offset, _)] = runs.joined[..] {
            return self.address(start.offset + offset);
        } else {
            for &(offset, length) in &runs.joined {
                append(Some(start.offset + offset), length);
            }
        }
        buffer
    }
}

impl Bounds {
    pub fn of<'a>(positions: impl Iterator<Item = &'a Position>) -> Bounds {
        let mut low = Position { offset: 0, padded: [i64::MAX; _] };
        let mut high = Position { offset: 0, padded: [i64::MIN; _] };
        for Position { padded, .. } in positions {
            for (axis, &index) in padded.iter().enumerate() {
                (low.padded[axis], high.padded[axis]) = (low.padded[axis].min(index), high.padded[axis].max(index));
            }
        }
        Bounds { low, high }
    }
}

impl Runs {
    fn new(digits: &[(usize, Position)], range: Range<usize>) -> Runs {
        let runs: Vec<_> = match digits[digits.len() - 1].1 {
            Position::NEXT => stretches(digits, range.clone()),
            _ => positions(digits, range.clone()).iter().map(|&position| (position, 1)).collect(),
        };
        let mut joined: Vec<(i64, usize)> = Vec::with_capacity(runs.len());
        for &(start, length) in &runs {
            match joined.last_mut() {
                Some((offset, before)) if *offset + *before as i64 == start.offset => *before += length,
                _ => joined.push((start.offset, length)),
            }
        }
        Runs { range, bounds: Bounds::of(runs.iter().map(|(start, _)| start)), runs, joined }
    }
}

impl<'a> Lines<'a> {
    pub fn new(operand: &'a Operand<'a>, range: Range<usize>) -> Lines<'a> {
        let is_depth_major = operand.addressing.is_depth_major();
        let starts = if is_depth_major { operand.line_starts(range.clone()) } else { Vec::new() };
        Lines { operand, range, is_depth_major, starts, runs: RefCell::new(None) }
    }

    /// The runs of a part of the depth.
    fn runs(&self, part: &Range<usize>) -> Ref<'_, Runs> {
        let known =
            || Ref::filter_map(self.runs.borrow(), |runs| runs.as_ref().filter(|runs| runs.range == *part)).ok();
        known().unwrap_or_else(|| {
            self.runs.replace(Some(Runs::new(&self.operand.addressing.depth, part.clone())));
            known().expect("they have just been made")
        })
    }

    /// The start of a line, or of the last one.
    fn start(&self, line: usize) -> Position {
        self.starts[line.min(self.starts.len() - 1)]
    }
}

impl Broadcast for Lines<'_> {
    fn count(&self) -> usize {
        self.range.len()
    }

    unsafe fn set_tile_rows(
        &self,
        tile: &mut Tile,
        line: usize,
        part: &Range<usize>,
        buffer: *mut f32,
        loops: &DenseLoops,
    ) {
        if !self.is_depth_major {
            // SAFETY: the caller's promise.
            return unsafe { self.set_interleaved_tile_rows(tile, line, part, buffer, loops) };
        }
        let (runs, pitch) = (self.runs(part), loops.padded_words(part.len()));
        tile.prefetch_from = self.operand.address(self.start(line + TILE_ROWS).offset + runs.joined[0].0).0;
        let copy = |row: usize| Address(buffer.wrapping_add((TILE_ROWS + row) * pitch).cast());
        // SAFETY: the scratch memory holds a strip of lines, and so both their copies and their words.
        unsafe {
            let rows = from_fn(|row| self.operand.fetch(self.start(line + row), &runs, copy(row)));
            tile.rows = loops.tile_rows(rows, part.len(), buffer);
        }
    }
}

impl Pack for Lines<'_> {
    unsafe fn pack(&self, lines: Range<usize>, part: &Range<usize>, to: Panels, loops: &DenseLoops) {
        let (operand, length) = (self.operand, if self.is_depth_major { part.len() } else { lines.len() });
        let copies = Scratch::new(MAX_LANES * length * loops.size);
        let copy = |number: usize| copies.start().element((number * length) as i64, loops.size);
        let mut fetched = [copies.start(); MAX_LANES];
        if self.is_depth_major {
            let runs = self.runs(part);
            for (vector, starts) in self.starts[lines].chunks(loops.lanes).enumerate() {
                // SAFETY: the scratch memory has room for the copies, and the caller vouches for the panels.
                unsafe {
                    for (i, &start) in starts.iter().enumerate() {
                        fetched[i] = operand.fetch(start, &runs, copy(i));
                    }
                    let lanes = Panels { start: to.lane(vector * loops.lanes), ..to };
                    (loops.pack_lines)(&fetched[..starts.len()], length, lanes);
                }
            }
            return;
        }
        let Addressing { origin, lines: digits, depth, .. } = operand.addressing;
        let runs = Runs::new(digits, self.range.start + lines.start..self.range.start + lines.end);
        for (number, &step) in positions(depth, part.clone()).iter().enumerate() {
            let held = number % MAX_LANES;
            // SAFETY: as above.
            unsafe {
                fetched[held] = operand.fetch(*origin + step, &runs, copy(held));
                // Each step may be in a page of its own, where the hardware prefetcher finds no pattern.
                for byte in (0..length * loops.size).step_by(CACHE_LINE) {
                    prefetch(fetched[held].0.add(byte));
                }
                if held + 1 == MAX_LANES || number + 1 == part.len() {
                    let words = Panels { start: to.start.add((number - held) / loops.per_word * to.width), ..to };
                    (loops.pack_steps)(&fetched[..=held], length, words);
                }
            }
        }
    }
}
