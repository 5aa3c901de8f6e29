//! Loads the smaller model that drafts for another in speculative decoding.

use std::path::Path;

use crate::engine::footprint;
use crate::memory::least_context;
use crate::{DraftModel, Error, LoadOptions, MemoryPlan, Model, Result, Tokenizer};

/// The shortest context that memory is reserved for.
const MIN_CONTEXT: usize = 512;

impl DraftModel {
    /// The options that one is loaded with: those of its target, but for the adapter, the template, the tower and the batch.
    pub fn options(target: &LoadOptions) -> LoadOptions {
        let (adapter, chat_template, mmproj, draft, parallel) = Default::default();
        LoadOptions { adapter, chat_template, mmproj, draft, parallel, batch: 1, reserved_bytes: 0, ..target.clone() }
    }

    /// The memory to leave free for one, by [`LoadOptions::reserved_bytes`]. It loads no weights.
    ///
    /// Unless the options give a context, it is for the one that a split model gets, or a shorter one if that cache
    /// would take over a sixteenth of the free memory.
    pub fn plan(path: impl AsRef<Path>, target: &LoadOptions) -> Result<MemoryPlan> {
        let model = Model::described(path.as_ref(), &DraftModel::options(target))?;
        check_generates(path.as_ref(), &model)?;
        let (free, mut context) = (model.device().available_memory().unwrap_or(u64::MAX), least_context(&model));
        let is_large = |context| footprint::cache_bytes(&model, 1, context) > free / 16;
        while target.context.is_none() && context >= 2 * MIN_CONTEXT && is_large(context) {
            context /= 2;
        }
        MemoryPlan::new(&model, context)
    }

    /// Loads a checkpoint with [the options](DraftModel::options) that follow from those of `target`.
    ///
    /// It is refused unless it spells every token as the target's `tokenizer` does, or without one, unless the
    /// vocabularies have the same size.
    pub fn load(path: impl AsRef<Path>, target: &Model, tokenizer: Option<&Tokenizer>) -> Result<DraftModel> {
        let path = path.as_ref();
        let refuse = |why: String| Err(refusal(path, &why));
        let options = LoadOptions { device: Some(target.device().clone()), ..DraftModel::options(&target.options) };
        let blank = Model::lazy(path, &options, false)?;
        check_generates(path, &blank)?;
        let (size, wanted) = (blank.vocabulary(), target.vocabulary());
        if let Some(tokenizer) = tokenizer {
            // Models of one family pad their vocabularies to different sizes, with ids that spell nothing.
            let own = Tokenizer::load_with(path, &options)?;
            let spellings = |token: u32| (token, [&own, tokenizer].map(|each| each.token_bytes(token)));
            if let Some((token, both)) = (0..wanted as u32).map(spellings).find(|(_, [own, wanted])| own != wanted) {
                let [own, wanted] = both.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                return refuse(format!("its token {token} is {own:?}, not {wanted:?}"));
            }
        } else if size != wanted {
            return refuse(format!("its vocabulary has {size} tokens, not {wanted}"));
        }
        let mut model = Model::load(path, &options)?;
        // Its cache must leave room for the passes of both.
        model.scratch_bytes = model.scratch_bytes.max(target.scratch_bytes);
        Ok(DraftModel(Box::new(model)))
    }
}

fn check_generates(path: &Path, model: &Model) -> Result<()> {
    if model.generates() { Ok(()) } else { Err(refusal(path, "it gives embeddings")) }
}

fn refusal(path: &Path, why: &str) -> Error {
    Error::Invalid(format!("{} cannot draft for this model: {why}", path.display()))
}
