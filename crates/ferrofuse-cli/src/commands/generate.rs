//! `ferrofuse generate`: streams a reply.

use std::io::IsTerminal;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use ferrofuse_lm::{ChatFormat, ChatOptions, FinishReason, Generator, Message};
use serde_json::json;

use super::draft::DraftArgs;
use super::sampling::SamplingArgs;
use crate::hub::Needs;
use crate::options::{ModelArgs, ReasoningArgs, report_split};
use crate::{output, usage};

#[derive(clap::Args)]
pub struct Args {
    /// What to reply to [default: standard input]
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Instructions that come before the prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "no_think", "reasoning_effort"])]
    raw: bool,
    #[command(flatten)]
    reasoning: ReasoningArgs,
    /// The most tokens of the reply [default: until the model ends it or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let text = args.prompt.clone().map_or_else(read_prompt, Ok)?;
    let (folder, mut load) = args.model.prepare(Needs::Text)?;
    let draft = args.draft.prepare(&mut load)?;
    load.room_for_engine = false;
    let mut generator = Generator::load(folder, &load)?;
    report_split(generator.model());
    generator.set_draft(&draft.load(generator.model(), Some(generator.tokenizer()))?)?;
    let prompt = tokens(&generator, &args, text)?;

    let mut options = generator.default_options();
    args.sampling.apply(&mut options.sampling);
    options.max_tokens = args.max_tokens;
    options.stop.extend(args.stop);
    if !args.raw {
        options.shown_tokens = ChatFormat::new(&generator).reasoning_markers();
    }
    let context = generator.model().context();
    let mut reply = generator.generate(&prompt, &options)?;
    if args.model.json {
        let text = reply.by_ref().collect::<Result<String, _>>()?;
        output::json(&json!({
            "text": text,
            "tokens": reply.tokens(),
            "prompt_tokens": prompt.len(),
            "drafted_tokens": reply.stats().drafted_tokens,
            "accepted_tokens": reply.stats().accepted_tokens,
            "finish_reason": reply.finish_reason(),
        }))?;
    } else {
        reply.try_for_each(|piece| output::text(&piece?))?;
        output::text("\n")?;
    }
    if reply.finish_reason() == Some(FinishReason::Length) && args.max_tokens != Some(reply.tokens().len()) {
        notice!("warning: the reply was cut off at the end of the context, {context} tokens; see --context");
    }
    Ok(())
}

fn read_prompt() -> Result<String> {
    if std::io::stdin().is_terminal() {
        usage::wrong("give --prompt TEXT, or pipe the prompt in");
    }
    let text = std::io::read_to_string(std::io::stdin()).context("cannot read the prompt from standard input")?;
    ensure!(!text.is_empty(), "standard input is empty; give --prompt TEXT, or pipe the prompt in");
    // The byte-order mark and the last line end come from the editor or the shell, not from the writer.
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text).to_owned())
}

fn tokens(generator: &Generator, args: &Args, text: String) -> Result<Vec<u32>> {
    if args.raw {
        generator.tokenizer().check_length(&text, generator.model().context())?;
        return Ok(generator.tokenizer().encode(&text)?);
    }
    let messages: Vec<Message> = args.system.iter().map(Message::system).chain([Message::user(text)]).collect();
    let mut options = ChatOptions::default();
    if let Some(effort) = args.reasoning.effort() {
        effort.apply(generator.template(), &mut options.variables);
    }
    Ok(generator.chat_prompt(&messages, &options)?)
}
