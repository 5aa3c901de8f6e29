//! Plans a convolution: as an implicit GEMM whose blocks gather their tiles, or with a direct kernel if it is
//! depthwise.

mod generated;
#[cfg(test)]
mod tests;

use ferrofuse_ir::{Addressing, Convolution, DType, Param, Product, Result};

use super::body::{self, Arguments};
use super::sequence::{self, FRAGMENTS, check_counts};
use crate::plan::{Arg, Dispatch, LaunchPlan, Place, Target};

const THREADS: usize = 128;
/// The most taps that a thread of the direct kernel adds up by itself.
const MAX_TAPS: usize = 512;
/// The largest split-K factor, and the fewest slices of each split.
const MAX_K_SPLITS: usize = 64;
const MIN_SLICES: usize = 4;
/// The bytes that a block keeps for the start of each line.
const LINE_BYTES: usize = 24;

/// A kernel's source and arguments under construction.
struct Problem<'a> {
    op: &'a Product,
    dtype: DType,
    groups: usize,
    /// The rows, the columns of one group, and the depth.
    sizes: [usize; 3],
    operands: [Addressing; 2],
    params: &'a [Param],
}

/// How the implicit GEMM is cut up.
struct Tiling {
    tensor_cores: bool,
    /// The rows and the columns of a block, and the steps along the depth of one slice.
    tile: [usize; 3],
    /// The slices that are in shared memory, or in flight.
    stages: usize,
    /// The blocks that cover the result, and the split-K factor: those that share the depth of each.
    blocks: usize,
    parts: usize,
    shared_bytes: usize,
}

pub fn plan(op: &Product, convolution: &Convolution, params: &[Param], target: &Target) -> Result<LaunchPlan> {
    let (dtype, operands) = (params[op.input.param].dtype, convolution.addressing(op));
    let problem = Problem { op, dtype, groups: convolution.groups, sizes: convolution.sizes(), operands, params };
    let [rows, columns, depth] = problem.sizes;
    let max_index = problem.operands.iter().map(Addressing::max_padded_index).max().unwrap_or(0);
    let counts =
        [("windows", rows), ("outputs", op.width()), ("terms", depth), ("elements along a padded axis", max_index)];
    check_counts("a convolution", &counts)?;

    let mut plan = LaunchPlan::default();
    if !convolution.is_depthwise(op) {
        problem.implicit_gemm(&mut plan, &Tiling::new(&problem, target));
    } else if columns == 1 && depth <= MAX_TAPS {
        problem.direct(&mut plan);
    } else {
        body::append(&mut plan, &convolution.as_reduction(op, dtype), params, target);
        body::append_all(&mut plan, &op.epilogues, params, target);
        plan.place_locals(params);
    }
    Ok(plan)
}

