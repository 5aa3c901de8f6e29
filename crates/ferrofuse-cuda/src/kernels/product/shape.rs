//! What the choice of a product's kernel goes by, and what it settles.
//!
//! A wave of blocks is as many as the multiprocessors can hold. With room to spare, blocks that start early would crowd
//! onto the multiprocessors that came free first, and each of those draws no more than its share of the bandwidth.

use ferrofuse_ir::{DType, Product, Tensor};

use super::epilogue::{Deal, Epilogue};
use super::routing::Routing;
use crate::plan::{Arg, Target};

pub struct Problem<'a> {
    /// With pointwise epilogues for all results.
    pub op: &'a Product,
    pub dtype: DType,
    pub routing: Routing,
    pub epilogues: &'a [Epilogue<'a>],
    pub target: &'a Target,
}

/// A kernel and the size of its blocks.
pub struct Shape {
    pub kernel: &'static str,
    /// What must come before the generated code: `T`, `Source`, and the constants that only this kernel needs.
    pub preamble: String,
    /// The arguments that only this kernel needs.
    pub sizes: Vec<(&'static str, Arg)>,
    /// The threads that multiply. Further ones only copy weights, and then run the epilogue.
    pub threads: usize,
    pub copiers: usize,
    pub finishers: usize,
    /// The rows of a block.
    pub rows: usize,
    pub deal: Deal,
    /// The blocks that share the depth.
    pub depth_parts: usize,
    /// The elements that each row of an input in global memory must be aligned to.
    pub input_alignment: usize,
    /// Shared memory for the input; 0 if it is read from global memory.
    pub input_bytes: usize,
    /// All dynamic shared memory.
    pub shared_bytes: usize,
}

impl Problem<'_> {
    pub fn columns(&self) -> usize {
        self.epilogues.iter().map(|epilogue| epilogue.points() * epilogue.columns()).sum()
    }

    pub fn blocks(&self, deal: Deal) -> usize {
        self.epilogues.iter().map(|epilogue| epilogue.blocks(deal)).sum()
    }

    /// The fewest slots that give each epilogue room for a point.
    pub fn fewest_slots(&self, deal: Deal) -> usize {
        self.epilogues.iter().map(|epilogue| epilogue.fewest_slots(deal)).max().unwrap_or(1)
    }

    /// The deal with the fewest of up to `most.slots` slots a block that fit the work into whole waves of `wave` blocks.
    pub fn in_waves(&self, wave: usize, most: Deal) -> Deal {
        let blocks = self.blocks(most).next_multiple_of(wave);
        let fewest = self.fewest_slots(most).max(self.columns() / blocks).next_multiple_of(most.together);
        let mut deals = (fewest..most.slots).step_by(most.together).map(|slots| Deal { slots, ..most });
        deals.find(|&deal| self.blocks(deal) <= blocks).unwrap_or(most)
    }

    /// The bytes that the input would take in shared memory.
    pub fn input_bytes(&self) -> usize {
        (self.op.input.layout.size() * self.dtype.size()).next_multiple_of(16)
    }
}

/// The largest power of two that divides the start and the length of each row of a tensor, in elements.
pub fn alignment(tensor: &Tensor) -> usize {
    let mut axes = tensor.layout.axes().rev();
    let length = axes.next().map_or(1, |(length, _)| length as i64);
    let steps = axes.filter(|&(size, _)| size > 1).map(|(_, stride)| stride);
    1 << steps.fold(tensor.layout.offset | length, |all, stride| all | stride).trailing_zeros()
}
