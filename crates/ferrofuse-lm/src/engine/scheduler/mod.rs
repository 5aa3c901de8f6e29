//! The scheduler: admits and preempts sequences, and decides what the device computes for them in each step.
//!
//! The device runs its work in order. So a page or a slot can be reassigned, or offered as a cached prefix, as soon as
//! the work on it is scheduled.

mod admission;
mod drafts;

use std::collections::BTreeMap;
use std::time::Instant;

use self::admission::Admission;
use super::budget::{Budget, PAGE_SIZE};
use super::packing::Packer;
use super::pages::{PageManager, Scope};
use super::policy::Policy;
use super::request::{Logprobs, Output, RequestId};
use super::sequence::Sequence;
use super::snapshots::Snapshots;
use super::stats::EngineStats;
use super::work::{Row, Then, Work};
use crate::Result;
use crate::cache::Pool;
use crate::model::Model;

/// A sequence with tokens to prefill, and how many are left until it, or one that waits for its prefix, starts to
/// decode.
struct PendingPrefill {
    id: RequestId,
    tokens: usize,
}

pub(super) struct Scheduler {
    budget: Budget,
    policy: Policy,
    packer: Packer,
    /// Whether decoding is paused, so that steps only prefill.
    pub pauses_decodes: bool,
    /// Whether the next step prefills the shortest prompts first, rather than the oldest.
    shortest_first: bool,
    /// In the order of arrival.
    sequences: BTreeMap<RequestId, Sequence>,
    next_id: u64,
    /// The first sequence for which the last step had no room.
    blocked: Option<RequestId>,
    pages: PageManager,
    snapshots: Snapshots,
    free_slots: Vec<usize>,
    work: Vec<Work>,
    totals: EngineStats,
}

impl Scheduler {
    /// Its ids come after `last_id`.
    pub fn new(model: &Model, budget: Budget, last_id: RequestId) -> Scheduler {
        Scheduler {
            budget,
            policy: Policy::of(model.device()),
            packer: Packer::new(model, budget),
            pauses_decodes: false,
            shortest_first: false,
            sequences: BTreeMap::new(),
            next_id: last_id.0,
            blocked: None,
            pages: PageManager::new(budget),
            snapshots: Snapshots::new(budget.snapshots),
            free_slots: (0..budget.max_sequences).rev().collect(),
            work: Vec::new(),
            totals: EngineStats { pages: budget.pages, ..EngineStats::default() },
        }
    }

    pub fn add_group(&mut self, sequences: Vec<Sequence>) -> Vec<RequestId> {
        let group = self.next_id;
        let mut ids = Vec::with_capacity(sequences.len());
        for (priority, mut sequence) in sequences.into_iter().enumerate() {
            (sequence.group, sequence.priority) = (group, priority);
            self.next_id += 1;
            self.sequences.insert(RequestId(self.next_id), sequence);
            ids.push(RequestId(self.next_id));
        }
        ids
    }

    pub fn get(&self, id: RequestId) -> Option<&Sequence> {
        self.sequences.get(&id)
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Sequence> {
        self.sequences.get_mut(&id)
    }

    pub fn last_id(&self) -> RequestId {
        RequestId(self.next_id)
    }

    /// See [`Sequence::append`]. The budget must have room for every sequence's whole context.
    pub fn append(&mut self, id: RequestId, tokens: &[u32]) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        sequence.append(tokens);
        if let Some(allocation) = &mut sequence.allocation {
            self.pages.extend(&mut allocation.pages, sequence.tokens.len(), &sequence.sharing);
        }
    }

    pub fn has_prompts_to_prefill(&self) -> bool {
        self.sequences.values().any(|sequence| sequence.cached_length() < sequence.prompt_length)
    }

    pub fn remove(&mut self, id: RequestId) {
        self.deallocate(id);
        let Some(Sequence { group, .. }) = self.sequences.remove(&id) else { return };
        let later = self.sequences.range_mut(id..).map(|(_, sequence)| sequence);
        later.take_while(|sequence| sequence.group == group).for_each(|sequence| sequence.priority -= 1);
    }

    /// Collects the grammar masks that are ready by the `deadline`, or without one waits for all. It removes the
    /// sequences whose grammars have failed, and returns their errors.
    pub fn collect_masks(&mut self, deadline: Option<Instant>) -> Vec<(RequestId, Result<Output>)> {
        let failure = |(&id, sequence): (&RequestId, &mut Sequence)| {
            sequence.masks.collect(deadline).err().map(|error| (id, Err(error)))
        };
        let failures: Vec<_> = self.sequences.iter_mut().filter_map(failure).collect();
        failures.iter().for_each(|&(id, _)| self.remove(id));
        failures
    }

