//! Puts the decoder of a weight together from its format's description and the templates of the `.cu` files.

mod grids;

use ferrofuse_ir::{Bits, Block, DType, Encoding, Factor, Field, Grid, Param, Signs, Tensor, Term, Weight};

use crate::plan::defines;
pub use grids::Grids;

/// The templates. They need `shared_memory`, `T`, `DEPTH`, `PLANES`, `FORMATS`, `SPAN`, `COPY_ALIGNMENT`, `USE_TMA`,
/// `WHOLE_TILES` and `TENSOR_CORES`.
const TEMPLATES: &str = concat!(include_str!("fields.cu"), include_str!("decode.cu"), include_str!("stage.cu"));

/// The lines of weights that a warp decodes together.
pub const TILE: usize = 16;
/// The numbers of each line that it decodes together.
pub const STEP: usize = 128;
/// The numbers in the largest chunk, and so a multiple of any.
pub const LARGEST_CHUNK: usize = 256;

/// The bytes of a cache line, which stages start at a multiple of.
pub const CACHE_LINE: usize = 128;

/// How weights are copied to a stage in shared memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyMethod {
    /// `cp.async` of 16 bytes for each thread.
    CpAsync,
    /// One TMA load for the span of each line.
    TmaLines,
    /// One TMA load for a tile of whole lines that are contiguous.
    TmaTile,
}

impl CopyMethod {
    /// The bytes that a copy's source and destination are aligned to. A TMA load that starts within a cache line reads
    /// the host's memory at half the rate, and a whole tile can afford the padding.
    fn alignment(self) -> usize {
        if self == CopyMethod::TmaTile { CACHE_LINE } else { 16 }
    }
}

/// The chunks of each line that a stage holds, and how they get there.
#[derive(Clone, Copy)]
pub struct Span {
    pub chunks: usize,
    pub copy_method: CopyMethod,
}

/// How the lines of one weight are staged in shared memory and decoded.
#[derive(PartialEq)]
pub struct Decoder {
    /// The C++ type that decodes.
    name: String,
    grid: Option<Grid>,
    /// Whether its codes are integers, which the tensor cores can take as bytes.
    pub has_integers: bool,
    /// The numbers of a line that a warp takes at a time.
    pub chunk: usize,
    planes: Vec<Plane>,
}

/// The distinct decoders of a product's weights.
pub struct Decoders {
    pub all: Vec<Decoder>,
    /// For each weight, the number of its own.
    pub numbers: Vec<usize>,
}

/// The blocks of a weight, or the external scales or biases.
#[derive(PartialEq)]
struct Plane {
    chunk_bytes: usize,
    line_bytes: usize,
    /// A power of two up to 16 that divides the address of every chunk.
    alignment: usize,
    /// Whether each line starts where the one before it ends.
    is_contiguous: bool,
}

impl Plane {
    /// A plane of which a chunk needs so many elements of each line.
    fn new(tensor: &Tensor, elements: usize, params: &[Param]) -> Plane {
        let (size, mut axes) = (params[tensor.param].dtype.size(), tensor.layout.axes().rev());
        let length = axes.next().map_or(1, |(length, _)| length);
        let steps = axes.filter(|&(count, _)| count > 1).map(|(_, stride)| stride);
        let starts = steps.fold(tensor.layout.offset, |all, stride| all | stride)
            | if length > elements { elements as i64 } else { 0 };
        let alignment = 1 << ((starts * size as i64) | 16).trailing_zeros();
        let is_contiguous = tensor.layout.axes().rev().nth(1).is_some_and(|(_, stride)| stride == length as i64);
        Plane { chunk_bytes: elements * size, line_bytes: length * size, alignment, is_contiguous }
    }

    /// The aligned bytes that hold what is copied for a line or for a tile, wherever that starts.
    fn window(&self, span: Span) -> usize {
        let bytes = match span.copy_method {
            CopyMethod::TmaTile => TILE * self.line_bytes,
            _ if self.line_bytes > self.chunk_bytes => span.chunks * self.chunk_bytes,
            _ => self.chunk_bytes,
        };
        let alignment = span.copy_method.alignment();
        (bytes + alignment - self.alignment).next_multiple_of(alignment)
    }
}

