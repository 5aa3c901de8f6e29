//! `ferrofuse perplexity`: how well a model predicts a text.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use ferrofuse_lm::{Model, Perplexity, Tokenizer};
use serde_json::json;

use crate::hub::Needs;
use crate::options::ModelArgs;
use crate::{output, usage};

const DEFAULT_CONTEXT: usize = 512;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The text, which is cut into windows of --context tokens [default: 512]
    #[arg(help_heading = None)]
    file: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let context = args.model.context.unwrap_or(DEFAULT_CONTEXT);
    if context < Perplexity::LEAST_WINDOW {
        usage::wrong(format!("--context must be at least {}", Perplexity::LEAST_WINDOW));
    }
    let text = ferrofuse_lm::load_text(&args.file)?;
    let (path, mut load) = args.model.prepare(Needs::Text)?;
    load.context = Some(context);
    let model = Model::load(&path, &load)?;
    let tokenizer = Tokenizer::load_with(&path, &load)?;
    crate::options::report_offloading(&model);
    let tokens = tokenizer.encode_in_pieces(&text)?;
    let start = tokenizer.encode("")?.first().copied().filter(|start| tokens.first() == Some(start));

    let bar = output::progress((tokens.len() / context) as u64, "{wide_bar} {pos}/{len} {msg} {eta}")?;
    let score = Perplexity::measure(&model, &tokens, start, |score| {
        bar.set_message(format!("{:.4}", score.value()));
        bar.inc(1);
        ControlFlow::Continue(())
    })?;
    drop(bar);
    if args.model.json {
        return output::json(&json!({"perplexity": score.value(), "windows": score.windows, "tokens": score.tokens}));
    }
    output::table(&[
        ("perplexity", format!("{:.4}", score.value())),
        ("windows", score.windows.to_string()),
        ("scored tokens", score.tokens.to_string()),
    ])
}
