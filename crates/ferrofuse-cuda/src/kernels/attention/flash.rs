//! Plans the two FlashAttention kernels for many queries: `flash_wgmma.cu` and `flash_mma.cu`.

use ferrofuse_ir::Tensor;

use super::{CACHE, Problem};
use crate::kernels::sequence::{FRAGMENTS, HOPPER, shared_tile_bytes};
use crate::plan::{Arg, Dispatch, LaunchPlan, Place, TensorMap};

const FLASH: &str = include_str!("flash.cu");

/// The elements in a row of a slab, the span of the 128-byte TMA swizzle.
const SLAB: usize = 64;

/// The faster of the two kernels, unless neither takes the problem.
pub fn plan(problem: &Problem) -> Option<LaunchPlan> {
    // They look for the largest product before they scale it.
    let keeps_order = problem.op.scale.to_f64() > 0.0;
    if !keeps_order {
        return None;
    }
    let dispatch = wgmma(problem).or_else(|| mma(problem))?;
    let mut plan = LaunchPlan::default();
    plan.dispatch(dispatch);
    Some(plan)
}

/// The number of work items: tiles of `rows` queries of one head.
fn work_items(problem: &Problem, rows: usize) -> usize {
    problem.batch * problem.heads * problem.queries.div_ceil(rows)
}

fn mma(problem: &Problem) -> Option<Dispatch> {
    let [key_width, value_width] = [problem.key_size, problem.value_size].map(|size| size.next_multiple_of(32));
    let bytes = |rows, keys| shared_tile_bytes(rows + keys, key_width) + shared_tile_bytes(keys, value_width);
    let keys = if key_width.max(value_width) <= 128 { 64 } else { 32 };
    let rows = [64, 32].into_iter().find(|&rows| bytes(rows, keys) <= problem.target.shared_bytes)?;
    let shared_bytes = bytes(rows, keys);
    let constants = [
        ("ROWS", rows),
        ("KEYS", keys),
        ("KEY_WIDTH", key_width),
        ("VALUE_WIDTH", value_width),
        ("SHARED_BYTES", shared_bytes),
    ];
    Some(Dispatch {
        source: problem.source(&constants, &[FRAGMENTS, CACHE, FLASH, include_str!("flash_mma.cu")]),
        entry: "attention_flash_mma",
        grid: [work_items(problem, rows), 1, 1],
        threads: rows / 16 * 32,
        shared_bytes,
        args: vec![problem.argument()],
    })
}

fn wgmma(problem: &Problem) -> Option<Dispatch> {
    let (op, size) = (problem.op, problem.key_size);
    let usual_size = size == problem.value_size && matches!(size, 64 | 128 | 256);
    if problem.target.arch < 90 || !usual_size || op.mask.is_some() || op.scales.is_some() {
        return None;
    }
    let (consumers, stages) = (2, 2);
    let (rows, keys) = (64 * consumers, if size <= 128 { 128 } else { 64 });
    let barriers = 2 * (1 + 2 * stages);
    let shared_bytes = 2 * size * (rows + 2 * stages * keys) + 8 * barriers;
    let run = problem.keys_in_one_page(keys);
    let map = |tensor, height| tensor_map(problem, tensor, height);
    let constants = [("ROWS", rows), ("KEYS", keys), ("BOX", run), ("STAGES", stages), ("SHARED_BYTES", shared_bytes)];
    let files = [FRAGMENTS, HOPPER, FLASH, include_str!("flash_wgmma.cu")];
    Some(Dispatch {
        args: vec![problem.argument(), map(&op.q, rows)?, map(&op.k, run)?, map(&op.v, run)?],
        source: problem.source(&constants, &files),
        entry: "attention_flash_wgmma",
        grid: [work_items(problem, rows).min(problem.target.multiprocessors), 1, 1],
        threads: 128 * (consumers + 1),
        shared_bytes,
    })
}

/// A TMA tensor map whose boxes are `height` rows of a slab, unless an axis repeats or runs backward.
fn tensor_map(problem: &Problem, tensor: &Tensor, height: usize) -> Option<Arg> {
    let step_bytes = |(size, stride): (usize, i64)| match size {
        1 => Some(16),
        _ => (1..1 << 39).contains(&stride).then_some(2 * stride as u64),
    };
    Some(Arg::TensorMap(Box::new(TensorMap {
        base: Place::of(tensor, problem.dtype),
        dtype: problem.dtype,
        dims: tensor.layout.shape.iter().rev().map(|&size| size as u64).collect(),
        strides: tensor.layout.axes().rev().skip(1).map(step_bytes).collect::<Option<_>>()?,
        tile: vec![SLAB as u32, height as u32, 1, 1],
        swizzle: 2 * SLAB as u32,
    })))
}
