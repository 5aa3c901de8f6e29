//! Turns the description of a format into views and element-wise ops, which fuse into one kernel on any device.

use ferrofuse_ir::{Bits, Factor, Field, Meaning, Run, Term};

use super::Quantized;
use crate::ops::literal;
use crate::{Array, DType, Result, Slice, r#where};

/// Packed data as `[outer, blocks, words of a block]`. All that comes of it has those two leading axes.
struct Blocks<'a> {
    words: Array,
    /// Which parts of the first axis are wanted, as a vector; without it, all.
    chosen: Option<&'a Array>,
}

impl Quantized {
    /// The numbers as `f32`: all, or the parts of the first axis that `indices` name.
    pub(super) fn decode(&self, indices: Option<&Array>) -> Result<Array> {
        let (shape, block) = (self.checked_shape()?, self.format.block());
        let (outer, rest) = if indices.is_some() { (shape[0], &shape[1..]) } else { (1, &shape[..]) };
        let count = rest.iter().product::<usize>() / block.values;
        let chosen = indices.map(Array::flatten);
        let words = self.parts[0].reshaped(&[outer, count, self.format.block_words()])?;
        let blocks = Blocks { words, chosen: chosen.as_ref() };

        let codes = blocks.field(&block.codes)?;
        let codes = codes.reshaped(&[codes.dim(0), count, block.groups(), block.group])?;
        let term = |term: &Term, part: usize| {
            let factor = match term.factor {
                Factor::Half(byte) => blocks.half(byte)?,
                Factor::Beside => blocks.pick(&self.parts[part].reshaped(&[outer, count, 1])?)?,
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
        Ok(if term.negated { -product } else { product }.expand_dims(-1))
    }

    /// The `f16` at a byte of each block, `[.., 1]`.
    fn half(&self, byte: usize) -> Result<Array> {
        let at = |byte: usize| self.words_at(byte, &[Run { count: 1, stride: 0 }]);
        Ok((at(byte + 1)? << literal(8) | at(byte)?).checked()?.cast(DType::U16)?.bitcast(DType::F16))
    }

    /// The integers of a field as `f32`, `[.., count]`.
    fn field(&self, field: &Field) -> Result<Array> {
        let mut bits = self.bits(&field.low)?;
        if let Some(high) = &field.high {
            bits |= self.bits(high)? << literal(field.low.width as u32);
        }
        let integers = match field.meaning {
            Meaning::Less(0) => bits.bitcast(DType::I32),
            Meaning::Less(zero) => bits.bitcast(DType::I32) - literal(zero),
            Meaning::Signed => signed(&bits, field.width() as u32),
            Meaning::Book(book) => signed(&look_up(book, &bits), 8),
        };
        integers.checked()?.cast(DType::F32)
    }

    /// Some bits of each integer as `u32`, `[.., count]`.
    fn bits(&self, bits: &Bits) -> Result<Array> {
        let word = 8 * self.words.dtype().size();
        let runs: Vec<Run> =
            bits.runs.iter().flat_map(|&run| by_words(run, word)).filter(|run| run.count > 1).collect();
        let shifted = if word.is_multiple_of(bits.width) {
            let steps: Vec<Run> = runs.iter().map(|run| Run { stride: run.stride / word, ..*run }).collect();
            let words = self.words_at(bits.start / word, &steps)?;
            let within = runs.iter().map(|run| run.stride % word);
            &words >> offsets(words.shape(), bits.start % word, within)?
        } else {
            self.across_words(bits)?
        };
        let masked = (shifted & literal((1u32 << bits.width) - 1)).checked()?;
        masked.reshaped(&[masked.dim(0), masked.dim(1), bits.count()])
    }

    /// Each code of a stream in the low bits of a word, where codes cross from word to word.
    ///
    /// Every 32 codes fill `width` words. A shift by too much gives 0, so each code can take from all of those.
    fn across_words(&self, bits: &Bits) -> Result<Array> {
        let steps = [Run { count: bits.count() / 32, stride: bits.width }, Run { count: 32, stride: 0 }];
        let share = |index: usize| {
            let word = self.words_at(index, &steps)?;
            let past = offsets(word.shape(), 0, [0, bits.width])? - literal(32 * index as u32);
            Ok::<_, crate::Error>(&word >> &past | &word << -&past)
        };
        (1..bits.width).try_fold(share(0)?, |all, index| Ok(all | share(index)?))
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

/// A loop whose short steps run on through several words, as a loop over the words and one within each.
fn by_words(run: Run, word: usize) -> [Run; 2] {
    let each = word.checked_div(run.stride).filter(|&each| 1 < each && each < run.count).unwrap_or(run.count);
    [Run { count: run.count / each, stride: word }, Run { count: each, ..run }]
}

/// `start` plus each index times its stride, along the axes of `shape` after the first two, as `u32`.
fn offsets(shape: &[usize], start: usize, strides: impl IntoIterator<Item = usize>) -> Result<Array> {
    let mut moving = (2..).zip(strides).filter(|&(_, stride)| stride != 0);
    let first = Array::literal(start as i64, shape, DType::I32)?;
    let step = |sum: Array, (axis, stride)| Ok(sum + Array::indices_along(shape, axis)? * literal(stride as u32));
    moving.try_fold(first, step).map(|sum| sum.bitcast(DType::U32))
}

/// The low `width` bits in two's complement.
fn signed(bits: &Array, width: u32) -> Array {
    (bits << literal(32 - width)).bitcast(DType::I32) >> literal(32 - width)
}

/// Each code's entry of a book, in the low byte. The book is four literals, so it takes no memory.
fn look_up(book: &[i8; 16], codes: &Array) -> Array {
    let words = book.as_chunks::<4>().0.iter().map(|four| u32::from_le_bytes(four.map(i8::cast_unsigned)));
    let quarter = codes >> literal(2);
    let word = (0..)
        .zip(words)
        .fold(codes.zeros_like(), |rest, (index, word)| r#where(&quarter.equal(literal(index)), literal(word), rest));
    word >> ((codes & literal(3)) << literal(3))
}
