//! The gated delta rule.

use super::PRODUCT_TYPES;
use crate::conformance::{Builder, Case, Fill};
use crate::{Anchor, Capabilities, DType, DeltaRule, Layout, Scalar};

/// The states of a case with slots.
const STATES: usize = 5;

/// A [`DeltaRule`] with a random state and values, and queries and keys of length 1.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRuleShape {
    /// The operands' type.
    pub dtype: DType,
    /// The sequences.
    pub batch: usize,
    /// The tokens of each sequence.
    pub tokens: usize,
    /// The key heads and the value heads.
    pub heads: [usize; 2],
    /// The key size and the value size.
    pub sizes: [usize; 2],
    /// The range of each token's decay.
    pub decay: [f64; 2],
    /// Whether `q`, `k` and `v` are parts of wider arrays.
    pub sliced: bool,
    /// Whether the kernel normalises the queries and keys.
    pub normalizes: bool,
    /// Each sequence's slot among five states, or none.
    pub slots: &'static [f64],
}

/// Token counts around a chunk's size, extreme decays, grouped heads, odd sizes and slots.
pub fn delta_rule(_: &Capabilities) -> Vec<Case> {
    let mut shapes = Vec::new();
    for dtype in PRODUCT_TYPES {
        let shape = |tokens| DeltaRuleShape::new(dtype, tokens);
        shapes.extend([1, 63, 65, 79, 200].map(shape));
        shapes.extend([
            DeltaRuleShape { decay: [1e-12; 2], ..shape(79) },
            DeltaRuleShape { decay: [1.0; 2], ..shape(200) },
            DeltaRuleShape { batch: 3, heads: [2, 6], sliced: true, ..shape(1) },
            DeltaRuleShape { batch: 2, heads: [2, 4], sizes: [64, 32], sliced: true, ..shape(70) },
            DeltaRuleShape { heads: [3, 3], sizes: [7, 19], sliced: true, ..shape(9) },
            DeltaRuleShape { heads: [1, 1], sizes: [256, 256], ..shape(5) },
            DeltaRuleShape { batch: 3, heads: [2, 6], sliced: true, normalizes: true, ..shape(1) },
            DeltaRuleShape { heads: [3, 3], sizes: [7, 19], normalizes: true, ..shape(20) },
            DeltaRuleShape { batch: 4, slots: &[4.0, -1.0, 0.0, 5.0], normalizes: true, ..shape(1) },
            DeltaRuleShape { batch: 3, slots: &[2e9, 3.0, 1.0], sizes: [64, 40], ..shape(70) },
        ]);
    }
    shapes.iter().map(DeltaRuleShape::case).collect()
}

impl DeltaRuleShape {
    /// One sequence, with one key head and two value heads of size 128.
    pub fn new(dtype: DType, tokens: usize) -> DeltaRuleShape {
        let (heads, sizes, decay) = ([1, 2], [128, 128], [0.9, 1.0]);
        DeltaRuleShape { dtype, batch: 1, tokens, heads, sizes, decay, sliced: false, normalizes: false, slots: &[] }
    }

    /// The case of this shape.
    pub fn case(&self) -> Case {
        let &DeltaRuleShape { dtype, batch, tokens, heads: [key_heads, heads], sizes: [key_size, value_size], .. } =
            self;
        let b = Builder::default();
        let vectors = |heads: usize, size: usize, fill| {
            let spare = usize::from(self.sliced);
            let mut layout = Layout::contiguous(&[batch, tokens, heads + spare, size]);
            (layout.shape[2], layout.offset) = (heads, (spare * size) as i64);
            b.tensor(dtype, layout, fill)
        };
        let keys = || if self.normalizes { Fill::uniform(-1.8, 3.0) } else { unit_vectors(key_size) };
        let states = if self.slots.is_empty() { batch } else { STATES };
        let slots = || b.dense(DType::I32, &[batch], Fill::cycle(self.slots));
        let op = DeltaRule {
            q: vectors(key_heads, key_size, keys()),
            k: vectors(key_heads, key_size, keys()),
            v: vectors(heads, value_size, Fill::random()),
            g: b.dense(DType::F32, &[batch, tokens, heads], Fill::uniform(self.decay[0].ln(), self.decay[1].ln())),
            beta: b.dense(DType::F32, &[batch, tokens, heads], Fill::uniform(0.0, 1.0)),
            normalizes: self.normalizes,
            slots: (!self.slots.is_empty()).then(slots),
            states,
            state: b.input(DType::F32, states * heads * key_size * value_size, Fill::random()),
            out: b.output(dtype, batch * tokens * heads * value_size),
        };
        b.finish(format!("{self:?}"), Anchor::DeltaRule(Box::new(op)))
    }
}

/// Vectors of length 1. They are correlated, so that their products are far from 0.
fn unit_vectors(size: usize) -> Fill {
    Fill::with(move |param, rng| {
        let mut elements = Vec::new();
        while elements.len() < param.len {
            let vector: Vec<f64> = (0..size).map(|_| rng.uniform(-0.6, 1.0)).collect();
            let length = vector.iter().map(|x| x * x).sum::<f64>().sqrt();
            elements.extend(vector.iter().map(|x| Scalar::from_f64(param.dtype, x / length)));
        }
        elements
    })
}
