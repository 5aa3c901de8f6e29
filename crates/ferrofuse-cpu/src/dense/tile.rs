//! The GEMM microkernel: it broadcasts the words of a few lines, and multiplies them by panels of many.

use super::pack::Panels;
use crate::simd::{Vector, prefetch, vectorized};

/// The lines whose words are broadcast.
pub(crate) const TILE_ROWS: usize = 6;

/// `sums[row][lane] = Σ rows[row][word] · panels[lane][word]`, in the order of the words.
pub(crate) struct Tile {
    pub rows: [*const f32; TILE_ROWS],
    /// The distance from one word of a row to its next.
    pub step: usize,
    pub panels: Panels,
    pub lanes: usize,
    pub words: usize,
    /// [`TILE_ROWS`] rows, `stride` apart and padded to whole vectors.
    pub sums: *mut f32,
    pub stride: usize,
    /// Whether to add to what `sums` holds.
    pub add: bool,
    /// Memory that is needed next. As many bytes as the rows hold are prefetched from there.
    pub prefetch_from: *const u8,
}

/// The vectors in each row of a tile.
pub(super) const fn vectors<V: Vector>() -> usize {
    V::REGISTERS / 8
}

pub(super) unsafe fn tile<V: Vector>(tile: &Tile) {
    vectorized!(V, {
        let width = V::LANES * vectors::<V>();
        let pace = (TILE_ROWS * size_of::<f32>()).div_ceil(tile.lanes.div_ceil(width));
        let mut prefetch_from = tile.prefetch_from;
        for lane in (0..tile.lanes).step_by(width) {
            // SAFETY: the caller's promise covers these lanes.
            unsafe {
                match (tile.lanes - lane).div_ceil(V::LANES) {
                    1 => panel::<V, 1>(tile, lane, prefetch_from, pace),
                    4.. if const { vectors::<V>() == 4 } => panel::<V, 4>(tile, lane, prefetch_from, pace),
                    3 if const { vectors::<V>() == 4 } => panel::<V, 3>(tile, lane, prefetch_from, pace),
                    _ => panel::<V, 2>(tile, lane, prefetch_from, pace),
                }
            }
            prefetch_from = prefetch_from.wrapping_add(pace * tile.words);
        }
    })
}

/// The sums of `N` vectors from `lane` on. With each word it prefetches `pace` more bytes of `prefetch_from`.
#[inline(always)]
unsafe fn panel<V: Vector, const N: usize>(tile: &Tile, lane: usize, mut prefetch_from: *const u8, pace: usize) {
    let Tile { rows, step, panels, words, stride, add, .. } = *tile;
    let (mut packed, mut along) = (panels.lane(lane), 0);
    let mut sums = [[V::zero(); N]; TILE_ROWS];
    // SAFETY: the caller vouches for the rows, the panels and the sums.
    unsafe {
        for _ in 0..words {
            let mut columns = [V::zero(); N];
            for (i, column) in columns.iter_mut().enumerate() {
                *column = V::load(packed.add(i * V::LANES));
            }
            for (sums, row) in sums.iter_mut().zip(rows) {
                let word = V::splat(row.add(along).read_unaligned());
                for (sum, column) in sums.iter_mut().zip(columns) {
                    *sum = word.dot_add(column, *sum);
                }
            }
            prefetch(prefetch_from);
            (packed, along, prefetch_from) =
                (packed.wrapping_add(panels.width), along + step, prefetch_from.wrapping_add(pace));
        }
        let first = tile.sums.add(lane);
        for (row, sums) in sums.iter().enumerate() {
            for (i, &sum) in sums.iter().enumerate() {
                let to = first.add(row * stride + i * V::LANES);
                if add { sum + V::load(to) } else { sum }.store(to);
            }
        }
    }
}
