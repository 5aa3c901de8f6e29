//! The memory that a batch of full sequences takes, worked out from arrays that are never evaluated.

use ferrofuse::{Array, Arrays, DType};

use super::budget::{Budget, PAGE_SIZE};
use super::choose::{Candidates, Choice, Chooser, LEAST_ADJUSTMENTS};
use super::draft::{Draft, longest_draft};
use super::packing::{Packer, Segment};
use super::policy::Policy;
use super::round::{Round, Rules, Verifier};
use super::runner::{self, Memory};
use super::steady::{Resident, Steady};
use super::work::Row;
use crate::cache::Cache;
use crate::model::Model;
use crate::sampling::{Sampler, Sampling};
use crate::{DraftKind, Result, bytes};

/// Devices allocate in multiples of this many bytes.
const ALIGNMENT: usize = 256;
/// Room for the tokens in flight, the lengths and the rotation's frequencies.
const SMALL_BUFFER_BYTES: usize = 24 * ALIGNMENT;
/// A small input or result may be held twice while the host runs ahead, and once more by the compiled pass.
const COPIES: u64 = 3;

/// The bytes of the cache and its page tables when `batch` sequences have `context` tokens each.
pub(crate) fn cache_bytes(model: &Model, batch: usize, context: usize) -> u64 {
    let budget = Budget::exact(model, batch, context);
    let table = (budget.pages * size_of::<i32>()).next_multiple_of(ALIGNMENT) as u64;
    let tables = COPIES * table * (1 + u64::from(budget.window.is_some()));
    bytes::total(&Cache::new(model, budget.cache_size(budget.pages))).saturating_add(tables)
}

/// What the cache holds twice while it grows to that size: one array. The passes give up their scratch meanwhile.
pub(crate) fn growth_bytes(model: &Model, batch: usize, context: usize) -> u64 {
    Cache::new(model, Budget::exact(model, batch, context).cache_size_before_full()).largest_paged_bytes() as u64
}

/// What an engine for one sequence holds beyond that cache, so that later prompts can resume.
pub(crate) fn reuse_bytes(model: &Model, context: usize) -> u64 {
    Budget::alone(model, context).cache_bytes(model).saturating_sub(Budget::exact(model, 1, context).cache_bytes(model))
}

/// The most bytes that such a run needs besides the weights and the cache.
pub(crate) fn scratch_bytes(model: &Model, batch: usize, context: usize) -> Result<u64> {
    model.device().scope(|| {
        let budget = Budget::exact(model, batch, context);
        let (memory, packer) = (Memory::new(model, budget.cache_size(budget.pages)), Packer::new(model, budget));
        let policy = Policy::of(model.device());
        let chunk = policy.chunk;

        // All passes share their scratch. The longest has one prompt, or as many as fit.
        let (forward, mut in_passes, mut inputs, mut resident) = (runner::compiled(model), 0, 0, 0);
        let (longest, _) = packer.share(context, chunk, chunk);
        let most_rows = batch.min(chunk / packer.share(2, chunk, chunk).1);
        let mut passes = vec![(0, 1, longest), (0, most_rows, context.min(chunk / most_rows))];
        if batch > 1 && model.generates() {
            // Beside replies, each layer joins the results of the two rectangles.
            passes.push((batch - 1, 1, context.min(policy.chunk_beside_replies)));
        }
        for (replies, rows, length) in passes {
            for (mut input, _) in packer.pack(blank_rows(replies, 1), blank_rows(rows, length), 0) {
                inputs = inputs.max(bytes::total(&input));
                input.replies.iter_mut().chain(&mut input.prompts).for_each(|segment| widen(segment, context));
                in_passes = in_passes.max(forward.memory(&memory, &input)?);
            }
        }
        if model.generates() {
            let mut replies = packer.replies_alone(&blank_rows(batch, 1), 0);
            widen(&mut replies, context);
            let sampler = every_stage(model, batch, 2.0)?;
            resident = bytes::total(&sampler);
            in_passes = in_passes.max(choosing_bytes(model, &memory, replies, sampler)?);
            if model.options.draft != DraftKind::None {
                let (in_round, results) = round_bytes(model, &memory, packer, batch, context)?;
                (in_passes, resident) = (in_passes.max(in_round), resident + COPIES * results);
            }
        }
        // Other sampling packs a little differently, and a device may hand out a slightly larger block that it has.
        in_passes += in_passes / 16;

        let hidden_states = (batch * model.decoder().hidden_size() * model.dtype().size()) as u64;
        let rounding = |array: &Array| array.nbytes().next_multiple_of(ALIGNMENT) - array.nbytes();
        let rounding: usize = (model.decoder(), &memory).arrays().into_iter().map(rounding).sum();
        Ok((in_passes + rounding + SMALL_BUFFER_BYTES) as u64 + resident + COPIES * (inputs + hidden_states))
    })
}

