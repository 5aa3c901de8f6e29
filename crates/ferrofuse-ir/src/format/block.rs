//! Blocks and their scales, and the reference decoder, which defines what a description means.

use half::f16;

use super::{Bits, Field};

/// A run of numbers that are packed together. Number `i` is `scale · code + bias`, with the code at `i` and the scale
/// and bias at `i / group`. The product and the sum are each rounded to `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The numbers that it holds, 32 or more.
    pub values: usize,
    /// Its size.
    pub bytes: usize,
    /// The numbers that share a scale and a bias, 16 or more.
    pub group: usize,
    /// A code for each number. Unless they are floats, signed ones fit in `i8`, and the others in `u8`.
    pub codes: Field,
    /// The scale of each group.
    pub scale: Term,
    /// The bias of each group, if there is one.
    pub bias: Option<Term>,
}

/// The scale or the bias of each group, in two levels: a factor that the whole block shares, times a multiplier of the
/// group's own, times a [constant](Term::constant).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    /// What the groups share.
    pub factor: Factor,
    /// A number for each group. Without it, the block is one group.
    pub multiplier: Option<Field>,
    /// Whether the constant is negative.
    pub negated: bool,
    /// The constant is `±2^-fraction_bits`. This lets codes and multipliers that have a fraction be integers.
    pub fraction_bits: u32,
}

/// Where the shared factor of a [`Term`] is, and how it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// In the block: a little-endian `f16` at this byte, which is even.
    Half(usize),
    /// In the block: an `f16` in these pieces, the lowest first.
    SplitHalf(Bits),
    /// In the block: an [E8M0](e8m0) at this byte.
    E8M0(usize),
    /// Outside it, in an array with one float for each block.
    External,
    /// Outside it, in an array of `U8` with one [E8M0](e8m0) for each block.
    ExternalE8M0,
    /// Outside it, in an array with one float for each row.
    ExternalPerRow,
}

/// The power of two that a byte stands for as an E8M0 scale: `2^(exponent - 127)`.
#[inline]
pub const fn e8m0(exponent: u8) -> f32 {
    f32::from_bits(if exponent == 0 { 1 << 22 } else { (exponent as u32) << 23 })
}

impl Factor {
    /// Whether it is stored in an array of its own.
    pub const fn is_external(self) -> bool {
        matches!(self, Factor::External | Factor::ExternalE8M0 | Factor::ExternalPerRow)
    }

    /// How many of it a row of so many blocks has.
    pub const fn per_row(self, blocks: usize) -> usize {
        if matches!(self, Factor::ExternalPerRow) { 1 } else { blocks }
    }

    /// Its value. `external` is the block's element of its external array, if it has one.
    #[inline(always)]
    pub fn read(&self, block: &[u8], external: f32) -> f32 {
        match *self {
            Factor::Half(at) => f16::from_le_bytes([block[at], block[at + 1]]).to_f32(),
            Factor::SplitHalf(pieces) => {
                let mut bits = 0;
                for index in 0..pieces.count() {
                    bits |= pieces.read(block, index) << (index * pieces.width);
                }
                f16::from_bits(bits as u16).to_f32()
            }
            Factor::E8M0(at) => e8m0(block[at]),
            Factor::External | Factor::ExternalPerRow => external,
            Factor::ExternalE8M0 => e8m0(external as u8),
        }
    }
}

impl Term {
    /// The power of two, or its negative, that the product of factor and multiplier is multiplied by.
    #[inline]
    pub const fn constant(&self) -> f32 {
        (if self.negated { -1.0 } else { 1.0 }) / (1 << self.fraction_bits) as f32
    }

    /// The float of one group of a block. `external` is as in [`Factor::read`].
    #[inline]
    pub fn read(&self, block: &[u8], external: f32, group: usize) -> f32 {
        let multiplier = self.multiplier.map_or(1.0, |field| field.read(block, group));
        self.factor.read(block, external) * multiplier * self.constant()
    }
}

impl Block {
    /// The groups of one block.
    #[inline]
    pub const fn groups(&self) -> usize {
        self.values / self.group
    }

    /// The factors that are stored in arrays of their own: none, the scale's, or the scale's and the bias's.
    pub fn external_factors(&self) -> impl Iterator<Item = Factor> + use<> {
        [Some(self.scale), self.bias]
            .into_iter()
            .flatten()
            .map(|term| term.factor)
            .filter(|factor| factor.is_external())
    }

    /// The numbers of one block. `external` has its elements of the arrays of scales and of biases, where those exist.
    pub fn decode(&self, block: &[u8], external: [f32; 2], into: &mut [f32]) {
        for (group, numbers) in into.chunks_exact_mut(self.group).enumerate() {
            let scale = self.scale.read(block, external[0], group);
            let bias = self.bias.map(|bias| bias.read(block, external[1], group));
            for (index, number) in (group * self.group..).zip(numbers) {
                let scaled = scale * self.codes.read(block, index);
                *number = bias.map_or(scaled, |bias| scaled + bias);
            }
        }
    }
}
