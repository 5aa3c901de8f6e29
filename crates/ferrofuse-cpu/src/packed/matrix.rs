//! A packed weight matrix, and the unpacking of its lines.

use std::ops::Range;
use std::slice;

use ferrofuse_ir::{Block, DType, Encoding, Factor, Packing, Param, Result, Tensor, e8m0};

use super::dequantize::{Dequantize, dequantizer};
use super::description;
use super::loops::PackedLoops;
use super::quantize::QuantizedRow;
use super::unpack::{PackedLine, Unpacked};
use crate::dense::DenseLoops;
use crate::memory::{Address, Scratch};
use crate::simd::{InstructionSet, MAX_LANES};

/// A packed matrix of a kernel. With experts, the lines of all of them are numbered consecutively.
pub(crate) struct Matrix {
    pub(super) block: Block,
    /// The values in a line, and its bytes.
    pub(super) length: usize,
    line_bytes: usize,
    data: Tensor,
    word_size: usize,
    /// The external arrays of scales and biases, and the loops for their type.
    external_terms: Vec<(Tensor, &'static DenseLoops)>,
    pub(super) dense: &'static DenseLoops,
    /// The loops for `f32`, which move any words.
    pub(super) words: &'static DenseLoops,
    pub(super) loops: PackedLoops,
    /// Turns unpacked codes into `f32`.
    to_floats: unsafe fn(&Dequantize),
    /// The unpacked code that stands for 0.
    pub(super) zero: f32,
}

/// Scratch memory for [`Unpacked`] values. Its scales and biases start as zeros.
pub(crate) struct Workspace {
    _scratch: Scratch,
    pub(super) unpacked: Unpacked,
}

impl Workspace {
    pub(super) fn new(codes: usize, terms: usize) -> Workspace {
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
        dense: &'static DenseLoops,
        set: InstructionSet,
    ) -> Result<Matrix> {
        let (block, word_size) = (Block::of(packing.format), packing.format.word().size());
        let line_bytes = data.layout.shape[data.layout.shape.len() - 1] * word_size;
        let external_terms = packing
            .scales_and_biases
            .iter()
            .map(|terms| (terms.clone(), DenseLoops::new(set, params[terms.param].dtype)));
        Ok(Matrix {
            block,
            length: line_bytes / block.bytes * block.values,
            line_bytes,
            data: data.clone(),
            word_size,
            external_terms: external_terms.collect(),
            dense,
            words: DenseLoops::new(set, DType::F32),
            loops: PackedLoops::new(packing.format, set).ok_or_else(|| packing.unsupported())?,
            to_floats: dequantizer(block.codes.encoding, set),
            zero: description::zero(block.codes) as f32,
        })
    }

    /// The values in a block.
    pub fn block_values(&self) -> usize {
        self.block.values
    }

    /// The bytes of a line, without any scales and biases in external arrays.
    pub fn line_bytes(&self) -> usize {
        self.line_bytes
    }

    /// Whether rows are quantised to multiply this.
    pub fn quantizes(&self) -> bool {
        self.dense.size < size_of::<f32>() && !matches!(self.block.codes.encoding, Encoding::E4M3)
    }

    /// The quantised rows that make one panel.
    pub fn panel_rows(&self) -> usize {
        self.loops.panel
    }

    /// Each row must be as long as a line.
    pub(super) unsafe fn quantize_rows(&self, rows: &[Address]) -> Vec<QuantizedRow> {
        // SAFETY: the caller's promise.
        rows.iter()
            .map(|&row| unsafe { QuantizedRow::new(row, self.length, self.dense, self.loops.quantize) })
            .collect()
    }

    pub(super) fn line(&self, params: &[Address], line: usize) -> Address {
        params[self.data.param].element(self.data.layout.offset, self.word_size).element(line as i64, self.line_bytes)
    }

    /// Room to unpack the values of `words` words.
    pub fn workspace(&self, words: usize) -> Workspace {
        let values = words * self.dense.per_word;
        Workspace::new(values, values / self.block.group)
    }

    /// Unpacks whole blocks of a line.
    pub(super) unsafe fn unpack(&self, params: &[Address], line: usize, part: Range<usize>, to: Unpacked) {
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            self.unpack_blocks(params, line, part.clone(), to);
            if let Some(factor) = self.line_factor(params, line) {
                for scale in slice::from_raw_parts_mut(to.scales, part.len() / self.block.group) {
                    *scale *= factor;
                }
            }
        }
    }

    /// Unpacks whole blocks from a line on, which may reach into the next lines. It leaves out [`Matrix::line_factor`].
    #[inline]
    pub(super) unsafe fn unpack_blocks(&self, params: &[Address], line: usize, part: Range<usize>, to: Unpacked) {
        let Block { values, bytes, .. } = self.block;
        let blocks = self.line(params, line).element((part.start >> values.trailing_zeros()) as i64, bytes).0;
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            (self.loops.unpack_codes)(blocks, part.len(), to.codes);
            match self.loops.unpack_scales {
                Some(unpack) => unpack(&[PackedLine { blocks, scales: to.scales, biases: to.biases }], part.len()),
                None => self.read_external_terms(params, line, part, to),
            }
        }
    }

    /// The factor of all of a line's scales, if the format has one.
    #[inline]
    pub(super) unsafe fn line_factor(&self, params: &[Address], line: usize) -> Option<f32> {
        let (Factor::ExternalPerRow, [(factors, dense)]) = (self.block.scale.factor, &self.external_terms[..]) else {
            return None;
        };
        let (factor, mut floats) = (factors.layout.offset + line as i64, [0.0; MAX_LANES]);
        // SAFETY: the caller vouches for the line, and there is room for a vector.
        unsafe { (dense.widen)(params[factors.param].element(factor, dense.size), 1, floats.as_mut_ptr()) };
        Some(floats[0])
    }

    /// Reads the scales and biases of whole blocks from a line on, if the format has them in external arrays.
    pub(super) unsafe fn read_external_terms(&self, params: &[Address], line: usize, part: Range<usize>, to: Unpacked) {
        let shift = self.block.group.trailing_zeros();
        for ((terms, dense), to) in self.external_terms.iter().zip([to.scales, to.biases]) {
            let first = terms.layout.offset + ((line * self.length + part.start) >> shift) as i64;
            let (array, count) = (params[terms.param], part.len() >> shift);
            // SAFETY: the caller vouches for the part, and for room for it.
            unsafe {
                match self.block.scale.factor {
                    Factor::External => (dense.widen)(array.element(first, dense.size), count, to),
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
    pub unsafe fn dequantize(
        &self,
        params: &[Address],
        line: usize,
        part: Range<usize>,
        through: &Workspace,
        to: *mut f32,
    ) {
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            if self.dense.per_word == 1 {
                return self.dequantize_floats(params, line, part, through, to);
            }
            let (_scratch, [floats]) = Scratch::with_parts([part.len()]);
            self.dequantize_floats(params, line, part.clone(), through, floats);
            (self.dense.narrow)(floats, part.len(), Address(to.cast()));
        }
    }

    /// The same as `f32`.
    pub(super) unsafe fn dequantize_floats(
        &self,
        params: &[Address],
        line: usize,
        part: Range<usize>,
        through: &Workspace,
        to: *mut f32,
    ) {
        let args =
            Dequantize { from: through.unpacked, values: part.len(), group: self.block.group, zero: self.zero, to };
        // SAFETY: the caller vouches for the part, and for room for it.
        unsafe {
            self.unpack(params, line, part, through.unpacked);
            (self.to_floats)(&args);
        }
    }
}
