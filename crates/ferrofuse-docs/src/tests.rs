//! Checks the pages against the repository's files and against the library.

use std::fs;
use std::path::{Path, PathBuf};

use ferrofuse::{DType, promote_types};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

/// The files with an extension in a folder and its subfolders.
fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(&path, extension));
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push(path);
        }
    }
    found
}

fn pages() -> Vec<PathBuf> {
    let outside_docs = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md", "scripts/README.md"];
    let mut pages = files(&root().join("docs"), "md");
    pages.extend(outside_docs.map(|page| root().join(page)));
    pages
}

/// The lines of a page that are outside fenced code blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    let mut is_code = false;
    page.lines().filter(move |line| {
        is_code ^= line.starts_with("```");
        !is_code
    })
}

/// The targets of a page's inline links and images.
fn link_targets(page: &str) -> impl Iterator<Item = &str> {
    let after_openings = prose(page).flat_map(|line| line.split("](").skip(1));
    after_openings.filter_map(|rest| rest.split_once(')')).map(|(target, _)| target)
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &str) -> impl Iterator<Item = String> {
    prose(page).filter(|line| line.starts_with('#')).map(|heading| {
        let mut anchor = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        anchor.retain(|character| character.is_alphanumeric() || matches!(character, '-' | '_'));
        anchor
    })
}

#[test]
fn relative_links_and_their_anchors_resolve() {
    let mut broken = Vec::new();
    for page in pages() {
        for target in link_targets(&read(&page)).filter(|target| !target.contains("://")) {
            let (path, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if path.is_empty() { page.clone() } else { page.parent().unwrap().join(path) };
            if !file.exists() || !(anchor.is_empty() || anchors(&read(&file)).any(|own| own == anchor)) {
                broken.push(format!("{}: {target}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links: {broken:#?}");
}

#[test]
fn every_page_with_rust_is_a_doctest() {
    for page in pages().into_iter().filter(|page| read(page).contains("```rust")) {
        let is_listed = crate::PAGES_WITH_DOCTESTS.iter().any(|listed| root().join(listed) == page);
        assert!(is_listed, "add {} to `pages!` in lib.rs", page.display());
    }
}

#[test]
fn every_variable_that_the_crates_read_is_documented() {
    let documented = read("docs/environment.md") + &read("docs/internals/testing.md");
    let sources = fs::read_dir(root().join("crates")).unwrap().map(|entry| entry.unwrap().path().join("src"));
    for file in sources.filter(|folder| folder.is_dir()).flat_map(|folder| files(&folder, "rs")) {
        for rest in read(&file).split("\"FERROFUSE_").skip(1) {
            let name: String =
                rest.chars().take_while(|&letter| letter.is_ascii_uppercase() || letter == '_').collect();
            let is_documented = name.is_empty() || documented.contains(&format!("`FERROFUSE_{name}`"));
            assert!(is_documented, "{} reads FERROFUSE_{name}; add it to docs/environment.md", file.display());
        }
    }
}

#[test]
fn the_table_of_type_promotion_is_right() {
    let page = read("docs/arrays.md");
    for &a in DType::ALL {
        let row: Vec<&str> = DType::ALL.iter().map(|&b| promote_types(a, b).name()).collect();
        assert!(page.contains(&format!("| **{a}** | {} |", row.join(" | "))), "the row of {a} is {row:?}");
    }
}
