//! The page manager, which vLLM calls the block manager: allocates the pages of the KV cache, and indexes their tokens
//! for prefix caching.
//!
//! The pages form a prefix tree, in which each continues its parent. A page that no sequence references stays in the
//! tree until it is evicted, in LRU order. A sequence references all ancestors of its pages, and releases those last,
//! so the evicted page is always a leaf.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::budget::{Budget, PAGE_SIZE};
use super::windows::WindowPages;

/// What two sequences must have in common, besides their tokens, to share any of the cache.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Scope {
    pub salt: Arc<str>,
    /// The class of the prompt's length, since dynamic NTK and LongRoPE rotate all of a prompt's keys by that length.
    pub length_class: usize,
}

/// Which later prompts may reuse the pages that a sequence writes.
#[derive(Clone, Default)]
pub(super) struct Sharing {
    pub scope: Scope,
    /// How many tokens a prompt must have in common with the sequence to reuse part of a page.
    ///
    /// A prompt with fewer reuses only whole pages, so that its count of cached tokens cannot confirm a guess at a
    /// single token.
    pub partial_from: usize,
}

#[derive(Clone, Default)]
struct Page {
    tokens: Vec<u32>,
    sharing: Sharing,
    /// At most one prompt ends in a page, as there is one hidden state for each.
    prompt_end: Option<PromptEnd>,
    parent: Option<usize>,
    children: Vec<usize>,
    ref_count: usize,
    /// Its key in the LRU order of unreferenced pages.
    last_used: u64,
}

#[derive(Clone, Copy)]
struct PromptEnd {
    length: usize,
    time: u64,
}

/// A cached prefix of a prompt.
pub(super) struct Prefix {
    pages: Vec<usize>,
    pub length: usize,
}

impl Prefix {
    pub fn truncate(&mut self, length: usize) {
        self.pages.truncate(length.div_ceil(PAGE_SIZE));
        self.length = length;
    }

    pub fn pages(&self) -> &[usize] {
        &self.pages
    }

    pub fn last_page(&self) -> Option<usize> {
        self.pages.last().copied()
    }

    /// The full pages, which can be shared without a copy.
    fn whole(&self) -> &[usize] {
        &self.pages[..self.length / PAGE_SIZE]
    }
}

pub(super) struct PageManager {
    count: usize,
    /// The pages that have ever been allocated. They come into use in the order of their indices.
    pages: Vec<Page>,
    /// The pages that start a sequence.
    roots: Vec<usize>,
    /// The pages that were freed and hold nothing.
    free: Vec<usize>,
    /// The cached pages that no sequence references, least recently used first.
    evictable: BTreeMap<u64, usize>,
    clock: u64,
    overwrites: bool,
    /// If any layer has a window.
    pub windows: Option<WindowPages>,
}

impl PageManager {
    pub fn new(budget: Budget) -> PageManager {
        PageManager {
            count: budget.pages,
            pages: Vec::new(),
            roots: Vec::new(),
            free: Vec::new(),
            evictable: BTreeMap::new(),
            clock: 0,
            overwrites: budget.overwrites,
            windows: WindowPages::new(budget),
        }
    }

    /// How many pages are free or evictable.
    pub fn available(&self) -> usize {
        self.count - self.pages.len() + self.free.len() + self.evictable.len()
    }

    /// The high-water mark: no page from this index on has ever been allocated.
    pub fn touched(&self) -> usize {
        self.pages.len()
    }

    /// The longest cached prefix of `tokens` that may be reused.
    pub fn find(&self, scope: &Scope, tokens: &[u32]) -> Prefix {
        let (whole, next) = self.descend(scope, tokens);
        let reach = |index: usize| {
            let page = &self.pages[index];
            let shared = page.tokens.iter().zip(&tokens[whole.length..]).take_while(|(a, b)| a == b).count();
            let length = whole.length + shared;
            (shared > 0 && length >= page.sharing.partial_from).then_some((length, index))
        };
        let longest = next.into_iter().filter_map(reach).max();
        longest.map_or(whole, |(length, page)| self.prefix(Some(page), length))
    }

    /// The same pages that this prompt had the last time, if they are still cached.
    pub fn find_prompt(&self, scope: &Scope, prompt: &[u32]) -> Option<Prefix> {
        let (whole, next) = self.descend(scope, &prompt[..prompt.len() - 1]);
        let ended_at = |index: usize| {
            let page = &self.pages[index];
            let end = page.prompt_end.filter(|end| end.length == prompt.len())?;
            page.tokens.starts_with(&prompt[whole.length..]).then_some((end.time, index))
        };
        let (_, page) = next.into_iter().filter_map(ended_at).max()?;
        Some(self.prefix(Some(page), prompt.len()))
    }

    /// The whole pages that `tokens` start with, and all pages that may follow those.
    fn descend(&self, scope: &Scope, tokens: &[u32]) -> (Prefix, Vec<usize>) {
        let roots = self.roots.iter().copied().filter(|&page| self.pages[page].sharing.scope == *scope);
        let (mut next, mut last, mut length) = (roots.collect::<Vec<_>>(), None, 0);
        for chunk in tokens.chunks_exact(PAGE_SIZE) {
            // Concurrent sequences may have computed equal pages, so several can match at one depth.
            let equal: Vec<usize> = next.iter().copied().filter(|&page| self.pages[page].tokens == chunk).collect();
            let Some(&page) = equal.last() else { break };
            (last, length) = (Some(page), length + PAGE_SIZE);
            next = equal.iter().flat_map(|&page| &self.pages[page].children).copied().collect();
        }
        (self.prefix(last, length), next)
    }

