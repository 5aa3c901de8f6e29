//! A data file as tokens, with every example checked.

use std::path::{Path, PathBuf};

use super::adapter_files::AdapterFiles;
use super::encoder::Encoder;
use super::examples::Example;
use super::formats::{DataFile, Record};
use super::rows::{Row, RowReader};
use super::{Columns, invalid};
use crate::{Error, LoadOptions, Model, Result};

const DEFAULT_MAX_LENGTH: usize = 2048;

/// How a data file is read, and the limit on its examples.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DataOptions {
    /// The most tokens of an example; by default 2048, or the model's context if that is less.
    pub max_length: usize,
    /// Leaves longer rows out. Without this they are an error. None is ever cut.
    pub skip_long: bool,
    /// The fields to learn from and those to ignore; by default their usual names tell.
    pub columns: Columns,
    vocabulary: usize,
    /// Where the model's tokenizer and chat template come from, if not from its checkpoint.
    load: LoadOptions,
}

impl DataOptions {
    /// The defaults for a model.
    pub fn new(model: &Model) -> DataOptions {
        DataOptions {
            max_length: model.context().min(DEFAULT_MAX_LENGTH),
            skip_long: false,
            columns: Columns::default(),
            vocabulary: model.vocabulary(),
            load: model.options.clone(),
        }
    }

    /// Sets [`max_length`](field@DataOptions::max_length).
    #[must_use]
    pub fn max_length(self, max_length: usize) -> DataOptions {
        DataOptions { max_length, ..self }
    }

    /// Sets [`skip_long`](field@DataOptions::skip_long).
    #[must_use]
    pub fn skip_long(self, skip_long: bool) -> DataOptions {
        DataOptions { skip_long, ..self }
    }

    /// Sets [`columns`](field@DataOptions::columns).
    #[must_use]
    pub fn columns(self, columns: Columns) -> DataOptions {
        DataOptions { columns, ..self }
    }
}

/// Examples to train on.
pub struct Dataset {
    pub(super) examples: Vec<Example>,
    pub(super) origin: Origin,
    /// The files to save with the adapter, so that it is prompted and stopped as it was trained.
    pub(super) adapter_files: AdapterFiles,
    skipped: Vec<usize>,
    ignored: Vec<String>,
    preview: String,
}

/// What a [`Dataset`] was loaded from.
#[derive(Clone)]
pub(super) struct Origin {
    pub data: PathBuf,
    pub model: PathBuf,
    pub options: DataOptions,
}

impl Dataset {
    /// Reads a file of examples, with the tokenizer and the chat template of the checkpoint at `model`.
    ///
    /// Its extension tells CSV, TSV, Parquet and plain text from JSON. A row holds a conversation, a prompt and its
    /// completion, a text, or token ids. An error names its line.
    pub fn load(path: impl AsRef<Path>, model: impl AsRef<Path>, options: &DataOptions) -> Result<Dataset> {
        Dataset::read(path.as_ref(), model.as_ref(), options)
    }

    fn read(path: &Path, model: &Path, options: &DataOptions) -> Result<Dataset> {
        let origin = Origin { data: path.to_owned(), model: model.to_owned(), options: options.clone() };
        let mut loader = Loader { origin, encoder: None, examples: Vec::new(), too_long: Vec::new() };
        let mut rows = RowReader::new(&options.columns);
        match DataFile::open(path, &options.columns)? {
            DataFile::Rows { unit, records } => loader.add_rows(unit, records, &mut rows)?,
            DataFile::Document(text) if text.trim().is_empty() => {}
            DataFile::Document(text) => {
                let examples = loader.encoder()?.document(text.trim_end());
                loader.examples =
                    examples.and_then(|all| checked(all, options)).map_err(|error| error.in_file(path))?;
            }
        }
        let Loader { origin, encoder, examples, too_long } = loader;
        let first = examples.first().ok_or_else(|| Error::file(path, "the file holds no examples"))?;
        let is_used = |token: &u32| examples.iter().any(|example| example.tokens.contains(token));
        let new_end_token = encoder.as_ref().and_then(|encoder| encoder.new_end_token).filter(is_used);
        Ok(Dataset {
            ignored: rows.finish().map_err(|error| error.in_file(path))?,
            skipped: too_long.iter().map(|row| row.number).collect(),
            preview: first.preview(encoder.as_ref().map(|encoder| &encoder.tokenizer)),
            adapter_files: AdapterFiles::new(model, &options.load, new_end_token)?,
            examples,
            origin,
        })
    }

