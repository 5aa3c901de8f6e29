//! Every op against NumPy or PyTorch, in one line each. After adding a line, run `scripts/make_op_fixtures.py`.

mod complex;
mod edges;
mod elementwise;
mod fixture;
#[cfg(feature = "fft")]
mod fourier;
mod harness;
mod indexing;
#[cfg(feature = "linalg")]
mod matrices;
mod products;
mod reductions;
mod shapes;
mod signals;
