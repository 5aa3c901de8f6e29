//! `ferrofuse generate`: streams a reply.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use ferrofuse_lm::{ChatFormat, ChatOptions, FinishReason, Generator, Image, Message, PlacedImage};
use serde_json::json;

use super::draft::DraftArgs;
use super::sampling::SamplingArgs;
use crate::hub::Needs;
use crate::options::{ModelArgs, ReasoningArgs, report_offloading};
use crate::{output, usage};

#[derive(clap::Args)]
pub struct Args {
    /// What to reply to [default: standard input]
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A PNG, JPEG or WebP file to show before the prompt; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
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
    let images = args.image.iter().map(Image::open).collect::<Result<Vec<_>, _>>()?;
    let (folder, mut load) = args.model.prepare(if images.is_empty() { Needs::Text } else { Needs::Images })?;
    let draft = args.draft.prepare(&mut load)?;
    load.room_for_engine = false;
    let mut generator = Generator::load(folder, &load)?;
    report_offloading(generator.model());
    generator.set_draft(&draft.load(generator.model(), Some(generator.tokenizer()))?)?;
    let (prompt, images) = prompt(&generator, &args, text, images)?;

    let mut options = generator.default_options();
    args.sampling.apply(&mut options.sampling);
    options.max_tokens = args.max_tokens;
    options.stop.extend(args.stop);
    if !args.raw {
        options.shown_tokens = ChatFormat::new(&generator).reasoning_markers();
    }
    let context = generator.model().context();
    let mut reply = generator.generate_with_images(&prompt, &images, &options)?;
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

fn prompt(
    generator: &Generator,
    args: &Args,
    text: String,
    images: Vec<Image>,
) -> Result<(Vec<u32>, Vec<PlacedImage>)> {
    if args.raw {
        generator.tokenizer().check_length(&text, generator.model().context())?;
        let mut tokens = generator.tokenizer().encode(&text)?;
        let images = generator.place_images(&mut tokens, &images)?;
        return Ok((tokens, images));
    }
    let question = images.into_iter().fold(Message::user(text), Message::with_image);
    let messages: Vec<Message> = args.system.iter().map(Message::system).chain([question]).collect();
    let mut options = ChatOptions::default();
    if let Some(effort) = args.reasoning.effort() {
        effort.apply(generator.template(), &mut options.variables);
    }
    Ok(generator.chat_prompt_with_images(&messages, &options)?)
}