    fn prefix(&self, last: Option<usize>, length: usize) -> Prefix {
        let mut pages: Vec<usize> = std::iter::successors(last, |&page| self.pages[page].parent).collect();
        pages.reverse();
        Prefix { pages, length }
    }

    /// How many of the available pages a sequence of `tokens` takes if it starts with `prefix`.
    pub fn needed(&self, prefix: &Prefix, tokens: usize) -> usize {
        tokens.div_ceil(PAGE_SIZE) - prefix.whole().iter().filter(|&&page| self.pages[page].ref_count > 0).count()
    }

    /// Allocates the pages of such a sequence. If the prefix ends inside a page, it also returns the source and the
    /// destination of a copy on write.
    ///
    /// The caller must have checked that enough pages are available, and must make the copy before any page is written.
    pub fn allocate(
        &mut self,
        prefix: &Prefix,
        tokens: usize,
        sharing: &Sharing,
    ) -> (Vec<usize>, Option<(usize, usize)>) {
        let mut owned = prefix.whole().to_vec();
        let mut partial = prefix.pages.get(owned.len()).copied();
        // A page that holds nothing beyond the prefix and that nobody references is continued without a copy.
        let is_spare = |page: &Page| {
            let holds_more = page.prompt_end.is_some() || page.tokens.len() > prefix.length % PAGE_SIZE;
            page.ref_count == 0 && (!holds_more || (self.overwrites && page.children.is_empty()))
        };
        if let Some(page) = partial.take_if(|page| is_spare(&self.pages[*page])) {
            let spare = &mut self.pages[page];
            (spare.sharing, spare.prompt_end) = (sharing.clone(), None);
            spare.tokens.truncate(prefix.length % PAGE_SIZE);
            owned.push(page);
        }
        self.acquire(&owned);
        let first_new = owned.len();
        let fits = self.extend(&mut owned, tokens, sharing);
        assert!(fits, "the pages of an admitted sequence are available");
        let copy = partial.map(|from| (from, owned[first_new])).filter(|(from, to)| from != to);
        (owned, copy)
    }

    /// Adds pages to a sequence until they hold `tokens`, and says whether there were enough.
    pub fn extend(&mut self, owned: &mut Vec<usize>, tokens: usize, sharing: &Sharing) -> bool {
        while owned.len() * PAGE_SIZE < tokens {
            let Some(page) = self.free.pop().or_else(|| self.untouched()).or_else(|| self.evict()) else {
                return false;
            };
            let parent = owned.last().copied();
            self.pages[page] = Page { sharing: sharing.clone(), parent, ref_count: 1, ..Page::default() };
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

    /// Notes that a prompt ends in this page, and that its last hidden state is kept.
    pub fn end_prompt(&mut self, page: usize, length: usize) {
        self.clock += 1;
        self.pages[page].prompt_end = Some(PromptEnd { length, time: self.clock });
    }

    /// Marks the pages that `tokens` would reuse as most recently used.
    pub fn refresh(&mut self, scope: &Scope, tokens: &[u32]) {
        let pages = self.find(scope, tokens).pages;
        self.acquire(&pages);
        self.release(&pages);
    }

    /// The scope and the tokens of a sequence's pages.
    pub fn contents(&self, pages: &[usize]) -> (&Scope, Vec<u32>) {
        let tokens = pages.iter().flat_map(|&page| &self.pages[page].tokens).copied().collect();
        (&self.pages[pages[0]].sharing.scope, tokens)
    }

    /// Drops a sequence's released pages from the prefix cache, from its end back to the first that is shared, and
    /// returns those.
    pub fn forget(&mut self, released: &[usize]) -> Vec<usize> {
        let mut forgotten = Vec::new();
        for &index in released.iter().rev() {
            let page = &self.pages[index];
            if page.ref_count > 0 || !page.children.is_empty() {
                break;
            }
            if self.evictable.remove(&page.last_used).is_some() {
                self.unlink(index);
                self.free.push(index);
            }
            forgotten.push(index);
        }
        forgotten
    }

    fn acquire(&mut self, pages: &[usize]) {
        for &page in pages {
            self.pages[page].ref_count += 1;
            self.evictable.remove(&self.pages[page].last_used);
        }
    }

    pub fn release(&mut self, owned: &[usize]) {
        for &index in owned.iter().rev() {
            let page = &mut self.pages[index];
            page.ref_count -= 1;
            if page.ref_count == 0 && page.tokens.is_empty() {
                self.unlink(index);
                self.free.push(index);
            } else if page.ref_count == 0 {
                self.clock += 1;
                page.last_used = self.clock;
                self.evictable.insert(self.clock, index);
            }
        }
    }

    fn untouched(&mut self) -> Option<usize> {
        (self.pages.len() < self.count).then(|| {
            self.pages.push(Page::default());
            self.pages.len() - 1
        })
    }

    fn evict(&mut self) -> Option<usize> {
        let (_, page) = self.evictable.pop_first()?;
        self.unlink(page);
        Some(page)
    }

    fn unlink(&mut self, page: usize) {
        debug_assert!(self.pages[page].children.is_empty(), "only a leaf leaves the tree");
        self.children(self.pages[page].parent).retain(|&sibling| sibling != page);
        if let Some(windows) = &mut self.windows {
            windows.detach(page);
        }
    }

    fn children(&mut self, parent: Option<usize>) -> &mut Vec<usize> {
        parent.map_or(&mut self.roots, |parent| &mut self.pages[parent].children)
    }
}
