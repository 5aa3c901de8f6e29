//! Admission: allocates a slot and pages for a waiting sequence, reusing its longest cached prefix.

use super::Scheduler;
use crate::cache::Pool;
use crate::engine::budget::PAGE_SIZE;
use crate::engine::pages::Prefix;
use crate::engine::request::RequestId;
use crate::engine::sequence::{Allocation, Sequence};
use crate::engine::work::Work;

/// Fewer tokens than this are recomputed rather than given a snapshot, which splits the prefill into two passes.
const MIN_SNAPSHOT_GAIN: usize = 16;

/// The outcome of trying to admit a sequence.
pub(super) enum Admission {
    Admitted,
    /// It waits for a running sequence that is prefilling a prefix which they share.
    Follows(RequestId),
    NoRoom,
}

impl Scheduler {
    pub(super) fn admit(&mut self, id: RequestId) -> Admission {
        let sequence = &self.sequences[&id];
        // Without a free slot, the prefix lookup is skipped unless this sequence could preempt another.
        let cannot_run = self.free_slots.is_empty()
            && self.last_running().is_some_and(|(priority, _)| priority <= sequence.priority);
        if cannot_run || sequence.in_flight > 0 {
            return Admission::NoRoom;
        }
        let (prefix, branches) = self.cached_prefix(sequence);
        if self.budget.caches_prefixes {
            let may_follow = sequence.readout_left.is_empty() || sequence.readout_left.start > prefix.length;
            let mut others = self.sequences.iter().filter(|_| may_follow);
            if let Some((&leader, _)) = others.find(|(_, other)| other.leads(sequence, prefix.length)) {
                return Admission::Follows(leader);
            }
            if !self.has_room(sequence, &prefix) {
                return Admission::NoRoom;
            }
        }
        let Some(slot) = self.free_slots.pop() else { return Admission::NoRoom };
        self.allocate(id, slot, &prefix, branches);
        if let Some(page) = prefix.last_page().filter(|_| prefix.length == self.sequences[&id].tokens.len()) {
            let row = self.advance(id, 0);
            self.work.push(Work::Recall { row, page });
        }
        Admission::Admitted
    }

    /// Each running sequence is left a page to grow into, so that the new one is not preempted at once.
    fn has_room(&self, sequence: &Sequence, prefix: &Prefix) -> bool {
        let window = |sequence: &Sequence| self.budget.pages_of_window().min(sequence.length() / PAGE_SIZE + 1);
        let running = self.sequences.values().filter(|other| other.allocation.is_some());
        self.pages.needed(prefix, sequence.tokens.len()) + self.running() <= self.pages.available()
            && running.chain([sequence]).map(window).sum::<usize>() <= self.budget.window_pages
    }

    fn allocate(&mut self, id: RequestId, slot: usize, prefix: &Prefix, branches: Vec<usize>) {
        let sequence = self.sequences.get_mut(&id).expect("a queued sequence");
        let (tokens, scope) = (&sequence.tokens, &sequence.sharing.scope);
        // Allocating may evict the page that the prefix ends in, though not write to it.
        let last_window_page =
            self.pages.windows.as_ref().and_then(|windows| windows.window_page_of(prefix.last_page()?));
        let (pages, copy) = self.pages.allocate(prefix, tokens.len(), &sequence.sharing);
        self.work.extend(copy.map(|(from, to)| Work::CopyPage { pool: Pool::Full, from, to }));
        let mut window = 0..0;
        if let Some(windows) = &mut self.pages.windows {
            let first = windows.visible(prefix.length).start;
            window = first..first;
            let reached = windows.hold(&pages, &mut window, prefix.length);
            assert!(reached == prefix.length, "the window of an admitted sequence has room");
            let own = last_window_page.and_then(|_| windows.window_page_of(pages[(prefix.length - 1) / PAGE_SIZE]));
            let copy = last_window_page.zip(own).filter(|(from, to)| from != to);
            self.work.extend(copy.map(|(from, to)| Work::CopyPage { pool: Pool::Window, from, to }));
        }
        if self.budget.is_hybrid {
            self.work.push(Work::Resume { slot, snapshot: self.snapshots.touch(scope, &tokens[..prefix.length]) });
            // A branch point inside the prefix is needed only by later prompts, so it must outlive what is cached until
            // then.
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
        sequence.allocation =
            Some(Allocation { slot, pages, window, length: prefix.length, branches, has_overflowed: false });
    }

    /// The cached prefix that a waiting sequence can resume from, and the branch points after it.
    fn cached_prefix(&self, sequence: &Sequence) -> (Prefix, Vec<usize>) {
        let (tokens, scope) = (&sequence.tokens, &sequence.sharing.scope);
        if tokens.len() == sequence.prompt_length
            && sequence.readout_left.is_empty()
            && let Some(whole) = self.pages.find_prompt(scope, tokens)
            && self.resumable(sequence, &whole) == tokens.len()
        {
            return (whole, vec![tokens.len()]);
        }
        // The last token goes through the model for its logits, as do all whose hidden states are wanted.
        let end = if sequence.readout_left.is_empty() { tokens.len() - 1 } else { sequence.readout_left.start };
        let mut prefix = self.pages.find(scope, &tokens[..end]);
        // Where this prompt diverges from an earlier one, as after a shared system message, the next may too.
        let mut branches = [&[prefix.length], &sequence.request.branches[..]].concat();
        prefix.truncate(self.resumable(sequence, &prefix));
        if self.budget.is_hybrid {
            branches.retain(|&branch| branch >= prefix.length + MIN_SNAPSHOT_GAIN);
        }
        branches.retain(|&branch| branch < tokens.len());
        branches.push(tokens.len());
        (prefix, branches)
    }

    /// The longest part of a prefix for which the recurrent state and the sliding window are cached too.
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
