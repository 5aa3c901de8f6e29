//! One sequence to train on: its tokens, and which of them are learnt.

use std::ops::Range;

use crate::Tokenizer;

/// The marks around the learnt parts of a preview.
const MARKS: [char; 2] = ['⟦', '⟧'];
/// A preview keeps this many characters of each end of a long part.
const SHOWN_AT_EACH_END: usize = 300;

pub(super) struct Example {
    pub tokens: Vec<u32>,
    /// The tokens that count in the loss. Nothing predicts the first, so it never does.
    pub learnt: Vec<Range<usize>>,
}

impl Example {
    pub fn learnt_from(start: usize, tokens: Vec<u32>) -> Example {
        Example { learnt: std::iter::once(start.max(1)..tokens.len()).collect(), tokens }
    }

    /// How many tokens count in the loss.
    pub fn target_count(&self) -> usize {
        self.learnt.iter().map(Range::len).sum()
    }

    /// The loss mask: whether each token counts in the loss.
    pub fn mask(&self) -> Vec<bool> {
        let mut mask = vec![false; self.tokens.len()];
        for range in &self.learnt {
            mask[range.clone()].fill(true);
        }
        mask
    }

    /// The text, special tokens included, with marks around what is learnt. Without a tokenizer it has the ids.
    pub fn preview(&self, tokenizer: Option<&Tokenizer>) -> String {
        let token_text =
            |token: u32| tokenizer.map_or_else(|| format!("{token} ").into_bytes(), |t| t.token_bytes(token));
        let marked: Vec<(u32, bool)> = self.tokens.iter().copied().zip(self.mask()).collect();
        let part = |run: &[(u32, bool)]| {
            let bytes: Vec<u8> = run.iter().flat_map(|&(token, _)| token_text(token)).collect();
            let text = printable(&String::from_utf8_lossy(&bytes));
            if run[0].1 { format!("{}{text}{}", MARKS[0], MARKS[1]) } else { text }
        };
        marked.chunk_by(|a, b| a.1 == b.1).map(part).collect()
    }
}

/// Adds a reply to the examples of its conversation, which come last reply first. It shares the example of a later reply
/// if that starts with the same tokens, as it does unless the template rewrites earlier turns.
pub(super) fn add_reply(examples: &mut Vec<Example>, reply: Example) {
    match examples.last_mut().filter(|longer| longer.tokens.starts_with(&reply.tokens)) {
        Some(longer) => longer.learnt.extend(reply.learnt),
        None => examples.push(reply),
    }
}

/// A hash of the examples' tokens and loss masks.
pub(super) fn digest(examples: &[Example]) -> u64 {
    let numbers = examples.iter().flat_map(|Example { tokens, learnt }| {
        let bounds = learnt.iter().flat_map(|range| [range.start, range.end]);
        let layout = [tokens.len(), learnt.len()].into_iter().chain(bounds);
        layout.map(|number| number as u32).chain(tokens.iter().copied())
    });
    super::fnv1a(numbers.flat_map(u32::to_le_bytes))
}

/// A text without its middle if it is long, and with escapes for the characters that a terminal would act on.
fn printable(text: &str) -> String {
    let escaped = |letters: &[char]| -> String {
        let is_plain = |letter: char| !letter.is_control() || letter == '\n' || letter == '\t';
        letters.iter().map(|&c| if is_plain(c) { c.to_string() } else { c.escape_default().to_string() }).collect()
    };
    let letters: Vec<char> = text.chars().collect();
    if letters.len() <= 3 * SHOWN_AT_EACH_END {
        return escaped(&letters);
    }
    let head = &letters[..SHOWN_AT_EACH_END];
    let tail = &letters[letters.len() - SHOWN_AT_EACH_END..];
    format!("{} … {} more characters … {}", escaped(head), letters.len() - 2 * SHOWN_AT_EACH_END, escaped(tail))
}
