//! Quantised weights: matrices that stay packed in memory, and the ops that use them.

mod decode;
mod encode;
mod product;

use std::hash::{Hash, Hasher};

pub use ferrofuse_ir::Format;
use ferrofuse_ir::{Block, Dims, Factor};

pub(crate) use self::product::multiply;
use crate::error::ensure;
use crate::ops::{example, is_tuned};
use crate::{Array, Arrays, DType, Result, Tree};

/// An array of floats `[.., depth]` whose rows are packed in a [`Format`].
///
/// It is a [`Tree`] of the packed words, and then of any scales and biases that the format stores in separate arrays. These all
/// have the leading axes of the whole, so [`Tree::map_arrays`] can slice, reorder or move rows. Like an array, it
/// carries an error rather than returning one.
#[doc = example!(
    "let weight = Array::ones(&[8, 64], DType::F32).quantize(4, 32);",
    "assert_eq!(weight.nbytes(), 8 * (32 + 2 * 2 * 4));",
    "let y = Array::ones(&[64], DType::F32).quantized_matmul(&weight);",
    "assert_eq!(y.to_vec::<f32>()?, [64.0; 8]);",
)]
#[derive(Clone, Debug)]
#[must_use]
pub struct Quantized {
    format: Format,
    dtype: DType,
    /// The words, and then any separate scales and biases.
    parts: Vec<Array>,
}

impl Quantized {
    /// Rows of GGUF's blocks, as `u8 [.., bytes]`. They decode to `f32`. In NVFP4, each row's scale is 1.
    pub fn from_blocks(bytes: Array, format: Format) -> Quantized {
        if format == Format::NVFP4 {
            let rows = &bytes.shape()[..bytes.ndim().saturating_sub(1)];
            let ones =
                Array::op("from_blocks", &[&bytes], || Ok(Array::ones([rows, &[1]].concat(), DType::F32).copy()));
            return Quantized::from_scaled(bytes, ones, format);
        }
        Quantized { format, dtype: DType::F32, parts: vec![bytes] }
    }

