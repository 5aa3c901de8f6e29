//! Drafts with a smaller model, on an engine of its own.
//!
//! Each draft is a short request to that engine. Its prefix reuse finds where the last draft went wrong, whatever the
//! model keeps, and with the same seed it draws from the same noise as the reply.

use std::collections::BTreeMap;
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
    /// An engine for so many drafts at once.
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

/// Up to so many tokens to follow each sequence. One that the model cannot take, as past its context, gets none.
pub(super) fn propose(engine: &mut Engine, wanted: &[(&mut Sequence, usize)]) -> Result<Vec<Vec<u32>>> {
    let (mut drafts, mut places) = (vec![Vec::new(); wanted.len()], BTreeMap::new());
    for (place, (sequence, depth)) in wanted.iter().enumerate().filter(|(_, (_, depth))| *depth > 0) {
        let Request { sampling, logit_bias, cache_salt, .. } = &sequence.request;
        let request = Request {
            sampling: sampling.clone(),
            logit_bias: logit_bias.clone(),
            cache_salt: cache_salt.clone(),
            max_tokens: Some(*depth),
            ..Request::new(sequence.tokens.clone())
        };
        places.extend(engine.add(request).map(|id| (id, place)));
    }
    while !engine.is_idle() {
        for (id, output) in engine.step()? {
            drafts[places[&id]].extend(output.map(|output| output.token));
        }
    }
    Ok(drafts)
}
