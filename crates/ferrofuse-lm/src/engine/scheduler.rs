//! Decides which sequences have a place in the cache, and what the device does for them in each step.
//!
//! The device runs its work in order. So a page or a slot can be promised to the next sequence, or offered as a
//! prefix, as soon as the work on it is planned.

use std::collections::BTreeMap;
use std::time::Instant;

use ferrofuse::Device;

use super::budget::Budget;
use super::pages::{Pages, Prefix, Scope};
use super::sequence::{Place, Sequence};
use super::snapshots::Snapshots;
use super::work::{Row, Work};
use super::{EngineStats, Logprobs, Output, RequestId};
use crate::session::{Layout, PAGE_SIZE};
use crate::{Model, Result};

/// A shorter stretch of tokens is read again rather than given a snapshot, which costs a pass of its own.
const LEAST_SNAPSHOT_GAIN: usize = 16;

/// What became of a waiting sequence.
enum Admission {
    Admitted,
    /// It waits for a running sequence, which is reading a prefix that they share.
    Follows(RequestId),
    NoRoom,
}

/// A sequence with tokens to read, and how many are left until it or a follower starts its reply.
struct Pending {
    id: RequestId,
    tokens: usize,
}

pub(super) struct Scheduler {
    budget: Budget,
    /// The most prompt tokens of a step, when it runs alone and when replies wait for it.
    chunks: [usize; 2],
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
    pub fn new(model: &Model, budget: Budget) -> Scheduler {
        let chunk = Layout::new(model, 1).chunk;
        Scheduler {
            budget,
            chunks: [chunk, if model.device() == &Device::cpu() { chunk / 4 } else { chunk }],
            shortest_first: false,
            sequences: BTreeMap::new(),
            next_id: 0,
            blocked: None,
            pages: Pages::new(budget.pages),
            snapshots: Snapshots::new(budget.empty_slot() + 1..budget.cache_size(0).slots),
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

    /// The work of the next step: a token for every reply under way, and then prompts.
    pub fn plan(&mut self) -> Vec<Work> {
        self.make_way();
        let decoding = self.sequences.iter().filter(|(_, sequence)| sequence.is_decoding());
        let mut ids: Vec<RequestId> = decoding.map(|(&id, _)| id).collect();
        ids.iter().for_each(|&id| self.make_room(id));
        ids.retain(|id| self.sequences[id].place.is_some());
        let rows: Vec<Row> = ids.into_iter().map(|id| self.advance(id, 1)).collect();
        let chunk = self.chunks[usize::from(!rows.is_empty())];
        if !rows.is_empty() {
            self.work.push(Work::Pass(rows));
        }
        self.plan_prompts(chunk);
        std::mem::take(&mut self.work)
    }

    /// Admits what fits, and reads up to `tokens_left` tokens of prompts.
    ///
    /// Steps take turns in favouring the oldest and the shortest, so a long prompt neither holds up a short one nor is
    /// starved by many. Prompts of one length are read in their order, and no pass is split to share a step.
    fn plan_prompts(&mut self, mut tokens_left: usize) {
        loop {
            let pending = self.admit_waiting();
            let order = |pending: &&Pending| (if self.shortest_first { pending.tokens } else { 0 }, pending.id);
            match pending.iter().min_by_key(order) {
                Some(first) if tokens_left > 0 => tokens_left -= self.prefill(first.id, tokens_left),
                first => {
                    self.shortest_first = first.is_some() && !self.shortest_first;
                    return;
                }
            }
        }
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
        let reading = self.sequences.iter().filter(|(_, sequence)| sequence.unread == 0 && sequence.backlog() > 0);
        pending.extend(reading.map(|(&id, sequence)| Pending { id, tokens: sequence.backlog() }));
        pending
    }

    /// Gives a sequence the token that was chosen for it, unless it has been removed since.
    pub fn accept(&mut self, id: RequestId, token: u32, logprobs: Option<Logprobs>) -> Option<Result<Output>> {
        let sequence = self.sequences.get_mut(&id)?;
        let output = sequence.accept(token, logprobs);
        if let Some(place) = &sequence.place {
            self.pages.record(&place.pages, &sequence.tokens[..place.length]);
        }
        self.totals.generated_tokens += 1;
        if !matches!(output, Ok(Output { finish_reason: None, .. })) {
            self.remove(id);
        }
        Some(output)
    }

    /// Notes that a row's result is not finite, so that nothing of its sequence stays in the cache.
    pub fn mark_overflow(&mut self, row: &Row) {
        match self.sequences.get_mut(&row.id).and_then(|sequence| sequence.place.as_mut()) {
            Some(place) => place.has_overflowed = true,
            None => self.discard(&row.pages),
        }
    }

    /// Drops released pages and their snapshots. A NaN there would spread to whoever shared or reused the memory.
    fn discard(&mut self, pages: &[usize]) {
        let (scope, tokens) = self.pages.contents(pages);
        self.snapshots.forget(scope, &tokens);
        self.work.push(Work::ClearPages(self.pages.forget(pages)));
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
            && !self.pages.extend(&mut place.pages, place.length + 1, sharing)
        {
            self.preempt(self.last_running().map_or(id, |(_, last)| last));
        }
    }

    fn preempt(&mut self, id: RequestId) {
        self.vacate(id);
        self.totals.preemptions += 1;
    }

    /// Gives a waiting sequence a place, with as much of it as the cache holds already.
    fn admit(&mut self, id: RequestId) -> Admission {
        let sequence = &self.sequences[&id];
        // Without a free lane, only a sequence that may preempt another needs to know whether it has to yet.
        let is_hopeless =
            self.free_lanes.is_empty() && self.last_running().is_some_and(|(rank, _)| rank <= sequence.rank);
        if is_hopeless || sequence.unread > 0 {
            return Admission::NoRoom;
        }
        let (Sequence { tokens, sharing, .. }, scope) = (sequence, &sequence.sharing.scope);
        let (prefix, branches) = self.cached_prefix(sequence);
        if let Some((&leader, _)) = self.sequences.iter().find(|(_, other)| other.leads(sequence, prefix.length)) {
            return Admission::Follows(leader);
        }
        // Each running sequence is left a page to grow into, so that the newcomer is not thrown out again at once.
        if self.pages.needed(&prefix, tokens.len()) + self.running() > self.pages.available() {
            return Admission::NoRoom;
        }

        let Some(lane) = self.free_lanes.pop() else { return Admission::NoRoom };
        let (pages, copy) = self.pages.take(&prefix, tokens.len(), sharing);
        self.work.extend(copy.map(|(from, to)| Work::CopyPage { from, to }));
        if self.budget.is_hybrid() {
            let from = self.snapshots.touch(scope, &tokens[..prefix.length]).unwrap_or(self.budget.empty_slot());
            self.work.push(Work::CopySlot { from, to: lane });
            // A branch that lies behind is needed only later, and must outlast what is cached until then.
            for &branch in sequence.request.branches.iter().filter(|&&branch| branch < prefix.length) {
                self.snapshots.refresh(scope, &tokens[..branch]);
                self.pages.refresh(scope, &tokens[..branch]);
            }
        }
        let sequence = self.sequences.get_mut(&id).expect("a queued sequence");
        if sequence.cached_tokens.is_none() {
            sequence.cached_tokens = Some(prefix.length);
            self.totals.prompt_tokens += sequence.tokens.len() as u64;
            self.totals.cached_tokens += prefix.length as u64;
        }
        sequence.place = Some(Place { lane, pages, length: prefix.length, branches, has_overflowed: false });
        if let Some(page) = prefix.last_page().filter(|_| prefix.length == sequence.tokens.len()) {
            let row = self.advance(id, 0);
            self.work.push(Work::Recall { row, page });
        }
        Admission::Admitted
    }

    /// Where a waiting sequence can resume, and the lengths after that at which a hybrid model is to keep its state.
    fn cached_prefix(&self, sequence: &Sequence) -> (Prefix, Vec<usize>) {
        let (tokens, scope) = (&sequence.tokens, &sequence.sharing.scope);
        let has_state = !self.budget.is_hybrid() || self.snapshots.longest(scope, tokens) == tokens.len();
        if tokens.len() == sequence.prompt_length
            && has_state
            && let Some(whole) = self.pages.find_prompt(scope, tokens)
        {
            return (whole, Vec::new());
        }
        // The last token goes through the model, for its logits.
        let mut prefix = self.pages.find(scope, &tokens[..tokens.len() - 1]);
        if !self.budget.is_hybrid() {
            return (prefix, Vec::new());
        }
        // Where this prompt parts from an earlier one, as after a shared system message, the next may too.
        let mut branches = [&[prefix.length], &sequence.request.branches[..]].concat();
        prefix.truncate(self.snapshots.longest(scope, &tokens[..prefix.length]));
        branches.retain(|&branch| branch >= prefix.length + LEAST_SNAPSHOT_GAIN);
        (prefix, branches)
    }

    /// Plans passes over at most `most` tokens of one sequence, and returns how many.
    fn prefill(&mut self, id: RequestId, most: usize) -> usize {
        let mut done = 0;
        while let sequence @ Sequence { place: Some(place), unread: 0, .. } = &self.sequences[&id]
            && done < most
        {
            let branch = place.branches.iter().filter_map(|branch| branch.checked_sub(place.length + 1)).min();
            let count = sequence.backlog().min(most - done).min(branch.map_or(usize::MAX, |before| before + 1));
            let row = self.advance(id, count);
            let ends_prompt = row.prompt_end().is_some();
            self.work.push(Work::Pass(vec![row]));
            if ends_prompt {
                self.keep_state(id, Snapshots::replace);
            } else if branch == Some(count - 1) {
                self.keep_state(id, Snapshots::keep);
            }
            done += count;
        }
        done
    }

    /// The row that takes a running sequence `count` tokens further.
    fn advance(&mut self, id: RequestId, count: usize) -> Row {
        let sequence = self.sequences.get_mut(&id).expect("a queued sequence");
        let is_last = count == sequence.backlog();
        let place = sequence.place.as_mut().expect("a running sequence");
        let known = &sequence.tokens[..sequence.tokens.len().min(place.length + count)];
        let tokens = known[place.length..].to_vec();
        self.pages.record(&place.pages, known);
        place.length += count;
        sequence.unread += usize::from(is_last);
        let pages = place.pages[..place.length.div_ceil(PAGE_SIZE)].to_vec();
        let (lane, length, prompt_length) = (place.lane, place.length, sequence.prompt_length);
        let row = Row { id, lane, tokens, length, prompt_length, pages, is_last };
        if let Some(page) = row.prompt_end() {
            self.pages.end_prompt(page, length);
        }
        row
    }

    /// Copies a running sequence's recurrent state to the slot that `find_slot` gives, if any.
    fn keep_state(&mut self, id: RequestId, find_slot: fn(&mut Snapshots, &Scope, &[u32]) -> Option<usize>) {
        let Some(Sequence { place: Some(place), tokens, sharing, .. }) = self.sequences.get(&id) else { return };
        let slot = find_slot(&mut self.snapshots, &sharing.scope, &tokens[..place.length]);
        self.work.extend(slot.map(|to| Work::CopySlot { from: place.lane, to }));
    }

    /// Takes a sequence's place away. What it computed stays until the memory is needed.
    fn vacate(&mut self, id: RequestId) {
        self.keep_state(id, Snapshots::keep);
        if let Some(place) = self.sequences.get_mut(&id).and_then(|sequence| sequence.place.take()) {
            self.pages.release(&place.pages);
            self.free_lanes.push(place.lane);
            if place.has_overflowed {
                self.discard(&place.pages);
            }
        }
    }
}
