//! The memory that a session takes, worked out from arrays that are never evaluated.

use ferrofuse::{Array, Arrays};

use super::layout::Layout;
use super::step::{Chunk, State, Steps};
use crate::{Cache, Model, Result, Sampler, Sampling, memory};

/// Devices allocate in multiples of this many bytes.
const ALIGNMENT: usize = 256;
/// Room for the tokens in flight, the lengths and the rotation's frequencies.
const ODDS_AND_ENDS: usize = 16 * ALIGNMENT;
/// A small input or result may be held twice while the host runs ahead, and once more by the compiled step.
const COPIES: u64 = 3;

/// The bytes of the cache and its page table when `batch` sequences have `context` tokens each.
pub(crate) fn cache_bytes(model: &Model, batch: usize, context: usize) -> u64 {
    let layout = Layout::new(model, batch);
    let table = (batch * Layout::table_width(context) * size_of::<i32>()).next_multiple_of(ALIGNMENT);
    memory::bytes(&Cache::new(model, layout.cache_size(context))).saturating_add(table as u64)
}

/// What the cache holds twice while it grows to that size: one array. The steps give up their scratch meanwhile.
pub(crate) fn growth_bytes(model: &Model, batch: usize, context: usize) -> u64 {
    let size = Layout::new(model, batch).cache_size(Layout::capacity_before(context));
    Cache::new(model, size).largest_paged_bytes() as u64
}

/// The most bytes that such a run needs besides the weights and the cache.
pub(crate) fn scratch_bytes(model: &Model, batch: usize, context: usize) -> Result<u64> {
    model.device().scope(|| {
        let layout = Layout::new(model, batch);
        let mut state = State::new(model, layout, context);
        let longest_pass = Some(Chunk::new(&vec![&[][..]; batch], layout.rounded(layout.chunk.min(context))));
        let every_stage =
            Sampling { repetition_penalty: 2.0, temperature: 1.0, top_k: 2, top_p: 0.5, ..Sampling::default() };

        // The steps share their scratch.
        let (steps, mut in_steps) = (Steps::new(model), 0);
        for sampling in [Sampling::default(), every_stage] {
            state.sampler = Sampler::new(&vec![sampling; batch], model.vocabulary())?;
            for chunk in [&longest_pass, &None] {
                in_steps = in_steps.max(steps.sample.memory(&state, chunk)?);
            }
        }
        // Other sampling packs a little differently, and a device may hand out a slightly larger block that it has.
        in_steps += in_steps / 16;

        let small = memory::bytes(&state.sampler) + COPIES * memory::bytes(&longest_pass);
        let rounding = |array: &Array| array.nbytes().next_multiple_of(ALIGNMENT) - array.nbytes();
        let rounding: usize = (model.decoder(), &state.cache).arrays().into_iter().map(rounding).sum();
        Ok((in_steps + rounding + ODDS_AND_ENDS) as u64 + small)
    })
}
