//! Turns the description of a format into views and element-wise ops, which fuse into one kernel on any device.

use std::sync::Arc;

use ferrofuse_ir::{Bits, Block, Encoding, Factor, Field, Grid, Run, Signs, Term};

use super::Quantized;
use crate::ops::literal;
use crate::{Array, DType, Result, Slice, r#where};

/// Packed data as `[outer, blocks, words of a block]`. Every array that is derived from it has those two leading axes.
struct Blocks<'a> {
    words: Array,
    /// Which parts of the first axis are wanted, as a vector; without it, all.
    chosen: Option<&'a Array>,
}

impl Quantized {
    /// The values as `f32`: all, or the parts of the first axis that `indices` name.
    pub(super) fn decode(&self, indices: Option<&Array>) -> Result<Array> {
        let (shape, block) = (self.checked_shape()?, Block::of(self.format));
        let (outer, rest) = if indices.is_some() { (shape[0], &shape[1..]) } else { (1, &shape[..]) };
        let (count, last) = (rest.iter().product::<usize>() / block.values, shape.len() - 1);
        let chosen = indices.map(Array::flatten);
        let words = self.parts[0].reshaped(&[outer, count, self.format.block_words()])?;
        let blocks = Blocks { words, chosen: chosen.as_ref() };

        let codes = blocks.field(&block.codes)?;
        let codes = codes.reshaped(&[codes.dim(0), count, block.groups(), block.group])?;
        let term = |term: &Term, part: usize| {
            let external = || {
                let each_block = self.parts[part].spread(&[&shape[..last], &[shape[last] / block.values]].concat())?;
                blocks.pick(&each_block.reshaped(&[outer, count, 1])?)
            };
            let factor = match term.factor {
                Factor::Half(byte) => half(&blocks.integer_at(byte, 2, &[Run { count: 1, stride: 0 }])?)?,
                Factor::SplitHalf(pieces) => half(&blocks.joined(&pieces)?)?,
                Factor::E8M0(byte) => e8m0(&blocks.words_at(byte, &[Run { count: 1, stride: 0 }])?),
                Factor::External | Factor::ExternalPerRow => external()?,
                Factor::ExternalE8M0 => e8m0(&external()?.cast(DType::U32)?),
            };
            blocks.term(term, factor.cast(DType::F32)?)
        };
        let mut numbers = term(&block.scale, 1)? * codes;
        if let Some(bias) = &block.bias {
            numbers += term(bias, 2)?;
        }
        numbers.checked()?.reshaped(&[indices.map_or(&[][..], Array::shape), rest].concat())
    }
}

