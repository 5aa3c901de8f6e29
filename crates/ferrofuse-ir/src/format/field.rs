//! Sequences of small numbers within a block: where their bits lie, and how they are encoded.

use half::f16;

use super::{Grid, Signs};

/// A sequence of small numbers: codes, or the multipliers of groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// The low bits of each.
    pub low: Bits,
    /// The bits above those, if they are stored separately.
    pub high: Option<Bits>,
    /// How the bits become a number.
    pub encoding: Encoding,
}

/// How the bits of a [`Field`] become a number. All but the two float types give integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Their unsigned value minus this zero point.
    ZeroPoint(i32),
    /// Their value in two's complement.
    Signed,
    /// Twice their unsigned value, plus 1. Only multipliers use this.
    Odd,
    /// The entry of this codebook that they index. No entry is -128, and one half has the negative ones, the other the
    /// positive ones.
    Codebook(&'static [i8; 16]),
    /// Several codes at once: the vector of this grid that they index, with these signs.
    Grid(Grid, Signs),
    /// A code that is an 8-bit float: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. With all of those
    /// seven set it is NaN, which a product may read as ±480.
    E4M3,
    /// A multiplier that is such a float without the sign bit. Its NaN stands for 0, as in llama.cpp.
    UE4M3,
}

/// Where a few neighbouring bits of each integer of a sequence lie. Bit `n` is bit `n % 8` of byte `n / 8`.
///
/// They cross from one byte into the next only in an affine format, and in one with a [`Grid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// How many bits each integer has here.
    pub width: usize,
    /// The lowest bit of the first integer.
    pub start: usize,
    /// The sequence as three nested loops, the outermost first.
    pub runs: [Run; 3],
}

/// One loop over [`Bits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// Its steps.
    pub count: usize,
    /// The bits from each step to the next.
    pub stride: usize,
}

/// The value of each E4M3 float.
static E4M3: [f32; 256] = {
    let (mut values, mut bits) = ([f32::NAN; 256], 0u16);
    while bits < 0x7f {
        // The same exponent and mantissa in an `f16`, whose bias is 8 more.
        let magnitude = f16::from_bits(bits << 7).to_f32_const() * 256.0;
        (values[bits as usize], values[0x80 | bits as usize]) = (magnitude, -magnitude);
        bits += 1;
    }
    values
};

impl Bits {
    /// The length of the sequence.
    #[inline]
    pub const fn count(&self) -> usize {
        self.runs[0].count * self.runs[1].count * self.runs[2].count
    }

    /// The lowest bit of integer `index`.
    #[inline(always)]
    pub const fn position(&self, index: usize) -> usize {
        let [outer, middle, inner] = self.runs;
        let (rest, last) = (index / inner.count, index % inner.count);
        self.start + rest / middle.count * outer.stride + rest % middle.count * middle.stride + last * inner.stride
    }

    /// The bits of integer `index` of a block.
    #[inline(always)]
    pub fn read(&self, block: &[u8], index: usize) -> u32 {
        let (byte, shift) = (self.position(index) / 8, self.position(index) % 8);
        let next = if shift + self.width > 8 { block[byte + 1] } else { 0 };
        u32::from(u16::from_le_bytes([block[byte], next])) >> shift & ((1 << self.width) - 1)
    }
}

impl Field {
    /// The bits of each integer.
    #[inline]
    pub const fn width(&self) -> usize {
        match self.high {
            Some(high) => self.low.width + high.width,
            None => self.low.width,
        }
    }

    /// The numbers of the sequence. With a grid, each integer gives several.
    pub const fn count(&self) -> usize {
        self.low.count() * if let Encoding::Grid(grid, _) = self.encoding { grid.length } else { 1 }
    }

    /// The largest magnitude of a number.
    pub fn max_magnitude(&self) -> f32 {
        let top = (1 << self.width()) - 1;
        let largest = |entries: &[i8]| entries.iter().map(|&entry| i32::from(entry).abs()).fold(0, i32::max);
        let magnitude = match self.encoding {
            Encoding::ZeroPoint(zero) => zero.max(top - zero),
            Encoding::Signed => top / 2 + 1,
            Encoding::Odd => 2 * top + 1,
            Encoding::Codebook(codebook) => largest(codebook),
            Encoding::Grid(grid, Signs::Offset(_)) => largest(grid.entries()) + 1,
            Encoding::Grid(grid, _) => largest(grid.entries()),
            Encoding::E4M3 | Encoding::UE4M3 => 448,
        };
        magnitude as f32
    }

    /// The bits of integer `index` of a block.
    #[inline(always)]
    pub fn bits(&self, block: &[u8], index: usize) -> u32 {
        let high = self.high.map_or(0, |high| high.read(block, index));
        high << self.low.width | self.low.read(block, index)
    }

    /// Number `index` of a block.
    #[inline(always)]
    pub fn read(&self, block: &[u8], index: usize) -> f32 {
        let length = if let Encoding::Grid(grid, _) = self.encoding { grid.length } else { 1 };
        let (bits, spare) = (self.bits(block, index / length), 32 - self.width());
        match self.encoding {
            Encoding::ZeroPoint(zero) => (bits as i32 - zero) as f32,
            Encoding::Signed => ((bits << spare) as i32 >> spare) as f32,
            Encoding::Odd => (2 * bits + 1) as f32,
            Encoding::Codebook(codebook) => codebook[bits as usize].into(),
            Encoding::Grid(grid, signs) => {
                signs.apply(grid.entries()[bits as usize * length + index % length], block, index).into()
            }
            Encoding::UE4M3 if bits == 0x7f => 0.0,
            Encoding::E4M3 | Encoding::UE4M3 => E4M3[bits as u8 as usize],
        }
    }
}
