//! Lists and removes the models in the cache, whichever program put them there.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::cache::{INCOMPLETE, RepoCache, entries, files_within};
use super::choice::{self, Choice, Names};
use super::{FetchOptions, Hub, ModelId, check};
use crate::checkpoint::files::is_mmproj_name;
use crate::{Error, LoadOptions, Result};

/// A checkpoint or a GGUF file in the cache, or the unfinished downloads of a repository.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedModel {
    /// What fetches or removes it. The revision is a branch or tag, or the commit if none stands for that.
    pub id: ModelId,
    /// The size of its files. Revisions share the files that they have in common.
    pub bytes: u64,
    /// Its folder or GGUF file; `None` for unfinished downloads.
    pub path: Option<PathBuf>,
}

impl CachedModel {
    /// Fails with the reason if the model could not be loaded with these options. It reads no weights.
    pub fn check(&self, load: &LoadOptions) -> Result<()> {
        let path = self.path.as_ref().ok_or_else(|| Error::Hub("a download is unfinished".to_owned()))?;
        check::model(path, load, &FetchOptions::default())
    }
}

/// The disk space that removing a model freed.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Removed {
    /// The bytes that were deleted.
    pub freed_bytes: u64,
    /// The bytes that stay in the store that Python's client shares between repositories, for `hf cache prune`.
    pub shared_bytes: u64,
}

impl Hub {
    /// The models in the cache, in the order of their repositories. It uses no network.
    pub fn list(&self) -> Vec<CachedModel> {
        let folders = entries(self.cache.path());
        let repositories =
            folders.iter().filter_map(|folder| Some(folder.strip_prefix("models--")?.replace("--", "/")));
        repositories.flat_map(|repository| RepoCache::new(&self.cache, &repository).models()).collect()
    }

    /// Deletes a repository from the cache, or only the revision or the GGUF file that the id names.
    pub fn remove(&self, id: &ModelId) -> Result<Removed> {
        let cache = RepoCache::new(&self.cache, id.repository());
        let (before, shared_before) = (own_bytes(&cache.folder), cache.shared_bytes());
        let removed = match (&id.revision, id.tag()) {
            (None, None) => fs::remove_dir_all(&cache.folder),
            _ => cache.remove_part(id),
        };
        removed.map_err(|error| match (error.kind(), &id.revision) {
            (io::ErrorKind::NotFound, None) => Error::Hub(format!("{id} is not in the cache")),
            (io::ErrorKind::NotFound, Some(revision)) => Error::Hub(format!("{id} is not in the cache at {revision}")),
            _ => Error::file(&cache.folder, error),
        })?;
        Ok(Removed {
            freed_bytes: before.saturating_sub(own_bytes(&cache.folder)),
            shared_bytes: shared_before.saturating_sub(cache.shared_bytes()),
        })
    }
}

impl RepoCache {
    fn models(&self) -> Vec<CachedModel> {
        let id = |revision, tag| ModelId { repository: self.repository.clone(), revision, tag };
        let mut models = Vec::new();
        for commit in self.commits() {
            let snapshot = self.snapshot(&commit);
            let revision = self.revisions(&commit).into_iter().min_by_key(|name| name != "main");
            let revision = Some(revision.unwrap_or(commit.clone()));
            let (mut files, all_gguf) = (files_within(&snapshot), choice::gguf_files(&self.known_names(&commit)));
            let mut ggufs = Vec::new();
            for first in choice::gguf_files(&files) {
                let mut parts = choice::parts(&first);
                parts.extend(choice::mmproj_file(&files, &first).cloned());
                files.retain(|name| !parts.contains(name));
                let id = id(revision.clone(), Some(choice::tag_of(&all_gguf, &first)));
                ggufs.push(CachedModel { id, bytes: bytes(&snapshot, &parts), path: Some(snapshot.join(first)) });
            }
            if files.contains(choice::CONFIG) || (ggufs.is_empty() && !files.is_empty()) {
                models.push(CachedModel {
                    id: id(revision, None),
                    bytes: bytes(&snapshot, &files),
                    path: Some(snapshot),
                });
            }
            models.extend(ggufs);
        }
        let unfinished = bytes(&self.blobs(), entries(&self.blobs()).iter().filter(|name| name.ends_with(INCOMPLETE)));
        models.extend((unfinished > 0).then(|| CachedModel { id: id(None, None), bytes: unfinished, path: None }));
        models
    }

    /// The files of a commit that are here or on the Hub, so that a tag means the same file as in a fetch.
    fn known_names(&self, commit: &str) -> Names {
        let listed = self.tree(commit).unwrap_or_default().into_keys();
        listed.chain(files_within(&self.snapshot(commit))).collect()
    }

    /// Removes a revision, or a GGUF file from one revision or from all, and the blobs that only they used.
    fn remove_part(&self, id: &ModelId) -> io::Result<()> {
        let mut commits = self.commits();
        commits.retain(|commit| id.revision.is_none() || self.commit(id.revision()).as_ref() == Some(commit));
        let (used_before, mut found) = (self.used_blobs(), false);
        for commit in commits {
            let snapshot = self.snapshot(&commit);
            let mut files = files_within(&snapshot);
            if id.tag.is_some() {
                let Ok(Choice::Gguf(first)) = choice::choose(&self.known_names(&commit), id.tag()) else { continue };
                // The models of a repository share their vision tower, which goes with the last of them.
                let (parts, is_last) = (choice::parts(&first), choice::gguf_files(&files).iter().eq([&first]));
                files.retain(|name| parts.contains(name) || (is_last && is_mmproj_name(name)));
            }
            found |= !files.is_empty();
            files.iter().try_for_each(|name| fs::remove_file(snapshot.join(name)))?;
            if files_within(&snapshot).is_empty() {
                self.remove_commit(&commit)?;
            }
        }
        if !found {
            return Err(io::ErrorKind::NotFound.into());
        }
        used_before.difference(&self.used_blobs()).try_for_each(|blob| fs::remove_file(self.blobs().join(blob)))?;
        if self.commits().is_empty() && entries(&self.blobs()).is_empty() {
            fs::remove_dir_all(&self.folder)?;
        }
        Ok(())
    }

    fn remove_commit(&self, commit: &str) -> io::Result<()> {
        self.revisions(commit).iter().try_for_each(|name| fs::remove_file(self.folder.join("refs").join(name)))?;
        _ = fs::remove_file(self.tree_path(commit));
        fs::remove_dir_all(self.snapshot(commit))
    }

    /// The blobs that some snapshot links to.
    fn used_blobs(&self) -> Names {
        let (snapshots, blobs) = (self.folder.join("snapshots"), entries(&self.blobs()));
        let blob = |name: &String| Some(snapshots.join(name).read_link().ok()?.file_name()?.to_str()?.to_owned());
        files_within(&snapshots).iter().filter_map(blob).filter(|blob| blobs.contains(blob)).collect()
    }

    /// The size of the blobs that are links into the shared store.
    fn shared_bytes(&self) -> u64 {
        let blobs = self.blobs();
        bytes(&blobs, entries(&blobs).iter().filter(|name| blobs.join(name).is_symlink()))
    }
}

/// The size of some files in a folder, or of what they link to.
fn bytes<'a>(folder: &Path, names: impl IntoIterator<Item = &'a String>) -> u64 {
    names.into_iter().filter_map(|name| folder.join(name).metadata().ok()).map(|file| file.len()).sum()
}

/// The size of the files in a folder and below it, without what links lead to.
fn own_bytes(folder: &Path) -> u64 {
    bytes(folder, files_within(folder).iter().filter(|name| !folder.join(name).is_symlink()))
}