/// The scratch of a decode step and of its choice.
fn choosing_bytes(model: &Model, memory: &Memory, replies: Segment, sampler: Sampler) -> Result<usize> {
    let (rows, mut choice) = (replies.tokens.dim(0), Choice::default());
    choice.sampler = sampler;
    let lengths = replies.batch.lengths.clone();
    let state = (memory.clone(), Some(Resident { batch: replies.batch, choice: choice.clone() }));
    let steady = Steady::new(model).step.memory(&state, &())?;

    choice.adjustments = Some(blank_adjustments(rows));
    let hidden = Array::zeros(&[rows, model.decoder().hidden_size()], model.dtype());
    let candidates = Candidates { hidden, lanes: lengths.clone(), lengths };
    Ok(steady.max(Chooser::new(model).0.memory(&memory.latest, &(choice, candidates))?))
}

/// The scratch of the largest round of drafts, and the results of one that leaves the choices to the host.
fn round_bytes(model: &Model, memory: &Memory, packer: Packer, batch: usize, context: usize) -> Result<(usize, u64)> {
    let (policy, uses_head) = (Policy::of(model.device()), Draft::from(model.options.draft).uses_head(model));
    let rows = batch.min(policy.verified / 2);
    let mut segment = packer.drafts(&blank_rows(rows, 1 + longest_draft(policy, uses_head, rows)), 0);
    widen(&mut segment, context);
    let (rows, mut choice) = (segment.tokens.dim(0), Choice::default());
    // The adjustments hold the repetition penalty.
    (choice.sampler, choice.adjustments) = (every_stage(model, rows, 1.0)?, Some(blank_adjustments(rows)));
    let (verifier, round) = (
        Verifier::new(model),
        Round { segment, candidates: uses_head.then_some(model.vocabulary()), choice, rules: None },
    );
    let results = bytes::total(&verifier.round.call(&mut memory.clone(), &round));
    Ok((verifier.round.memory(memory, &Round { rules: Some(Rules::blank(rows)), ..round })?, results))
}

fn every_stage(model: &Model, rows: usize, repetition_penalty: f32) -> Result<Sampler> {
    let sampling = Sampling { repetition_penalty, temperature: 1.0, top_k: 2, top_p: 0.5, ..Sampling::default() };
    Sampler::new(&vec![sampling; rows], model.vocabulary())
}

fn blank_adjustments(rows: usize) -> (Array, Array, Array) {
    [DType::I32, DType::F32, DType::F32].map(|dtype| Array::zeros(&[rows, LEAST_ADJUSTMENTS], dtype)).into()
}

fn blank_rows(count: usize, length: usize) -> Vec<Row> {
    (0..count).map(|lane| Row { lane, tokens: vec![0; length], length, ..Row::default() }).collect()
}

/// Gives a segment the page tables of a full context, without filling them on the host.
fn widen(Segment { tokens, batch }: &mut Segment, context: usize) {
    for table in std::iter::once(&mut batch.page_table).chain(&mut batch.window_page_table) {
        *table = Array::zeros(&[tokens.dim(0), context.div_ceil(PAGE_SIZE)], DType::I32);
    }
}
