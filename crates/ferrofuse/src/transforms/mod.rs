//! Functions from functions: each runs one on stand-ins for its arguments and works with the graph that results.

mod compile;
mod marks;

pub use compile::{Compiled, CompiledStateful, compile, compile_stateful};
pub use marks::stop_gradient;
