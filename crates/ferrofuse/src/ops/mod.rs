//! The public ops, as compositions of the primitives.

mod arithmetic;
mod compare;
mod conv;
mod create;
mod diagonals;
mod dynamic;
mod einsum;
mod elementwise;
mod erfinv;
mod extend;
mod gather;
mod helpers;
mod join;
mod linalg;
mod operators;
mod order;
mod promote;
mod rearrange;
mod reduce;
mod scan;
mod scatter;
mod signal;
mod slicing;
mod sort;
mod transcendental;

pub use compare::CloseOptions;
pub use conv::ConvOptions;
pub use create::{meshgrid, meshgrid_ij};
pub use einsum::einsum;
pub use elementwise::r#where;
pub use extend::PadMode;
pub use join::{concatenate, stack};
pub use promote::{Operand, promote_types};
pub use rearrange::broadcast_arrays;
pub use reduce::VarOptions;

pub(crate) use conv::{convolve, convolve_transposed, filter_gradient};
pub(crate) use helpers::{along, example};
pub(crate) use linalg::is_tuned;
pub(crate) use promote::{AsTerm, Term, arrays_among, as_float, literal, working_type};
