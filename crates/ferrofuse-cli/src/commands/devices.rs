//! `ferrofuse devices`: what each back end finds, or why it finds nothing.

use anyhow::Result;
use ferrofuse::{BackendStatus, Device};
use serde_json::json;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let backends = Device::backends();
    let best = Device::best().to_string();
    if args.json {
        let entry = |BackendStatus { name, devices, .. }: &BackendStatus| {
            let problem = devices.as_ref().err().map(ToString::to_string);
            json!({"name": name, "devices": devices.as_deref().unwrap_or_default(), "problem": problem})
        };
        return output::json(&json!({"backends": backends.iter().map(entry).collect::<Vec<_>>(), "auto": best}));
    }
    output::table(&backends.iter().flat_map(rows).chain([("auto".to_owned(), best)]).collect::<Vec<_>>())
}

fn rows(BackendStatus { name, devices, .. }: &BackendStatus) -> Vec<(String, String)> {
    match devices {
        Ok(devices) => {
            devices.iter().enumerate().map(|(index, text)| (format!("{name}:{index}"), text.clone())).collect()
        }
        Err(reason) => vec![(name.to_string(), format!("not available: {reason}"))],
    }
}
