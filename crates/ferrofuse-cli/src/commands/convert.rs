//! `ferrofuse convert`: writes a model as a new checkpoint.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use ferrofuse_lm::Error;
use indicatif::HumanBytes;
use serde_json::json;

use crate::hub::Needs;
use crate::options::ModelArgs;
use crate::output;
use crate::signals::StopSignal;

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

pub fn run(mut args: Args) -> Result<()> {
    args.model.bits = args.model.bits.or((!args.dense && args.model.adapter.is_none()).then_some(DEFAULT_BITS));
    let (source, load) = args.model.prepare(Needs::Files)?;
    let bar = output::progress(0, "converting {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let stop = StopSignal::new()?;
    let mut tenths = 0;
    let outcome = ferrofuse_lm::convert(source, &args.out, &load, |done, total| {
        bar.set_length(total);
        bar.set_position(done);
        if bar.is_hidden() && done * 10 / total > tenths {
            tenths = done * 10 / total;
            notice!("converted {} of {}", HumanBytes(done), HumanBytes(total));
        }
        if stop.is_received() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    drop(bar);
    if let Err(Error::Stopped) = outcome {
        stop.reraise()?;
    }
    let bytes = outcome?;
    if args.model.json {
        return output::json(&json!({"out": args.out.to_string_lossy(), "weight_bytes": bytes}));
    }
    output::text(&format!("wrote {} of weights to {}\n", HumanBytes(bytes), args.out.display()))
}
