//! One launch of attention, bound to its memory: which keys each row sees, and where its query and results are.

use std::ops::Range;

use ferrofuse_ir::{Attention, DType};
use half::{bf16, f16};

use super::kv_cache::{KvCache, PageSpan};
use super::score::ScoreModifier;
use super::softmax::{Softmax, SoftmaxState};
use crate::dense::DenseLoops;
use crate::memory::Address;
use crate::pool::Cost;
use crate::view::View;

/// One launch.
pub(super) struct Problem<'a> {
    pub op: &'a Attention,
    pub loops: &'static DenseLoops,
    pub softmax: Softmax,
    pub cost: Cost,
    pub scale: f32,
    pub q: View<4>,
    pub k: KvCache,
    pub v: KvCache,
    pub page_table: Option<View<2>>,
    pub lengths: Option<View<1>>,
    pub mask: Option<(View<4>, DType)>,
    pub modifier: Option<(&'a ScoreModifier, Vec<View<4>>)>,
    pub sinks: Option<(View<3>, DType)>,
    pub out: Address,
    pub log_sum_exp: Option<Address>,
    /// The query heads for each KV head.
    pub group: usize,
}

/// One KV head of one sequence. Its row `r` is query `r / group` of the group's head `r % group`.
pub(super) struct KvHead<'a> {
    pub problem: &'a Problem<'a>,
    pub sequence: usize,
    pub head: usize,
    pub length: usize,
}

impl Problem<'_> {
    pub fn rows(&self) -> usize {
        self.q.dims[2] * self.group
    }

    /// Whether every score must go through [`KvHead::adjust`].
    pub fn adjusts_scores(&self) -> bool {
        self.mask.is_some() || self.modifier.is_some()
    }

    /// The KV heads of all sequences.
    pub fn heads(&self) -> Vec<KvHead<'_>> {
        let (capacity, mut heads) = (self.op.capacity(), Vec::new());
        for sequence in 0..self.q.dims[0] {
            // SAFETY: there is a length for each sequence.
            let given = self.lengths.map(|lengths| unsafe { lengths.get::<i32>([sequence]) }.max(0) as usize);
            let length = given.map_or(capacity, |length| length.min(capacity));
            for head in 0..self.k.view.dims[1] {
                heads.push(KvHead { problem: self, sequence, head, length });
            }
        }
        heads
    }
}

impl KvHead<'_> {
    /// The query head and the query of a row.
    fn split(&self, row: usize) -> (usize, usize) {
        let group = self.problem.group;
        (self.head * group + row % group, row / group)
    }

    pub fn query(&self, row: usize) -> Address {
        let (head, query) = self.split(row);
        self.problem.q.at([self.sequence, head, query, 0])
    }

    /// A row's index among the results.
    fn result_index(&self, row: usize) -> usize {
        let ((head, query), [_, heads, queries, _]) = (self.split(row), self.problem.q.dims);
        (self.sequence * queries + query) * heads + head
    }

    pub fn out(&self, row: usize) -> Address {
        self.problem.out.element((self.result_index(row) * self.problem.v.length()) as i64, self.problem.loops.size)
    }

    /// The state in which a row's softmax starts: that of its attention sink, if it has one.
    pub fn initial_state(&self, row: usize) -> SoftmaxState {
        let (head, query) = self.split(row);
        // SAFETY: there is a sink for each query.
        match self.problem.sinks.map(|sinks| unsafe { float_at(sinks, [self.sequence, head, query]) }) {
            None | Some(f32::NEG_INFINITY) => SoftmaxState { max: f32::MIN, total: 0.0 },
            Some(sink) => SoftmaxState { max: sink, total: 1.0 },
        }
    }

    /// Writes a row's log-sum-exp, if that is a result. It must belong to the caller.
    pub unsafe fn write_log_sum_exp(&self, row: usize, max: f32, total: f32) {
        if let Some(results) = self.problem.log_sum_exp {
            // SAFETY: there is one for each row, and this one is the caller's.
            unsafe { *results.at::<f32>(self.result_index(row) as i64) = max + total.ln() };
        }
    }

    /// The keys that a row sees, apart from the mask. Neither end decreases from one row to the next.
    pub fn visible(&self, row: usize) -> Range<usize> {
        let Problem { op, q, .. } = self.problem;
        let past = (self.length + self.split(row).1 + 1).saturating_sub(q.dims[2]);
        op.window.map_or(0, |window| past.saturating_sub(window))..if op.causal { past } else { self.length }
    }

    /// The keys that any of some rows sees, apart from the mask.
    pub fn visible_to_any(&self, rows: &Range<usize>) -> Range<usize> {
        self.visible(rows.start).start..self.visible(rows.end - 1).end
    }

    /// Some keys, page by page, and at most `longest` at a time.
    pub fn spans(&self, mut keys: Range<usize>, longest: usize) -> impl Iterator<Item = PageSpan> {
        let Problem { k, page_table, .. } = self.problem;
        let [pages, _, page_size, _] = k.view.dims;
        std::iter::from_fn(move || {
            let first = keys.clone().next()?;
            let (number, slot) = (first / page_size, first % page_size);
            // SAFETY: the table has an entry for each page within a sequence's capacity.
            let listed = page_table.map(|table| unsafe { table.get::<i32>([self.sequence, number]) }.max(0) as usize);
            let page = listed.map_or(self.sequence, |page| page.min(pages - 1));
            keys.start = keys.end.min(first + longest.min(page_size - slot));
            Some(PageSpan { keys: first..keys.start, page, head: self.head, slot })
        })
    }

    /// Scales a row's products with some keys, which are `stride` apart. Then applies the score body, the mask,
    /// causality and the window.
    pub unsafe fn adjust(&self, row: usize, keys: Range<usize>, scores: *mut f32, stride: usize) {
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
