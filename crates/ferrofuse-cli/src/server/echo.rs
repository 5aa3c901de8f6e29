//! A prompt that is echoed before its continuation, with the text offset of each of its tokens.

use ferrofuse_lm::{Logprobs, TextStream, Tokenizer};

use super::error::Result;
use super::events::ScoredToken;
use super::prompts::Prompt;

pub struct Echo {
    pub text: String,
    /// Each token, and the characters before it.
    tokens: Vec<(u32, usize)>,
}

impl Echo {
    pub fn new(tokenizer: Option<&Tokenizer>, prompt: Prompt, tokens: &[u32]) -> Result<Echo> {
        let mut stream = tokenizer.map(|tokenizer| TextStream::new(tokenizer, &[]).keeping_special_tokens());
        let mut decoded = String::new();
        let mut characters = 0;
        let mut offsets = Vec::new();
        for &token in tokens {
            let piece = stream.as_mut().map_or_else(|| Ok(format!(" {token}")), |stream| stream.push(token))?;
            offsets.push(characters);
            characters += piece.chars().count();
            decoded += &piece;
        }
        let text = match prompt {
            Prompt::Text(text) => text,
            Prompt::Tokens(_) => decoded + &stream.map_or(Ok(String::new()), |mut stream| stream.finish())?,
        };
        // A text comes back as it was sent, without the start token that its encoding has gained.
        let gained = characters.saturating_sub(text.chars().count());
        let offsets = offsets.into_iter().map(|offset: usize| offset.saturating_sub(gained));
        Ok(Echo { text, tokens: tokens.iter().copied().zip(offsets).collect() })
    }

    /// The scores of its tokens, from the log-probabilities of all but the first.
    pub fn scores(&self, logprobs: Vec<Logprobs>) -> impl Iterator<Item = ScoredToken> {
        let logprobs = [None].into_iter().chain(logprobs.into_iter().map(Some));
        self.tokens.iter().zip(logprobs).map(|(&(token, offset), logprobs)| ScoredToken { token, logprobs, offset })
    }
}
