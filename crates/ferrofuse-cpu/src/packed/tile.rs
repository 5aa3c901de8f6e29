//! The inner loop of large products in integers: a few unpacked lines, four codes at a time, times a panel of rows.

use super::unpack::Unpacked;
use crate::simd::bytes::{ByteDot, QUAD, UNIT};
use crate::simd::{CACHE_LINE, prefetch, unrolled};

/// The most values of each line that are unpacked at a time.
pub(super) const DEPTH: usize = 768;
/// The distances between the codes of unpacked lines, and between their terms.
pub(super) const CODES_STRIDE: usize = DEPTH + CACHE_LINE;
pub(super) const TERMS_STRIDE: usize = DEPTH / 16;
/// The vectors of a panel.
pub(super) const VECTORS: usize = 2;
/// The lines of a tile, where there are 32 registers.
pub(super) const MAX_TILE_LINES: usize = 6;

/// Quantised rows, with a lane for each.
#[derive(Clone, Copy)]
pub(super) struct Panel {
    /// Four bytes in each lane.
    pub bytes: *mut f32,
    /// One for each unit.
    pub scales: *mut f32,
    /// The sum of the values of each step: a unit, or a group if that is smaller.
    pub sums: *mut f32,
}

/// `sums[line][lane] += Σ lines[line][i] · panel[lane][i]`.
pub(super) struct Tiles {
    /// Whole tiles of lines, each value of which is `scale · code + bias`, with codes as the vectors take them.
    pub lines: Unpacked,
    pub count: usize,
    pub length: usize,
    pub group: usize,
    pub panel: Panel,
    pub sums: *mut f32,
    pub stride: usize,
    /// Memory that is needed next, of which each step prefetches `pace` more bytes.
    pub prefetch_from: *const u8,
    pub pace: usize,
}

/// Gives the address at which it stopped prefetching.
pub(super) type TilesLoop = unsafe fn(&Tiles) -> *const u8;

/// The loop for codes of `bits` bits in groups of `group`.
pub(super) const fn choose<V: ByteDot>(bits: usize, group: usize) -> TilesLoop {
    const fn with<V: ByteDot, const BITS: usize>(group: usize) -> TilesLoop {
        match (group < UNIT, V::REGISTERS >= 32) {
            (true, true) => tiles::<V, BITS, { UNIT / 2 }, MAX_TILE_LINES>,
            (true, false) => tiles::<V, BITS, { UNIT / 2 }, 4>,
            (false, true) => tiles::<V, BITS, UNIT, MAX_TILE_LINES>,
            (false, false) => tiles::<V, BITS, UNIT, 4>,
        }
    }
    // The bits only decide how often narrow sums are widened, and in half a unit 4 bits need that no less often than 5.
    match bits {
        _ if !V::NARROW_SUMS => with::<V, 8>(group),
        ..=4 if group >= UNIT => with::<V, 4>(group),
        ..=5 => with::<V, 5>(group),
        6 => with::<V, 6>(group),
        _ => with::<V, 8>(group),
    }
}

/// Tiles of `R` lines, in steps of `STEP` values.
unsafe fn tiles<V: ByteDot, const BITS: usize, const STEP: usize, const R: usize>(tiles: &Tiles) -> *const u8 {
    V::with_dot_features(
        #[inline(always)]
        move || {
            let Tiles { lines, count, length, group, panel, sums, stride, mut prefetch_from, pace } = *tiles;
            let (shift, width) = (group.ilog2(), VECTORS * V::LANES);
            for tile in 0..count.div_ceil(R) {
                let lines = lines.after(tile * R * CODES_STRIDE, tile * R * TERMS_STRIDE);
                let sums = sums.wrapping_add(tile * R * stride);
                for step in 0..length / STEP {
                    let first = step * STEP;
                    prefetch(prefetch_from);
                    prefetch_from = prefetch_from.wrapping_add(pace);
                    // SAFETY: the caller vouches for the lines, the panel and the sums.
                    unsafe {
                        let (codes, bytes) = (lines.codes.add(first), panel.bytes.add(first / QUAD * width));
                        let dots = integer_dots::<V, BITS, STEP, R>(codes, bytes);
                        let (row_scales, row_sums) =
                            (panel.scales.add(first / UNIT * width), panel.sums.add(step * width));
                        unrolled!(line < R, max 8, {
                            let terms = lines.after(0, line * TERMS_STRIDE + (first >> shift));
                            add_scaled(sums.add(line * stride), dots[line], terms, row_scales, row_sums);
                        });
                    }
                }
            }
            prefetch_from
        },
    )
}

