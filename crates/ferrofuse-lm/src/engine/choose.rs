//! From hidden states to tokens: the head, penalties and biases, the grammars' masks, the draw and log-probabilities.
//!
//! This is compiled apart from the layers, so that a request with other settings does not compile those again.

use std::iter::repeat;

use ferrofuse::{Array, CompiledStateful, DType, Tree, async_eval, compile_stateful, eval, s, shape, r#where};

use super::Logprobs;
use super::request::MAX_LOGPROBS;
use super::runner::NO_LANE;
use super::sequence::{Adjustment, NO_ADJUSTMENT, Sequence};
use super::work::Row;
use crate::{Model, Result, Sampler, Sampling};

const LEAST_ADJUSTMENTS: usize = 256;
/// Pads a row's adjusted tokens. It is outside every vocabulary.
const NO_TOKEN: i32 = i32::MAX;

type Choose = Box<dyn Fn(&mut Array, &Choice) -> Chosen + Send + Sync>;

/// A stage that no row uses is absent.
#[derive(Clone, Tree)]
struct Choice {
    hidden: Array,
    /// `[batch, 2]`: each row's length and lane.
    places: Array,
    /// `[batch, count]`: some tokens, and the factors and shifts of their logits.
    adjustments: Option<(Array, Array, Array)>,
    /// `[batch, vocabulary / 32]`: a bit for each token that is allowed.
    masks: Option<Array>,
    sampler: Sampler,
    wants_logprob: Option<()>,
    wants_top: Option<()>,
}

/// The next token of each row, on the device.
#[derive(Clone, Tree)]
pub(super) struct Chosen {
    tokens: Array,
    logprobs: Option<Array>,
    /// `[batch, count]`: the highest log-probabilities, and their tokens.
    top: Option<(Array, Array)>,
}

pub(super) struct Chooser {
    /// `[lanes]`: the token that was chosen last in each.
    latest: Array,
    choose: CompiledStateful<Choose, Chosen>,
    vocabulary: usize,
}

impl Chooser {
    pub fn new(model: &Model, lanes: usize) -> Result<Chooser> {
        let latest = model.device().scope(|| Array::zeros(&[lanes], DType::I32));
        eval(&latest)?;
        let (model, vocabulary) = (model.clone(), model.vocabulary());
        let choose: Choose = Box::new(move |latest, choice| choice.make(&model, latest));
        Ok(Chooser { latest, choose: compile_stateful(choose), vocabulary })
    }

    pub fn latest(&self) -> &Array {
        &self.latest
    }

    /// Starts to choose a token for each row of a pass. A row has no sequence if that has ended since.
    pub fn choose(&mut self, hidden: Array, rows: &[Row], sequences: &[Option<&Sequence>]) -> Result<Chosen> {
        let batch = hidden.dim(0);
        // Rows that nobody reads repeat a real one, and so add no stage.
        let stand_in = sequences.iter().copied().flatten().next();
        let padded = sequences.iter().copied().chain(repeat(None)).take(batch);
        let sequences: Vec<&Sequence> = padded.filter_map(|sequence| sequence.or(stand_in)).collect();
        let places = rows.iter().map(|row| [row.length as i32, row.lane as i32]).chain(repeat([1, NO_LANE]));
        // The adjustments hold the repetition penalty.
        let sampling = |sequence: &&Sequence| Sampling { repetition_penalty: 1.0, ..sequence.request.sampling };
        let logprobs = sequences.iter().filter_map(|sequence| sequence.request.logprobs).max();
        let choice = Choice {
            hidden,
            places: Array::from_slice(&places.take(batch).flatten().collect::<Vec<_>>(), &[batch, 2]),
            adjustments: adjustments(&sequences),
            masks: masks(&sequences, self.vocabulary.div_ceil(32)),
            sampler: Sampler::new(&sequences.iter().map(sampling).collect::<Vec<_>>(), self.vocabulary)?,
            wants_logprob: logprobs.map(drop),
            wants_top: logprobs.filter(|&count| count > 0).map(drop),
        };
        let chosen = self.choose.call(&mut self.latest, &choice);
        async_eval(&chosen)?;
        Ok(chosen)
    }
}

fn adjustments(sequences: &[&Sequence]) -> Option<(Array, Array, Array)> {
    let most = sequences.iter().map(|sequence| sequence.adjustments.len()).max().filter(|&most| most > 0)?;
    let shape = [sequences.len(), most.next_power_of_two().max(LEAST_ADJUSTMENTS)];
    let (mut tokens, mut factors, mut shifts) = (Vec::new(), Vec::new(), Vec::new());
    for sequence in sequences {
        let own = sequence.adjustments.iter().map(|(&token, &adjustment)| (token as i32, adjustment));
        for (token, Adjustment { factor, shift }) in own.chain(repeat((NO_TOKEN, NO_ADJUSTMENT))).take(shape[1]) {
            tokens.push(token);
            factors.push(factor);
            shifts.push(shift);
        }
    }
    Some((Array::from_slice(&tokens, &shape), Array::from_slice(&factors, &shape), Array::from_slice(&shifts, &shape)))
}

fn masks(sequences: &[&Sequence], words: usize) -> Option<Array> {
    sequences.iter().find(|sequence| sequence.masks.allowed().is_some())?;
    let mut bits = Vec::with_capacity(sequences.len() * words);
    for sequence in sequences {
        match sequence.masks.allowed() {
            Some(allowed) => bits.extend(allowed.iter().copied().chain(repeat(0)).take(words)),
            None => bits.resize(bits.len() + words, u32::MAX),
        }
    }
    Some(Array::from_slice(&bits, &[sequences.len(), words]))
}

impl Choice {
    fn make(&self, model: &Model, latest: &mut Array) -> Chosen {
        let own = model.decoder().logits(&self.hidden).astype(DType::F32);
        let (batch, vocabulary) = (own.dim(0), own.dim(1));
        let logits = self.adjustments.as_ref().map_or(own.clone(), |(tokens, factors, shifts)| {
            let before = own.take_along_axis(tokens, 1);
            own.put(1, &[tokens], &(r#where(&before.less(0.0), &before * factors, &before / factors) + shifts))
        });
        let allowed = self.masks.as_ref().map(|masks| {
            let bits = (masks.expand_dims(2) >> Array::arange(32).astype(DType::U32)) & 1;
            bits.reshape(shape![batch, -1]).slice(s![.., ..vocabulary]).equal(1)
        });
        let tokens = self.sampler.sample(&logits, &self.places.slice(s![.., 0]), allowed.as_ref());
        *latest = latest.put(0, &[&self.places.slice(s![.., 1])], &tokens.squeeze(1));
        let logprobs = own.log_softmax(-1);
        Chosen {
            logprobs: self.wants_logprob.map(|()| logprobs.take_along_axis(&tokens, 1)),
            top: self.wants_top.map(|()| logprobs.topk(MAX_LOGPROBS.min(vocabulary), -1)),
            tokens,
        }
    }
}

impl Chosen {
    /// Waits for the tokens.
    pub fn read(&self) -> Result<Vec<(u32, Option<Logprobs>)>> {
        let ids = |tokens: &Array| tokens.to_vec::<i32>().map(|ids| ids.into_iter().map(i32::cast_unsigned));
        let chosen = self.logprobs.as_ref().map(Array::to_vec::<f32>).transpose()?;
        let top: Vec<(u32, f32)> = match &self.top {
            Some((values, tokens)) => ids(tokens)?.zip(values.to_vec::<f32>()?).collect(),
            None => Vec::new(),
        };
        let count = top.len() / self.tokens.size();
        let logprobs = |row: usize| {
            chosen.as_ref().map(|chosen| Logprobs { chosen: chosen[row], top: top[row * count..][..count].to_vec() })
        };
        Ok(ids(&self.tokens)?.enumerate().map(|(row, token)| (token, logprobs(row))).collect())
    }
}
