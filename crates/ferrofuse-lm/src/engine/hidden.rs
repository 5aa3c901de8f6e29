//! Keeps the last hidden state of each cached prompt, by the page in which the prompt ends.
//!
//! A pass over the last token alone rounds differently from the chunk that first held it. With the state kept, a prompt
//! that comes again needs no pass, and its reply starts from the same bits.

use ferrofuse::{Array, async_eval, eval};

use super::packing::Placed;
use crate::Result;
use crate::model::Model;

/// `[pages, width]`.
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

    /// Starts to store the states after those rows of a pass that end their prompts. `last` is `[rows, width]`.
    pub fn keep(&mut self, rows: &[Placed], last: &Array) -> Result<()> {
        let ends = rows.iter().filter_map(|placed| Some((placed.row.prompt_end()? as i32, placed.last as i32)));
        let (pages, places): (Vec<i32>, Vec<i32>) = ends.unzip();
        if pages.is_empty() || self.0.size() == 0 {
            return Ok(());
        }
        let states = last.take(&Array::from_slice(&places, &[places.len()]), 0);
        self.0 = self.0.put(0, &[&Array::from_slice(&pages, &[pages.len(), 1])], &states);
        Ok(async_eval(&self.0)?)
    }

    /// Starts to copy a state out, so that nothing else holds the others when one is next written.
    pub fn recall(&self, page: usize) -> Result<Array> {
        let hidden = self.0.take(&Array::from([page as i32]), 0);
        async_eval(&hidden)?;
        Ok(hidden)
    }
}
