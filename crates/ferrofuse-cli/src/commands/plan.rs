//! `ferrofuse plan`: the memory that a run will need.

use anyhow::Result;
use ferrofuse_lm::Model;
use indicatif::HumanBytes;
use serde_json::{Map, Value};

use crate::hub::Needs;
use crate::options::{self, ModelArgs};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// How many sequences run together
    #[arg(long, value_name = "N", default_value = "1", value_parser = options::batch_size)]
    batch: usize,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (folder, mut load) = args.model.prepare(Needs::Config)?;
    load.batch = args.batch;
    let plan = Model::plan(folder, &load)?;
    let parts = [
        ("weights", "weight_bytes", plan.weight_bytes),
        ("cache", "cache_bytes", plan.cache_bytes),
        ("scratch", "scratch_bytes", plan.scratch_bytes),
        ("total", "total_bytes", plan.total_bytes()),
    ];
    if args.model.json {
        return output::json(&Map::from_iter(parts.map(|(_, key, bytes)| (key.to_owned(), Value::from(bytes)))));
    }
    output::table(&parts.map(|(label, _, bytes)| (label, HumanBytes(bytes).to_string())))
}
