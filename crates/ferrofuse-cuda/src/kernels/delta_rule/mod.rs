//! Plans the launches of [`DeltaRule`]: in chunks on the tensor cores where that pays, and else a token at a time.

#[cfg(test)]
mod tests;

use ferrofuse_ir::{BackendError, DType, DeltaRule, DeltaRuleSizes, Param, Result};

use super::sequence::{self, FRAGMENTS, shared_tile_bytes, view};
use crate::plan::{Arg, Dispatch, LaunchPlan, Place, Target};

const CHUNK: usize = DeltaRuleSizes::CHUNK_SIZE;

/// From this length on, two launches over a padded chunk take less time than the token loop.
const MIN_CHUNKED_TOKENS: usize = 16;

/// The rows of a state that a warp of `recurrent.cu` has registers for.
const WARP_ROWS: usize = 64;

/// A delta rule and its sizes.
struct Problem<'a> {
    op: &'a DeltaRule,
    sizes: DeltaRuleSizes,
}

pub fn plan(op: &DeltaRule, params: &[Param], target: &Target) -> Result<LaunchPlan> {
    let ([batch, tokens, key_heads, key_size], [_, _, value_heads, value_size]) = (op.q.dims(), op.v.dims());
    sequence::check_counts("the delta rule", &[("values", batch * tokens * value_heads), ("states", op.states)])?;
    let dtype = params[op.q.param].dtype;
    let sizes = DeltaRuleSizes::new(batch, tokens).heads(key_heads, value_heads).head_sizes(key_size, value_size);
    let problem = Problem { op, sizes: sizes.dtype(dtype) };

    let suits_chunks = tokens >= MIN_CHUNKED_TOKENS && !op.normalizes;
    let tuned = suits_chunks && sequence::suits_tensor_cores([&op.q, &op.k, &op.v], 1, dtype, target);
    let scan = if tuned { problem.scan(2, target).or_else(|| problem.scan(1, target)) } else { None };
    let mut plan = LaunchPlan::default();
    match scan {
        Some(scan) => {
            let scratch = problem.sizes.scratch_plan().map_err(|error| BackendError::Unsupported(error.to_string()))?;
            let scratch = Arg::Struct(scratch.buffers.iter().map(|buffer| plan.scratch(buffer.bytes).into()).collect());
            for mut dispatch in [problem.prepare(), scan] {
                dispatch.args.push(scratch.clone());
                plan.dispatch(dispatch);
            }
        }
        None => plan.dispatch(problem.recurrent()),
    }
    Ok(plan)
}

impl Problem<'_> {
    /// The value heads of all sequences.
    fn heads(&self) -> usize {
        self.sizes.batch * self.sizes.value_heads
    }

    fn recurrent(&self) -> Dispatch {
        // More warps shorten the loads of a lone token, but each thread repeats the sum over the block.
        let one_token = self.sizes.length == 1;
        let is_alone = one_token && self.sizes.batch == 1;
        let (warps, column_lanes) = (if is_alone { 8 } else { self.sizes.key_size.div_ceil(WARP_ROWS) }, 8);
        let columns = if self.sizes.value_size.is_multiple_of(4) { 4 } else { 1 };
        let slices = self.sizes.value_size.div_ceil(column_lanes * columns);
        let constants = [
            ("WARPS", warps),
            ("COLUMNS", columns),
            ("SLICES", slices),
            ("ONE_TOKEN", one_token.into()),
            ("NORMALIZES", self.op.normalizes.into()),
        ];
        let eps = format!("constexpr f32 NORM_EPS = {:e}f;\n", DeltaRule::NORM_EPS);
        let source = self.source(&constants, &[&eps, include_str!("recurrent.cu")]);
        self.dispatch("delta_rule_recurrent", source, self.heads() * slices, warps)
    }

    fn prepare(&self) -> Dispatch {
        let source = self.source(&[], &[FRAGMENTS, include_str!("chunks.cu"), include_str!("prepare.cu")]);
        self.dispatch("delta_rule_prepare", source, self.heads() * self.sizes.length.div_ceil(CHUNK), 2)
    }

    /// The launch of `scan.cu` with this many pairs of warps in a block, if a chunk fits in shared memory.
    fn scan(&self, pairs: usize, target: &Target) -> Option<Dispatch> {
        let (key_width, slice, producer_warps) = (self.sizes.key_size.next_multiple_of(16), 16 * pairs, 4);
        let matrices = [key_width, key_width, slice, CHUNK, CHUNK].map(|width| shared_tile_bytes(CHUNK, width));
        let stage_bytes = matrices.iter().sum::<usize>() + 2 * CHUNK * DType::F32.size();
        let exchange_bytes = slice * (key_width + 2 * CHUNK) * self.sizes.dtype.size();
        let bytes = |stages: usize| stages * stage_bytes + exchange_bytes;
        let stages = (1..=3).rev().find(|&stages| bytes(stages) <= target.shared_bytes)?;
        let (shared_bytes, slices) = (bytes(stages), self.sizes.value_size.div_ceil(slice));
        let constants = [
            ("PAIRS", pairs),
            ("SLICES", slices),
            ("STAGES", stages),
            ("KEY_WIDTH", key_width),
            ("SHARED_BYTES", shared_bytes),
        ];
        let source = self.source(&constants, &[FRAGMENTS, include_str!("chunks.cu"), include_str!("scan.cu")]);
        let dispatch = self.dispatch("delta_rule_scan", source, self.heads() * slices, 2 * pairs + producer_warps);
        Some(Dispatch { shared_bytes, ..dispatch })
    }

    /// The text of a kernel that is made of `problem.cu` and these files.
    fn source(&self, constants: &[(&str, usize)], files: &[&str]) -> String {
        let DeltaRuleSizes { key_heads, value_heads, key_size, value_size, dtype, .. } = self.sizes;
        let common = [
            ("KEY_HEADS", key_heads),
            ("VALUE_HEADS", value_heads),
            ("KEY_SIZE", key_size),
            ("VALUE_SIZE", value_size),
            ("SLOTS", self.op.slots.is_some().into()),
        ];
        sequence::source(dtype, &[&common, constants].concat(), &[&[include_str!("problem.cu")], files].concat())
    }

    /// A launch whose first argument is the `Problem` of `problem.cu`.
    fn dispatch(&self, entry: &'static str, source: String, blocks: usize, warps: usize) -> Dispatch {
        let (op, dtype) = (self.op, self.sizes.dtype);
        let inputs = [(&op.q, dtype), (&op.k, dtype), (&op.v, dtype), (&op.g, DType::F32), (&op.beta, DType::F32)];
        let mut fields: Vec<_> =
            inputs.into_iter().flat_map(|(tensor, dtype)| view::<3>(Some(tensor), dtype)).collect();
        fields.extend([op.state, op.out].map(|param| Arg::from(Place::Param(param, 0))));
        fields.extend(view::<1>(op.slots.as_ref(), DType::I32));
        fields.extend([self.sizes.length, op.states].map(Arg::int));
        let args = vec![Arg::Struct(fields)];
        Dispatch { source, entry, grid: [blocks, 1, 1], threads: 32 * warps, shared_bytes: 0, args }
    }
}
