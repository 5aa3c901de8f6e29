//! Finds, before any work, ranks that were given other models or settings than rank 0.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use ferrofuse::distributed::Group;
use ferrofuse::io::gguf_parts;
use ferrofuse_nn::Module;
use serde_json::{Map, Value};
use twox_hash::XxHash64;

use crate::file_version::FileVersion;
use crate::ranks::Ranks;
use crate::{Error, Model, Parallel, Result};

/// A rank reads only its share of the weights, so files that have the same stamps on all ranks are compared at
/// only so many places.
const SAMPLES: u64 = 256;
const SAMPLE_BYTES: u64 = 4096;

/// Checks that all ranks of a group were started with the same settings, before a difference can hang a collective.
///
/// Every rank must call it. `facts` maps the name of each setting, as an error should show it, to this rank's value. It
/// fails on every rank, with the first setting that differs from rank 0's. Loading a model already compares its config
/// and weights.
pub fn check_ranks_agree(group: &Group, facts: &Map<String, Value>) -> Result<()> {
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
    facts.insert("the digest of the weights".into(), digest(ranks, Some(path).filter(|_| reads_weights))?);
    facts.insert("the digest of the adapter".into(), digest(ranks, model.options.adapter.as_deref())?);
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

/// Of all parts of a GGUF file, or of the weights and an adapter's config in a folder. All ranks call it.
fn digest(ranks: &Ranks, path: Option<&Path>) -> Result<Value> {
    let counts = |file: &PathBuf| {
        file.extension().is_some_and(|extension| extension == "safetensors") || file.ends_with("adapter_config.json")
    };
    let files: BTreeSet<PathBuf> = match path.map(|path| (path, fs::read_dir(path))) {
        Some((_, Ok(entries))) => entries.flatten().map(|entry| entry.path()).filter(counts).collect(),
        Some((file, Err(_))) => gguf_parts(file).into_iter().collect(),
        None => BTreeSet::new(),
    };
    let stamps: Vec<_> = files.iter().map(|file| FileVersion::of(file)).collect();
    let are_alike = ranks.gather(&stamps)?.iter().all(|others| *others == stamps);
    let (samples, mut hasher) = (if are_alike { SAMPLES } else { u64::MAX }, XxHash64::with_seed(0));
    files.iter().try_for_each(|file| sample(file, samples, &mut hasher).map_err(|error| Error::file(file, error)))?;
    Ok(path.map_or(Value::Null, |_| hex(&hasher)))
}

fn sample(path: &Path, samples: u64, hasher: &mut XxHash64) -> std::io::Result<()> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    hasher.write_u64(length);
    for start in (0..length).step_by((length / samples).max(SAMPLE_BYTES) as usize) {
        let mut bytes = Vec::with_capacity(SAMPLE_BYTES as usize);
        file.seek(SeekFrom::Start(start))?;
        (&file).take(SAMPLE_BYTES).read_to_end(&mut bytes)?;
        hasher.write(&bytes);
    }
    Ok(())
}

fn hex(hasher: &XxHash64) -> Value {
    format!("{:016x}", hasher.finish()).into()
}
