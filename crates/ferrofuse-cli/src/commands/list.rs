//! `ferrofuse list`: the models in the Hub's cache, with their sizes and whether each can run.

use std::path::{MAIN_SEPARATOR, Path};

use anyhow::Result;
use ferrofuse_lm::LoadOptions;
use ferrofuse_lm::hub::{CachedModel, Hub};
use indicatif::HumanBytes;
use serde_json::json;

use crate::{options, output};

#[derive(clap::Args)]
pub struct Args {
    /// The device that the models would run on: auto, cpu, cuda[:N] or wgpu[:N]
    #[arg(long, env = "FERROFUSE_DEVICE", default_value = "auto", value_parser = options::device_name)]
    device: String,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let mut load = LoadOptions::default();
    load.device = Some(options::open_device(&args.device)?);
    let models = Hub::from_env()?.list();
    if args.json {
        let entry = |model: &CachedModel| {
            json!({
                "model": model.id.to_string(),
                "revision": model.id.revision(),
                "bytes": model.bytes,
                "path": model.path.as_deref().map(Path::to_string_lossy),
                "problem": problem(model, &load),
            })
        };
        return output::json(&json!({"models": models.iter().map(entry).collect::<Vec<_>>()}));
    }
    if models.is_empty() {
        notice!("there are no models in the cache; `ferrofuse pull` downloads one");
    }
    let id_width = models.iter().map(|model| model.id.to_string().len()).max().unwrap_or(0);
    let revision_width = models.iter().map(|model| model.id.revision().len()).max().unwrap_or(0);
    models.iter().try_for_each(|model| {
        let id = model.id.to_string();
        let revision = model.id.revision();
        let size = HumanBytes(model.bytes).to_string();
        let status = problem(model, &load).map_or("runs".to_owned(), |problem| format!("cannot run: {problem}"));
        output::text(&format!("{id:id_width$}  {revision:revision_width$}  {size:>10}  {status}\n"))
    })
}

/// Why a model cannot run, without the long path of its folder.
fn problem(model: &CachedModel, load: &LoadOptions) -> Option<String> {
    let message = model.check(load).err()?.to_string();
    let Some(path) = &model.path else { return Some(message) };
    let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) }.display();
    Some(message.replace(&format!("{folder}{MAIN_SEPARATOR}"), "").replace(&format!("{folder}: "), ""))
}
