//! Decoders of packed weights, generated from each format's description.

use ferrofuse_ir::{Bits, Factor, Field, Meaning, Packing, Tensor, Term};

use super::matvec::matrix_row;
use crate::shader::{Shader, Use, fill};

/// Declares `NAME(column, at, valid)`, which gives eight numbers of a row of a packed matrix.
pub(super) fn declare(shader: &mut Shader, name: &str, matrix: &Tensor, packing: &Packing) {
    let (block, decoder) = (packing.format.block(), Decoder { name });
    let (view, start) = matrix_row(shader, matrix, "column", Use::Load);
    let mut term = |term: Term, beside: Option<&Tensor>| {
        let outside = beside.map(|tensor| matrix_row(shader, tensor, "column", Use::Load));
        decoder.term(term, outside.map(|(view, start)| format!("load_{view}({start} + block_number)")))
    };
    let scale = term(block.scale, packing.beside.first());
    let bias = block.bias.map_or("0.0".into(), |bias| term(bias, packing.beside.get(1)));
    shader.declare(&fill(
        include_str!("packed.wgsl"),
        &[
            ("name", name),
            ("view", &view),
            ("each", &(4 / packing.format.word().size()).to_string()),
            ("start", &start),
            ("values", &block.values.to_string()),
            ("bits", &(8 * block.bytes).to_string()),
            ("group", &block.group.to_string()),
            ("codes", &decoder.field(block.codes, "index", 4)),
            ("scale", &scale),
            ("bias", &bias),
        ],
    ));
}

/// Writes expressions over the block that lies `block` bits after the element `start`.
struct Decoder<'n> {
    name: &'n str,
}

impl Decoder<'_> {
    fn read(&self, bit: &str, count: usize, may_cross: bool) -> String {
        format!("bits_{}(start, block + {bit}, {count}u, {may_cross})", self.name)
    }

    /// A `vec4<u32>` that starts with the bits of `count` integers from number `index` on, within one innermost run.
    fn bits(&self, Bits { width, start, runs: [outer, middle, inner] }: Bits, index: &str, count: usize) -> String {
        let position = format!(
            "{start}u + {index} / {}u * {}u + {index} / {inner_count}u % {}u * {}u + {index} % {inner_count}u * {}u",
            middle.count * inner.count,
            outer.stride,
            middle.count,
            middle.stride,
            inner.stride,
            inner_count = inner.count,
        );
        let word = self.read(&position, (count - 1) * inner.stride + width, count > 1);
        format!("((vec4({word}) >> (vec4(0u, 1u, 2u, 3u) * {}u)) & vec4({}u))", inner.stride, (1 << width) - 1)
    }

    /// A `vec4<f32>` that starts with those integers.
    fn field(&self, field: Field, index: &str, count: usize) -> String {
        let (low, spare) = (self.bits(field.low, index, count), 32 - field.width());
        let high = field.high.map(|high| format!("({} << vec4({}u))", self.bits(high, index, count), field.low.width));
        let bits = high.map_or(low.clone(), |high| format!("({low} | {high})"));
        match field.meaning {
            Meaning::Less(zero) => format!("(vec4<f32>({bits}) - f32({zero}))"),
            Meaning::Signed => format!("vec4<f32>(bitcast<vec4<i32>>({bits} << vec4({spare}u)) >> vec4({spare}u))"),
            Meaning::Book(book) => {
                let words: [u32; 4] = bytemuck::cast(*book);
                format!("look_up(vec4({}), {bits})", words.map(|word| format!("{word:#x}u")).join(", "))
            }
        }
    }

    /// The float of the group `group`, given the factor if that lies outside the block.
    fn term(&self, term: Term, outside: Option<String>) -> String {
        let factor = match term.factor {
            Factor::Half(byte) => format!("unpack2x16float({}).x", self.read(&format!("{}u", 8 * byte), 16, false)),
            Factor::Beside => outside.unwrap_or_default(),
        };
        let multiplier = term.multiplier.map(|field| format!(" * {}.x", self.field(field, "group", 1)));
        format!("{}{factor}{}", if term.negated { "-" } else { "" }, multiplier.unwrap_or_default())
    }
}
