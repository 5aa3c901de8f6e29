//! Writes the decoder of a format from its description, and plans a [`PackedMatmul`].

use ferrofuse_ir::{Bits, Block, Factor, Field, Format, Meaning, PackedMatmul, Packing, Param, Tensor, Term};

use super::{body, matmul};
use crate::plan::{Arg, Dispatch, Place, Plan, defines};

/// The templates that a decoder is made of. They need `T`, and come before `Format<0>`, `Format<1>` and so on.
pub const FORMATS: &str = concat!(include_str!("formats.cu"), "template <int NUMBER> struct Format;\n");

/// The numbers that a thread decodes together.
pub const RUN: usize = 16;

/// The formats that the templates can decode.
pub fn formats() -> impl Iterator<Item = Format> {
    Format::all().filter(|format| {
        let Block { codes, scale, .. } = format.block();
        let integer_codes = matches!(codes.meaning, Meaning::ZeroPoint(_) | Meaning::Signed | Meaning::Codebook(_));
        integer_codes && matches!(scale.factor, Factor::Half(_) | Factor::Beside)
    })
}

/// The type that decodes the rows of a matrix.
pub fn decoder(matrix: &Tensor, packing: Option<&Packing>, params: &[Param]) -> String {
    let Some(packing) = packing else { return format!("Dense<{}>", alignment(matrix, params)) };
    let block = packing.format.block();
    let beside = packing.beside.first().map(|tensor| params[tensor.param].dtype);
    let term = |term: Option<Term>, which: usize| {
        let Some(Term { factor, multiplier, negated, .. }) = term else { return "Always<0>".to_owned() };
        let factor = match (factor, beside) {
            (Factor::Half(byte), _) => format!("InBlock<{byte}>"),
            (_, dtype) => format!("Beside<{}, {which}>", dtype.map_or("f32", |dtype| dtype.name())),
        };
        let multiplier = multiplier.map_or("Always<1>".into(), |each| field(each, &block));
        format!("Term<{factor}, {multiplier}, {}>", if negated { -1 } else { 1 })
    };
    let Block { values, bytes, group, .. } = block;
    let (codes, scale, bias) = (field(block.codes, &block), term(Some(block.scale), 0), term(block.bias, 1));
    let (beside, together) = (beside.map_or(0, |dtype| dtype.size()), rows_together(packing));
    format!("Packed<{values}, {bytes}, {group}, {codes}, {scale}, {bias}, {beside}, {together}>")
}

/// The rows of a matrix whose runs fit in a thread's registers side by side.
fn rows_together(packing: &Packing) -> usize {
    if packing.format.block().codes.low.runs[2].stride <= 4 { 8 } else { 4 }
}

/// Makes a decoder known by a number.
pub fn definition(number: usize, decoder: &str) -> String {
    format!("template <> struct Format<{number}> : {decoder} {{}};\n")
}

fn field(field: Field, block: &Block) -> String {
    let meaning = match field.meaning {
        Meaning::ZeroPoint(zero) => format!("Less<{zero}>"),
        Meaning::Signed => format!("Signed<{}>", field.width()),
        Meaning::Codebook(book) => {
            let word = |four: &[i8; 4]| format!("{:#x}", u32::from_le_bytes(four.map(|entry| entry as u8 ^ 0x80)));
            format!("Book<{}>", book.as_chunks().0.iter().map(word).collect::<Vec<_>>().join(", "))
        }
        other => unreachable!("no format in `formats` has {other:?}"),
    };
    let high = field.high.map_or("NoBits".into(), |high| bits(high, block));
    format!("Field<{}, {high}, {meaning}>", bits(field.low, block))
}

fn bits(bits: Bits, block: &Block) -> String {
    let Bits { width, start, runs: [outer, middle, inner] } = bits;
    let starts = (0..bits.count()).step_by(RUN).map(|index| bits.position(index) / 8);
    let alignment = 1 << starts.fold(block.bytes | 16 | (RUN * inner.stride / 8), |all, at| all | at).trailing_zeros();
    let loops = format!("{}, {}, {}, {}, {}", outer.stride, middle.count, middle.stride, inner.count, inner.stride);
    format!("Bits<{width}, {start}, {loops}, {alignment}>")
}

/// The bytes, up to 16, that every row of a tensor is aligned to.
fn alignment(tensor: &Tensor, params: &[Param]) -> usize {
    let steps = tensor.layout.axes().rev().skip(1).filter(|&(size, _)| size > 1).map(|(_, stride)| stride);
    let elements = steps.fold(tensor.layout.offset, |all, stride| all | stride);
    1 << ((elements * params[tensor.param].dtype.size() as i64) | 16).trailing_zeros()
}

pub fn plan(op: &PackedMatmul, params: &[Param]) -> Plan {
    let ([_, _, width], dtype) = (op.sizes(), params[op.out].dtype);
    let (product, batch_axes) = matmul::describe_packed(op, dtype);
    let tensors = [Some(&op.matrix), op.packing.beside.first(), op.packing.beside.get(1)];
    let start = |tensor: &Tensor| Arg::from(Place::of(tensor, params[tensor.param].dtype));
    let step =
        |tensor: &Tensor| tensor.layout.shape.last().map_or(0, |words| words * params[tensor.param].dtype.size());
    let starts = tensors.map(|tensor| tensor.map_or(Arg::NULL, start));
    let steps = tensors[..2].iter().map(|tensor| Arg::int(tensor.map_or(0, step)));

    let columns = 8 * rows_together(&op.packing);
    let constants = defines(&[("BATCH_AXES", &batch_axes), ("INPUT_ALIGNMENT", &alignment(&op.lhs, params))]);
    let format = definition(0, &decoder(&op.matrix, Some(&op.packing), params));
    let element = format!("typedef {dtype} T;\n");
    let parts = [body::SUPPORT, &constants, &element, matmul::PRODUCT, FORMATS, &format, include_str!("matmul.cu")];
    let mut plan = Plan::default();
    plan.dispatch(Dispatch {
        source: parts.concat(),
        entry: "multiply_packed",
        grid: [(params[op.out].len / width) * width.div_ceil(columns), 1, 1],
        threads: 256,
        shared_bytes: 0,
        args: vec![product, Arg::Struct(starts.into_iter().chain(steps).collect())],
    });
    plan
}
