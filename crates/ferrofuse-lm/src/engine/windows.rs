//! Hands out the pages of the layers that have a window.
//!
//! Each stands beside a page of the tree in [`Pages`](super::pages::Pages), and is found by that. A sequence holds only
//! those that its next token can see. The others stay for later prompts until their memory is needed, and the ones near
//! a place where a prompt is likely to resume go last.

use std::collections::BTreeMap;
use std::ops::Range;

use super::budget::{Budget, PAGE_SIZE};

struct Entry {
    window_page: usize,
    users: usize,
    rank: Rank,
}

/// The order in which idle pages are evicted.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_wanted: bool,
    idle_since: u64,
}

pub(super) struct WindowPages {
    window: usize,
    count: usize,
    /// The most that one sequence holds while it reads a chunk, which would otherwise evict all windows that are kept.
    most_held: usize,
    /// By the page of the tree.
    entries: BTreeMap<usize, Entry>,
    /// Those that were used and hold nothing. With the ones in `entries` they are the first so many.
    free: Vec<usize>,
    idle: BTreeMap<Rank, usize>,
    clock: u64,
}

impl WindowPages {
    /// `None` if no layer has a window.
    pub fn new(budget: Budget) -> Option<WindowPages> {
        let (count, one) = (budget.window_pages, budget.pages_of_window());
        let is_short = budget.reuses && count < budget.pages;
        let most_held = if is_short { count.saturating_sub(2 * one).max(count.midpoint(one)) } else { count };
        let (entries, free, idle) = Default::default();
        Some(WindowPages { window: budget.window?, count, most_held, entries, free, idle, clock: 0 })
    }

    /// The window page beside a page of the tree.
    pub fn beside(&self, page: usize) -> Option<usize> {
        self.entries.get(&page).map(|entry| entry.window_page)
    }

    /// Which of a sequence's pages hold the earlier tokens that the one after `length` sees.
    pub fn visible(&self, length: usize) -> Range<usize> {
        (length + 1).saturating_sub(self.window.max(1)) / PAGE_SIZE..length.div_ceil(PAGE_SIZE)
    }

    /// The greatest length up to `length` at which a sequence on these pages finds its whole window.
    pub fn resumable(&self, pages: &[usize], mut length: usize) -> usize {
        while let Some(missing) = self.visible(length).find(|&at| self.beside(pages[at]).is_none()) {
            length = missing * PAGE_SIZE;
        }
        length
    }

    /// Extends the run of a sequence's pages that it `held`, as far towards `tokens` as there is room.
    ///
    /// Returns the length that it may now reach.
    pub fn hold(&mut self, pages: &[usize], held: &mut Range<usize>, tokens: usize) -> usize {
        while held.end * PAGE_SIZE < tokens && held.len() < self.most_held && self.acquire(pages[held.end]) {
            held.end += 1;
        }
        tokens.min(held.end * PAGE_SIZE)
    }

    /// Lets go of the pages that a sequence of `length` has passed. Later prompts may resume at its `branches`.
    pub fn slide(&mut self, pages: &[usize], held: &mut Range<usize>, length: usize, branches: &[usize]) {
        while held.start < self.visible(length).start {
            let is_wanted = branches.iter().any(|&branch| self.visible(branch).contains(&held.start));
            self.release(pages[held.start], is_wanted);
            held.start += 1;
        }
    }

    /// A sequence's page table for these layers. Before its window that repeats the first page that it holds.
    pub fn table(&self, pages: &[usize], held: &Range<usize>) -> Vec<usize> {
        let visible: Vec<usize> = pages.iter().skip(held.start).filter_map(|&page| self.beside(page)).collect();
        visible.iter().take(1).cycle().take(held.start).chain(&visible).copied().collect()
    }

    pub fn release(&mut self, page: usize, is_wanted: bool) {
        let entry = self.entries.get_mut(&page).expect("a page that is held");
        entry.users -= 1;
        entry.rank.is_wanted |= is_wanted;
        if entry.users == 0 {
            self.clock += 1;
            entry.rank.idle_since = self.clock;
            self.idle.insert(entry.rank, page);
        }
    }

    /// Frees what stands beside a page that leaves the tree.
    pub fn detach(&mut self, page: usize) {
        if let Some(entry) = self.entries.remove(&page) {
            self.idle.remove(&entry.rank);
            self.free.push(entry.window_page);
        }
    }

    fn acquire(&mut self, page: usize) -> bool {
        if let Some(entry) = self.entries.get_mut(&page) {
            entry.users += 1;
            self.idle.remove(&entry.rank);
            return true;
        }
        if self.entries.len() == self.count {
            let Some((_, &oldest)) = self.idle.first_key_value() else { return false };
            self.detach(oldest);
        }
        let window_page = self.free.pop().unwrap_or(self.entries.len());
        self.entries.insert(page, Entry { window_page, users: 1, rank: Rank::default() });
        true
    }
}
