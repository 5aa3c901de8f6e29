//! What can go wrong in loading and running a model.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be loaded or run. Each message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing, unreadable or malformed.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A field of the model's configuration is missing or makes no sense.
    #[error("the model's config: `{field}` {problem}")]
    #[non_exhaustive]
    Config {
        /// The field's name.
        field: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A weight is missing, or is not what the configuration calls for.
    #[error("the tensor `{name}` {problem}")]
    #[non_exhaustive]
    Tensor {
        /// The tensor's name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// The model uses something that is not implemented.
    #[error("{0}")]
    Unsupported(String),
    /// The chat template is missing, or could not render the conversation.
    #[error("the chat template: {0}")]
    Template(String),
    /// The tokenizer failed on a text or on tokens.
    #[error("the tokenizer: {0}")]
    Tokenizer(String),
    /// A prompt or an option is not valid.
    #[error("{0}")]
    Invalid(String),
    /// A sequence is longer than the context.
    #[error("{tokens} tokens do not fit in the context of {context}; shorten the prompt or raise the context")]
    ContextFull {
        /// The length of the sequence.
        tokens: usize,
        /// The most tokens that a sequence may have.
        context: usize,
    },
    /// The run needs more memory than the device has, even with what can be kept on the host.
    #[error("this run needs {} of memory{} and the device has {} free{}; {}", size(*needed), besides(*offloaded), size(*free), after(*reserved), remedy(*fits, *is_limited))]
    #[non_exhaustive]
    TooLarge {
        /// The bytes that the run needs on the device.
        needed: u64,
        /// The bytes of weights that would be on the host.
        offloaded: u64,
        /// The bytes that the device can give.
        free: u64,
        /// The [reserved bytes](crate::LoadOptions::reserved_bytes) that `free` leaves out.
        reserved: u64,
        /// Whether the device has a [memory limit](ferrofuse::Device::set_memory_limit).
        is_limited: bool,
        /// The longest context that would fit, if any does.
        fits: Option<usize>,
    },
    /// The model gave logits that no token can be chosen from.
    #[error("the logits are not finite: the model overflows its float type, or is damaged; try --dtype bf16 or f32")]
    NotFinite,
    /// The Hub or its cache could not give a model.
    #[error("{0}")]
    Hub(String),
    /// The caller asked to stop.
    #[error("the work was stopped")]
    Stopped,
    /// An array operation or the device failed.
    #[error(transparent)]
    Array(#[from] ferrofuse::Error),
}

impl Error {
    #[cold]
    pub(crate) fn file(path: &Path, problem: impl Display) -> Error {
        Error::File { path: path.to_owned(), problem: problem.to_string() }
    }

    /// The error for a field of a config. `problem` follows its name in the message, as in "is missing".
    #[cold]
    pub fn config(field: &str, problem: impl Display) -> Error {
        Error::Config { field: field.to_owned(), problem: problem.to_string() }
    }

    /// The same for a tensor.
    #[cold]
    pub fn tensor(name: &str, problem: impl Display) -> Error {
        Error::Tensor { name: name.to_owned(), problem: problem.to_string() }
    }

    /// Blames a bad field or value on the file that it was read from.
    pub(crate) fn in_file(self, path: &Path) -> Error {
        match self {
            Error::Config { field, problem } => Error::file(path, format!("`{field}` {problem}")),
            Error::Invalid(problem) => Error::file(path, problem),
            other => other,
        }
    }
}

fn size(bytes: u64) -> String {
    let (shift, unit) =
        [(30, "GiB"), (20, "MiB")].into_iter().find(|(shift, _)| bytes >> shift > 0).unwrap_or((10, "KiB"));
    format!("{:.2} {unit}", bytes as f64 / f64::from(1 << shift))
}

fn after(reserved: u64) -> String {
    let taken = format!(", after {} for a draft model or --cache-memory", size(reserved));
    if reserved == 0 { String::new() } else { taken }
}

fn besides(offloaded: u64) -> String {
    if offloaded == 0 { String::new() } else { format!(", besides the {} that can go to the host,", size(offloaded)) }
}

fn remedy(fits: Option<usize>, is_limited: bool) -> String {
    match fits {
        Some(context) => format!("a context of {context} tokens would fit"),
        None if is_limited => "raise --gpu-memory, or use a smaller or quantised model".to_owned(),
        None => "use a smaller or quantised model, or another device".to_owned(),
    }
}
