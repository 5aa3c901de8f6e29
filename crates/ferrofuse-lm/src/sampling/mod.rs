//! Samples the next token from logits, on the device.

mod cutoff;
mod reply;

use std::hash::{BuildHasher, RandomState};

use ferrofuse::{Array, DType, Element, Tree, concatenate, random, s, r#where};

pub use self::reply::{FinishReason, GenerateOptions};
use crate::{Error, Result};

/// Sampling has two levels: first a group of this many tokens, then a token in it. That takes few random numbers.
const GROUP: usize = 256;

/// How one sequence's tokens are sampled. The filters apply in the order of the fields, as in transformers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// These tokens are never chosen.
    pub suppressed_tokens: Vec<u32>,
    /// Above 1, makes the tokens that the sequence already holds less likely.
    pub repetition_penalty: f32,
    /// Divides the logits. At 0, the default, the likeliest token is always taken.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Keeps the tokens that are at least this fraction as likely as the likeliest.
    pub min_p: f32,
    /// Makes the sampling repeatable; by default each request gets a random seed.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Sampling {
        Sampling {
            suppressed_tokens: Vec::new(),
            repetition_penalty: 1.0,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
        }
    }
}

impl Sampling {
    /// Greedy decoding, with no penalty and no filter.
    pub fn new() -> Sampling {
        Sampling::default()
    }

    /// Sets [`suppressed_tokens`](field@Self::suppressed_tokens).
    #[must_use]
    pub fn suppressed_tokens(self, suppressed_tokens: Vec<u32>) -> Sampling {
        Sampling { suppressed_tokens, ..self }
    }

    /// Sets [`repetition_penalty`](field@Self::repetition_penalty).
    #[must_use]
    pub fn repetition_penalty(self, repetition_penalty: f32) -> Sampling {
        Sampling { repetition_penalty, ..self }
    }

    /// Sets [`temperature`](field@Self::temperature).
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Sampling {
        Sampling { temperature, ..self }
    }

    /// Sets [`top_k`](field@Self::top_k).
    #[must_use]
    pub fn top_k(self, top_k: usize) -> Sampling {
        Sampling { top_k, ..self }
    }

    /// Sets [`top_p`](field@Self::top_p).
    #[must_use]
    pub fn top_p(self, top_p: f32) -> Sampling {
        Sampling { top_p, ..self }
    }

    /// Sets [`min_p`](field@Self::min_p).
    #[must_use]
    pub fn min_p(self, min_p: f32) -> Sampling {
        Sampling { min_p, ..self }
    }

    /// Sets [`seed`](field@Self::seed).
    #[must_use]
    pub fn seed(self, seed: impl Into<Option<u64>>) -> Sampling {
        Sampling { seed: seed.into(), ..self }
    }

    /// Names the first setting that is out of its range.
    pub fn check(&self) -> Result<()> {
        let ranges = [
            ("the repetition penalty", self.repetition_penalty, f32::MIN_POSITIVE..=f32::MAX, "above 0"),
            ("the temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top-p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min-p", self.min_p, 0.0..=1.0, "from 0 to 1"),
        ];
        match ranges.into_iter().find(|(_, value, range, _)| !range.contains(value)) {
            Some((name, value, _, wanted)) => Err(Error::Invalid(format!("{name} is {value}, but must be {wanted}"))),
            None => Ok(()),
        }
    }

    fn is_greedy(&self) -> bool {
        self.temperature == 0.0 || self.top_k == 1
    }
}

/// The sampling settings of a batch, held as arrays, so that a compiled step is not traced again for other values.
///
/// A stage that no sequence uses is left out, and costs nothing. The random numbers depend only on a sequence's seed
/// and length, not on the rest of the batch. The default is greedy, for a batch of any size.
#[derive(Clone, Default, Tree)]
pub struct Sampler {
    /// `[batch, tokens]`, padded with [`Sampler::NO_TOKEN`].
    suppressed: Option<Array>,
    penalty: Option<Penalty>,
    draw: Option<Draw>,
}

#[derive(Clone, Tree)]
struct Penalty {
    factor: Array,
    /// `[batch, vocabulary]`: whether each token has occurred.
    seen: Array,
}

/// The settings of random sampling. Each is `[batch, 1]`.
#[derive(Clone, Tree)]
struct Draw {
    /// `[batch, 2]`.
    keys: Array,
    temperature: Array,
    top_k: Option<Array>,
    top_p: Option<Array>,
    min_p: Array,
    is_greedy: Option<Array>,
}

impl Sampler {
    /// What is sampled from logits that hold a NaN, or whose highest is infinite. It is outside every vocabulary.
    pub const NO_TOKEN: i32 = i32::MAX;

    /// A sampler on the current device, with settings for each row of the batch.
    pub fn new(rows: &[Sampling], vocabulary: usize) -> Result<Sampler> {
        rows.iter().try_for_each(Sampling::check)?;
        let penalty = rows.iter().any(|row| row.repetition_penalty != 1.0).then(|| Penalty {
            factor: column(rows, |row| row.repetition_penalty),
            seen: Array::zeros(&[rows.len(), vocabulary], DType::Bool),
        });
        Ok(Sampler {
            suppressed: suppressed(rows),
            penalty,
            draw: (!rows.iter().all(Sampling::is_greedy)).then(|| Draw::new(rows)),
        })
    }

    /// Notes the tokens `[batch, tokens]` of a pass, for the repetition penalty. Ids past the vocabulary are ignored.
    pub fn observe(&mut self, tokens: &Array) {
        if let Some(Penalty { seen, .. }) = &mut self.penalty {
            *seen = seen.put(1, &[tokens], &tokens.greater_equal(0));
        }
    }

