//! Turns rows into tokens, such that the model learns to continue its real prompts and to stop where the data does.

use std::path::Path;

use super::examples::{self, Example};
use super::invalid;
use super::replies::{ChatWriter, ReplyContent};
use crate::text::TextFiles;
use crate::{ChatTemplate, Conversation, LoadOptions, Message, Result, Tokenizer};

/// Texts that a continuation is encoded after, so that the tokenizer does not take it for the start of a text.
const ANCHORS: [&str; 4] = ["", "\n", "0", "."];

/// Tokenises examples with a model's tokenizer and chat template.
///
/// A text that is far over the length limit is not encoded, and gives [`crate::Error::ContextFull`].
pub(super) struct Encoder {
    pub tokenizer: Tokenizer,
    chat: Option<ChatWriter>,
    /// The tokens that the tokenizer puts before a plain text, such as BOS.
    start: Vec<u32>,
    /// The EOS token, for a text that does not end with a stop token.
    eos: Option<u32>,
    /// The tokens at which the tuned model stops, each with its text.
    stops: Vec<(u32, String)>,
    /// The token with which the template ends a reply, if the model does not stop at it yet.
    pub new_end_token: Option<u32>,
    max_length: usize,
}

impl Encoder {
    pub fn load(model: &Path, options: &LoadOptions, max_length: usize) -> Result<Encoder> {
        let files = TextFiles::new(model, options);
        let tokenizer = Tokenizer::open(&files)?;
        let template = ChatTemplate::open(&files)?;
        let named_eos = template.special_token("eos_token").and_then(|token| tokenizer.token_id(token));
        let end_tokens: Vec<u32> = named_eos.into_iter().chain(files.end_tokens()?).collect();
        let chat = template.exists().then(|| ChatWriter::new(template.with_fixed_time()));
        let closing = tokenizer.encode_verbatim(chat.as_ref().map_or("", |chat| &chat.closing))?;
        let is_marker = |token: &u32| tokenizer.is_special(*token) || end_tokens.contains(token);
        let markers: Vec<u32> =
            closing.into_iter().skip_while(|token| !is_marker(token)).take_while(is_marker).collect();
        let stops_already = markers.iter().any(|token| end_tokens.contains(token));
        let new_end_token = markers.first().copied().filter(|_| !stops_already);

        let with_text = |token: u32| (token, String::from_utf8_lossy(&tokenizer.token_bytes(token)).into_owned());
        let stops = end_tokens.iter().copied().chain(new_end_token).map(with_text).filter(|(_, text)| !text.is_empty());
        let (stops, start): (Vec<_>, _) = (stops.collect(), tokenizer.special_affixes()?.0);
        Ok(Encoder {
            eos: stops.first().map(|&(token, _)| token),
            tokenizer,
            chat,
            start,
            stops,
            new_end_token,
            max_length,
        })
    }

    /// All of a text, and an end token unless it has one.
    pub fn text(&self, text: &str) -> Result<Example> {
        self.tokenizer.check_length(text, self.max_length)?;
        let mut tokens = self.with_start(self.tokenizer.encode_verbatim(text)?);
        tokens.extend(self.missing_end(text));
        Ok(Example::learnt_from(self.start.len(), tokens))
    }

    /// A text of any length, in windows that each start as a text does. Only the last one has an end token.
    pub fn document(&self, text: &str) -> Result<Vec<Example>> {
        let mut tokens = self.with_start(self.tokenizer.encode_verbatim_in_pieces(text)?);
        tokens.extend(self.missing_end(text));
        // Where no token starts a text, a window starts with the last token of the one before.
        let lead = self.start.len().max(1);
        let step = self.max_length.checked_sub(lead).filter(|&step| step > 0);
        let step = step.ok_or_else(|| invalid("--max-length leaves no room for a token to learn"))?;
        let window = |first: usize| {
            let before = if self.start.is_empty() { &tokens[first - 1..first] } else { &self.start[..] };
            Example::learnt_from(lead, [before, &tokens[first..tokens.len().min(first.saturating_add(step))]].concat())
        };
        Ok((lead..tokens.len()).step_by(step).map(window).collect())
    }

    /// A completion as the reply to a user. It follows its prompt directly if the model has no chat template, or if the
    /// prompt starts with a special token, as one does that has been through the template already.
    pub fn pair(&self, prompt: String, completion: String) -> Result<Vec<Example>> {
        let head = self.tokenizer.encode_verbatim(&prompt[..prompt.floor_char_boundary(256)])?;
        if self.chat.is_some() && !head.first().is_some_and(|&token| self.tokenizer.is_special(token)) {
            let messages = vec![Message::user(prompt), Message::assistant(completion)];
            return self.conversation(&Conversation { messages, ..Conversation::default() }, &[1]);
        }
        self.tokenizer.check_length(&prompt, self.max_length)?;
        let example = self.reply(&prompt, &completion, &ReplyContent::plain(&completion), "")?;
        // A chat template writes all the special tokens itself.
        if self.chat.is_some() {
            return Ok(vec![example]);
        }
        let length = example.tokens.len();
        let tokens = self.with_start(example.tokens);
        Ok(vec![Example::learnt_from(example.learnt[0].start + tokens.len() - length, tokens)])
    }

