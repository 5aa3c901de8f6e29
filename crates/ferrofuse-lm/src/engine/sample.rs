//! From hidden states to tokens: the LM head, penalties and logit biases, grammar masks, sampling and
//! log-probabilities.
//!
//! Outside the steady-state decode step this is compiled separately from the layers. A request with other settings then
//! does not recompile those, and the host can compute penalties and masks while they run.

use std::iter::repeat;

use ferrofuse::{Array, CompiledStateful, DType, Tree, async_eval, compile_stateful, s, shape, r#where};

use super::packing::NO_SLOT;
use super::request::{Logprobs, MAX_LOGPROBS};
use super::sequence::{Adjustment, NO_ADJUSTMENT, Sequence};
use super::work::Row;
use crate::Result;
use crate::model::Model;
use crate::sampling::{Sampler, Sampling};

pub(super) const MIN_ADJUSTMENTS: usize = 256;
/// Pads a row's adjusted tokens. It is outside every vocabulary.
pub(super) const NO_TOKEN: i32 = i32::MAX;

type SampleFn = Box<dyn Fn(&mut Array, &(BatchSampling, SampleInput)) -> Sampled + Send + Sync>;

/// The sampling settings of a batch, as arrays. A stage that no row uses is absent.
#[derive(Clone, Default, Tree)]
pub(super) struct BatchSampling {
    /// The penalties and logit biases.
    pub adjustments: Option<Adjustments>,
    /// `[batch, vocabulary / 32]`: a bit for each token that is allowed.
    pub masks: Option<Array>,
    pub sampler: Sampler,
    report: Report,
}

/// Sparse changes to the logits. Each field is `[batch, count]`.
#[derive(Clone, Tree)]
pub(super) struct Adjustments {
    /// Padded with [`NO_TOKEN`].
    pub tokens: Array,
    /// The repetition penalty of each token.
    pub factors: Array,
    /// What is added to its logit after that.
    pub shifts: Array,
}

/// Which log-probabilities are reported with a token.
#[derive(Clone, Copy, Default, Tree)]
pub(super) enum Report {
    #[default]
    Nothing,
    Logprob,
    Top,
}

/// The rows to sample a token for.
#[derive(Clone, Tree)]
pub(super) struct SampleInput {
    /// `[batch, hidden_size]`, or the logits for [`TokenSampler::after_head`].
    pub hidden: Array,
    /// `[batch]`, as is the field below.
    pub lengths: Array,
    pub slots: Array,
}

/// The sampled token of each row, on the device.
#[derive(Clone, Tree)]
pub(super) struct Sampled {
    /// `[batch, 1]`.
    pub tokens: Array,
    logprobs: Option<Array>,
    /// `[batch, count]`: the highest log-probabilities, and their tokens.
    top: Option<(Array, Array)>,
}

pub(super) struct TokenSampler(pub CompiledStateful<SampleFn, Sampled>);

impl TokenSampler {
    pub fn new(model: &Model) -> TokenSampler {
        let model = model.clone();
        TokenSampler::with(move |hidden| model.decoder().logits(hidden))
    }

    pub fn after_head() -> TokenSampler {
        TokenSampler::with(Array::clone)
    }

    fn with(head: impl Fn(&Array) -> Array + Send + Sync + 'static) -> TokenSampler {
        TokenSampler(compile_stateful(Box::new(
            move |last_tokens: &mut Array, (sampling, rows): &(BatchSampling, SampleInput)| {
                let sampled = sampling.sample(&head(&rows.hidden), &rows.lengths);
                *last_tokens = last_tokens.put(0, &[&rows.slots], &sampled.tokens.squeeze(1));
                sampled
            },
        )))
    }

    /// Queues the sampling of a token for each row, and stores it in the row's slot of `last_tokens`. `hidden` may end in
    /// rows of padding.
    pub fn sample(
        &self,
        last_tokens: &mut Array,
        hidden: Array,
        rows: &[Row],
        sampling: BatchSampling,
    ) -> Result<Sampled> {
        let column = |padding: i32, value: fn(&Row) -> usize| {
            let values = rows.iter().map(|row| value(row) as i32).chain(repeat(padding)).take(hidden.dim(0));
            Array::from_slice(&values.collect::<Vec<_>>(), &[hidden.dim(0)])
        };
        let (lengths, slots) = (column(1, |row| row.length), column(NO_SLOT, |row| row.slot));
        let sampled = self.0.call(last_tokens, &(sampling, SampleInput { hidden, lengths, slots }));
        async_eval(&sampled)?;
        Ok(sampled)
    }
}

impl BatchSampling {
    /// For a batch that is padded to `rows`.
    pub fn new(sequences: &[&Sequence], rows: usize, vocabulary: usize) -> Result<BatchSampling> {
        let sequences = padded(sequences, rows);
        // The adjustments hold the repetition penalty.
        let sampling = |sequence: &&Sequence| Sampling { repetition_penalty: 1.0, ..sequence.request.sampling.clone() };
        Ok(BatchSampling {
            adjustments: adjustments(&sequences),
            masks: masks(&sequences, vocabulary.div_ceil(32)),
            sampler: Sampler::new(&sequences.iter().map(sampling).collect::<Vec<_>>(), vocabulary)?,
            report: Report::for_sequences(&sequences),
        })
    }

    /// For the steady step, whose sampler keeps track of the repetition penalty on the device.
    pub fn resident(sequences: &[&Sequence], vocabulary: usize) -> Result<BatchSampling> {
        let samplings: Vec<Sampling> = sequences.iter().map(|sequence| sequence.request.sampling.clone()).collect();
        let mut sampler = Sampler::new(&samplings, vocabulary)?;
        if let Some(penalised) = adjustments(sequences) {
            sampler.observe(&penalised.tokens);
        }
        Ok(BatchSampling { sampler, report: Report::for_sequences(sequences), ..BatchSampling::default() })
    }

    /// `logits` is `[batch, vocabulary]`. `lengths` is the counter of the random numbers.
    pub fn sample(&self, logits: &Array, lengths: &Array) -> Sampled {
        let raw = logits.astype(DType::F32);
        let (batch, vocabulary) = (raw.dim(0), raw.dim(1));
        let logits = self.adjustments.as_ref().map_or(raw.clone(), |Adjustments { tokens, factors, shifts }| {
            let before = raw.take_along_axis(tokens, 1);
            raw.put(1, &[tokens], &(r#where(&before.less(0.0), &before * factors, &before / factors) + shifts))
        });
        let allowed = self.masks.as_ref().map(|masks| {
            let bits = (masks.expand_dims(2) >> Array::arange(32).astype(DType::U32)) & 1;
            bits.reshape(shape![batch, -1]).slice(s![.., ..vocabulary]).equal(1)
        });
        Sampled::new(self.sampler.sample(&logits, lengths, allowed.as_ref()), &raw, self.report)
    }
}

/// Pads sequences to `rows` by repeating the first, which adds no sampling stage.
pub(super) fn padded<'a>(sequences: &[&'a Sequence], rows: usize) -> Vec<&'a Sequence> {
    sequences.iter().chain(repeat(&sequences[0])).copied().take(rows).collect()
}

