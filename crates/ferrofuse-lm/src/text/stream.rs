//! Turns tokens into text as they come: whole characters only, and nothing of a stop string.

use std::char::REPLACEMENT_CHARACTER;

use crate::{Result, Tokenizer};

/// How many of a prompt's last tokens are enough to hold a whole character.
const CONTEXT_TOKENS: usize = 4;

/// The text of a reply, piece by piece.
pub struct TextStream {
    decoder: Detokenizer,
    stops: StopStrings,
}

impl TextStream {
    /// A stream that ends before the first of `stops`. Empty stop strings are ignored.
    pub fn new(tokenizer: &Tokenizer, stops: &[String]) -> TextStream {
        TextStream {
            decoder: Detokenizer { tokenizer: tokenizer.clone(), window: Vec::new(), settled: 0, sent: String::new() },
            stops: StopStrings::new(stops),
        }
    }

    /// Makes the text continue `prompt`. Some tokenizers drop the space before a first word, but not a later one.
    pub fn continuing(mut self, prompt: &[u32]) -> Result<TextStream> {
        self.decoder.settle(prompt[prompt.len().saturating_sub(CONTEXT_TOKENS)..].to_vec())?;
        Ok(self)
    }

    /// Takes a token and returns the text that is now certain, which may be empty.
    pub fn push(&mut self, token: u32) -> Result<String> {
        Ok(self.stops.push(&self.decoder.push(token)?))
    }

    /// Returns the text that was held back, once no more tokens will come.
    pub fn finish(&mut self) -> Result<String> {
        let text = self.stops.push(&self.decoder.flush()?);
        Ok(text + &std::mem::take(&mut self.stops.held))
    }

    /// Whether a stop string has appeared. No text follows one.
    pub fn stopped(&self) -> bool {
        self.stops.found
    }
}

/// Decodes a short window of tokens, because a token's text can depend on its neighbours.
struct Detokenizer {
    tokenizer: Tokenizer,
    window: Vec<u32>,
    /// How many tokens at the start of the window are only there as context.
    settled: usize,
    /// The start of the window's text, which has been given out.
    sent: String,
}

impl Detokenizer {
    fn push(&mut self, token: u32) -> Result<String> {
        self.window.push(token);
        let text = self.tokenizer.decode(&self.window)?;
        if !text.ends_with(REPLACEMENT_CHARACTER) && text != self.sent {
            return self.flush();
        }
        // The bytes of an unfinished character decode as replacement characters, for now.
        let certain = text.trim_end_matches(REPLACEMENT_CHARACTER);
        let fresh = certain.strip_prefix(&self.sent).unwrap_or_default();
        self.sent.push_str(fresh);
        Ok(fresh.to_owned())
    }

    /// Gives out the rest of the window's text.
    fn flush(&mut self) -> Result<String> {
        let recent = self.window[self.settled..].to_vec();
        let fresh = match self.tokenizer.decode(&self.window)?.strip_prefix(&self.sent) {
            Some(fresh) => fresh.to_owned(),
            // A stray byte can spoil the whole run of byte tokens before it.
            None => self.tokenizer.decode(&recent)?,
        };
        self.settle(recent)?;
        Ok(fresh)
    }

    fn settle(&mut self, context: Vec<u32>) -> Result<()> {
        self.sent = self.tokenizer.decode(&context)?;
        self.settled = context.len();
        self.window = context;
        Ok(())
    }
}

/// Holds back any text that may be the start of a stop string.
struct StopStrings {
    stops: Vec<String>,
    held: String,
    found: bool,
}

impl StopStrings {
    fn new(stops: &[String]) -> StopStrings {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        StopStrings { stops, held: String::new(), found: false }
    }

    fn push(&mut self, text: &str) -> String {
        if self.found {
            return String::new();
        }
        self.held.push_str(text);
        if let Some(start) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.found = true;
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let may_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(may_stop).unwrap_or(self.held.len());
        self.held.drain(..certain).collect()
    }
}
