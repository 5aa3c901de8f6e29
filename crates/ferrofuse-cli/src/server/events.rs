//! The events that a reply consists of. Every API's response is written from these.
//!
//! A reply is a sequence of blocks. Each opens, gains text and closes before the next opens.

use std::sync::Arc;

use ferrofuse_lm::Logprobs;

/// What a block's text is.
#[derive(Clone, PartialEq)]
pub enum BlockKind {
    Reasoning,
    Content,
    /// The arguments of a call.
    Call(Arc<ToolCall>),
}

#[derive(PartialEq)]
pub struct ToolCall {
    /// Its index among the reply's calls.
    pub index: usize,
    pub id: String,
    pub name: String,
}

pub enum Event {
    Open(BlockKind),
    Text(BlockKind, String),
    Close(BlockKind),
}

#[derive(Clone)]
pub struct ScoredToken {
    pub token: u32,
    /// The first token of an echoed prompt has none.
    pub logprobs: Option<Logprobs>,
    /// The characters of the text before it.
    pub offset: usize,
}

#[derive(Clone, PartialEq)]
pub enum StopReason {
    /// The model ended its turn.
    EndOfTurn,
    /// It did so after calling tools.
    ToolCalls,
    StopString(String),
    MaxTokens,
    ContextFull,
}

impl StopReason {
    pub fn is_cut_off(&self) -> bool {
        matches!(self, StopReason::MaxTokens | StopReason::ContextFull)
    }
}

/// The token counts of a reply so far, and of its prompt.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    /// The prompt tokens that came from the prefix cache.
    pub cached: usize,
    pub reply: usize,
    /// The reply tokens that were reasoning.
    pub reasoning: usize,
}

/// What one token adds to a reply.
#[derive(Default)]
pub struct Delta {
    /// Which of the request's choices it belongs to.
    pub index: usize,
    pub events: Vec<Event>,
    pub scores: Vec<ScoredToken>,
    pub usage: Usage,
    /// Set on the last, which leaves no block open.
    pub finish: Option<StopReason>,
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.scores.is_empty() && self.finish.is_none()
    }
}

pub struct Block {
    pub kind: BlockKind,
    pub text: String,
}

/// The deltas of one choice, added up.
#[derive(Default)]
pub struct Reply {
    pub blocks: Vec<Block>,
    pub scores: Vec<ScoredToken>,
    pub usage: Usage,
    pub finish: Option<StopReason>,
}

impl Reply {
    pub fn add(&mut self, delta: Delta) {
        delta.events.iter().for_each(|event| self.apply(event));
        self.scores.extend(delta.scores);
        self.usage = delta.usage;
        self.finish = delta.finish;
    }

    pub fn apply(&mut self, event: &Event) {
        match (event, self.blocks.last_mut()) {
            (Event::Open(kind), _) => self.blocks.push(Block { kind: kind.clone(), text: String::new() }),
            (Event::Text(_, text), Some(block)) => block.text += text,
            _ => {}
        }
    }
}
