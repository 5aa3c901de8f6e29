//! Hands out the cache's pages, and remembers their tokens so that a later prompt can find its prefix.
//!
//! The pages form a tree: each continues its parent. A page that no sequence uses stays in the tree until it is the
//! one that has been idle longest and its memory is needed. Whoever uses a page uses its ancestors too, and gives them
//! back last, so that page is always a leaf.

use std::collections::BTreeMap;

use crate::session::PAGE_SIZE;

#[derive(Clone, Default)]
struct Page {
    tokens: Vec<u32>,
    parent: Option<usize>,
    children: Vec<usize>,
    users: usize,
    /// Its key among the idle pages.
    idle_since: u64,
}

/// The longest start of a prompt that the cache holds.
#[derive(Default)]
pub(super) struct Prefix {
    pages: Vec<usize>,
    pub length: usize,
}

impl Prefix {
    pub fn truncate(&mut self, length: usize) {
        self.pages.truncate(length.div_ceil(PAGE_SIZE));
        self.length = length;
    }

    /// The pages that can be shared as they are.
    fn whole(&self) -> &[usize] {
        &self.pages[..self.length / PAGE_SIZE]
    }
}

pub(super) struct Pages {
    pages: Vec<Page>,
    /// The pages that start a sequence.
    roots: Vec<usize>,
    /// Those that hold nothing. The ones that were never used come last in turn, and in their order.
    free: Vec<usize>,
    touched: usize,
    idle: BTreeMap<u64, usize>,
    clock: u64,
}

impl Pages {
    pub fn new(count: usize) -> Pages {
        let (pages, free) = (vec![Page::default(); count], (0..count).rev().collect());
        Pages { pages, roots: Vec::new(), free, touched: 0, idle: BTreeMap::new(), clock: 0 }
    }

    /// How many pages no sequence uses.
    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    /// No page from this one on has been handed out.
    pub fn touched(&self) -> usize {
        self.touched
    }

    pub fn find(&self, tokens: &[u32]) -> Prefix {
        // Sequences that ran side by side may have made equal pages, so several can match at one depth.
        let (mut candidates, mut last, mut length) = (self.roots.clone(), None, 0);
        for chunk in tokens.chunks(PAGE_SIZE) {
            let shared = |&page: &usize| self.pages[page].tokens.iter().zip(chunk).take_while(|(a, b)| a == b).count();
            let Some(best) = candidates.iter().copied().max_by_key(shared).filter(|page| shared(page) > 0) else {
                break;
            };
            (last, length) = (Some(best), length + shared(&best));
            let whole = candidates.iter().filter(|page| shared(page) == PAGE_SIZE);
            candidates = whole.flat_map(|&page| self.pages[page].children.iter().copied()).collect();
        }
        let mut pages: Vec<usize> = std::iter::successors(last, |&page| self.pages[page].parent).collect();
        pages.reverse();
        Prefix { pages, length }
    }

    /// How many of the available pages a sequence of `tokens` takes if it starts with `prefix`.
    pub fn needed(&self, prefix: &Prefix, tokens: usize) -> usize {
        tokens.div_ceil(PAGE_SIZE) - prefix.whole().iter().filter(|&&page| self.pages[page].users > 0).count()
    }

    /// The pages of such a sequence, and the page to copy from and to if the prefix ends inside one.
    ///
    /// The caller has made sure that enough are available, and makes the copy before any page is written.
    pub fn take(&mut self, prefix: &Prefix, tokens: usize) -> (Vec<usize>, Option<(usize, usize)>) {
        let mut owned = prefix.whole().to_vec();
        let mut partial = prefix.pages.get(owned.len()).copied();
        // A page that holds nothing else and has no writer is simply continued.
        let is_spare = |page: &Page| page.users == 0 && page.tokens.len() == prefix.length % PAGE_SIZE;
        owned.extend(partial.take_if(|page| is_spare(&self.pages[*page])));
        for &page in &owned {
            self.pages[page].users += 1;
            self.idle.remove(&self.pages[page].idle_since);
        }
        let first_new = owned.len();
        let fits = self.extend(&mut owned, tokens);
        assert!(fits, "the pages of an admitted sequence are available");
        let copy = partial.map(|from| (from, owned[first_new])).filter(|(from, to)| from != to);
        (owned, copy)
    }

    /// Adds pages to a sequence until they hold `tokens`, and says whether there were enough.
    pub fn extend(&mut self, owned: &mut Vec<usize>, tokens: usize) -> bool {
        while owned.len() * PAGE_SIZE < tokens {
            let Some(page) = self.free.pop().or_else(|| self.evict()) else { return false };
            self.touched = self.touched.max(page + 1);
            let parent = owned.last().copied();
            self.pages[page] = Page { parent, users: 1, ..Page::default() };
            self.children(parent).push(page);
            owned.push(page);
        }
        true
    }

    /// Notes that a sequence's pages hold `tokens`, or will when the work that is queued has run.
    pub fn record(&mut self, owned: &[usize], tokens: &[u32]) {
        for (&page, chunk) in owned.iter().zip(tokens.chunks(PAGE_SIZE)).rev() {
            let known = &mut self.pages[page].tokens;
            if known.len() == PAGE_SIZE {
                break;
            }
            known.extend(&chunk[known.len()..]);
        }
    }

    /// Forgets what a sequence's pages hold, as far back as nothing else relies on them, and returns those.
    pub fn forget(&mut self, owned: &[usize]) -> Vec<usize> {
        let mut forgotten: Vec<usize> = Vec::new();
        for &index in owned.iter().rev() {
            let page = &mut self.pages[index];
            if page.users > 1 || page.children.iter().any(|child| forgotten.last() != Some(child)) {
                break;
            }
            page.tokens.clear();
            forgotten.push(index);
        }
        forgotten
    }

    pub fn release(&mut self, owned: &[usize]) {
        for &index in owned.iter().rev() {
            let page = &mut self.pages[index];
            page.users -= 1;
            if page.users == 0 && page.tokens.is_empty() {
                self.unlink(index);
                self.free.push(index);
            } else if page.users == 0 {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, index);
            }
        }
    }

    fn evict(&mut self) -> Option<usize> {
        let (_, page) = self.idle.pop_first()?;
        self.unlink(page);
        Some(page)
    }

    fn unlink(&mut self, page: usize) {
        debug_assert!(self.pages[page].children.is_empty(), "only a leaf leaves the tree");
        self.children(self.pages[page].parent).retain(|&sibling| sibling != page);
    }

    fn children(&mut self, parent: Option<usize>) -> &mut Vec<usize> {
        parent.map_or(&mut self.roots, |parent| &mut self.pages[parent].children)
    }
}
