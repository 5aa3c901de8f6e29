//! The ways to name a model on the Hub: `owner/name`, with a GGUF tag, with `hf.co/` before it, or as a URL.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::is_inner_path;
use crate::{Error, Result};

const HOSTS: [&str; 3] = ["hf.co", "huggingface.co", "www.huggingface.co"];

/// A repository on the Hub, perhaps at a revision, and perhaps one of its GGUF files.
///
/// ```
/// # use ferrofuse_lm::hub::ModelId;
/// let id: ModelId = "hf.co/owner/name:Q4_K_M".parse()?;
/// assert_eq!((id.repository(), id.tag()), ("owner/name", Some("Q4_K_M")));
/// let id: ModelId = "https://huggingface.co/owner/name/tree/v2".parse()?;
/// assert_eq!(id, "owner/name".parse::<ModelId>()?.with_revision("v2")?);
/// # Ok::<(), ferrofuse_lm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelId {
    pub(super) repository: String,
    pub(super) revision: Option<String>,
    pub(super) tag: Option<String>,
}

impl ModelId {
    /// The same model at a branch, tag or commit. Fails if its URL named another.
    pub fn with_revision(self, revision: &str) -> Result<ModelId> {
        if !is_inner_path(revision) {
            return Err(Error::Invalid(format!("{revision:?} is not the name of a branch, tag or commit")));
        }
        if let Some(own) = self.revision.as_ref().filter(|own| *own != revision) {
            return Err(Error::Invalid(format!("the URL names the revision {own}, not {revision}")));
        }
        Ok(ModelId { revision: Some(revision.to_owned()), ..self })
    }

    /// The repository, as `owner/name`.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The branch, tag or commit; by default `main`.
    pub fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// The end of the name of the GGUF file.
    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    /// Reads `owner/name[:TAG]`.
    fn from_name(text: &str) -> Option<ModelId> {
        let (repository, tag) = text.split_once(':').map_or((text, None), |(name, tag)| (name, Some(tag)));
        let is_valid = repository.split('/').count() <= 2 && repository.split('/').all(is_name) && tag != Some("");
        // Ollama's name for the default file.
        let tag = tag.filter(|tag| *tag != "latest").map(str::to_owned);
        is_valid.then(|| ModelId { repository: repository.to_owned(), revision: None, tag })
    }

    /// Reads what follows the host: `owner/name[:TAG]`, or `owner/name/{tree,blob,resolve}/REVISION[/FILE]`.
    fn from_url(url: &str, path: &str) -> Result<ModelId> {
        let invalid = |problem: &str| Error::Invalid(format!("{url} {problem}"));
        let no_model = || invalid("is not the address of a model, such as https://huggingface.co/owner/name");
        let path = path.split(['?', '#']).next().unwrap_or(path).trim_end_matches('/');
        if path.contains(':') {
            return ModelId::from_name(path).ok_or_else(no_model);
        }
        let parts: Vec<_> = path.split('/').map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
        let parts: Vec<&str> = parts.iter().map(|part| &**part).collect();
        let (repository, rest) = parts.split_at(parts.len().min(2));
        let mut id = ModelId::from_name(&repository.join("/")).ok_or_else(no_model)?;
        let (view, revision, file) = match rest {
            _ if matches!(repository, ["datasets" | "spaces", ..]) => return Err(no_model()),
            [] => return Ok(id),
            [view, "refs", kind, number, file @ ..] => (*view, format!("refs/{kind}/{number}"), file),
            [view, revision, file @ ..] => (*view, (*revision).to_owned(), file),
            _ => return Err(no_model()),
        };
        match (view, file) {
            ("blob" | "resolve", [.., name]) if name.ends_with(".gguf") => id.tag = Some(file.join("/")),
            ("tree", []) | ("blob" | "resolve", [_]) => {}
            ("tree" | "blob" | "resolve", _) => {
                return Err(invalid("lies in a folder of its repository; give the repository, or a GGUF file"));
            }
            _ => return Err(no_model()),
        }
        id.with_revision(&revision)
    }
}

impl FromStr for ModelId {
    type Err = Error;

    fn from_str(text: &str) -> Result<ModelId> {
        let address = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
        match address.split_once('/') {
            Some((host, path)) if HOSTS.contains(&host.to_lowercase().as_str()) => ModelId::from_url(text, path),
            _ if text.contains("://") => {
                Err(Error::Invalid(format!("{text} is an address outside the Hub; for a mirror, set HF_ENDPOINT")))
            }
            _ => ModelId::from_name(text)
                .ok_or_else(|| Error::Invalid(format!("{text} is not a Hub id such as owner/name"))),
        }
    }
}

/// The repository and the tag, without the revision.
impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}

/// Whether this can be the name of an owner or a repository. The cache joins the two with `--`.
fn is_name(name: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !name.is_empty() && !name.starts_with('.') && !name.contains("--") && name.chars().all(is_plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_urls_name_a_repository_a_revision_and_a_file() {
        for (text, repository, revision, tag) in [
            ("gpt2", "gpt2", "main", None),
            ("o/n:Q4_K_M", "o/n", "main", Some("Q4_K_M")),
            ("hf.co/o/n:latest", "o/n", "main", None),
            ("HF.co/o/n:big/n-Q8_0.gguf", "o/n", "main", Some("big/n-Q8_0.gguf")),
            ("huggingface.co/o/n/", "o/n", "main", None),
            ("https://huggingface.co/o/n?library=transformers#usage", "o/n", "main", None),
            ("https://huggingface.co/o/n/tree/refs%2Fpr%2F3", "o/n", "refs/pr/3", None),
            ("https://hf.co/o/n/blob/refs/pr/3/config.json", "o/n", "refs/pr/3", None),
            ("https://hf.co/o/n/resolve/v1/big/a%20b.gguf?download=true", "o/n", "v1", Some("big/a b.gguf")),
        ] {
            let id: ModelId = text.parse().unwrap();
            assert_eq!((id.repository(), id.revision(), id.tag()), (repository, revision, tag), "{text}");
        }
    }

    #[test]
    fn what_names_no_model_is_refused() {
        let texts = "a/b/c ../n /o/n o/n: o--n o/ https://example.org/o/n https://hf.co.example.org/o/n hf.co/ \
            hf.co/datasets/n hf.co/datasets/o/n hf.co/o/n/discussions/3 hf.co/o/n/tree/main/folder hf.co/o/n/tree/%2E%2E";
        for text in texts.split(' ') {
            assert!(text.parse::<ModelId>().is_err(), "{text}");
        }
        let id: ModelId = "o/n".parse().unwrap();
        for revision in ["", "../main", "/main", "C:main", "a\\b"] {
            assert!(id.clone().with_revision(revision).is_err(), "{revision}");
        }
        assert!(id.with_revision("v1").unwrap().with_revision("v2").is_err());
    }
}
