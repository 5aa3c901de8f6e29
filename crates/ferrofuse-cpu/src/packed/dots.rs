//! Products of packed lines with a few rows that are quantised to bytes. Codes go from memory straight to registers.
//!
//! Only [`block_dots`] is compiled for each format. The loop over lines and rows, and the part of each sum that comes
//! from zero points and biases, are shared by all formats.

use super::description::{Description, offset};
use super::quantize::QuantizedRow;
use super::unpack::{PackedLine, UnpackScales, codes, prefetch_block};
use crate::simd::bytes::{ByteDot, QUAD, UNIT};
use crate::simd::{CACHE_LINE, MAX_LANES, STREAMS, Vector, prefetch, sum_each, unrolled};

/// The least prefetch distance, in bytes. It is rounded up to whole lines.
const MIN_AHEAD: usize = 2048;

/// `sums[row][line] = Σ rows[row][i] · matrix[line][i]`.
pub(super) struct Dots<'a> {
    pub rows: &'a [QuantizedRow],
    /// The first line. The others follow it.
    ///
    /// Without `unpack_scales`, its scales and biases are those of all lines, and are padded. With it they are zeros
    /// for [`STREAMS`] lines, [`scales_stride`] apart.
    pub first: PackedLine,
    pub lines: usize,
    pub line_bytes: usize,
    pub length: usize,
    pub group: usize,
    pub has_bias: bool,
    /// What must be added to a code, as `block_dots` multiplies it, to give the integer that it stands for.
    pub excess: f32,
    pub unpack_scales: Option<UnpackScales>,
    pub block_dots: BlockDots,
    /// With `unpack_scales`, room for the padded scales of [`STREAMS`] lines.
    pub combined_scales: *mut f32,
    pub sums: *mut f32,
    pub sums_stride: usize,
}

/// Adds `Σ scale · code · input` over each line to its vector of partial sums.
pub(super) type BlockDots = unsafe fn(&Operands, sums: &mut [[f32; MAX_LANES]; STREAMS]);

/// One row, and one line of each stream.
pub(super) struct Operands<'a> {
    /// If the scales are stored in the blocks, these have been multiplied by the row's.
    lines: &'a [PackedLine; STREAMS],
    row_bytes: *const u8,
    row_scales: *const f32,
    length: usize,
    /// Groups have `1 << shift` values.
    shift: u32,
    /// The prefetch distance, in bytes.
    ahead: usize,
}

#[repr(align(64))]
struct PartialSums([[f32; MAX_LANES]; STREAMS]);

/// The distance between the scales of the lines that are read together.
pub(super) fn scales_stride(groups: usize) -> usize {
    groups.next_multiple_of(MAX_LANES)
}

pub(super) unsafe fn dots<V: ByteDot>(dots: &Dots) {
    V::with_dot_features(
        #[inline(always)]
        move || {
            let Dots { first, line_bytes, length, .. } = *dots;
            let (per_stream, shift) = (dots.lines.div_ceil(STREAMS), dots.group.ilog2());
            let (groups, stride) = (length >> shift, scales_stride(length >> shift));
            let (mut partial, scales_in_blocks) = (PartialSums([[0.0; _]; _]), dots.unpack_scales.is_some());
            let lines_ahead = MIN_AHEAD.div_ceil(line_bytes).min(per_stream);
            for turn in 0..per_stream {
                // After its last line, a stream most likely goes on with its first one in the next call.
                let skipped = if turn + lines_ahead < per_stream { 0 } else { dots.lines - per_stream };
                let ahead = (lines_ahead + skipped) * line_bytes;
                let (mut numbers, mut lines, mut scaled) = ([0; STREAMS], [first; STREAMS], [first; STREAMS]);
                // SAFETY: the caller's promise covers these lines, their scales and biases, and their sums.
                unsafe {
                    unrolled!(stream < STREAMS, max 4, {
                        numbers[stream] = (turn + stream * per_stream).min(dots.lines - 1);
                        let at = if scales_in_blocks { stream * stride } else { numbers[stream] * groups };
                        let (blocks, biases) = (first.blocks.add(numbers[stream] * line_bytes), first.biases.add(at));
                        lines[stream] = PackedLine { blocks, scales: first.scales.add(at), biases };
                        let scales = if scales_in_blocks { dots.combined_scales } else { first.scales }.add(at);
                        scaled[stream] = PackedLine { blocks, scales, biases };
                    });
                    if let Some(unpack_scales) = dots.unpack_scales {
                        unpack_scales(&lines, length);
                    }
                    for (index, row) in dots.rows.iter().enumerate() {
                        let start = start_sums::<V>(dots, row, &lines, &scaled, groups);
                        unrolled!(stream < STREAMS, max 4, start[stream].store(partial.0[stream].as_mut_ptr()));
                        let (row_bytes, row_scales) = (row.bytes.at(0), row.scales_of(UNIT));
                        let operands = Operands { lines: &scaled, row_bytes, row_scales, length, shift, ahead };
                        (dots.block_dots)(&operands, &mut partial.0);
                        let (totals, to) =
                            (sum_each(load_sums::<V>(&partial.0)), dots.sums.add(index * dots.sums_stride));
                        unrolled!(stream < STREAMS, max 4, *to.add(numbers[stream]) = totals[stream]);
                    }
                }
            }
        },
    )
}

