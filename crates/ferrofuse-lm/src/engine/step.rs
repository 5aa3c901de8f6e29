//! One step of the engine: queues the scheduler's work, takes the results of the step before, and chooses tokens.

use std::time::{Duration, Instant};

use ferrofuse::{Array, async_eval, s};

use super::Engine;
use super::choose::{Choice, Chosen};
use super::packing::Placed;
use super::readout::Part;
use super::request::{Logprobs, Output, RequestId};
use super::runner::Hidden;
use super::sequence::Sequence;
use super::work::{Row, Then, Work};
use crate::{Result, sampling};

/// How long a step with nothing else to do waits for a mask, before it lets its caller add and cancel requests.
const MASK_WAIT: Duration = Duration::from_millis(1);

pub(super) type Outputs = Vec<(RequestId, Result<Output>)>;

/// A result that the host has yet to take.
pub(super) enum Unread {
    Readout(RequestId, Part),
    /// For rows that choose no token, whether each is finite. The next step waits for this, so the chunks of a long
    /// prompt are not all queued on the device before a later request has its turn.
    Checks(Vec<Row>, Array),
    Tokens(Vec<Row>, Chosen),
}

/// What the work of a step has started.
#[derive(Default)]
struct Started {
    unread: Vec<Unread>,
    /// The hidden states after the last tokens of each pass.
    states: Vec<Array>,
    /// Each row, with its place among all of those.
    rows: Vec<(Row, usize)>,
    /// Those of drafts, which are not left unread.
    outputs: Outputs,
}

