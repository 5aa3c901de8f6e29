//! The public ops, as compositions of the primitives.

mod create;
mod elementwise;
mod helpers;
mod index;
mod join;
mod linalg;
mod operators;
mod promote;
mod rearrange;
mod reduce;
mod scan;
mod sort;

pub use elementwise::r#where;
pub use join::{concatenate, stack};
pub use promote::{Operand, promote_types};
pub use reduce::VarOptions;

pub(crate) use helpers::example;
pub(crate) use linalg::is_tuned;
pub(crate) use promote::{Term, arrays_among, as_float, literal, working_type};