impl Blocks<'_> {
    /// The float of each group, `[.., groups, 1]`.
    fn term(&self, term: &Term, factor: Array) -> Result<Array> {
        let product = match &term.multiplier {
            Some(multiplier) => factor * self.field(multiplier)?,
            None => factor,
        };
        Ok(if term.constant() == 1.0 { product } else { product * literal(term.constant()) }.expand_dims(-1))
    }

    /// The integer that these pieces make, the lowest first, as `u32 [.., 1]`.
    fn joined(&self, pieces: &Bits) -> Result<Array> {
        let piece = |index: usize| {
            let bits = Bits { start: pieces.position(index), runs: [Run { count: 1, stride: 0 }; 3], ..*pieces };
            Ok::<_, crate::Error>(self.bits(&bits)? << literal((index * pieces.width) as u32))
        };
        let mut joined = piece(0)?;
        for index in 1..pieces.count() {
            joined |= piece(index)?;
        }
        Ok(joined)
    }

    /// The numbers of a field as `f32`, `[.., count]`.
    fn field(&self, field: &Field) -> Result<Array> {
        let mut bits = self.bits(&field.low)?;
        if let Some(high) = &field.high {
            bits |= self.bits(high)? << literal(field.low.width as u32);
        }
        let numbers = match field.encoding {
            Encoding::ZeroPoint(0) => bits.bitcast(DType::I32),
            Encoding::ZeroPoint(zero) => bits.bitcast(DType::I32) - literal(zero),
            Encoding::Signed => signed(&bits, field.width() as u32),
            Encoding::Odd => bits.bitcast(DType::I32) * literal(2) + literal(1),
            Encoding::Codebook(codebook) => signed(&look_up(codebook, &bits), 8),
            Encoding::Grid(grid, signs) => self.with_signs(&vectors(grid, &bits)?, signs)?,
            Encoding::E4M3 => e4m3(&bits, f32::NAN)?,
            Encoding::UE4M3 => e4m3(&bits, 0.0)?,
        };
        numbers.checked()?.cast(DType::F32)
    }

    /// The entries of a grid codebook with their signs applied, `[.., count]`.
    fn with_signs(&self, entries: &Array, signs: Signs) -> Result<Array> {
        let stored = self.bits(&signs.bits())?.expand_dims(-1);
        let eights = entries.reshaped(&stored.shape_with(3, 8))?;
        let negated_by = |bits: Array| {
            let own = bits >> offsets(eights.shape(), 0, &[0, 1])? & literal(1);
            Ok::<_, crate::Error>(r#where(&own.equal(literal(1)), -&eights, &eights))
        };
        let codes = match signs {
            Signs::Each(_) => negated_by(stored)?,
            Signs::EvenParity(_) => {
                let mut parity = stored.clone();
                for half in [4, 2, 1] {
                    parity ^= &parity >> literal(half);
                }
                negated_by(stored | parity << literal(7))?
            }
            Signs::Offset(_) => &eights + literal(1) - stored.bitcast(DType::I32) * literal(2),
        };
        codes.checked()?.reshaped(entries.shape())
    }

    /// Some bits of each integer as `u32`, `[.., count]`.
    fn bits(&self, bits: &Bits) -> Result<Array> {
        let word = 8 * self.words.dtype().size();
        let runs: Vec<Run> =
            bits.runs.iter().flat_map(|&run| by_words(run, word)).filter(|run| run.count > 1).collect();
        let end = bits.start % word
            + bits.width
            + runs.iter().map(|run| (run.count - 1) * (run.stride % word)).sum::<usize>();
        let shifted = if end <= 32 {
            let steps: Vec<Run> = runs.iter().map(|run| Run { stride: run.stride / word, ..*run }).collect();
            let words = self.integer_at(bits.start / word, end.div_ceil(word), &steps)?;
            let within: Vec<usize> = runs.iter().map(|run| run.stride % word).collect();
            &words >> offsets(words.shape(), bits.start % word, &within)?
        } else {
            self.across_words(bits)?
        };
        let masked = (shifted & literal((1u32 << bits.width) - 1)).checked()?;
        masked.reshaped(&[masked.dim(0), masked.dim(1), bits.count()])
    }

    /// [`Blocks::words_at`] for little-endian integers of this many words, which are bytes if there are several.
    fn integer_at(&self, start: usize, words: usize, runs: &[Run]) -> Result<Array> {
        let mut integer = self.words_at(start, runs)?;
        for byte in 1..words {
            integer |= self.words_at(start + byte, runs)? << literal(8 * byte as u32);
        }
        Ok(integer)
    }

    /// Each code of a stream in the low bits of a word, where codes cross from word to word.
    ///
    /// Every 32 codes fill `width` words. A shift by 32 or more gives 0, so each code can take from all of those.
    fn across_words(&self, bits: &Bits) -> Result<Array> {
        let steps = [Run { count: bits.count() / 32, stride: bits.width }, Run { count: 32, stride: 0 }];
        let share = |index: usize| {
            let word = self.words_at(index, &steps)?;
            let past = offsets(word.shape(), 0, &[0, bits.width])? - literal(32 * index as u32);
            Ok::<_, crate::Error>(&word >> &past | &word << -&past)
        };
        let mut codes = share(0)?;
        for index in 1..bits.width {
            codes |= share(index)?;
        }
        Ok(codes)
    }

    /// The words that nested loops reach from word `start` of each block, as `u32 [.., counts..]`.
    fn words_at(&self, mut start: usize, runs: &[Run]) -> Result<Array> {
        let mut view = self.words.clone();
        let mut shape = view.shape()[..2].to_vec();
        let window = |view: &Array, range: std::ops::Range<usize>| {
            view.slice(&[vec![Slice::from(..); view.ndim() - 1], vec![range.into()]].concat())
        };
        for &Run { count, stride } in runs {
            if stride == 0 {
                shape.push(1);
                view = view.expand_dims(-2);
                continue;
            }
            // A loop takes whole steps, so near the end of the block it leaves some of the start to the loops inside it.
            let first = start.min(view.dim(-1) - count * stride);
            shape.push(count);
            view = window(&view, first..first + count * stride).reshaped(&[&shape[..], &[stride]].concat())?;
            start -= first;
        }
        let full: Vec<usize> = shape[..2].iter().copied().chain(runs.iter().map(|run| run.count)).collect();
        self.pick(&window(&view, start..start + 1).reshaped(&shape)?.spread(&full)?)?.cast(DType::U32)
    }

    fn pick(&self, view: &Array) -> Result<Array> {
        self.chosen.map_or_else(|| view.clone(), |chosen| view.take(chosen, 0)).checked()
    }
}

