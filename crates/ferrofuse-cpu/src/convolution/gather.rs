//! Reads the lines of a gathered matrix: where they lie if they are whole there, and else through a small buffer.

use std::array::from_fn;
use std::cell::{Ref, RefCell};
use std::ops::Range;

use ferrofuse_ir::{Addressing, Position};

use crate::matmul::{Broadcast, Pack};
use crate::memory::{Address, Scratch};
use crate::product::{Panels, Products, TILE_ROWS, Tile};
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
pub(super) struct Bounds([Position; 2]);

/// Some consecutive steps along the depth, or some consecutive lines, as runs of neighbours in memory.
struct Runs {
    range: Range<usize>,
    /// The start and the length of each. A run lies all in the tensor, or all in its padding.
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
    /// The runs that were last asked for.
    runs: RefCell<Option<Runs>>,
}

/// The distance of each of some numbers from number 0.
pub(super) fn positions(digits: &[(usize, Position)], range: Range<usize>) -> impl Iterator<Item = Position> {
    let step = digits[digits.len() - 1].1;
    stretches(digits, range).flat_map(move |(start, length)| (0..length as i64).map(move |along| start + step * along))
}

/// The start and the length of each stretch of a range in which only the last digit changes.
pub(super) fn stretches(
    digits: &[(usize, Position)],
    mut range: Range<usize>,
) -> impl Iterator<Item = (Position, usize)> {
    let last = digits[digits.len() - 1].0;
    std::iter::from_fn(move || {
        let (mut rest, length) = (range.clone().next()?, range.len().min(last - range.start % last));
        range.start += length;
        let start = digits.iter().rev().fold(Position::default(), |start, &(size, step)| {
            let digit = rest % size;
            rest /= size;
            start + step * digit as i64
        });
        Some((start, length))
    })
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
    pub fn line_starts(&self, lines: Range<usize>) -> impl Iterator<Item = Position> {
        positions(&self.addressing.lines, lines).map(|line| self.addressing.origin + line)
    }

    #[inline]
    pub fn address(&self, offset: i64) -> Address {
        self.start.element(offset, self.size)
    }

    /// Whether a position is not in the padding.
    #[inline]
    pub fn holds(&self, position: Position) -> bool {
        (0..Position::MAX_PADDED).all(|axis| (position.padded[axis] as u64) < self.extents[axis])
    }

    /// Whether it holds all positions within `bounds` of `start`.
    #[inline]
    pub fn holds_all(&self, start: Position, Bounds([low, high]): &Bounds) -> bool {
        self.holds(start + *low) && self.holds(start + *high)
    }

    /// The elements of `runs` from `start` on, side by side: where they lie, or else in `spare`, which has room.
    #[inline]
    unsafe fn fetch(&self, start: Position, runs: &Runs, spare: Address) -> Address {
        let mut to = spare;
        let mut append = |offset: Option<i64>, length: usize| {
            // SAFETY: a position that is not in the padding lies in its parameter, and the caller vouches for the room.
            unsafe {
                match offset {
                    Some(offset) => copy_run(self.address(offset).0, to.0, length * self.size),
                    None => to.0.write_bytes(0, length * self.size),
                }
            }
            to = to.element(length as i64, self.size);
        };
        if !self.holds_all(start, &runs.bounds) {
            for &(run, length) in &runs.runs {
                append(self.holds(start + run).then_some(start.offset + run.offset), length);
            }
        } else if let [(offset, _)] = runs.joined[..] {
            return self.address(start.offset + offset);
        } else {
            runs.joined.iter().for_each(|&(offset, length)| append(Some(start.offset + offset), length));
        }
        spare
    }
}

impl Bounds {
    pub fn of(positions: impl Iterator<Item = Position>) -> Bounds {
        let [mut low, mut high] = [i64::MAX, i64::MIN].map(|index| Position { offset: 0, padded: [index; _] });
        for Position { padded, .. } in positions {
            low.padded = from_fn(|axis| low.padded[axis].min(padded[axis]));
            high.padded = from_fn(|axis| high.padded[axis].max(padded[axis]));
        }
        Bounds([low, high])
    }
}

