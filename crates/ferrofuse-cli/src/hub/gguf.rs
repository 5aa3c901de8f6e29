//! Picks one of a Hub model's GGUF files by a tag, as in `owner/name:Q4_K_M`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ferrofuse::io::gguf_parts;

use super::Repo;

impl Repo<'_> {
    /// The path of the file that `tag` names, with all its parts beside it.
    pub(super) fn fetch_gguf(&self, tag: &str) -> Result<PathBuf> {
        let cached = self.cache.commit();
        if let Some(path) = cached.as_ref().and_then(|commit| self.cached_gguf(commit, tag)) {
            return Ok(path);
        }
        let client = self.client.as_ref().context("it is not in the cache, and HF_HUB_OFFLINE is set")?;
        let (commit, names) = client.list(self.id, cached.as_deref().unwrap_or("main"))?;
        let name = pick(&names, tag)?;
        self.cache.set_commit(&commit)?;
        parts(&name).iter().try_for_each(|part| self.require(&commit, part))?;
        Ok(self.cache.snapshot(&commit).join(name))
    }

    fn cached_gguf(&self, commit: &str, tag: &str) -> Option<PathBuf> {
        let snapshot = self.cache.snapshot(commit);
        let name = pick(&files_within(&snapshot, 2), tag).ok()?;
        parts(&name).iter().all(|part| self.cache.has(commit, part)).then(|| snapshot.join(name))
    }
}

/// The first part of the one model whose name is the tag or ends in it. Of several, the shortest name is the plain one.
fn pick(names: &[String], tag: &str) -> Result<String> {
    let models = names.iter().filter(|name| name.ends_with(".gguf") && !name.contains("mmproj"));
    let models: BTreeSet<String> = models.map(|name| parts(name).swap_remove(0)).collect();
    let wanted = tag.to_lowercase();
    let has_tag = |name: &&String| {
        let stem = name.rsplit_once("-00001-of-").map_or(name.trim_end_matches(".gguf"), |(stem, _)| stem);
        let before = stem.to_lowercase().strip_suffix(wanted.trim_end_matches(".gguf")).map(str::to_owned);
        *name == tag || before.is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_', '/']))
    };
    match models.iter().filter(has_tag).min_by_key(|name| name.len()) {
        Some(name) => Ok(name.clone()),
        None if models.is_empty() => bail!("the model has no GGUF file"),
        None => bail!("the model has no GGUF file for {tag}; it has {}", Vec::from_iter(models).join(", ")),
    }
}

fn parts(name: &str) -> Vec<String> {
    gguf_parts(Path::new(name)).iter().map(|part| part.to_string_lossy().replace('\\', "/")).collect()
}

/// The names of what lies in a folder, down to some depth, as the Hub spells them.
fn files_within(folder: &Path, depth: usize) -> Vec<String> {
    let mut names = Vec::new();
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten().filter(|_| depth > 0) {
        let name = entry.file_name().to_string_lossy().into_owned();
        names.extend(files_within(&entry.path(), depth - 1).into_iter().map(|inner| format!("{name}/{inner}")));
        names.push(name);
    }
    names
}
