//! The problem that a product's kernel is chosen for, and the launch configuration that results.
//!
//! A wave of blocks is as many as the multiprocessors can hold. Grids are sized in whole waves: with room to spare,
//! blocks that PDL starts early would crowd onto the multiprocessors that came free first, and each of those draws no
//! more than its share of the bandwidth.

use ferrofuse_ir::{DType, Product, Tensor};

use super::epilogue::{Epilogue, Partition};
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
pub struct Config {
    pub kernel: &'static str,
    /// What must come before the generated code: `T`, `Source`, and the constants that only this kernel needs.
    pub preamble: String,
    /// The arguments that only this kernel needs.
    pub sizes: Vec<(&'static str, Arg)>,
    /// The consumer threads, which multiply.
    pub threads: usize,
    /// Further threads, which issue TMA loads of the weights.
    pub producer_threads: usize,
    /// Further threads, which run the epilogue. The producers serve as these once they are done.
    pub epilogue_threads: usize,
    /// The rows of a block.
    pub rows: usize,
    pub partition: Partition,
    /// The split-K factor: the blocks that share the depth.
    pub k_splits: usize,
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

    pub fn blocks(&self, partition: Partition) -> usize {
        self.epilogues.iter().map(|epilogue| epilogue.blocks(partition)).sum()
    }

    /// The fewest channels that give each epilogue room for a point.
    pub fn min_channels(&self, partition: Partition) -> usize {
        self.epilogues.iter().map(|epilogue| epilogue.min_channels(partition)).max().unwrap_or(1)
    }

    /// The partition with the fewest of up to `largest.channels` channels a block that fit the work into whole waves of
    /// `wave` blocks.
    pub fn in_waves(&self, wave: usize, largest: Partition) -> Partition {
        let blocks = self.blocks(largest).next_multiple_of(wave);
        let smallest = self.min_channels(largest).max(self.columns() / blocks).next_multiple_of(largest.together);
        let mut partitions =
            (smallest..largest.channels).step_by(largest.together).map(|channels| Partition { channels, ..largest });
        partitions.find(|&partition| self.blocks(partition) <= blocks).unwrap_or(largest)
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
