//! `ferrofuse plan`: the memory that a run will need, and what of it is offloaded to the host.

use anyhow::Result;
use ferrofuse_lm::Model;
use indicatif::HumanBytes;
use serde_json::{Map, Value};

use super::draft::{DraftArgs, DraftSource};
use crate::hub::Needs;
use crate::options::{self, ModelArgs};
use crate::output;

#[derive(clap::Args)]
#[command(mut_arg("draft", |draft| draft.default_value("none")))]
pub struct Args {
    /// The batch size
    #[arg(long, value_name = "N", default_value = "1", value_parser = options::batch_size)]
    batch: usize,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (folder, mut load) = args.model.prepare(Needs::Config)?;
    load.batch = args.batch;
    load.room_for_engine = false;
    let draft_bytes = if let DraftSource::Model { bytes, .. } = args.draft.prepare(&mut load)? { bytes } else { 0 };
    // Planning itself holds a little memory.
    let free = args.model.device().available_memory();
    let plan = Model::plan(folder, &load)?;
    let (host, total) = (plan.host_weights, plan.total_bytes().saturating_add(draft_bytes));
    if let Some(free) = free.filter(|&free| free < total) {
        notice!(
            "warning: the device has {} free, so a run would get a shorter context, or be refused",
            HumanBytes(free)
        );
    }
    let parts = [
        ("weights", "weight_bytes", plan.weight_bytes),
        ("  tables on the host", "host_table_bytes", host.table_bytes),
        ("  experts on the host", "host_expert_bytes", host.expert_bytes),
        ("  layers on the host", "host_layer_bytes", host.layer_bytes),
        ("cache", "cache_bytes", plan.cache_bytes),
        ("scratch", "scratch_bytes", plan.scratch_bytes),
        ("draft model", "draft_bytes", draft_bytes),
        (if host.total_bytes() > 0 { "total on the GPU" } else { "total" }, "total_bytes", total),
    ];
    if args.model.json {
        let fields = parts.map(|(_, key, bytes)| (key.to_owned(), Value::from(bytes)));
        return output::json(&Map::from_iter(fields.into_iter().chain([("context".to_owned(), plan.context.into())])));
    }
    let sizes = parts.into_iter().filter(|&(.., bytes)| bytes > 0);
    let sizes = sizes.map(|(label, _, bytes)| (label, HumanBytes(bytes).to_string()));
    output::table(&sizes.chain([("context", format!("{} tokens", plan.context))]).collect::<Vec<_>>())
}