    /// The messages at `replies`, each after the prompt that the model would be given for it.
    ///
    /// It starts with the last, and stops at one that is too long, so that a row that is left out costs one rendering.
    pub fn conversation(&self, conversation: &Conversation, replies: &[usize]) -> Result<Vec<Example>> {
        let Some(chat) = &self.chat else {
            let remedy = "use `prompt` and `completion` alone";
            return Err(invalid(format!(
                "the model has no chat template for `messages`, `system` or `tools`; {remedy}"
            )));
        };
        let mut examples = Vec::new();
        for &index in replies.iter().rev() {
            let prompt = chat.prompt(conversation, index)?;
            self.tokenizer.check_length(&prompt, self.max_length)?;
            let text = chat.reply(conversation, index, &prompt)?;
            let content = chat.content_of(&conversation.messages[index]);
            let example = self.reply(&prompt, &text, &content, &chat.closing)?;
            if example.tokens.len() > self.max_length {
                return Ok(vec![example]);
            }
            examples::add_reply(&mut examples, example);
        }
        Ok(examples)
    }

    /// The tokens of `prompt`, and then those of `text` up to the token that stops the model. If it has none, the end
    /// token takes the place of the template's `closing`.
    fn reply(&self, prompt: &str, text: &str, content: &ReplyContent, closing: &str) -> Result<Example> {
        self.tokenizer.check_length(text, self.max_length)?;
        content.check(text)?;
        let found = self.stops.iter().filter_map(|(token, stop_text)| Some((text.find(stop_text)?, *token, stop_text)));
        let prompt_tokens = self.tokenizer.encode_verbatim(prompt)?;
        let (body, stop) = match found.min() {
            None => (text.strip_suffix(closing).unwrap_or(text), self.eos),
            Some((at, token, stop_text)) => {
                let (said, rest) = text.split_at(at + stop_text.len());
                let early = |_| invalid(format!("the model would stop at `{stop_text}`, before the end of the reply"));
                content.check(said).map_err(early)?;
                // With the line end after the turn, the tokens are a prefix of those of a longer conversation.
                let tokens =
                    self.continued(prompt, &prompt_tokens, if rest.trim().is_empty() { text } else { said })?;
                if tokens[prompt_tokens.len()..].contains(&token) {
                    return Ok(Example::learnt_from(prompt_tokens.len(), tokens));
                }
                (&text[..at], Some(token))
            }
        };
        let mut tokens = self.continued(prompt, &prompt_tokens, body)?;
        tokens.push(stop.ok_or_else(|| invalid("the model has no end token, so it could not learn to stop"))?);
        Ok(Example::learnt_from(prompt_tokens.len(), tokens))
    }

    /// The prompt's own tokens, and then those of `text`. Encoded as one, the two may merge into one token at the boundary, which
    /// the model would never be given.
    fn continued(&self, prompt: &str, prompt_tokens: &[u32], text: &str) -> Result<Vec<u32>> {
        let whole = self.tokenizer.encode_verbatim(&[prompt, text].concat())?;
        if whole.starts_with(prompt_tokens) {
            return Ok(whole);
        }
        let bytes =
            |tokens: &[u32]| tokens.iter().flat_map(|&token| self.tokenizer.token_bytes(token)).collect::<Vec<_>>();
        for anchor in ANCHORS {
            let anchored = self.tokenizer.encode_verbatim(&[anchor, text].concat())?;
            if let Some(rest) = anchored.strip_prefix(&self.tokenizer.encode_verbatim(anchor)?[..]) {
                let tokens = [prompt_tokens, rest].concat();
                if bytes(&tokens) == bytes(&whole) {
                    return Ok(tokens);
                }
            }
        }
        Err(invalid(
            "the tokenizer cannot write the reply after the prompt's own tokens; move the place where they meet",
        ))
    }

    /// Prepends the start tokens, unless the text was formatted beforehand and has them already.
    fn with_start(&self, tokens: Vec<u32>) -> Vec<u32> {
        if tokens.starts_with(&self.start) { tokens } else { [&self.start[..], &tokens].concat() }
    }

    fn missing_end(&self, text: &str) -> Option<u32> {
        self.eos.filter(|_| !self.stops.iter().any(|(_, stop_text)| text.trim_end().ends_with(stop_text)))
    }
}
