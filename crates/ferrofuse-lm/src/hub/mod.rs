//! Models from the Hugging Face Hub, kept in the cache that the Python tools use too. This needs the feature `hub`.
//!
//! ```no_run
//! use ferrofuse_lm::hub::Hub;
//! use ferrofuse_lm::{Generator, LoadOptions};
//!
//! let options = LoadOptions::default();
//! let path = Hub::from_env()?.fetch(&"HuggingFaceTB/SmolLM2-135M-Instruct".parse()?, &options)?;
//! let generator = Generator::load(path, &options)?;
//! # Ok::<(), ferrofuse_lm::Error>(())
//! ```

mod api;
mod cache;
mod check;
mod choice;
mod client;
mod download;
mod fetch;
mod headers;
mod id;
mod inventory;
mod options;

use std::path::PathBuf;
use std::sync::Arc;

use self::client::Client;
use self::fetch::Snapshot;
pub use self::headers::Headers;
pub use self::id::ModelId;
pub use self::inventory::{CachedModel, Removed};
pub use self::options::{FetchOptions, HubOptions};
use crate::{Error, LoadOptions, Result};

/// The Hub, and the cache of what has been downloaded from it.
#[derive(Clone)]
pub struct Hub {
    cache: hf_hub::Cache,
    client: Client,
}

/// What a [`Hub`] reports while it works.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A download has started or advanced.
    Progress {
        /// The file's name in its repository.
        file: &'a str,
        /// The bytes that are here.
        done: u64,
        /// The file's size.
        total: u64,
    },
    /// Why the work waits, or goes on without the Hub.
    Notice(&'a str),
}

impl Hub {
    /// A hub with these settings. It takes its proxy from `ALL_PROXY`, `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.
    pub fn new(options: HubOptions) -> Hub {
        Hub { cache: hf_hub::Cache::new(options.cache.clone()), client: Client::new(options) }
    }

    /// A hub with the settings of [`HubOptions::from_env`].
    pub fn from_env() -> Result<Hub> {
        HubOptions::from_env().map(Hub::new)
    }

    /// Calls `observer` with each event.
    #[must_use]
    pub fn on_event(mut self, observer: impl Fn(Event) + Send + Sync + 'static) -> Hub {
        self.client.observer = Arc::new(observer);
        self
    }

    /// The folder or GGUF file of a model, after downloading what the cache lacks of it.
    ///
    /// A model that is whole in the cache needs no network. One that could not be loaded with `load` is refused from
    /// its config and file headers, before its weights are fetched.
    pub fn fetch(&self, id: &ModelId, load: &LoadOptions) -> Result<PathBuf> {
        self.fetch_with(id, load, &FetchOptions::default())
    }

    /// [`fetch`](Hub::fetch), with a choice of what is checked and whether the Hub is asked for a newer commit.
    pub fn fetch_with(&self, id: &ModelId, load: &LoadOptions, options: &FetchOptions) -> Result<PathBuf> {
        let fetch = || Snapshot::find(self, id, options.update)?.fetch(load, options);
        fetch().map_err(|error| of_model(id, error))
    }

    /// What [`Model::plan`](crate::Model::plan) and [`LoadOptions::random_weights`] need of a model: its config, or the
    /// header of its GGUF file. No weights are fetched.
    pub fn fetch_headers(&self, id: &ModelId) -> Result<Headers> {
        let fetch = || Snapshot::find(self, id, false)?.fetch_headers();
        fetch().map_err(|error| of_model(id, error))
    }
}

fn of_model(id: &ModelId, error: Error) -> Error {
    match error {
        Error::Hub(problem) => Error::Hub(format!("cannot fetch {id}: {problem}")),
        other => other,
    }
}

/// Whether a path with forward slashes stays inside the folder that it is joined to, on every system.
fn is_inner_path(path: &str) -> bool {
    let is_plain = |letter: char| !letter.is_control() && !"\\:".contains(letter);
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && part.chars().all(is_plain))
}

/// Whether a text is a hash of this many hexadecimal digits.
fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_commit(text: &str) -> bool {
    is_hash(text, 40)
}
