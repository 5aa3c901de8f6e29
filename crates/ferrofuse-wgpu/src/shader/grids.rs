//! The grids of packed formats, which shaders read from one buffer.
//!
//! As a constant of the shader, a table with a computed index may be copied into each thread's own memory.

use ferrofuse_ir::Grid;

/// The contents of that buffer.
pub(crate) fn grid_bytes() -> Vec<u8> {
    Grid::ALL.map(|grid| grid.bytes).concat()
}

/// The byte at which a grid starts in it.
pub(crate) fn grid_start(grid: Grid) -> usize {
    Grid::ALL.iter().take_while(|other| other.name != grid.name).map(|other| other.bytes.len()).sum()
}
