//! Verifies drafts: one pass gives the logits after each of their tokens, and the replies choose from those in turn.
//!
//! Each choice is the one that a plain step would make, with the same penalties, mask and noise. A reply goes on to the
//! next only while it has chosen the very token that was drafted, so no draft can change what it says. The device makes
//! all choices within the [`Round`], unless a reply needs the host between tokens.

use std::time::{Duration, Instant};

use ferrofuse::{Array, async_eval};

use super::Engine;
use super::choose::{Choice, padded};
use super::request::Logprobs;
use super::round::{Outcome, Round, Rules, Verified};
use super::sequence::Sequence;
use super::step::Outputs;
use super::work::Row;
use crate::Result;

/// How long a group that is alone waits for its masks at a time.
const MASK_WAIT: Duration = Duration::from_millis(100);

type Choices = Vec<(u32, Option<Logprobs>)>;

impl Engine {
    /// Reads rows of a reply's last token and its draft, and waits for the tokens that they give.
    pub(super) fn verify(&mut self, rows: &[Row]) -> Result<Outputs> {
        let round = self.round(rows)?;
        let (verifier, memory) = self.runner.verifier();
        let verified = verifier.round.call(memory, &round);
        async_eval(&verified)?;
        let (Verified { tokens, is_finite, outcome }, segment) = (verified, round.segment);

        let overflowed: Vec<_> = rows.iter().zip(is_finite.to_vec::<bool>()?).filter(|(_, finite)| !finite).collect();
        if !overflowed.is_empty() {
            // A token that the reply would never hold may be the cause, so plain steps decide.
            for (row, _) in overflowed {
                self.scheduler.get_mut(row.id).into_iter().for_each(|sequence| sequence.speculation.record.give_up());
            }
            return memory.cache.erase(&segment.tokens, &segment.batch).map(|()| Vec::new());
        }

        let (read, length) = (tokens.to_vec::<i32>()?, tokens.dim(1));
        match outcome {
            Outcome::Chosen(chosen) => {
                let all = chosen.read()?;
                let look_up = |_: &mut Engine, _: &[Row], places: &[usize]| {
                    Ok(places.iter().map(|&place| all[place].clone()).collect())
                };
                Ok(self.accept_in_turn(rows, &read, length, look_up)?.0)
            }
            Outcome::Logits(logits, journal) => {
                let choose =
                    |engine: &mut Engine, steps: &[Row], places: &[usize]| engine.choose_from(&logits, steps, places);
                let (outputs, mut dropped) = self.accept_in_turn(rows, &read, length, choose)?;
                if self.budget.is_hybrid {
                    dropped.resize(tokens.dim(0), 0);
                    let (verifier, memory) = self.runner.verifier();
                    verifier.commit.call(memory, &(segment, journal, Array::from_slice(&dropped, &[dropped.len()])));
                    async_eval(memory)?;
                }
                Ok(outputs)
            }
        }
    }

    fn round(&self, rows: &[Row]) -> Result<Round> {
        let segment = self.runner.pack_drafts(rows);
        let sequences: Vec<&Sequence> = rows.iter().filter_map(|row| self.scheduler.get(row.id)).collect();
        let needs_host = sequences.iter().zip(rows).any(|(sequence, row)| sequence.needs_host_within(row.tokens.len()));
        let sequences = padded(&sequences, segment.tokens.dim(0));
        let candidates = self.drafter.as_ref().and_then(|drafter| drafter.candidates(&self.model, &sequences));
        let choice = match candidates.is_some() || !needs_host {
            true => Choice::new(&sequences, sequences.len(), self.model.vocabulary())?,
            false => Choice::default(),
        };
        Ok(Round { segment, candidates, choice, rules: (!needs_host).then(|| Rules::new(&sequences)) })
    }

    /// Waits for a token for each of the `steps`, from its row of `logits`.
    fn choose_from(&mut self, logits: &Array, steps: &[Row], places: &[usize]) -> Result<Choices> {
        let places: Vec<i32> = places.iter().map(|&place| place as i32).collect();
        let own = logits.take(&Array::from_slice(&places, &[places.len()]), 0);
        let sequences: Vec<&Sequence> = steps.iter().filter_map(|row| self.scheduler.get(row.id)).collect();
        let choice = Choice::new(&sequences, steps.len(), self.model.vocabulary())?;
        self.draft_chooser.choose(&mut self.runner.memory().latest, own, steps, choice)?.read()
    }

    /// The outputs, and how many tokens at the end of each row do not count as read.
    ///
    /// The rows were `read` as rows of `length`. `choose` gives the tokens that follow some places among all of those.
    fn accept_in_turn(
        &mut self,
        rows: &[Row],
        read: &[i32],
        length: usize,
        choose: impl Fn(&mut Engine, &[Row], &[usize]) -> Result<Choices>,
    ) -> Result<(Outputs, Vec<i32>)> {
        let mut left: Vec<usize> = rows.iter().map(|row| row.tokens.len()).collect();
        let (mut outputs, mut accepted) = (Vec::new(), vec![0; rows.len()]);
        let mut right_so_far: Vec<usize> = (0..rows.len()).collect();
        while !right_so_far.is_empty() {
            // Dropping the rest of the draft would let timing decide how its reply is rounded.
            while self.scheduler.only_awaits_masks() {
                outputs.extend(self.scheduler.collect_masks(Instant::now() + MASK_WAIT));
            }
            let step = |at: usize| Some((at, self.scheduler.pass_verified(rows[at].id)?));
            let (due, steps): (Vec<usize>, Vec<Row>) = right_so_far.drain(..).filter_map(step).unzip();
            if due.is_empty() {
                break;
            }
            let places: Vec<usize> = due.iter().map(|&at| (at + 1) * length - left[at]).collect();
            for (index, (token, logprobs)) in choose(self, &steps, &places)?.into_iter().enumerate() {
                let at = due[index];
                outputs.extend(self.accept(&steps[index], token, logprobs));
                left[at] -= 1;
                if left[at] > 0 && read[places[index] + 1] == token.cast_signed() {
                    accepted[at] += 1;
                    right_so_far.push(at);
                }
            }
        }
        for (row, accepted) in rows.iter().zip(accepted) {
            self.scheduler.note_draft(row.id, row.tokens.len() - 1, accepted);
        }
        Ok((outputs, left.into_iter().map(|left| left as i32).collect()))
    }
}
