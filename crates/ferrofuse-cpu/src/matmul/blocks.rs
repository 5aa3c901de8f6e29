//! One task of a matrix product: the lines of one operand go into panels, and the other's are broadcast, tile by tile.

use std::array::from_fn;
use std::ops::Range;

use crate::dense::{DenseLoops, Panels, STRIP, TILE_ROWS, Tile, add_to_totals};
use crate::memory::{Address, Scratch};
use crate::packed::{Matrix, Workspace};

/// The most words of each line that are packed at a time.
const DEPTH: usize = 768;
/// The most lines that a task puts into panels.
const PANEL_LINES: usize = 256;
/// The most words in them, without and with AVX-512, whose processors have larger L2 caches.
const PANEL_WORDS: usize = 64 << 10;
const PANEL_WORDS_AVX512: usize = 96 << 10;
/// The most lines of the other operand in a task.
const TASK_LINES: usize = 32 * STRIP;
/// The most parts of the lines whose products are added up in `f32`. The sums of such runs are added in `f64`.
const RUN_PARTS: usize = 128;
/// With at most this many broadcast lines, packing the other operand costs a large part of the product.
const MAX_LINES_IN_PLACE: usize = STRIP;
/// The most words that a panel may span if it is read in place. With a wider stride it would not stay in the L2 cache.
const MAX_SPAN_IN_PLACE: usize = 128 << 10;

pub(crate) struct Blocks {
    loops: &'static DenseLoops,
    /// The elements of a line.
    length: usize,
    /// The words of it that are taken at a time. They alone decide the order of the sums.
    pub depth: usize,
}

/// The first elements of some lines, and the stride along them. Unless that is 1, the lines are interleaved: each
/// starts one element after the last.
pub(super) struct Lines {
    pub starts: Vec<Address>,
    pub step: i64,
}

/// Some lines of a packed matrix.
pub(super) struct PackedLines<'a> {
    pub matrix: &'a Matrix,
    pub params: &'a [Address],
    pub lines: Range<usize>,
    pub workspace: Workspace,
}

/// Lines whose words are broadcast.
pub(crate) trait Broadcast {
    fn count(&self) -> usize;

    /// Points a tile at a part of the lines from `line` on. Tiles come in order, and share `buffer`, which holds a
    /// strip.
    unsafe fn set_tile_rows(
        &self,
        tile: &mut Tile,
        line: usize,
        part: &Range<usize>,
        buffer: *mut f32,
        loops: &DenseLoops,
    );
}

/// Lines that can also go into panels.
pub(crate) trait Pack: Broadcast {
    /// Gives a part of each of `lines` one lane of the panels.
    unsafe fn pack(&self, lines: Range<usize>, part: &Range<usize>, to: Panels, loops: &DenseLoops);

    /// A part of all lines as one panel in their own memory, if tiles can read them there without packing.
    fn as_panel(&self, _part: &Range<usize>, _loops: &DenseLoops) -> Option<Panels> {
        None
    }

    /// [`Broadcast::set_tile_rows`] for interleaved lines, which are packed a strip at a time.
    unsafe fn set_interleaved_tile_rows(
        &self,
        tile: &mut Tile,
        line: usize,
        part: &Range<usize>,
        buffer: *mut f32,
        loops: &DenseLoops,
    ) {
        // SAFETY: the caller vouches for the lines and the scratch memory.
        unsafe {
            if line.is_multiple_of(STRIP) {
                self.pack(line..self.count().min(line + STRIP), part, Panels::one(buffer, STRIP), loops);
            }
            (tile.rows, tile.step) = (from_fn(|i| buffer.add(line % STRIP + i).cast_const()), STRIP);
        }
    }
}

impl Blocks {
    /// For lines of `length` elements, whose parts are multiples of `unit`.
    pub fn new(loops: &'static DenseLoops, length: usize, unit: usize) -> Blocks {
        let words = loops.words(length);
        Blocks { loops, length, depth: words.div_ceil(words.div_ceil(DEPTH)).next_multiple_of(loops.lanes.max(unit)) }
    }

    /// The lines of each task: of the `packed` ones that go into panels, and of the `other` ones. It aims at `wanted`
    /// tasks or more.
    pub fn task_size(&self, packed: usize, other: usize, wanted: usize) -> [usize; 2] {
        let panel = self.loops.panel;
        let room = if self.loops.lanes >= 16 { PANEL_WORDS_AVX512 } else { PANEL_WORDS } / self.depth;
        let blocks = packed.div_ceil(room.min(PANEL_LINES) / panel * panel);
        let parts = wanted.div_ceil(blocks).max(other.div_ceil(TASK_LINES));
        [packed.div_ceil(blocks).next_multiple_of(panel), other.div_ceil(parts).next_multiple_of(STRIP).max(2 * STRIP)]
    }

    /// Puts the rows into panels. `out` has the address of each row's results, which is advanced past them.
    pub unsafe fn by_rows(&self, rows: &dyn Pack, columns: &dyn Broadcast, out: &mut [Address]) {
        let loops = self.loops;
        // SAFETY: the caller vouches for the lines and the results.
        unsafe {
            self.multiply(rows, columns, &mut |sums, stride, strip| {
                (loops.narrow_columns)(sums, stride, strip.len(), out);
                out.iter_mut().for_each(|row| *row = row.element(strip.len() as i64, loops.size));
            });
        }
    }

    /// Puts the columns into panels. `out` has the address of each row's results.
    pub unsafe fn by_columns(&self, rows: &dyn Broadcast, columns: &dyn Pack, out: &[Address]) {
        // SAFETY: the caller vouches for the lines and the results.
        unsafe {
            self.multiply(columns, rows, &mut |sums, stride, strip| {
                for (i, &to) in out[strip].iter().enumerate() {
                    (self.loops.narrow)(sums.add(i * stride), columns.count(), to);
                }
            });
        }
    }

