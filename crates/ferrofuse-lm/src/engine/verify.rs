//! Verifies drafts: one pass gives the logits after each of their tokens, and the replies choose from those in turn.
//!
//! Each choice is the one that a plain step would make, with the same penalties, mask and noise. A reply goes on to the
//! next logits only while it has chosen the very token that was drafted, so no draft can change what it says.

use std::time::{Duration, Instant};

use ferrofuse::{Array, CompiledStateful, Tree, async_eval, compile_stateful};

use super::Engine;
use super::choose::Choice;
use super::draft::head::{self, HeadPass};
use super::packing::Segment;
use super::runner::Memory;
use super::sequence::Sequence;
use super::step::Outputs;
use super::work::Row;
use crate::Result;
use crate::cache::{Journal, Pass};
use crate::model::Model;

/// How long a group that is alone waits for the masks of one draft. After that the rest of the draft is dropped.
const MASK_WAIT: Duration = Duration::from_millis(100);

pub(super) type Compiled<I, O> = CompiledStateful<Box<dyn Fn(&mut Memory, &I) -> O + Send + Sync>, O>;

/// The result of a pass over drafts.
#[derive(Clone, Tree)]
pub(super) struct Verified {
    /// `[rows * length, vocabulary]`.
    logits: Array,
    /// `[rows * length]`: whether each token's hidden state is.
    is_finite: Array,
    journal: Journal,
}

/// The compiled passes.
pub(super) struct Verifier {
    pub head: HeadPass,
    read: Compiled<Segment, Verified>,
    /// Takes how many of each row's tokens are dropped.
    commit: Compiled<(Segment, Journal, Array), ()>,
}

impl Verifier {
    pub fn new(model: &Model) -> Verifier {
        let (head, model) = (head::compiled(model), model.clone());
        let read = move |memory: &mut Memory, Segment { tokens, batch }: &Segment| {
            let mut pass = Pass::tentative(tokens, batch, &mut memory.cache);
            let hidden = model.decoder().run(&pass.tokens(), &mut pass).flatten_axes(0, 1);
            let (logits, is_finite) = (model.decoder().logits(&hidden), hidden.isfinite().all(-1));
            Verified { logits, is_finite, journal: pass.into_journal() }
        };
        let commit = |memory: &mut Memory, (segment, journal, dropped): &(Segment, Journal, Array)| {
            memory.cache.commit(journal, &segment.tokens, &segment.batch, dropped);
        };
        Verifier { head, read: compile_stateful(Box::new(read)), commit: compile_stateful(Box::new(commit)) }
    }
}

impl Engine {
    /// Reads rows of a reply's last token and its draft, and waits for the tokens that they give.
    pub(super) fn verify(&mut self, rows: &mut [Row]) -> Result<Outputs> {
        self.draft_with_head(rows)?;
        let rows = &*rows;
        let segment = self.runner.pack_drafts(rows);
        let (verifier, memory) = self.runner.verifier();
        let verified = verifier.read.call(memory, &segment);
        async_eval(&verified)?;
        let length = segment.tokens.dim(1);
        let firsts: Vec<usize> = (1..).zip(rows).map(|(end, row)| end * length - row.tokens.len()).collect();

        let is_finite = verified.is_finite.to_vec::<bool>()?;
        let overflows = |&(row, &first): &(&Row, &usize)| is_finite[first..][..row.tokens.len()].contains(&false);
        let overflowed: Vec<_> = rows.iter().zip(&firsts).filter(overflows).collect();
        if !overflowed.is_empty() {
            // A token that the reply would never hold may be the cause, so plain steps decide.
            for (row, _) in overflowed {
                self.scheduler.get_mut(row.id).into_iter().for_each(|sequence| sequence.speculation.record.give_up());
            }
            return memory.cache.erase(&segment.tokens, &segment.batch).map(|()| Vec::new());
        }

        let (outputs, kept) = self.choose_in_turn(rows, &verified.logits, &firsts)?;
        if self.budget.is_hybrid {
            let dropped: Vec<i32> = rows.iter().zip(kept).map(|(row, kept)| (row.tokens.len() - kept) as i32).collect();
            let (verifier, memory) = self.runner.verifier();
            verifier.commit.call(memory, &(segment, verified.journal, Array::from_slice(&dropped, &[rows.len()])));
            async_eval(memory)?;
        }
        Ok(outputs)
    }

    /// The outputs, and how many of each row's tokens now count as read. A row's logits start at its one of `firsts`.
    fn choose_in_turn(&mut self, rows: &[Row], logits: &Array, firsts: &[usize]) -> Result<(Outputs, Vec<usize>)> {
        let (mut outputs, mut kept, mut accepted) = (Vec::new(), vec![0; rows.len()], vec![0; rows.len()]);
        let (mut right_so_far, deadline) = ((0..rows.len()).collect::<Vec<_>>(), Instant::now() + MASK_WAIT);
        while !right_so_far.is_empty() {
            if self.scheduler.only_awaits_masks() {
                outputs.extend(self.scheduler.collect_masks(deadline));
            }
            let step = |at: usize| Some((at, self.scheduler.pass_verified(rows[at].id)?));
            let (due, steps): (Vec<usize>, Vec<Row>) = right_so_far.drain(..).filter_map(step).unzip();
            if due.is_empty() {
                break;
            }
            let places: Vec<i32> = due.iter().map(|&at| (firsts[at] + kept[at]) as i32).collect();
            let own = logits.take(&Array::from_slice(&places, &[places.len()]), 0);
            let sequences: Vec<&Sequence> = steps.iter().filter_map(|row| self.scheduler.get(row.id)).collect();
            let choice = Choice::new(&sequences, steps.len(), self.model.vocabulary())?;
            let chosen = self.draft_chooser.choose(&mut self.runner.memory().latest, own, &steps, choice)?;
            for ((at, step), (token, logprobs)) in due.into_iter().zip(&steps).zip(chosen.read()?) {
                outputs.extend(self.accept(step, token, logprobs));
                kept[at] += 1;
                if rows[at].tokens.get(kept[at]) == Some(&token) {
                    accepted[at] += 1;
                    right_so_far.push(at);
                }
            }
        }
        for (row, accepted) in rows.iter().zip(accepted) {
            self.scheduler.note_draft(row.id, row.tokens.len() - 1, accepted);
        }
        Ok((outputs, kept))
    }
}
