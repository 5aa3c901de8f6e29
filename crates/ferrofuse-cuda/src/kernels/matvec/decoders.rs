//! How a matvec's code names a row of weights: by a pointer or, if any are packed, by a `Source` with its decoder.

use ferrofuse_ir::{Matvec, Param, Tensor, Weight};

use crate::kernels::body::Arguments;
use crate::kernels::packed;

/// The distinct decoders of a matvec's weights; none if all are dense.
#[derive(Default)]
pub struct Decoders(Vec<String>);

impl Decoders {
    pub fn of(op: &Matvec, params: &[Param]) -> Decoders {
        let mut all: Vec<_> = op.weights.iter().map(|weight| decoder(weight, params)).collect();
        all.sort();
        all.dedup();
        Decoders(all)
    }

    /// The definition of `Source`, and of each decoder.
    pub fn source(&self) -> String {
        if self.0.is_empty() {
            return "typedef const T* Source;\n".into();
        }
        let definitions: String = self.0.iter().enumerate().map(|(at, each)| packed::definition(at, each)).collect();
        format!("{}{definitions}constexpr int FORMATS = {};\n", packed::FORMATS, self.0.len())
    }

    /// The `Source` for the row of a weight whose number is `first` plus the expression `column`.
    pub fn row(&self, weight: &Weight, first: i64, column: &str, arguments: &mut Arguments) -> String {
        let params = arguments.params;
        let mut row = |tensor: &Tensor| {
            let [pitch, _] = tensor.strides();
            let start = arguments.pointer(tensor.param, tensor.layout.offset + first * pitch);
            format!("{start} + ({column}) * {}", arguments.int("i64", pitch))
        };
        let words = row(&weight.matrix);
        let Some(number) = self.0.iter().position(|known| *known == decoder(weight, params)) else { return words };
        let beside = weight.packing.iter().flat_map(|packing| &packing.beside);
        let beside: Vec<_> = beside.map(|tensor| format!("(const u8*)({})", row(tensor))).collect();
        format!("{{(const u8*)({words}), {{{}}}, {number}}}", beside.join(", "))
    }
}

fn decoder(weight: &Weight, params: &[Param]) -> String {
    packed::decoder(&weight.matrix, weight.packing.as_ref(), params)
}
