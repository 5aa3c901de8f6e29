//! Proposes drafts with a smaller model, which runs on an engine of its own.
//!
//! Each draft is a short request to that engine. Its prefix cache rolls back to where the last draft was rejected,
//! whatever state the model keeps. With the same seed it samples with the same noise as the target.

use std::fmt;

use crate::Result;
use crate::engine::budget::Budget;
use crate::engine::sequence::Sequence;
use crate::engine::{Engine, EngineOptions, Request};
use crate::model::Model;

/// A smaller model whose tokens mean the same as those of the model that it drafts for.
#[derive(Clone)]
pub struct DraftModel(pub(crate) Box<Model>);

impl DraftModel {
    /// An engine that drafts for up to `sequences` at once.
    pub(super) fn engine(&self, sequences: usize) -> Result<Engine> {
        let options = EngineOptions { max_sequences: Some(sequences), ..EngineOptions::default() };
        Engine::with_budget(&self.0, Budget { overwrites: true, ..Budget::new(&self.0, &options)? })
    }
}

impl fmt::Debug for DraftModel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("DraftModel").finish_non_exhaustive()
    }
}

/// A draft of at most the given depth for each sequence. One that the draft model refuses, as past its context, gets
/// none.
pub(super) fn propose(engine: &mut Engine, wanted: &[(&mut Sequence, usize)]) -> Result<Vec<Vec<u32>>> {
    let (mut drafts, mut ids) = (vec![Vec::new(); wanted.len()], vec![None; wanted.len()]);
    for (index, (sequence, depth)) in wanted.iter().enumerate().filter(|(_, (_, depth))| *depth > 0) {
        let Request { sampling, logit_bias, cache_salt, .. } = &sequence.request;
        let request = Request {
            sampling: sampling.clone(),
            logit_bias: logit_bias.clone(),
            cache_salt: cache_salt.clone(),
            max_tokens: Some(*depth),
            ..Request::new(sequence.tokens.clone())
        };
        ids[index] = engine.add(request).ok();
    }
    while !engine.is_idle() {
        for (id, output) in engine.step()? {
            let index = ids.iter().position(|&own| own == Some(id)).expect("the engine runs only these requests");
            drafts[index].extend(output.map(|output| output.token));
        }
    }
    Ok(drafts)
}
