//! `ferrofuse chat`: a conversation in the terminal.

mod input;
mod truncate;
#[cfg(unix)]
mod type_ahead;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use ferrofuse_lm::{
    ChatFormat, Conversation, Engine, EngineOptions, FinishReason, Generator, Image, Message, Model, ReplyParser,
    ReplyPart, Request,
};
use serde_json::json;

use self::input::Input;
use super::draft::DraftArgs;
use super::sampling::SamplingArgs;
use crate::hub::Needs;
use crate::options::{ModelArgs, ReasoningArgs};
use crate::output;

const HELP: &str = "/image FILE shows an image in the next turn, /reset starts afresh and /exit or Ctrl-D leaves.\nCtrl-C stops a reply. A line that ends in \\ goes on.";

#[derive(clap::Args)]
pub struct Args {
    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    reasoning: ReasoningArgs,
    /// The most tokens of a reply [default: until the model ends it or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<std::num::NonZeroUsize>,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let mut chat = Chat::new(args)?;
    if std::io::stdin().is_terminal() {
        notice!("{HELP}");
    }
    while let Some(text) = chat.input.next_turn()? {
        let is_command = |word: &str| word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic));
        match text.trim() {
            "" => {}
            "/exit" | "/quit" => break,
            "/reset" => {
                chat.conversation.messages.truncate(chat.first_turn());
                chat.images.clear();
                notice!("The conversation starts afresh.");
            }
            line if line.starts_with("/image ") => match chat.add_image(line["/image ".len()..].trim()) {
                Ok([height, width]) => notice!("The next turn shows this image of {width} x {height} pixels."),
                Err(error) => notice!("{error}"),
            },
            word if is_command(word) => notice!("{HELP}"),
            _ => chat.answer(text)?,
        }
    }
    Ok(())
}

struct Chat {
    args: Args,
    model: Model,
    engine: Engine,
    format: ChatFormat,
    conversation: Conversation,
    /// The images for the next turn.
    images: Vec<Image>,
    input: Input,
}

/// A reply as far as it has come.
#[derive(Default)]
struct Reply {
    content: String,
    reasoning: String,
    tokens: usize,
    cached_tokens: usize,
    finish_reason: Option<FinishReason>,
}

impl Chat {
    fn new(args: Args) -> Result<Chat> {
        let (path, mut load) = args.model.prepare(Needs::Images)?;
        let draft = args.draft.prepare(&mut load)?;
        let generator = Generator::load(path, &load)?;
        crate::options::report_offloading(generator.model());
        let mut options = EngineOptions::default();
        options.max_sequences = Some(1);
        options.draft = draft.load(generator.model(), Some(generator.tokenizer()))?;
        let engine = Engine::new(generator.model(), &options)?;
        let format = ChatFormat::new(&generator);
        let mut conversation = Conversation::default();
        conversation.messages.extend(args.system.iter().map(Message::system));
        conversation.reasoning_effort = args.reasoning.effort();
        // A template that takes no turn at all should say so before one is typed.
        let mut probe = conversation.clone();
        probe.messages.push(Message::user("?"));
        format.request(&probe)?;
        Ok(Chat {
            args,
            model: generator.model().clone(),
            engine,
            format,
            conversation,
            images: Vec::new(),
            input: Input::new()?,
        })
    }

    /// The index of the first message that may be dropped.
    fn first_turn(&self) -> usize {
        usize::from(self.args.system.is_some())
    }

    /// Adds an image to the next turn, and returns its height and width.
    fn add_image(&mut self, typed: &str) -> Result<[usize; 2]> {
        self.model.check_images()?;
        let image = Image::open(typed_path(typed))?;
        let size = image.size();
        self.images.push(image);
        Ok(size)
    }

