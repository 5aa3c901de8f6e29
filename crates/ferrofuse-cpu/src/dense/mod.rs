//! The inner loops (microkernels) that dense products, convolutions and attention are built from.
//!
//! Two terms are used throughout. A *word* is 32 bits that hold one `f32`, or two consecutive `bf16` where the
//! processor has a dot product for those. A *line* is the elements of an operand along the contracted axis: a row of
//! the left operand or a column of the right one.

mod depthwise;
mod dots;
mod loops;
mod pack;
mod rows;
mod tile;
mod totals;
mod weighted_sum;

pub(crate) use depthwise::Windows;
pub(crate) use loops::{DenseLoops, STRIP};
pub(crate) use pack::Panels;
pub(crate) use rows::{MAX_ROWS, Rows};
pub(crate) use tile::{TILE_ROWS, Tile};
pub(crate) use totals::add_to_totals;
pub(crate) use weighted_sum::WeightedSum;
