//! Quantised weights of a model: those that a folder stores, and those that the user asks for.

mod floats;
mod integers;
mod method;
mod mlx;
mod parts;
mod scheme;
mod zero_points;

pub(crate) use method::QuantMethod;
pub use scheme::Unquantized;
pub(crate) use scheme::{Scheme, is_router};
