//! The building blocks of language models, in forms that fuse well or have tuned kernels.

mod attention;
mod delta_rule;
mod norm;
mod rope;

pub use attention::{AttentionOptions, scaled_dot_product_attention};
pub use delta_rule::gated_delta_rule;
pub use ferrofuse_ir::{DeltaRuleSizes, ScratchBuffer, ScratchError, ScratchPlan, ScratchRole};
pub use norm::rms_norm;
pub use rope::{RopeOptions, RopeScaling, YarnOptions, rope, rope_table, rope_with_table};
