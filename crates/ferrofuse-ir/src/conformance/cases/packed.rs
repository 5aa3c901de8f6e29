//! Products with packed weights.

use super::{Epilogue, MatvecShape, PRODUCT_TYPES, Prologue};
use crate::conformance::{Builder, Case, Fill, Rng};
use crate::{
    Anchor, Block, Capabilities, DType, Encoding, Factor, Format, Layout, Packing, Product, Scalar, Tensor, Term,
    Weight,
};

/// Each format, in each kind of product and each type.
pub fn packed(capabilities: &Capabilities) -> Vec<Case> {
    let (formats, mut cases) = (Vec::from_iter(Format::all()), Vec::new());
    let rows = |wanted: usize| wanted.min(capabilities.fused_rows.packed.max(1));
    let shape = |dtype, rows, depth, width, prologue, epilogue| MatvecShape {
        dtype,
        rows,
        depth,
        width,
        padding: 0,
        prologue,
        epilogue,
    };
    for (index, &format) in formats.iter().enumerate() {
        let (depth, half) = (odd_depth(format), PRODUCT_TYPES[1 + index % 2]);
        let shapes = [
            shape(DType::F32, rows(1 + index % 3), depth, 37, Prologue::None, Epilogue::GateUp),
            shape(DType::BF16, 1, 2304, 72, Prologue::Norm, Epilogue::Residual),
            shape(half, rows(2 + index % 7), depth, 35, Prologue::Gate, Epilogue::Plain),
        ];
        cases.extend(shapes.map(|shape| shape.packed_case(&[Some(format)])));
    }
    for (index, three) in formats.chunks(3).enumerate() {
        let mixed: Vec<Option<Format>> = (0..3).map(|at| three.get(at).copied()).collect();
        let qkv = shape(PRODUCT_TYPES[index % 3], rows(1 + index % 2), 512, 32, Prologue::Norm, Epilogue::Qkv(16));
        cases.push(qkv.packed_case(&mixed));
    }
    for &format in formats.iter().take(1) {
        cases.push(shape(DType::BF16, 1, 256, 40, Prologue::Norm, Epilogue::GateUp).packed_case(&[Some(format), None]));
    }
    for (index, &format) in formats.iter().enumerate() {
        let depth = odd_depth(format);
        let padded = Layout::strided(&[19, depth], &[depth as i64 + 3, 1], 1);
        cases.push(packed_matmul_case(DType::F32, format, &padded, 21, None));
        cases.push(packed_matmul_case(PRODUCT_TYPES[1 + index % 2], format, &padded, 33, None));
        cases.push(packed_matmul_case(DType::BF16, format, &Layout::contiguous(&[70, 512]), 72, None));
    }
    for (index, &format) in formats.iter().enumerate() {
        let depth = odd_depth(format);
        let shared = Layout::strided(&[2, 3, 1, depth], &[depth as i64, 0, 0, 1], 0);
        cases.push(packed_matmul_case(PRODUCT_TYPES[index % 3], format, &shared, 40, Some(4)));
        cases.push(packed_matmul_case(DType::BF16, format, &Layout::contiguous(&[4, 9, 256]), 19, Some(3)));
    }
    cases
}

/// An odd number of blocks.
fn odd_depth(format: Format) -> usize {
    format.block_values() * if format.block_values() < 128 { 9 } else { 3 }
}

/// The product of a random operand with a random matrix, or with one of `choices`. Some choices are out of range.
pub fn packed_matmul_case(dtype: DType, format: Format, lhs: &Layout, width: usize, choices: Option<usize>) -> Case {
    let b = Builder::default();
    let (batch, depth) = (&lhs.shape[..lhs.shape.len() - 2], lhs.shape[lhs.shape.len() - 1]);
    let rows: Vec<usize> = choices.into_iter().chain([width]).collect();
    let (matrix, packing) = b.packed(format, dtype, &rows, depth);
    let input = b.tensor(dtype, lhs.clone(), Fill::random());
    let routing = choices.map(|_| b.dense(DType::I32, batch, Fill::cycle([2.0, 0.0, -1.0, 1.0, 99.0, 2.0])));
    let weight = Weight { matrix, packing: Some(packing), result: b.output(dtype, lhs.size() / depth * width) };
    let op = Product::plain(input, routing, weight);
    b.finish(format!("{dtype} {:?} by {rows:?} of {format}", lhs.shape), Anchor::Product(Box::new(op)))
}

