//! Products with packed weights.
//!
//! Rows of half precision are quantised to bytes, and multiply the codes as integers: a few rows in `dots`, and many in
//! `panels`. For `f32`, and for codes that are 8-bit floats, a few lines at a time are decoded into the L1 cache for the
//! dense loops.

mod description;
mod dots;
mod few_rows;
mod fp8;
mod grid;
mod loops;
mod panels;
mod quantize;
mod tile;
mod unpack;

use std::ops::Range;
use std::slice;
use std::sync::OnceLock;

use ferrofuse_ir::{Block, DType, Encoding, Factor, Packing, Param, Result, Tensor, e8m0};

use crate::InstructionSet;
use crate::matvec::Rows;
use crate::memory::{Address, Scratch};
use crate::product::{Decode, Products};
use crate::simd::{MAX_LANES, with_vector};
use loops::Loops;
use quantize::QuantizedRow;
pub(crate) use unpack::Unpacked;

/// A packed matrix of a kernel. The lines of all its choices are numbered through.
pub(crate) struct Matrix {
    block: Block,
    /// The numbers in a line, and its bytes.
    length: usize,
    line_bytes: usize,
    data: Tensor,
    word_size: usize,
    /// The arrays of scales and biases, and the loops for their type.
    beside: Vec<(Tensor, &'static Products)>,
    products: &'static Products,
    /// The loops for `f32`, which move any words.
    words: &'static Products,
    loops: Loops,
    /// Turns unpacked codes into numbers.
    to_floats: unsafe fn(&Decode),
    /// The unpacked code that stands for 0.
    zero: f32,
}

/// A few rows, ready to multiply packed lines.
///
/// Each form is made when a matrix first wants it.
pub(crate) struct Input {
    rows: Vec<Address>,
    exact: OnceLock<Rows>,
    quantized: OnceLock<Vec<QuantizedRow>>,
}

/// Scratch memory for unpacked numbers. Its terms start as zeros.
pub(crate) struct Workspace {
    _scratch: Scratch,
    unpacked: Unpacked,
}

impl Workspace {
    fn new(codes: usize, terms: usize) -> Workspace {
        let terms = terms + MAX_LANES;
        let (_scratch, [codes, scales, biases]) = Scratch::with_parts([codes / size_of::<f32>(), terms, terms]);
        for part in [scales, biases] {
            // SAFETY: the part has this many words.
            unsafe { part.write_bytes(0, terms) };
        }
        Workspace { _scratch, unpacked: Unpacked { codes: codes.cast(), scales, biases } }
    }
}

impl Matrix {
    pub fn new(
        data: &Tensor,
        packing: &Packing,
        params: &[Param],
        products: &'static Products,
        set: InstructionSet,
    ) -> Result<Matrix> {
        let (block, word_size) = (Block::of(packing.format), packing.format.word().size());
        let line_bytes = data.layout.shape[data.layout.shape.len() - 1] * word_size;
        let beside = packing
            .scales_and_biases
            .iter()
            .map(|terms| (terms.clone(), Products::new(set, params[terms.param].dtype)));
        Ok(Matrix {
            block,
            length: line_bytes / block.bytes * block.values,
            line_bytes,
            data: data.clone(),
            word_size,
            beside: beside.collect(),
            products,
            words: Products::new(set, DType::F32),
            loops: Loops::new(packing.format, set).ok_or_else(|| packing.unsupported())?,
            to_floats: match block.codes.encoding {
                Encoding::E4M3 => with_vector!(set, V => fp8::decode::<V>),
                _ => products.decode,
            },
            zero: description::zero(block.codes) as f32,
        })
    }

    /// The numbers in a block.
    pub fn block_values(&self) -> usize {
        self.block.values
    }

    /// The bytes of a line, without the terms beside it.
    pub fn line_bytes(&self) -> usize {
        self.line_bytes
    }

    /// Whether rows are quantised to multiply this.
    pub fn quantizes(&self) -> bool {
        self.products.size < size_of::<f32>() && !matches!(self.block.codes.encoding, Encoding::E4M3)
    }

    /// The quantised rows that make one panel.
    pub fn panel_rows(&self) -> usize {
        self.loops.panel
    }

    /// Prepares rows for this matrix and others with lines as long as those. They must outlive the result.
    pub unsafe fn input(&self, rows: impl ExactSizeIterator<Item = Address>) -> Input {
        let input = Input { rows: rows.collect(), exact: OnceLock::new(), quantized: OnceLock::new() };
        // SAFETY: the caller's promise.
        unsafe {
            if self.quantizes() {
                self.quantized_rows(&input);
            } else {
                self.exact_rows(&input);
            }
        }
        input
    }

