//! `ferrofuse logits`: the model's logits after each of some tokens, to compare with another implementation's.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use ferrofuse::{Array, io};
use ferrofuse_lm::{Model, Session};
use serde_json::json;

use crate::hub::Needs;
use crate::options::ModelArgs;
use crate::{output, usage};

#[derive(clap::Args)]
pub struct Args {
    /// Token ids, separated by commas
    #[arg(long, value_name = "IDS", required = true, value_delimiter = ',', value_parser = token_id)]
    tokens: Vec<u32>,
    /// The sizes of the first passes; the tokens left over go one by one
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    passes: Vec<NonZeroUsize>,
    /// Where to write the f32 array [tokens, vocabulary]
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let count = args.tokens.len();
    let in_passes = args.passes.iter().fold(0usize, |sum, size| sum.saturating_add(size.get()));
    if in_passes > count {
        usage::wrong(format!("the passes take {in_passes} tokens, but only {count} were given"));
    }
    let context = args.model.context.unwrap_or(count);
    if count > context {
        usage::wrong(format!("{count} tokens do not fit in --context {context}"));
    }
    let (folder, mut load) = args.model.prepare(Needs::Weights)?;
    load.context = Some(context);
    let model = Model::load(folder, &load)?;
    crate::options::report_offloading(&model);

    let mut session = Session::new(&model, 1)?;
    let mut rest = &args.tokens[..];
    let mut logits = Vec::new();
    for size in args.passes.iter().map(|size| size.get()).chain(std::iter::repeat_n(1, count - in_passes)) {
        let (pass, after) = rest.split_at(size);
        logits.extend(session.logits(&[pass])?.to_vec::<f32>()?);
        rest = after;
    }
    let shape = [count, model.vocabulary()];
    io::save_npy(&args.out, &ferrofuse::Device::cpu().scope(|| Array::from_slice(&logits, &shape)))?;
    if args.model.json {
        output::json(&json!({"out": args.out.to_string_lossy(), "shape": shape}))?;
    }
    Ok(())
}

fn token_id(text: &str) -> Result<u32, std::num::ParseIntError> {
    text.trim().parse()
}
