//! From hidden states to tokens: the head, penalties and biases, the grammars' masks, the draw and log-probabilities.
//!
//! Outside the steady step this is compiled apart from the layers, so that a request with other settings does not
//! compile those again, and so that the host can work out penalties and masks while they run.

use std::iter::repeat;

use ferrofuse::{Array, CompiledStateful, DType, Tree, async_eval, compile_stateful, s, shape, r#where};

use super::packing::NO_LANE;
use super::request::{Logprobs, MAX_LOGPROBS};
use super::sequence::{Adjustment, NO_ADJUSTMENT, Sequence};
use super::work::Row;
use crate::Result;
use crate::model::Model;
use crate::sampling::{Sampler, Sampling};

pub(super) const LEAST_ADJUSTMENTS: usize = 256;
/// Pads a row's adjusted tokens. It is outside every vocabulary.
pub(super) const NO_TOKEN: i32 = i32::MAX;

type Choose = Box<dyn Fn(&mut Array, &(Choice, Candidates)) -> Chosen + Send + Sync>;

/// How the tokens of a batch are chosen. A stage that no row uses is absent.
#[derive(Clone, Default, Tree)]
pub(super) struct Choice {
    /// `[batch, count]`: some tokens, and the factors and shifts of their logits.
    pub adjustments: Option<(Array, Array, Array)>,
    /// `[batch, vocabulary / 32]`: a bit for each token that is allowed.
    pub masks: Option<Array>,
    pub sampler: Sampler,
    report: Report,
}

/// What is reported besides a token.
#[derive(Clone, Copy, Default, Tree)]
pub(super) enum Report {
    #[default]
    Nothing,
    Logprob,
    Top,
}

/// The rows to choose for.
#[derive(Clone, Tree)]
pub(super) struct Candidates {
    /// `[batch, width]`, or the logits for a chooser that comes after the head.
    pub hidden: Array,
    /// `[batch]`, as is the field below.
    pub lengths: Array,
    pub lanes: Array,
}

/// A token for each row, on the device.
#[derive(Clone, Tree)]
pub(super) struct Chosen {
    /// `[batch, 1]`.
    pub tokens: Array,
    logprobs: Option<Array>,
    /// `[batch, count]`: the highest log-probabilities, and their tokens.
    top: Option<(Array, Array)>,
}

pub(super) struct Chooser(pub CompiledStateful<Choose, Chosen>);

impl Chooser {
    pub fn new(model: &Model) -> Chooser {
        let model = model.clone();
        Chooser::with(move |hidden| model.decoder().logits(hidden))
    }

    pub fn after_head() -> Chooser {
        Chooser::with(Array::clone)
    }

    fn with(head: impl Fn(&Array) -> Array + Send + Sync + 'static) -> Chooser {
        Chooser(compile_stateful(Box::new(move |latest: &mut Array, (choice, rows): &(Choice, Candidates)| {
            let chosen = choice.make(&head(&rows.hidden), &rows.lengths);
            *latest = latest.put(0, &[&rows.lanes], &chosen.tokens.squeeze(1));
            chosen
        })))
    }

    /// Starts to choose a token for each row, and to note it in `latest`. `hidden` may have rows of padding after those.
    pub fn choose(&self, latest: &mut Array, hidden: Array, rows: &[Row], choice: Choice) -> Result<Chosen> {
        let column = |padding: i32, value: fn(&Row) -> usize| {
            let values = rows.iter().map(|row| value(row) as i32).chain(repeat(padding)).take(hidden.dim(0));
            Array::from_slice(&values.collect::<Vec<_>>(), &[hidden.dim(0)])
        };
        let (lengths, lanes) = (column(1, |row| row.length), column(NO_LANE, |row| row.lane));
        let chosen = self.0.call(latest, &(choice, Candidates { hidden, lengths, lanes }));
        async_eval(&chosen)?;
        Ok(chosen)
    }
}

impl Choice {
    /// For a batch of so many rows.
    pub fn new(sequences: &[&Sequence], rows: usize, vocabulary: usize) -> Result<Choice> {
        let sequences = padded(sequences, rows);
        // The adjustments hold the repetition penalty.
        let sampling = |sequence: &&Sequence| Sampling { repetition_penalty: 1.0, ..sequence.request.sampling.clone() };
        Ok(Choice {
            adjustments: adjustments(&sequences),
            masks: masks(&sequences, vocabulary.div_ceil(32)),
            sampler: Sampler::new(&sequences.iter().map(sampling).collect::<Vec<_>>(), vocabulary)?,
            report: Report::for_replies(&sequences),
        })
    }

    /// For the steady step, whose sampler keeps track of the repetition penalty on the device.
    pub fn resident(sequences: &[&Sequence], vocabulary: usize) -> Result<Choice> {
        let samplings: Vec<Sampling> = sequences.iter().map(|sequence| sequence.request.sampling.clone()).collect();
        let mut sampler = Sampler::new(&samplings, vocabulary)?;
        adjustments(sequences).iter().for_each(|(penalised, ..)| sampler.observe(penalised));
        Ok(Choice { sampler, report: Report::for_replies(sequences), ..Choice::default() })
    }

    /// `logits` is `[batch, vocabulary]`, and `lengths` counts the random draws.
    pub fn make(&self, logits: &Array, lengths: &Array) -> Chosen {
        let own = logits.astype(DType::F32);
        let (batch, vocabulary) = (own.dim(0), own.dim(1));
        let logits = self.adjustments.as_ref().map_or(own.clone(), |(tokens, factors, shifts)| {
            let before = own.take_along_axis(tokens, 1);
            own.put(1, &[tokens], &(r#where(&before.less(0.0), &before * factors, &before / factors) + shifts))
        });
        let allowed = self.masks.as_ref().map(|masks| {
            let bits = (masks.expand_dims(2) >> Array::arange(32).astype(DType::U32)) & 1;
            bits.reshape(shape![batch, -1]).slice(s![.., ..vocabulary]).equal(1)
        });
        Chosen::new(self.sampler.sample(&logits, lengths, allowed.as_ref()), &own, self.report)
    }
}

/// A sequence for each of so many rows. Those after the given ones repeat the first, and so add no stage.
pub(super) fn padded<'a>(sequences: &[&'a Sequence], rows: usize) -> Vec<&'a Sequence> {
    sequences.iter().chain(repeat(&sequences[0])).copied().take(rows).collect()
}

