//! Prefix caching for recurrent state: which snapshot slot holds the state after which tokens. A hybrid model can
//! resume only from a snapshot.

use super::pages::Scope;

struct Snapshot {
    slot: usize,
    scope: Scope,
    /// Empty while the slot is unused.
    tokens: Vec<u32>,
}

impl Snapshot {
    fn is_prefix_of(&self, scope: &Scope, tokens: &[u32]) -> bool {
        self.scope == *scope && tokens.starts_with(&self.tokens)
    }
}

/// In LRU order, with the most recently used last.
pub(super) struct Snapshots(Vec<Snapshot>);

impl Snapshots {
    pub fn new(count: usize) -> Snapshots {
        Snapshots((0..count).map(|slot| Snapshot { slot, scope: Scope::default(), tokens: Vec::new() }).collect())
    }

    /// The length of the longest prefix of `tokens` that has a snapshot.
    pub fn longest(&self, scope: &Scope, tokens: &[u32]) -> usize {
        let prefixes = self.0.iter().filter(|snapshot| snapshot.is_prefix_of(scope, tokens));
        prefixes.map(|snapshot| snapshot.tokens.len()).max().unwrap_or(0)
    }

    /// The slot with the state after exactly `tokens`, which becomes the most recently used.
    pub fn touch(&mut self, scope: &Scope, tokens: &[u32]) -> Option<usize> {
        let is_exact =
            |snapshot: &Snapshot| snapshot.tokens.len() == tokens.len() && snapshot.is_prefix_of(scope, tokens);
        let at = self.0.iter().position(is_exact).filter(|_| !tokens.is_empty())?;
        self.0[at..].rotate_left(1);
        self.0.last().map(|snapshot| snapshot.slot)
    }

    /// Marks the snapshot that `tokens` would resume from as most recently used.
    pub fn refresh(&mut self, scope: &Scope, tokens: &[u32]) {
        self.touch(scope, &tokens[..self.longest(scope, tokens)]);
    }

    /// Drops the snapshots of all prefixes of `tokens`.
    pub fn forget(&mut self, scope: &Scope, tokens: &[u32]) {
        let mut unused = 0;
        for at in 0..self.0.len() {
            if self.0[at].tokens.is_empty() || self.0[at].is_prefix_of(scope, tokens) {
                // Unused slots go to the front, to be taken before any snapshot is evicted.
                self.0[at].tokens.clear();
                self.0[unused..=at].rotate_right(1);
                unused += 1;
            }
        }
    }

    /// The slot to copy the state after `tokens` to, unless that state has a snapshot already. It evicts the oldest.
    pub fn keep(&mut self, scope: &Scope, tokens: &[u32]) -> Option<usize> {
        if tokens.is_empty() || self.touch(scope, tokens).is_some() {
            return None;
        }
        let oldest = self.0.first_mut()?;
        (oldest.scope, oldest.tokens) = (scope.clone(), tokens.to_vec());
        self.touch(scope, tokens)
    }

    /// The same, but an existing snapshot is overwritten, since it may have been rounded differently.
    pub fn replace(&mut self, scope: &Scope, tokens: &[u32]) -> Option<usize> {
        self.touch(scope, tokens).or_else(|| self.keep(scope, tokens))
    }
}
