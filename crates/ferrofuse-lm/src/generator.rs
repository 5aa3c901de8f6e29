//! From a prompt to a streamed reply: a model with its tokenizer, its chat template and its generation defaults.

use std::path::Path;

use crate::sampling::{FinishReason, GenerateOptions};
use crate::text::TextFiles;
use crate::{
    ChatOptions, ChatTemplate, Draft, EngineStats, Error, Image, LoadOptions, Message, Model, PlacedImage, Result,
    Session, TextStream, Tokenizer,
};

/// Generates text, one reply at a time.
pub struct Generator {
    session: Session,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    defaults: GenerateOptions,
}

impl Generator {
    /// Loads the checkpoint in a folder or a GGUF file.
    pub fn load(folder: impl AsRef<Path>, options: &LoadOptions) -> Result<Generator> {
        let folder = folder.as_ref();
        let text_files = TextFiles::new(folder, options);
        let read_text_files = || {
            let (tokenizer, template) = (Tokenizer::open(&text_files)?, ChatTemplate::open(&text_files)?);
            text_files.generate_options(&tokenizer, &template).map(|defaults| (tokenizer, template, defaults))
        };
        let (model, text) = std::thread::scope(|scope| {
            let text = scope.spawn(read_text_files);
            (Model::load(folder, options), text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let (model, (tokenizer, template, defaults)) = (model?, text?);
        Ok(Generator { session: Session::new(&model, 1)?, tokenizer, template, defaults })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        self.session.model()
    }

    /// Turns speculative decoding on or off.
    pub fn set_draft(&mut self, draft: &Draft) -> Result<()> {
        self.session.set_draft(draft)
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The model's chat template.
    pub fn template(&self) -> &ChatTemplate {
        &self.template
    }

    /// The sampling of the model's generation config, and every end token that any of its files names.
    pub fn default_options(&self) -> GenerateOptions {
        self.defaults.clone()
    }

    /// The tokens of a conversation without images.
    pub fn chat_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        if messages.iter().any(|message| !message.images.is_empty()) {
            return Err(Error::Invalid("messages with images need `chat_prompt_with_images`".to_owned()));
        }
        Ok(self.chat_prompt_with_images(messages, options)?.0)
    }

    /// The tokens of a conversation, and its images for [`Generator::generate_with_images`].
    pub fn chat_prompt_with_images(
        &self,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<(Vec<u32>, Vec<PlacedImage>)> {
        self.model().check_generates()?;
        let images = Message::all_images(messages);
        if !images.is_empty() {
            self.model().check_images()?;
        }
        let text = self.template.render(messages, options)?;
        self.tokenizer.check_length(&text, self.model().context())?;
        let mut prompt = self.tokenizer.encode_verbatim(&text)?;
        let images = self.place_images(&mut prompt, &images)?;
        Ok((prompt, images))
    }

    /// [`Model::place_images`], at the model's own image tokens.
    pub fn place_images(&self, prompt: &mut Vec<u32>, images: &[Image]) -> Result<Vec<PlacedImage>> {
        if images.is_empty() {
            return Ok(Vec::new());
        }
        self.model().place_images(prompt, self.model().vision.placeholder(&self.tokenizer)?, images)
    }

    /// Starts the reply to a prompt.
    pub fn generate(&mut self, prompt: &[u32], options: &GenerateOptions) -> Result<Reply<'_>> {
        self.generate_with_images(prompt, &[], options)
    }

    /// Starts the reply to a prompt with images.
    pub fn generate_with_images(
        &mut self,
        prompt: &[u32],
        images: &[PlacedImage],
        options: &GenerateOptions,
    ) -> Result<Reply<'_>> {
        self.session.set_images(vec![images.to_vec()]);
        let room = self.model().context().saturating_sub(prompt.len());
        let max_tokens = options.max_tokens.map_or(room, |limit| limit.min(room));
        self.session.penalty_window = options.penalty_window;
        self.session.start(&[prompt], std::slice::from_ref(&options.sampling), max_tokens)?;
        Ok(Reply {
            text: TextStream::new(&self.tokenizer, &options.stop).keeping(&options.shown_tokens).continuing(prompt)?,
            session: &mut self.session,
            end_tokens: options.end_tokens.clone(),
            tokens: Vec::new(),
            finish_reason: None,
            failed: false,
        })
    }
}

/// A reply as it is generated: an iterator over pieces of text, none of them empty.
pub struct Reply<'a> {
    session: &'a mut Session,
    text: TextStream,
    end_tokens: Vec<u32>,
    tokens: Vec<u32>,
    finish_reason: Option<FinishReason>,
    failed: bool,
}

impl Reply<'_> {
    /// The tokens so far, with the end token or those of the stop string.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Why the reply ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish_reason
    }

    /// The engine's counters, over all of the generator's replies.
    pub fn stats(&self) -> EngineStats {
        self.session.stats()
    }

    /// Generates one more token, and returns the text that it completes.
    fn advance(&mut self) -> Result<String> {
        let Some(&[token]) = self.session.next_tokens()?.as_deref() else { return self.finish(FinishReason::Length) };
        self.tokens.push(token);
        if self.end_tokens.contains(&token) {
            return self.finish(FinishReason::Stop);
        }
        let piece = self.text.push(token)?;
        self.finish_reason = self.text.stopped().then_some(FinishReason::Stop);
        Ok(piece)
    }

    fn finish(&mut self, reason: FinishReason) -> Result<String> {
        let rest = self.text.finish()?;
        self.finish_reason = Some(if self.text.stopped() { FinishReason::Stop } else { reason });
        Ok(rest)
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        while self.finish_reason.is_none() && !self.failed {
            let piece = self.advance();
            self.failed = piece.is_err();
            if !piece.as_ref().is_ok_and(String::is_empty) {
                return Some(piece);
            }
        }
        None
    }
}