/// A loop whose short steps fill several words, as a loop over the words and one within each.
fn by_words(run: Run, word: usize) -> [Run; 2] {
    let fills_words = word.is_multiple_of(run.stride) && run.stride < word && word < run.count * run.stride;
    let each = if fills_words { word / run.stride } else { run.count };
    [Run { count: run.count / each, stride: word }, Run { count: each, ..run }]
}

/// `start` plus each index times its stride, along the axes of `shape` after the first two, as `u32`.
fn offsets(shape: &[usize], start: usize, strides: &[usize]) -> Result<Array> {
    let mut sum = Array::literal(start as i64, shape, DType::I32)?;
    for (axis, &stride) in (2..).zip(strides) {
        if stride != 0 {
            sum += Array::indices_along(shape, axis)? * literal(stride as u32);
        }
    }
    Ok(sum.bitcast(DType::U32))
}

/// The low `width` bits in two's complement.
fn signed(bits: &Array, width: u32) -> Array {
    (bits << literal(32 - width)).bitcast(DType::I32) >> literal(32 - width)
}

/// The `f16` with these bits.
fn half(bits: &Array) -> Result<Array> {
    Ok(bits.clone().checked()?.cast(DType::U16)?.bitcast(DType::F16))
}

/// E8M0 scales as `f32` powers of two. The smallest is subnormal.
fn e8m0(exponents: &Array) -> Array {
    (exponents << literal(23)).maximum(literal(1 << 22)).bitcast(DType::F32)
}

/// E4M3 floats as `f32`, with `nan` for their NaN.
fn e4m3(bits: &Array, nan: f32) -> Result<Array> {
    let magnitude = bits & literal(0x7f);
    let normal = ((&magnitude << literal(20)) + literal((127 - 7) << 23)).bitcast(DType::F32);
    let subnormal = magnitude.cast(DType::F32)? * literal(1.0 / 512.0);
    let finite = r#where(&magnitude.less(literal(8)), subnormal, normal);
    let unsigned = r#where(&magnitude.equal(literal(0x7f)), literal(nan), finite);
    r#where(&bits.equal(&magnitude), &unsigned, -&unsigned).checked()
}

/// The vectors of a grid codebook at `indices`, `[.., count]`, one after another as `i32`.
fn vectors(grid: Grid, indices: &Array) -> Result<Array> {
    let table = Array::from_host(Arc::new(grid.bytes), &[grid.bytes.len()], DType::I8);
    let firsts = indices.expand_dims(-1).checked()? * literal(grid.length as u32);
    let positions = &firsts + offsets(&firsts.shape_with(3, grid.length), 0, &[0, 1])?;
    let entries = table.take(&positions, 0).checked()?.cast(DType::I32)?;
    entries.reshaped(&indices.shape_with(2, indices.dim(2) * grid.length))
}

/// Each code's entry of a codebook, in the low byte. The codebook is four literals, so it takes no memory.
fn look_up(codebook: &[i8; 16], codes: &Array) -> Array {
    let words = codebook.as_chunks::<4>().0.iter().map(|four| u32::from_le_bytes(four.map(i8::cast_unsigned)));
    let quarter = codes >> literal(2);
    let mut word = codes.zeros_like();
    for (index, candidate) in (0..).zip(words) {
        word = r#where(&quarter.equal(literal(index)), literal(candidate), word);
    }
    word >> ((codes & literal(3)) << literal(3))
}
