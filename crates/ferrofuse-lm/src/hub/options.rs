//! The settings of a hub and of one fetch, and the `HF_` variables that give them.

use std::path::PathBuf;
use std::time::Duration;

use crate::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Where the Hub and the cache are.
#[derive(Clone)]
#[non_exhaustive]
pub struct HubOptions {
    /// The cache's folder.
    pub cache: PathBuf,
    /// The URL of the Hub or of a mirror.
    pub endpoint: String,
    /// The token for private and gated models. It is sent to `endpoint` alone.
    pub token: Option<String>,
    /// Forbids the network.
    pub offline: bool,
    /// How long to wait on a silent connection.
    pub timeout: Duration,
}

impl HubOptions {
    /// The public Hub, without a token.
    pub fn new(cache: impl Into<PathBuf>) -> HubOptions {
        let endpoint = "https://huggingface.co".to_owned();
        HubOptions { cache: cache.into(), endpoint, token: None, offline: false, timeout: DEFAULT_TIMEOUT }
    }

    /// Sets [`endpoint`](field@Self::endpoint).
    #[must_use]
    pub fn endpoint(self, endpoint: impl Into<String>) -> HubOptions {
        HubOptions { endpoint: endpoint.into(), ..self }
    }

    /// Sets [`token`](field@Self::token).
    #[must_use]
    pub fn token(self, token: impl Into<String>) -> HubOptions {
        HubOptions { token: Some(token.into()), ..self }
    }

    /// Sets [`offline`](field@Self::offline).
    #[must_use]
    pub fn offline(self, offline: bool) -> HubOptions {
        HubOptions { offline, ..self }
    }

    /// Sets [`timeout`](field@Self::timeout).
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> HubOptions {
        HubOptions { timeout, ..self }
    }

    /// The settings that Python's client would have, from the `HF_` variables and the token that `hf auth login` saved.
    pub fn from_env() -> Result<HubOptions> {
        let cache = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
        let cache = cache.or_else(|| Some(home()?.join("hub")));
        let no_home = || Error::Hub("there is no home folder to keep models in; set HF_HOME".to_owned());
        let defaults = HubOptions::new(cache.ok_or_else(no_home)?);
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        Ok(HubOptions {
            cache: defaults.cache,
            endpoint: variable("HF_ENDPOINT").unwrap_or(defaults.endpoint),
            token: token().filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: is_on("HF_HUB_OFFLINE"),
            timeout: seconds.map_or(defaults.timeout, Duration::from_secs),
        })
    }
}

/// How to fetch one model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FetchOptions {
    /// Moves a branch or tag to its newest commit, and fetches damaged files again. By default the cache is trusted.
    pub update: bool,
    /// Refuses a model that does not fit on the device; on by default.
    pub check_memory: bool,
    /// Fetches the tokenizer and the chat templates too, and refuses a tokenizer that cannot be loaded; on by default.
    pub text: bool,
    /// Refuses cached files without a chat template while the Hub cannot say whether the model has one; off by default.
    pub check_template: bool,
    /// Fetches what images need too: a checkpoint's preprocessor config, or a GGUF file's `mmproj`; on by default.
    pub images: bool,
}

impl FetchOptions {
    /// The defaults.
    pub fn new() -> FetchOptions {
        FetchOptions::default()
    }

    /// Sets [`update`](field@Self::update).
    #[must_use]
    pub fn update(self, update: bool) -> FetchOptions {
        FetchOptions { update, ..self }
    }

    /// Sets [`check_memory`](field@Self::check_memory).
    #[must_use]
    pub fn check_memory(self, check_memory: bool) -> FetchOptions {
        FetchOptions { check_memory, ..self }
    }

    /// Sets [`text`](field@Self::text).
    #[must_use]
    pub fn text(self, text: bool) -> FetchOptions {
        FetchOptions { text, ..self }
    }

    /// Sets [`check_template`](field@Self::check_template).
    #[must_use]
    pub fn check_template(self, check_template: bool) -> FetchOptions {
        FetchOptions { check_template, ..self }
    }

    /// Sets [`images`](field@Self::images).
    #[must_use]
    pub fn images(self, images: bool) -> FetchOptions {
        FetchOptions { images, ..self }
    }
}

impl Default for FetchOptions {
    fn default() -> FetchOptions {
        FetchOptions { update: false, check_memory: true, text: true, check_template: false, images: true }
    }
}

fn token() -> Option<String> {
    let saved = || match path_variable("HF_TOKEN_PATH") {
        Some(path) => std::fs::read_to_string(path).ok(),
        None => hf_hub::Cache::new(home()?.join("hub")).token(),
    };
    variable("HF_TOKEN").or_else(saved).map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// The folder that Hugging Face's tools keep their cache and token in.
fn home() -> Option<PathBuf> {
    let caches = || path_variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// An environment variable that is set and not empty.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// A variable as a path. Where no shell has expanded a leading `~`, it still means the user's folder.
fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    Some(in_home.unwrap_or(path))
}
