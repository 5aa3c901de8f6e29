//! Plans the launches of [`Attention`].

use ferrofuse_ir::{Attention, BackendError, Param, Result};

use crate::plan::{Plan, Target};

pub fn plan(_op: &Attention, _params: &[Param], _target: &Target) -> Result<Plan> {
    Err(BackendError::Unsupported("CUDA has no attention kernel".into()))
}
