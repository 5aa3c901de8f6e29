//! `ferrofuse remove`: deletes a model from the Hub's cache.

use anyhow::Result;
use ferrofuse_lm::hub::Hub;
use indicatif::HumanBytes;
use serde_json::json;

use crate::{hub, output};

#[derive(clap::Args)]
pub struct Args {
    /// A Hub id: owner/name for all of a repository, or owner/name:TAG for one GGUF file
    model: String,
    /// Remove it only at this branch, tag or commit
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let id = hub::id(&args.model, args.revision.as_deref())?;
    let removed = Hub::from_env()?.remove(&id)?;
    if removed.shared_bytes > 0 {
        let size = HumanBytes(removed.shared_bytes);
        notice!("{size} stay in the store that Python's client shares between models; `hf cache prune` frees it");
    }
    if args.json {
        return output::json(&json!({"model": id.to_string(), "freed_bytes": removed.freed_bytes}));
    }
    output::text(&format!("removed {id}, which freed {}\n", HumanBytes(removed.freed_bytes)))
}
