//! `ferrofuse pull`: downloads a model, or brings it up to date.

use anyhow::Result;
use serde_json::json;

use crate::hub::{self, Needs};
use crate::options::ModelArgs;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Download the model even if it does not fit on this machine's device
    #[arg(long)]
    any_size: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let id = hub::id(&args.model.model, args.model.revision.as_deref())?;
    let load = args.model.load_options()?;
    let mut options = if args.any_size { Needs::Files } else { Needs::Images }.fetch_options();
    options.update = true;
    let path = hub::open()?.fetch_with(&id, &load, &options)?;
    if args.model.json {
        return output::json(
            &json!({"model": id.to_string(), "revision": id.revision(), "path": path.to_string_lossy()}),
        );
    }
    output::text(&format!("{}\n", path.display()))
}
