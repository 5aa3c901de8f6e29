//! Which of a repository's files an id means: its checkpoint, or the GGUF file with a tag, as in `owner/name:Q4_K_M`.

use std::collections::BTreeSet;
use std::path::Path;

use ferrofuse::io::gguf_parts;

use crate::checkpoint::files::is_mmproj_name;
use crate::vision::mmproj;
use crate::{Error, Result};

pub(super) const CONFIG: &str = "config.json";
/// Without a tag, the first of these that a repository has is taken. llama.cpp and Ollama start with the same one.
const DEFAULT_TAGS: [&str; 5] = ["Q4_K_M", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0"];

/// The names of a repository's files.
pub(super) type Names = BTreeSet<String>;

pub(super) enum Choice {
    Checkpoint,
    /// A GGUF file, or the first part of a split one.
    Gguf(String),
}

pub(super) fn choose(names: &Names, tag: Option<&str>) -> Result<Choice> {
    let files = gguf_files(names);
    let has_weights = names.iter().any(|name| name.ends_with(".safetensors") && !name.contains('/'));
    if tag.is_none() && names.contains(CONFIG) && (has_weights || files.is_empty()) {
        return Ok(Choice::Checkpoint);
    }
    let found = match tag {
        Some(tag) => with_tag(&files, tag),
        None if files.len() == 1 => files.iter().collect(),
        None => {
            DEFAULT_TAGS.iter().map(|tag| with_tag(&files, tag)).find(|found| !found.is_empty()).unwrap_or_default()
        }
    };
    let tags = |among: Vec<&String>| among.iter().map(|file| tag_of(&files, file)).collect::<Vec<_>>().join(", ");
    Err(Error::Hub(match (&found[..], tag) {
        ([file], _) => return Ok(Choice::Gguf((*file).clone())),
        ([], Some(_)) if files.is_empty() => "it has no GGUF file".to_owned(),
        ([], None) if files.is_empty() && names.contains("adapter_config.json") => {
            "it is an adapter, not a model".to_owned()
        }
        ([], None) if files.is_empty() => format!("it has neither a {CONFIG} nor a GGUF file"),
        ([], Some(tag)) => format!("it has no GGUF file for {tag}; its tags are {}", tags(files.iter().collect())),
        (_, Some(tag)) => format!("{tag} fits several of its GGUF files; their tags are {}", tags(found)),
        (_, None) => format!("choose a GGUF file, as in owner/name:TAG; its tags are {}", tags(files.iter().collect())),
    }))
}

/// The GGUF files that may be models, each by its first part. A vision projector is none.
pub(super) fn gguf_files(names: &Names) -> Names {
    let files = names.iter().filter(|name| name.ends_with(".gguf") && !is_mmproj_name(name));
    files.map(|name| parts(name).swap_remove(0)).collect()
}

/// The vision tower for a GGUF file: the most precise `mmproj` in its folder, or else in the one above.
pub(super) fn mmproj_file<'a>(names: &'a Names, model: &str) -> Option<&'a String> {
    let in_folder = |folder: &Path| {
        let found = names.iter().filter(|name| is_mmproj_name(name) && Path::new(name).parent() == Some(folder));
        found.min_by_key(|name| mmproj::rank(name))
    };
    Path::new(model).ancestors().skip(1).take(2).find_map(in_folder)
}

pub(super) fn parts(name: &str) -> Vec<String> {
    gguf_parts(Path::new(name)).iter().map(|part| part.to_string_lossy().replace('\\', "/")).collect()
}

/// The shortest tag that picks one of the files.
pub(super) fn tag_of(files: &Names, file: &str) -> String {
    let stem = stem(file);
    let mut endings = stem.rmatch_indices(['-', '.', '/']).map(|(at, _)| &stem[at + 1..]).chain([stem]);
    endings.find(|tag| !tag.is_empty() && with_tag(files, tag) == [file]).unwrap_or(file).to_owned()
}

/// The files whose names end in a tag. If the others only add words to one, as `-UD-` does, it is that one alone.
fn with_tag<'a>(files: &'a Names, tag: &str) -> Vec<&'a String> {
    if let Some(file) = files.get(&parts(tag)[0]) {
        return vec![file];
    }
    let tag = stem(tag).to_lowercase();
    let has_tag = |file: &&String| {
        let stem = stem(file).to_lowercase();
        stem.strip_suffix(&tag).is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_', '/']))
    };
    let found: Vec<&String> = files.iter().filter(has_tag).collect();
    let words = |file: &str| stem(file).to_lowercase().split(['-', '.', '/']).map(str::to_owned).collect::<Names>();
    match found.iter().copied().min_by_key(|file| file.len()) {
        Some(plain) if found.iter().all(|other| words(plain).is_subset(&words(other))) => vec![plain],
        _ => found,
    }
}

/// A file's name without `.gguf` or `-00001-of-00002.gguf`.
fn stem(file: &str) -> &str {
    file.rsplit_once("-00001-of-").map_or(file.trim_end_matches(".gguf"), |(stem, _)| stem)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &str, tag: Option<&str>) -> String {
        match choose(&names.split(' ').map(str::to_owned).collect(), tag) {
            Ok(Choice::Checkpoint) => "the checkpoint".to_owned(),
            Ok(Choice::Gguf(file)) => file,
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn without_a_tag_a_sensible_file_is_taken_or_the_tags_are_listed() {
        for (names, expected) in [
            ("config.json model.safetensors m-Q4_K_M.gguf", "the checkpoint"),
            ("config.json m-F16.gguf m-Q8_0.gguf m-UD-Q4_K_M.gguf m-q4_k_m.gguf", "m-q4_k_m.gguf"),
            ("m.Q2_K.gguf m.Q8_0.gguf", "m.Q8_0.gguf"),
            ("m-F16.gguf mmproj-Q8_0.gguf", "m-F16.gguf"),
            ("F16/m-F16-00002-of-00002.gguf F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00001-of-00002.gguf"),
            ("m-BF16.gguf m-Q2_K.gguf m-UD-Q2_K.gguf", "its tags are BF16, Q2_K, UD-Q2_K"),
            ("m-1B-Q4_K_M.gguf m-70B-Q4_K_M.gguf", "its tags are 1B-Q4_K_M, 70B-Q4_K_M"),
            ("adapter_config.json", "an adapter, not a model"),
            ("README.md", "neither a config.json nor a GGUF file"),
        ] {
            assert!(chosen(names, None).ends_with(expected), "{names}: {}", chosen(names, None));
        }
    }

    #[test]
    fn a_tag_is_whole_words_at_the_end_of_one_name() {
        let names = "m-BF16.gguf m-Q4_K_M.gguf m-Q5_K_M.gguf big/m-Q8_0-00001-of-00002.gguf";
        for (tag, expected) in [
            ("bf16", "m-BF16.gguf"),
            ("F16", "its tags are Q8_0, BF16, Q4_K_M, Q5_K_M"),
            ("K_M", "their tags are Q4_K_M, Q5_K_M"),
            ("m-Q5_K_M.gguf", "m-Q5_K_M.gguf"),
            ("big/m-Q8_0-00002-of-00002.gguf", "big/m-Q8_0-00001-of-00002.gguf"),
        ] {
            assert!(chosen(names, Some(tag)).ends_with(expected), "{tag}: {}", chosen(names, Some(tag)));
        }
    }
}
