//! Decoders of packed weights, generated from each format's description.
//!
//! A decoder is straight-line code for a few numbers of one block, from number `first` on. Only `first` is unknown,
//! and it has few values, so trying them all shows which loads can be shared and which shifts are constant.

use ferrofuse_ir::{Bits, Block, Encoding, Factor, Field, Format, Packing, Signs, Tensor, Term};

use super::matvec::line_start;
use crate::shader::{Shader, Use, grid_start};

/// The numbers of a `Run`, which come as two halves. Each half is contiguous, and lies within one group.
pub(super) const RUN: usize = 32;

/// The distance between the halves of a run. Where a byte holds several codes, both halves then use the same bytes.
pub(super) fn run_gap(format: Format) -> usize {
    let [_, layers, bytes] = Block::of(format).codes.low.runs;
    if layers.count > 1 && bytes.stride == 8 { bytes.count.max(RUN / 2) } else { RUN / 2 }
}

/// Declares `NAME(expert, line, unit)`, which gives `Run` number `unit` of a line of a packed matrix.
pub(super) fn declare_runs(shader: &mut Shader, name: &str, matrix: &Tensor, packing: &Packing) {
    let (gap, half) = (run_gap(packing.format), RUN / 2);
    let firsts = (0..packing.format.block_values()).step_by(half).filter(|first| first % (2 * gap) < gap);
    let mut decoder = Decoder::new(shader, matrix, packing, firsts.collect());
    let codes = [0, 8, gap, gap + 8].map(|offset| format!("Eight({})", decoder.eight_codes(offset).join(", ")));
    let [[low_scale, low_bias], [high_scale, high_bias]] = [0, gap].map(|offset| decoder.scale_and_bias(offset));
    let run =
        format!("Run(array({}), vec2({low_scale}, {high_scale}), vec2({low_bias}, {high_bias}))", codes.join(", "));
    let header = format!("fn {name}(expert: u32, line: u32, unit: u32) -> Run");
    shader.declare(&format!("{header} {{\nlet at = run_origin(unit, {gap}u);\n{}return {run};\n}}\n", decoder.code()));
}

/// Declares `NAME(expert, line, at)`, which gives the eight numbers from a multiple of eight on.
pub(super) fn declare_eights(shader: &mut Shader, name: &str, matrix: &Tensor, packing: &Packing) {
    let mut decoder = Decoder::new(shader, matrix, packing, (0..packing.format.block_values()).step_by(8).collect());
    let codes = decoder.eight_codes(0);
    let [scale, bias] = decoder.scale_and_bias(0);
    let numbers = codes.map(|four| format!("{scale} * {four} + {bias}")).join(", ");
    let header = format!("fn {name}(expert: u32, line: u32, at: u32) -> Eight");
    shader.declare(&format!("{header} {{\n{}return Eight({numbers});\n}}\n", decoder.code()));
}

/// A bit of the block that depends on `first`.
#[derive(Clone)]
struct BitPosition {
    /// Its value for each `first`.
    values: Vec<usize>,
    /// The expression for it, counted from the start of the word that the block starts in.
    code: String,
}

/// Writes the statements of one decoder.
struct Decoder {
    block: Block,
    view: String,
    /// The values that `first` can have.
    firsts: Vec<usize>,
    /// The expression for the block's element of each external array of scales or biases.
    external: Vec<String>,
    /// The statements that find the block.
    preamble: String,
    /// The expression that each `tN` stands for.
    bound: Vec<String>,
    /// The positions that have been read from. Later reads at a constant distance share their words.
    origins: Vec<BitPosition>,
}

/// The one value of a sequence, if it has only one.
fn constant<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    values.next().filter(|first| values.all(|other| other == *first))
}

