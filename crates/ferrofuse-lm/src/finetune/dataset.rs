//! A data file as tokens, with every example checked.

use std::path::Path;

use serde_json::Value;

use super::examples::{self, Encoder, Example};
use super::records::{self, Record};
use crate::{Error, Model, Result};

const DEFAULT_MAX_LENGTH: usize = 2048;

/// What the examples of a data file must keep to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DataOptions {
    /// The most tokens of an example; by default 2048, or the model's context if that is less.
    pub max_length: usize,
    /// Leaves longer examples out. Without this they are an error. None is ever cut.
    pub skip_long: bool,
    vocabulary: usize,
}

impl DataOptions {
    /// The defaults for a model.
    pub fn new(model: &Model) -> DataOptions {
        let max_length = model.context().min(DEFAULT_MAX_LENGTH);
        DataOptions { max_length, skip_long: false, vocabulary: model.vocabulary() }
    }
}

/// Examples to train on.
pub struct Dataset {
    pub(super) examples: Vec<Example>,
    skipped: Vec<usize>,
}

impl Dataset {
    /// Reads JSON lines or a JSON array, with the tokenizer and the chat template of the checkpoint at `model`.
    ///
    /// A record has `messages`, `prompt` and `completion`, `text`, or `input_ids`. An error names its line.
    pub fn load(path: impl AsRef<Path>, model: impl AsRef<Path>, options: &DataOptions) -> Result<Dataset> {
        let (path, records) = (path.as_ref(), records::read(path.as_ref())?);
        let has_ids = |record: &Value| !record["input_ids"].is_null();
        let needs_encoder = !records.iter().all(|record| has_ids(&record.value));
        let encoder = needs_encoder.then(|| Encoder::load(model.as_ref())).transpose()?;

        let (mut data, mut too_long) = (Dataset { examples: Vec::new(), skipped: Vec::new() }, Vec::new());
        for Record { line, value } in records {
            let examples = match &encoder {
                Some(encoder) if !has_ids(&value) => encoder.examples(&value),
                _ => examples::from_ids(&value),
            };
            let examples = examples.and_then(|examples| checked(examples, options.vocabulary));
            let examples = examples.map_err(|error| records::on_line(path, line, &error.to_string()))?;
            let length = examples.iter().map(|example| example.tokens.len()).max().unwrap_or(0);
            if length > options.max_length {
                too_long.push((line, length));
                continue;
            }
            data.examples.extend(examples);
        }
        if !too_long.is_empty() && (!options.skip_long || data.examples.is_empty()) {
            return Err(length_error(path, &too_long, options.max_length));
        }
        if data.examples.is_empty() {
            return Err(Error::file(path, "the file holds no examples"));
        }
        data.skipped = too_long.into_iter().map(|(line, _)| line).collect();
        Ok(data)
    }

    /// The lines that were left out for their length.
    pub fn skipped(&self) -> &[usize] {
        &self.skipped
    }

    /// Each example's tokens, and whether each counts in the loss.
    pub fn examples(&self) -> impl ExactSizeIterator<Item = (&[u32], Vec<bool>)> {
        self.examples.iter().map(|Example { tokens, learnt }| {
            (&tokens[..], (0..tokens.len()).map(|at| learnt.iter().any(|range| range.contains(&at))).collect())
        })
    }

    /// Tells one set of examples from another, by their tokens and which of those are learnt.
    pub(super) fn digest(&self) -> u64 {
        let numbers = self.examples.iter().flat_map(|Example { tokens, learnt }| {
            let bounds = learnt.iter().flat_map(|range| [range.start, range.end]);
            let layout = [tokens.len(), learnt.len()].into_iter().chain(bounds);
            layout.map(|number| number as u32).chain(tokens.iter().copied())
        });
        super::digest(numbers.flat_map(u32::to_le_bytes))
    }
}

fn checked(examples: Vec<Example>, vocabulary: usize) -> Result<Vec<Example>> {
    let mut tokens = examples.iter().flat_map(|example| &example.tokens);
    if let Some(token) = tokens.find(|&&token| token as usize >= vocabulary) {
        return Err(Error::Invalid(format!("the token {token} is outside the model's vocabulary of {vocabulary}")));
    }
    if examples.iter().any(|example| example.weight() == 0) {
        return Err(Error::Invalid("there is no token to learn".to_owned()));
    }
    Ok(examples)
}

/// `too_long` holds lines and their lengths.
fn length_error(path: &Path, too_long: &[(usize, usize)], limit: usize) -> Error {
    let ((line, length), count) = (too_long[0], too_long.len());
    let longest = too_long.iter().map(|&(_, length)| length).max().unwrap_or(length);
    let problem = format!(
        "its {length} tokens are more than the limit of {limit} (examples over it: {count}); \
         raise --max-length to {longest}, or leave them out with --skip-long"
    );
    records::on_line(path, line, &problem)
}
