//! How well a model predicts a text, measured as llama.cpp measures it.

use std::ops::ControlFlow;

use ferrofuse::Array;

use crate::engine::check_tokens;
use crate::{Error, Model, Result, Session};

/// The most tokens whose logits are held at once.
const CHUNK_TOKENS: usize = 256;

/// The score of a text so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Perplexity {
    /// The windows that have been scored.
    pub windows: usize,
    /// The tokens that were predicted.
    pub tokens: usize,
    /// The sum of their negative log-likelihoods, in nats.
    pub surprise: f64,
}

impl Perplexity {
    /// A shorter window has no token to score.
    pub const LEAST_WINDOW: usize = 3;

    /// Splits `tokens` into whole windows of the model's context, and scores the predictions in the second half of
    /// each.
    ///
    /// `start`, usually the BOS token, replaces each window's first token. `progress` gets the score after each window,
    /// and may break, which gives [`Error::Stopped`].
    pub fn measure(
        model: &Model,
        tokens: &[u32],
        start: Option<u32>,
        mut progress: impl FnMut(&Perplexity) -> ControlFlow<()>,
    ) -> Result<Perplexity> {
        let context = model.context();
        if context < Perplexity::LEAST_WINDOW || tokens.len() < context {
            let problem = "a window needs at least 3 tokens, and the text at least one window";
            return Err(Error::Invalid(format!(
                "the context is {context} and the text has {} tokens; {problem}",
                tokens.len()
            )));
        }
        let (mut session, mut score) = (Session::new(model, 1)?, Perplexity::default());
        session.reserve(context)?;
        for window in tokens.chunks_exact(context) {
            let window = [&[start.unwrap_or(window[0])], &window[1..]].concat();
            // The last token is only a target, so the session never sees it.
            check_tokens(&window, model.vocabulary())?;
            score.surprise += negative_log_likelihood(&mut session, &window)?;
            score.tokens += context - context / 2 - 1;
            score.windows += 1;
            if progress(&score).is_break() {
                return Err(Error::Stopped);
            }
        }
        if score.value().is_infinite() {
            return Err(Error::Invalid("the perplexity is past the largest number; is the model damaged?".to_owned()));
        }
        Ok(score)
    }

    /// The perplexity itself.
    pub fn value(&self) -> f64 {
        (self.surprise / self.tokens as f64).exp()
    }
}

fn negative_log_likelihood(session: &mut Session, window: &[u32]) -> Result<f64> {
    let (first, second) = window.split_at(window.len() / 2);
    session.reset();
    first.chunks(CHUNK_TOKENS).try_for_each(|chunk| session.logits(&[chunk]).map(drop))?;
    let mut total = 0.0;
    for (chunk, next) in second[..second.len() - 1].chunks(CHUNK_TOKENS).zip(second[1..].chunks(CHUNK_TOKENS)) {
        let logits = session.logits(&[chunk])?;
        let next = logits.device().scope(|| Array::from_slice(next, &[1, next.len(), 1]));
        let losses = logits.logsumexp(-1) - logits.take_along_axis(&next, -1).squeeze(-1);
        total += losses.to_vec::<f32>()?.into_iter().map(f64::from).sum::<f64>();
    }
    if total.is_finite() { Ok(total) } else { Err(Error::NotFinite) }
}