    unsafe fn quantized_rows<'a>(&self, input: &'a Input) -> &'a [QuantizedRow] {
        // SAFETY: the caller vouches for the rows.
        input.quantized.get_or_init(|| input.rows.iter().map(|&row| unsafe { QuantizedRow::new(self, row) }).collect())
    }

    /// The rows as `f32`.
    unsafe fn exact_rows<'a>(&self, input: &'a Input) -> &'a Rows {
        input.exact.get_or_init(|| {
            let (_scratch, [floats]) = Scratch::with_parts([self.length]);
            // SAFETY: the caller vouches for the rows. Each is copied before the next is widened.
            unsafe {
                let widened = input.rows.iter().map(|&row| {
                    (self.products.widen)(row, self.length, floats);
                    Address(floats.cast())
                });
                Rows::new(self.words, widened, self.length)
            }
        })
    }

    fn line(&self, params: &[Address], line: usize) -> Address {
        params[self.data.param].element(self.data.layout.offset, self.word_size).element(line as i64, self.line_bytes)
    }

    /// Room for the numbers of so many words.
    pub fn workspace(&self, words: usize) -> Workspace {
        let values = words * self.products.per_word;
        Workspace::new(values, values / self.block.group)
    }

    /// Unpacks whole blocks of a line.
    #[inline]
    unsafe fn unpack(&self, params: &[Address], line: usize, part: Range<usize>, to: Unpacked) {
        let Block { values, bytes, group, .. } = self.block;
        let start = self.line(params, line).element((part.start >> values.trailing_zeros()) as i64, bytes);
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            (self.loops.unpack)(start, part.len(), to);
            if let Some(factor) = self.line_factor(params, line) {
                let scales = slice::from_raw_parts_mut(to.scales, part.len() / group);
                scales.iter_mut().for_each(|scale| *scale *= factor);
            }
            self.read_beside(params, line, part, to);
        }
    }

    /// The factor of all of a line's scales, if the format has one.
    #[inline]
    unsafe fn line_factor(&self, params: &[Address], line: usize) -> Option<f32> {
        let (Factor::ExternalPerRow, [(factors, products)]) = (self.block.scale.factor, &self.beside[..]) else {
            return None;
        };
        let (factor, mut floats) = (factors.layout.offset + line as i64, [0.0; MAX_LANES]);
        // SAFETY: the caller vouches for the line, and there is room for a vector.
        unsafe { (products.widen)(params[factors.param].element(factor, products.size), 1, floats.as_mut_ptr()) };
        Some(floats[0])
    }

    /// Writes the terms of whole blocks of a line, or of it and the next ones, if each block's lie beside it.
    #[inline]
    unsafe fn read_beside(&self, params: &[Address], line: usize, part: Range<usize>, to: Unpacked) {
        let shift = self.block.group.trailing_zeros();
        for ((terms, products), to) in self.beside.iter().zip([to.scales, to.biases]) {
            let first = terms.layout.offset + ((line * self.length + part.start) >> shift) as i64;
            let (array, count) = (params[terms.param], part.len() >> shift);
            // SAFETY: the caller vouches for the part, and for room for it.
            unsafe {
                match self.block.scale.factor {
                    Factor::External => (products.widen)(array.element(first, products.size), count, to),
                    Factor::ExternalE8M0 => {
                        let (exponents, constant) =
                            (slice::from_raw_parts(array.at(first), count), self.block.scale.constant());
                        for (scale, &exponent) in slice::from_raw_parts_mut(to, count).iter_mut().zip(exponents) {
                            *scale = e8m0(exponent) * constant;
                        }
                    }
                    _ => {}
                }
            }
        }
    }

    /// Writes whole blocks of a line as the words of the dense loops. The workspace must have room for them.
    pub unsafe fn decode(
        &self,
        params: &[Address],
        line: usize,
        part: Range<usize>,
        through: &Workspace,
        to: *mut f32,
    ) {
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            if self.products.per_word == 1 {
                return self.decode_floats(params, line, part, through, to);
            }
            let (_scratch, [floats]) = Scratch::with_parts([part.len()]);
            self.decode_floats(params, line, part.clone(), through, floats);
            (self.products.narrow)(floats, part.len(), Address(to.cast()));
        }
    }

    /// The same as `f32`.
    unsafe fn decode_floats(
        &self,
        params: &[Address],
        line: usize,
        part: Range<usize>,
        through: &Workspace,
        to: *mut f32,
    ) {
        let decode =
            Decode { from: through.unpacked, values: part.len(), group: self.block.group, zero: self.zero, to };
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            self.unpack(params, line, part, through.unpacked);
            (self.to_floats)(&decode);
        }
    }

    /// Writes each row's products with some lines, rounded to elements, to the address that `out` gives for it.
    pub unsafe fn multiply(
        &self,
        params: &[Address],
        input: &Input,
        lines: Range<usize>,
        out: &dyn Fn(usize) -> Address,
    ) {
        let stride = lines.len().next_multiple_of(MAX_LANES);
        let rows = input.rows.len();
        let (_scratch, [sums]) = Scratch::with_parts([rows * stride]);
        // SAFETY: the caller vouches for the lines and the results, and the scratch memory has room.
        unsafe {
            if !self.quantizes() {
                self.exact_dots(params, self.exact_rows(input), lines.clone(), sums, stride);
            } else if let Encoding::Grid(..) = self.block.codes.encoding {
                self.grid_dots(params, self.quantized_rows(input), lines.clone(), sums, stride);
            } else {
                self.integer_dots(params, self.quantized_rows(input), lines.clone(), sums, stride);
            }
            (0..rows).for_each(|row| (self.products.narrow)(sums.add(row * stride), lines.len(), out(row)));
        }
    }
}
