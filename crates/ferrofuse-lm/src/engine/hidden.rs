//! Caches the last hidden state of each cached prompt, indexed by the page in which the prompt ends.
//!
//! A pass over the last token alone rounds differently from the prefill chunk that first computed it. With the state
//! cached, a repeated prompt needs no pass, and its reply starts from the same bits.

use ferrofuse::{Array, async_eval, eval};

use super::packing::PackedRow;
use crate::Result;
use crate::model::Model;

/// `[pages, hidden_size]`.
pub(super) struct HiddenStates(Array);

impl HiddenStates {
    pub fn new(model: &Model, pages: usize) -> Result<HiddenStates> {
        let states = model.device().scope(|| Array::zeros(&[pages, model.decoder().hidden_size()], model.dtype()));
        eval(&states)?;
        Ok(HiddenStates(states))
    }

    pub fn bytes_per_page(model: &Model) -> u64 {
        (model.decoder().hidden_size() * model.dtype().size()) as u64
    }

    /// Queues a store of the states of the rows that end their prompts. `last` is `[rows, hidden_size]`.
    pub fn keep(&mut self, rows: &[PackedRow], last: &Array) -> Result<()> {
        let ends = rows.iter().filter_map(|placed| Some((placed.row.prompt_end()? as i32, placed.last as i32)));
        let (pages, indices): (Vec<i32>, Vec<i32>) = ends.unzip();
        if pages.is_empty() || self.0.size() == 0 {
            return Ok(());
        }
        let states = last.take(&Array::from_slice(&indices, &[indices.len()]), 0);
        self.0 = self.0.put(0, &[&Array::from_slice(&pages, &[pages.len(), 1])], &states);
        Ok(async_eval(&self.0)?)
    }

    /// Queues a copy of one state, so that nothing else references the table when it is next written in place.
    pub fn recall(&self, page: usize) -> Result<Array> {
        let hidden = self.0.take(&Array::from([page as i32]), 0);
        async_eval(&hidden)?;
        Ok(hidden)
    }
}
