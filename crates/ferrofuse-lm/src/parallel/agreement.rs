//! Checks, before any work, that all ranks were given the same model and settings.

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

/// A rank reads only its shard of the weights. So a file that all ranks share is compared by this many samples, and only
/// copies whole.
const SAMPLES: u64 = 256;
const SAMPLE_BYTES: u64 = 4096;
/// The size of the reads when a file is hashed whole.
const BLOCK_BYTES: u64 = 1 << 20;

/// Checks that all ranks of a group were started with the same settings, before a difference can hang a collective.
///
/// Every rank must call it. `facts` maps the name of each setting, as an error should show it, to this rank's value. It
/// fails on every rank, with the first setting that differs from rank 0's. Loading a model already compares its config
/// and weights.
pub fn check_ranks_agree(group: &Group, facts: &Map<String, Value>) -> Result<()> {
    let all = group.all_gather_bytes(Value::from(facts.clone()).to_string().as_bytes());
    compare(&all.iter().map(|bytes| serde_json::from_slice(bytes).unwrap_or_default()).collect::<Vec<_>>())
}

/// Checks that all ranks have opened the same model. Every rank must call it.
///
/// `weights` is the checkpoint's path, unless its weights will not be read.
pub(super) fn check_models(ranks: &Ranks, model: &Model, weights: Option<&Path>, parallel: &Parallel) -> Result<()> {
    let mut layout = XxHash64::with_seed(0);
    for (name, parameter) in model.decoder().parameters() {
        layout.write(format!("{name} {} {:?}", parameter.dtype(), parameter.shape()).as_bytes());
    }
    let mut facts = Map::new();
    facts.insert("the kind of parallelism".into(), parallel.name().into());
    facts.insert("the float type".into(), model.dtype().name().into());
    facts.insert("the cache's type".into(), format!("{:?}", model.options.cache_type).into());
    let config = model.config.fields().iter().filter(|(field, _)| *field != "_name_or_path");
    facts.extend(config.map(|(field, value)| (format!("the config's `{field}`"), value.clone())));
    facts.insert("the digest of the weights' shapes and formats".into(), hex(&layout));
    for (name, path) in [("weights", weights), ("adapter", model.options.adapter.as_deref())] {
        // Every rank takes part in the digest's exchange, even one that has no such files.
        let digest = digest(ranks, &path.map(weight_files).unwrap_or_default())?;
        if path.is_some() {
            facts.insert(format!("the digest of the {name}"), digest);
        }
    }
    compare(&ranks.gather(&facts)?)
}

fn compare(all: &[Map<String, Value>]) -> Result<()> {
    for (rank, facts) in all.iter().enumerate().skip(1) {
        if let Some(name) = all[0].keys().chain(facts.keys()).find(|&name| all[0].get(name) != facts.get(name)) {
            let [first, other] = [&all[0], facts].map(|facts| match facts.get(name) {
                Some(Value::String(text)) => text.clone(),
                None => "not given".to_owned(),
                Some(value) => value.to_string(),
            });
            return Err(Error::Invalid(format!(
                "the ranks differ: {name} is {first} on rank 0, and {other} on rank {rank}"
            )));
        }
    }
    Ok(())
}

/// All parts of a GGUF file, or the safetensors files and any adapter config in a folder.
fn weight_files(path: &Path) -> Vec<PathBuf> {
    let is_compared = |file: &PathBuf| {
        file.extension().is_some_and(|extension| extension == "safetensors") || file.ends_with("adapter_config.json")
    };
    let Ok(entries) = fs::read_dir(path) else { return gguf_parts(path) };
    let mut files: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).filter(is_compared).collect();
    files.sort();
    files
}

/// A hash of the files' contents, taken in the same way on all ranks. Every rank must call it.
fn digest(ranks: &Ranks, files: &[PathBuf]) -> Result<Value> {
    let versions: Vec<_> = files.iter().map(|file| (inode(file), FileVersion::of(file))).collect();
    let is_same_everywhere = ranks.gather(&versions)?.iter().all(|others| *others == versions);
    let may_sample = is_same_everywhere && versions.iter().all(|(inode, _)| inode.is_some());
    let mut hasher = XxHash64::with_seed(0);
    for file in files {
        hash_file(file, may_sample, &mut hasher).map_err(|error| Error::file(file, error))?;
    }
    Ok(hex(&hasher))
}

/// Tells a shared file from a copy, whose modification time may have been preserved or reset.
fn inode(path: &Path) -> Option<u64> {
    #[cfg(unix)]
    return path.metadata().ok().as_ref().map(std::os::unix::fs::MetadataExt::ino);
    #[cfg(not(unix))]
    return path.metadata().ok().and(None);
}

fn hash_file(path: &Path, may_sample: bool, hasher: &mut XxHash64) -> std::io::Result<()> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    hasher.write_u64(length);
    let (stride, read_size) =
        if may_sample { ((length / SAMPLES).max(SAMPLE_BYTES), SAMPLE_BYTES) } else { (BLOCK_BYTES, BLOCK_BYTES) };
    let mut bytes = Vec::with_capacity(read_size as usize);
    for start in (0..length).step_by(stride as usize) {
        bytes.clear();
        file.seek(SeekFrom::Start(start))?;
        (&file).take(read_size).read_to_end(&mut bytes)?;
        hasher.write(&bytes);
    }
    Ok(())
}

fn hex(hasher: &XxHash64) -> Value {
    format!("{:016x}", hasher.finish()).into()
}