impl Problem<'_> {
    /// The elements in the widest access.
    fn widest(&self) -> usize {
        16 / self.dtype.size()
    }

    fn implicit_gemm(&self, plan: &mut LaunchPlan, tiling: &Tiling) {
        let Tiling { tensor_cores, tile: [height, width, slice], stages, blocks, parts, shared_bytes } = *tiling;
        let mut arguments = Arguments::new(self.params);
        let sums = if parts > 1 { plan.scratch(blocks * parts * height * width * 4).into() } else { Arg::NULL };
        arguments.name("parts", "float4*", sums);
        arguments.name("counters", "u32*", Place::Counters.into());

        let vectors = self.operands.each_ref().map(|operand| operand.vector_width(self.widest()));
        let constants = [("TILE_ROWS", height), ("TILE_COLUMNS", width), ("SLICE", slice), ("STAGES", stages)];
        let constants = [&constants[..], &[("SHARED_BYTES", shared_bytes)]].concat();
        let sums = if tensor_cores { include_str!("tensor_cores.cu") } else { include_str!("multiply_adds.cu") };
        let kernel = [include_str!("slices.cu"), sums, include_str!("implicit_gemm.cu")].concat();
        let epilogue_width = 1 << (self.sizes[1] | self.widest()).trailing_zeros();
        let (source, args) = self.assemble(arguments, vectors, epilogue_width, &constants, &kernel);
        let grid = [blocks, parts, 1];
        plan.dispatch(Dispatch { source, entry: "convolution", grid, threads: THREADS, shared_bytes, args });
    }

    fn direct(&self, plan: &mut LaunchPlan) {
        let steps = self.operands.iter().flat_map(|operand| operand.lines.iter().chain(&operand.depth));
        let offsets = steps.map(|(_, step)| step.offset).chain(self.operands.iter().map(|each| each.origin.offset));
        let vector =
            1 << offsets.fold((self.groups | self.widest()) as i64, |bits, offset| bits | offset).trailing_zeros();
        let arguments = Arguments::new(self.params);
        let (source, args) = self.assemble(arguments, [vector; 2], vector, &[], include_str!("depthwise.cu"));
        let grid = [(self.sizes[0] * self.groups / vector).div_ceil(THREADS), 1, 1];
        plan.dispatch(Dispatch { source, entry: "depthwise", grid, threads: THREADS, shared_bytes: 0, args });
    }

    /// The source and the arguments of a kernel that loads `vectors` elements of each operand at a time, and runs the
    /// epilogue on `epilogue_width` neighbouring results together.
    fn assemble(
        &self,
        mut arguments: Arguments,
        vectors: [usize; 2],
        epilogue_width: usize,
        constants: &[(&str, usize)],
        kernel: &str,
    ) -> (String, Vec<Arg>) {
        let [rows, columns, depth] = self.sizes;
        for (name, size) in [("rows", rows), ("columns", columns), ("depth", depth), ("groups", self.groups)] {
            arguments.name(name, "i32", Arg::int(size));
        }
        let functions = [
            generated::operand("Input", &self.operands[0], vectors[0], &mut arguments),
            generated::operand("Matrix", &self.operands[1], vectors[1], &mut arguments),
            generated::finish(self.op, epilogue_width, &mut arguments),
        ];
        let (declaration, values) = arguments.finish();
        let constants = [constants, &[("THREADS", THREADS), ("EPILOGUE_WIDTH", epilogue_width)]].concat();
        let files = [FRAGMENTS, include_str!("position.cu"), &declaration, &functions.concat(), kernel];
        (body::SUPPORT.to_owned() + &sequence::source(self.dtype, &constants, &files), vec![values])
    }
}

impl Tiling {
    fn new(problem: &Problem, target: &Target) -> Tiling {
        let ([rows, columns, depth], size) = (problem.sizes, problem.dtype.size());
        let tensor_cores = problem.dtype == DType::F16 || problem.dtype == DType::BF16 && target.arch >= 80;
        let blocks_of = |[height, width]: [usize; 2]| problem.groups * rows.div_ceil(height) * columns.div_ceil(width);
        let fills = |&tile: &[usize; 2]| {
            let is_used = rows > tile[0] / 2 && (columns > tile[1] / 2 || tile[1] == 64);
            tensor_cores && is_used && blocks_of(tile) >= target.multiprocessors
        };
        let [height, width] = [[128, 128], [128, 64]].into_iter().find(fills).unwrap_or([64, 64]);

        // Each row of a slice is padded by one access. Two blocks share a multiprocessor if there is room.
        let stage_bytes = |slice: usize| {
            let of_operand = |(operand, lines): (&Addressing, usize)| {
                if operand.is_depth_major() { lines * (slice * size + 16) } else { slice * (lines * size + 16) }
            };
            problem.operands.iter().zip([height, width]).map(of_operand).sum::<usize>()
        };
        let starts = (height + width) * LINE_BYTES;
        let room = target.shared_bytes / 2 - starts - 1024;
        let is_vectorized = problem.operands.iter().all(|operand| operand.vector_width(problem.widest()) * size == 16);
        let slice = if tensor_cores && is_vectorized && 3 * stage_bytes(64) <= room { 64 } else { 32 };
        let stages = (room / stage_bytes(slice)).clamp(2, if is_vectorized { 3 + usize::from(slice == 32) } else { 2 });
        let shared_bytes = starts + (stages * stage_bytes(slice)).max(height * (width * size + 16));

        let (blocks, slices) = (blocks_of([height, width]), depth.div_ceil(slice));
        let parts = (2 * target.multiprocessors / blocks).min(slices / MIN_SLICES).clamp(1, MAX_K_SPLITS);
        Tiling { tensor_cores, tile: [height, width, slice], stages, blocks, parts, shared_bytes }
    }
}
