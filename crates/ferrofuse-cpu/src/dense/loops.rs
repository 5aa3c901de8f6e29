//! The table of dense inner loops for one instruction set and element type.

use ferrofuse_ir::DType;
use half::{bf16, f16};

use super::depthwise::{self, Windows};
use super::dots::{self, Dots};
use super::pack::{self, Panels};
use super::tile::{self, TILE_ROWS, Tile};
use super::weighted_sum::{self, WeightedSum};
use crate::element::Float;
use crate::memory::Address;
use crate::pool::Cost;
use crate::simd::{InstructionSet, Vector, with_vector};

/// The broadcast lines whose sums are finished together. It is a multiple of both a tile and a vector.
pub(crate) const STRIP: usize = 48;
/// About how many bytes a core reads from memory in a nanosecond.
const READ_RATE: usize = 16;

/// The loops. Each is safe to call if its addresses hold what its arguments describe.
pub(crate) struct DenseLoops {
    pub lanes: usize,
    /// The lanes that one tile covers.
    pub panel: usize,
    /// The elements in a word.
    pub per_word: usize,
    /// The bytes of an element.
    pub size: usize,
    /// Writes the words of a line, padded with zeros to whole vectors.
    pub to_words: unsafe fn(line: Address, length: usize, to: *mut f32),
    /// Packs contiguous lines into panels, with one lane for each.
    pub pack_lines: unsafe fn(lines: &[Address], length: usize, to: Panels),
    /// The same for interleaved lines. Each of `steps` has one element of every line, contiguously.
    pub pack_steps: unsafe fn(steps: &[Address], lines: usize, to: Panels),
    pub tile: unsafe fn(&Tile),
    pub dots: unsafe fn(&Dots),
    pub weighted_sum: unsafe fn(&WeightedSum),
    /// Rounds its results to elements.
    pub depthwise: unsafe fn(&Windows),
    /// Takes a single window, and writes its results as `f32`.
    pub depthwise_f32: unsafe fn(&Windows),
    /// Writes elements as `f32`, padded with zeros to whole vectors.
    pub widen: unsafe fn(from: Address, length: usize, to: *mut f32),
    /// Rounds sums to elements.
    pub narrow: unsafe fn(from: *const f32, length: usize, to: Address),
    /// Rounds `rows` rows of sums, `stride` apart, and writes each of their columns to one of `to`.
    pub narrow_columns: unsafe fn(from: *const f32, stride: usize, rows: usize, to: &[Address]),
}

impl DenseLoops {
    pub fn new(set: InstructionSet, dtype: DType) -> &'static DenseLoops {
        #[cfg(target_arch = "x86_64")]
        if (set, dtype) == (InstructionSet::Avx512, DType::BF16) && crate::simd::avx512::has_bf16_dot() {
            use crate::simd::avx512::Avx512;
            return const { &DenseLoops::of::<Avx512<false>, bf16>().with_words::<Avx512<true>, bf16>() };
        }
        with_vector!(set, V => match dtype {
            DType::BF16 => const { &DenseLoops::of::<V, bf16>() },
            DType::F16 => const { &DenseLoops::of::<V, f16>() },
            _ => const { &DenseLoops::of::<V, f32>() },
        })
    }

    const fn of<V: Vector, E: Float>() -> DenseLoops {
        DenseLoops {
            lanes: V::LANES,
            panel: V::LANES * tile::vectors::<V>(),
            per_word: V::PER_WORD,
            size: size_of::<E>(),
            to_words: pack::to_words::<V, E>,
            pack_lines: pack::pack_lines::<V, E>,
            pack_steps: pack::pack_steps::<V, E>,
            tile: tile::tile::<V>,
            dots: dots::dots::<V, E>,
            weighted_sum: weighted_sum::weighted_sum::<V, E>,
            depthwise: depthwise::all_windows::<V, E>,
            depthwise_f32: depthwise::first_window::<V, E>,
            // With one element in each word, these are the same. `with_words` keeps this one.
            widen: pack::to_words::<V, E>,
            narrow: pack::narrow::<V, E>,
            narrow_columns: pack::narrow_columns::<V, E>,
        }
    }

    /// Replaces the loops that depend on what a word holds by those of `V`. The others need no second instance.
    #[cfg(target_arch = "x86_64")]
    const fn with_words<V: Vector, E: Float>(self) -> DenseLoops {
        let DenseLoops { per_word, to_words, pack_lines, pack_steps, tile, dots, .. } = DenseLoops::of::<V, E>();
        DenseLoops { per_word, to_words, pack_lines, pack_steps, tile, dots, ..self }
    }

    /// The words of a line.
    pub fn words(&self, length: usize) -> usize {
        length.div_ceil(self.per_word)
    }

    /// The words that [`DenseLoops::to_words`] writes.
    pub fn padded_words(&self, length: usize) -> usize {
        self.words(length).next_multiple_of(self.lanes)
    }

    /// The words of some lines: in place if they are words already, and else converted into `buffer`.
    #[inline]
    pub unsafe fn tile_rows(
        &self,
        lines: [Address; TILE_ROWS],
        length: usize,
        buffer: *mut f32,
    ) -> [*const f32; TILE_ROWS] {
        if self.size * self.per_word == size_of::<f32>() && length.is_multiple_of(self.per_word) {
            return lines.map(|line| line.at::<f32>(0).cast_const());
        }
        let stride = self.padded_words(length);
        std::array::from_fn(|i| {
            let to = buffer.wrapping_add(i * stride);
            // SAFETY: the caller vouches for the lines, and for room for their padded words.
            unsafe { (self.to_words)(lines[i], length, to) };
            to.cast_const()
        })
    }

    /// The cost of reading `elements` elements from memory, and multiplying each of them `uses` times.
    pub fn cost(&self, elements: usize, uses: usize) -> Cost {
        elements.saturating_mul(self.size) / READ_RATE
            + elements.saturating_mul(uses) / (4 * self.lanes * self.per_word)
    }
}
