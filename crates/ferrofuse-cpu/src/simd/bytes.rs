//! Vectors of bytes, for packed weights: taking their codes apart, and multiplying those by bytes of an input.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Vector;
use super::math::ROUNDER;

/// The codes that are unpacked at a time.
pub(crate) const UNIT: usize = 32;
/// The bytes in a lane.
pub(crate) const QUAD: usize = 4;

/// How to read eight codes, whose low and high bits lie in two bytes, or which have only low ones.
///
/// A code is `Σ (from[byte] & mask) · multiplier` over both, shifted right. Each array has four bytes for each code.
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
    /// As [`Vector::enter`].
    fn enter<R>(work: impl FnOnce() -> R) -> R;
    /// For each half, `width` bits from bit `shifts[half]` of each of the 16 bytes at `from[half]`.
    unsafe fn from_layers(from: [*const u8; 2], shifts: [usize; 2], width: usize) -> Self;
    /// The low and then the high half of each of 16 bytes.
    unsafe fn from_nibbles(from: *const u8) -> Self;
    /// One bit for each code.
    fn from_bits(bits: u32) -> Self;
    /// Eight codes from each word.
    fn from_words(words: [u64; 4]) -> Self;
    /// Puts the bits of `high` above the lowest `width` of each code.
    fn below(self, high: Self, width: usize) -> Self;
    /// Adds 128, wrapping.
    fn flip(self) -> Self;
    /// The entries that codes below 16 number.
    fn look_up(self, book: &[i8; 16]) -> Self;
    fn to_bytes(self) -> [u8; UNIT];
    /// Eight codes from their positions in 16 bytes, each in the first of four bytes.
    unsafe fn from_fields(from: *const u8, fields: Fields) -> Self;
    /// `factor · (code - zero)` for the first code of every four. `factor` has the bits of an `f16`.
    fn multiples(self, zero: i32, factor: u16) -> [f32; 8];
    /// The greatest magnitude among some numbers, or a NaN if there is one.
    fn largest(floats: &[f32; UNIT]) -> f32;
    /// The signed bytes nearest to `factor` times some numbers, and the sum of each half of those.
    fn rounded(floats: &[f32; UNIT], factor: f32) -> (Self, [i32; 2]);
    /// The `f16` numbers with these bits.
    fn halves(bits: [u16; 4]) -> [f32; 4];
}

/// A vector whose lanes can each take the products of four pairs of bytes.
///
/// Codes have at most `bits` bits, which must be a constant. Inputs lie within ±127.
pub(crate) trait ByteDot: Vector {
    type Codes: Codes;
    /// Whether products take codes of eight bits as signed, so that those must have 128 taken from them first.
    const SIGNED: bool = false;

    /// As [`Vector::enter`], with the instructions of this trait too.
    fn enter_dots<R>(work: impl FnOnce() -> R) -> R;
    /// The vector with this number among the codes of some units.
    fn from_units(unit: impl Fn(usize) -> Self::Codes, number: usize) -> Self;
    /// Adds `Σ code · input` over the four bytes of each lane to partial sums, which start as zeros.
    fn add_products(self, codes: Self, input: Self, bits: usize) -> Self;
    /// For each lane, the float of its group of `1 << shift` bytes, 16 or more. It may read four floats.
    unsafe fn spread(groups: *const f32, shift: u32) -> Self;

    /// How often products can be added to partial sums.
    #[inline(always)]
    fn capacity(_bits: usize) -> usize {
        UNIT / QUAD
    }

    /// The same vector. The compiler must compute it here, and cannot regroup the sums that it is part of.
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    /// Partial sums as an integer in each lane.
    #[inline(always)]
    fn total(self, _bits: usize) -> Self {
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
    fn enter<R>(work: impl FnOnce() -> R) -> R {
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
        Self::from_words(bits.to_le_bytes().map(|byte| spread_codes(byte.into(), 1)))
    }

    #[inline(always)]
    fn from_words(words: [u64; 4]) -> Self {
        bytemuck::cast(words.map(u64::to_le_bytes))
    }

    #[inline(always)]
    fn below(self, high: Self, width: usize) -> Self {
        from_fn(|i| self[i] | high[i] << width)
    }

    #[inline(always)]
    fn flip(self) -> Self {
        self.map(|code| code ^ 0x80)
    }

    #[inline(always)]
    fn look_up(self, book: &[i8; 16]) -> Self {
        self.map(|code| book[usize::from(code & 15)] as u8)
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; UNIT] {
        self
    }

    #[inline(always)]
    unsafe fn from_fields(from: *const u8, Fields { bytes, masks, multipliers, shifts }: Fields) -> Self {
        // SAFETY: the caller vouches for 16 bytes.
        let part = |i: usize| u16::from(unsafe { *from.add(bytes[i].into()) } & masks[i]) * u16::from(multipliers[i]);
        from_fn(|i| if i % QUAD == 0 { ((part(i) + part(i + 1)) >> shifts[i]) as u8 } else { 0 })
    }

    #[inline(always)]
    fn multiples(self, zero: i32, factor: u16) -> [f32; 8] {
        let factor = f16::from_bits(factor).to_f32();
        from_fn(|i| factor * (i32::from(self[QUAD * i]) - zero) as f32)
    }

    #[inline(always)]
    fn largest(floats: &[f32; UNIT]) -> f32 {
        f32::from_bits(floats.iter().fold(0, |most, x| most.max(x.abs().to_bits())))
    }

    #[inline(always)]
    fn rounded(floats: &[f32; UNIT], factor: f32) -> (Self, [i32; 2]) {
        let bytes = floats.map(|x| (x * factor + ROUNDER).to_bits() as u8);
        (bytes, from_fn(|half| bytes[half * UNIT / 2..][..UNIT / 2].iter().map(|&byte| i32::from(byte as i8)).sum()))
    }

    #[inline]
    fn halves(bits: [u16; 4]) -> [f32; 4] {
        let mut floats = [0.0; 4];
        bits.map(f16::from_bits).convert_to_f32_slice(&mut floats);
        floats
    }
}

/// Gives each of eight codes of `width` bits, which lie one after another, a byte of its own.
#[inline(always)]
pub(crate) fn spread_codes(mut codes: u64, width: usize) -> u64 {
    for (count, starts) in [(4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001u64)] {
        let mask = ((1 << (count * width)) - 1) * starts;
        codes = codes & mask | (codes >> (count * width) & mask) << (8 * count);
    }
    codes
}
