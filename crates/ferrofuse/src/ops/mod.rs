//! The public ops, as compositions of the primitives.

mod create;
mod elementwise;
mod index;
mod linalg;
mod operators;
mod promote;
mod rearrange;
mod reduce;
mod sort;

pub use elementwise::r#where;
pub use promote::{Operand, promote_types};
pub use rearrange::concatenate;

pub(crate) use linalg::is_tuned;
pub(crate) use promote::{Term, as_float, working_type};
