//! The building blocks of language models, in forms that fuse well or have tuned kernels.

mod attention;
mod delta_rule;
mod norm;
mod rope;
pub(crate) mod rules;

pub use attention::{AttentionOptions, attention_with_logsumexp, scaled_dot_product_attention};
pub use delta_rule::{gated_delta_rule, normalized_gated_delta_rule, normalized_gated_delta_rule_in_slots};
pub use ferrofuse_ir::{DeltaRuleSizes, ScratchBuffer, ScratchError, ScratchPlan, ScratchRole};
pub use norm::{layer_norm, rms_norm};
pub use rope::{RopeOptions, RopeScaling, YarnOptions, rope, rope_at_lengths, rope_table, rope_with_table};

pub use crate::kernel::score::Score;
use crate::ops::as_float;
use crate::{Array, DType, promote_types};

/// The type that queries, keys and values are promoted to.
fn common_float([q, k, v]: [&Array; 3]) -> DType {
    as_float(promote_types(promote_types(q.dtype(), k.dtype()), v.dtype()))
}