    /// Packed words with a separate array of scales. They decode to `f32`.
    ///
    /// | format | words | scales |
    /// | --- | --- | --- |
    /// | `Mxfp4Planar` | `u32 [.., depth / 8]` | `u8 [.., depth / 32]` |
    /// | `Mxfp8` | `u32 [.., depth / 4]` | `u8 [.., depth / 32]` |
    /// | `Fp8` | `u8 [.., depth]` | floats `[.., depth / group]` |
    /// | `NVFP4` | GGUF's blocks, `u8 [.., depth / 64 · 36]` | floats `[.., 1]` |
    #[doc = example!(
        "let (one, three) = (Array::full(&[32], 0x38u8), Array::from([3.0f32]));",
        "let packed = Quantized::from_scaled(one, three, Format::Fp8 { group: 32 });",
        "assert_eq!(packed.dequantize().to_vec::<f32>()?, [3.0; 32]);",
    )]
    pub fn from_scaled(words: Array, scales: Array, format: Format) -> Quantized {
        Quantized { format, dtype: DType::F32, parts: vec![words, scales] }
    }

    /// What MLX stores: `u32 [.., depth · bits / 32]`, with scales and biases `[.., depth / group]`. They decode to
    /// the type of the scales.
    pub fn from_affine(words: Array, scales: Array, biases: Array, bits: usize, group: usize) -> Quantized {
        Quantized { format: Format::Affine { bits, group }, dtype: scales.dtype(), parts: vec![words, scales, biases] }
    }

    /// How the rows are packed.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The float type that the values decode to.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The same packed data, decoding to another float type.
    pub fn astype(&self, dtype: DType) -> Quantized {
        Quantized { dtype, ..self.clone() }
    }

    /// The shape of the decoded array. A failed one has none.
    pub fn shape(&self) -> Vec<usize> {
        self.checked_shape().map_or_else(|_| Vec::new(), |shape| shape.to_vec())
    }

    /// The bytes of the packed data.
    pub fn nbytes(&self) -> usize {
        self.parts.iter().map(Array::nbytes).sum()
    }

    /// The error that a part carries, or the mismatch between the parts and the format. This computes nothing.
    pub fn check(&self) -> Result<()> {
        self.checked_shape().map(drop)
    }

    /// The dequantised values. They are decoded in `f32` and then rounded, inside the kernel that uses them where that pays.
    #[doc = example!(
        "let x = (Array::arange(32) % 16).astype(DType::F32);",
        "assert_eq!(x.quantize(4, 32).dequantize().to_vec::<f32>()?, x.to_vec::<f32>()?);",
    )]
    #[track_caller]
    pub fn dequantize(&self) -> Array {
        Array::op("dequantize", &self.arrays(), || self.decode(None)?.cast(self.dtype))
    }

    /// `dequantize().take(indices, 0)`, which decodes only what is taken: an embedding lookup.
    #[doc = example!(
        "let table = Array::arange(3).astype(DType::F32).reshape(&[3, 1]).broadcast_to(&[3, 32]).quantize(8, 32);",
        "assert_eq!(table.take(&Array::from([2])).to_vec::<f32>()?, [2.0; 32]);",
    )]
    #[track_caller]
    pub fn take(&self, indices: &Array) -> Array {
        Array::op("take", &[&self.arrays()[..], &[indices]].concat(), || {
            ensure!(self.checked_shape()?.len() > 1, Shape, "the packed axis cannot be taken from");
            self.decode(Some(indices))?.cast(self.dtype)
        })
    }

    /// The parts of a primitive's inputs, which decode to `dtype`.
    pub(crate) fn from_parts(format: Format, dtype: DType, parts: Vec<Array>) -> Quantized {
        Quantized { format, dtype, parts }
    }

    fn checked_shape(&self) -> Result<Dims> {
        self.parts.iter().try_for_each(Array::check)?;
        let (format, words, external) = (self.format, &self.parts[0], &self.parts[1..]);
        check_format(format)?;
        let constructor = ["from_blocks", "from_scaled", "from_affine"][format.external_arrays()];
        ensure!(external.len() == format.external_arrays(), Value, "{format} has other parts: use `{constructor}`");
        ensure!(
            words.dtype() == format.word(),
            DType,
            "{format} is packed in {}, not {}",
            format.word(),
            words.dtype()
        );
        ensure!(self.dtype.is_float(), DType, "packed numbers decode to a float type, not to {}", self.dtype);
        let (length, block_words) = (words.dim(-1), format.block_words());
        let whole = words.ndim() > 0 && length.is_multiple_of(block_words);
        ensure!(
            whole,
            Shape,
            "a row of {length} words is no whole number of blocks of {format}, which have {block_words}"
        );

        let with_last = |size: usize| words.shape()[..words.ndim() - 1].iter().copied().chain([size]).collect::<Dims>();
        for (part, factor) in external.iter().zip(Block::of(format).external_factors()) {
            let (shape, wanted) = (part.shape(), with_last(factor.per_row(length / block_words)));
            ensure!(*shape == *wanted, Shape, "scales and biases of {format} must be {wanted:?}, not {shape:?}");
            if factor == Factor::ExternalE8M0 {
                ensure!(part.dtype() == DType::U8, DType, "the scales of {format} must be u8, not {}", part.dtype());
            } else {
                let same = part.dtype() == external[0].dtype() && is_tuned(part.dtype());
                ensure!(same, DType, "scales and biases must both be f32, bf16 or f16");
            }
        }
        Ok(with_last(length / block_words * format.block_values()))
    }
}

fn check_format(format: Format) -> Result<()> {
    let bits = if format.is_affine() { "bits are 2, 3, 4, 5, 6 or 8, and " } else { "" };
    ensure!(format.exists(), Value, "{format} is no format: {bits}groups are 32, 64 or 128");
    Ok(())
}

impl Arrays for Quantized {
    fn visit<'a>(&'a self, f: &mut dyn FnMut(&'a Array)) {
        self.parts.visit(f);
    }

    fn structure(&self, mut state: &mut dyn Hasher) {
        (self.format, self.dtype).hash(&mut state);
    }
}

impl Tree for Quantized {
    fn visit_mut(&mut self, f: &mut dyn FnMut(&mut Array)) {
        self.parts.visit_mut(f);
    }
}
