//! One step of the engine: queues the scheduler's work, reads the results of the step before, and queues the sampling.

use std::time::{Duration, Instant};

use ferrofuse::{Array, async_eval, s};

use super::Engine;
use super::packing::PackedRow;
use super::readout::Part;
use super::request::{Logprobs, Output, RequestId};
use super::runner::Hidden;
use super::sample::{BatchSampling, Sampled};
use super::sequence::Sequence;
use super::work::{Row, Then, Work};
use crate::{Result, sampling};

/// How long a step with nothing else to do waits for a mask, before it lets its caller add and cancel requests.
const MASK_WAIT: Duration = Duration::from_millis(1);

pub(super) type Outputs = Vec<(RequestId, Result<Output>)>;

/// A result that the host has not read yet.
pub(super) enum InFlight {
    Readout(RequestId, Part),
    /// For rows that sample no token, whether each hidden state is finite. The next step waits for this, so the chunks
    /// of a long prompt are not all queued on the device before a later request has its turn.
    Checks(Vec<Row>, Array),
    Tokens(Vec<Row>, Sampled),
}

/// What the work of a step has queued so far.
#[derive(Default)]
struct Queued {
    in_flight: Vec<InFlight>,
    /// For each pass, the hidden states of its rows' last tokens.
    states: Vec<Array>,
    /// Each row, with its index in the concatenation of `states`.
    rows: Vec<(Row, usize)>,
    /// The outputs of a round of speculation, which are read within the step.
    outputs: Outputs,
}