impl Builder {
    /// Random packed matrices `[rows.., depth]` that give results of about 1. They start one row into their parameters.
    ///
    /// Scales and biases have the type `dtype`, except that groups of 32 have `F16` ones.
    pub fn packed(&self, format: Format, dtype: DType, rows: &[usize], depth: usize) -> (Tensor, Packing) {
        let (block, bound) = (Block::of(format), 2.0 / (depth as f64).sqrt());
        let tensor = |dtype, row: usize, fill| {
            self.tensor(dtype, Layout { offset: row as i64, ..Layout::contiguous(&[rows, &[row]].concat()) }, fill)
        };
        let reach = |term: Term| term.constant().abs() * term.multiplier.map_or(1.0, |field| field.max_magnitude());
        let sized = |term: Term, size: f64| (term.factor, size / f64::from(reach(term)));
        let mut factors = vec![sized(block.scale, bound / f64::from(block.codes.max_magnitude()))];
        factors.extend(block.bias.map(|bias| sized(bias, bound / 2.0)));

        let outside = factors.iter().filter(|(factor, _)| factor.is_external());
        let (dtype, blocks) = (if block.group == 32 { DType::F16 } else { dtype }, depth / block.values);
        let array = |&(factor, size): &(Factor, f64)| match factor {
            Factor::ExternalE8M0 => {
                let exponents = move |len, rng: &mut Rng| (0..len).map(|_| random_e8m0(size, rng)).collect();
                tensor(DType::U8, blocks, Fill::with(move |param, rng| exponents(param.len, rng)))
            }
            _ => tensor(dtype, factor.per_row(blocks), Fill::uniform(-size, size)),
        };
        let scales_and_biases = outside.map(array).collect();
        let fill = Fill::with(move |param, rng| {
            (0..param.len / format.block_words()).flat_map(|_| random_block(format, &factors, rng)).collect()
        });
        (tensor(format.word(), blocks * format.block_words(), fill), Packing { format, scales_and_biases })
    }
}

/// Random words, but for the floats among them: each factor is within its size, and no code is NaN.
fn random_block(format: Format, factors: &[(Factor, f64)], rng: &mut Rng) -> Vec<Scalar> {
    let (block, word) = (Block::of(format), format.word());
    let mut bytes: Vec<u8> = (0..block.bytes).map(|_| rng.scalar(DType::U8).bits() as u8).collect();
    if block.codes.encoding == Encoding::E4M3 {
        bytes.iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|code| *code -= 1);
    }
    for &(factor, size) in factors {
        let half = Scalar::from_f64(DType::F16, rng.uniform(-size, size)).bits() as u16;
        match factor {
            Factor::Half(at) => bytes[at..at + 2].copy_from_slice(&half.to_le_bytes()),
            Factor::SplitHalf(pieces) => {
                for bit in 0..16 {
                    let at = pieces.position(bit / pieces.width) + bit % pieces.width;
                    bytes[at / 8] = bytes[at / 8] & !(1 << (at % 8)) | ((half >> bit & 1) as u8) << (at % 8);
                }
            }
            Factor::E8M0(at) => bytes[at] = random_e8m0(size, rng).bits() as u8,
            Factor::External | Factor::ExternalE8M0 | Factor::ExternalPerRow => {}
        }
    }
    let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    bytes.chunks(word.size()).map(|bytes| Scalar::from_bits(word, bits(bytes))).collect()
}

/// One of the three largest powers of two within a size.
fn random_e8m0(size: f64, rng: &mut Rng) -> Scalar {
    Scalar::from_f64(DType::U8, 127.0 + size.log2().floor() - rng.uniform(0.0, 3.0).floor())
}