impl Decoder {
    fn new(shader: &mut Shader, matrix: &Tensor, packing: &Packing, firsts: Vec<usize>) -> Decoder {
        let (block, word_bytes) = (Block::of(packing.format), packing.format.word().size());
        if let Encoding::Grid(..) = block.codes.encoding {
            shader.bind_grids();
        }
        let (used, item_bytes) = if block.bytes.is_multiple_of(16) { (Use::LoadVectors, 16) } else { (Use::Load, 4) };
        let (id, view) = shader.own_view(matrix.param, matrix.layout.span(), used);
        let skew = if block.bytes.is_multiple_of(4) { "0u" } else { "element % 4u * 8u" };
        let preamble = format!(
            "let block = at / {values}u;\nlet first = at % {values}u;\nlet element = {} + block * {}u;\n\
             let base = element / {}u;\nlet skew = {skew};\n",
            line_start(shader, id, &matrix.layout),
            packing.format.block_words(),
            item_bytes / word_bytes,
            values = block.values,
        );
        let element = |(tensor, factor): (&Tensor, Factor)| {
            let (id, view) = shader.shared_view(tensor.param, tensor.layout.span(), Use::Load);
            let within_line = if factor == Factor::ExternalPerRow { "0u" } else { "block" };
            format!("load_{view}({} + {within_line})", line_start(shader, id, &tensor.layout))
        };
        let external = packing.scales_and_biases.iter().zip(block.external_factors()).map(element).collect();
        Decoder { block, view, firsts, external, preamble, bound: Vec::new(), origins: Vec::new() }
    }

    fn code(&self) -> String {
        let statement = |(number, expression)| format!("let t{number} = {expression};\n");
        self.preamble.clone() + &self.bound.iter().enumerate().map(statement).collect::<String>()
    }

    /// A name for the value of an expression, which is computed once.
    fn bind(&mut self, expression: String) -> String {
        let number = self.bound.iter().position(|known| *known == expression).unwrap_or_else(|| {
            self.bound.push(expression);
            self.bound.len() - 1
        });
        format!("t{number}")
    }

    fn byte(&self, byte: usize) -> BitPosition {
        BitPosition { values: vec![8 * byte; self.firsts.len()], code: format!("(skew + {}u)", 8 * byte) }
    }

    /// The position of the integer that goes with number `first + offset`, where `each` numbers share one.
    fn position(&self, bits: Bits, offset: usize, each: usize) -> BitPosition {
        let values: Vec<usize> = self.firsts.iter().map(|first| bits.position((first + offset) / each)).collect();
        let ([outer, middle, inner], index) = (bits.runs, format!("(first + {offset}u) / {each}u"));
        let within_block = constant(values.iter()).map(|value| format!("{value}u")).unwrap_or_else(|| {
            let outer = format!("{index} / {}u * {}u", middle.count * inner.count, outer.stride);
            let middle = format!("{index} / {}u % {}u * {}u", inner.count, middle.count, middle.stride);
            format!("{}u + {outer} + {middle} + {index} % {}u * {}u", bits.start, inner.count, inner.stride)
        });
        BitPosition { values, code: format!("(skew + {within_block})") }
    }

    /// The places within a word at which a position can lie.
    fn shifts(&self, position: &BitPosition) -> Vec<usize> {
        let skews = (0..32).step_by(8 << self.block.bytes.trailing_zeros());
        skews.flat_map(|skew| position.values.iter().map(move |value| (skew + value) % 32)).collect()
    }

    /// The word that comes `later` words after the one that holds a position, or else the block's last one.
    fn word(&mut self, origin: &BitPosition, later: usize) -> String {
        let (at, last) = (&origin.code, 8 * self.block.bytes - 1);
        let mut index = format!("({at} / 32u + {later}u)");
        if origin.values.iter().any(|value| value + 32 * later > last) {
            index = format!("min({index}, (skew + {last}u) / 32u)");
        }
        if !self.block.bytes.is_multiple_of(16) {
            return self.bind(format!("fetch_{}(base + {index})", self.view));
        }
        let words = || origin.values.iter().map(|value| (value / 32 + later).min(last / 32));
        let distances = words().zip(&origin.values).map(|(word, value)| word / 4 - value / 128);
        let vector = match (constant(words().map(|word| word / 4)), constant(distances)) {
            (Some(vector), _) => format!("{vector}u"),
            (None, Some(distance)) => format!("{at} / 128u + {distance}u"),
            (None, None) => format!("{index} / 4u"),
        };
        let vector = self.bind(format!("fetch_{}(base + {vector})", self.view));
        match constant(words().map(|word| word % 4)) {
            Some(component) => format!("{vector}[{component}]"),
            None => self.bind(format!("pick_word({vector}, {index})")),
        }
    }

