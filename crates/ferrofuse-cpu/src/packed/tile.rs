//! The inner loop of large products in integers: a few unpacked lines, four codes at a time, times a panel of rows.

use super::Unpacked;
use crate::simd::bytes::{ByteDot, QUAD, UNIT};
use crate::simd::{CACHE_LINE, unrolled};

/// The most numbers of each line that are unpacked at a time.
pub(super) const DEPTH: usize = 768;
/// The distances between the codes of unpacked lines, and between their terms.
pub(super) const CODES_STRIDE: usize = DEPTH + CACHE_LINE;
pub(super) const TERMS_STRIDE: usize = DEPTH / 16;
/// The vectors of a panel.
pub(super) const VECTORS: usize = 2;

/// Quantised rows, with a lane for each.
#[derive(Clone, Copy)]
pub(super) struct Panel {
    /// Four bytes in each lane.
    pub bytes: *mut f32,
    /// One for each unit.
    pub scales: *mut f32,
    /// The sum of the numbers of each step: a unit, or a group if that is smaller.
    pub sums: *mut f32,
}

/// `sums[line][lane] += Σ lines[line][i] · panel[lane][i]`.
pub(super) struct Tiles {
    /// Whole tiles of lines, each number of which is `scale · code + bias`, with codes as the vectors take them.
    pub lines: Unpacked,
    pub count: usize,
    pub length: usize,
    pub group: usize,
    pub panel: Panel,
    pub sums: *mut f32,
    pub stride: usize,
}

/// The loop for codes of so many bits in groups of this size.
pub(super) const fn choose<V: ByteDot>(bits: usize, group: usize) -> unsafe fn(&Tiles) {
    const fn with<V: ByteDot, const BITS: usize>(group: usize) -> unsafe fn(&Tiles) {
        match (group < UNIT, V::REGISTERS >= 32) {
            (true, true) => tiles::<V, BITS, { UNIT / 2 }, 6>,
            (true, false) => tiles::<V, BITS, { UNIT / 2 }, 4>,
            (false, true) => tiles::<V, BITS, UNIT, 6>,
            (false, false) => tiles::<V, BITS, UNIT, 4>,
        }
    }
    match bits {
        ..=4 => with::<V, 4>(group),
        5 => with::<V, 5>(group),
        6 => with::<V, 6>(group),
        _ => with::<V, 8>(group),
    }
}

/// Tiles of `R` lines, in steps of `STEP` numbers.
unsafe fn tiles<V: ByteDot, const BITS: usize, const STEP: usize, const R: usize>(tiles: &Tiles) {
    V::enter_dots(
        #[inline(always)]
        move || {
            let Tiles { lines, count, length, group, panel, sums, stride } = *tiles;
            let (shift, width) = (group.ilog2(), VECTORS * V::LANES);
            for line in (0..count.div_ceil(R)).map(|tile| tile * R) {
                let (lines, sums) =
                    (lines.after(line * CODES_STRIDE, line * TERMS_STRIDE), sums.wrapping_add(line * stride));
                for step in 0..length / STEP {
                    let first = step * STEP;
                    // SAFETY: the caller vouches for the lines, the panel and the sums.
                    unsafe {
                        let products =
                            products::<V, BITS, STEP, R>(lines.codes.add(first), panel.bytes.add(first / QUAD * width));
                        let (row_scales, row_sums) =
                            (panel.scales.add(first / UNIT * width), panel.sums.add(step * width));
                        for (line, products) in products.into_iter().enumerate() {
                            let terms = lines.after(0, line * TERMS_STRIDE + (first >> shift));
                            let (scale, bias) = (V::splat(*terms.scales), V::splat(*terms.biases));
                            for (vector, product) in products.into_iter().enumerate() {
                                let lane = vector * V::LANES;
                                let sum = sums.add(line * stride + lane);
                                let biased = bias.mul_add(V::load(row_sums.add(lane)), V::load(sum));
                                product
                                    .convert_bits()
                                    .mul_add(scale * V::load(row_scales.add(lane)), biased)
                                    .store(sum);
                            }
                        }
                    }
                }
            }
        },
    )
}

/// The integer products of one step.
#[inline(always)]
unsafe fn products<V: ByteDot, const BITS: usize, const STEP: usize, const R: usize>(
    codes: *const u8,
    bytes: *const f32,
) -> [[V; VECTORS]; R] {
    let [mut totals, mut partial] = [[[V::zero(); VECTORS]; R]; 2];
    unrolled!(quad < STEP / QUAD, {
        // SAFETY: the caller vouches for a step of the lines and of the panel.
        unsafe {
            let inputs = bytes.add(quad * VECTORS * V::LANES);
            let inputs = [V::load(inputs), V::load(inputs.add(V::LANES))];
            for (line, partial) in partial.iter_mut().enumerate() {
                let codes = V::splat(*codes.add(line * CODES_STRIDE + quad * QUAD).cast());
                for (partial, input) in partial.iter_mut().zip(inputs) {
                    *partial = partial.add_products(codes, input, BITS).pinned();
                }
            }
        }
        if (quad + 1).is_multiple_of(V::capacity(BITS).min(STEP / QUAD)) {
            for (total, partial) in totals.as_flattened_mut().iter_mut().zip(partial.as_flattened_mut()) {
                *total = total.add_bits(std::mem::replace(partial, V::zero()).total(BITS));
            }
        }
    });
    totals
}
