//! `ferrofuse chat`: a conversation in the terminal.

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use ferrofuse_lm::{
    ChatFormat, Conversation, Engine, EngineOptions, Error, FinishReason, Generator, Message, ReplyParser, ReplyPart,
    Request, TextStream,
};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::json;

use super::sampling::SamplingArgs;
use crate::hub::Needs;
use crate::options::ModelArgs;
use crate::{output, signals};

const HELP: &str =
    "/reset starts afresh and /exit or Ctrl-D leaves. Ctrl-C stops a reply. A line that ends in \\ goes on.";

#[derive(clap::Args)]
pub struct Args {
    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Ask a reasoning model to answer at once
    #[arg(long)]
    no_think: bool,
    /// The most tokens of a reply [default: until the model ends it or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<std::num::NonZeroUsize>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let mut chat = Chat::new(args)?;
    let mut editor = DefaultEditor::new()?;
    if std::io::stdin().is_terminal() {
        eprintln!("{HELP}");
    }
    while let Some(text) = read_turn(&mut editor)? {
        let is_command = |word: &str| word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic));
        match text.trim() {
            "" => {}
            "/exit" | "/quit" => break,
            "/reset" => {
                chat.conversation.messages.truncate(chat.first_turn());
                eprintln!("The conversation starts afresh.");
            }
            word if is_command(word) => eprintln!("{HELP}"),
            _ => chat.answer(text)?,
        }
    }
    Ok(())
}

/// What the user says next, or `None` at the end of the input. Pasted text comes whole, with its line ends.
fn read_turn(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut text = String::new();
    loop {
        match editor.readline(if text.is_empty() { "> " } else { ". " }) {
            Ok(line) => match line.strip_suffix('\\') {
                Some(line) => text += &format!("{line}\n"),
                None => {
                    text += &line;
                    editor.add_history_entry(&text)?;
                    return Ok(Some(text));
                }
            },
            Err(ReadlineError::Interrupted) => text.clear(),
            Err(ReadlineError::Eof) => return Ok(Some(text).filter(|text| !text.is_empty())),
            Err(error) => bail!("cannot read the input: {error}"),
        }
    }
}

struct Chat {
    args: Args,
    engine: Engine,
    format: ChatFormat,
    conversation: Conversation,
    interrupted: Arc<AtomicBool>,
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
        let (path, load) = args.model.prepare(Needs::Text)?;
        let generator = Generator::load(path, &load)?;
        let mut options = EngineOptions::default();
        options.max_sequences = Some(1);
        let (engine, format) = (Engine::new(generator.model(), &options)?, ChatFormat::new(&generator));
        let mut conversation = Conversation::default();
        conversation.messages.extend(args.system.iter().map(Message::system));
        if args.no_think {
            conversation.variables.insert("enable_thinking".to_owned(), false.into());
        }
        Ok(Chat { args, engine, format, conversation, interrupted: signals::interrupt_flag()? })
    }

    /// The place of the first message that may be forgotten.
    fn first_turn(&self) -> usize {
        self.args.system.iter().len()
    }

    fn answer(&mut self, text: String) -> Result<()> {
        let Some((mut request, parser)) = self.ask(text)? else { return Ok(()) };
        self.args.sampling.apply(&mut request.sampling);
        request.max_tokens = self.args.max_tokens.map(Into::into);
        let prompt_tokens = request.prompt.len();
        let Reply { content, reasoning, tokens, cached_tokens, finish_reason } = self.generate(request, parser)?;
        if self.args.model.json {
            output::json(&json!({
                "text": content,
                "reasoning": reasoning,
                "prompt_tokens": prompt_tokens,
                "cached_tokens": cached_tokens,
                "finish_reason": finish_reason,
            }))?;
        } else {
            output::text("\n\n")?;
        }
        if finish_reason == Some(FinishReason::Length) && prompt_tokens + tokens == self.engine.context() {
            eprintln!("The reply filled the context. Go on, and the oldest turns are forgotten; or use /reset.");
        }
        self.conversation.messages.push(Message::assistant(content));
        Ok(())
    }

    /// Adds the user's turn, and forgets the oldest ones if the reply needs room. A turn that cannot fit is dropped.
    fn ask(&mut self, text: String) -> Result<Option<(Request, ReplyParser)>> {
        let (context, first) = (self.engine.context(), self.first_turn());
        let mut conversation = self.conversation.clone();
        conversation.messages.push(Message::user(text));
        let (mut asked, mut forgotten) = (self.format.request(&conversation)?, 0);
        // What is left has to be read again, so enough goes at once to last for some turns.
        let is_full = asked.0.prompt.len() > context - context / 8;
        while is_full && asked.0.prompt.len() > context / 2 && conversation.messages.len() > first + 1 {
            conversation.messages.drain(first..first + 2);
            (asked, forgotten) = (self.format.request(&conversation)?, forgotten + 1);
        }
        if asked.0.prompt.len() >= context {
            eprintln!("{}", Error::ContextFull { tokens: asked.0.prompt.len() + 1, context });
            return Ok(None);
        }
        if forgotten > 0 {
            eprintln!("The context of {context} tokens is full. Turns forgotten from the start: {forgotten}.");
        }
        self.conversation = conversation;
        Ok(Some(asked))
    }

    fn generate(&mut self, request: Request, mut parser: ReplyParser) -> Result<Reply> {
        let (mut reply, mut text) = (Reply::default(), TextStream::new(self.format.tokenizer(), &[]));
        let id = self.engine.add(request)?;
        self.interrupted.store(false, Ordering::Relaxed);
        while !self.engine.is_idle() && !self.interrupted.load(Ordering::Relaxed) {
            for (_, output) in self.engine.step()? {
                let output = output?;
                (reply.cached_tokens, reply.finish_reason) = (output.cached_tokens, output.finish_reason);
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
