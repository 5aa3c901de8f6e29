//! Products with packed weights.
//!
//! A few lines at a time are unpacked into the L1 cache, in one form for all formats. From there, a few rows of half
//! precision multiply the codes as bytes. For `f32`, and for many rows, the lines are decoded for the dense loops.

mod dots;
mod quantize;
mod unpack;

use std::ops::Range;

use ferrofuse_ir::{Block, Format, Packing, Param, Result, Tensor};

use crate::InstructionSet;
use crate::matvec::Rows;
use crate::memory::{Address, Scratch};
use crate::product::{Decode, Products};
use crate::simd::MAX_LANES;
use crate::simd::bytes::UNIT;
use dots::{Dot, LINES, Lines};
use quantize::QuantizedRow;
use unpack::Unpack;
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
    set: InstructionSet,
    unpack: Unpack,
    dot: Dot,
}

/// A few rows, ready to multiply packed lines.
pub(crate) enum Input {
    Exact(Rows),
    Quantized(Vec<QuantizedRow>),
}

/// Scratch memory for unpacked numbers. Its terms start as zeros.
pub(crate) struct Workspace {
    _scratch: Scratch,
    unpacked: Unpacked,
}

/// The formats that have kernels.
pub(crate) fn formats() -> impl Iterator<Item = Format> {
    Format::all().filter(|&format| unpacker(format, InstructionSet::Scalar).is_some())
}

fn unpacker(format: Format, set: InstructionSet) -> Option<Unpack> {
    match set {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 | InstructionSet::Avx512 => unpack::unpacker::<std::arch::x86_64::__m256i>(format),
        _ => unpack::unpacker::<[u8; UNIT]>(format),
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
        let (block, word_size) = (packing.format.block(), packing.format.word().size());
        let line_bytes = data.layout.shape[data.layout.shape.len() - 1] * word_size;
        let beside = packing.beside.iter().map(|terms| (terms.clone(), Products::new(set, params[terms.param].dtype)));
        Ok(Matrix {
            block,
            length: line_bytes / block.bytes * block.values,
            line_bytes,
            data: data.clone(),
            word_size,
            beside: beside.collect(),
            products,
            set,
            unpack: unpacker(packing.format, set).ok_or_else(|| packing.unsupported())?,
            dot: dots::choose(set, block.codes.width() == 8 || unpack::zero(block.codes) == 128),
        })
    }

    /// The numbers in a block.
    pub fn block_values(&self) -> usize {
        self.block.values
    }

    /// Prepares rows, each of which must be as long as a line, for this matrix and others like it.
    pub unsafe fn input(&self, rows: impl ExactSizeIterator<Item = Address>) -> Input {
        let Matrix { products, set, length, .. } = *self;
        // SAFETY: the caller's promise.
        unsafe {
            match products.size {
                4 => Input::Exact(Rows::new(products, rows, length)),
                _ => Input::Quantized(rows.map(|row| QuantizedRow::new(products, set, row, length)).collect()),
            }
        }
    }

    fn line(&self, params: &[Address], line: usize) -> Address {
        params[self.data.param].element(self.data.layout.offset, self.word_size).element(line as i64, self.line_bytes)
    }

    /// Room for so many numbers.
    pub fn workspace(&self, values: usize) -> Workspace {
        let terms = values / self.block.group + MAX_LANES;
        let (_scratch, [codes, scales, biases]) =
            Scratch::with_parts([values / size_of::<f32>() + MAX_LANES, terms, terms]);
        for part in [scales, biases] {
            // SAFETY: the part has this many words.
            unsafe { part.write_bytes(0, terms) };
        }
        Workspace { _scratch, unpacked: Unpacked { codes: codes.cast(), scales, biases } }
    }

    /// Unpacks whole blocks of a line, or of it and the next ones.
    #[inline]
    unsafe fn unpack(&self, params: &[Address], line: usize, part: Range<usize>, to: Unpacked) {
        let Block { values, bytes, group, .. } = self.block;
        let start = self.line(params, line).element((part.start >> values.trailing_zeros()) as i64, bytes);
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            (self.unpack)(start, part.len(), to);
            for ((terms, products), to) in self.beside.iter().zip([to.scales, to.biases]) {
                let first = terms.layout.offset + ((line * self.length + part.start) >> group.trailing_zeros()) as i64;
                (products.widen)(
                    params[terms.param].element(first, products.size),
                    part.len() >> group.trailing_zeros(),
                    to,
                );
            }
        }
    }

    /// Writes the words of whole blocks of a line, or of it and the next ones. The workspace must have room for them.
    pub unsafe fn decode(
        &self,
        params: &[Address],
        line: usize,
        part: Range<usize>,
        through: &Workspace,
        to: *mut f32,
    ) {
        let (from, zero) = (through.unpacked, unpack::zero(self.block.codes) as f32);
        let decode = Decode { from, values: part.len(), group: self.block.group, zero, to };
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            self.unpack(params, line, part, from);
            (self.products.decode)(&decode);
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
        let (length, stride) = (self.length, lines.len().next_multiple_of(MAX_LANES));
        let (rows, decoded) = match input {
            Input::Exact(rows) => (rows.count, LINES * length),
            Input::Quantized(rows) => (rows.len(), 0),
        };
        let workspace = self.workspace(LINES * length);
        let (_scratch, [sums, decoded]) = Scratch::with_parts([rows * stride, decoded]);
        let zero = unpack::zero(self.block.codes) as f32;

        // SAFETY: the caller vouches for the lines and the results, and the scratch memory has room.
        unsafe {
            for first in lines.clone().step_by(LINES) {
                let (count, sums) = (LINES.min(lines.end - first), sums.add(first - lines.start));
                match input {
                    Input::Exact(rows) => {
                        self.decode(params, first, 0..count * length, &workspace, decoded);
                        rows.dots(Address(decoded.cast()), length as i64, count, sums, stride);
                    }
                    Input::Quantized(rows) => {
                        self.unpack(params, first, 0..count * length, workspace.unpacked);
                        let upcoming = self.line(params, first + LINES).0.wrapping_add(unpack::AHEAD);
                        let unpacked =
                            Lines { unpacked: workspace.unpacked, length, group: self.block.group, zero, upcoming };
                        for (number, row) in rows.iter().enumerate() {
                            *sums.add(number * stride).cast() = (self.dot)(&unpacked, row);
                        }
                    }
                }
            }
            (0..rows).for_each(|row| (self.products.narrow)(sums.add(row * stride), lines.len(), out(row)));
        }
    }
}