    /// A `u32` that starts with the `count` bits at a position. The bits above those are arbitrary.
    fn read(&mut self, position: BitPosition, count: usize) -> String {
        let shared = self.origins.iter().find_map(|origin| {
            let distances = position.values.iter().zip(&origin.values).map(|(to, from)| to.checked_sub(*from));
            let distance = constant(distances)??;
            let is_simple = distance % 32 + count <= 32 || constant(self.shifts(origin).iter()).is_some();
            is_simple.then(|| (origin.clone(), distance))
        });
        let (origin, distance) = shared.unwrap_or_else(|| {
            let origin = BitPosition { code: self.bind(position.code), values: position.values };
            self.origins.push(origin.clone());
            (origin, 0)
        });

        let shifts = self.shifts(&origin);
        let (later, shift, rest, may_cross) = match constant(shifts.iter()).map(|shift| shift + distance) {
            Some(bit) => (bit / 32, format!("{}u", bit % 32), 0, bit % 32 + count > 32),
            None => {
                let may_cross = shifts.iter().any(|shift| shift + distance % 32 + count > 32);
                (distance / 32, format!("({} % 32u)", origin.code), distance % 32, may_cross)
            }
        };
        let low = self.word(&origin, later);
        let shifted = if may_cross {
            format!("funnel_shift({low}, {}, {shift})", self.word(&origin, later + 1))
        } else {
            format!("{low} >> {shift}")
        };
        format!("({} >> {rest}u)", self.bind(shifted))
    }

    /// A `u32` that starts with `count` integers of one innermost run, at that run's stride.
    fn spaced(&mut self, bits: Bits, offset: usize, each: usize, count: usize) -> String {
        self.read(self.position(bits, offset, each), (count - 1) * bits.runs[2].stride + bits.width)
    }

    /// A `vec4<u32>` that starts with those integers.
    fn bits(&mut self, bits: Bits, offset: usize, each: usize, count: usize) -> String {
        let (word, stride) = (self.spaced(bits, offset, each, count), if count > 1 { bits.runs[2].stride } else { 0 });
        format!("((vec4({word}) >> (vec4(0u, 1u, 2u, 3u) * {stride}u)) & vec4({}u))", (1 << bits.width) - 1)
    }

    /// The same for the low and the high bits of a field together.
    fn integers(&mut self, field: Field, offset: usize, each: usize, count: usize) -> String {
        let low = self.bits(field.low, offset, each, count);
        let Some(high) = field.high else { return low };
        format!("({low} | ({} << vec4({}u)))", self.bits(high, offset, each, count), field.low.width)
    }

    /// Two `vec4<f32>`s: the codes from number `first + offset` on.
    fn eight_codes(&mut self, offset: usize) -> [String; 2] {
        [offset, offset + 4].map(|offset| {
            let four = self.integer_codes(offset).unwrap_or_else(|| self.field(self.block.codes, offset, 1, 4));
            self.bind(four)
        })
    }

