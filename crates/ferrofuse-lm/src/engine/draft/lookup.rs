//! Guesses that a sequence goes on as it did where its last tokens occurred before.

use std::collections::HashMap;

/// The fewest tokens that count as a match.
const GRAM: usize = 3;
/// How many of the latest occurrences are compared, and over how many tokens.
const CANDIDATES: usize = 32;
const LONGEST_MATCH: usize = 32;

/// An index of one sequence's n-grams, each known by the position after it.
#[derive(Default)]
pub(super) struct Lookup {
    latest: HashMap<[u32; GRAM], usize>,
    /// For each n-gram in turn, its previous occurrence.
    previous: Vec<Option<usize>>,
}

impl Lookup {
    /// Up to `depth` tokens to follow `tokens`, which start with those of the last call. A short match gives few.
    pub fn propose(&mut self, tokens: &[u32], depth: usize) -> Vec<u32> {
        for (start, gram) in tokens.windows(GRAM).enumerate().skip(self.previous.len()) {
            self.previous.push(self.latest.insert(std::array::from_fn(|at| gram[at]), start + GRAM));
        }
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
        };
        let ends = std::iter::successors(self.previous.last().copied().flatten(), |end| self.previous[end - GRAM]);
        let Some((length, end)) = ends.take(CANDIDATES).map(|end| (matched(end), end)).max() else { return Vec::new() };
        tokens[end..].iter().copied().cycle().take(depth.min(length + 1 - GRAM)).collect()
    }
}