    /// Multiplies each of `lines` by each of `other`. `finish` gets the sums of each strip of `other`, in order.
    unsafe fn multiply(
        &self,
        lines: &dyn Pack,
        other: &dyn Broadcast,
        finish: &mut dyn FnMut(*const f32, usize, Range<usize>),
    ) {
        let (Blocks { loops, length, depth }, lanes, count) = (self, lines.count(), other.count());
        let stride = lanes.next_multiple_of(loops.panel);
        let in_one_pass = loops.words(*length) <= *depth;
        let held = if in_one_pass { STRIP } else { count.next_multiple_of(STRIP) };
        let (_scratch, [start, buffer, sums]) = Scratch::with_parts([stride * depth, STRIP * depth, held * stride]);
        let panels = Panels { start, width: loops.panel, stride: loops.panel * depth };
        let is_long = loops.words(*length) > RUN_PARTS * depth;
        let mut totals = vec![0f64; if is_long { count * lanes } else { 0 }];
        for (number, first) in (0..*length).step_by(depth * loops.per_word).enumerate() {
            let (add, ends_run) = (number % RUN_PARTS > 0, number % RUN_PARTS == RUN_PARTS - 1);
            let part = first..(first + depth * loops.per_word).min(*length);
            let (rows, words, prefetch_from) =
                ([buffer.cast_const(); TILE_ROWS], loops.words(part.len()), buffer.cast());
            let mut tile = Tile { rows, step: 1, panels, lanes, words, sums, stride, add, prefetch_from };
            // SAFETY: the caller vouches for the lines, and the scratch memory has room for each use.
            unsafe {
                match lines.as_panel(&part, loops).filter(|_| count <= MAX_LINES_IN_PLACE) {
                    Some(in_place) => tile.panels = in_place,
                    None => lines.pack(0..lanes, &part, panels, loops),
                }
                for strip in (0..count).step_by(STRIP).map(|line| line..count.min(line + STRIP)) {
                    let sums = if in_one_pass { sums } else { sums.add(strip.start * stride) };
                    for line in strip.clone().step_by(TILE_ROWS) {
                        other.set_tile_rows(&mut tile, line, &part, buffer, loops);
                        tile.sums = sums.add((line - strip.start) * stride);
                        (loops.tile)(&tile);
                    }
                    if is_long && (ends_run || part.end == *length) {
                        add_to_totals(sums, stride, lanes, &mut totals[strip.start * lanes..strip.end * lanes]);
                    }
                    if part.end == *length {
                        finish(sums, stride, strip);
                    }
                }
            }
        }
    }
}

impl Lines {
    /// The address of an element of a line, or of the last line.
    fn at(&self, line: usize, element: usize, loops: &DenseLoops) -> Address {
        self.starts[line.min(self.starts.len() - 1)].element(element as i64 * self.step, loops.size)
    }
}

impl Pack for Lines {
    fn as_panel(&self, part: &Range<usize>, loops: &DenseLoops) -> Option<Panels> {
        let (step, count) = (usize::try_from(self.step).ok()?, self.count());
        // Interleaved `f32` lines are a panel already, if they fill whole vectors so that no load passes their end.
        let is_panel = loops.size == size_of::<f32>() && step > 1 && count <= step && count.is_multiple_of(loops.lanes);
        let stays_in_cache = part.len().saturating_mul(step) <= MAX_SPAN_IN_PLACE;
        (is_panel && stays_in_cache).then(|| Panels::one(self.at(0, part.start, loops).at(0), step))
    }

    unsafe fn pack(&self, lines: Range<usize>, part: &Range<usize>, to: Panels, loops: &DenseLoops) {
        // SAFETY: the caller vouches for the lines and the panels.
        unsafe {
            if self.step == 1 {
                let starts: Vec<Address> = lines.map(|line| self.at(line, part.start, loops)).collect();
                (loops.pack_lines)(&starts, part.len(), to);
            } else {
                let steps: Vec<Address> = part.clone().map(|element| self.at(lines.start, element, loops)).collect();
                (loops.pack_steps)(&steps, lines.len(), to);
            }
        }
    }
}

impl Broadcast for Lines {
    fn count(&self) -> usize {
        self.starts.len()
    }

    unsafe fn set_tile_rows(
        &self,
        tile: &mut Tile,
        line: usize,
        part: &Range<usize>,
        buffer: *mut f32,
        loops: &DenseLoops,
    ) {
        tile.prefetch_from = self.at(line + TILE_ROWS, part.start, loops).0;
        // SAFETY: the caller vouches for the lines and the scratch memory.
        unsafe {
            if self.step == 1 {
                tile.rows = loops.tile_rows(from_fn(|i| self.at(line + i, part.start, loops)), part.len(), buffer);
            } else {
                self.set_interleaved_tile_rows(tile, line, part, buffer, loops);
            }
        }
    }
}

impl Broadcast for PackedLines<'_> {
    fn count(&self) -> usize {
        self.lines.len()
    }

    unsafe fn set_tile_rows(
        &self,
        tile: &mut Tile,
        line: usize,
        part: &Range<usize>,
        buffer: *mut f32,
        _: &DenseLoops,
    ) {
        for (i, line) in self.lines.clone().skip(line).take(TILE_ROWS).enumerate() {
            let words = buffer.wrapping_add(i * tile.words);
            // SAFETY: the caller vouches for the lines and the scratch memory, and the workspace has room for a part.
            unsafe { self.matrix.dequantize(self.params, line, part.clone(), &self.workspace, words) };
            tile.rows[i] = words;
        }
    }
}