    fn answer(&mut self, text: String) -> Result<()> {
        #[cfg(unix)]
        let _type_ahead = type_ahead::TypeAhead::begin();
        let Ok((mut request, parser)) = self.ask(text).inspect_err(|error| notice!("{error}")) else { return Ok(()) };
        self.args.sampling.apply(&mut request.sampling);
        request.max_tokens = self.args.max_tokens.map(Into::into);
        let prompt_tokens = request.prompt.len();
        let before = self.engine.stats();
        let Reply { content, reasoning, tokens, cached_tokens, finish_reason } = self.generate(request, parser)?;
        if self.args.model.json {
            output::json(&json!({
                "text": content,
                "reasoning": reasoning,
                "prompt_tokens": prompt_tokens,
                "cached_tokens": cached_tokens,
                "drafted_tokens": self.engine.stats().drafted_tokens - before.drafted_tokens,
                "accepted_tokens": self.engine.stats().accepted_tokens - before.accepted_tokens,
                "finish_reason": finish_reason,
            }))?;
        } else {
            output::text("\n\n")?;
        }
        if finish_reason == Some(FinishReason::Length) && prompt_tokens + tokens == self.engine.context() {
            notice!("The reply filled the context. Go on, and the oldest text is forgotten; or use /reset.");
        }
        if content.trim().is_empty() {
            self.conversation.messages.pop();
            notice!("There was no answer, so this turn is forgotten.");
        } else {
            self.conversation.messages.push(Message::assistant(content));
        }
        Ok(())
    }

    /// Adds the user's turn, and makes room for the reply. After an error the conversation is as it was.
    fn ask(&mut self, text: String) -> Result<(Request, ReplyParser)> {
        let context = self.engine.context();
        let mut conversation = self.conversation.clone();
        conversation.messages.push(self.images.drain(..).fold(Message::user(text), Message::with_image));
        if truncate::make_room(&mut conversation, self.first_turn(), &self.format, context)? {
            notice!("The context of {context} tokens is full, so the start of the conversation is forgotten.");
        }
        let asked = self.format.request(&conversation)?;
        self.conversation = conversation;
        Ok(asked)
    }

    fn generate(&mut self, request: Request, mut parser: ReplyParser) -> Result<Reply> {
        let mut reply = Reply::default();
        let mut text = parser.text_stream(self.format.tokenizer());
        let id = self.engine.add(request)?;
        while !self.engine.is_idle() && !self.input.is_interrupted() {
            for (_, output) in self.engine.step()? {
                let output = output?;
                reply.cached_tokens = output.cached_tokens;
                reply.finish_reason = output.finish_reason;
                reply.tokens += 1;
                if output.finish_reason != Some(FinishReason::Stop) {
                    self.show(parser.push(&text.push(output.token)?), &mut reply)?;
                }
            }
        }
        self.engine.cancel(id);
        self.show([parser.push(&text.finish()?), parser.finish()].concat(), &mut reply)?;
        Ok(reply)
    }

    /// Adds to the reply and prints it. Reasoning is dimmed, and shown only on a terminal.
    fn show(&self, parts: Vec<ReplyPart>, reply: &mut Reply) -> Result<()> {
        let is_terminal = std::io::stdout().is_terminal();
        for part in parts {
            let shown = match part {
                ReplyPart::Reasoning(text) => {
                    reply.reasoning += &text;
                    if is_terminal { format!("\x1b[2m{text}\x1b[0m") } else { String::new() }
                }
                ReplyPart::Content(text) => {
                    let follows_reasoning = is_terminal && reply.content.is_empty() && !reply.reasoning.is_empty();
                    reply.content += &text;
                    if follows_reasoning { format!("\n\n{text}") } else { text }
                }
                _ => continue,
            };
            if !self.args.model.json {
                output::text(&shown)?;
            }
        }
        Ok(())
    }
}

/// A path as it is typed or dragged into a terminal: perhaps in quotes, with its spaces escaped, or from `~`.
fn typed_path(typed: &str) -> PathBuf {
    let quoted = ['"', '\''].into_iter().find_map(|quote| typed.strip_prefix(quote)?.strip_suffix(quote));
    let path = PathBuf::from(quoted.map_or_else(|| typed.replace("\\ ", " "), str::to_owned));
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or(path)
}
