//! Vectors of bytes for packed weights: unpacking their codes, and integer dot products with a quantised input.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::vector::{ROUNDER, Vector};

/// The codes that are unpacked at a time.
pub(crate) const UNIT: usize = 32;
/// The bytes in a lane.
pub(crate) const QUAD: usize = 4;

/// How to extract eight bit fields, each of which is in one byte or is split between two.
///
/// A field is `Σ (from[byte] & mask) · multiplier` over its two bytes, shifted right. Each array has four bytes for
/// each field.
#[derive(Clone, Copy)]
pub(crate) struct Fields {
    pub bytes: [u8; UNIT],
    pub masks: [u8; UNIT],
    /// Powers of two below 128.
    pub multipliers: [u8; UNIT],
    pub shifts: [u8; UNIT],
}

/// [`UNIT`] unsigned codes, one in each byte.
pub(crate) trait Codes: Copy {
    /// As [`Vector::with_features`].
    fn with_features<R>(work: impl FnOnce() -> R) -> R;
    /// For each half, `width` bits from bit `shifts[half]` of each of the 16 bytes at `from[half]`.
    unsafe fn from_layers(from: [*const u8; 2], shifts: [usize; 2], width: usize) -> Self;
    /// The low and then the high half of each of 16 bytes.
    unsafe fn from_nibbles(from: *const u8) -> Self;
    /// One bit for each code.
    fn from_bits(bits: u32) -> Self;
    /// Eight codes from each word.
    fn from_words(words: [u64; 4]) -> Self;
    /// Puts the bits of `high` above the lowest `width` of each code.
    fn with_high_bits(self, high: Self, width: usize) -> Self;
    /// Flips the top bit of each byte, which converts between signed and offset codes.
    fn flip_top_bit(self) -> Self;
    /// Replaces each code, which is below 16, by its entry of the codebook.
    fn lookup(self, codebook: &[i8; 16]) -> Self;
    fn to_bytes(self) -> [u8; UNIT];
    /// Eight codes from their positions in 16 bytes, each in the first of four bytes.
    unsafe fn from_fields(from: *const u8, fields: Fields) -> Self;
    /// `factor · (code - zero)` for the first code of every four. `factor` has the bits of an `f16`.
    fn dequantize(self, zero: i32, factor: u16) -> [f32; 8];
    /// The greatest magnitude among the floats, or a NaN if there is one.
    fn max_abs(floats: &[f32; UNIT]) -> f32;
    /// The signed bytes nearest to `factor` times the floats, and the sum of each half of those.
    fn quantize(floats: &[f32; UNIT], factor: f32) -> (Self, [i32; 2]);
    /// Converts the `f16` values with these bits.
    fn convert_f16(bits: [u16; 4]) -> [f32; 4];
}

/// A vector whose lanes can each take the products of four pairs of bytes.
///
/// Codes have at most `bits` bits, which must be a constant. Inputs are within ±127.
pub(crate) trait ByteDot: Vector {
    type Codes: Codes;
    /// Whether products take codes of eight bits as signed, so that those must have 128 taken from them first.
    const SIGNED: bool = false;
    /// Whether partial sums have only 16 bits for codes of fewer than eight, so that they must be widened in time.
    const NARROW_SUMS: bool = false;

    /// As [`Vector::with_features`], with the instructions of this trait too.
    fn with_dot_features<R>(work: impl FnOnce() -> R) -> R;
    /// Vector `number` of the codes of consecutive units.
    fn from_units(unit: impl Fn(usize) -> Self::Codes, number: usize) -> Self;
    /// Adds `Σ code · input` over the four bytes of each lane to partial sums, which start as zeros.
    fn add_products(self, codes: Self, input: Self, bits: usize) -> Self;
    /// Broadcasts to each lane the float of its group of `1 << shift` bytes, 16 or more. It may read four floats.
    unsafe fn broadcast_groups(groups: *const f32, shift: u32) -> Self;

    /// An optimisation barrier: the compiler must compute the vector here, and cannot reassociate the sums that it is
    /// part of.
    #[inline(always)]
    fn barrier(self) -> Self {
        self
    }

    /// Widens partial sums to a 32-bit integer in each lane.
    #[inline(always)]
    fn widen_sums(self, _bits: usize) -> Self {
        self
    }
}

/// [`ByteDot::from_units`] for vectors of half a unit.
#[inline(always)]
pub(crate) fn half_unit<V: Vector>(unit: impl Fn(usize) -> [u8; UNIT], number: usize) -> V {
    const { assert!(V::LANES * QUAD == UNIT / 2) };
    // SAFETY: either half of a unit fills a vector.
    unsafe { V::load(bytemuck::cast::<_, [f32; UNIT / QUAD]>(unit(number / 2))[number % 2 * V::LANES..].as_ptr()) }
}

