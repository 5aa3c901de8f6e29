//! Allocates pages for drafts, and advances a sequence by the tokens that are accepted.

use super::Scheduler;
use crate::engine::budget::PAGE_SIZE;
use crate::engine::request::RequestId;
use crate::engine::sequence::Sequence;
use crate::engine::work::Row;

impl Scheduler {
    /// The decode batch of the next step. It is empty if that step will also prefill.
    pub fn decode_batch(&mut self) -> Vec<&mut Sequence> {
        let may_admit = self.blocked.is_none() && self.sequences.len() > self.running();
        let is_prefilling = |sequence: &Sequence| sequence.backlog() > 0 && !sequence.is_decoding();
        if self.pauses_decodes || may_admit || self.sequences.values().any(is_prefilling) {
            return Vec::new();
        }
        self.sequences.values_mut().filter(|sequence| sequence.is_decoding()).collect()
    }

    /// Clears all drafts. If any of these sequences had one, returns a row for each with its last token and its draft.
    pub(super) fn take_drafts(&mut self, decodes: &[RequestId]) -> Option<Vec<Row>> {
        let has_draft = |id: &RequestId| !self.sequences[id].speculation.draft.is_empty();
        let rows = decodes.iter().any(has_draft).then(|| decodes.iter().map(|&id| self.drafted_row(id)).collect());
        self.sequences.values_mut().for_each(|sequence| sequence.speculation.draft.clear());
        rows.filter(|rows: &Vec<Row>| rows.iter().any(|row| row.tokens.len() > 1))
    }

    /// The draft is truncated to the pages that can be allocated without preemption. The sequence does not advance.
    fn drafted_row(&mut self, id: RequestId) -> Row {
        let sequence = self.sequences.get_mut(&id).expect("a queued sequence");
        let allocation = sequence.allocation.as_mut().expect("a running sequence");
        let mut tokens = [&sequence.tokens[allocation.length..], &sequence.speculation.draft].concat();
        self.pages.extend(&mut allocation.pages, allocation.length + tokens.len(), &sequence.sharing);
        tokens.truncate(allocation.pages.len() * PAGE_SIZE - allocation.length);
        tokens.truncate(self.hold_window(id, tokens.len()));
        self.row(id, self.sequences[&id].cached_length() + tokens.len(), tokens)
    }

    /// Advances a sequence over its last token, which a verifying pass has computed, if its next token can be sampled
    /// now.
    pub fn advance_verified(&mut self, id: RequestId) -> Option<Row> {
        self.sequences.get(&id).filter(|sequence| sequence.is_decoding())?;
        let row = self.advance(id, 1);
        self.slide_window(id);
        Some(row)
    }

    /// Counts how much of a draft was accepted.
    pub fn note_draft(&mut self, id: RequestId, drafted: usize, accepted: usize) {
        self.totals.drafted_tokens += drafted as u64;
        self.totals.accepted_tokens += accepted as u64;
        if let Some(sequence) = self.sequences.get_mut(&id).filter(|_| drafted > 0) {
            sequence.speculation.acceptance.note_draft(drafted, accepted);
        }
    }
}
