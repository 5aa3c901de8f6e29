//! The settings and the inputs of [`Op::Attention`](super::Op).

use std::ops::Range;

use ferrofuse_ir::{Scalar, ScoreBody};

/// The settings, and which of the optional inputs are present.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionParams {
    pub scale: Scalar,
    pub causal: bool,
    pub window: Option<usize>,
    pub score: Option<ScoreBody>,
    pub gives_log_sum_exp: bool,
    pub has_scales: bool,
    pub has_page_table: bool,
    pub has_lengths: bool,
    pub has_mask: bool,
    pub has_sinks: bool,
}

/// An item for each input, under the names of [`ferrofuse_ir::Attention`]. A node lists them in this order.
pub(crate) struct AttentionInputs<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    pub scales: Option<[T; 2]>,
    pub page_table: Option<T>,
    pub lengths: Option<T>,
    pub mask: Option<T>,
    pub sinks: Option<T>,
    pub tables: Vec<T>,
}

impl AttentionParams {
    /// Names a list that has an item for each input.
    pub fn name<T>(&self, items: impl IntoIterator<Item = T>) -> AttentionInputs<T> {
        let mut items = items.into_iter();
        let mut next = || items.next().expect("an item for each input");
        AttentionInputs {
            q: next(),
            k: next(),
            v: next(),
            scales: self.has_scales.then(|| [next(), next()]),
            page_table: self.has_page_table.then(&mut next),
            lengths: self.has_lengths.then(&mut next),
            mask: self.has_mask.then(&mut next),
            sinks: self.has_sinks.then(&mut next),
            tables: items.collect(),
        }
    }

    /// The indices of the inputs whose first axis counts pages. Any page table comes next.
    pub fn paged_inputs(&self) -> Range<usize> {
        1..if self.has_scales { 5 } else { 3 }
    }
}

impl<T> AttentionInputs<T> {
    /// The inverse of [`AttentionParams::name`].
    pub fn into_list(self) -> Vec<T> {
        let AttentionInputs { q, k, v, scales, page_table, lengths, mask, sinks, tables } = self;
        let optional = [page_table, lengths, mask, sinks].into_iter().flatten();
        [q, k, v].into_iter().chain(scales.into_iter().flatten()).chain(optional).chain(tables).collect()
    }
}
