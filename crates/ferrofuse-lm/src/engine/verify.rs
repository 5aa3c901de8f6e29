//! Verifies drafts: one forward pass gives the logits after each drafted token, and each sequence samples from those in
//! order.
//!
//! Each sample is the one that a plain decode step would make, with the same penalties, mask and noise. A drafted token
//! is accepted only if it equals the sampled one, so no draft can change a reply. The device samples within the
//! [`Round`], unless a sequence needs the host between tokens.

use ferrofuse::{Array, async_eval};

use super::Engine;
use super::request::Logprobs;
use super::round::{AcceptanceRules, Outcome, Round, Verified};
use super::sample::{BatchSampling, padded};
use super::sequence::Sequence;
use super::step::Outputs;
use super::work::Row;
use crate::Result;

type SampledTokens = Vec<(u32, Option<Logprobs>)>;
type SampleAt<'a> = dyn Fn(&mut Engine, &[Row], &[usize]) -> Result<SampledTokens> + 'a;

impl Engine {
    /// Runs a round over rows of a sequence's last token and its draft, and waits for the tokens that they give.
    pub(super) fn verify(&mut self, rows: &[Row]) -> Result<Outputs> {
        let round = self.round(rows)?;
        let (verifier, memory) = self.runner.verifier();
        let verified = verifier.round.call(memory, &round);
        async_eval(&verified)?;
        let (Verified { tokens, is_finite, outcome }, segment) = (verified, round.segment);

        let overflowed: Vec<_> = rows.iter().zip(is_finite.to_vec::<bool>()?).filter(|(_, finite)| !finite).collect();
        if !overflowed.is_empty() {
            // A token that would have been rejected may be the cause, so these sequences fall back to plain steps.
            for (row, _) in overflowed {
                if let Some(sequence) = self.scheduler.get_mut(row.id) {
                    sequence.speculation.acceptance.disable();
                }
            }
            return memory.cache.erase(&segment.tokens, &segment.batch).map(|()| Vec::new());
        }

        let (verified_tokens, length) = (tokens.to_vec::<i32>()?, tokens.dim(1));
        match outcome {
            Outcome::Sampled(sampled) => {
                let all = sampled.read()?;
                let look_up = |_: &mut Engine, _: &[Row], indices: &[usize]| {
                    Ok(indices.iter().map(|&index| all[index].clone()).collect())
                };
                Ok(self.accept_drafts(rows, &verified_tokens, length, &look_up)?.0)
            }
            Outcome::Logits(logits, journal) => {
                let sample =
                    |engine: &mut Engine, steps: &[Row], indices: &[usize]| engine.sample_from(&logits, steps, indices);
                let (outputs, mut rejected) = self.accept_drafts(rows, &verified_tokens, length, &sample)?;
                if self.budget.is_hybrid {
                    rejected.resize(tokens.dim(0), 0);
                    let (verifier, memory) = self.runner.verifier();
                    verifier.commit.call(memory, &(segment, journal, Array::from_slice(&rejected, &[rejected.len()])));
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
        let candidates = self.proposer.as_ref().and_then(|proposer| proposer.candidates(&self.model, &sequences));
        let sampling = if candidates.is_some() || !needs_host {
            BatchSampling::new(&sequences, sequences.len(), self.model.vocabulary())?
        } else {
            BatchSampling::default()
        };
        Ok(Round { segment, candidates, sampling, rules: (!needs_host).then(|| AcceptanceRules::new(&sequences)) })
    }

    /// Samples a token for each of the `steps` from its row of `logits`, and waits for them.
    fn sample_from(&mut self, logits: &Array, steps: &[Row], indices: &[usize]) -> Result<SampledTokens> {
        let indices: Vec<i32> = indices.iter().map(|&index| index as i32).collect();
        let own = logits.take(&Array::from_slice(&indices, &[indices.len()]), 0);
        let sequences: Vec<&Sequence> = steps.iter().filter_map(|row| self.scheduler.get(row.id)).collect();
        let sampling = BatchSampling::new(&sequences, steps.len(), self.model.vocabulary())?;
        self.draft_sampler.sample(&mut self.runner.memory().last_tokens, own, steps, sampling)?.read()
    }

    /// Accepts drafted tokens until each row's first mismatch. Returns the outputs, and how many tokens at the end of
    /// each row were rejected.
    ///
    /// `verified_tokens` has them in rows that are padded to `length`. `sample` gives the token that is sampled
    /// after each of some indices into it.
    fn accept_drafts(
        &mut self,
        rows: &[Row],
        verified_tokens: &[i32],
        length: usize,
        sample: &SampleAt,
    ) -> Result<(Outputs, Vec<i32>)> {
        let mut left: Vec<usize> = rows.iter().map(|row| row.tokens.len()).collect();
        let (mut outputs, mut accepted) = (Vec::new(), vec![0; rows.len()]);
        let mut matching: Vec<usize> = (0..rows.len()).collect();
        while !matching.is_empty() {
            // A lone group waits for its masks. Dropping the rest of the draft would let timing decide how its reply is
            // rounded.
            if self.scheduler.only_awaits_masks() {
                outputs.extend(self.scheduler.collect_masks(None));
            }
            let step = |at: usize| Some((at, self.scheduler.advance_verified(rows[at].id)?));
            let (due, steps): (Vec<usize>, Vec<Row>) = matching.drain(..).filter_map(step).unzip();
            if due.is_empty() {
                break;
            }
            let indices: Vec<usize> = due.iter().map(|&at| (at + 1) * length - left[at]).collect();
            for (index, (token, logprobs)) in sample(self, &steps, &indices)?.into_iter().enumerate() {
                let at = due[index];
                outputs.extend(self.append_token(&steps[index], token, logprobs));
                left[at] -= 1;
                if left[at] > 0 && verified_tokens[indices[index] + 1] == token.cast_signed() {
                    accepted[at] += 1;
                    matching.push(at);
                }
            }
        }
        for (row, accepted) in rows.iter().zip(accepted) {
            self.scheduler.note_draft(row.id, row.tokens.len() - 1, accepted);
        }
        Ok((outputs, left.into_iter().map(|left| left as i32).collect()))
    }
}