impl Decoder {
    fn new(weight: &Weight, params: &[Param]) -> Decoder {
        let Some(packing) = &weight.packing else {
            let plane = Plane::new(&weight.matrix, STEP, params);
            return Decoder {
                name: format!("Dense<{}>", plane.alignment),
                grid: None,
                has_integers: false,
                chunk: STEP,
                planes: vec![plane],
            };
        };
        let (block, blocks) = (Block::of(packing.format), LARGEST_CHUNK / packing.format.block_values());
        let mut planes = vec![Plane::new(&weight.matrix, blocks * packing.format.block_words(), params)];
        let external = packing.scales_and_biases.iter().zip(block.external_factors());
        planes.extend(external.map(|(tensor, factor)| Plane::new(tensor, factor.per_row(blocks), params)));

        let names = TypeNames {
            block,
            blocks: format!("Blocks<{}, {}, {}>", block.values, block.bytes, planes[0].alignment),
            external: packing.scales_and_biases.first().map_or(DType::F32, |tensor| params[tensor.param].dtype),
        };
        let bias = block.bias.map_or("NoBias".into(), |bias| names.term(bias, 2));
        let name =
            format!("Packed<{}, {}, {}, {bias}>", names.field(block.codes, 1), block.group, names.term(block.scale, 1));
        let grid = if let Encoding::Grid(grid, _) = block.codes.encoding { Some(grid) } else { None };
        Decoder {
            name,
            grid,
            has_integers: !matches!(block.codes.encoding, Encoding::E4M3),
            chunk: LARGEST_CHUNK,
            planes,
        }
    }

    pub fn planes(&self) -> usize {
        self.planes.len()
    }

    /// Whether each line starts where the one before it ends, in all planes.
    pub fn is_contiguous(&self) -> bool {
        self.planes.iter().all(|plane| plane.is_contiguous)
    }

    /// The bytes of a chunk of one line in memory.
    pub fn chunk_bytes(&self) -> usize {
        self.planes.iter().map(|plane| plane.chunk_bytes).sum()
    }

    /// The bytes of a whole line in memory.
    pub fn line_bytes(&self) -> usize {
        self.planes.iter().map(|plane| plane.line_bytes).sum()
    }

    /// The bytes of a stage, which holds a span for a tile of lines.
    pub fn stage_bytes(&self, span: Span) -> usize {
        let windows = self.planes.iter().map(|plane| plane.window(span)).sum();
        // A pitch that is an odd multiple of 16 bytes avoids bank conflicts.
        if span.copy_method == CopyMethod::TmaTile { windows } else { TILE * (windows | 16) }
    }

    /// The C++ type that stages and decodes.
    fn definition(&self, span: Span) -> String {
        let (mut list, mut start) = (String::new(), 0);
        for (number, plane @ Plane { chunk_bytes, line_bytes, alignment, .. }) in self.planes.iter().enumerate() {
            list += &format!(", Plane<{number}, {start}, {chunk_bytes}, {line_bytes}, {alignment}>");
            start += plane.window(span);
        }
        format!("Staging<{}, {}, {}{list}>", self.name, self.chunk, self.stage_bytes(span))
    }
}

impl Decoders {
    pub fn of(weights: &[Weight], params: &[Param]) -> Decoders {
        let (mut all, mut numbers) = (Vec::new(), Vec::new());
        for decoder in weights.iter().map(|weight| Decoder::new(weight, params)) {
            let number = all.iter().position(|known| *known == decoder).unwrap_or(all.len());
            if number == all.len() {
                all.push(decoder);
            }
            numbers.push(number);
        }
        Decoders { all, numbers }
    }

    pub fn largest(&self, size: impl Fn(&Decoder) -> usize) -> usize {
        self.all.iter().map(size).max().unwrap_or(0)
    }

    /// The static shared memory for the sources of so many lines.
    pub fn sources_bytes(&self, lines: usize) -> usize {
        lines * 8 * (self.largest(Decoder::planes) + 1)
    }

    /// The grids of all formats, with as many copies as fit in `room` bytes.
    pub fn grids(&self, room: usize) -> Grids {
        let is_used = |&grid: &Grid| self.all.iter().any(|decoder| decoder.grid == Some(grid));
        Grids::new(Grid::ALL.into_iter().filter(is_used).collect(), room)
    }

