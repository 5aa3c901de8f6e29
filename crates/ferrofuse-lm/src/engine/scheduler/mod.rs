//! Decides which sequences have a place in the cache, and what the device does for them in each step.
//!
//! The device runs its work in order. So a page or a slot can be promised to the next sequence, or offered as a
//! prefix, as soon as the work on it is planned.

mod admission;
mod drafts;

use std::collections::BTreeMap;
use std::time::Instant;

use self::admission::Admission;
use super::budget::{Budget, PAGE_SIZE};
use super::packing::Packer;
use super::pages::{Pages, Scope};
use super::policy::Policy;
use super::request::{Logprobs, Output, RequestId};
use super::sequence::Sequence;
use super::snapshots::Snapshots;
use super::stats::EngineStats;
use super::work::{Row, Then, Work};
use crate::Result;
use crate::cache::Pool;
use crate::model::Model;

/// A sequence with tokens to read, and how many are left until it or a follower starts its reply.
struct Pending {
    id: RequestId,
    tokens: usize,
}

pub(super) struct Scheduler {
    budget: Budget,
    policy: Policy,
    packer: Packer,
    /// Whether only prompts are read for now.
    pub holds_replies: bool,
    /// Whether the next step reads the shortest prompts first, rather than the oldest.
    shortest_first: bool,
    /// In the order of arrival.
    sequences: BTreeMap<RequestId, Sequence>,
    next_id: u64,
    /// The first sequence for which the last step had no room.
    blocked: Option<RequestId>,
    pages: Pages,
    snapshots: Snapshots,
    free_lanes: Vec<usize>,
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
            holds_replies: false,
            shortest_first: false,
            sequences: BTreeMap::new(),
            next_id: last_id.0,
            blocked: None,
            pages: Pages::new(budget),
            snapshots: Snapshots::new(budget.snapshots),
            free_lanes: (0..budget.lanes).rev().collect(),
            work: Vec::new(),
            totals: EngineStats { pages: budget.pages, ..EngineStats::default() },
        }
    }

    pub fn add_group(&mut self, sequences: Vec<Sequence>) -> Vec<RequestId> {
        let group = self.next_id;
        let add = |(rank, mut sequence): (usize, Sequence)| {
            (sequence.group, sequence.rank) = (group, rank);
            self.next_id += 1;
            self.sequences.insert(RequestId(self.next_id), sequence);
            RequestId(self.next_id)
        };
        sequences.into_iter().enumerate().map(add).collect()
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
        if let Some(place) = &mut sequence.place {
            self.pages.extend(&mut place.pages, sequence.tokens.len(), &sequence.sharing);
        }
    }

    pub fn has_prompts_to_read(&self) -> bool {
        self.sequences.values().any(|sequence| sequence.cached_length() < sequence.prompt_length)
    }

    pub fn remove(&mut self, id: RequestId) {
        self.vacate(id);
        let Some(Sequence { group, .. }) = self.sequences.remove(&id) else { return };
        let later = self.sequences.range_mut(id..).map(|(_, sequence)| sequence);
        later.take_while(|sequence| sequence.group == group).for_each(|sequence| sequence.rank -= 1);
    }

    /// Takes the masks that are ready by the `deadline`, and removes the sequences whose grammars have failed.
    pub fn collect_masks(&mut self, deadline: Instant) -> Vec<(RequestId, Result<Output>)> {
        let failure = |(&id, sequence): (&RequestId, &mut Sequence)| {
            sequence.masks.collect(deadline).err().map(|error| (id, Err(error)))
        };
        let failures: Vec<_> = self.sequences.iter_mut().filter_map(failure).collect();
        failures.iter().for_each(|&(id, _)| self.remove(id));
        failures
    }

    /// Whether there is one group alone, and it waits for a mask.
    pub fn only_awaits_masks(&self) -> bool {
        let groups = || self.sequences.values().map(|sequence| sequence.group);
        groups().next() == groups().next_back() && self.sequences.values().any(|sequence| sequence.masks.is_pending())
    }

    /// No page from this one on has been used.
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

    /// The work of the next step: a token for every reply under way, and prompts beside them.
    pub fn plan(&mut self) -> Vec<Work> {
        self.make_way();
        let decoding = self.sequences.iter().filter(|(_, sequence)| !self.holds_replies && sequence.is_decoding());
        let mut ids: Vec<RequestId> = decoding.map(|(&id, _)| id).collect();
        ids.iter().for_each(|&id| self.make_room(id));
        ids.retain(|id| self.sequences[id].place.is_some());

        // Newcomers copy pages before the passes run, so they must not count on what those will write.
        let mut pending = self.admit_waiting();
        if let Some(rows) = self.take_drafts(if pending.is_empty() { &ids } else { &[] }) {
            self.work.push(Work::Verify(rows));
            return std::mem::take(&mut self.work);
        }
        let mut replies: Vec<Row> = ids.into_iter().map(|id| self.advance(id, 1)).collect();
        replies.sort_unstable_by_key(|row| row.lane);
        let whole = if replies.is_empty() { self.policy.chunk } else { self.policy.chunk_beside_replies };
        let (mut room, has_replies) = (whole, !replies.is_empty());

        // A second round reads on after a snapshot, and starts those that waited for a prompt of the first.
        loop {
            let prompts = self.plan_prompts(&mut pending, &mut room, whole);
            let read: Vec<RequestId> = prompts.iter().map(|row| row.id).collect();
            if !replies.is_empty() || !prompts.is_empty() {
                replies.iter().chain(&prompts).for_each(|row| self.slide_window(row.id));
                self.work.push(Work::Read { replies: std::mem::take(&mut replies), prompts });
            }
            if read.is_empty() {
                break;
            }
            read.into_iter().for_each(|id| self.keep_branch(id));
            pending = self.admit_waiting();
        }
        self.shortest_first = !self.shortest_first && !pending.is_empty();
        if !has_replies && room == whole && !pending.is_empty() {
            // The windows of the others have left no page for any prompt.
            self.last_running().into_iter().for_each(|(_, last)| self.preempt(last));
        }
        std::mem::take(&mut self.work)
    }

    /// The rows that read prompts, in the `room` that is left of the `whole` of a step.
    ///
    /// Steps take turns in favouring the oldest and the shortest, so a long prompt neither holds up a short one nor is
    /// starved by many. Prompts of one length are read in their order.
    fn plan_prompts(&mut self, pending: &mut [Pending], room: &mut usize, whole: usize) -> Vec<Row> {
        pending.sort_by_key(|pending| (if self.shortest_first { pending.tokens } else { 0 }, pending.id));
        let mut rows: Vec<Row> = Vec::new();
        for &mut Pending { id, .. } in pending {
            if *room == 0 || rows.iter().any(|row| row.id == id) {
                continue;
            }
            let (wanted, _) = self.packer.share(self.readable(id), *room, whole);
            let count = self.hold_window(id, wanted);
            if count > 0 {
                *room -= self.packer.share(count, *room, whole).1;
                rows.push(self.advance(id, count));
            }
            // What is left of the step is for the rest of this prompt, in the next round.
            if count > 0 && self.sequences[&id].unread == 0 && self.sequences[&id].backlog() > 0 {
                break;
            }
        }
        rows
    }

    /// How many tokens of a sequence's prompt one pass may take. Recurrent state can be kept only where a pass ends.
    fn readable(&self, id: RequestId) -> usize {
        let sequence = &self.sequences[&id];
        let branches = sequence.place.iter().filter(|_| self.budget.is_hybrid).flat_map(|place| &place.branches);
        let ahead = branches.map(|branch| branch.saturating_sub(sequence.cached_length())).filter(|&ahead| ahead > 0);
        ahead.fold(sequence.backlog(), usize::min)
    }

    /// Admits sequences by rank and then by arrival while there is room, and returns those that have tokens to read.
    fn admit_waiting(&mut self) -> Vec<Pending> {
        let waits = |sequence: &Sequence| sequence.place.is_none() && !sequence.masks.is_pending();
        let waiting = self.sequences.iter().filter(|(_, sequence)| waits(sequence));
        let mut waiting: Vec<_> = waiting.map(|(&id, sequence)| (sequence.rank, id)).collect();
        waiting.sort_unstable();
        let mut pending = Vec::new();
        for (_, id) in waiting {
            match self.admit(id) {
                Admission::Admitted => {}
                Admission::Follows(leader) => {
                    let read = self.sequences[&leader].place.as_ref().map_or(0, |place| place.length);
                    pending.push(Pending { id: leader, tokens: self.sequences[&id].tokens.len() - read });
                }
                Admission::NoRoom => {
                    self.blocked = Some(id);
                    break;
                }
            }
        }
        let reading = self.sequences.iter().filter(|(_, sequence)| sequence.backlog() > 0 && !sequence.is_decoding());
        pending.extend(reading.map(|(&id, sequence)| Pending { id, tokens: sequence.backlog() }));
        pending
    }

    /// Gives a sequence the token that was chosen for it, unless it has been removed since.
    pub fn accept(&mut self, id: RequestId, token: u32, logprobs: Option<Logprobs>) -> Option<Result<Output>> {
        let sequence = self.sequences.get_mut(&id)?;
        let output = sequence.accept(token, logprobs);
        if let Some(place) = sequence.place.as_ref().filter(|_| self.budget.reuses) {
            self.pages.record(&place.pages, &sequence.tokens[..place.length]);
        }
        self.totals.generated_tokens += 1;
        if !sequence.stays && !matches!(output, Ok(Output { finish_reason: None, .. })) {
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
        if !self.budget.reuses {
            return;
        }
        match self.sequences.get_mut(&row.id).and_then(|sequence| sequence.place.as_mut()) {
            Some(place) => place.has_overflowed = true,
            None => self.discard(&row.pages),
        }
    }

    /// Drops released pages and their snapshots. A NaN there would spread to whoever shared or reused the memory.
    fn discard(&mut self, pages: &[usize]) {
        let (scope, tokens) = self.pages.contents(pages);
        self.snapshots.forget(scope, &tokens);
        let beside = |&page: &usize| self.pages.windows.as_ref()?.beside(page);
        let window_pages: Vec<Option<usize>> = pages.iter().rev().map(beside).collect();
        let forgotten = self.pages.forget(pages);
        self.work
            .push(Work::ClearPages(Pool::Window, window_pages.into_iter().take(forgotten.len()).flatten().collect()));
        self.work.push(Work::ClearPages(Pool::Full, forgotten));
    }

    fn running(&self) -> usize {
        self.budget.lanes - self.free_lanes.len()
    }

    /// The rank and the id of the running sequence that has the least claim to its place.
    fn last_running(&self) -> Option<(usize, RequestId)> {
        let running = self.sequences.iter().filter(|(_, sequence)| sequence.place.is_some());
        running.map(|(&id, sequence)| (sequence.rank, id)).max()
    }

    /// Takes a place from a group that has more than its share, if a sequence of lower rank waits for one.
    fn make_way(&mut self) {
        if let Some(blocked) = self.blocked.take().and_then(|id| self.sequences.get(&id))
            && let Some((rank, last)) = self.last_running()
            && rank > blocked.rank
        {
            self.preempt(last);
        }
    }

    /// Finds a page for a sequence's next token, if need be by preempting others or itself.
    fn make_room(&mut self, id: RequestId) {
        while let Some(Sequence { place: Some(place), sharing, .. }) = self.sequences.get_mut(&id)
            && !(self.pages.extend(&mut place.pages, place.length + 1, sharing) && self.hold_window(id, 1) == 1)
        {
            self.preempt(self.last_running().map_or(id, |(_, last)| last));
        }
    }

    /// Finds pages in the layers with a window for up to `count` more tokens of a sequence, and returns for how many.
    fn hold_window(&mut self, id: RequestId, count: usize) -> usize {
        let place = self.sequences.get_mut(&id).and_then(|sequence| sequence.place.as_mut());
        let Some((windows, place)) = self.pages.windows.as_mut().zip(place) else { return count };
        windows.hold(&place.pages, &mut place.window, place.length + count) - place.length
    }

    /// Gives back the pages that a sequence's window has passed. No row of this step may get them.
    fn slide_window(&mut self, id: RequestId) {
        let place = self.sequences.get_mut(&id).and_then(|sequence| sequence.place.as_mut());
        if let Some((windows, place)) = self.pages.windows.as_mut().zip(place) {
            windows.slide(&place.pages, &mut place.window, place.length, &place.branches);
        }
    }

    fn preempt(&mut self, id: RequestId) {
        self.vacate(id);
        self.totals.preemptions += 1;
    }

    /// The row that takes a running sequence `count` tokens further.
    fn advance(&mut self, id: RequestId, count: usize) -> Row {
        let sequence = self.sequences.get_mut(&id).expect("a queued sequence");
        let then = sequence.after(count);
        let place = sequence.place.as_mut().expect("a running sequence");
        let known = &sequence.tokens[..sequence.tokens.len().min(place.length + count)];
        let tokens = known[place.length..].to_vec();
        if self.budget.reuses {
            self.pages.record(&place.pages, known);
        }
        place.length += count;
        sequence.unread += usize::from(then != Then::Read);
        let readout = sequence.unreported.start..sequence.unreported.end.min(place.length);
        sequence.unreported.start += readout.len();
        let length = place.length;
        let row = Row { readout, then, ..self.row(id, length, tokens) };
        if let Some(page) = row.prompt_end() {
            self.pages.end_prompt(page, length);
        }
        row
    }

    /// The row of a running sequence whose `tokens` end at `length`.
    fn row(&self, id: RequestId, length: usize, tokens: Vec<u32>) -> Row {
        let Sequence { place, prompt_length, images, .. } = &self.sequences[&id];
        let place = place.as_ref().expect("a running sequence");
        let pages = place.pages[..length.div_ceil(PAGE_SIZE)].to_vec();
        let window_pages =
            self.pages.windows.as_ref().map_or(Vec::new(), |windows| windows.table(&pages, &place.window));
        Row {
            id,
            lane: place.lane,
            tokens,
            length,
            prompt_length: *prompt_length,
            pages,
            window_pages,
            images: images.of_row(),
            ..Row::default()
        }
    }

    /// Keeps a running sequence's recurrent state if it has come to a branch or to the end of its prompt.
    fn keep_branch(&mut self, id: RequestId) {
        let Some(Sequence { place: Some(place), prompt_length, unread, .. }) = self.sequences.get(&id) else { return };
        if place.length == *prompt_length && *unread > 0 {
            self.keep_state(id, Snapshots::replace);
        } else if place.branches.contains(&place.length) {
            self.keep_state(id, Snapshots::keep);
        }
    }

    /// Copies a running sequence's recurrent state to the slot that `find_slot` gives, if any.
    fn keep_state(&mut self, id: RequestId, find_slot: fn(&mut Snapshots, &Scope, &[u32]) -> Option<usize>) {
        let Some(Sequence { place: Some(place), tokens, sharing, .. }) = self.sequences.get(&id) else { return };
        let slot = find_slot(&mut self.snapshots, &sharing.scope, &tokens[..place.length]);
        self.work.extend(slot.map(|snapshot| Work::Snapshot { lane: place.lane, snapshot }));
    }

    /// Takes a sequence's place away. What it computed stays until the memory is needed.
    fn vacate(&mut self, id: RequestId) {
        self.keep_state(id, Snapshots::keep);
        let Some(place) = self.sequences.get_mut(&id).and_then(|sequence| sequence.place.take()) else { return };
        if let Some(windows) = &mut self.pages.windows {
            place.pages[place.window].iter().for_each(|&page| windows.release(page, true));
        }
        self.pages.release(&place.pages);
        self.free_lanes.push(place.lane);
        if place.has_overflowed {
            self.discard(&place.pages);
        }
    }
}
