//! Remembers which recurrent slots hold the state after which tokens. A hybrid model can resume only from those.

use std::ops::Range;

pub(super) struct Snapshots {
    /// Each slot with its tokens, which are none while it is unused. The one that was used last comes last.
    slots: Vec<(usize, Vec<u32>)>,
}

impl Snapshots {
    pub fn new(slots: Range<usize>) -> Snapshots {
        Snapshots { slots: slots.map(|slot| (slot, Vec::new())).collect() }
    }

    /// The length of the longest start of `tokens` that has a snapshot.
    pub fn longest(&self, tokens: &[u32]) -> usize {
        let starts = self.slots.iter().filter(|(_, kept)| tokens.starts_with(kept));
        starts.map(|(_, kept)| kept.len()).max().unwrap_or(0)
    }

    /// The slot with the state after exactly `tokens`, which now counts as used last.
    pub fn touch(&mut self, tokens: &[u32]) -> Option<usize> {
        let at = self.slots.iter().position(|(_, kept)| !kept.is_empty() && kept == tokens)?;
        self.slots[at..].rotate_left(1);
        self.slots.last().map(|&(slot, _)| slot)
    }

    /// Makes the snapshot that `tokens` would resume from count as used last.
    pub fn refresh(&mut self, tokens: &[u32]) {
        self.touch(&tokens[..self.longest(tokens)]);
    }

    /// Drops the snapshots of all starts of `tokens`.
    pub fn forget(&mut self, tokens: &[u32]) {
        self.slots.iter_mut().filter(|(_, kept)| tokens.starts_with(kept)).for_each(|(_, kept)| kept.clear());
        self.slots.sort_by_key(|(_, kept)| !kept.is_empty());
    }

    /// The slot to copy the state after `tokens` to, unless there is no need.
    pub fn keep(&mut self, tokens: &[u32]) -> Option<usize> {
        if tokens.is_empty() || self.touch(tokens).is_some() {
            return None;
        }
        self.slots.first_mut()?.1 = tokens.to_vec();
        self.touch(tokens)
    }
}
