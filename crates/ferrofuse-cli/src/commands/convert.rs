//! `ferrofuse convert`: writes a model as a new checkpoint.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::json;

use crate::hub::Needs;
use crate::options::ModelArgs;
use crate::output;

const DEFAULT_BITS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Write dense weights; without this they have --bits bits, by default 4, or are dense with --adapter
    #[arg(long, conflicts_with = "bits")]
    dense: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (source, mut load) = args.model.prepare(Needs::Text)?;
    load.bits = load.bits.or((!args.dense && load.adapter.is_none()).then_some(DEFAULT_BITS));
    let bar = output::progress(0, "converting {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let mut tenths = 0;
    let bytes = ferrofuse_lm::convert(source, &args.out, &load, |done, total| {
        bar.set_length(total);
        bar.set_position(done);
        if bar.is_hidden() && done * 10 / total > tenths {
            tenths = done * 10 / total;
            eprintln!("converted {} of {}", HumanBytes(done), HumanBytes(total));
        }
    })?;
    drop(bar);
    if args.model.json {
        return output::json(&json!({"out": args.out.to_string_lossy(), "weight_bytes": bytes}));
    }
    output::text(&format!("wrote {} of weights to {}\n", HumanBytes(bytes), args.out.display()))
}
