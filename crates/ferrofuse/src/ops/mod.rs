//! The public ops, as compositions of the primitives.
//!
//! An op that is generic over its axes, shape or operands is compiled again for each type that it is called with. So
//! the common ones only convert their arguments, and leave the work to a function that is not generic.
//!
//! They are also `#[inline(never)]`. Building a node costs far more than a call, and inlining ops with the drops of their
//! operands makes every formula several times larger to compile.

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
mod matmul;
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
pub(crate) use helpers::{along, example, inverse_permutation};
pub(crate) use matmul::is_tuned;
pub(crate) use promote::{AsTerm, Term, arrays_among, as_float, literal, working_type};
