//! Incremental detokenization: emits only whole characters, and nothing of a stop string.

use std::char::REPLACEMENT_CHARACTER;

use super::stops::{SpecialTokenFilter, StopStrings};
use crate::{Result, Tokenizer};

/// How many of a prompt's last tokens are enough to hold a whole character.
const CONTEXT_TOKENS: usize = 4;

/// The text of a reply, piece by piece.
pub struct TextStream {
    decoder: Detokenizer,
    filter: SpecialTokenFilter,
    stops: StopStrings,
}

impl TextStream {
    /// A stream that ends before the first of `stops`. Empty stop strings are ignored.
    ///
    /// Special tokens give no text, but a stop string can still match them.
    pub fn new(tokenizer: &Tokenizer, stops: &[String]) -> TextStream {
        let tokenizer = tokenizer.clone();
        TextStream {
            decoder: Detokenizer { tokenizer, kept: Vec::new(), window: Vec::new(), settled: 0, sent: String::new() },
            filter: SpecialTokenFilter::new(stops),
            stops: StopStrings::new(stops),
        }
    }

    /// A stream that keeps the special tokens among `tags`, and leaves the stop strings in its text for a parser to
    /// find.
    pub(crate) fn for_parser(tokenizer: &Tokenizer, stops: &[String], tags: &[&str]) -> TextStream {
        let kept: Vec<u32> = tags.iter().filter_map(|tag| tokenizer.special_id(tag)).collect();
        TextStream { stops: StopStrings::new(&[]), ..TextStream::new(tokenizer, stops) }.keeping(&kept)
    }

    /// Keeps the text of these special tokens.
    pub fn keeping(mut self, tokens: &[u32]) -> TextStream {
        self.decoder.kept.extend(tokens);
        self
    }

    /// Keeps the text of every special token.
    pub fn keeping_special_tokens(self) -> TextStream {
        let all = self.decoder.tokenizer.special_ids();
        self.keeping(&all)
    }

    /// Makes the text continue `prompt`. Some tokenizers drop the space before a first word, but not a later one.
    pub fn continuing(mut self, prompt: &[u32]) -> Result<TextStream> {
        self.decoder.settle(prompt[prompt.len().saturating_sub(CONTEXT_TOKENS)..].to_vec())?;
        Ok(self)
    }

    /// Takes a token and returns the text that is now certain, which may be empty.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let Detokenizer { tokenizer, kept, .. } = &self.decoder;
        let text = if tokenizer.is_special(token) && !kept.contains(&token) {
            self.filter.push_special(&String::from_utf8_lossy(&tokenizer.token_bytes(token)))
        } else {
            self.filter.push_text(&self.decoder.push(token)?)
        };
        Ok(self.stops.push(&text))
    }

    /// Returns the text that was held back, once no more tokens will come.
    pub fn finish(&mut self) -> Result<String> {
        let text = self.filter.push_text(&self.decoder.flush()?) + &self.filter.flush();
        Ok(self.stops.push(&text) + &self.stops.flush())
    }

    /// Whether a stop string has appeared. No text follows one.
    pub fn stopped(&self) -> bool {
        self.stop_string().is_some()
    }

    /// The stop string that has appeared, if one has.
    pub fn stop_string(&self) -> Option<&str> {
        self.stops.found()
    }

    /// How many characters at the end of the text are held back, or cut off by a stop string.
    pub fn withheld(&self) -> usize {
        self.filter.withheld() + self.stops.withheld()
    }
}

/// Decodes a short window of tokens, because a token's text can depend on its neighbours.
struct Detokenizer {
    tokenizer: Tokenizer,
    /// The special tokens that count as text.
    kept: Vec<u32>,
    window: Vec<u32>,
    /// How many tokens at the start of the window are only there as context.
    settled: usize,
    /// The prefix of the window's text that has been emitted.
    sent: String,
}

impl Detokenizer {
    fn push(&mut self, token: u32) -> Result<String> {
        self.window.push(token);
        let text = self.decode(&self.window)?;
        if !text.ends_with(REPLACEMENT_CHARACTER) && text != self.sent {
            return self.flush();
        }
        // The bytes of an unfinished character decode as replacement characters, for now.
        let certain = text.trim_end_matches(REPLACEMENT_CHARACTER);
        let fresh = certain.strip_prefix(&self.sent).unwrap_or_default();
        self.sent.push_str(fresh);
        Ok(fresh.to_owned())
    }

    /// Emits the rest of the window's text.
    fn flush(&mut self) -> Result<String> {
        let recent = self.window[self.settled..].to_vec();
        let fresh = match self.decode(&self.window)?.strip_prefix(&self.sent) {
            Some(fresh) => fresh.to_owned(),
            // An invalid byte can change the decoding of the whole run of byte tokens before it.
            None => self.decode(&recent)?,
        };
        self.settle(recent)?;
        Ok(fresh)
    }

    fn settle(&mut self, context: Vec<u32>) -> Result<()> {
        self.sent = self.decode(&context)?;
        self.settled = context.len();
        self.window = context;
        Ok(())
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode_keeping(tokens, &self.kept)
    }
}
