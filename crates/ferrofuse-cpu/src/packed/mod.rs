//! Products with packed weights.
//!
//! Rows of half precision are quantised to bytes, and multiply the codes as integers: a few rows in `dots`, and many in
//! `panels`. For `f32`, a few lines at a time are decoded into the L1 cache for the dense loops.

mod description;
mod dots;
mod loops;
mod panels;
mod quantize;
mod tile;
mod unpack;

use std::ops::Range;

use ferrofuse_ir::{Block, DType, Format, Packing, Param, Result, Tensor};

use crate::InstructionSet;
use crate::matvec::Rows;
use crate::memory::{Address, Scratch};
use crate::product::{Decode, Products};
use crate::simd::{MAX_LANES, STREAMS};
use dots::Dots;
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
    Format::all().filter(|&format| Loops::new(format, InstructionSet::Scalar).is_some())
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
            words: Products::new(set, DType::F32),
            loops: Loops::new(packing.format, set).ok_or_else(|| packing.unsupported())?,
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
        self.products.size < size_of::<f32>()
    }

    /// The quantised rows that make one panel.
    pub fn panel_rows(&self) -> usize {
        self.loops.panel
    }

    fn zero(&self) -> f32 {
        description::zero(self.block.codes) as f32
    }

    /// Prepares rows, each of which must be as long as a line, for this matrix and others like it.
    pub unsafe fn input(&self, rows: impl ExactSizeIterator<Item = Address>) -> Input {
        // SAFETY: the caller's promise.
        unsafe {
            match self.quantizes() {
                false => Input::Exact(Rows::new(self.products, rows, self.length)),
                true => Input::Quantized(rows.map(|row| QuantizedRow::new(self, row)).collect()),
            }
        }
    }

    fn line(&self, params: &[Address], line: usize) -> Address {
        params[self.data.param].element(self.data.layout.offset, self.word_size).element(line as i64, self.line_bytes)
    }

    /// Room for so many numbers.
    pub fn workspace(&self, values: usize) -> Workspace {
        Workspace::new(values, values / self.block.group)
    }

    /// Unpacks whole blocks of a line, or of it and the next ones.
    #[inline]
    unsafe fn unpack(&self, params: &[Address], line: usize, part: Range<usize>, to: Unpacked) {
        let Block { values, bytes, .. } = self.block;
        let start = self.line(params, line).element((part.start >> values.trailing_zeros()) as i64, bytes);
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            (self.loops.unpack)(start, part.len(), to);
            self.read_beside(params, line, part, to);
        }
    }

    /// Writes the terms of such blocks, if those lie beside them.
    #[inline]
    unsafe fn read_beside(&self, params: &[Address], line: usize, part: Range<usize>, to: Unpacked) {
        let shift = self.block.group.trailing_zeros();
        for ((terms, products), to) in self.beside.iter().zip([to.scales, to.biases]) {
            let first = terms.layout.offset + ((line * self.length + part.start) >> shift) as i64;
            // SAFETY: the caller vouches for the part, and for room for it.
            unsafe { (products.widen)(params[terms.param].element(first, products.size), part.len() >> shift, to) };
        }
    }

    /// Writes whole blocks of a line, or of it and the next ones, as `f32`. The workspace must have room for them.
    pub unsafe fn decode(
        &self,
        params: &[Address],
        line: usize,
        part: Range<usize>,
        through: &Workspace,
        to: *mut f32,
    ) {
        let (from, zero) = (through.unpacked, self.zero());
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
        let stride = lines.len().next_multiple_of(MAX_LANES);
        let rows = match input {
            Input::Exact(rows) => rows.count,
            Input::Quantized(rows) => rows.len(),
        };
        let (_scratch, [sums]) = Scratch::with_parts([rows * stride]);
        // SAFETY: the caller vouches for the lines and the results, and the scratch memory has room.
        unsafe {
            match input {
                Input::Exact(rows) => self.exact_dots(params, rows, lines.clone(), sums, stride),
                Input::Quantized(rows) => self.integer_dots(params, rows, lines.clone(), sums, stride),
            }
            (0..rows).for_each(|row| (self.products.narrow)(sums.add(row * stride), lines.len(), out(row)));
        }
    }

    unsafe fn exact_dots(&self, params: &[Address], rows: &Rows, lines: Range<usize>, sums: *mut f32, stride: usize) {
        let (length, workspace) = (self.length, self.workspace(STREAMS * self.length));
        let (_scratch, [decoded]) = Scratch::with_parts([STREAMS * length]);
        for first in lines.clone().step_by(STREAMS) {
            let count = STREAMS.min(lines.end - first);
            // SAFETY: the caller vouches for the lines and the sums, and the scratch memory has room.
            unsafe {
                self.decode(params, first, 0..count * length, &workspace, decoded);
                rows.dots(Address(decoded.cast()), length as i64, count, sums.add(first - lines.start), stride);
            }
        }
    }

    unsafe fn integer_dots(
        &self,
        params: &[Address],
        rows: &[QuantizedRow],
        lines: Range<usize>,
        sums: *mut f32,
        sums_stride: usize,
    ) {
        let (length, group, matrix) = (self.length, self.block.group, self.line(params, lines.start));
        let (groups, side_by_side) = (length / group, STREAMS * dots::terms_stride(length / group));
        let workspace = Workspace::new(0, if self.beside.is_empty() { side_by_side } else { lines.len() * groups });
        let (terms, (_scratch, [spare])) = (workspace.unpacked, Scratch::with_parts([side_by_side + MAX_LANES]));
        // SAFETY: the caller vouches for the lines and the sums, and the workspace has room for their terms.
        unsafe {
            self.read_beside(params, lines.start, 0..lines.len() * length, terms);
            (self.loops.dots)(Dots {
                rows,
                matrix,
                lines: lines.len(),
                length,
                group,
                terms,
                spare,
                sums,
                sums_stride,
            });
        }
    }
}