/// The part of each sum that needs no codes: `Σ (scale · excess + bias) · (the row's sum)` over the groups.
///
/// If the scales are stored in the blocks, it also writes their products with the row's scales to `scaled`.
#[inline(always)]
unsafe fn start_sums<V: Vector>(
    dots: &Dots,
    row: &QuantizedRow,
    lines: &[PackedLine; STREAMS],
    scaled: &[PackedLine; STREAMS],
    groups: usize,
) -> [V; STREAMS] {
    let (row_sums, row_scales) = (row.sums_of(dots.group), row.scales_of(dots.group.min(UNIT)));
    let mut sums = [V::zero(); STREAMS];
    for vector in 0..groups.div_ceil(V::LANES) {
        let at = vector * V::LANES;
        // SAFETY: the row is padded with zeros, and the caller vouches for the padded scales and biases.
        unsafe {
            let (row_sum, mut scales) = (V::load(row_sums.add(at)), [V::zero(); STREAMS]);
            unrolled!(i < STREAMS, max 4, scales[i] = V::load(lines[i].scales.add(at)));
            if dots.excess != 0.0 {
                let excess = row_sum * V::splat(dots.excess);
                unrolled!(i < STREAMS, max 4, sums[i] = scales[i].mul_add(excess, sums[i]));
            }
            if dots.has_bias {
                unrolled!(i < STREAMS, max 4, sums[i] = V::load(lines[i].biases.add(at)).mul_add(row_sum, sums[i]));
            }
            if dots.unpack_scales.is_some() {
                let row_scale = V::load(row_scales.add(at));
                unrolled!(i < STREAMS, max 4, (scales[i] * row_scale).store(scaled[i].scales.add(at)));
            }
        }
    }
    sums
}

#[inline(always)]
fn load_sums<V: Vector>([a, b, c, d]: &[[f32; MAX_LANES]; STREAMS]) -> [V; STREAMS] {
    // SAFETY: each array holds the widest vector.
    unsafe { [V::load(a.as_ptr()), V::load(b.as_ptr()), V::load(c.as_ptr()), V::load(d.as_ptr())] }
}

/// Takes a run of vectors of each line in turn. That is unrolled, so that each load follows one stream at a constant
/// stride, which the hardware prefetcher needs.
pub(super) unsafe fn block_dots<V: ByteDot, D: Description>(
    operands: &Operands,
    partial: &mut [[f32; MAX_LANES]; STREAMS],
) {
    V::with_dot_features(
        #[inline(always)]
        move || {
            let (lines, mut sums) = (*operands.lines, load_sums::<V>(partial));
            let per_step = const { step_units::<D>() / D::UNITS };
            // SAFETY: the caller's promise.
            unsafe {
                for number in 0..(operands.length / D::VALUES).div_ceil(per_step) {
                    let step = Step::new::<D>(operands, number * per_step);
                    let ahead = step.offsets[0] + operands.ahead;
                    unrolled!(i < STREAMS, max 4, prefetch_step::<D>(lines[i].blocks.wrapping_add(ahead)));
                    unrolled!(run < step_vectors::<V, D>() / run_vectors::<V, D>(), max 16, {
                        step.add_to_each::<V, D>(&mut sums, &lines, run);
                    });
                }
                unrolled!(i < STREAMS, max 4, sums[i].store(partial[i].as_mut_ptr()));
            }
        },
    )
}

