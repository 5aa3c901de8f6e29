//! The vector codebooks of the IQ formats, in shared memory.
//!
//! The lanes of a warp look up random entries, which collide in the banks about three times over. So where there is
//! room, each entry is stored several times side by side, and each lane reads a copy of its own.

use std::fmt::Write;

use ferrofuse_ir::Grid;

/// The bytes of all banks together.
const BANKS_BYTES: usize = 128;

/// Each grid, and how many copies it has.
pub struct Grids(Vec<(Grid, usize)>);

impl Grids {
    /// With as many copies as fit in `room` bytes, and at least one.
    pub fn new(grids: Vec<Grid>, room: usize) -> Grids {
        let share = room / grids.len().max(1);
        let copies = |grid: Grid| 1 << (share / grid.bytes.len()).clamp(1, BANKS_BYTES / grid.length).ilog2();
        Grids(grids.into_iter().map(|grid| (grid, copies(grid))).collect())
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(grid, copies)| grid.bytes.len() * copies).sum()
    }

    /// A `Table_NAME` for each, from `start` on in the dynamic shared memory, and `load_grids`, which needs a barrier
    /// after it.
    pub fn source(&self, mut start: usize) -> String {
        let (mut text, mut loads) = (String::new(), String::new());
        for &(Grid { name, bytes, length, .. }, copies) in &self.0 {
            let mut words = String::new();
            for &word in bytes.as_chunks().0 {
                _ = write!(words, "{:#x},", u32::from_le_bytes(word) ^ 0x8080_8080);
            }
            _ = writeln!(text, "__device__ const u32 stored_{name}[] = {{{words}}};");
            _ = writeln!(text, "typedef Table<{start}, {length}, {copies}> Table_{name};");
            _ = writeln!(loads, "    Table_{name}::load(stored_{name});");
            start += bytes.len() * copies;
        }
        text + &format!("DEVICE void load_grids() {{\n{loads}}}\n")
    }
}
