//! Whether a model can run, by the checks that loading makes before it reads a weight.

use std::path::Path;

use super::FetchOptions;
use crate::{LoadOptions, Model, Result, Tokenizer, memory};

/// Fails if the config in a folder describes a model that is not supported.
pub(super) fn config(folder: &Path, load: &LoadOptions) -> Result<()> {
    Model::lazy(folder, load, false).map(drop)
}

/// Fails where loading would. Of the files of weights it needs only the headers.
pub(super) fn model(path: &Path, load: &LoadOptions, options: &FetchOptions) -> Result<()> {
    let model = Model::lazy(path, load, true)?;
    if options.check_memory {
        memory::fit(model)?;
    }
    if options.text {
        Tokenizer::load_with(path, load)?;
    }
    Ok(())
}
