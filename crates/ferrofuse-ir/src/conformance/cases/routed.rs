//! The two routed products of a mixture of experts, with their epilogues.

use super::PRODUCT_TYPES;
use crate::conformance::{Builder, Case, Fill, Rng};
use crate::{Access, Anchor, Body, Capabilities, DType, Format, Layout, ParamId, Product, ReduceOp, UnaryOp, Weight};

/// Which product of a mixture of experts.
#[derive(Clone, Copy, Debug)]
pub enum ExpertLayer {
    /// `silu(gate) · up`, where all experts of a token take the same row.
    GateUp,
    /// A weighted sum over each token's experts, added in place.
    Down,
}

/// A routed [`Product`] with random operands.
#[derive(Clone, Copy, Debug)]
pub struct RoutedShape {
    /// The operands' type.
    pub dtype: DType,
    /// The weights' format, if they are packed.
    pub format: Option<Format>,
    /// The number of tokens.
    pub tokens: usize,
    /// The experts of each token, and all experts.
    pub experts: [usize; 2],
    /// The length of each row of the input.
    pub depth: usize,
    /// The width of each weight.
    pub width: usize,
    /// Which product it is.
    pub layer: ExpertLayer,
}

/// Both products in each type, dense and packed, for one token, a few and many.
pub fn routed(_: &Capabilities) -> Vec<Case> {
    let formats = [None, Some(Format::Q4_K), Some(Format::Q8_0), Some(Format::Affine { bits: 4, group: 64 })];
    let mut cases = Vec::new();
    for (index, format) in formats.into_iter().enumerate() {
        for (turn, (tokens, experts)) in [(1, [4, 9]), (3, [2, 5]), (11, [3, 4]), (50, [3, 5])].into_iter().enumerate()
        {
            let (dtype, depth) = (PRODUCT_TYPES[(index + turn + 1) % 3], if index == 1 { 256 } else { 192 });
            let shape = |width, layer| RoutedShape { dtype, format, tokens, experts, depth, width, layer };
            cases.extend([shape(24, ExpertLayer::GateUp).case(), shape(37, ExpertLayer::Down).case()]);
        }
    }
    cases
}

impl RoutedShape {
    /// The expert at one place of a routing. As from a top-k, those of one token differ.
    pub fn expert(&self, place: usize) -> usize {
        let [active, experts] = self.experts;
        let (token, rank) = (place / active, place % active);
        let start = Rng(token as u64).bits() as usize % experts;
        (start + rank * (experts / active) + Rng(!place as u64).bits() as usize % (experts / active)) % experts
    }

    /// The case of this shape.
    pub fn case(&self) -> Case {
        let shape @ RoutedShape { dtype, tokens, experts: [active, _], depth, layer, .. } = *self;
        let b = Builder::default();
        let rows = match layer {
            ExpertLayer::GateUp => Layout::strided(&[tokens, active, 1, depth], &[depth as i64, 0, depth as i64, 1], 0),
            ExpertLayer::Down => Layout::contiguous(&[tokens, active, 1, depth]),
        };
        // A device may quantise the input to 8 bits, and the activation would multiply the errors. These lose nothing.
        let code =
            |at: usize, rng: &mut Rng| if at.is_multiple_of(32) { 127.0 } else { rng.uniform(-127.0, 127.0).round() };
        let input = b.tensor(dtype, rows, Fill::each(move |at, rng| code(at, rng) / 128.0));
        let routing = b.dense(DType::I32, &[tokens, active], Fill::each(move |place, _| shape.expert(place) as f64));
        let (weights, epilogue) = match layer {
            ExpertLayer::GateUp => {
                let [gate, up] = [(); 2].map(|()| self.weight(&b));
                let epilogue = self.activation(&b, gate.result, up.result);
                (vec![gate, up], epilogue)
            }
            ExpertLayer::Down => {
                let down = self.weight(&b);
                let epilogue = self.weighted_sum(&b, down.result);
                (vec![down], epilogue)
            }
        };
        let op = Product {
            prologue: None,
            input,
            routing: Some(routing),
            weights,
            epilogues: vec![epilogue],
            convolution: None,
        };
        b.finish(format!("{self:?}"), Anchor::Product(Box::new(op)))
    }

    fn weight(&self, b: &Builder) -> Weight {
        let RoutedShape { dtype, tokens, experts: [active, experts], depth, width, .. } = *self;
        let result = b.local(dtype, tokens * active * width);
        let Some(format) = self.format else {
            let bound = 2.0 / (depth as f64).sqrt();
            return Weight::dense(b.dense(dtype, &[experts, width, depth], Fill::uniform(-bound, bound)), result);
        };
        let (matrix, packing) = b.packed(format, dtype, &[experts, width], depth);
        Weight { matrix, packing: Some(packing), result }
    }

    fn activation(&self, b: &Builder, gate: ParamId, up: ParamId) -> Body {
        b.begin(&[self.tokens * self.experts[0], self.width], 0);
        let gate = b.load(b.own(gate));
        b.emit(b.mul(b.mul(gate, b.unary(UnaryOp::Sigmoid, gate)), b.load(b.own(up))));
        b.end()
    }

    fn weighted_sum(&self, b: &Builder, result: ParamId) -> Body {
        let RoutedShape { dtype, tokens, experts: [active, _], width, .. } = *self;
        b.begin(&[tokens, width, active], 1);
        let output = b.load(Access::strided(result, 0, &[(active * width) as i64, 1, width as i64]));
        let share = b.view(dtype, 0, &[active as i64, 0, 1], Fill::uniform(0.1, 0.5));
        let sum = b.cast(dtype, b.reduce(ReduceOp::Sum, b.cast(DType::F32, b.mul(output, share))));
        let residual = Access::strided(b.input(dtype, tokens * width, Fill::random()), 0, &[width as i64, 1, 0]);
        b.store(residual.clone(), b.add(b.load(residual), sum));
        b.end()
    }
}