    /// Whether all sequences belong to one group, and that waits for a mask.
    pub fn only_awaits_masks(&self) -> bool {
        let groups = || self.sequences.values().map(|sequence| sequence.group);
        groups().next() == groups().next_back() && self.sequences.values().any(|sequence| sequence.masks.is_pending())
    }

    /// See [`PageManager::touched`].
    pub fn pages_touched(&self) -> usize {
        self.pages.touched()
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn stats(&self) -> EngineStats {
        let (running, pages_in_use) = (self.running(), self.budget.pages - self.pages.available());
        EngineStats { running, waiting: self.sequences.len() - running, pages_in_use, ..self.totals }
    }

    /// Schedules the next step: one token for every decoding sequence, and a chunk of prefill.
    pub fn schedule(&mut self) -> Vec<Work> {
        self.preempt_for_fairness();
        let decoding = self.sequences.iter().filter(|(_, sequence)| !self.pauses_decodes && sequence.is_decoding());
        let mut ids: Vec<RequestId> = decoding.map(|(&id, _)| id).collect();
        ids.iter().for_each(|&id| self.allocate_next_token(id));
        ids.retain(|id| self.sequences[id].allocation.is_some());

        // Newly admitted sequences copy pages before the passes run, so they must not rely on what those will write.
        let mut pending = self.admit_waiting();
        if let Some(rows) = self.take_drafts(if pending.is_empty() { &ids } else { &[] }) {
            self.work.push(Work::Verify(rows));
            return std::mem::take(&mut self.work);
        }
        let mut decodes: Vec<Row> = ids.into_iter().map(|id| self.advance(id, 1)).collect();
        decodes.sort_unstable_by_key(|row| row.slot);
        let whole = if decodes.is_empty() { self.policy.prefill_chunk } else { self.policy.mixed_prefill_chunk };
        let has_decodes = !decodes.is_empty();
        let mut room = whole;

        // Another iteration continues a prefill after a snapshot, and admits the sequences that waited for a shared
        // prefix.
        loop {
            let prefills = self.schedule_prefills(&mut pending, &mut room, whole);
            let prefilled: Vec<RequestId> = prefills.iter().map(|row| row.id).collect();
            if !decodes.is_empty() || !prefills.is_empty() {
                decodes.iter().chain(&prefills).for_each(|row| self.slide_window(row.id));
                self.work.push(Work::Forward { decodes: std::mem::take(&mut decodes), prefills });
            }
            if prefilled.is_empty() {
                break;
            }
            prefilled.into_iter().for_each(|id| self.snapshot_at_branch(id));
            pending = self.admit_waiting();
        }
        self.shortest_first = !self.shortest_first && !pending.is_empty();
        let is_stalled = !has_decodes && room == whole && !pending.is_empty();
        if is_stalled && let Some((_, last)) = self.last_running() {
            // The other sequences' sliding windows have left no page for any prefill.
            self.preempt(last);
        }
        std::mem::take(&mut self.work)
    }

    /// The prefill rows that fit in the `room` that is left of a step's token budget, `whole`.
    ///
    /// Steps alternate between oldest first and shortest first, so a long prompt neither blocks a short one nor is
    /// starved by many. Prompts of one length go in their order of arrival.
    fn schedule_prefills(&mut self, pending: &mut [PendingPrefill], room: &mut usize, whole: usize) -> Vec<Row> {
        pending.sort_unstable_by_key(|pending| (if self.shortest_first { pending.tokens } else { 0 }, pending.id));
        let mut rows: Vec<Row> = Vec::new();
        for &mut PendingPrefill { id, .. } in pending {
            if *room == 0 || rows.iter().any(|row| row.id == id) {
                continue;
            }
            let (wanted, _) = self.packer.share(self.max_prefill(id), *room, whole);
            let count = self.hold_window(id, wanted);
            if count > 0 {
                *room -= self.packer.share(count, *room, whole).1;
                rows.push(self.advance(id, count));
            }
            // The rest of the budget is for the rest of this prompt, in the caller's next iteration.
            if count > 0 && self.sequences[&id].in_flight == 0 && self.sequences[&id].backlog() > 0 {
                break;
            }
        }
        rows
    }

    /// How many tokens of a prompt one pass may prefill. A snapshot can be taken only where a pass ends, so a hybrid
    /// model stops at each branch point.
    fn max_prefill(&self, id: RequestId) -> usize {
        let sequence = &self.sequences[&id];
        let branches =
            sequence.allocation.iter().filter(|_| self.budget.is_hybrid).flat_map(|allocation| &allocation.branches);
        let ahead = branches.map(|branch| branch.saturating_sub(sequence.cached_length())).filter(|&ahead| ahead > 0);
        ahead.fold(sequence.backlog(), usize::min)
    }

    /// Admits sequences by priority and then by arrival while there is room, and returns those with tokens to prefill.
    fn admit_waiting(&mut self) -> Vec<PendingPrefill> {
        let waits = |sequence: &Sequence| sequence.allocation.is_none() && !sequence.masks.is_pending();
        let waiting = self.sequences.iter().filter(|(_, sequence)| waits(sequence));
        let mut waiting: Vec<_> = waiting.map(|(&id, sequence)| (sequence.priority, id)).collect();
        waiting.sort_unstable();
        let mut pending = Vec::new();
        for (_, id) in waiting {
            match self.admit(id) {
                Admission::Admitted => {}
                Admission::Follows(leader) => {
                    let computed =
                        self.sequences[&leader].allocation.as_ref().map_or(0, |allocation| allocation.length);
                    pending.push(PendingPrefill { id: leader, tokens: self.sequences[&id].tokens.len() - computed });
                }
                Admission::NoRoom => {
                    self.blocked = Some(id);
                    break;
                }
            }
        }
        let prefilling =
            self.sequences.iter().filter(|(_, sequence)| sequence.backlog() > 0 && !sequence.is_decoding());
        pending.extend(prefilling.map(|(&id, sequence)| PendingPrefill { id, tokens: sequence.backlog() }));
        pending
    }

    /// Appends a sampled token to its sequence, unless that has been removed since.
    pub fn append_token(&mut self, id: RequestId, token: u32, logprobs: Option<Logprobs>) -> Option<Result<Output>> {
        let sequence = self.sequences.get_mut(&id)?;
        let output = sequence.append_token(token, logprobs);
        if let Some(allocation) = sequence.allocation.as_ref().filter(|_| self.budget.caches_prefixes) {
            self.pages.record(&allocation.pages, &sequence.tokens[..allocation.length]);
        }
        self.totals.generated_tokens += 1;
        if !sequence.stays_allocated && !matches!(output, Ok(Output { finish_reason: None, .. })) {
            self.remove(id);
        }
        Some(output)
    }

    /// Ends a request that allows no token, unless it has been removed since.
    pub fn finish(&mut self, id: RequestId) -> Option<Result<Output>> {
        let output = self.sequences.get_mut(&id)?.finish();
        self.remove(id);
        Some(output)
    }

    /// Notes that a row's result is not finite, so that nothing of its sequence stays in the cache.
    pub fn mark_overflow(&mut self, row: &Row) {
        if !self.budget.caches_prefixes {
            return;
        }
        match self.sequences.get_mut(&row.id).and_then(|sequence| sequence.allocation.as_mut()) {
            Some(allocation) => allocation.has_overflowed = true,
            None => self.discard(&row.pages),
        }
    }

    /// Drops released pages and their snapshots from the cache, and zeroes them. A NaN there would spread to any
    /// sequence that shared or reused the memory.
    fn discard(&mut self, pages: &[usize]) {
        let (scope, tokens) = self.pages.contents(pages);
        self.snapshots.forget(scope, &tokens);
        let window_page_of = |&page: &usize| self.pages.windows.as_ref()?.window_page_of(page);
        let window_pages: Vec<Option<usize>> = pages.iter().rev().map(window_page_of).collect();
        let forgotten = self.pages.forget(pages);
        self.work
            .push(Work::ClearPages(Pool::Window, window_pages.into_iter().take(forgotten.len()).flatten().collect()));
        self.work.push(Work::ClearPages(Pool::Full, forgotten));
    }

    fn running(&self) -> usize {
        self.budget.max_sequences - self.free_slots.len()
    }

    /// The priority and the id of the running sequence that is preempted first.
    fn last_running(&self) -> Option<(usize, RequestId)> {
        let running = self.sequences.iter().filter(|(_, sequence)| sequence.allocation.is_some());
        running.map(|(&id, sequence)| (sequence.priority, id)).max()
    }

    /// Preempts a sequence of a group that has more than its share, if one with a better priority waits.
    fn preempt_for_fairness(&mut self) {
        if let Some(blocked) = self.blocked.take().and_then(|id| self.sequences.get(&id))
            && let Some((priority, last)) = self.last_running()
            && priority > blocked.priority
        {
            self.preempt(last);
        }
    }

    /// Allocates a page for a sequence's next token, if need be by preempting other sequences or itself.
    fn allocate_next_token(&mut self, id: RequestId) {
        while let Some(Sequence { allocation: Some(allocation), sharing, .. }) = self.sequences.get_mut(&id)
            && !(self.pages.extend(&mut allocation.pages, allocation.length + 1, sharing)
                && self.hold_window(id, 1) == 1)
        {
            self.preempt(self.last_running().map_or(id, |(_, last)| last));
        }
    }

    /// Allocates sliding-window pages for up to `count` more tokens of a sequence, and returns how many tokens have
    /// one.
    fn hold_window(&mut self, id: RequestId, count: usize) -> usize {
        let allocation = self.sequences.get_mut(&id).and_then(|sequence| sequence.allocation.as_mut());
        let Some((windows, allocation)) = self.pages.windows.as_mut().zip(allocation) else { return count };
        windows.hold(&allocation.pages, &mut allocation.window, allocation.length + count) - allocation.length
    }

    /// Releases the pages that a sequence's window has passed. Call it only once all rows of the pass have their pages.
    fn slide_window(&mut self, id: RequestId) {
        let allocation = self.sequences.get_mut(&id).and_then(|sequence| sequence.allocation.as_mut());
        if let Some((windows, allocation)) = self.pages.windows.as_mut().zip(allocation) {
            windows.slide(&allocation.pages, &mut allocation.window, allocation.length, &allocation.branches);
        }
    }

    fn preempt(&mut self, id: RequestId) {
        self.deallocate(id);
        self.totals.preemptions += 1;
    }

    /// Advances a running sequence by `count` tokens, and returns the row that computes them.
    fn advance(&mut self, id: RequestId, count: usize) -> Row {
        let sequence = self.sequences.get_mut(&id).expect("a queued sequence");
        let then = sequence.after(count);
        let allocation = sequence.allocation.as_mut().expect("a running sequence");
        let known = &sequence.tokens[..sequence.tokens.len().min(allocation.length + count)];
        let tokens = known[allocation.length..].to_vec();
        if self.budget.caches_prefixes {
            self.pages.record(&allocation.pages, known);
        }
        allocation.length += count;
        sequence.in_flight += usize::from(then != Then::Continue);
        let readout = sequence.readout_left.start..sequence.readout_left.end.min(allocation.length);
        sequence.readout_left.start += readout.len();
        let length = allocation.length;
        let row = Row { readout, then, ..self.row(id, length, tokens) };
        if let Some(page) = row.prompt_end() {
            self.pages.end_prompt(page, length);
        }
        row
    }

    /// The row of a running sequence whose `tokens` end at `length`.
    fn row(&self, id: RequestId, length: usize, tokens: Vec<u32>) -> Row {
        let Sequence { allocation, prompt_length, images, .. } = &self.sequences[&id];
        let allocation = allocation.as_ref().expect("a running sequence");
        let pages = allocation.pages[..length.div_ceil(PAGE_SIZE)].to_vec();
        let window_pages =
            self.pages.windows.as_ref().map_or(Vec::new(), |windows| windows.table(&pages, &allocation.window));
        Row {
            id,
            slot: allocation.slot,
            tokens,
            length,
            prompt_length: *prompt_length,
            pages,
            window_pages,
            images: images.of_row(),
            ..Row::default()
        }
    }

    /// Takes a snapshot of a running sequence's recurrent state if it is at a branch point or at the end of its prompt.
    fn snapshot_at_branch(&mut self, id: RequestId) {
        let Some(Sequence { allocation: Some(allocation), prompt_length, in_flight, .. }) = self.sequences.get(&id)
        else {
            return;
        };
        if allocation.length == *prompt_length && *in_flight > 0 {
            self.snapshot(id, Snapshots::replace);
        } else if allocation.branches.contains(&allocation.length) {
            self.snapshot(id, Snapshots::keep);
        }
    }

    /// Copies a running sequence's recurrent state to the slot that `find_slot` gives, if any.
    fn snapshot(&mut self, id: RequestId, find_slot: fn(&mut Snapshots, &Scope, &[u32]) -> Option<usize>) {
        let Some(Sequence { allocation: Some(allocation), tokens, sharing, .. }) = self.sequences.get(&id) else {
            return;
        };
        let slot = find_slot(&mut self.snapshots, &sharing.scope, &tokens[..allocation.length]);
        self.work.extend(slot.map(|snapshot| Work::Snapshot { slot: allocation.slot, snapshot }));
    }

    /// Frees a sequence's slot and releases its pages. What it computed stays cached until it is evicted.
    fn deallocate(&mut self, id: RequestId) {
        self.snapshot(id, Snapshots::keep);
        let Some(allocation) = self.sequences.get_mut(&id).and_then(|sequence| sequence.allocation.take()) else {
            return;
        };
        if let Some(windows) = &mut self.pages.windows {
            allocation.pages[allocation.window].iter().for_each(|&page| windows.release(page, true));
        }
        self.pages.release(&allocation.pages);
        self.free_slots.push(allocation.slot);
        if allocation.has_overflowed {
            self.discard(&allocation.pages);
        }
    }
}
