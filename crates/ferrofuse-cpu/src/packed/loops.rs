//! Chooses the inner loops for a format and an instruction set.

use std::marker::PhantomData;

use ferrofuse_ir::Format;

use super::description::{Affine, Description, Specialize, offset, specialize};
use super::dots::{BlockDots, Dots, block_dots, dots};
use super::grid;
use super::quantize::{Quantize, QuantizedRow};
use super::tile::{self, TilesLoop};
use super::unpack::{UnpackCodes, UnpackScales, scales_unpacker, unpack_codes};
use crate::simd::bytes::ByteDot;
use crate::simd::{self, InstructionSet, portable::Portable};

/// Each loop is safe to call if its addresses hold what its arguments describe.
#[derive(Clone, Copy)]
pub(super) struct PackedLoops {
    pub unpack_codes: UnpackCodes,
    /// `None` if the format has no scales in its blocks.
    pub unpack_scales: Option<UnpackScales>,
    pub quantize: Quantize,
    pub dots: unsafe fn(&Dots),
    pub block_dots: BlockDots,
    /// Whether `block_dots` takes unpacked lines, so that one instance serves several formats.
    pub dots_unpacked: bool,
    pub tiles: TilesLoop,
    /// The rows of a panel.
    pub panel: usize,
    /// What the vectors need subtracted from each unpacked code.
    pub offset: u8,
}

struct With<V>(&'static PackedLoops, PhantomData<V>);

impl<V: ByteDot> Specialize for With<V> {
    fn of<D: Description>() -> Self {
        // As a constant, so that only the loops that it names are compiled.
        let loops = const {
            &PackedLoops {
                unpack_codes: unpack_codes::<V::Codes, D>,
                unpack_scales: scales_unpacker::<V::Codes, D>(),
                quantize: QuantizedRow::fill::<V::Codes>,
                dots: dots::<V>,
                block_dots: if V::IS_PORTABLE { block_dots::<V, Affine<8>> } else { block_dots::<V, D> },
                dots_unpacked: V::IS_PORTABLE,
                tiles: tile::choose::<V>(D::BITS, D::BLOCK.group),
                panel: tile::VECTORS * V::LANES,
                offset: offset::<V, D>(),
            }
        };
        With(loops, PhantomData)
    }
}

impl PackedLoops {
    pub fn new(format: Format, set: InstructionSet) -> Option<PackedLoops> {
        match set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 if simd::avx512::has_byte_dots() => {
                PackedLoops::with::<simd::avx512::Avx512<false>>(format)
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 | InstructionSet::Avx2 => PackedLoops::with::<simd::avx2::Avx2>(format),
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon if simd::neon::has_byte_dots() => PackedLoops::with::<simd::neon::Neon>(format),
            _ => PackedLoops::with::<Portable>(format),
        }
    }

    fn with<V: ByteDot>(format: Format) -> Option<PackedLoops> {
        let With(&loops, _) = specialize::<With<V>>(format)?;
        let Some((unpack_codes, unpack_scales)) = grid::unpackers(format) else { return Some(loops) };
        Some(PackedLoops { unpack_codes, unpack_scales: Some(unpack_scales), dots_unpacked: true, ..loops })
    }
}
