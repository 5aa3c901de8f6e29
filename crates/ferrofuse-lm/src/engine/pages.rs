//! Hands out the cache's pages, and remembers their tokens so that a later prompt can find its prefix.
//!
//! The pages form a tree: each continues its parent. A page that no sequence uses stays in the tree until it is the
//! one that has been idle longest and its memory is needed. Whoever uses a page uses its ancestors too, and gives them
//! back last, so that page is always a leaf.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::budget::{Budget, PAGE_SIZE};
use super::windows::WindowPages;

/// What two sequences must have in common, besides their tokens, to share any of the cache.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Scope {
    pub salt: Arc<str>,
    /// Of the prompt's length, since dynamic NTK and LongRoPE rotate all of a prompt's keys by that.
    pub length_class: usize,
}

/// On what terms the pages that a sequence writes are shared.
#[derive(Clone, Default)]
pub(super) struct Sharing {
    pub scope: Scope,
    /// How many tokens a prompt must have in common with the sequence to reuse part of a page.
    ///
    /// Short of that it gets whole pages alone, so that the length of its prefix confirms no guess of a single token.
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
    users: usize,
    /// Its key among the idle pages.
    idle_since: u64,
}

#[derive(Clone, Copy)]
struct PromptEnd {
    length: usize,
    time: u64,
}

/// The longest start of a prompt that the cache holds.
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

    /// The pages that can be shared as they are.
    fn whole(&self) -> &[usize] {
        &self.pages[..self.length / PAGE_SIZE]
    }
}

pub(super) struct Pages {
    count: usize,
    /// Those that have been handed out so far, which happens in their order.
    pages: Vec<Page>,
    /// The pages that start a sequence.
    roots: Vec<usize>,
    /// Those that hold nothing again.
    free: Vec<usize>,
    idle: BTreeMap<u64, usize>,
    clock: u64,
    overwrites: bool,
    /// If any layer has a window.
    pub windows: Option<WindowPages>,
}

impl Pages {
    pub fn new(budget: Budget) -> Pages {
        let (pages, roots, free, idle) = Default::default();
        Pages {
            count: budget.pages,
            pages,
            roots,
            free,
            idle,
            clock: 0,
            overwrites: budget.overwrites,
            windows: WindowPages::new(budget),
        }
    }

    /// How many pages no sequence uses.
    pub fn available(&self) -> usize {
        self.count - self.pages.len() + self.free.len() + self.idle.len()
    }

    /// No page from this one on has been handed out.
    pub fn touched(&self) -> usize {
        self.pages.len()
    }

    /// The longest start of `tokens` that may be reused.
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

    /// The very pages that this prompt had when it last came, if the cache still holds them.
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
            // Sequences that ran side by side may have made equal pages, so several can match at one depth.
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
        tokens.div_ceil(PAGE_SIZE) - prefix.whole().iter().filter(|&&page| self.pages[page].users > 0).count()
    }

    /// The pages of such a sequence, and the page to copy from and to if the prefix ends inside one.
    ///
    /// The caller has made sure that enough are available, and makes the copy before any page is written.
    pub fn take(&mut self, prefix: &Prefix, tokens: usize, sharing: &Sharing) -> (Vec<usize>, Option<(usize, usize)>) {
        let mut owned = prefix.whole().to_vec();
        let mut partial = prefix.pages.get(owned.len()).copied();
        // A page that holds nothing else and has no writer is simply continued.
        let is_spare = |page: &Page| {
            let holds_more = page.prompt_end.is_some() || page.tokens.len() > prefix.length % PAGE_SIZE;
            page.users == 0 && (!holds_more || (self.overwrites && page.children.is_empty()))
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
            self.pages[page] = Page { sharing: sharing.clone(), parent, users: 1, ..Page::default() };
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

    /// Makes the pages that `tokens` would reuse count as used last.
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

    /// Frees the pages that a sequence has released, as far back as nothing else relies on them, and returns those.
    pub fn forget(&mut self, released: &[usize]) -> Vec<usize> {
        let mut forgotten = Vec::new();
        for &index in released.iter().rev() {
            let page = &self.pages[index];
            if page.users > 0 || !page.children.is_empty() {
                break;
            }
            if self.idle.remove(&page.idle_since).is_some() {
                self.unlink(index);
                self.free.push(index);
            }
            forgotten.push(index);
        }
        forgotten
    }

    fn acquire(&mut self, pages: &[usize]) {
        for &page in pages {
            self.pages[page].users += 1;
            self.idle.remove(&self.pages[page].idle_since);
        }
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

    fn untouched(&mut self) -> Option<usize> {
        (self.pages.len() < self.count).then(|| {
            self.pages.push(Page::default());
            self.pages.len() - 1
        })
    }

    fn evict(&mut self) -> Option<usize> {
        let (_, page) = self.idle.pop_first()?;
        self.unlink(page);
        Some(page)
    }

    fn unlink(&mut self, page: usize) {
        debug_assert!(self.pages[page].children.is_empty(), "only a leaf leaves the tree");
        self.children(self.pages[page].parent).retain(|&sibling| sibling != page);
        self.windows.iter_mut().for_each(|windows| windows.detach(page));
    }

    fn children(&mut self, parent: Option<usize>) -> &mut Vec<usize> {
        parent.map_or(&mut self.roots, |parent| &mut self.pages[parent].children)
    }
}
