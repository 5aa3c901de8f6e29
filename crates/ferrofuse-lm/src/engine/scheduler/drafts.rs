//! Finds room for drafts, and moves a sequence on by the tokens of one that are accepted.

use super::Scheduler;
use crate::engine::budget::PAGE_SIZE;
use crate::engine::request::RequestId;
use crate::engine::sequence::Sequence;
use crate::engine::work::Row;

impl Scheduler {
    /// The replies of the next step, unless that will read a prompt too.
    pub fn replies_alone(&mut self) -> Vec<&mut Sequence> {
        let may_admit = self.blocked.is_none() && self.sequences.len() > self.running();
        let reads_prompt = |sequence: &Sequence| sequence.backlog() > 0 && !sequence.is_decoding();
        if self.holds_replies || may_admit || self.sequences.values().any(reads_prompt) {
            return Vec::new();
        }
        self.sequences.values_mut().filter(|sequence| sequence.is_decoding()).collect()
    }

    /// Takes all drafts. If any of these replies has one, returns a row for each with its last token and its draft.
    pub(super) fn take_drafts(&mut self, replies: &[RequestId]) -> Option<Vec<Row>> {
        let has_draft = |id: &RequestId| !self.sequences[id].speculation.draft.is_empty();
        let rows = replies.iter().any(has_draft).then(|| replies.iter().map(|&id| self.drafted_row(id)).collect());
        self.sequences.values_mut().for_each(|sequence| sequence.speculation.draft.clear());
        rows.filter(|rows: &Vec<Row>| rows.iter().any(|row| row.tokens.len() > 1))
    }

    /// The draft is cut to the pages that can be had without preempting anyone. The sequence stays where it is.
    fn drafted_row(&mut self, id: RequestId) -> Row {
        let sequence = self.sequences.get_mut(&id).expect("a queued sequence");
        let place = sequence.place.as_mut().expect("a running sequence");
        let mut tokens = [&sequence.tokens[place.length..], &sequence.speculation.draft].concat();
        self.pages.extend(&mut place.pages, place.length + tokens.len(), &sequence.sharing);
        tokens.truncate(place.pages.len() * PAGE_SIZE - place.length);
        tokens.truncate(self.hold_window(id, tokens.len()));
        self.row(id, self.sequences[&id].cached_length() + tokens.len(), tokens)
    }

    /// Takes a sequence over its last token, which a verifying pass has read, if its next one can be chosen now.
    pub fn pass_verified(&mut self, id: RequestId) -> Option<Row> {
        self.sequences.get(&id).filter(|sequence| sequence.is_decoding())?;
        let row = self.advance(id, 1);
        self.slide_window(id);
        Some(row)
    }

    /// Notes what became of a draft.
    pub fn note_draft(&mut self, id: RequestId, drafted: usize, accepted: usize) {
        self.totals.drafted_tokens += drafted as u64;
        self.totals.accepted_tokens += accepted as u64;
        if let Some(sequence) = self.sequences.get_mut(&id).filter(|_| drafted > 0) {
            sequence.speculation.record.note_draft(drafted, accepted);
        }
    }
}
