//! What the Hub says of a repository: the commit of a revision, the files of a commit, and a file's size and hash.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use ureq::http::Method;

use super::client::{Client, Response, header, join};
use super::{is_commit, is_inner_path};
use crate::{Error, Result};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATHS: &AsciiSet = &RESERVED.remove(b'/');
/// A page has 1,000 files, and the Hub allows a repository 100,000.
const MAX_PAGES: usize = 200;

/// The files of a commit, by name.
pub(super) type Tree = BTreeMap<String, TreeEntry>;

/// A file of a commit, with the fields that Python's client saves.
#[derive(Deserialize, Serialize)]
pub(super) struct TreeEntry {
    pub size: u64,
    blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_size: Option<u64>,
}

impl TreeEntry {
    pub fn etag(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }
}

/// A file on the Hub.
pub(super) struct RemoteFile {
    pub name: String,
    pub url: String,
    pub size: u64,
    /// The file's SHA-256 if it is large, and else its Git hash.
    pub etag: String,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Listed {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl Client {
    /// The commit that a branch, a tag or the start of a hash stands for.
    pub fn commit(&self, repository: &str, revision: &str) -> Result<String> {
        let revision = utf8_percent_encode(revision, RESERVED);
        let url = format!("{}/api/models/{repository}/revision/{revision}", self.endpoint);
        let Revision { sha } = self.json(self.send(&Method::GET, &url, None)?, "commit")?;
        if is_commit(&sha) { Ok(sha) } else { Err(self.invalid("commit")) }
    }

    pub fn tree(&self, repository: &str, commit: &str) -> Result<Tree> {
        let mut url = format!("{}/api/models/{repository}/tree/{commit}?recursive=true", self.endpoint);
        let mut tree = Tree::new();
        for _ in 0..MAX_PAGES {
            let response = self.send(&Method::GET, &url, None)?;
            let next = next_page(&response).map(|next| join(&url, next));
            let page: Vec<Listed> = self.json(response, "list of files")?;
            for Listed { path, oid, size, lfs, .. } in page.into_iter().filter(|listed| listed.r#type == "file") {
                let (lfs_sha256, lfs_size) = lfs.map(|lfs| (lfs.oid, size)).unzip();
                tree.insert(path, TreeEntry { size, blob_id: oid, lfs_sha256, lfs_size });
            }
            let Some(next) = next else { return Ok(tree) };
            url = next;
        }
        Err(self.invalid("list of files"))
    }

    pub fn describe(&self, repository: &str, commit: &str, name: &str) -> Result<RemoteFile> {
        let path = utf8_percent_encode(name, RESERVED_IN_PATHS);
        let url = format!("{}/{repository}/resolve/{commit}/{path}", self.endpoint);
        let response = self.send(&Method::HEAD, &url, None)?;
        let field = |linked, own| header(&response, linked).or(header(&response, own));
        let size = field("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let etag = field("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| is_inner_path(etag) && !etag.contains('/'));
        let (size, etag) = size.zip(etag).ok_or_else(|| self.invalid("size and hash"))?;
        Ok(RemoteFile { name: name.to_owned(), url, size, etag: etag.to_owned() })
    }

    fn json<T: DeserializeOwned>(&self, response: Response, what: &str) -> Result<T> {
        let body = response.into_body().read_to_vec();
        let body = body.map_err(|error| Error::Hub(format!("the {what} did not arrive: {error}")))?;
        serde_json::from_slice(&body).map_err(|_| self.invalid(what))
    }

    fn invalid(&self, what: &str) -> Error {
        Error::Hub(format!("{} gave no valid {what}; is it a Hub?", self.endpoint))
    }
}

/// The URL in `link: <URL>; rel="next"`.
fn next_page(response: &Response) -> Option<&str> {
    let next = header(response, "link")?.split('<').find(|link| link.contains("rel=\"next\""))?;
    next.split('>').next()
}
