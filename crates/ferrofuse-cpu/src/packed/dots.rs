//! Products of packed lines with a few rows that are quantised to bytes. Codes go from memory straight to registers.

use super::Unpacked;
use super::description::{Description, offset};
use super::quantize::QuantizedRow;
use super::unpack::{codes, terms};
use crate::memory::Address;
use crate::simd::bytes::{ByteDot, QUAD, UNIT};
use crate::simd::{CACHE_LINE, MAX_LANES, STREAMS, prefetch, sum_each, unrolled};

/// `sums[row][line] = Σ rows[row][i] · matrix[line][i]`.
pub(super) struct Dots<'a> {
    pub rows: &'a [QuantizedRow],
    /// The lines, one after another.
    pub matrix: Address,
    pub lines: usize,
    pub length: usize,
    pub group: usize,
    /// The terms of all lines if those lie beside the matrix, and else zeros for [`STREAMS`] lines. Both are padded.
    pub terms: Unpacked,
    /// Room for the padded scales of [`STREAMS`] lines, unless the terms lie beside the matrix.
    pub spare: *mut f32,
    pub sums: *mut f32,
    pub sums_stride: usize,
}

/// A line's blocks and its terms.
#[derive(Clone, Copy)]
struct Line {
    number: usize,
    blocks: *const u8,
    terms: Unpacked,
    /// Each of its scales times that of a row, unless its groups may be larger than the row's.
    scaled: *mut f32,
}

/// The distance between the terms of the lines that are read side by side.
pub(super) fn terms_stride(groups: usize) -> usize {
    groups.next_multiple_of(MAX_LANES)
}

pub(super) unsafe fn dots<V: ByteDot, D: Description>(dots: Dots) {
    V::enter_dots(
        #[inline(always)]
        move || {
            let shift = if D::GROUP_VARIES { dots.group.max(UNIT) } else { D::BLOCK.group }.ilog2();
            let (blocks, groups) = (dots.length / D::BLOCK.values, dots.length >> shift);
            let (each, line_bytes) = (dots.lines.div_ceil(STREAMS), blocks * D::BLOCK.bytes);
            for first in 0..each {
                let mut lines =
                    [Line { number: 0, blocks: dots.matrix.0, terms: dots.terms, scaled: dots.spare }; STREAMS];
                // After its last line, a stream most likely goes on with its first one in the lines after these.
                let ahead = line_bytes * if first + 1 < each { 1 } else { dots.lines - first };
                // SAFETY: the caller's promise covers these lines, their terms and their sums.
                unsafe {
                    for (stream, line) in lines.iter_mut().enumerate() {
                        let number = (first + stream * each).min(dots.lines - 1);
                        line.number = number;
                        line.blocks = line.blocks.add(number * line_bytes);
                        line.terms = line
                            .terms
                            .after(0, if D::BESIDE { number * groups } else { stream * terms_stride(groups) });
                        line.scaled = line.scaled.wrapping_add(stream * terms_stride(groups));
                    }
                    for line in lines {
                        terms::<V::Codes, D>(line.blocks, blocks, line.terms);
                    }
                    for (index, row) in dots.rows.iter().enumerate() {
                        for (line, sum) in lines.iter().zip(dot::<V, D>(&lines, row, [blocks, ahead], shift)) {
                            *dots.sums.add(index * dots.sums_stride + line.number) = sum;
                        }
                    }
                }
            }
        },
    )
}

/// The products of one row with lines of so many blocks, whose groups have `1 << shift` numbers.
///
/// Meanwhile it fetches the memory that lies `ahead` bytes further.
#[inline(always)]
unsafe fn dot<V: ByteDot, D: Description>(
    lines: &[Line; STREAMS],
    row: &QuantizedRow,
    [blocks, ahead]: [usize; 2],
    shift: u32,
) -> [f32; STREAMS] {
    let mut sums = [V::zero(); STREAMS];
    let (together, row_scales) = (step_units::<D>() / D::UNITS, row.scales_of(D::BLOCK.group.min(UNIT)));
    // SAFETY: the row is padded with zeros, and the caller vouches for the lines and their padded terms.
    unsafe {
        let (row_sums, excess) = (row.sums_of(1 << shift), f32::from(offset::<V, D>()) - D::ZERO as f32);
        for first in (0..((blocks * D::BLOCK.values) >> shift).div_ceil(V::LANES)).map(|vector| vector * V::LANES) {
            let row_sum = V::load(row_sums.add(first));
            for (sum, Line { terms, scaled, .. }) in sums.iter_mut().zip(lines) {
                let scale = V::load(terms.scales.add(first));
                if excess != 0.0 {
                    *sum = scale.mul_add(row_sum * V::splat(excess), *sum);
                }
                if const { D::BLOCK.bias.is_some() } {
                    *sum = V::load(terms.biases.add(first)).mul_add(row_sum, *sum);
                }
                if !D::BESIDE {
                    (scale * V::load(row_scales.add(first))).store(scaled.add(first));
                }
            }
        }
        for step in 0..blocks / together {
            add_step::<V, D>(&mut sums, lines, row, [step * together, 1], shift, ahead);
        }
        if const { D::UNITS == 1 } && blocks % 2 == 1 {
            add_step::<V, D>(&mut sums, lines, row, [blocks - 1, 0], shift, ahead);
        }
    }
    sum_each(sums)
}

/// The units that are multiplied at a time: a large block, or two small ones, which fill the widest vector.
const fn step_units<D: Description>() -> usize {
    if D::UNITS == 1 { 2 } else { D::UNITS }
}

/// Adds the products from `block` on. A second small block lies `spacing` blocks further; past a line's end that is 0.
#[inline(always)]
unsafe fn add_step<V: ByteDot, D: Description>(
    sums: &mut [V; STREAMS],
    lines: &[Line; STREAMS],
    row: &QuantizedRow,
    [block, spacing]: [usize; 2],
    shift: u32,
    ahead: usize,
) {
    let (position, bytes) = (block * D::BLOCK.bytes, const { step_units::<D>() / D::UNITS * D::BLOCK.bytes });
    for line in lines {
        for byte in (0..bytes.div_ceil(CACHE_LINE)).map(|number| number * CACHE_LINE) {
            prefetch(line.blocks.wrapping_add(position + ahead + byte));
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        unrolled!(vector < step_units::<D>() * UNIT / QUAD / V::LANES, {
            let first = block * D::BLOCK.values + vector * QUAD * V::LANES;
            let input = V::load(row.bytes.at::<u8>(0).add(first).cast());
            let row_scale = V::spread(row.scales_of(UNIT).add(first / UNIT), UNIT.ilog2());
            for (sum, line) in sums.iter_mut().zip(lines) {
                let start = line.blocks.add(position);
                let codes = V::from_units(
                    #[inline(always)]
                    |unit| codes::<V::Codes, D>(start.add(unit / D::UNITS * spacing * D::BLOCK.bytes), unit % D::UNITS),
                    vector,
                );
                let codes = codes ^ V::bits(u32::from_ne_bytes([offset::<V, D>(); QUAD]));
                let products = V::zero().add_products(codes, input, D::BITS).total(D::BITS).convert_bits();
                let scale =
                    V::spread(if D::BESIDE { line.terms.scales } else { line.scaled }.add(first >> shift), shift);
                *sum = products.mul_add(if D::BESIDE { scale * row_scale } else { scale }, *sum).pinned();
            }
        });
    }
}
