//! The pieces in which a reply grows.

use ferrofuse_lm::Logprobs;

/// What a choice has gained: with one token, or, added up, with all of them.
#[derive(Clone, Default)]
pub struct Delta {
    pub index: usize,
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
    pub scores: Vec<Score>,
    pub end: Option<End>,
}

/// A piece of a tool call.
#[derive(Clone)]
pub struct Call {
    /// Its place among the choice's calls.
    pub index: usize,
    /// Its id and its function's name, in the first piece.
    pub head: Option<(String, String)>,
    pub arguments: String,
}

#[derive(Clone)]
pub struct Score {
    pub token: u32,
    pub logprobs: Logprobs,
    /// The characters of the reply before it.
    pub offset: usize,
}

#[derive(Clone, Copy)]
pub struct End {
    pub reason: &'static str,
    pub tokens: usize,
    pub reasoning_tokens: usize,
    pub cached_tokens: usize,
}

impl Delta {
    pub fn append(&mut self, later: Delta) {
        self.content += &later.content;
        self.reasoning += &later.reasoning;
        later.calls.into_iter().for_each(|call| self.add_call(call));
        self.scores.extend(later.scores);
        (self.index, self.end) = (later.index, later.end);
    }

    pub fn add_call(&mut self, piece: Call) {
        match self.calls.last_mut().filter(|last| last.index == piece.index) {
            Some(last) => last.arguments += &piece.arguments,
            None => self.calls.push(piece),
        }
    }

    pub fn is_empty(&self) -> bool {
        let has_text = !self.content.is_empty() || !self.reasoning.is_empty();
        !has_text && self.calls.is_empty() && self.scores.is_empty() && self.end.is_none()
    }
}
