//! Attention over paged keys and values, without a score matrix.
//!
//! The queries of all heads that share a key head form the *rows* of one problem, so keys and values are read once
//! for them. Few rows take the `decode` path and many the `prefill` path.

mod cache;
mod decode;
mod prefill;
mod score;
mod softmax;

use std::ops::Range;

use ferrofuse_ir::{Attention, DType, Param};
use half::{bf16, f16};

use crate::InstructionSet;
use crate::memory::Address;
use crate::pool::Cost;
use crate::product::Products;
use crate::program::Routine;
use crate::view::View;
use cache::{Cache, Dequantize};
use score::Modifier;
use softmax::{ROWS, Softmax};

/// The most rows that the decode path takes.
const FEW_ROWS: usize = 12;

pub(crate) struct Plan {
    op: Attention,
    products: &'static Products,
    softmax: Softmax,
    dequantize: Dequantize,
    modifier: Option<Modifier>,
    mask_type: DType,
    sink_type: DType,
}

/// One launch.
struct Problem<'a> {
    op: &'a Attention,
    products: &'static Products,
    softmax: Softmax,
    cost: Cost,
    scale: f32,
    q: View<4>,
    k: Cache,
    v: Cache,
    page_table: Option<View<2>>,
    lengths: Option<View<1>>,
    mask: Option<(View<4>, DType)>,
    modifier: Option<(&'a Modifier, Vec<View<4>>)>,
    sinks: Option<(View<3>, DType)>,
    out: Address,
    log_sum_exp: Option<Address>,
    /// The query heads for each key head.
    group: usize,
}

/// One key head of one sequence. Its row `r` is query `r / group` of the group's head `r % group`.
struct Head<'a> {
    problem: &'a Problem<'a>,
    sequence: usize,
    head: usize,
    length: usize,
}

/// Keys that lie in one page.
struct Span {
    keys: Range<usize>,
    /// The page, the head and the slot of the first.
    place: [usize; 3],
}

impl Plan {
    pub fn new(op: &Attention, params: &[Param], set: InstructionSet) -> Plan {
        let (dtype, score_stride) = (params[op.out].dtype, if has_few_rows(op) { 1 } else { ROWS });
        Plan {
            op: op.clone(),
            products: Products::new(set, dtype),
            softmax: Softmax::new(set),
            dequantize: cache::dequantizer(set, dtype),
            modifier: op.score.as_ref().map(|score| Modifier::new(op, score, params, score_stride, set)),
            mask_type: op.mask.as_ref().map_or(DType::Bool, |mask| params[mask.param].dtype),
            sink_type: op.sinks.as_ref().map_or(dtype, |sinks| params[sinks.param].dtype),
        }
    }
}

fn has_few_rows(op: &Attention) -> bool {
    let ([_, heads, queries, _], [_, kv_heads]) = (op.q.dims(), op.k.dims());
    queries * heads / kv_heads <= FEW_ROWS
}

impl Routine for Plan {
    fn cost(&self) -> Cost {
        let [batch, heads, queries, key_size] = self.op.q.dims();
        let [_, kv_heads, _, value_size] = self.op.v.dims();
        let elements = (batch * kv_heads * (key_size + value_size)).saturating_mul(self.op.capacity());
        self.products.cost(elements, 2 * queries * heads / kv_heads)
    }

    unsafe fn run(&self, params: &[Address]) {
        let Plan { ref op, products, softmax, dequantize, ref modifier, mask_type, sink_type } = *self;
        let q = View::new(&op.q, params, products.size);
        let [k, v] = [(&op.k, 0), (&op.v, 1)].map(|(tensor, which)| {
            Cache::new(tensor, op.scales.as_ref().map(|scales| &scales[which]), params, products.size, dequantize)
        });
        let problem = Problem {
            op,
            products,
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

impl Problem<'_> {
    fn rows(&self) -> usize {
        self.q.dims[2] * self.group
    }

    /// Whether every score must go through [`Head::adjust`].
    fn adjusts_scores(&self) -> bool {
        self.mask.is_some() || self.modifier.is_some()
    }

    /// The key heads of all sequences.
    fn heads(&self) -> impl Iterator<Item = Head<'_>> {
        let capacity = self.op.capacity();
        (0..self.q.dims[0]).flat_map(move |sequence| {
            // SAFETY: there is a length for each sequence.
            let given = self.lengths.map(|lengths| unsafe { lengths.get::<i32>([sequence]) }.max(0) as usize);
            let length = given.map_or(capacity, |length| length.min(capacity));
            (0..self.k.view.dims[1]).map(move |head| Head { problem: self, sequence, head, length })
        })
    }
}

impl Head<'_> {
    /// The query head and the query of a row.
    fn split(&self, row: usize) -> (usize, usize) {
        let group = self.problem.group;
        (self.head * group + row % group, row / group)
    }

