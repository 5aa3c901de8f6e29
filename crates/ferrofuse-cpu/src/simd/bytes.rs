//! Vectors of bytes, for packed weights: taking their codes apart, and multiplying those by bytes of an input.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Vector;

/// The codes that are unpacked at a time.
pub(crate) const UNIT: usize = 32;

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
    /// The `f16` numbers with these bits.
    fn halves(bits: [u16; 4]) -> [f32; 4];
}

/// A vector whose lanes can each take the products of four pairs of bytes.
pub(crate) trait ByteDot: Vector {
    /// What [`ByteDot::dot_bytes`] takes from each code.
    const OFFSET: f32 = 0.0;

    /// As [`Vector::enter`], with the instructions of this trait too.
    fn enter_dots<R>(work: impl FnOnce() -> R) -> R;
    /// For each lane, `Σ (code - OFFSET) · input` over its four bytes. Inputs lie within ±127, and codes below 128
    /// unless they are `WIDE`.
    unsafe fn dot_bytes<const WIDE: bool>(codes: *const u8, input: *const i8) -> Self;
    /// For each lane, the float of its group of `1 << shift` bytes, 16 or more. It may read four floats.
    unsafe fn spread(groups: *const f32, shift: u32) -> Self;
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
