//! Gives a waiting sequence a place, with as much of it as the cache holds already.

use super::Scheduler;
use crate::cache::Pool;
use crate::engine::budget::PAGE_SIZE;
use crate::engine::pages::Prefix;
use crate::engine::request::RequestId;
use crate::engine::sequence::{Place, Sequence};
use crate::engine::work::Work;

/// A shorter stretch of tokens is read again rather than given a snapshot, which costs a pass of its own.
const LEAST_SNAPSHOT_GAIN: usize = 16;

/// What became of a waiting sequence.
pub(super) enum Admission {
    Admitted,
    /// It waits for a running sequence, which is reading a prefix that they share.
    Follows(RequestId),
    NoRoom,
}

impl Scheduler {
    pub(super) fn admit(&mut self, id: RequestId) -> Admission {
        let sequence = &self.sequences[&id];
        // Without a free lane, only a sequence that may preempt another needs to know whether it has to yet.
        let is_hopeless =
            self.free_lanes.is_empty() && self.last_running().is_some_and(|(rank, _)| rank <= sequence.rank);
        if is_hopeless || sequence.unread > 0 {
            return Admission::NoRoom;
        }
        let (prefix, branches) = self.cached_prefix(sequence);
        if self.budget.reuses {
            let may_follow = sequence.unreported.is_empty() || sequence.unreported.start > prefix.length;
            let mut others = self.sequences.iter().filter(|_| may_follow);
            if let Some((&leader, _)) = others.find(|(_, other)| other.leads(sequence, prefix.length)) {
                return Admission::Follows(leader);
            }
            if !self.has_room(sequence, &prefix) {
                return Admission::NoRoom;
            }
        }
        let Some(lane) = self.free_lanes.pop() else { return Admission::NoRoom };
        self.give_place(id, lane, &prefix, branches);
        if let Some(page) = prefix.last_page().filter(|_| prefix.length == self.sequences[&id].tokens.len()) {
            let row = self.advance(id, 0);
            self.work.push(Work::Recall { row, page });
        }
        Admission::Admitted
    }

    /// Each running sequence is left a page to grow into, so that the newcomer is not thrown out again at once.
    fn has_room(&self, sequence: &Sequence, prefix: &Prefix) -> bool {
        let window = |sequence: &Sequence| self.budget.pages_of_window().min(sequence.length() / PAGE_SIZE + 1);
        let running = self.sequences.values().filter(|other| other.place.is_some());
        self.pages.needed(prefix, sequence.tokens.len()) + self.running() <= self.pages.available()
            && running.chain([sequence]).map(window).sum::<usize>() <= self.budget.window_pages
    }

    fn give_place(&mut self, id: RequestId, lane: usize, prefix: &Prefix, branches: Vec<usize>) {
        let sequence = self.sequences.get_mut(&id).expect("a queued sequence");
        let (tokens, scope) = (&sequence.tokens, &sequence.sharing.scope);
        // Taking pages may evict the one that the prefix ends in, though not write to it.
        let beside_last = self.pages.windows.as_ref().and_then(|windows| windows.beside(prefix.last_page()?));
        let (pages, copy) = self.pages.take(prefix, tokens.len(), &sequence.sharing);
        self.work.extend(copy.map(|(from, to)| Work::CopyPage { pool: Pool::Full, from, to }));
        let mut window = 0..0;
        if let Some(windows) = &mut self.pages.windows {
            let first = windows.visible(prefix.length).start;
            window = first..first;
            let reached = windows.hold(&pages, &mut window, prefix.length);
            assert!(reached == prefix.length, "the window of an admitted sequence has room");
            let own = beside_last.and_then(|_| windows.beside(pages[(prefix.length - 1) / PAGE_SIZE]));
            let copy = beside_last.zip(own).filter(|(from, to)| from != to);
            self.work.extend(copy.map(|(from, to)| Work::CopyPage { pool: Pool::Window, from, to }));
        }
        if self.budget.is_hybrid {
            self.work.push(Work::Resume { lane, snapshot: self.snapshots.touch(scope, &tokens[..prefix.length]) });
            // A branch that lies behind is needed only later, and must outlast what is cached until then.
            for &branch in sequence.request.branches.iter().filter(|&&branch| branch < prefix.length) {
                self.snapshots.refresh(scope, &tokens[..branch]);
                self.pages.refresh(scope, &tokens[..branch]);
            }
        }
        if sequence.cached_tokens.is_none() {
            sequence.cached_tokens = Some(prefix.length);
            self.totals.prompt_tokens += tokens.len() as u64;
            self.totals.cached_tokens += prefix.length as u64;
        }
        sequence.place = Some(Place { lane, pages, window, length: prefix.length, branches, has_overflowed: false });
    }

    /// Where a waiting sequence can resume, and the lengths after that at which later prompts may.
    fn cached_prefix(&self, sequence: &Sequence) -> (Prefix, Vec<usize>) {
        let (tokens, scope) = (&sequence.tokens, &sequence.sharing.scope);
        if tokens.len() == sequence.prompt_length
            && sequence.unreported.is_empty()
            && let Some(whole) = self.pages.find_prompt(scope, tokens)
            && self.resumable(sequence, &whole) == tokens.len()
        {
            return (whole, vec![tokens.len()]);
        }
        // The last token goes through the model for its logits, as do all whose hidden states are wanted.
        let end = if sequence.unreported.is_empty() { tokens.len() - 1 } else { sequence.unreported.start };
        let mut prefix = self.pages.find(scope, &tokens[..end]);
        // Where this prompt parts from an earlier one, as after a shared system message, the next may too.
        let mut branches = [&[prefix.length], &sequence.request.branches[..]].concat();
        prefix.truncate(self.resumable(sequence, &prefix));
        if self.budget.is_hybrid {
            branches.retain(|&branch| branch >= prefix.length + LEAST_SNAPSHOT_GAIN);
        }
        branches.retain(|&branch| branch < tokens.len());
        branches.push(tokens.len());
        (prefix, branches)
    }

    /// The most tokens of a prefix after which the cache also holds the recurrent state and the window.
    fn resumable(&self, sequence: &Sequence, prefix: &Prefix) -> usize {
        let mut length = prefix.length;
        loop {
            if self.budget.is_hybrid {
                length = self.snapshots.longest(&sequence.sharing.scope, &sequence.tokens[..length]);
            }
            match self.pages.windows.as_ref().map(|windows| windows.resumable(prefix.pages(), length)) {
                Some(shorter) if shorter < length => length = shorter,
                _ => return length,
            }
        }
    }
}