/// `[lists, width]`, padded to a power of two that is at least `min_width`.
pub(super) fn token_lists(lists: impl Iterator<Item = Vec<u32>>, min_width: usize) -> Array {
    let lists: Vec<Vec<u32>> = lists.collect();
    let width = lists.iter().map(Vec::len).fold(min_width, usize::max).next_power_of_two();
    let row = |list: &Vec<u32>| -> Vec<i32> {
        list.iter().map(|&token| token.cast_signed()).chain(repeat(NO_TOKEN)).take(width).collect()
    };
    Array::from_slice(&lists.iter().flat_map(row).collect::<Vec<_>>(), &[lists.len(), width])
}

fn adjustments(sequences: &[&Sequence]) -> Option<Adjustments> {
    let longest = sequences.iter().map(|sequence| sequence.adjustments.len()).max().filter(|&longest| longest > 0)?;
    let shape = [sequences.len(), longest.next_power_of_two().max(MIN_ADJUSTMENTS)];
    let (mut tokens, mut factors, mut shifts) = (Vec::new(), Vec::new(), Vec::new());
    for sequence in sequences {
        let own = sequence.adjustments.iter().map(|(&token, &adjustment)| (token as i32, adjustment));
        for (token, Adjustment { factor, shift }) in own.chain(repeat((NO_TOKEN, NO_ADJUSTMENT))).take(shape[1]) {
            tokens.push(token);
            factors.push(factor);
            shifts.push(shift);
        }
    }
    Some(Adjustments {
        tokens: Array::from_slice(&tokens, &shape),
        factors: Array::from_slice(&factors, &shape),
        shifts: Array::from_slice(&shifts, &shape),
    })
}

fn masks(sequences: &[&Sequence], words: usize) -> Option<Array> {
    if sequences.iter().all(|sequence| sequence.masks.allowed().is_none()) {
        return None;
    }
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
    fn for_sequences(sequences: &[&Sequence]) -> Report {
        Report::of(sequences.iter().filter_map(|sequence| sequence.request.logprobs).max())
    }

    /// For a request that asks for the `top` likeliest tokens.
    pub fn of(top: Option<usize>) -> Report {
        match top {
            None => Report::Nothing,
            Some(0) => Report::Logprob,
            Some(_) => Report::Top,
        }
    }
}

impl Sampled {
    /// Sampled tokens, with the log-probabilities that `report` asks for. `logits` is `F32 [batch, vocabulary]`.
    pub fn new(tokens: Array, logits: &Array, report: Report) -> Sampled {
        let logprobs = logits.log_softmax(-1);
        Sampled {
            logprobs: (!matches!(report, Report::Nothing)).then(|| logprobs.take_along_axis(&tokens, 1)),
            top: matches!(report, Report::Top).then(|| logprobs.topk(MAX_LOGPROBS.min(logits.dim(1)), -1)),
            tokens,
        }
    }

    /// Waits for the tokens.
    pub fn read(&self) -> Result<Vec<(u32, Option<Logprobs>)>> {
        let ids = |tokens: &Array| tokens.to_vec::<i32>().map(|ids| ids.into_iter().map(i32::cast_unsigned));
        let sampled = self.logprobs.as_ref().map(Array::to_vec::<f32>).transpose()?;
        let top: Vec<(u32, f32)> = match &self.top {
            Some((values, tokens)) => ids(tokens)?.zip(values.to_vec::<f32>()?).collect(),
            None => Vec::new(),
        };
        let count = top.len() / self.tokens.size();
        let logprobs = |row: usize| {
            sampled.as_ref().map(|sampled| Logprobs { chosen: sampled[row], top: top[row * count..][..count].to_vec() })
        };
        Ok(ids(&self.tokens)?.enumerate().map(|(row, token)| (token, logprobs(row))).collect())
    }
}
