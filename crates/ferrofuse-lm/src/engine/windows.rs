//! Allocates the pages of the sliding-window layers.
//!
//! Each window page is paired with a page of the prefix tree in [`PageManager`](super::pages::PageManager), and is looked up by
//! that. A sequence holds only those that its next token attends to. The others stay cached until they are evicted, in
//! LRU order, except that those near a branch point go last.

use std::collections::BTreeMap;
use std::ops::Range;

use super::budget::{Budget, PAGE_SIZE};

struct Entry {
    window_page: usize,
    ref_count: usize,
    key: EvictionKey,
}

/// The order in which unreferenced pages are evicted.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct EvictionKey {
    is_near_branch: bool,
    last_used: u64,
}

pub(super) struct WindowPages {
    window: usize,
    count: usize,
    /// The most pages that one sequence holds during prefill, which would otherwise evict all cached windows.
    max_held: usize,
    /// Keyed by the page of the prefix tree.
    entries: BTreeMap<usize, Entry>,
    /// The pages that were freed. Together with those in `entries`, they are all pages up to the high-water mark.
    free: Vec<usize>,
    evictable: BTreeMap<EvictionKey, usize>,
    clock: u64,
}

impl WindowPages {
    /// `None` if no layer has a window.
    pub fn new(budget: Budget) -> Option<WindowPages> {
        let (count, per_window) = (budget.window_pages, budget.pages_of_window());
        let is_short = budget.caches_prefixes && count < budget.pages;
        let max_held =
            if is_short { count.saturating_sub(2 * per_window).max(count.midpoint(per_window)) } else { count };
        Some(WindowPages {
            window: budget.window?,
            count,
            max_held,
            entries: BTreeMap::new(),
            free: Vec::new(),
            evictable: BTreeMap::new(),
            clock: 0,
        })
    }

    /// The window page that is paired with a page of the prefix tree.
    pub fn window_page_of(&self, page: usize) -> Option<usize> {
        self.entries.get(&page).map(|entry| entry.window_page)
    }

    /// The range of a sequence's pages that its token at position `length` attends to, apart from itself.
    pub fn visible(&self, length: usize) -> Range<usize> {
        (length + 1).saturating_sub(self.window.max(1)) / PAGE_SIZE..length.div_ceil(PAGE_SIZE)
    }

    /// The greatest length up to `length` at which a sequence on these pages finds its whole window.
    pub fn resumable(&self, pages: &[usize], mut length: usize) -> usize {
        while let Some(missing) = self.visible(length).find(|&at| self.window_page_of(pages[at]).is_none()) {
            length = missing * PAGE_SIZE;
        }
        length
    }

    /// Extends the range of pages that a sequence has `held` towards a length of `tokens`, as far as there is room.
    ///
    /// Returns the length that it may now reach.
    pub fn hold(&mut self, pages: &[usize], held: &mut Range<usize>, tokens: usize) -> usize {
        while held.end * PAGE_SIZE < tokens && held.len() < self.max_held && self.acquire(pages[held.end]) {
            held.end += 1;
        }
        tokens.min(held.end * PAGE_SIZE)
    }

    /// Releases the pages that have left the window of a sequence of `length`. Those near its `branches` are evicted
    /// last.
    pub fn slide(&mut self, pages: &[usize], held: &mut Range<usize>, length: usize, branches: &[usize]) {
        while held.start < self.visible(length).start {
            let is_near_branch = branches.iter().any(|&branch| self.visible(branch).contains(&held.start));
            self.release(pages[held.start], is_near_branch);
            held.start += 1;
        }
    }

    /// A sequence's page table for these layers. The entries before its window repeat the first page that it holds.
    pub fn table(&self, pages: &[usize], held: &Range<usize>) -> Vec<usize> {
        let visible: Vec<usize> = pages.iter().skip(held.start).filter_map(|&page| self.window_page_of(page)).collect();
        visible.iter().take(1).cycle().take(held.start).chain(&visible).copied().collect()
    }

    pub fn release(&mut self, page: usize, is_near_branch: bool) {
        let entry = self.entries.get_mut(&page).expect("a page that is held");
        entry.ref_count -= 1;
        entry.key.is_near_branch |= is_near_branch;
        if entry.ref_count == 0 {
            self.clock += 1;
            entry.key.last_used = self.clock;
            self.evictable.insert(entry.key, page);
        }
    }

    /// Frees the window page of a page that leaves the prefix tree.
    pub fn detach(&mut self, page: usize) {
        if let Some(entry) = self.entries.remove(&page) {
            self.evictable.remove(&entry.key);
            self.free.push(entry.window_page);
        }
    }

    fn acquire(&mut self, page: usize) -> bool {
        if let Some(entry) = self.entries.get_mut(&page) {
            entry.ref_count += 1;
            self.evictable.remove(&entry.key);
            return true;
        }
        if self.entries.len() == self.count {
            let Some((_, &oldest)) = self.evictable.first_key_value() else { return false };
            self.detach(oldest);
        }
        let window_page = self.free.pop().unwrap_or(self.entries.len());
        self.entries.insert(page, Entry { window_page, ref_count: 1, key: EvictionKey::default() });
        true
    }
}