    /// The templates, the source of the `grids`, and `Format<0>`, `Format<1>` and so on.
    pub fn source(&self, span: Span, grids: &str) -> String {
        let (planes, formats) = (self.largest(Decoder::planes), self.all.len());
        let mut text = format!("constexpr int PLANES = {planes}, FORMATS = {formats}, SPAN = {};\n", span.chunks);
        text += &format!("constexpr int COPY_ALIGNMENT = {};\n", span.copy_method.alignment());
        let (use_tma, whole_tiles) = (span.copy_method != CopyMethod::CpAsync, span.copy_method == CopyMethod::TmaTile);
        text += &defines(&[("USE_TMA", &u8::from(use_tma)), ("WHOLE_TILES", &u8::from(whole_tiles))]);
        text += TEMPLATES;
        text += grids;
        for (number, decoder) in self.all.iter().enumerate() {
            text += &format!("template <> struct Format<{number}> : {} {{}};\n", decoder.definition(span));
        }
        text
    }
}

/// Writes the parts of a format's description as C++ types.
struct TypeNames {
    block: Block,
    /// The `Blocks` type.
    blocks: String,
    /// The type of the external scales and biases.
    external: DType,
}

impl TypeNames {
    /// A term whose factor lies in `plane` if it is external.
    fn term(&self, term: Term, plane: usize) -> String {
        let TypeNames { blocks, external, .. } = self;
        let factor = match term.factor {
            Factor::Half(byte) => format!("InBlock<{blocks}, f16, {byte}>"),
            Factor::E8M0(byte) => format!("InBlock<{blocks}, E8M0, {byte}>"),
            Factor::SplitHalf(Bits { start, width, runs }) => {
                format!("SplitHalf<{blocks}, {start}, {width}, {}>", runs[2].stride)
            }
            Factor::External => format!("External<{blocks}, {external}, {plane}, true>"),
            Factor::ExternalE8M0 => format!("External<{blocks}, E8M0, {plane}, true>"),
            Factor::ExternalPerRow => format!("External<{blocks}, {external}, {plane}, false>"),
        };
        let multiplier = term.multiplier.map_or("NoMultiplier".into(), |field| self.field(field, self.block.group));
        format!("Term<{factor}, {multiplier}, {}>", term.constant().recip())
    }

    /// A field with one number for every `per` of the block.
    fn field(&self, field: Field, per: usize) -> String {
        let per = if let Encoding::Grid(grid, _) = field.encoding { grid.length } else { per };
        let high = field.high.map_or("NoBits".into(), |high| self.bits(high, per));
        let bits = format!("Field<{}, {high}>", self.bits(field.low, per));
        match field.encoding {
            Encoding::ZeroPoint(zero) => format!("ZeroPoint<{bits}, {zero}>"),
            Encoding::Codebook(entries) => {
                let word = |four: &[i8; 4]| format!("{:#x}", u32::from_le_bytes(four.map(i8::unsigned_abs)));
                let words: Vec<_> = entries.as_chunks().0.iter().map(word).collect();
                format!("Codebook<{bits}, {}, {}>", entries[0] < 0, words.join(", "))
            }
            Encoding::Grid(Grid { name, .. }, signs) => {
                let kind = match signs {
                    Signs::Each(_) => "Each",
                    Signs::EvenParity(_) => "EvenParity",
                    Signs::Offset(_) => "Offset",
                };
                format!("Grid<{bits}, Table_{name}, {kind}<{}>>", self.bits(signs.bits(), 8))
            }
            plain @ (Encoding::Signed | Encoding::Odd | Encoding::E4M3 | Encoding::UE4M3) => {
                format!("{plain:?}<{bits}>")
            }
        }
    }

    fn bits(&self, Bits { width, start, runs: [outer, middle, inner] }: Bits, per: usize) -> String {
        let loops = format!("{}, {}, {}, {}, {}", outer.stride, middle.count, middle.stride, inner.count, inner.stride);
        format!("Bits<{}, {per}, {width}, {start}, {loops}>", self.blocks)
    }
}

#[cfg(test)]
mod tests {
    use ferrofuse_ir::{Block, Encoding, Format};

    #[test]
    fn each_codebook_has_a_negative_half_and_a_positive_one() {
        for format in Format::all() {
            let Encoding::Codebook(entries) = Block::of(format).codes.encoding else { continue };
            let (first, second) = entries.split_at(8);
            let (negative, positive) = if entries[0] < 0 { (first, second) } else { (second, first) };
            assert!(negative.iter().all(|entry| (-127..=0).contains(entry)), "{format}");
            assert!(positive.iter().all(|&entry| entry >= 0), "{format}");
        }
    }
}