    /// The lines that were left out for their length. Of a Parquet file, the rows.
    pub fn skipped(&self) -> &[usize] {
        &self.skipped
    }

    /// The names of the fields that were not used: ids and other metadata, and those that the options ignore.
    pub fn ignored(&self) -> &[String] {
        &self.ignored
    }

    /// The first example as the model gets it, with `⟦` and `⟧` around what is learnt. Long parts lose their middle.
    pub fn preview(&self) -> &str {
        &self.preview
    }

    /// Each example's tokens and its loss mask.
    pub fn examples(&self) -> impl ExactSizeIterator<Item = (&[u32], Vec<bool>)> {
        self.examples.iter().map(|example| (&example.tokens[..], example.mask()))
    }
}

/// A row that is over the length limit.
struct LongRow {
    number: usize,
    tokens: usize,
    /// Whether those are all of its tokens. Counting stops early in a row that is far too long.
    is_whole: bool,
}

struct Loader {
    origin: Origin,
    /// Loaded for the first row that needs it, since token ids do not.
    encoder: Option<Encoder>,
    examples: Vec<Example>,
    too_long: Vec<LongRow>,
}

impl Loader {
    fn add_rows(&mut self, unit: &str, records: impl Iterator<Item = Record>, rows: &mut RowReader) -> Result<()> {
        let Origin { data: path, options, .. } = self.origin.clone();
        let in_row = |number: usize, error: Error| Error::file(&path, format!("{unit} {number}: {error}"));
        for (number, record) in records {
            let row = record.and_then(|record| rows.read(record)).map_err(|error| in_row(number, error))?;
            let examples = match row {
                None => continue,
                Some(Row::Ids(tokens)) => Ok(vec![Example::learnt_from(0, tokens)]),
                Some(Row::Text(text)) => self.encoder()?.text(&text).map(|example| vec![example]),
                Some(Row::Pair(prompt, completion)) => self.encoder()?.pair(prompt, completion),
                Some(Row::Chat(conversation, replies)) => self.encoder()?.conversation(&conversation, &replies),
            };
            match examples.and_then(|examples| checked(examples, &options)) {
                Ok(examples) => match examples.iter().map(|example| example.tokens.len()).max() {
                    Some(tokens) if tokens > options.max_length => {
                        self.too_long.push(LongRow { number, tokens, is_whole: true });
                    }
                    _ => self.examples.extend(examples),
                },
                Err(Error::ContextFull { tokens, .. }) => {
                    self.too_long.push(LongRow { number, tokens, is_whole: false })
                }
                Err(error) => return Err(in_row(number, error)),
            }
        }
        match self.too_long.first() {
            Some(first) if !options.skip_long || self.examples.is_empty() => {
                Err(in_row(first.number, length_error(&self.too_long, options.max_length)))
            }
            _ => Ok(()),
        }
    }

    fn encoder(&mut self) -> Result<&Encoder> {
        let Origin { model, options, .. } = &self.origin;
        let encoder =
            self.encoder.take().map_or_else(|| Encoder::load(model, &options.load, options.max_length), Ok)?;
        Ok(self.encoder.insert(encoder))
    }
}

fn checked(examples: Vec<Example>, options: &DataOptions) -> Result<Vec<Example>> {
    let mut tokens = examples.iter().flat_map(|example| &example.tokens);
    let vocabulary = options.vocabulary;
    if let Some(token) = tokens.find(|&&token| token as usize >= vocabulary) {
        return Err(invalid(format!("the token {token} is outside the model's vocabulary of {vocabulary}")));
    }
    if examples.iter().any(|example| example.target_count() == 0) {
        return Err(invalid("there is no token to learn"));
    }
    Ok(examples)
}

/// The error for the first of some rows.
fn length_error(too_long: &[LongRow], limit: usize) -> Error {
    let LongRow { tokens, is_whole, .. } = &too_long[0];
    let count = too_long.len();
    let longest = too_long.iter().map(|row| row.tokens).max().unwrap_or(*tokens);
    let first = if *is_whole { "" } else { "first " };
    invalid(format!(
        "its {first}{tokens} tokens are more than the limit of {limit} (examples over it: {count}); \
         raise --max-length to {longest} or more, or leave them out with --skip-long"
    ))
}
