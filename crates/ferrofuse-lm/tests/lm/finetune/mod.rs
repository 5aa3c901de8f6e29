//! Data files, and training on them.

mod formats;
mod replies;
mod rows;
mod training;

use std::fs;
use std::path::Path;

use ferrofuse_lm::finetune::{DataOptions, Dataset};
use ferrofuse_lm::{Model, Result, Tokenizer};
use tempfile::TempDir;

use crate::fixtures::{copy, folder, in_f32};

/// A template that shows all that it is given.
const PLAIN: &str = "{{ tools | tojson if tools }}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}\
    {{ m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls }}</s>{% endfor %}\
    {{ '<turn>assistant:' if add_generation_prompt }}";

/// The chat model with a template, or for an empty one without any.
fn base(template: &str) -> TempDir {
    let base = copy("chat");
    fs::write(base.path().join("chat_template.jinja"), template).unwrap();
    if template.is_empty() {
        fs::remove_file(base.path().join("chat_template.jinja")).unwrap();
    }
    base
}

fn load_as(base: &Path, name: &str, bytes: impl AsRef<[u8]>, set: impl FnOnce(&mut DataOptions)) -> Result<Dataset> {
    let (scratch, mut options) = (TempDir::new().unwrap(), DataOptions::new(&Model::load(base, &in_f32())?));
    fs::write(scratch.path().join(name), bytes).unwrap();
    set(&mut options);
    Dataset::load(scratch.path().join(name), base, &options)
}

fn load_for(base: &Path, bytes: impl AsRef<[u8]>) -> Result<Dataset> {
    load_as(base, "data", bytes, |_| {})
}

fn load(bytes: impl AsRef<[u8]>) -> Result<Dataset> {
    load_for(&folder("chat"), bytes)
}

/// The text of each example, with `«` and `»` around what is learnt.
fn marked(base: &Path, data: &Dataset) -> Vec<String> {
    let tokenizer = Tokenizer::load(base).unwrap();
    let text = |(tokens, mask): (&[u32], Vec<bool>)| {
        let pairs: Vec<(u32, bool)> = tokens.iter().copied().zip(mask).collect();
        let part = |run: &[(u32, bool)]| {
            let text =
                String::from_utf8(run.iter().flat_map(|&(token, _)| tokenizer.token_bytes(token)).collect()).unwrap();
            if run[0].1 { format!("«{text}»") } else { text }
        };
        pairs.chunk_by(|a, b| a.1 == b.1).map(part).collect()
    };
    data.examples().map(text).collect()
}

/// The marked examples of a file, for a model with some template.
fn examples(template: &str, name: &str, bytes: impl AsRef<[u8]>, columns: &str) -> Result<Vec<String>> {
    let (base, columns) = (base(template), (!columns.is_empty()).then(|| columns.parse()).transpose()?);
    let data = load_as(base.path(), name, bytes, |options| options.columns = columns.unwrap_or_default())?;
    Ok(marked(base.path(), &data))
}

/// What [`PLAIN`] makes of a question and its answer.
fn pair(prompt: &str, completion: &str) -> String {
    format!("<turn>user:{prompt}</s><turn>assistant:«{completion}</s>»")
}
