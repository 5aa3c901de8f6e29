//! The vector codebooks of the IQ1, IQ2 and IQ3 formats, which llama.cpp calls grids, and the signs that go with them.
//!
//! The grids are constants of those formats, defined in llama.cpp's `ggml/src/ggml-common.h` (MIT licence).
//! `scripts/make_grids.py` writes the files in `grids/` from the copies in its `gguf` package.

use std::fmt;

use super::Bits;

/// A codebook whose entries are vectors of small integers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    /// Its name, which is an identifier.
    pub name: &'static str,
    /// The integers in a vector: 4 or 8.
    pub length: usize,
    /// The vectors one after another, each integer an `i8` within ±62.
    pub bytes: &'static [u8],
}

/// How the integers from a [`Grid`] get their signs. The [`Bits`] have one integer for every eight codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signs {
    /// Eight bits. Code `n` of the eight is negated if bit `n` is set.
    Each(Bits),
    /// The first seven of those bits. The eighth makes the count of set bits even.
    EvenParity(Bits),
    /// One bit, the sign of a 1 that is added to all eight codes.
    Offset(Bits),
}

impl Grid {
    /// 2,048 vectors of -8, 0 and 8, for `IQ1_S` and `IQ1_M`: llama.cpp's in eighths, the size of their offset.
    pub const IQ1: Grid = Grid { name: "iq1", length: 8, bytes: include_bytes!("grids/iq1.bin") };
    /// 256 vectors of 8, 25 and 43.
    pub const IQ2_XXS: Grid = Grid { name: "iq2_xxs", length: 8, bytes: include_bytes!("grids/iq2_xxs.bin") };
    /// 512 vectors of 8, 25 and 43.
    pub const IQ2_XS: Grid = Grid { name: "iq2_xs", length: 8, bytes: include_bytes!("grids/iq2_xs.bin") };
    /// 1,024 vectors of 8, 25 and 43.
    pub const IQ2_S: Grid = Grid { name: "iq2_s", length: 8, bytes: include_bytes!("grids/iq2_s.bin") };
    /// 256 vectors of 4, 12, 20, 28, 36, 44, 52 and 62.
    pub const IQ3_XXS: Grid = Grid { name: "iq3_xxs", length: 4, bytes: include_bytes!("grids/iq3_xxs.bin") };
    /// 512 vectors of the odd numbers up to 15.
    pub const IQ3_S: Grid = Grid { name: "iq3_s", length: 4, bytes: include_bytes!("grids/iq3_s.bin") };

    /// Every grid.
    pub const ALL: [Grid; 6] = [Grid::IQ1, Grid::IQ2_XXS, Grid::IQ2_XS, Grid::IQ2_S, Grid::IQ3_XXS, Grid::IQ3_S];

    /// The integers of all vectors.
    #[inline]
    pub fn entries(&self) -> &'static [i8] {
        bytemuck::cast_slice(self.bytes)
    }
}

impl fmt::Debug for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl Signs {
    /// Where the bits lie.
    #[inline]
    pub const fn bits(self) -> Bits {
        let (Signs::Each(bits) | Signs::EvenParity(bits) | Signs::Offset(bits)) = self;
        bits
    }

    /// Code `index` of a block, from its integer in the grid.
    pub(super) fn apply(self, entry: i8, block: &[u8], index: usize) -> i8 {
        let stored = self.bits().read(block, index / 8);
        let signs = match self {
            Signs::Each(_) => stored,
            Signs::EvenParity(_) => stored | (stored.count_ones() % 2) << 7,
            Signs::Offset(_) => return if stored == 1 { entry - 1 } else { entry + 1 },
        };
        if signs >> (index % 8) & 1 == 1 { -entry } else { entry }
    }
}
