//! Chooses the inner loops for a format and an instruction set.

use std::marker::PhantomData;

use ferrofuse_ir::Format;

use super::description::{Description, Specialize, offset, specialize};
use super::dots::{Dots, dots};
use super::grid;
use super::quantize::QuantizedRow;
use super::tile::{self, Tiles};
use super::unpack::{Unpack, unpack};
use crate::InstructionSet;
use crate::simd::bytes::{ByteDot, UNIT};
use crate::simd::{self, portable::Portable};

/// Each loop is safe to call if its addresses hold what its arguments describe.
pub(super) struct Loops {
    pub unpack: Unpack,
    pub quantize: unsafe fn(&QuantizedRow, &[[f32; UNIT]]),
    /// Takes the lines as they are packed or, in a format with a grid, unpacked.
    pub dots: unsafe fn(Dots),
    pub tiles: unsafe fn(&Tiles),
    /// The rows of a panel.
    pub panel: usize,
    /// What to take from each unpacked code for the tiles.
    pub offset: u8,
}

struct With<V>(Loops, PhantomData<V>);

impl<V: ByteDot> Specialize for With<V> {
    fn of<D: Description>() -> Self {
        let tiles = const { tile::choose::<V>(D::BITS, D::BLOCK.group) };
        let (panel, offset) = (tile::VECTORS * V::LANES, offset::<V, D>());
        With(
            Loops {
                unpack: unpack::<V::Codes, D>,
                quantize: QuantizedRow::fill::<V::Codes>,
                dots: dots::<V, D>,
                tiles,
                panel,
                offset,
            },
            PhantomData,
        )
    }
}

impl Loops {
    pub fn new(format: Format, set: InstructionSet) -> Option<Loops> {
        match set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 if simd::avx512::has_byte_dots() => {
                Loops::with::<simd::avx512::Avx512<false>>(format)
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 | InstructionSet::Avx2 => Loops::with::<simd::avx2::Avx2>(format),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon if simd::neon::has_byte_dots() => Loops::with::<simd::neon::Neon>(format),
            _ => Loops::with::<Portable>(format),
        }
    }

    fn with<V: ByteDot>(format: Format) -> Option<Loops> {
        let With(loops, _) = specialize::<With<V>>(format)?;
        Some(Loops { unpack: grid::unpacker(format).unwrap_or(loops.unpack), ..loops })
    }
}