    /// Four codes that are plain integers, if they can be packed into one word.
    fn integer_codes(&mut self, offset: usize) -> Option<String> {
        let codes @ Field { low, high, encoding } = self.block.codes;
        let (stride, width) = (low.runs[2].stride, codes.width());
        let in_all_four = |bits: usize| (0..4).map(|index| bits << (index * stride)).sum::<usize>();
        let (zero, flipped) = match encoding {
            Encoding::ZeroPoint(zero) => (zero, 0),
            Encoding::Signed => (1 << (width - 1), in_all_four(1 << (width - 1))),
            _ => return None,
        };
        if width > stride || high.is_some_and(|high| high.runs[2].stride != stride) {
            return None;
        }
        let mut word = self.spaced(low, offset, 1, 4);
        if let Some(high) = high {
            let (mask, above) = (in_all_four((1 << low.width) - 1), self.spaced(high, offset, 1, 4));
            word = format!("(({word} & {mask:#x}u) | (({above} << {}u) & ~{mask:#x}u))", low.width);
        }
        Some(format!("four_codes({word} ^ {flipped:#x}u, {stride}u, {width}u, f32({zero}))"))
    }

    /// A `vec4<f32>` that starts with `count` numbers of a field.
    fn field(&mut self, field: Field, offset: usize, each: usize, count: usize) -> String {
        let (each, count) = if let Encoding::Grid(grid, _) = field.encoding { (grid.length, 1) } else { (each, count) };
        let (bits, spare) = (self.integers(field, offset, each, count), 32 - field.width());
        match field.encoding {
            Encoding::ZeroPoint(zero) => format!("(vec4<f32>({bits}) - f32({zero}))"),
            Encoding::Signed => format!("vec4<f32>(bitcast<vec4<i32>>({bits} << vec4({spare}u)) >> vec4({spare}u))"),
            Encoding::Odd => format!("vec4<f32>({bits} * 2u + 1u)"),
            Encoding::Codebook(codebook) => {
                let words: [u32; 4] = bytemuck::cast(*codebook);
                format!("look_up(vec4({}), {bits})", words.map(|word| format!("{word:#x}u")).join(", "))
            }
            Encoding::Grid(grid, signs) => {
                let first = (grid_start(grid) + offset % grid.length) / 4;
                let entries = format!("signed_bytes(grids[{first}u + {bits}.x * {}u])", grid.length / 4);
                let (stored, within) = (self.bits(signs.bits(), offset, 8, 1), offset % 8);
                match signs {
                    Signs::Each(_) => format!("negate_by({entries}, {stored}.x >> {within}u)"),
                    Signs::EvenParity(_) => format!("negate_by({entries}, with_even_parity({stored}.x) >> {within}u)"),
                    Signs::Offset(_) => format!("({entries} + select(1.0, -1.0, {stored}.x == 1u))"),
                }
            }
            Encoding::E4M3 => format!("from_e4m3({bits})"),
            Encoding::UE4M3 => format!("from_e4m3({bits} % 0x7fu)"),
        }
    }

    /// The two floats of the group that holds number `first + offset`.
    fn scale_and_bias(&mut self, offset: usize) -> [String; 2] {
        let Block { scale, bias, .. } = self.block;
        [self.term(scale, offset, 0), bias.map_or("0.0f".into(), |bias| self.term(bias, offset, 1))]
    }

    /// One of them, whose factor may be in the external array number `array`.
    fn term(&mut self, term: Term, offset: usize, array: usize) -> String {
        let factor = match term.factor {
            Factor::Half(byte) => format!("unpack2x16float({}).x", self.read(self.byte(byte), 16)),
            Factor::SplitHalf(pieces) => {
                let values = self.block.values;
                let piece = |index| {
                    format!("({}.x << {}u)", self.bits(pieces, index * values, values, 1), index * pieces.width)
                };
                format!("unpack2x16float({}).x", (0..pieces.count()).map(piece).collect::<Vec<_>>().join(" | "))
            }
            Factor::E8M0(byte) => format!("from_e8m0({} & 0xffu)", self.read(self.byte(byte), 8)),
            Factor::External | Factor::ExternalPerRow => self.external[array].clone(),
            Factor::ExternalE8M0 => format!("from_e8m0({})", self.external[array]),
        };
        let factor = self.bind(factor);
        let multiplier =
            term.multiplier.map(|field| format!(" * {}.x", self.field(field, offset, self.block.group, 1)));
        self.bind(format!("{factor}{} * {:?}", multiplier.unwrap_or_default(), term.constant()))
    }
}