/// Adds `dots · scale · row_scales + bias · row_sums` to the sums of one line.
#[inline(always)]
unsafe fn add_scaled<V: ByteDot>(
    sums: *mut f32,
    dots: [V; VECTORS],
    terms: Unpacked,
    row_scales: *const f32,
    row_sums: *const f32,
) {
    // SAFETY: the caller vouches for each address.
    unsafe {
        let (scale, bias) = (V::splat(*terms.scales), V::splat(*terms.biases));
        unrolled!(vector < VECTORS, max 2, {
            let lane = vector * V::LANES;
            let biased = bias.mul_add(V::load(row_sums.add(lane)), V::load(sums.add(lane)));
            dots[vector].convert_bits().mul_add(scale * V::load(row_scales.add(lane)), biased).store(sums.add(lane));
        });
    }
}

/// How many quads of a step can be added to partial sums before those may overflow.
const fn batch_quads<V: ByteDot>(bits: usize, step: usize) -> usize {
    let (quads, capacity) = (step / QUAD, 1 << 7 >> bits);
    if V::NARROW_SUMS && bits < 8 && capacity < quads { capacity } else { quads }
}

/// The integer dot products of one step.
#[inline(always)]
unsafe fn integer_dots<V: ByteDot, const BITS: usize, const STEP: usize, const R: usize>(
    codes: *const u8,
    bytes: *const f32,
) -> [[V; VECTORS]; R] {
    let (mut totals, quads) = ([[V::zero(); VECTORS]; R], const { batch_quads::<V>(BITS, STEP) });
    unrolled!(batch < STEP / QUAD / batch_quads::<V>(BITS, STEP), max 4, {
        let mut partial = [[V::zero(); VECTORS]; R];
        unrolled!(quad < batch_quads::<V>(BITS, STEP), max 8, {
            // SAFETY: the caller vouches for a step of the lines and of the panel.
            unsafe { add_quad::<V, BITS, R>(&mut partial, codes, bytes, batch * quads + quad) }
        });
        add_partial::<V, BITS, R>(&mut totals, partial);
    });
    totals
}

/// Adds the products of four codes of each line.
#[inline(always)]
unsafe fn add_quad<V: ByteDot, const BITS: usize, const R: usize>(
    partial: &mut [[V; VECTORS]; R],
    codes: *const u8,
    bytes: *const f32,
    quad: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let bytes = bytes.add(quad * VECTORS * V::LANES);
        let (low, high) = (V::load(bytes), V::load(bytes.add(V::LANES)));
        unrolled!(line < R, max 8, {
            let (codes, [a, b]) = (V::splat(*codes.add(line * CODES_STRIDE + quad * QUAD).cast()), partial[line]);
            partial[line] = [a.add_products(codes, low, BITS).barrier(), b.add_products(codes, high, BITS).barrier()];
        });
    }
}

#[inline(always)]
fn add_partial<V: ByteDot, const BITS: usize, const R: usize>(
    totals: &mut [[V; VECTORS]; R],
    partial: [[V; VECTORS]; R],
) {
    unrolled!(line < R, max 8, {
        let ([a, b], [low, high]) = (totals[line], partial[line]);
        totals[line] = [a.add_bits(low.widen_sums(BITS)), b.add_bits(high.widen_sums(BITS))];
    });
}
