//! Plans the launches of [`DeltaRule`].

use ferrofuse_ir::{BackendError, DeltaRule, Param, Result};

use crate::plan::{Plan, Target};

pub fn plan(_op: &DeltaRule, _params: &[Param], _target: &Target) -> Result<Plan> {
    Err(BackendError::Unsupported("CUDA has no delta_rule kernel".into()))
}
