//! The memory that a batch needs at its full context, computed from lazy arrays that are never evaluated.

use ferrofuse::{Array, Arrays, DType};

use super::budget::{Budget, PAGE_SIZE};
use super::draft::{Draft, longest_draft};
use super::packing::{Packer, SegmentInput};
use super::policy::Policy;
use super::round::{AcceptanceRules, Round, Verifier};
use super::runner::{self, DeviceState};
use super::sample::{Adjustments, BatchSampling, MIN_ADJUSTMENTS, SampleInput, TokenSampler};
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

/// The temporary copy of one array while the cache grows to that size. The passes' scratch is freed meanwhile.
pub(crate) fn growth_bytes(model: &Model, batch: usize, context: usize) -> u64 {
    Cache::new(model, Budget::exact(model, batch, context).cache_size_before_full()).largest_paged_bytes() as u64
}

/// What prefix caching adds to that cache, in an engine for one sequence.
pub(crate) fn reuse_bytes(model: &Model, context: usize) -> u64 {
    Budget::alone(model, context).cache_bytes(model).saturating_sub(Budget::exact(model, 1, context).cache_bytes(model))
}

/// The most bytes that such a run needs besides the weights and the cache.
pub(crate) fn scratch_bytes(model: &Model, batch: usize, context: usize) -> Result<u64> {
    model.device().scope(|| {
        let budget = Budget::exact(model, batch, context);
        let (memory, packer) = (DeviceState::new(model, budget.cache_size(budget.pages)), Packer::new(model, budget));
        let policy = Policy::of(model.device());
        let chunk = policy.prefill_chunk;

        // All passes share one scratch arena. The largest has either one prompt or as many as fit in a chunk.
        let forward = runner::compiled(model);
        let (mut in_passes, mut inputs, mut resident) = (0, 0, 0);
        let (longest, _) = packer.share(context, chunk, chunk);
        let max_rows = batch.min(chunk / packer.share(2, chunk, chunk).1);
        let mut passes = vec![(0, 1, longest), (0, max_rows, context.min(chunk / max_rows))];
        if batch > 1 && model.generates() {
            // In a mixed pass, each layer concatenates the results of the decode and the prefill segments.
            passes.push((batch - 1, 1, context.min(policy.mixed_prefill_chunk)));
        }
        for (decodes, rows, length) in passes {
            for (mut input, _) in packer.pack(blank_rows(decodes, 1), blank_rows(rows, length), 0) {
                inputs = inputs.max(bytes::total(&input));
                input.decodes.iter_mut().chain(&mut input.prefills).for_each(|segment| widen(segment, context));
                in_passes = in_passes.max(forward.memory(&memory, &input)?);
            }
        }
        if model.generates() {
            let mut decodes = packer.unpadded_decodes(&blank_rows(batch, 1), 0);
            widen(&mut decodes, context);
            let sampler = sampler_with_every_stage(model, batch, 2.0)?;
            resident = bytes::total(&sampler);
            in_passes = in_passes.max(decode_bytes(model, &memory, decodes, sampler)?);
            if model.options.draft != DraftKind::None {
                let (in_round, results) = round_bytes(model, &memory, packer, batch, context)?;
                (in_passes, resident) = (in_passes.max(in_round), resident + COPIES * results);
            }
        }
        // Other sampling settings pack the arena a little differently, and the allocator may reuse a slightly larger
        // block.
        in_passes += in_passes / 16;

        let hidden_states = (batch * model.decoder().hidden_size() * model.dtype().size()) as u64;
        let rounding = |array: &Array| array.nbytes().next_multiple_of(ALIGNMENT) - array.nbytes();
        let rounding: usize = (model.decoder(), &memory).arrays().into_iter().map(rounding).sum();
        Ok((in_passes + rounding + SMALL_BUFFER_BYTES) as u64 + resident + COPIES * (inputs + hidden_states))
    })
}

/// The scratch of a decode step and of its sampling.
fn decode_bytes(model: &Model, memory: &DeviceState, decodes: SegmentInput, sampler: Sampler) -> Result<usize> {
    let (rows, mut sampling) = (decodes.tokens.dim(0), BatchSampling::default());
    sampling.sampler = sampler;
    let lengths = decodes.batch.lengths.clone();
    let state = (memory.clone(), Some(Resident { batch: decodes.batch, sampling: sampling.clone() }));
    let steady = Steady::new(model).step.memory(&state, &())?;

    sampling.adjustments = Some(blank_adjustments(rows));
    let hidden = Array::zeros(&[rows, model.decoder().hidden_size()], model.dtype());
    let candidates = SampleInput { hidden, slots: lengths.clone(), lengths };
    Ok(steady.max(TokenSampler::new(model).0.memory(&memory.last_tokens, &(sampling, candidates))?))
}

/// The scratch of the largest round of speculation, and the bytes that one returns if the host samples.
fn round_bytes(
    model: &Model,
    memory: &DeviceState,
    packer: Packer,
    batch: usize,
    context: usize,
) -> Result<(usize, u64)> {
    let (policy, uses_head) = (Policy::of(model.device()), Draft::from(model.options.draft).uses_head(model));
    let rows = batch.min(policy.max_verified_tokens / 2);
    let mut segment = packer.drafts(&blank_rows(rows, 1 + longest_draft(policy, uses_head, rows)), 0);
    widen(&mut segment, context);
    let (rows, mut sampling) = (segment.tokens.dim(0), BatchSampling::default());
    // The adjustments hold the repetition penalty.
    (sampling.sampler, sampling.adjustments) =
        (sampler_with_every_stage(model, rows, 1.0)?, Some(blank_adjustments(rows)));
    let verifier = Verifier::new(model);
    let round = Round { segment, candidates: uses_head.then_some(model.vocabulary()), sampling, rules: None };
    let results = bytes::total(&verifier.round.call(&mut memory.clone(), &round));
    Ok((verifier.round.memory(memory, &Round { rules: Some(AcceptanceRules::blank(rows)), ..round })?, results))
}

fn sampler_with_every_stage(model: &Model, rows: usize, repetition_penalty: f32) -> Result<Sampler> {
    let sampling = Sampling { repetition_penalty, temperature: 1.0, top_k: 2, top_p: 0.5, ..Sampling::default() };
    Sampler::new(&vec![sampling; rows], model.vocabulary())
}

fn blank_adjustments(rows: usize) -> Adjustments {
    let zeros = |dtype| Array::zeros(&[rows, MIN_ADJUSTMENTS], dtype);
    Adjustments { tokens: zeros(DType::I32), factors: zeros(DType::F32), shifts: zeros(DType::F32) }
}

fn blank_rows(count: usize, length: usize) -> Vec<Row> {
    (0..count).map(|slot| Row { slot, tokens: vec![0; length], length, ..Row::default() }).collect()
}

/// Gives a segment page tables as wide as a full context, without filling them on the host.
fn widen(SegmentInput { tokens, batch }: &mut SegmentInput, context: usize) {
    for table in std::iter::once(&mut batch.page_table).chain(&mut batch.window_page_table) {
        *table = Array::zeros(&[tokens.dim(0), context.div_ceil(PAGE_SIZE)], DType::I32);
    }
}
