//! Remembers which recurrent slots hold the state after which tokens. A hybrid model can resume only from those.

use super::pages::Scope;

struct Snapshot {
    slot: usize,
    scope: Scope,
    /// None while the slot is unused.
    tokens: Vec<u32>,
}

impl Snapshot {
    fn starts(&self, scope: &Scope, tokens: &[u32]) -> bool {
        self.scope == *scope && tokens.starts_with(&self.tokens)
    }
}

/// In LRU order: the one that was used last comes last.
pub(super) struct Snapshots(Vec<Snapshot>);

impl Snapshots {
    pub fn new(count: usize) -> Snapshots {
        Snapshots((0..count).map(|slot| Snapshot { slot, scope: Scope::default(), tokens: Vec::new() }).collect())
    }

    /// The length of the longest start of `tokens` that has a snapshot.
    pub fn longest(&self, scope: &Scope, tokens: &[u32]) -> usize {
        let starts = self.0.iter().filter(|snapshot| snapshot.starts(scope, tokens));
        starts.map(|snapshot| snapshot.tokens.len()).max().unwrap_or(0)
    }

    /// The slot with the state after exactly `tokens`, which now counts as used last.
    pub fn touch(&mut self, scope: &Scope, tokens: &[u32]) -> Option<usize> {
        let is_exact = |snapshot: &Snapshot| snapshot.tokens.len() == tokens.len() && snapshot.starts(scope, tokens);
        let at = self.0.iter().position(is_exact).filter(|_| !tokens.is_empty())?;
        self.0[at..].rotate_left(1);
        self.0.last().map(|snapshot| snapshot.slot)
    }

    /// Makes the snapshot that `tokens` would resume from count as used last.
    pub fn refresh(&mut self, scope: &Scope, tokens: &[u32]) {
        self.touch(scope, &tokens[..self.longest(scope, tokens)]);
    }

    /// Drops the snapshots of all starts of `tokens`.
    pub fn forget(&mut self, scope: &Scope, tokens: &[u32]) {
        self.0.iter_mut().filter(|snapshot| snapshot.starts(scope, tokens)).for_each(|start| start.tokens.clear());
        self.0.sort_by_key(|snapshot| !snapshot.tokens.is_empty());
    }

    /// The slot to copy the state after `tokens` to, unless there is no need.
    pub fn keep(&mut self, scope: &Scope, tokens: &[u32]) -> Option<usize> {
        if tokens.is_empty() || self.touch(scope, tokens).is_some() {
            return None;
        }
        let oldest = self.0.first_mut()?;
        (oldest.scope, oldest.tokens) = (scope.clone(), tokens.to_vec());
        self.touch(scope, tokens)
    }

    /// The slot to copy that state to, also over an earlier one, which may have been rounded differently.
    pub fn replace(&mut self, scope: &Scope, tokens: &[u32]) -> Option<usize> {
        self.touch(scope, tokens).or_else(|| self.keep(scope, tokens))
    }
}