/// `[lists, width]`, padded to a power of two that is at least `least`.
pub(super) fn token_lists(lists: impl Iterator<Item = Vec<u32>>, least: usize) -> Array {
    let lists: Vec<Vec<u32>> = lists.collect();
    let width = lists.iter().map(Vec::len).fold(least, usize::max).next_power_of_two();
    let row = |list: &Vec<u32>| -> Vec<i32> {
        list.iter().map(|&token| token.cast_signed()).chain(repeat(NO_TOKEN)).take(width).collect()
    };
    Array::from_slice(&lists.iter().flat_map(row).collect::<Vec<_>>(), &[lists.len(), width])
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

impl Report {
    fn for_replies(sequences: &[&Sequence]) -> Report {
        Report::of(sequences.iter().filter_map(|sequence| sequence.request.logprobs).max())
    }

    /// For a request that asks for so many of the likeliest tokens.
    pub fn of(top: Option<usize>) -> Report {
        match top {
            None => Report::Nothing,
            Some(0) => Report::Logprob,
            Some(_) => Report::Top,
        }
    }
}

impl Chosen {
    /// Some tokens, with what is reported of their `logits`, `F32 [batch, vocabulary]`.
    pub fn new(tokens: Array, logits: &Array, report: Report) -> Chosen {
        let logprobs = logits.log_softmax(-1);
        Chosen {
            logprobs: (!matches!(report, Report::Nothing)).then(|| logprobs.take_along_axis(&tokens, 1)),
            top: matches!(report, Report::Top).then(|| logprobs.topk(MAX_LOGPROBS.min(logits.dim(1)), -1)),
            tokens,
        }
    }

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
