//! Attention over paged keys and values, without a score matrix.
//!
//! The queries of all heads that share a key head form the *rows* of one problem, so keys and values are read once
//! for them. Few rows take the `decode` path and many the `prefill` path.

mod decode;
mod prefill;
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
use softmax::Softmax;

/// The most rows that the decode path takes.
const FEW_ROWS: usize = 12;

pub(crate) struct Plan {
    op: Attention,
    products: &'static Products,
    softmax: Softmax,
    mask_type: DType,
}

/// One launch.
struct Problem<'a> {
    op: &'a Attention,
    products: &'static Products,
    softmax: Softmax,
    cost: Cost,
    scale: f32,
    q: View<4>,
    k: View<4>,
    v: View<4>,
    page_table: Option<View<2>>,
    lengths: Option<View<1>>,
    mask: Option<(View<4>, DType)>,
    out: Address,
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
    k: Address,
    v: Address,
}

impl Plan {
    pub fn new(op: &Attention, params: &[Param], set: InstructionSet) -> Plan {
        Plan {
            op: op.clone(),
            products: Products::new(set, params[op.out].dtype),
            softmax: Softmax::new(set),
            mask_type: op.mask.as_ref().map_or(DType::Bool, |mask| params[mask.param].dtype),
        }
    }
}

impl Routine for Plan {
    fn cost(&self) -> Cost {
        let [batch, heads, queries, key_size] = self.op.q.dims();
        let [_, kv_heads, _, value_size] = self.op.v.dims();
        let elements = (batch * kv_heads * (key_size + value_size)).saturating_mul(self.op.capacity());
        self.products.cost(elements, 2 * queries * heads / kv_heads)
    }

    unsafe fn run(&self, params: &[Address]) {
        let Plan { ref op, products, softmax, mask_type } = *self;
        let [q, k, v] = [&op.q, &op.k, &op.v].map(|tensor| View::new(tensor, params, products.size));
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
            out: params[op.out],
            group: q.dims[1] / k.dims[1],
        };
        if problem.rows() <= FEW_ROWS { decode::run(&problem) } else { prefill::run(&problem) }
    }
}

impl Problem<'_> {
    fn rows(&self) -> usize {
        self.q.dims[2] * self.group
    }

    /// The key heads of all sequences.
    fn heads(&self) -> impl Iterator<Item = Head<'_>> {
        let capacity = self.op.capacity();
        (0..self.q.dims[0]).flat_map(move |sequence| {
            // SAFETY: there is a length for each sequence.
            let given = self.lengths.map(|lengths| unsafe { lengths.get::<i32>([sequence]) }.max(0) as usize);
            let length = given.map_or(capacity, |length| length.min(capacity));
            (0..self.k.dims[1]).map(move |head| Head { problem: self, sequence, head, length })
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

    fn out(&self, row: usize) -> Address {
        let ((head, query), [_, heads, queries, _]) = (self.split(row), self.problem.q.dims);
        let line = (self.sequence * queries + query) * heads + head;
        self.problem.out.element((line * self.problem.v.dims[3]) as i64, self.problem.products.size)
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

    /// Some keys, page by page.
    fn spans(&self, mut keys: Range<usize>) -> impl Iterator<Item = Span> {
        let Problem { k, v, page_table, .. } = self.problem;
        let [pages, _, page_size, _] = k.dims;
        std::iter::from_fn(move || {
            let first = keys.clone().next()?;
            let (number, slot) = (first / page_size, first % page_size);
            // SAFETY: the table has an entry for each page within a sequence's capacity.
            let listed = page_table.map(|table| unsafe { table.get::<i32>([self.sequence, number]) }.max(0) as usize);
            let index = [listed.map_or(self.sequence, |page| page.min(pages - 1)), self.head, slot, 0];
            keys.start = keys.end.min(first + page_size - slot);
            Some(Span { keys: first..keys.start, k: k.at(index), v: v.at(index) })
        })
    }

    /// Scales a row's scores for some keys, which lie `stride` apart, and applies the mask and what the row can see.
    unsafe fn mask(&self, row: usize, keys: Range<usize>, scores: *mut f32, stride: usize) {
        let (visible, (head, query)) = (self.visible(row), self.split(row));
        for (i, key) in keys.enumerate() {
            let index = [self.sequence, head, query, key];
            // SAFETY: the mask has an element of its type for each key, and the caller vouches for the scores.
            unsafe {
                let bias = match self.problem.mask {
                    _ if !visible.contains(&key) => f32::NEG_INFINITY,
                    Some((mask, DType::F32)) => mask.get::<f32>(index),
                    Some((mask, DType::BF16)) => mask.get::<bf16>(index).to_f32(),
                    Some((mask, DType::F16)) => mask.get::<f16>(index).to_f32(),
                    Some((mask, _)) if mask.get::<u8>(index) == 0 => f32::NEG_INFINITY,
                    _ => 0.0,
                };
                let score = scores.add(i * stride);
                *score = if bias == f32::NEG_INFINITY { bias } else { *score * self.problem.scale + bias };
            }
        }
    }
}
