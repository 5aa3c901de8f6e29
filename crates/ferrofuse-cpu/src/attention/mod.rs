//! Attention over a paged KV cache with an online softmax, so without a score matrix.
//!
//! The queries of all heads that share a KV head (GQA) form the *rows* of one problem, so keys and values are read once
//! for them. Few rows take the `decode` path and many the `prefill` path.

mod decode;
mod kv_cache;
mod prefill;
mod problem;
mod score;
mod softmax;

use ferrofuse_ir::{Attention, DType, Param};

use crate::dense::DenseLoops;
use crate::memory::Address;
use crate::pool::Cost;
use crate::routine::Routine;
use crate::simd::InstructionSet;
use crate::view::View;
use kv_cache::{Dequantize, KvCache};
use problem::Problem;
use score::ScoreModifier;
use softmax::{ROWS, Softmax};

/// The most rows that the decode path takes.
const MAX_DECODE_ROWS: usize = 12;

pub(crate) struct AttentionRoutine {
    op: Attention,
    loops: &'static DenseLoops,
    softmax: Softmax,
    dequantize: Dequantize,
    modifier: Option<ScoreModifier>,
    mask_type: DType,
    sink_type: DType,
}

impl AttentionRoutine {
    pub fn new(op: &Attention, params: &[Param], set: InstructionSet) -> AttentionRoutine {
        let (dtype, score_stride) = (params[op.out].dtype, if has_few_rows(op) { 1 } else { ROWS });
        AttentionRoutine {
            op: op.clone(),
            loops: DenseLoops::new(set, dtype),
            softmax: Softmax::new(set),
            dequantize: kv_cache::dequantizer(set, dtype),
            modifier: op.score.as_ref().map(|score| ScoreModifier::new(op, score, params, score_stride, set)),
            mask_type: op.mask.as_ref().map_or(DType::Bool, |mask| params[mask.param].dtype),
            sink_type: op.sinks.as_ref().map_or(dtype, |sinks| params[sinks.param].dtype),
        }
    }
}

fn has_few_rows(op: &Attention) -> bool {
    let ([_, heads, queries, _], [_, kv_heads]) = (op.q.dims(), op.k.dims());
    queries * heads / kv_heads <= MAX_DECODE_ROWS
}

impl Routine for AttentionRoutine {
    fn cost(&self) -> Cost {
        let [batch, heads, queries, key_size] = self.op.q.dims();
        let [_, kv_heads, _, value_size] = self.op.v.dims();
        let elements = (batch * kv_heads * (key_size + value_size)).saturating_mul(self.op.capacity());
        self.loops.cost(elements, 2 * queries * heads / kv_heads)
    }

    unsafe fn run(&self, params: &[Address]) {
        let AttentionRoutine { ref op, loops, softmax, dequantize, ref modifier, mask_type, sink_type } = *self;
        let q = View::new(&op.q, params, loops.size);
        let k = KvCache::new(&op.k, op.scales.as_ref().map(|[keys, _]| keys), params, loops.size, dequantize);
        let v = KvCache::new(&op.v, op.scales.as_ref().map(|[_, values]| values), params, loops.size, dequantize);
        let problem = Problem {
            op,
            loops,
            softmax,
            cost: self.cost(),
            scale: op.scale.to_f64() as f32,
            q,
            k,
            v,
            page_table: op.page_table.as_ref().map(|table| View::new(table, params, size_of::<i32>())),
            lengths: op.lengths.as_ref().map(|lengths| View::new(lengths, params, size_of::<i32>())),
            mask: op.mask.as_ref().map(|mask| (View::new(mask, params, mask_type.size()), mask_type)),
            modifier: modifier.as_ref().map(|modifier| (modifier, modifier.tables(op, params))),
            sinks: op.sinks.as_ref().map(|sinks| (View::new(sinks, params, sink_type.size()), sink_type)),
            out: params[op.out],
            log_sum_exp: op.log_sum_exp.map(|param| params[param]),
            group: q.dims[1] / k.view.dims[1],
        };
        if has_few_rows(op) { decode::run(&problem) } else { prefill::run(&problem) }
    }
}