impl Runs {
    fn new(digits: &[(usize, Position)], range: Range<usize>) -> Runs {
        let runs: Vec<_> = match digits[digits.len() - 1].1 {
            Position::NEXT => stretches(digits, range.clone()).collect(),
            _ => positions(digits, range.clone()).map(|position| (position, 1)).collect(),
        };
        let mut joined: Vec<(i64, usize)> = Vec::with_capacity(runs.len());
        for &(start, length) in &runs {
            match joined.last_mut() {
                Some((offset, before)) if *offset + *before as i64 == start.offset => *before += length,
                _ => joined.push((start.offset, length)),
            }
        }
        Runs { range, bounds: Bounds::of(runs.iter().map(|&(start, _)| start)), runs, joined }
    }
}

impl<'a> Lines<'a> {
    pub fn new(operand: &'a Operand<'a>, range: Range<usize>) -> Lines<'a> {
        let is_depth_major = operand.addressing.is_depth_major();
        let starts = if is_depth_major { operand.line_starts(range.clone()).collect() } else { Vec::new() };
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

    unsafe fn aim(&self, tile: &mut Tile, line: usize, part: &Range<usize>, spare: *mut f32, products: &Products) {
        if !self.is_depth_major {
            // SAFETY: the caller's promise.
            return unsafe { self.aim_at_strip(tile, line, part, spare, products) };
        }
        let (runs, pitch) = (self.runs(part), products.padded_words(part.len()));
        tile.upcoming = self.operand.address(self.start(line + TILE_ROWS).offset + runs.joined[0].0).0;
        let copy = |row: usize| Address(spare.wrapping_add((TILE_ROWS + row) * pitch).cast());
        // SAFETY: the spare memory holds a strip of lines, and so both their copies and their words.
        unsafe {
            let rows = from_fn(|row| self.operand.fetch(self.start(line + row), &runs, copy(row)));
            tile.rows = products.tile_rows(rows, part.len(), spare);
        }
    }
}

impl Pack for Lines<'_> {
    unsafe fn pack(&self, lines: Range<usize>, part: &Range<usize>, to: Panels, products: &Products) {
        let (operand, length) = (self.operand, if self.is_depth_major { part.len() } else { lines.len() });
        let copies = Scratch::new(MAX_LANES * length * products.size);
        let copy = |number: usize| copies.start().element((number * length) as i64, products.size);
        let mut fetched = [copies.start(); MAX_LANES];
        if self.is_depth_major {
            let runs = self.runs(part);
            for (vector, starts) in self.starts[lines].chunks(products.lanes).enumerate() {
                // SAFETY: the scratch memory has room for the copies, and the caller vouches for the panels.
                unsafe {
                    starts.iter().enumerate().for_each(|(i, &start)| fetched[i] = operand.fetch(start, &runs, copy(i)));
                    let lanes = Panels { start: to.lane(vector * products.lanes), ..to };
                    (products.pack_lines)(&fetched[..starts.len()], length, lanes);
                }
            }
            return;
        }
        let Addressing { origin, lines: digits, depth, .. } = operand.addressing;
        let runs = Runs::new(digits, self.range.start + lines.start..self.range.start + lines.end);
        for (number, step) in positions(depth, part.clone()).enumerate() {
            let held = number % MAX_LANES;
            // SAFETY: as above.
            unsafe {
                fetched[held] = operand.fetch(*origin + step, &runs, copy(held));
                // Each step may lie in a page of its own, where the processor's own prefetching finds no pattern.
                for byte in (0..length * products.size).step_by(CACHE_LINE) {
                    prefetch(fetched[held].0.add(byte));
                }
                if held + 1 == MAX_LANES || number + 1 == part.len() {
                    let words = Panels { start: to.start.add((number - held) / products.per_word * to.width), ..to };
                    (products.pack_steps)(&fetched[..=held], length, words);
                }
            }
        }
    }
}
