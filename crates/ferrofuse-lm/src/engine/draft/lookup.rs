//! Prompt lookup decoding: proposes the tokens that followed an earlier occurrence of a sequence's last n-gram.

use std::collections::HashMap;

/// The fewest tokens that count as a match.
const NGRAM: usize = 3;
/// How many of the latest occurrences are compared, and over how many tokens.
const CANDIDATES: usize = 32;
const LONGEST_MATCH: usize = 32;

/// An index of one sequence's n-grams. An occurrence is identified by the position after it.
#[derive(Default)]
pub(super) struct Lookup {
    latest: HashMap<[u32; NGRAM], usize>,
    /// For each n-gram in turn, its previous occurrence.
    previous: Vec<Option<usize>>,
}

impl Lookup {
    /// Up to `depth` tokens to follow `tokens`, which must extend those of the last call. A short match gives fewer.
    pub fn propose(&mut self, tokens: &[u32], depth: usize) -> Vec<u32> {
        for (start, ngram) in tokens.windows(NGRAM).enumerate().skip(self.previous.len()) {
            self.previous.push(self.latest.insert(std::array::from_fn(|at| ngram[at]), start + NGRAM));
        }
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
        };
        let ends = std::iter::successors(self.previous.last().copied().flatten(), |end| self.previous[end - NGRAM]);
        let Some((length, end)) = ends.take(CANDIDATES).map(|end| (matched(end), end)).max() else { return Vec::new() };
        tokens[end..].iter().copied().cycle().take(depth.min(length + 1 - NGRAM)).collect()
    }
}
