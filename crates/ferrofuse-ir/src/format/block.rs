//! The terms in which a format is described, and the plain decoder that gives them their meaning.

use half::f16;

/// A run of numbers that are packed together. Number `i` is `scale · code + bias`, with the code at `i` and the scale
/// and bias at `i / group`. The product and the sum are each rounded to `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The numbers that it holds.
    pub values: usize,
    /// Its size.
    pub bytes: usize,
    /// The numbers that share a scale and a bias.
    pub group: usize,
    /// An integer for each number. Signed ones fit in `i8`, and the others in `u8`.
    pub codes: Field,
    /// The scale of each group.
    pub scale: Term,
    /// The bias of each group, if there is one.
    pub bias: Option<Term>,
}

/// A float for each group: a factor that the whole block shares, times an integer of the group's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    /// What the groups share.
    pub factor: Factor,
    /// An integer for each group. Without it, the block is one group.
    pub multiplier: Option<Field>,
    /// Whether the term is the negative of that product.
    pub negated: bool,
}

/// Where the float of a [`Term`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// In the block: a little-endian `f16` at this byte, which is even.
    Half(usize),
    /// Outside it, in an array with one float for each block.
    Beside,
}

/// A sequence of small integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// The low bits of each.
    pub low: Bits,
    /// The bits above those, where they lie apart.
    pub high: Option<Bits>,
    /// How the bits become an integer.
    pub meaning: Meaning,
}

/// How the bits of a [`Field`] become an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// Their unsigned value, less this.
    Less(i32),
    /// Their value in two's complement.
    Signed,
    /// The entry of this book that they number.
    Book(&'static [i8; 16]),
}

/// Where a few neighbouring bits of each integer of a sequence lie. Bit `n` is bit `n % 8` of byte `n / 8`.
///
/// Only in an affine format do they cross from one byte into the next.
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

impl Bits {
    /// The length of the sequence.
    pub const fn count(&self) -> usize {
        self.runs[0].count * self.runs[1].count * self.runs[2].count
    }

    /// The lowest bit of integer `index`.
    pub const fn position(&self, index: usize) -> usize {
        let [outer, middle, inner] = self.runs;
        let (rest, last) = (index / inner.count, index % inner.count);
        self.start + rest / middle.count * outer.stride + rest % middle.count * middle.stride + last * inner.stride
    }

    /// The bits of integer `index` of a block.
    #[inline]
    pub fn read(&self, block: &[u8], index: usize) -> u32 {
        let (byte, shift) = (self.position(index) / 8, self.position(index) % 8);
        let next = if shift + self.width > 8 { block[byte + 1] } else { 0 };
        u32::from(u16::from_le_bytes([block[byte], next])) >> shift & ((1 << self.width) - 1)
    }
}

impl Field {
    /// The bits of each integer.
    pub const fn width(&self) -> usize {
        match self.high {
            Some(high) => self.low.width + high.width,
            None => self.low.width,
        }
    }

    /// The integer that these bits stand for.
    pub const fn value(&self, bits: u32) -> i32 {
        let spare = 32 - self.width();
        match self.meaning {
            Meaning::Less(zero) => bits as i32 - zero,
            Meaning::Signed => (bits << spare) as i32 >> spare,
            Meaning::Book(book) => book[bits as usize] as i32,
        }
    }

    /// The largest magnitude of an integer.
    pub fn reach(&self) -> i32 {
        (0..1 << self.width()).map(|bits| self.value(bits).abs()).fold(0, i32::max)
    }

    /// Integer `index` of a block.
    #[inline]
    pub fn read(&self, block: &[u8], index: usize) -> i32 {
        let high = self.high.map_or(0, |high| high.read(block, index));
        self.value(high << self.low.width | self.low.read(block, index))
    }
}

impl Term {
    /// The float of one group of a block. `beside` is the factor, if that is [`Factor::Beside`].
    #[inline]
    pub fn read(&self, block: &[u8], beside: f32, group: usize) -> f32 {
        let factor = match self.factor {
            Factor::Half(at) => f16::from_le_bytes([block[at], block[at + 1]]).to_f32(),
            Factor::Beside => beside,
        };
        let product = self.multiplier.map_or(factor, |field| factor * field.read(block, group) as f32);
        if self.negated { -product } else { product }
    }
}

impl Block {
    /// The groups of one block.
    pub const fn groups(&self) -> usize {
        self.values / self.group
    }

    /// The numbers of one block. `beside` is its scale and bias in an affine format, and else unused.
    pub fn decode(&self, block: &[u8], beside: [f32; 2], into: &mut [f32]) {
        for (group, numbers) in into.chunks_exact_mut(self.group).enumerate() {
            let scale = self.scale.read(block, beside[0], group);
            let bias = self.bias.map(|bias| bias.read(block, beside[1], group));
            for (index, number) in (group * self.group..).zip(numbers) {
                let scaled = scale * self.codes.read(block, index) as f32;
                *number = bias.map_or(scaled, |bias| scaled + bias);
            }
        }
    }
}
