//! Brings one model into the cache: its config, its text files, the headers of its weights, and then the weights.

use std::path::{Path, PathBuf};

use super::api::{RemoteFile, Tree, TreeEntry};
use super::cache::{RepoCache, entries, files_within};
use super::choice::{self, CONFIG, Choice, Names};
use super::client::Client;
use super::download::is_intact;
use super::headers::HeaderFolder;
use super::{FetchOptions, Headers, Hub, ModelId, check, is_inner_path};
use crate::checkpoint::{SINGLE_FILE, choose_shards, weights_or_index};
use crate::embedding::is_config_file;
use crate::text::needed;
use crate::vision::PREPROCESSOR_FILES;
use crate::{ChatTemplate, Error, LoadOptions, Result, adapter, source};

/// A model at one commit, which all its files come from.
pub(super) struct Snapshot<'a> {
    client: &'a Client,
    cache: RepoCache,
    revision: &'a str,
    commit: String,
    folder: PathBuf,
    names: Names,
    choice: Choice,
    /// The list of files, if the Hub just gave it.
    new_tree: Option<Tree>,
}

impl<'a> Snapshot<'a> {
    /// Finds the commit that an id means: the one that the cache follows, or else the Hub's newest.
    pub fn find(hub: &'a Hub, id: &'a ModelId, update: bool) -> Result<Snapshot<'a>> {
        let (client, cache) = (&hub.client, RepoCache::new(&hub.cache, id.repository()));
        let Some(commit) = cache.commit(id.revision()).filter(|_| !update) else {
            if client.offline && !update {
                return Err(not_cached("it"));
            }
            let commit = client.commit(id.repository(), id.revision())?;
            return Snapshot::listed(hub, id, &commit, client.tree(id.repository(), &commit)?);
        };
        let found = match cache.tree(&commit) {
            Some(tree) => Snapshot::new(hub, id, &commit, tree.into_keys().collect()),
            None => Snapshot::unlisted(hub, id, &commit),
        };
        found.map_err(|error| match error {
            Error::Hub(problem) if !client.offline && commit != id.revision() => {
                Error::Hub(format!("{problem} (at the cached commit {commit:.7}; `ferrofuse pull` takes the newest)"))
            }
            other => other,
        })
    }

    /// A commit that was cached without its list of files. If the Hub cannot give that, the files that are here must
    /// do.
    fn unlisted(hub: &'a Hub, id: &'a ModelId, commit: &str) -> Result<Snapshot<'a>> {
        let folder = RepoCache::new(&hub.cache, id.repository()).snapshot(commit);
        let cached = Snapshot::new(hub, id, commit, files_within(&folder));
        if hub.client.offline {
            return cached.map_err(|_| not_cached("it"));
        }
        let whole = cached.ok().filter(Snapshot::has_weights);
        let client = if whole.is_some() { hub.client.without_retries() } else { hub.client.clone() };
        match (client.tree(id.repository(), commit), whole) {
            (Ok(tree), _) => Snapshot::listed(hub, id, commit, tree),
            (Err(error), Some(whole)) => {
                client.notice(&format!("using the cached files of {id} alone: {error}"));
                Ok(whole)
            }
            (Err(error), None) => Err(error),
        }
    }

    fn listed(hub: &'a Hub, id: &'a ModelId, commit: &str, tree: Tree) -> Result<Snapshot<'a>> {
        let snapshot = Snapshot::new(hub, id, commit, tree.keys().cloned().collect())?;
        // Even if this fetch fails, a later one without the Hub then knows what the cache lacks.
        snapshot.cache.save_tree(commit, &tree);
        Ok(Snapshot { new_tree: Some(tree), ..snapshot })
    }

    fn new(hub: &'a Hub, id: &'a ModelId, commit: &str, mut names: Names) -> Result<Snapshot<'a>> {
        names.retain(|name| is_inner_path(name));
        let (cache, choice) = (RepoCache::new(&hub.cache, id.repository()), choice::choose(&names, id.tag())?);
        let (folder, commit) = (cache.snapshot(commit), commit.to_owned());
        Ok(Snapshot {
            client: &hub.client,
            cache,
            revision: id.revision(),
            commit,
            folder,
            names,
            choice,
            new_tree: None,
        })
    }

    pub fn fetch(&self, load: &LoadOptions, options: &FetchOptions) -> Result<PathBuf> {
        self.link_unchanged()?;
        if let Choice::Checkpoint = self.choice {
            self.fetch_small_files(load, options)?;
        }
        if options.update {
            self.weight_files()?.iter().try_for_each(|name| self.forget_if_damaged(name))?;
        }
        if !self.has_weights() {
            let files = self.describe_weights()?;
            self.check_headers(&files, load, options)?;
            files.iter().try_for_each(|file| self.store(file))?;
        } else if options.update {
            check::model(&self.model_in(&self.folder), load, options)?;
        }
        if options.images && load.images && load.mmproj.is_none() {
            self.fetch_for_images(options)?;
        }
        if options.check_template {
            self.check_template(load)?;
        }
        self.record()?;
        Ok(self.model_in(&self.folder))
    }

    /// Fetches a checkpoint's files other than its weights. One that lacks only files that are not used needs no
    /// network.
    fn fetch_small_files(&self, load: &LoadOptions, options: &FetchOptions) -> Result<()> {
        let fetch = |name: &str| {
            if options.update {
                self.forget_if_damaged(name)?;
            }
            self.fetch_file(name)
        };
        fetch(CONFIG)?;
        let has_weights = self.has_weights();
        if !has_weights {
            self.check_adapter(load)?;
            check::config(&self.folder, load)?;
        }
        if let Some(index) = self.index()? {
            fetch(&index)?;
        }

        let mut text: Vec<&str> = Vec::new();
        if options.text {
            self.names.iter().filter(|name| is_config_file(name)).try_for_each(|name| fetch(name))?;
            text.extend(needed::text_files(&self.names));
        }
        let wants_all = options.update || !has_weights || text.last().is_some_and(|last| !self.has(last));
        let has_adapter = self.names.contains(adapter::CONFIG_FILE) && !self.names.contains(adapter::STATE_FILE);
        if has_adapter && (wants_all || load.adapter.is_none()) {
            // The config is last, since it alone makes a folder count as an adapter's.
            let files = [adapter::WEIGHTS_FILE, adapter::CONFIG_FILE];
            files.into_iter().filter(|&name| self.names.contains(name)).try_for_each(fetch)?;
        }
        text.into_iter().filter(|name| wants_all || needed::is_needed(name, &self.folder, load)).try_for_each(fetch)?;
        self.check_adapter(load)
    }

    /// What the model needs for images besides its weights, if its family takes any.
    fn fetch_for_images(&self, options: &FetchOptions) -> Result<()> {
        let names = match &self.choice {
            Choice::Checkpoint => PREPROCESSOR_FILES.iter().filter_map(|&name| self.names.get(name)).collect(),
            Choice::Gguf(model) => Vec::from_iter(choice::mmproj_file(&self.names, model)),
        };
        if names.is_empty() || source::family(&self.model_in(&self.folder))?.0.vision.is_none() {
            return Ok(());
        }
        for name in names {
            if options.update {
                self.forget_if_damaged(name)?;
            }
            match self.fetch_file(name) {
                // A model that lacks only these still runs without the Hub.
                Err(error) if !options.update => self.client.notice(&format!("going on without {name}: {error}")),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// The loader's refusal of a model with an adapter in its folder, with remedies that work for an id.
    fn check_adapter(&self, load: &LoadOptions) -> Result<()> {
        adapter::check_is_chosen(&self.folder, load).map_err(|_| {
            let apply = format!("to apply it, give the adapter {}", self.folder.display());
            let omit = format!("to do without, download the model to a folder and delete {}", adapter::CONFIG_FILE);
            Error::Hub(format!("it holds both a model and an adapter; {apply}; {omit}"))
        })
    }

    /// Without the list of files, a template that was never fetched looks like a model that has none.
    fn check_template(&self, load: &LoadOptions) -> Result<()> {
        let is_listed = self.new_tree.is_some() || self.cache.tree(&self.commit).is_some();
        if is_listed || matches!(self.choice, Choice::Gguf(_)) || ChatTemplate::load_with(&self.folder, load)?.exists()
        {
            return Ok(());
        }
        let remedy = format!("try again with the Hub, or give the folder {}", self.folder.display());
        Err(Error::Hub(format!(
            "the cache has no chat template for it, and cannot tell whether the Hub does; {remedy}"
        )))
    }

    pub fn fetch_headers(&self) -> Result<Headers> {
        if let Choice::Checkpoint = self.choice {
            self.fetch_file(CONFIG)?;
            self.record()?;
        }
        // An index without its shards would pass for a damaged model.
        if self.has_weights() || (matches!(self.choice, Choice::Checkpoint) && !source::has_tensors(&self.folder)?) {
            return Ok(Headers::in_cache(self.model_in(&self.folder)));
        }
        let header_folder = match self.choice {
            Choice::Checkpoint => self.header_folder(None, &[])?,
            Choice::Gguf(_) => self.header_folder(None, &self.describe_weights()?)?,
        };
        let path = self.model_in(header_folder.folder());
        Ok(header_folder.into_headers(path))
    }

    /// The file that lists a checkpoint's shards, if it has one. Its config must be in the cache by now.
    fn index(&self) -> Result<Option<String>> {
        let Choice::Checkpoint = self.choice else { return Ok(None) };
        Ok(weights_or_index(&self.names, &source::config(&self.folder)?)?.filter(|name| name.ends_with(".json")))
    }

    /// The files of weights. A checkpoint's config and index must be in the cache by now.
    fn weight_files(&self) -> Result<Vec<String>> {
        match &self.choice {
            Choice::Gguf(first) => Ok(choice::parts(first)),
            Choice::Checkpoint => match choose_shards(&self.folder, &self.names, &source::config(&self.folder)?)? {
                shards if !shards.is_empty() => Ok(Vec::from_iter(shards)),
                _ if self.client.offline => Err(not_cached(SINGLE_FILE)),
                _ => Err(Error::Hub("it has no weights in safetensors or GGUF files".to_owned())),
            },
        }
    }

    fn has_weights(&self) -> bool {
        self.weight_files().is_ok_and(|names| names.iter().all(|name| self.has(name)))
    }

    fn has(&self, name: &str) -> bool {
        self.folder.join(name).is_file()
    }

    fn model_in(&self, folder: &Path) -> PathBuf {
        match &self.choice {
            Choice::Checkpoint => folder.to_owned(),
            Choice::Gguf(first) => folder.join(first),
        }
    }

    fn describe_weights(&self) -> Result<Vec<RemoteFile>> {
        let names = self.weight_files()?;
        match names.iter().find(|name| !self.has(name)) {
            Some(missing) if self.client.offline => Err(not_cached(missing)),
            _ => names.iter().map(|name| self.describe(name)).collect(),
        }
    }

    fn check_headers(&self, weights: &[RemoteFile], load: &LoadOptions, options: &FetchOptions) -> Result<()> {
        let header_folder = self.header_folder(self.index()?.as_deref(), weights)?;
        let checked = check::model(&self.model_in(header_folder.folder()), load, options);
        checked.map_err(|error| header_folder.of_repository(&self.cache.repository, error))
    }

    fn header_folder(&self, index: Option<&str>, weights: &[RemoteFile]) -> Result<HeaderFolder> {
        let header_folder = HeaderFolder::new(&self.cache)?;
        if let Choice::Checkpoint = self.choice {
            let small = [CONFIG].into_iter().chain(index).chain(needed::text_files(&self.names));
            small.filter(|name| self.has(name)).try_for_each(|name| header_folder.copy(&self.folder, name))?;
        }
        for file in weights {
            header_folder.add_header(self.client, file).map_err(|error| of_file(&file.name, error))?;
        }
        Ok(header_folder)
    }

    fn fetch_file(&self, name: &str) -> Result<()> {
        if self.has(name) { Ok(()) } else { self.store(&self.describe(name)?) }
    }

    /// Removes a file from the snapshot unless it is what the Hub lists. Other programs cache files unchecked.
    fn forget_if_damaged(&self, name: &str) -> Result<()> {
        let (path, listed) = (self.folder.join(name), self.new_tree.as_ref().and_then(|tree| tree.get(name)));
        let Some(listed) = listed.filter(|_| self.has(name)) else { return Ok(()) };
        if is_intact(&path, listed.size, listed.etag()).map_err(|error| Error::file(&path, error))? {
            return Ok(());
        }
        self.client.notice(&format!("the cached {name} is not the Hub's, and is fetched again"));
        std::fs::remove_file(path).map_err(|error| self.cache.unwritable(&error))
    }

    fn describe(&self, name: &str) -> Result<RemoteFile> {
        if self.client.offline {
            return Err(not_cached(name));
        }
        if !self.names.contains(name) {
            return Err(Error::Hub(format!("it lacks its file {name}")));
        }
        self.client.describe(&self.cache.repository, &self.commit, name).map_err(|error| of_file(name, error))
    }

    fn store(&self, file: &RemoteFile) -> Result<()> {
        self.cache.store(&self.commit, file, self.client).map_err(|error| of_file(&file.name, error))
    }

    /// Takes over the cached files of the revision's previous commit, so that an update loses none that it did not
    /// change.
    fn link_unchanged(&self) -> Result<()> {
        let previous = self.cache.commit(self.revision).filter(|previous| *previous != self.commit);
        let (Some(previous), Some(tree)) = (previous, &self.new_tree) else { return Ok(()) };
        let blobs = entries(&self.cache.blobs());
        for name in files_within(&self.cache.snapshot(&previous)) {
            let etag = tree.get(&name).map(TreeEntry::etag).filter(|&etag| blobs.contains(etag));
            if let Some(etag) = etag.filter(|etag| self.cache.blobs().join(etag).is_file()) {
                self.cache.link(&self.commit, &name, etag)?;
            }
        }
        Ok(())
    }

    /// Makes the revision stand for this commit. Until now, a failure has left the one before it in use.
    fn record(&self) -> Result<()> {
        self.cache.set_commit(self.revision, &self.commit)
    }
}

fn not_cached(what: &str) -> Error {
    Error::Hub(format!("{what} is not in the cache, and HF_HUB_OFFLINE is set"))
}

fn of_file(name: &str, error: Error) -> Error {
    match error {
        Error::Hub(problem) => Error::Hub(format!("{name}: {problem}")),
        other => other,
    }
}
