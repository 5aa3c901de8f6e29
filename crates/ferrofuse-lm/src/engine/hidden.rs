//! Keeps the last hidden state of each cached prompt, by the page in which the prompt ends.
//!
//! A pass over the last token alone rounds differently from the chunk that first held it. With the state kept, a prompt
//! that comes again needs no pass, and its reply starts from the same bits.

use ferrofuse::{Array, async_eval, eval};

use super::work::Row;
use crate::{Model, Result};

/// `[pages, width]`.
pub(super) struct HiddenStates(Array);

impl HiddenStates {
    pub fn new(model: &Model, pages: usize) -> Result<HiddenStates> {
        let states = model.device().scope(|| Array::zeros(&[pages, model.decoder().width()], model.dtype()));
        eval(&states)?;
        Ok(HiddenStates(states))
    }

    pub fn bytes_per_page(model: &Model) -> u64 {
        (model.decoder().width() * model.dtype().size()) as u64
    }

    /// Starts to store the state after a row, `[1, width]`, if that ends its prompt.
    pub fn keep(&mut self, row: &Row, hidden: &Array) -> Result<()> {
        let Some(page) = row.prompt_end() else { return Ok(()) };
        self.0 = self.0.put(0, &[&Array::scalar(page as i32)], hidden);
        Ok(async_eval(&self.0)?)
    }

    /// Starts to copy a state out, so that nothing else holds the others when one is next written.
    pub fn recall(&self, page: usize) -> Result<Array> {
        let hidden = self.0.take(&Array::from([page as i32]), 0);
        async_eval(&hidden)?;
        Ok(hidden)
    }
}