    fn query(&self, row: usize) -> Address {
        let (head, query) = self.split(row);
        self.problem.q.at([self.sequence, head, query, 0])
    }

    /// A row's place among the results.
    fn number(&self, row: usize) -> usize {
        let ((head, query), [_, heads, queries, _]) = (self.split(row), self.problem.q.dims);
        (self.sequence * queries + query) * heads + head
    }

    fn out(&self, row: usize) -> Address {
        self.problem.out.element((self.number(row) * self.problem.v.length()) as i64, self.problem.products.size)
    }

    /// The peak and the total with which a row's softmax starts: those of its sink, if it has one.
    fn before_keys(&self, row: usize) -> (f32, f32) {
        let (head, query) = self.split(row);
        // SAFETY: there is a sink for each query.
        match self.problem.sinks.map(|sinks| unsafe { float_at(sinks, [self.sequence, head, query]) }) {
            None | Some(f32::NEG_INFINITY) => (f32::MIN, 0.0),
            Some(sink) => (sink, 1.0),
        }
    }

    /// Writes a row's log-sum-exp, if that is a result. It must belong to the caller.
    unsafe fn write_log_sum_exp(&self, row: usize, peak: f32, total: f32) {
        if let Some(results) = self.problem.log_sum_exp {
            // SAFETY: there is one for each row, and this one is the caller's.
            unsafe { *results.at::<f32>(self.number(row) as i64) = peak + total.ln() };
        }
    }

    /// The keys that a row sees, apart from the mask. Neither end falls from one row to the next.
    fn visible(&self, row: usize) -> Range<usize> {
        let Problem { op, q, .. } = self.problem;
        let past = (self.length + self.split(row).1 + 1).saturating_sub(q.dims[2]);
        op.window.map_or(0, |window| past.saturating_sub(window))..if op.causal { past } else { self.length }
    }

    /// The keys that any of some rows sees, apart from the mask.
    fn visible_to_any(&self, rows: &Range<usize>) -> Range<usize> {
        self.visible(rows.start).start..self.visible(rows.end - 1).end
    }

    /// Some keys, page by page, and at most `longest` at a time.
    fn spans(&self, mut keys: Range<usize>, longest: usize) -> impl Iterator<Item = Span> {
        let Problem { k, page_table, .. } = self.problem;
        let [pages, _, page_size, _] = k.view.dims;
        std::iter::from_fn(move || {
            let first = keys.clone().next()?;
            let (number, slot) = (first / page_size, first % page_size);
            // SAFETY: the table has an entry for each page within a sequence's capacity.
            let listed = page_table.map(|table| unsafe { table.get::<i32>([self.sequence, number]) }.max(0) as usize);
            let place = [listed.map_or(self.sequence, |page| page.min(pages - 1)), self.head, slot];
            keys.start = keys.end.min(first + longest.min(page_size - slot));
            Some(Span { keys: first..keys.start, place })
        })
    }

    /// Scales a row's products with some keys, which lie `stride` apart. Then applies the score body, the mask and what
    /// the row can see.
    unsafe fn adjust(&self, row: usize, keys: Range<usize>, scores: *mut f32, stride: usize) {
        let (visible, (head, query), mut scale) = (self.visible(row), self.split(row), self.problem.scale);
        if let Some((modifier, tables)) = &self.problem.modifier {
            let rows = tables.iter().map(|table| table.at([self.sequence, head, query, 0]));
            let position = (self.length + query).wrapping_sub(self.problem.q.dims[2]) as i32;
            // SAFETY: the caller vouches for the scores, and the modifier was made for this path's stride.
            unsafe { modifier.apply(rows, position, keys.clone(), scores) };
            if self.problem.mask.is_none() && visible.start <= keys.start && keys.end <= visible.end {
                return;
            }
            scale = 1.0;
        }
        for (i, key) in keys.enumerate() {
            let index = [self.sequence, head, query, key];
            // SAFETY: the mask has an element of its type for each key, and the caller vouches for the scores.
            unsafe {
                let bias = match self.problem.mask {
                    _ if !visible.contains(&key) => f32::NEG_INFINITY,
                    Some((mask, DType::Bool)) if mask.get::<u8>(index) == 0 => f32::NEG_INFINITY,
                    None | Some((_, DType::Bool)) => 0.0,
                    Some(biases) => float_at(biases, index),
                };
                let score = scores.add(i * stride);
                *score = if bias == f32::NEG_INFINITY { bias } else { *score * scale + bias };
            }
        }
    }
}

/// An element of a view of this float type. The index must be in range.
#[inline(always)]
unsafe fn float_at<const N: usize>((view, dtype): (View<N>, DType), index: [usize; N]) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::BF16 => view.get::<bf16>(index).to_f32(),
            DType::F16 => view.get::<f16>(index).to_f32(),
            _ => view.get(index),
        }
    }
}