    /// One token for each row of `logits`, `[batch, vocabulary]`, as `I32 [batch, 1]`. It may be [`Sampler::NO_TOKEN`].
    ///
    /// `lengths`, `[batch]`, is the counter of the random numbers. Where `allowed` is false, a token is never sampled.
    pub fn sample(&self, logits: &Array, lengths: &Array, allowed: Option<&Array>) -> Array {
        let mut logits = logits.astype(DType::F32);
        if let Some(tokens) = &self.suppressed {
            logits = logits.put(1, &[tokens], &Array::full(tokens.shape(), f32::NEG_INFINITY));
        }
        if let Some(Penalty { factor, seen }) = &self.penalty {
            logits = r#where(seen, r#where(&logits.less(0.0), &logits * factor, &logits / factor), &logits);
        }
        if let Some(allowed) = allowed {
            logits = r#where(allowed, &logits, f32::NEG_INFINITY);
        }
        let tokens = match &self.draw {
            None => likeliest(&logits),
            Some(draw @ Draw { is_greedy: None, .. }) => draw.token(&logits, lengths),
            Some(draw @ Draw { is_greedy: Some(is_greedy), .. }) => {
                r#where(is_greedy, likeliest(&logits), draw.token(&logits, lengths))
            }
        };
        // Greedy and random sampling both compute this maximum already.
        r#where(&logits.max_keepdims(-1).isfinite(), tokens, Sampler::NO_TOKEN)
    }
}

fn suppressed(rows: &[Sampling]) -> Option<Array> {
    let width = rows.iter().map(|row| row.suppressed_tokens.len()).max().filter(|&width| width > 0)?;
    let id = |row: &Sampling, at: usize| row.suppressed_tokens.get(at).and_then(|&token| i32::try_from(token).ok());
    let ids = rows.iter().flat_map(|row| (0..width).map(move |at| id(row, at).unwrap_or(Sampler::NO_TOKEN)));
    Some(Array::from_slice(&ids.collect::<Vec<_>>(), &[rows.len(), width]))
}

/// Fails for [`Sampler::NO_TOKEN`].
pub(crate) fn check_token(token: u32) -> Result<()> {
    if token.cast_signed() == Sampler::NO_TOKEN { Err(Error::NotFinite) } else { Ok(()) }
}

impl Draw {
    fn new(rows: &[Sampling]) -> Draw {
        let key = |row: &Sampling| {
            let seed = row.seed.unwrap_or_else(|| RandomState::new().hash_one(0));
            [(seed >> 32) as u32, seed as u32]
        };
        // A row without the filter gets a goal that is never reached, and so keeps every token.
        let goals = |goal: fn(&Sampling) -> Option<f32>| {
            rows.iter().any(|row| goal(row).is_some()).then(|| column(rows, |row| goal(row).unwrap_or(f32::INFINITY)))
        };
        Draw {
            keys: Array::from_slice(&rows.iter().flat_map(key).collect::<Vec<_>>(), &[rows.len(), 2]),
            temperature: column(rows, |row| row.temperature.max(f32::MIN_POSITIVE)),
            top_k: goals(|row| (row.top_k > 0).then_some(row.top_k as f32)),
            top_p: goals(|row| (row.top_p < 1.0).then_some(row.top_p)),
            min_p: column(rows, |row| row.min_p),
            is_greedy: rows.iter().any(Sampling::is_greedy).then(|| column(rows, Sampling::is_greedy)),
        }
    }

    fn token(&self, logits: &Array, lengths: &Array) -> Array {
        let weights = self.weights(logits);
        let (batch, groups) = (weights.dim(0), weights.dim(1).div_ceil(GROUP));
        let padding = logits.device().scope(|| Array::zeros(&[batch, groups * GROUP - weights.dim(1)], DType::F32));
        let grouped = concatenate(&[&weights, &padding], 1).reshape(&[batch, groups, GROUP]);

        // Gumbel-max sampling, in its exponential form: the argmax of weight / Exp(1), first of a group and then of a
        // token in it.
        let uniform = random::uniform(&random::fold_in(&self.keys, lengths), &[groups + GROUP], DType::F32);
        let noise = 1e-20 - (-uniform).log1p();
        let group = likeliest(&(grouped.sum(-1) / noise.slice(s![.., ..groups])));
        let members = grouped.take_along_axis(&group.expand_dims(2), 1).squeeze(1);
        group * GROUP as i32 + likeliest(&(members / noise.slice(s![.., groups..])))
    }

    /// Each token's probability relative to the likeliest, and 0 for those that a filter removes.
    fn weights(&self, logits: &Array) -> Array {
        let highest = logits.max_keepdims(-1);
        let mut weights = ((logits - &highest) / &self.temperature).exp();
        let spread = (highest - logits.min_keepdims(-1)) / &self.temperature;
        if let Some(count) = &self.top_k {
            weights = at_least(&weights, &cutoff::by_count(&weights, &spread, count));
        }
        if let Some(share) = &self.top_p {
            weights = at_least(&weights, &cutoff::by_share(&weights, &spread, share));
        }
        at_least(&weights, &self.min_p)
    }
}

fn column<T: Element>(rows: &[Sampling], setting: impl Fn(&Sampling) -> T) -> Array {
    Array::from_slice(&rows.iter().map(setting).collect::<Vec<_>>(), &[rows.len(), 1])
}

fn likeliest(scores: &Array) -> Array {
    scores.argmax_keepdims(-1)
}

fn at_least(weights: &Array, floor: &Array) -> Array {
    r#where(&weights.greater_equal(floor), weights, 0.0)
}
