//! Products with packed (quantised) weights.
//!
//! Half-precision rows are quantised to bytes, and multiply the codes as integers: a few rows in `few_rows`, and many
//! in `panels`. For `f32` rows, and for codes that are 8-bit floats, a few lines at a time are dequantised into the L1
//! cache for the dense loops.
//!
//! A *unit* is the 32 codes that are unpacked at a time, and a *term* is a scale or a bias.

mod dequantize;
mod description;
mod dots;
mod few_rows;
mod grid;
mod loops;
mod matrix;
mod panels;
mod quantize;
mod tile;
mod unpack;

pub(crate) use matrix::{Matrix, Workspace};
pub(crate) use panels::QuantizedRows;
