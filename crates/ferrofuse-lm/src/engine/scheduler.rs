//! Decides which sequences have a place in the cache, and what the device does for them in each step.
//!
//! The device runs its work in order. So a page or a slot can be promised to the next sequence, or offered as a
//! prefix, as soon as the work on it is planned.

use std::collections::BTreeMap;

use ferrofuse::Device;

use super::budget::Budget;
use super::pages::Pages;
use super::sequence::{Place, Sequence};
use super::snapshots::Snapshots;
use super::{EngineStats, Logprobs, Output, RequestId};
use crate::session::{Layout, PAGE_SIZE};
use crate::{Error, Model, Result};

/// A shorter stretch of tokens is read again rather than given a snapshot, which costs a pass of its own.
const LEAST_SNAPSHOT_GAIN: usize = 16;

pub(super) enum Work {
    CopyPage {
        from: usize,
        to: usize,
    },
    CopySlot {
        from: usize,
        to: usize,
    },
    ClearPages(Vec<usize>),
    /// One token for each of several sequences, or several tokens for one.
    Pass(Vec<Row>),
}

/// One sequence's part in a pass.
pub(super) struct Row {
    pub id: RequestId,
    pub lane: usize,
    /// Empty for the token that the device chose last in this lane.
    pub tokens: Vec<u32>,
    /// The sequence's length with them.
    pub length: usize,
    pub pages: Vec<usize>,
    /// Whether the sequence ends here, so that its next token is to be chosen.
    pub is_last: bool,
}

pub(super) struct Scheduler {
    budget: Budget,
    /// The most prompt tokens of a step, when it runs alone and when replies wait for it.
    chunks: [usize; 2],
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
        for &id in &ids {
            if self.sequences[&id].backlog() == 1 && self.make_room(id) {
                rows.push(self.advance(id, 1));
            }
        }
        let mut tokens_left = self.chunks[usize::from(!rows.is_empty())];
        let decoded: Vec<RequestId> = rows.iter().map(|row| row.id).collect();
        if !rows.is_empty() {
            self.work.push(Work::Pass(rows));
        }
        for id in ids.into_iter().filter(|id| !decoded.contains(id)) {
            if tokens_left == 0 || (self.sequences[&id].place.is_none() && !self.admit(id)) {
                break;
            }
            tokens_left -= self.prefill(id, tokens_left);
        }
        std::mem::take(&mut self.work)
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
        let Some(Sequence { tokens, place, .. }) = self.sequences.remove(&id) else { return };
        self.snapshots.forget(&tokens);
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
            let Some(place) = self.sequences.get_mut(&id).and_then(|sequence| sequence.place.as_mut()) else {
                return false;
            };
            if self.pages.extend(&mut place.pages, place.length + 1) {
                return true;
            }
            let latest = self.sequences.iter().rfind(|(_, sequence)| sequence.place.is_some());
            self.vacate(latest.map_or(id, |(&latest, _)| latest));
            self.totals.preemptions += 1;
        }
    }

    /// Gives a waiting sequence a place, with as much of it as the cache holds already.
    fn admit(&mut self, id: RequestId) -> bool {
        // Each running sequence is left a page to grow into, so that the newcomer is not thrown out again at once.
        let reserve = self.running();
        let sequence = self.sequences.get_mut(&id).expect("a queued sequence");
        let (Some(&lane), 0) = (self.free_lanes.last(), sequence.unread) else { return false };
        let tokens = &sequence.tokens;
        // The last token always goes through the model, for its logits.
        let mut prefix = self.pages.find(&tokens[..tokens.len() - 1]);
        let mut branches = Vec::new();
        if self.budget.is_hybrid() {
            // Where this prompt parts from an earlier one, as after a shared system message, the next may too.
            branches = [&[prefix.length], &sequence.request.branches[..]].concat();
            prefix.truncate(self.snapshots.longest(&tokens[..prefix.length]));
            branches.retain(|&branch| branch >= prefix.length + LEAST_SNAPSHOT_GAIN);
        }
        if self.pages.needed(&prefix, tokens.len()) + reserve > self.pages.available() {
            return false;
        }

        self.free_lanes.pop();
        let (pages, copy) = self.pages.take(&prefix, tokens.len());
        self.work.extend(copy.map(|(from, to)| Work::CopyPage { from, to }));
        if self.budget.is_hybrid() {
            let from = self.snapshots.touch(&tokens[..prefix.length]).unwrap_or(self.budget.empty_slot());
            self.work.push(Work::CopySlot { from, to: lane });
            // A branch that lies behind is needed only later, and must outlast the snapshots that are made until then.
            let passed = sequence.request.branches.iter().filter(|&&branch| branch < prefix.length);
            passed.for_each(|&branch| self.snapshots.refresh(&tokens[..branch]));
        }
        if sequence.cached_tokens.is_none() {
            sequence.cached_tokens = Some(prefix.length);
            self.totals.prompt_tokens += tokens.len() as u64;
            self.totals.cached_tokens += prefix.length as u64;
        }
        sequence.place = Some(Place { lane, pages, length: prefix.length, branches });
        true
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
            self.work.push(Work::Pass(vec![row]));
            if branch == Some(count - 1) {
                self.keep_state(id);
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
        Row { id, lane: place.lane, tokens, length: place.length, pages, is_last }
    }

    fn keep_state(&mut self, id: RequestId) {
        let Some(Sequence { place: Some(place), tokens, .. }) = self.sequences.get(&id) else { return };
        let slot = self.snapshots.keep(&tokens[..place.length]);
        self.work.extend(slot.map(|to| Work::CopySlot { from: place.lane, to }));
    }

    /// Takes a sequence's place away. What it computed stays until the memory is needed.
    fn vacate(&mut self, id: RequestId) {
        self.keep_state(id);
        if let Some(place) = self.sequences.get_mut(&id).and_then(|sequence| sequence.place.take()) {
            self.pages.release(&place.pages);
            self.free_lanes.push(place.lane);
        }
    }
}
