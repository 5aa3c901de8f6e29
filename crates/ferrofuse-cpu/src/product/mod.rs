//! The inner loops that matrix products and attention are built from, for one instruction set and element type.
//!
//! They multiply *words*: 32 bits that hold one `f32`, or two neighbouring `bf16` of a sum where the processor has a dot
//! product for those. A *line* is the elements of an operand that go into one sum.

mod dots;
mod pack;
mod taps;
mod tile;

use ferrofuse_ir::DType;
use half::{bf16, f16};

use crate::InstructionSet;
use crate::element::Float;
use crate::memory::Address;
use crate::pool::Cost;
use crate::simd::{Vector, with_vector};
pub(crate) use dots::{Dots, Mix};
pub(crate) use pack::{Decode, Panels};
pub(crate) use taps::Taps;
pub(crate) use tile::{TILE_ROWS, Tile};

/// The broadcast lines that are finished together: whole tiles and whole vectors.
pub(crate) const STRIP: usize = 48;
/// About how many bytes a core reads from memory in a nanosecond.
const READ_RATE: usize = 16;

/// The loops. Each is safe to call if its addresses hold what its arguments describe.
pub(crate) struct Products {
    pub lanes: usize,
    /// The lanes that one tile covers.
    pub panel: usize,
    /// The elements in a word.
    pub per_word: usize,
    /// The bytes of an element.
    pub size: usize,
    /// Writes the words of a line, padded with zeros to whole vectors.
    pub to_words: unsafe fn(line: Address, length: usize, to: *mut f32),
    /// Gives each line, whose elements lie side by side, one lane of the panels.
    pub pack_lines: unsafe fn(lines: &[Address], length: usize, to: Panels),
    /// The same for lines that lie side by side. Each step along them starts at one of `steps`.
    pub pack_steps: unsafe fn(steps: &[Address], lines: usize, to: Panels),
    /// Writes unpacked numbers as `f32`.
    pub decode: unsafe fn(&Decode),
    pub tile: unsafe fn(&Tile),
    pub dots: unsafe fn(&Dots),
    pub mix: unsafe fn(&Mix),
    /// With results of the elements' type, and of `f32`.
    pub taps: unsafe fn(&Taps),
    pub wide_taps: unsafe fn(&Taps),
    /// Writes elements as `f32`, padded with zeros to whole vectors.
    pub widen: unsafe fn(from: Address, length: usize, to: *mut f32),
    /// Rounds sums to elements.
    pub narrow: unsafe fn(from: *const f32, length: usize, to: Address),
    /// Rounds `rows` rows of sums, `stride` apart, and writes each of their columns to one of `to`.
    pub narrow_columns: unsafe fn(from: *const f32, stride: usize, rows: usize, to: &[Address]),
}

impl Products {
    pub fn new(set: InstructionSet, dtype: DType) -> &'static Products {
        #[cfg(target_arch = "x86_64")]
        if (set, dtype) == (InstructionSet::Avx512, DType::BF16) && crate::simd::avx512::has_pairs() {
            return const { &Products::of::<crate::simd::avx512::Avx512<true>, bf16>() };
        }
        with_vector!(set, V => match dtype {
            DType::BF16 => const { &Products::of::<V, bf16>() },
            DType::F16 => const { &Products::of::<V, f16>() },
            _ => const { &Products::of::<V, f32>() },
        })
    }

    const fn of<V: Vector, E: Float>() -> Products {
        Products {
            lanes: V::LANES,
            panel: V::LANES * tile::vectors::<V>(),
            per_word: V::PER_WORD,
            size: size_of::<E>(),
            to_words: pack::to_words::<V, E>,
            pack_lines: pack::pack_lines::<V, E>,
            pack_steps: pack::pack_steps::<V, E>,
            decode: pack::decode::<V>,
            tile: tile::tile::<V>,
            dots: dots::dots::<V, E>,
            mix: dots::mix::<V, E>,
            taps: taps::taps::<V, E, E>,
            wide_taps: taps::taps::<V, E, f32>,
            widen: pack::widen::<V, E>,
            narrow: pack::narrow::<V, E>,
            narrow_columns: pack::narrow_columns::<V, E>,
        }
    }

    /// The words of a line.
    pub fn words(&self, length: usize) -> usize {
        length.div_ceil(self.per_word)
    }

    /// The words that [`Products::to_words`] writes.
    pub fn padded_words(&self, length: usize) -> usize {
        self.words(length).next_multiple_of(self.lanes)
    }

    /// The words of some lines: where they lie if they are words already, and else converted into `spare`.
    #[inline]
    pub unsafe fn tile_rows(
        &self,
        lines: [Address; TILE_ROWS],
        length: usize,
        spare: *mut f32,
    ) -> [*const f32; TILE_ROWS] {
        if self.size * self.per_word == size_of::<f32>() && length.is_multiple_of(self.per_word) {
            return lines.map(|line| line.at::<f32>(0).cast_const());
        }
        let stride = self.padded_words(length);
        std::array::from_fn(|i| {
            let to = spare.wrapping_add(i * stride);
            // SAFETY: the caller vouches for the lines, and for room for their padded words.
            unsafe { (self.to_words)(lines[i], length, to) };
            to.cast_const()
        })
    }

    /// The cost of multiplying each of so many elements from memory `uses` times.
    pub fn cost(&self, elements: usize, uses: usize) -> Cost {
        elements.saturating_mul(self.size) / READ_RATE
            + elements.saturating_mul(uses) / (4 * self.lanes * self.per_word)
    }
}