impl Engine {
    /// Queues the next forward passes, and returns the outputs of the previous ones: at most one for each request, or
    /// with a [`Draft`](super::Draft) any number, in order.
    ///
    /// An error paired with an id ends only that request. If the step itself fails, the device has failed, and the
    /// engine must not be used again.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Result<Output>)>> {
        let ranks = self.model.ranks.clone();
        let _lock = ranks.as_ref().map(|ranks| ranks.lock());
        self.model.device().clone().scope(|| {
            let waits = self.in_flight.is_empty() || self.scheduler.only_awaits_masks();
            let deadline = Instant::now() + if waits { MASK_WAIT } else { Duration::ZERO };
            let mut outputs = self.scheduler.collect_masks(Some(deadline));
            // A lone group delays nobody by waiting, and its batches then do not depend on timing.
            if self.scheduler.only_awaits_masks() {
                return Ok(outputs);
            }
            // A cancelled request's pages are checked for NaN before another request can reuse them.
            let must_check = std::mem::take(&mut self.has_cancelled) && self.stats().waiting > 0;
            if must_check || !self.runs_ahead {
                outputs.extend(self.collect()?);
            }
            if self.proposer.as_ref().is_some_and(|proposer| proposer.has_proposal(self.scheduler.decode_batch())) {
                // A draft needs the last token. Return that first, so that the caller does not wait for the round.
                if !self.in_flight.is_empty() || !outputs.is_empty() {
                    outputs.extend(self.collect()?);
                    return Ok(outputs);
                }
                if let Some(proposer) = &mut self.proposer {
                    proposer.propose(self.scheduler.decode_batch())?;
                }
            }
            let scheduled = self.scheduler.schedule();
            self.runner.reserve(self.scheduler.pages_touched())?;
            let mut queued = Queued::default();
            for work in scheduled {
                self.start(work, &mut queued)?;
            }
            // The passes take their input tokens from the device, so it stays busy while the host reads those and
            // computes masks.
            outputs.extend(self.collect()?);
            outputs.append(&mut queued.outputs);
            self.sample_and_check(queued)?;
            Ok(outputs)
        })
    }

    /// Waits for the results of the last step.
    pub(super) fn collect(&mut self) -> Result<Outputs> {
        let mut outputs = Vec::new();
        for in_flight in std::mem::take(&mut self.in_flight) {
            match in_flight {
                InFlight::Readout(id, part) => {
                    if let Some(sequence) = self.scheduler.get_mut(id) {
                        sequence.readout.add(part)?;
                    }
                }
                InFlight::Checks(rows, is_finite) => {
                    for (row, is_finite) in rows.iter().zip(is_finite.to_vec::<bool>()?) {
                        if !is_finite {
                            self.scheduler.mark_overflow(row);
                        }
                        if row.then == Then::Finish {
                            outputs.extend(self.scheduler.finish(row.id).map(|output| (row.id, output)));
                        }
                    }
                }
                InFlight::Tokens(rows, sampled) => {
                    for (row, (token, logprobs)) in rows.iter().zip(sampled.read()?) {
                        outputs.extend(self.append_token(row, token, logprobs));
                    }
                }
            }
        }
        Ok(outputs)
    }

    /// Appends a sampled token to a row's sequence, unless that has been removed since.
    pub(super) fn append_token(
        &mut self,
        row: &Row,
        token: u32,
        logprobs: Option<Logprobs>,
    ) -> Option<(RequestId, Result<Output>)> {
        if sampling::check_token(token).is_err() {
            self.scheduler.mark_overflow(row);
        }
        self.scheduler.append_token(row.id, token, logprobs).map(|output| (row.id, output))
    }

    fn start(&mut self, work: Work, queued: &mut Queued) -> Result<()> {
        let is_steady =
            matches!(&work, Work::Forward { decodes, prefills } if prefills.is_empty() && self.are_steady(decodes));
        if let Some(followers) = &self.runner.followers {
            followers.start(&work, is_steady);
        }
        match work {
            Work::CopyPage { pool, from, to } => self.runner.memory().cache.copy_page(pool, from, to),
            Work::ClearPages(pool, pages) => self.runner.memory().cache.clear_pages(pool, &pages),
            Work::Resume { slot, snapshot } => self.runner.resume(slot, snapshot),
            Work::Snapshot { slot, snapshot } => self.runner.snapshot(slot, snapshot),
            Work::Forward { decodes, .. } if is_steady => {
                let sampling = || {
                    let sequences: Vec<_> = decodes.iter().filter_map(|row| self.scheduler.get(row.id)).collect();
                    BatchSampling::resident(&sequences, self.model.vocabulary())
                };
                let sampled = self.runner.decode_and_sample(&decodes, sampling)?;
                queued.in_flight.push(InFlight::Tokens(decodes, sampled));
                Ok(())
            }
            Work::Forward { decodes, mut prefills } => {
                self.attach_images(&mut prefills);
                let passes = self.runner.forward(decodes, prefills)?;
                passes.into_iter().try_for_each(|(hidden, rows)| self.add_pass(hidden, rows, queued))
            }
            Work::Verify(rows) => self.verify(&rows).map(|outputs| queued.outputs = outputs),
            Work::Recall { row, page } => {
                self.runner.interrupt();
                let hidden = Hidden { last: self.hidden_states.recall(page)?, all: None };
                self.add_pass(hidden, vec![PackedRow { row, last: 0, readout: 0..0 }], queued)
            }
        }
    }

    /// The steady step is compiled for each kind of sampling, so it serves only the two batch sizes that tend to last:
    /// one sequence, and all slots.
    fn are_steady(&self, decodes: &[Row]) -> bool {
        let is_self_contained = |row: &Row| self.scheduler.get(row.id).is_some_and(Sequence::is_self_contained);
        (decodes.len() == 1 || decodes.len() == self.budget.max_sequences) && decodes.iter().all(is_self_contained)
    }

    fn add_pass(&mut self, Hidden { last, all }: Hidden, rows: Vec<PackedRow>, queued: &mut Queued) -> Result<()> {
        self.hidden_states.keep(&rows, &last)?;
        let first: usize = queued.states.iter().map(|states| states.dim(0)).sum();
        for PackedRow { row, last, readout } in rows {
            if !readout.is_empty()
                && let Some(all) = &all
                && let Some(sequence) = self.scheduler.get(row.id)
            {
                let next = &sequence.tokens[row.readout.start + 1..];
                let parts = self.readout_runner.start(&sequence.readout, &all.slice(s![readout]), next)?;
                queued.in_flight.extend(parts.into_iter().map(|part| InFlight::Readout(row.id, part)));
            }
            queued.rows.push((row, first + last));
        }
        queued.states.push(last);
        Ok(())
    }

    /// Queues the sampling for all rows that are due a token, with one read of the LM head, and a NaN check of the
    /// others.
    fn sample_and_check(&mut self, Queued { in_flight, states, rows, .. }: Queued) -> Result<()> {
        self.in_flight = in_flight;
        let is_due = |(row, _): &(Row, usize)| row.then == Then::Sample && self.scheduler.get(row.id).is_some();
        let (due, others): (Vec<_>, Vec<_>) = rows.into_iter().partition(is_due);
        if !others.is_empty() {
            let (rows, indices): (Vec<Row>, Vec<usize>) = others.into_iter().unzip();
            let is_finite = gather(&states, &indices, indices.len()).isfinite().all(-1);
            async_eval(&is_finite)?;
            self.in_flight.push(InFlight::Checks(rows, is_finite));
        }
        if !due.is_empty() {
            let (rows, indices): (Vec<Row>, Vec<usize>) = due.into_iter().unzip();
            let batch = self.policy.decode_rows(rows.len()).min(self.budget.max_sequences);
            let sequences: Vec<&Sequence> = rows.iter().filter_map(|row| self.scheduler.get(row.id)).collect();
            let hidden = gather(&states, &indices, batch);
            let sampling = BatchSampling::new(&sequences, batch, self.model.vocabulary())?;
            let sampled = self.sampler.sample(&mut self.runner.memory().last_tokens, hidden, &rows, sampling)?;
            self.in_flight.push(InFlight::Tokens(rows, sampled));
        }
        Ok(())
    }
}

/// The rows at `indices` in the concatenation of `states`, padded to `count`.
fn gather(states: &[Array], indices: &[usize], count: usize) -> Array {
    if let [only] = states
        && only.dim(0) == count
        && indices.iter().copied().eq(0..indices.len())
    {
        return only.clone();
    }
    // Each part is scattered separately, since concatenating would compile another kernel for each number of parts.
    let mut targets = vec![i32::MAX; states.iter().map(|part| part.dim(0)).sum()];
    (0..).zip(indices).for_each(|(target, &index)| targets[index] = target);
    let (mut gathered, mut rest) = (Array::zeros(&[count, states[0].dim(1)], states[0].dtype()), &targets[..]);
    for part in states {
        let own;
        (own, rest) = rest.split_at(part.dim(0));
        gathered = gathered.put(0, &[&Array::from_slice(own, &[own.len(), 1])], part);
    }
    gathered
}
