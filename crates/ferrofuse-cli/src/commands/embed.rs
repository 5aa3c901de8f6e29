//! `ferrofuse embed`: the embeddings of some texts.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ferrofuse::{Array, Device, io};
use ferrofuse_lm::{Embedder, Engine, EngineOptions, Request};
use serde_json::json;

use crate::hub::Needs;
use crate::options::ModelArgs;
use crate::{output, usage};

/// This many texts at a time are sorted by length, since those of one length share a pass.
const SORT_WINDOW: usize = 1024;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The texts [default: each line of standard input]
    #[arg(value_name = "TEXT", help_heading = None)]
    texts: Vec<String>,
    /// Write an f32 array [texts, dimensions], in place of a line of JSON for each text
    #[arg(long, value_name = "FILE.npy", help_heading = None)]
    out: Option<PathBuf>,
    /// Put this one of the model's prompts, such as query, before each text
    #[arg(long, value_name = "NAME", help_heading = None)]
    prompt_name: Option<String>,
    /// Truncate each embedding to this many dimensions
    #[arg(long, value_name = "N", help_heading = None)]
    dimensions: Option<NonZeroUsize>,
}

pub fn run(args: Args) -> Result<()> {
    let texts = if args.texts.is_empty() { read_lines()? } else { args.texts };
    let (path, load) = args.model.prepare(Needs::Text)?;
    let mut embedder = Embedder::load(path, &load)?;
    if let Some(name) = &args.prompt_name {
        embedder = embedder.with_prompt(name)?;
    }
    crate::options::report_offloading(embedder.model());
    let mut engine = Engine::new(embedder.model(), &EngineOptions::default())?;
    let longest = embedder.max_tokens().min(engine.context());
    let dimensions = args.dimensions.map(NonZeroUsize::get);

    let mut values = Vec::new();
    let mut truncated = Vec::new();
    let mut request = |(number, text): (usize, &String)| {
        let (tokens, is_truncated) = embedder.truncated_tokens(text, longest)?;
        truncated.extend(is_truncated.then_some(number));
        embedder.request(tokens, dimensions).with_context(|| format!("text {number}"))
    };
    let bar = output::progress(texts.len() as u64, "{wide_bar} {pos}/{len} {eta}")?;
    for (first, texts) in (1..).step_by(SORT_WINDOW).zip(texts.chunks(SORT_WINDOW)) {
        let requests = (first..).zip(texts).map(&mut request).collect::<Result<_>>()?;
        let vectors = embed(&mut engine, requests, || bar.inc(1))?;
        match args.out {
            Some(_) => values.extend(vectors.into_iter().flatten()),
            None => bar.suspend(|| vectors.iter().try_for_each(output::json))?,
        }
    }
    drop(bar);
    if let Some(first) = truncated.first() {
        notice!("warning: {} of the texts were cut to {longest} tokens; the first is text {first}", truncated.len());
    }
    let Some(out) = args.out else { return Ok(()) };
    let shape = [texts.len(), values.len() / texts.len()];
    io::save_npy(&out, &Device::cpu().scope(|| Array::from_slice(&values, &shape)))?;
    if args.model.json {
        output::json(&json!({"out": out.to_string_lossy(), "shape": shape}))?;
    }
    Ok(())
}

/// The vectors, in the order of the requests.
fn embed(engine: &mut Engine, requests: Vec<Request>, progress: impl Fn()) -> Result<Vec<Vec<f32>>> {
    let mut vectors = vec![Vec::new(); requests.len()];
    let mut indices = BTreeMap::new();
    let mut waiting = BTreeMap::new();
    for (index, request) in requests.into_iter().enumerate() {
        waiting.insert((request.prompt.len(), index), request);
    }
    while !waiting.is_empty() || !engine.is_idle() {
        while indices.len() < 2 * engine.max_sequences()
            && let Some(((_, index), request)) = waiting.pop_first()
        {
            indices.insert(engine.add(request)?, index);
        }
        for (id, output) in engine.step()? {
            let index = indices.remove(&id).context("the engine gave a result that was not asked for")?;
            vectors[index] = output?.embedding;
            progress();
        }
    }
    Ok(vectors)
}

fn read_lines() -> Result<Vec<String>> {
    if std::io::stdin().is_terminal() {
        usage::wrong("give the texts as arguments, or pipe them in, one a line");
    }
    let text = std::io::read_to_string(std::io::stdin()).context("cannot read the texts from standard input")?;
    // The byte-order mark comes from the editor, not from the writer.
    let lines: Vec<String> = text.strip_prefix('\u{feff}').unwrap_or(&text).lines().map(str::to_owned).collect();
    ensure!(!lines.is_empty(), "standard input is empty; give the texts as arguments, or pipe them in");
    Ok(lines)
}
