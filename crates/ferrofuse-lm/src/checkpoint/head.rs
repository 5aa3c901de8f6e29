//! Decides whether the embedding is also the head. As in transformers, what is stored counts for more than the config.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use ferrofuse::{Array, DType, Device};
use ferrofuse_nn::Weight;

use super::{Config, Tensors, shards};
use crate::Result;

const EMBEDDING: &str = "model.embed_tokens.";
const HEAD: &str = "lm_head.";
const TIED: &str = "tie_word_embeddings";

impl Tensors {
    /// Keeps one copy of a tied head. A stored head that differs from the embedding was trained apart, and is untied.
    pub fn resolve_head(&mut self, folder: &Path, config: &mut Config) -> Result<()> {
        if !config.flag(TIED)? || parts(&self.stored, HEAD).keys().all(|part| part == "bias") {
            return Ok(());
        }
        if parts(&self.stored, EMBEDDING).is_empty() {
            self.copy_layer(HEAD, EMBEDDING);
        } else if !Device::cpu().scope(|| head_is_a_copy(folder, config))? {
            config.set(TIED, false);
            return Ok(());
        }
        self.remove_head();
        Ok(())
    }

    /// Stores the embedding as the head too.
    pub fn untie_head(&mut self) {
        self.copy_layer(EMBEDDING, HEAD);
    }

    /// Puts a dense head in the place of the checkpoint's own.
    pub fn replace_head(&mut self, head: Array) {
        self.remove_head();
        self.stored.insert(format!("{HEAD}weight"), head.into());
    }

    fn remove_head(&mut self) {
        self.stored.retain(|name, _| !name.starts_with(HEAD));
    }

    fn copy_layer(&mut self, from: &str, to: &str) {
        let copies = parts(&self.stored, from).into_iter().map(|(part, tensor)| (format!("{to}{part}"), tensor));
        self.stored.extend(copies);
    }
}

/// Compares the two where they are mapped, so that neither takes a device's memory for it.
fn head_is_a_copy(folder: &Path, config: &Config) -> Result<bool> {
    let stored = shards::read(folder, config)?;
    let (embedding, head) = (parts(&stored, EMBEDDING), parts(&stored, HEAD));
    if !embedding.keys().eq(head.keys()) {
        return Ok(false);
    }
    let comparable = |tensor: &Weight| match tensor.dense() {
        floats if floats.dtype().is_float() => floats.astype(DType::F32),
        codes => codes,
    };
    for (a, b) in embedding.values().map(comparable).zip(head.values().map(comparable)) {
        if !a.array_equal(&b).item::<bool>()? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A layer's tensors, such as `weight` and `scales`.
fn parts(stored: &HashMap<String, Weight>, layer: &str) -> BTreeMap<String, Weight> {
    stored.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(layer)?.to_owned(), tensor.clone()))).collect()
}
