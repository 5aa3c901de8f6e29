//! Finds, before any work, ranks that were given other models or settings than rank 0.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use ferrofuse::distributed::Group;
use ferrofuse_nn::Module;
use serde_json::{Map, Value};
use twox_hash::XxHash64;

use super::Ranks;
use crate::{Error, Model, Parallel, Result};

/// A rank reads only its share of the weights, so their files are compared at so many places.
const SAMPLES: u64 = 256;
const SAMPLE_BYTES: u64 = 4096;

/// Fails on every rank unless all give the same facts, and names the first that differs. All ranks call it.
pub fn agree(group: &Group, facts: &Map<String, Value>) -> Result<()> {
    let all = group.all_gather_bytes(Value::from(facts.clone()).to_string().as_bytes());
    compare(&all.iter().map(|bytes| serde_json::from_slice(bytes).unwrap_or_default()).collect::<Vec<_>>())
}

pub(super) fn check_models(ranks: &Ranks, model: &Model, path: &Path, parallel: &Parallel) -> Result<()> {
    let mut layout = XxHash64::with_seed(0);
    for (name, parameter) in model.decoder().parameters() {
        layout.write(format!("{name} {} {:?}", parameter.dtype(), parameter.shape()).as_bytes());
    }
    let reads_weights = !model.options.random_weights;
    let mut facts = Map::new();
    facts.insert("the kind of parallelism".into(), parallel.name().into());
    facts.insert("the float type".into(), model.dtype().name().into());
    facts.insert("the cache's type".into(), format!("{:?}", model.options.cache_type).into());
    let config = model.config.fields().iter().filter(|(field, _)| *field != "_name_or_path");
    facts.extend(config.map(|(field, value)| (format!("the config's `{field}`"), value.clone())));
    facts.insert("the digest of the weights' shapes and formats".into(), hex(&layout));
    facts.insert("the digest of the weights".into(), digest(Some(path).filter(|_| reads_weights))?);
    facts.insert("the digest of the adapter".into(), digest(model.options.adapter.as_deref())?);
    compare(&ranks.gather(&facts)?)
}

fn compare(all: &[Map<String, Value>]) -> Result<()> {
    for (rank, facts) in all.iter().enumerate().skip(1) {
        if let Some(name) = all[0].keys().chain(facts.keys()).find(|&name| all[0].get(name) != facts.get(name)) {
            let [first, other] = [&all[0], facts].map(|facts| match facts.get(name) {
                Some(Value::String(text)) => text.clone(),
                None | Some(Value::Null) => "not given".to_owned(),
                Some(value) => value.to_string(),
            });
            return Err(Error::Invalid(format!(
                "the ranks differ: {name} is {first} on rank 0, and {other} on rank {rank}"
            )));
        }
    }
    Ok(())
}

/// Of a file of weights, or of all those in a folder.
fn digest(path: Option<&Path>) -> Result<Value> {
    let Some(path) = path else { return Ok(Value::Null) };
    let holds_weights = |file: &PathBuf| file.extension().is_some_and(|extension| extension == "safetensors");
    let files: BTreeSet<PathBuf> = match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).filter(holds_weights).collect(),
        Err(_) => [path.to_owned()].into(),
    };
    let mut hasher = XxHash64::with_seed(0);
    files.iter().try_for_each(|file| sample(file, &mut hasher).map_err(|error| Error::file(file, error)))?;
    Ok(hex(&hasher))
}

fn sample(path: &Path, hasher: &mut XxHash64) -> std::io::Result<()> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    hasher.write_u64(length);
    for start in (0..length).step_by((length / SAMPLES).max(SAMPLE_BYTES) as usize) {
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(start))?;
        (&file).take(SAMPLE_BYTES).read_to_end(&mut bytes)?;
        hasher.write(&bytes);
    }
    Ok(())
}

fn hex(hasher: &XxHash64) -> Value {
    format!("{:016x}", hasher.finish()).into()
}