impl Engine {
    /// Starts the next passes, and returns the outputs of the ones before: at most one for each request, or
    /// with a [`Draft`](super::Draft) any number, in their order.
    ///
    /// An error beside an id ends that request. An error of the step is the device's, and ends the engine's use.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Result<Output>)>> {
        let ranks = self.model.ranks.clone();
        let _lock = ranks.as_ref().map(|ranks| ranks.lock());
        self.model.device().clone().scope(|| {
            let waits = self.unread.is_empty() || self.scheduler.only_awaits_masks();
            let mut outputs = self.scheduler.collect_masks(Instant::now() + MASK_WAIT * u32::from(waits));
            // A group that is alone delays nobody by waiting, and its batches then do not depend on timing.
            if self.scheduler.only_awaits_masks() {
                return Ok(outputs);
            }
            // What a cancelled request left is checked before a newcomer can get it.
            let must_check = std::mem::take(&mut self.has_cancelled) && self.stats().waiting > 0;
            if must_check || !self.runs_ahead {
                outputs.extend(self.collect()?);
            }
            if self.drafter.as_ref().is_some_and(|drafter| drafter.has_guess(self.scheduler.replies_alone())) {
                // A draft starts from the last token, which should not have to wait for it.
                if !self.unread.is_empty() || !outputs.is_empty() {
                    outputs.extend(self.collect()?);
                    return Ok(outputs);
                }
                self.drafter.iter_mut().try_for_each(|drafter| drafter.propose(self.scheduler.replies_alone()))?;
            }
            let (plan, mut started) = (self.scheduler.plan(), Started::default());
            self.runner.reserve(self.scheduler.pages_touched())?;
            plan.into_iter().try_for_each(|work| self.start(work, &mut started))?;
            // The passes take their tokens on the device, so it stays busy while the host reads them and makes masks.
            outputs.extend(self.collect()?);
            outputs.append(&mut started.outputs);
            self.conclude(started)?;
            Ok(outputs)
        })
    }

    /// Waits for the results of the last step.
    pub(super) fn collect(&mut self) -> Result<Outputs> {
        let mut outputs = Vec::new();
        for unread in std::mem::take(&mut self.unread) {
            match unread {
                Unread::Readout(id, part) => {
                    self.scheduler.get_mut(id).map(|sequence| sequence.readout.add(part)).transpose()?;
                }
                Unread::Checks(rows, is_finite) => {
                    for (row, is_finite) in rows.iter().zip(is_finite.to_vec::<bool>()?) {
                        if !is_finite {
                            self.scheduler.mark_overflow(row);
                        }
                        if row.then == Then::Finish {
                            outputs.extend(self.scheduler.finish(row.id).map(|output| (row.id, output)));
                        }
                    }
                }
                Unread::Tokens(rows, chosen) => {
                    for (row, (token, logprobs)) in rows.iter().zip(chosen.read()?) {
                        outputs.extend(self.accept(row, token, logprobs));
                    }
                }
            }
        }
        Ok(outputs)
    }

    /// Gives a row's sequence the token that was chosen for it, unless it has been removed since.
    pub(super) fn accept(
        &mut self,
        row: &Row,
        token: u32,
        logprobs: Option<Logprobs>,
    ) -> Option<(RequestId, Result<Output>)> {
        if sampling::check_token(token).is_err() {
            self.scheduler.mark_overflow(row);
        }
        self.scheduler.accept(row.id, token, logprobs).map(|output| (row.id, output))
    }

    fn start(&mut self, work: Work, started: &mut Started) -> Result<()> {
        let is_steady =
            matches!(&work, Work::Read { replies, prompts } if prompts.is_empty() && self.are_steady(replies));
        self.runner.followers.iter().for_each(|followers| followers.start(&work, is_steady));
        match work {
            Work::CopyPage { pool, from, to } => self.runner.memory().cache.copy_page(pool, from, to),
            Work::ClearPages(pool, pages) => self.runner.memory().cache.clear_pages(pool, &pages),
            Work::Resume { lane, snapshot } => self.runner.resume(lane, snapshot),
            Work::Snapshot { lane, snapshot } => self.runner.snapshot(lane, snapshot),
            Work::Read { replies, .. } if is_steady => {
                let choice = || {
                    let sequences: Vec<_> = replies.iter().filter_map(|row| self.scheduler.get(row.id)).collect();
                    Choice::resident(&sequences, self.model.vocabulary())
                };
                let chosen = self.runner.read_and_choose(&replies, choice)?;
                started.unread.push(Unread::Tokens(replies, chosen));
                Ok(())
            }
            Work::Read { replies, mut prompts } => {
                self.attach_images(&mut prompts);
                let passes = self.runner.read(replies, prompts)?;
                passes.into_iter().try_for_each(|(hidden, rows)| self.add_pass(hidden, rows, started))
            }
            Work::Verify(rows) => self.verify(&rows).map(|outputs| started.outputs = outputs),
            Work::Recall { row, page } => {
                self.runner.interrupt();
                let hidden = Hidden { last: self.hidden_states.recall(page)?, all: None };
                self.add_pass(hidden, vec![Placed { row, last: 0, readout: 0..0 }], started)
            }
        }
    }

    /// The steady step is compiled for each kind of sampling, so it serves only the two batches that tend to last.
    fn are_steady(&self, replies: &[Row]) -> bool {
        let is_self_contained = |row: &Row| self.scheduler.get(row.id).is_some_and(Sequence::is_self_contained);
        (replies.len() == 1 || replies.len() == self.budget.lanes) && replies.iter().all(is_self_contained)
    }

    fn add_pass(&mut self, Hidden { last, all }: Hidden, rows: Vec<Placed>, started: &mut Started) -> Result<()> {
        self.hidden_states.keep(&rows, &last)?;
        let first: usize = started.states.iter().map(|states| states.dim(0)).sum();
        for Placed { row, last, readout } in rows {
            if let Some((all, sequence)) = all.as_ref().filter(|_| !readout.is_empty()).zip(self.scheduler.get(row.id))
            {
                let next = &sequence.tokens[row.readout.start + 1..];
                let parts = self.reader.start(&sequence.readout, &all.slice(s![readout]), next)?;
                started.unread.extend(parts.into_iter().map(|part| Unread::Readout(row.id, part)));
            }
            started.rows.push((row, first + last));
        }
        started.states.push(last);
        Ok(())
    }

    /// Starts to choose a token for each row that is due one, with one read of the head, and to check the others.
    fn conclude(&mut self, Started { unread, states, rows, .. }: Started) -> Result<()> {
        self.unread = unread;
        let is_due = |(row, _): &(Row, usize)| row.then == Then::Choose && self.scheduler.get(row.id).is_some();
        let (due, others): (Vec<_>, Vec<_>) = rows.into_iter().partition(is_due);
        if !others.is_empty() {
            let (rows, places): (Vec<Row>, Vec<usize>) = others.into_iter().unzip();
            let is_finite = gather(&states, &places, places.len()).isfinite().all(-1);
            async_eval(&is_finite)?;
            self.unread.push(Unread::Checks(rows, is_finite));
        }
        if !due.is_empty() {
            let (rows, places): (Vec<Row>, Vec<usize>) = due.into_iter().unzip();
            let batch = self.policy.decode_rows(rows.len()).min(self.budget.lanes);
            let sequences: Vec<&Sequence> = rows.iter().filter_map(|row| self.scheduler.get(row.id)).collect();
            let (hidden, choice) =
                (gather(&states, &places, batch), Choice::new(&sequences, batch, self.model.vocabulary())?);
            let chosen = self.chooser.choose(&mut self.runner.memory().latest, hidden, &rows, choice)?;
            self.unread.push(Unread::Tokens(rows, chosen));
        }
        Ok(())
    }
}

/// Some rows of all `states`, and after them padding until there are `count`.
fn gather(states: &[Array], places: &[usize], count: usize) -> Array {
    if let [only] = states
        && only.dim(0) == count
        && places.iter().copied().eq(0..places.len())
    {
        return only.clone();
    }
    // Each part is written by itself, since joining them would take another kernel for each number of parts.
    let mut targets = vec![i32::MAX; states.iter().map(|part| part.dim(0)).sum()];
    (0..).zip(places).for_each(|(target, &place)| targets[place] = target);
    let (mut gathered, mut rest) = (Array::zeros(&[count, states[0].dim(1)], states[0].dtype()), &targets[..]);
    for part in states {
        let own;
        (own, rest) = rest.split_at(part.dim(0));
        gathered = gathered.put(0, &[&Array::from_slice(own, &[own.len(), 1])], part);
    }
    gathered
}
