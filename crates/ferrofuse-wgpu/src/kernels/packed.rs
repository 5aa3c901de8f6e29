//! Decoders of packed weights, generated from each format's description.

use ferrofuse_ir::{Bits, Factor, Field, Meaning, Packing, Signs, Tensor, Term};

use super::matvec::matrix_row;
use crate::shader::{Shader, Use, fill, grid_start};

/// Declares `NAME(column, at, valid)`, which gives eight numbers of a row of a packed matrix.
pub(super) fn declare(shader: &mut Shader, name: &str, matrix: &Tensor, packing: &Packing) {
    let (block, decoder) = (packing.format.block(), Decoder { name });
    let (view, start) = matrix_row(shader, matrix, "column", Use::Load);
    if let Meaning::Grid(..) = block.codes.meaning {
        shader.bind_grids();
    }
    let mut term = |term: Term, beside: Option<&Tensor>| {
        let outside = beside.map(|tensor| matrix_row(shader, tensor, "column", Use::Load));
        let within_row = if term.factor == Factor::BesideRow { "0u" } else { "block_number" };
        decoder.term(term, outside.map(|(view, start)| format!("load_{view}({start} + {within_row})")))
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
    fn bits(&self, bits: Bits, index: &str, count: usize) -> String {
        let Bits { width, start, runs: [outer, middle, inner] } = bits;
        let position = format!(
            "{start}u + {index} / {}u * {}u + {index} / {inner_count}u % {}u * {}u + {index} % {inner_count}u * {}u",
            middle.count * inner.count,
            outer.stride,
            middle.count,
            middle.stride,
            inner.stride,
            inner_count = inner.count,
        );
        let may_cross = count > 1 || (0..bits.count()).any(|index| bits.position(index) % 8 + width > 8);
        let stride = if count > 1 { inner.stride } else { 0 };
        let word = self.read(&position, (count - 1) * stride + width, may_cross);
        format!("((vec4({word}) >> (vec4(0u, 1u, 2u, 3u) * {stride}u)) & vec4({}u))", (1 << width) - 1)
    }

    /// The same for the low and the high bits of a field together.
    fn integers(&self, field: Field, index: &str, count: usize) -> String {
        let low = self.bits(field.low, index, count);
        let high = field.high.map(|high| format!("({} << vec4({}u))", self.bits(high, index, count), field.low.width));
        high.map_or(low.clone(), |high| format!("({low} | {high})"))
    }

    /// A `vec4<f32>` that starts with `count` numbers of a field, from number `index` on.
    fn field(&self, field: Field, index: &str, count: usize) -> String {
        let (bits, spare) = (self.integers(field, index, count), 32 - field.width());
        match field.meaning {
            Meaning::ZeroPoint(zero) => format!("(vec4<f32>({bits}) - f32({zero}))"),
            Meaning::Signed => format!("vec4<f32>(bitcast<vec4<i32>>({bits} << vec4({spare}u)) >> vec4({spare}u))"),
            Meaning::Odd => format!("vec4<f32>({bits} * 2u + 1u)"),
            Meaning::Codebook(codebook) => {
                let words: [u32; 4] = bytemuck::cast(*codebook);
                format!("look_up(vec4({}), {bits})", words.map(|word| format!("{word:#x}u")).join(", "))
            }
            Meaning::Grid(grid, signs) => {
                let (first, length) = (grid_start(grid), grid.length);
                let vector = self.integers(field, &format!("({index} / {length}u)"), 1);
                let entries =
                    format!("signed_bytes(grids[({first}u + {vector}.x * {length}u + {index} % {length}u) / 4u])");
                let stored = format!("{}.x", self.bits(signs.bits(), &format!("({index} / 8u)"), 1));
                match signs {
                    Signs::Each(_) => format!("negate_by({entries}, {stored} >> ({index} % 8u))"),
                    Signs::EvenParity(_) => {
                        format!("negate_by({entries}, with_even_parity({stored}) >> ({index} % 8u))")
                    }
                    Signs::Offset(_) => format!("({entries} + select(1.0, -1.0, {stored} == 1u))"),
                }
            }
            Meaning::E4M3 => format!("from_e4m3({bits})"),
            Meaning::UE4M3 => format!("from_e4m3({bits} % 0x7fu)"),
        }
    }

    /// The float of the group `group`, given the element that it has outside the block, if any.
    fn term(&self, term: Term, outside: Option<String>) -> String {
        let factor = match term.factor {
            Factor::Half(byte) => format!("unpack2x16float({}).x", self.read(&format!("{}u", 8 * byte), 16, false)),
            Factor::SplitHalf(pieces) => {
                let piece =
                    |index| format!("({}.x << {}u)", self.bits(pieces, &format!("{index}u"), 1), index * pieces.width);
                format!("unpack2x16float({}).x", (0..pieces.count()).map(piece).collect::<Vec<_>>().join(" | "))
            }
            Factor::E8M0(byte) => format!("from_e8m0({} & 0xffu)", self.read(&format!("{}u", 8 * byte), 8, false)),
            Factor::Beside | Factor::BesideRow => outside.unwrap_or_default(),
            Factor::BesideE8M0 => format!("from_e8m0({})", outside.unwrap_or_default()),
        };
        let multiplier = term.multiplier.map(|field| format!(" * {}.x", self.field(field, "group", 1)));
        format!("{factor}{} * {:?}", multiplier.unwrap_or_default(), term.constant())
    }
}