/// The units that are multiplied at a time: a large block, or two small ones, which fill the widest vector.
const fn step_units<D: Description>() -> usize {
    if D::UNITS == 1 { 2 } else { D::UNITS }
}

const fn step_vectors<V: Vector, D: Description>() -> usize {
    step_units::<D>() * UNIT / QUAD / V::LANES
}

/// The vectors of one line that are multiplied before the next line's. Up to four are unpacked from the same bytes,
/// and 16 registers cannot hold those of every line.
const fn run_vectors<V: Vector, D: Description>() -> usize {
    if V::REGISTERS <= 16 && D::UNITS >= 4 { 4 } else { 1 }
}

#[inline(always)]
fn prefetch_step<D: Description>(start: *const u8) {
    prefetch_block::<D>(start);
    if const { D::UNITS == 1 && 2 * D::BYTES > CACHE_LINE } {
        prefetch(start.wrapping_add(CACHE_LINE));
    }
}

/// The blocks of each line that are multiplied at a time, and the row's part for them.
struct Step {
    /// The bytes from the start of a line to the first block, and to a second small one. If the line ends before that,
    /// the first is read again, and is multiplied by the zeros that pad the row.
    offsets: [usize; 2],
    /// The number of the first value.
    first: usize,
    row_bytes: *const u8,
    row_scales: *const f32,
    shift: u32,
}

impl Step {
    #[inline(always)]
    fn new<D: Description>(operands: &Operands, block: usize) -> Step {
        let (offset, last) = (block * D::BYTES, (operands.length / D::VALUES - 1) * D::BYTES);
        Step {
            offsets: [offset, last.min(offset + D::BYTES)],
            first: block * D::VALUES,
            row_bytes: operands.row_bytes.wrapping_add(block * D::VALUES),
            row_scales: operands.row_scales.wrapping_add(block * D::UNITS),
            shift: if D::GROUP_VARIES { operands.shift } else { const { D::BLOCK.group.ilog2() } },
        }
    }

    #[inline(always)]
    unsafe fn add_to_each<V: ByteDot, D: Description>(
        &self,
        sums: &mut [V; STREAMS],
        lines: &[PackedLine; STREAMS],
        run: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe { unrolled!(i < STREAMS, max 4, sums[i] = self.add_run::<V, D>(sums[i], &lines[i], run)) }
    }

    #[inline(always)]
    unsafe fn add_run<V: ByteDot, D: Description>(&self, mut sum: V, line: &PackedLine, run: usize) -> V {
        let first = run * const { run_vectors::<V, D>() };
        // SAFETY: the caller's promise.
        unsafe { unrolled!(i < run_vectors::<V, D>(), max 4, sum = self.add_products::<V, D>(sum, line, first + i)) };
        sum
    }

    /// Adds the products of one vector of a line's codes with the row's.
    #[inline(always)]
    unsafe fn add_products<V: ByteDot, D: Description>(&self, sum: V, line: &PackedLine, vector: usize) -> V {
        let (at, blocks, offsets) = (vector * QUAD * V::LANES, line.blocks, self.offsets);
        // SAFETY: the caller vouches for the row, the line and its scales.
        unsafe {
            let input = V::load(self.row_bytes.add(at).cast());
            let mut codes = V::from_units(
                #[inline(always)]
                move |unit| codes::<V::Codes, D>(blocks.add(offsets[unit / D::UNITS % 2]), unit % D::UNITS),
                vector,
            );
            if const { offset::<V, D>() != 0 } {
                codes = codes ^ V::bits(const { u32::from_ne_bytes([offset::<V, D>(); QUAD]) });
            }
            let products = V::zero().add_products(codes, input, D::BITS).widen_sums(D::BITS).convert_bits();
            let group = if D::GROUP_VARIES {
                (self.first + at) >> self.shift
            } else {
                (self.first >> self.shift) + (at >> self.shift)
            };
            let mut scale = V::broadcast_groups(line.scales.add(group), self.shift);
            if const { D::EXTERNAL_SCALES } {
                scale = scale * V::broadcast_groups(self.row_scales.add(at / UNIT), UNIT.ilog2());
            }
            products.mul_add(scale, sum).barrier()
        }
    }
}
