//! Decides whether the LM head is tied to the embedding. As in transformers, the stored tensors override the config.

use std::collections::{BTreeMap, HashMap};

use ferrofuse::{Array, DType, Device};
use ferrofuse_nn::Weight;

use super::Tensors;
use crate::Result;
use crate::checkpoint::Config;

const HEAD: &str = "lm_head";
const TIED: &str = "tie_word_embeddings";

impl Tensors {
    /// Keeps one copy of a tied head. A stored head that differs from the embedding was trained separately, and is
    /// untied.
    ///
    /// `open` maps the tensors again, on the CPU, so that comparing the two takes none of a device's memory.
    pub(crate) fn resolve_head(
        &mut self,
        config: &mut Config,
        open: &dyn Fn(&Config) -> Result<Tensors>,
    ) -> Result<()> {
        if !config.flag(TIED)? || !self.has_head() {
            return Ok(());
        }
        if parts(&self.stored, self.embedding).is_empty() {
            self.copy_layer(HEAD, self.embedding);
        } else if !Device::cpu().scope(|| open(config)?.head_is_a_copy())? {
            config.set(TIED, false);
            return Ok(());
        }
        self.remove_head();
        Ok(())
    }

    /// Whether a head is stored.
    pub(crate) fn has_head(&self) -> bool {
        parts(&self.stored, HEAD).keys().any(|part| part != "bias")
    }

    /// Stores the embedding as the head too.
    pub(crate) fn untie_head(&mut self) {
        self.copy_layer(self.embedding, HEAD);
    }

    /// Replaces the checkpoint's LM head by a dense one.
    pub(crate) fn replace_head(&mut self, head: Array) {
        self.remove_head();
        self.stored.insert(format!("{HEAD}.weight"), head.into());
    }

    fn remove_head(&mut self) {
        self.remove_if(|name| name.split('.').next() == Some(HEAD));
    }

    fn copy_layer(&mut self, from: &str, to: &str) {
        for (part, tensor) in parts(&self.stored, from) {
            self.stored.insert(format!("{to}.{part}"), tensor);
        }
    }

    fn head_is_a_copy(&self) -> Result<bool> {
        let (embedding, head) = (parts(&self.stored, self.embedding), parts(&self.stored, HEAD));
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
}

/// A layer's tensors, such as `weight` and `scales`.
fn parts(stored: &HashMap<String, Weight>, layer: &str) -> BTreeMap<String, Weight> {
    let mut parts = BTreeMap::new();
    for (name, tensor) in stored {
        if let Some(part) = name.strip_prefix(layer).and_then(|rest| rest.strip_prefix('.')) {
            parts.insert(part.to_owned(), tensor.clone());
        }
    }
    parts
}
