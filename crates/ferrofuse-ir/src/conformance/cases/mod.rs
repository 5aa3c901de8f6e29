//! The cases of each area, and the shapes that they are made from.

mod attention;
mod convolution;
mod delta_rule;
mod maps;
mod matmul;
mod matvec;
mod ops;
mod ordered;
mod packed;
mod routed;
mod rows;
mod scores;

pub use attention::{AttentionShape, Mask, attention};
pub use convolution::{ConvolutionForm, ConvolutionShape, convolution};
pub use delta_rule::{DeltaRuleShape, delta_rule};
pub use maps::{indirect, maps};
pub use matmul::{matmul, matmul_case};
pub use matvec::{Epilogue, MatvecShape, Prologue, matvec};
pub use ops::{casts, ops, special_values};
pub use ordered::{scan, scatter, sort};
pub use packed::{packed, packed_matmul_case};
pub use routed::{ExpertLayer, RoutedShape, routed};
pub use rows::{rms_norm, rows, softmax};
pub use scores::ScoreMod;

use super::Case;
use crate::{Capabilities, DType};

/// Makes the cases of one area. Some may not [suit](Case::suits) the device.
pub type Area = fn(&Capabilities) -> Vec<Case>;

/// Every area.
pub const AREAS: &[Area] = &[
    ops,
    casts,
    maps,
    indirect,
    rows,
    matmul,
    matvec,
    packed,
    routed,
    convolution,
    attention,
    delta_rule,
    scan,
    sort,
    scatter,
];

/// The types that products and attention take.
const PRODUCT_TYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];
