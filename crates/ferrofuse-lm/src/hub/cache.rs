//! One repository's part of the Hugging Face cache, in the layout that the Python tools read and write too.
//!
//! | path | holds |
//! | --- | --- |
//! | `refs/REVISION` | the commit of a branch or tag |
//! | `trees/COMMIT.json` | the files that the commit has on the Hub |
//! | `snapshots/COMMIT/NAME` | a link to `blobs/ETAG`, or the file itself where links cannot be made |
//! | `blobs/ETAG.incomplete` | the start of a download |

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{MAIN_SEPARATOR_STR, Path, PathBuf};

use hf_hub::{Cache, Repo, RepoType};
use serde::{Deserialize, Serialize};

use super::api::{RemoteFile, Tree};
use super::client::Client;
use super::download::is_intact;
use super::is_commit;
use crate::{Error, Result};

pub(super) const INCOMPLETE: &str = "incomplete";
const TREE_VERSION: u32 = 1;

pub(super) struct RepoCache {
    pub repository: String,
    pub folder: PathBuf,
    locks: PathBuf,
    cache: Cache,
}

#[derive(Deserialize, Serialize)]
struct SavedTree<T> {
    format_version: u32,
    files: T,
}

impl RepoCache {
    pub fn new(cache: &Cache, repository: &str) -> RepoCache {
        let name = Repo::model(repository.to_owned()).folder_name();
        let (folder, locks) = (cache.path().join(&name), cache.path().join(".locks").join(name));
        RepoCache { repository: repository.to_owned(), folder, locks, cache: cache.clone() }
    }

    /// The commit that a revision stands for, if that is known without the Hub.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).is_some_and(|known| known == commit) {
            return Ok(());
        }
        let repo = Repo::with_revision(self.repository.clone(), RepoType::Model, revision.to_owned());
        self.cache.repo(repo).create_ref(commit).map_err(|error| self.unwritable(&error))
    }

    /// The branches and tags that stand for a commit.
    pub fn revisions(&self, commit: &str) -> Vec<String> {
        let all = files_within(&self.folder.join("refs")).into_iter();
        all.filter(|revision| self.commit(revision).is_some_and(|own| own == commit)).collect()
    }

    pub fn commits(&self) -> Vec<String> {
        entries(&self.folder.join("snapshots")).into_iter().filter(|name| is_commit(name)).collect()
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache.model(self.repository.clone()).pointer_path(commit)
    }

    pub fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(commit).with_extension("json")
    }

    pub fn tree(&self, commit: &str) -> Option<Tree> {
        let saved: SavedTree<Tree> = serde_json::from_slice(&fs::read(self.tree_path(commit)).ok()?).ok()?;
        (saved.format_version == TREE_VERSION).then_some(saved.files)
    }

    /// Saves a commit's list of files. If that fails, as in a read-only cache, the Hub is asked again next time.
    pub fn save_tree(&self, commit: &str, files: &Tree) {
        let path = self.tree_path(commit);
        let saved = SavedTree { format_version: TREE_VERSION, files };
        _ = create_parent(&path).and_then(|()| fs::write(&path, serde_json::to_vec(&saved)?));
    }

    /// Downloads a file unless its blob is here and intact, and gives it its name only once it is whole.
    pub fn store(&self, commit: &str, file: &RemoteFile, client: &Client) -> Result<()> {
        let _lock = self.lock(file, client).map_err(|error| self.unwritable(&error))?;
        if self.snapshot(commit).join(&file.name).is_file() {
            return Ok(());
        }
        let blob = self.blobs().join(&file.etag);
        if !is_intact(&blob, file.size, &file.etag).unwrap_or(false) {
            let partial = blob.with_added_extension(INCOMPLETE);
            create_parent(&partial).map_err(|error| self.unwritable(&error))?;
            client.download(file, &partial)?;
            fs::rename(partial, &blob).map_err(|error| self.unwritable(&error))?;
        }
        self.link(commit, &file.name, &file.etag)
    }

    /// Gives a blob a name in a snapshot. Where no link can be made, or it cannot be followed, the blob is moved there.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        create_parent(&path).map_err(|error| self.unwritable(&error))?;
        if !path.is_file() {
            _ = fs::remove_file(&path);
            _ = symlink(&link_target(name, etag, MAIN_SEPARATOR_STR), &path);
        }
        if path.is_file() {
            return Ok(());
        }
        fs::rename(self.blobs().join(etag), &path).map_err(|error| self.unwritable(&error))
    }

    fn lock(&self, file: &RemoteFile, client: &Client) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let lock = File::create(self.locks.join(format!("{}.lock", file.etag)))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                client.notice(&format!("waiting for another program that is downloading {}", file.name));
                lock.lock()?;
            }
            outcome => outcome?,
        }
        Ok(lock)
    }

    pub fn unwritable(&self, error: &io::Error) -> Error {
        Error::Hub(format!("cannot write to {}: {error}; set HF_HOME to another folder", self.folder.display()))
    }
}

/// The names in a folder, in order.
pub(super) fn entries(folder: &Path) -> BTreeSet<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// The files and links in a folder and below it, with `/` between the parts of a name, as on the Hub. No link is
/// followed.
pub(super) fn files_within(folder: &Path) -> BTreeSet<String> {
    let mut files = BTreeSet::new();
    for name in entries(folder) {
        let path = folder.join(&name);
        if path.is_dir() && !path.is_symlink() {
            files.extend(files_within(&path).into_iter().map(|inner| format!("{name}/{inner}")));
        } else {
            files.insert(name);
        }
    }
    files
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// The relative path from a snapshot's file to its blob. Windows stores a target as it is given, and follows only
/// backslashes.
fn link_target(name: &str, etag: &str, separator: &str) -> String {
    let mut parts = vec![".."; name.split('/').count() + 1];
    parts.extend(["blobs", etag]);
    parts.join(separator)
}

fn symlink(target: &str, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, path);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are those of Python's `ntpath.relpath` and `posixpath.relpath`.
    #[test]
    fn links_hold_the_separator_of_their_system() {
        assert_eq!(link_target("config.json", "abc", "\\"), r"..\..\blobs\abc");
        assert_eq!(link_target("Q8_0/model.gguf", "abc", "\\"), r"..\..\..\blobs\abc");
        assert_eq!(link_target("Q8_0/model.gguf", "abc", "/"), "../../../blobs/abc");
    }

    #[test]
    fn a_blob_whose_link_cannot_be_followed_is_moved_into_its_place() {
        let root = tempfile::tempdir().unwrap();
        let cache = RepoCache::new(&Cache::new(root.path().to_owned()), "o/n");
        fs::create_dir_all(cache.blobs()).unwrap();
        fs::write(cache.blobs().join("abc"), "text").unwrap();
        // A snapshot one folder deeper than usual makes the relative link lead nowhere.
        cache.link("a/b", "config.json", "abc").unwrap();
        let path = cache.snapshot("a/b").join("config.json");
        assert!(!path.is_symlink());
        assert_eq!(fs::read_to_string(path).unwrap(), "text");
    }
}
