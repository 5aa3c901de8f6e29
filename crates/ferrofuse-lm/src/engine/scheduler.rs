//! Decides which sequences have a place in the cache, and what the device does for them in each step.
//!
//! The device runs its work in order. So a page or a slot can be promised to the next sequence, or offered as a
//! prefix, as soon as the work on it is planned.

use std::collections::BTreeMap;

use ferrofuse::Device;

use super::budget::Budget;
use super::pages::{Pages, Prefix, Scope};
use super::sequence::{Place, Sequence};
use super::snapshots::Snapshots;
use super::work::{Row, Work};
use super::{EngineStats, Logprobs, Output, RequestId};
use crate::session::{Layout, PAGE_SIZE};
use crate::{Error, Model, Result};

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
            pages: Pages::new(budget.pages),
            snapshots: Snapshots::new(budget.empty_slot() + 1..budget.cache_size(0).slots),
            free_lanes: (0..budget.lanes).rev().collect(),
            work: Vec::new(),
            totals: EngineStats { pages: budget.pages, ..EngineStats::default() },
        }
    }

    pub fn add(&mut self, sequence: Sequence) -> RequestId {
        self.next_id += 1;
        self.sequences.insert(RequestId(self.next_id), sequence);
        RequestId(self.next_id)
    }

    pub fn get(&self, id: RequestId) -> Option<&Sequence> {
        self.sequences.get(&id)
    }

    pub fn remove(&mut self, id: RequestId) {
        self.vacate(id);
        self.sequences.remove(&id);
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
        let ids: Vec<RequestId> = self.sequences.keys().copied().collect();
        let mut rows = Vec::new();
        for id in ids {
            if self.sequences[&id].is_decoding() && self.make_room(id) {
                rows.push(self.advance(id, 1));
            }
        }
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
            let rank = |pending: &&Pending| (if self.shortest_first { pending.tokens } else { 0 }, pending.id);
            match pending.iter().min_by_key(rank) {
                Some(first) if tokens_left > 0 => tokens_left -= self.prefill(first.id, tokens_left),
                first => {
                    self.shortest_first = first.is_some() && !self.shortest_first;
                    return;
                }
            }
        }
    }

    /// Admits sequences in their order while there is room, and returns those that have tokens to read.
    fn admit_waiting(&mut self) -> Vec<Pending> {
        let waiting = self.sequences.iter().filter(|(_, sequence)| sequence.place.is_none());
        let mut pending = Vec::new();
        for id in waiting.map(|(&id, _)| id).collect::<Vec<_>>() {
            match self.admit(id) {
                Admission::Admitted => {}
                Admission::Follows(leader) => {
                    let read = self.sequences[&leader].place.as_ref().map_or(0, |place| place.length);
                    pending.push(Pending { id: leader, tokens: self.sequences[&id].tokens.len() - read });
                }
                Admission::NoRoom => break,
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
        match output {
            Ok(Output { finish_reason: None, .. }) => {}
            Err(Error::NotFinite) => self.discard(id),
            _ => self.remove(id),
        }
        Some(output)
    }

    /// Removes a sequence with all that it computed. A NaN there would spread to whoever shared or reused the memory.
    fn discard(&mut self, id: RequestId) {
        let Some(Sequence { tokens, place, sharing, .. }) = self.sequences.remove(&id) else { return };
        self.snapshots.forget(&sharing.scope, &tokens);
        if let Some(Place { lane, pages, .. }) = place {
            self.work.push(Work::ClearPages(self.pages.forget(&pages)));
            self.pages.release(&pages);
            self.free_lanes.push(lane);
        }
    }

    fn running(&self) -> usize {
        self.budget.lanes - self.free_lanes.len()
    }

    /// Finds a page for a sequence's next token, if need be at the cost of the latest ones, itself included.
    fn make_room(&mut self, id: RequestId) -> bool {
        loop {
            let Some(Sequence { place: Some(place), sharing, .. }) = self.sequences.get_mut(&id) else { return false };
            if self.pages.extend(&mut place.pages, place.length + 1, sharing) {
                return true;
            }
            let latest = self.sequences.iter().rfind(|(_, sequence)| sequence.place.is_some());
            self.vacate(latest.map_or(id, |(&latest, _)| latest));
            self.totals.preemptions += 1;
        }
    }

    /// Gives a waiting sequence a place, with as much of it as the cache holds already.
    fn admit(&mut self, id: RequestId) -> Admission {
        let sequence = &self.sequences[&id];
        let (Some(&lane), 0) = (self.free_lanes.last(), sequence.unread) else { return Admission::NoRoom };
        let (Sequence { tokens, sharing, .. }, scope) = (sequence, &sequence.sharing.scope);
        let (prefix, branches) = self.cached_prefix(sequence);
        if let Some((&leader, _)) = self.sequences.iter().find(|(_, other)| other.leads(sequence, prefix.length)) {
            return Admission::Follows(leader);
        }
        // Each running sequence is left a page to grow into, so that the newcomer is not thrown out again at once.
        if self.pages.needed(&prefix, tokens.len()) + self.running() > self.pages.available() {
            return Admission::NoRoom;
        }

        self.free_lanes.pop();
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
        sequence.place = Some(Place { lane, pages, length: prefix.length, branches });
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
        }
    }
}