/// Plain Rust, which the compiler vectorises where it can.
impl Codes for [u8; UNIT] {
    #[inline(always)]
    fn with_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn from_layers(from: [*const u8; 2], shifts: [usize; 2], width: usize) -> Self {
        let mask = u128::from_ne_bytes([u8::MAX >> (8 - width); 16]);
        // SAFETY: the caller vouches for 16 bytes at each address.
        let half = |half: usize| u128::from_le_bytes(unsafe { *from[half].cast() }) >> shifts[half] & mask;
        bytemuck::cast([half(0).to_le_bytes(), half(1).to_le_bytes()])
    }

    #[inline(always)]
    unsafe fn from_nibbles(from: *const u8) -> Self {
        // SAFETY: the caller vouches for 16 bytes.
        bytemuck::cast(unsafe { *from.cast::<[u8; 16]>() }.map(|byte| [byte & 15, byte >> 4]))
    }

    #[inline(always)]
    fn from_bits(bits: u32) -> Self {
        let eight = |byte: u32| spread_codes((bits >> (8 * byte) & 0xff).into(), 1);
        Self::from_words([eight(0), eight(1), eight(2), eight(3)])
    }

    #[inline(always)]
    fn from_words([a, b, c, d]: [u64; 4]) -> Self {
        bytemuck::cast([a.to_le_bytes(), b.to_le_bytes(), c.to_le_bytes(), d.to_le_bytes()])
    }

    #[inline(always)]
    fn with_high_bits(self, high: Self, width: usize) -> Self {
        from_fn(|i| self[i] | high[i] << width)
    }

    #[inline(always)]
    fn flip_top_bit(self) -> Self {
        self.map(|code| code ^ 0x80)
    }

    #[inline(always)]
    fn lookup(self, codebook: &[i8; 16]) -> Self {
        self.map(|code| codebook[usize::from(code & 15)] as u8)
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; UNIT] {
        self
    }

    #[inline(always)]
    unsafe fn from_fields(from: *const u8, Fields { bytes, masks, multipliers, shifts }: Fields) -> Self {
        // SAFETY: the caller vouches for 16 bytes.
        let part = |i: usize| u16::from(unsafe { *from.add(bytes[i].into()) } & masks[i]) * u16::from(multipliers[i]);
        let mut codes = [0; UNIT];
        for i in (0..UNIT / QUAD).map(|field| QUAD * field) {
            codes[i] = ((part(i) + part(i + 1)) >> shifts[i]) as u8;
        }
        codes
    }

    #[inline(always)]
    fn dequantize(self, zero: i32, factor: u16) -> [f32; 8] {
        let factor = f16::from_bits(factor).to_f32();
        from_fn(|i| factor * (i32::from(self[QUAD * i]) - zero) as f32)
    }

    #[inline(always)]
    fn max_abs(floats: &[f32; UNIT]) -> f32 {
        f32::from_bits(floats.iter().fold(0, |most, x| most.max(x.abs().to_bits())))
    }

    #[inline(always)]
    fn quantize(floats: &[f32; UNIT], factor: f32) -> (Self, [i32; 2]) {
        let bytes = floats.map(|x| (x * factor + ROUNDER).to_bits() as u8);
        (bytes, from_fn(|half| bytes[half * UNIT / 2..][..UNIT / 2].iter().map(|&byte| i32::from(byte as i8)).sum()))
    }

    #[inline]
    fn convert_f16(bits: [u16; 4]) -> [f32; 4] {
        let mut floats = [0.0; 4];
        bits.map(f16::from_bits).convert_to_f32_slice(&mut floats);
        floats
    }
}

/// Spreads eight consecutive codes of `width` bits over eight bytes.
#[inline(always)]
pub(crate) fn spread_codes(codes: u64, width: usize) -> u64 {
    /// Moves the upper `count` codes of each part that begins at a bit of `starts` to the upper half of that part.
    #[inline(always)]
    fn split(codes: u64, width: usize, count: usize, starts: u64) -> u64 {
        let mask = ((1 << (count * width)) - 1) * starts;
        codes & mask | (codes >> (count * width) & mask) << (8 * count)
    }
    let fours = split(codes, width, 4, 1);
    let twos = split(fours, width, 2, 0x1_0000_0001);
    split(twos, width, 1, 0x1_0001_0001_0001)
}
