//! Finds a model's folder: where it is on disk, or in the Hugging Face cache after downloading what is not there yet.

mod cache;
mod client;
mod gguf;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use self::cache::{Entry, RepoCache};
use self::client::Client;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const TEXT_FILES: [&str; 4] =
    ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// The parts of a model that a command reads. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Needs {
    Config,
    Weights,
    Text,
}

/// The folder or the GGUF file of `model`, which is a path or a Hub id. A model that is already whole in the cache needs no network.
pub fn locate(model: &str, needs: Needs) -> Result<PathBuf> {
    if Path::new(model).exists() {
        return Ok(model.into());
    }
    ensure!(!model.contains("://"), "{model} is an address; give a Hub id such as owner/name, a folder or a file");
    let (id, tag) = model.split_once(':').map_or((model, None), |(id, tag)| (id, Some(tag)));
    ensure!(!id.ends_with(".gguf"), "there is no file {model}");
    let is_id = id.split('/').count() <= 2 && id.split('/').all(is_plain_name);
    ensure!(is_id, "there is no folder {model}, and it is not a Hub id such as owner/name");
    let repo = Repo { id, cache: RepoCache::new(id)?, client: Client::from_env() };
    let fetched = tag.map_or_else(|| repo.fetch_model(needs), |tag| repo.fetch_gguf(tag));
    fetched.with_context(|| format!("{model} is not a folder, and could not be fetched from the Hub"))
}

/// A model on the Hub, and what the cache holds of it.
struct Repo<'a> {
    id: &'a str,
    cache: RepoCache,
    /// `None` when offline.
    client: Option<Client>,
}

impl Repo<'_> {
    fn fetch_model(&self, needs: Needs) -> Result<PathBuf> {
        let commit = self.commit()?;
        self.require(&commit, "config.json")?;
        if needs >= Needs::Text {
            self.require(&commit, "tokenizer.json")?;
            self.fetch_text_files(&commit)?;
        }
        if needs >= Needs::Weights {
            self.fetch_weights(&commit)?;
        }
        Ok(self.cache.snapshot(&commit))
    }

    /// The commit that the cache follows, or else the Hub's newest. All files come from this one commit.
    fn commit(&self) -> Result<String> {
        if let Some(commit) = self.cache.commit() {
            return Ok(commit);
        }
        let client = self.client.as_ref().context("it is not in the cache, and HF_HUB_OFFLINE is set")?;
        let config = client.describe(self.id, "main", "config.json")?;
        let commit = config.context("the Hub has no such model, or it has no config.json; check the name, or pick a GGUF file as in owner/name:Q4_K_M")?.commit;
        self.cache.set_commit(&commit)?;
        Ok(commit)
    }

    /// Fetches the files that a model may lack. Other programs fill the cache without noting which those are, so a Hub
    /// that is out of reach does not stop a model whose weights are here.
    fn fetch_text_files(&self, commit: &str) -> Result<()> {
        let fetched = TEXT_FILES.iter().try_for_each(|name| self.fetch(commit, name).map(drop));
        match fetched {
            Err(error) if self.cache.has(commit, SINGLE_FILE) || self.cache.has(commit, INDEX) => {
                notice!("warning: using the cached files of {} alone: {error:#}", self.id);
                Ok(())
            }
            other => other,
        }
    }

    fn fetch_weights(&self, commit: &str) -> Result<()> {
        let index = if self.cache.has(commit, SINGLE_FILE) && !self.cache.has(commit, INDEX) {
            None
        } else {
            self.fetch(commit, INDEX)?
        };
        let shards: BTreeSet<String> = match index {
            Some(index) => ferrofuse_lm::shard_names(&index)?,
            None => [SINGLE_FILE.to_owned()].into(),
        };
        shards.iter().try_for_each(|shard| self.require(commit, shard))
    }

    fn require(&self, commit: &str, name: &str) -> Result<()> {
        match self.fetch(commit, name)? {
            Some(_) => Ok(()),
            None if self.client.is_none() => bail!("{name} is not in the cache, and HF_HUB_OFFLINE is set"),
            None => bail!("the model has no {name}"),
        }
    }

    /// The path of one file, downloaded if need be; `None` if the model has no such file.
    fn fetch(&self, commit: &str, name: &str) -> Result<Option<PathBuf>> {
        ensure!(name.split('/').all(is_plain_name), "{name:?} is not a file name that can be downloaded");
        let client = match (self.cache.entry(commit, name), &self.client) {
            (Entry::Present(path), _) => return Ok(Some(path)),
            (Entry::Absent, _) | (Entry::Unknown, None) => return Ok(None),
            (Entry::Unknown, Some(client)) => client,
        };
        let Some(file) = client.describe(self.id, commit, name)? else {
            self.cache.mark_absent(commit, name);
            return Ok(None);
        };
        let stored = self.cache.store(commit, name, &file.etag, |partial| client.download(&file, partial));
        stored.map(Some).with_context(|| format!("downloading {name}"))
    }
}

/// Whether a name is safe as one part of a path and of a URL.
fn is_plain_name(name: &str) -> bool {
    let plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(plain)
}

/// An environment variable that is set and not empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Such a variable as a path. Where no shell has expanded a leading `~`, it still means the user's folder.
fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    Some(in_home.unwrap_or(path))
}

/// The folder that Hugging Face's tools keep their cache and token in.
fn home() -> Option<PathBuf> {
    let caches = || path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}
