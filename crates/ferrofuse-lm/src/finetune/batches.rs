//! Which examples each step trains on, and their arrays. It follows from the seed and the step's number alone.

use ferrofuse::distributed::Group;
use ferrofuse::{Array, DType, Device, random};

use super::Settings;
use super::examples::Example;
use crate::Result;

/// More held-out examples than this cost time and say little more.
const MAX_HELD_OUT: usize = 256;
const LENGTH_STEP: usize = 16;
/// A target that the loss does not count.
const IGNORED: i32 = -1;

/// Tokens and the target after each, both `[batch, length]`.
pub(super) type Inputs = (Array, Array);

pub(super) struct Batch {
    pub inputs: Inputs,
    /// The targets that count in the loss.
    pub target_count: usize,
}

/// One rank's part of a step's global batch.
pub(super) struct LocalBatch {
    pub inputs: Inputs,
    /// The tokens of all ranks, without padding.
    pub global_tokens: usize,
    /// Its target count over the ranks' mean count. With it, the mean of the ranks' losses is the global batch's loss.
    pub loss_weight: f32,
}

pub(super) struct Batches {
    training: Vec<Example>,
    held_out: Vec<Example>,
    /// The batch size of one rank.
    rows: usize,
    rank: usize,
    ranks: usize,
    seed: u64,
    epoch: usize,
    /// The order of the training examples in `epoch`.
    order: Vec<usize>,
}

impl Batches {
    pub fn new(examples: Vec<Example>, settings: &Settings, group: Option<&Group>) -> Result<Batches> {
        let count = examples.len();
        let held_out_count = ((count as f64 * settings.held_out) as usize).min(MAX_HELD_OUT).min(count - 1);
        let mut placed: Vec<Option<Example>> = (0..count).map(|_| None).collect();
        for (position, example) in permutation(count, settings.seed, 0)?.into_iter().zip(examples) {
            placed[position] = Some(example);
        }
        let mut training: Vec<Example> = placed.into_iter().flatten().collect();
        let mut held_out = training.split_off(count - held_out_count);
        held_out.sort_by_key(|example| example.tokens.len());
        Ok(Batches {
            // The examples are in the order of the first epoch already.
            epoch: 0,
            order: (0..training.len()).collect(),
            training,
            held_out,
            rows: settings.batch,
            rank: group.map_or(0, Group::rank),
            ranks: group.map_or(1, Group::size),
            seed: settings.seed,
        })
    }

    pub fn training_count(&self) -> usize {
        self.training.len()
    }

    pub fn held_out_count(&self) -> usize {
        self.held_out.len()
    }

    /// The batch of a step, counted from 0. Each epoch is shuffled anew.
    ///
    /// The ranks together have the examples that one process with all of their rows would.
    pub fn at(&mut self, step: usize) -> Result<LocalBatch> {
        let count = self.training.len();
        let global_rows = self.rows * self.ranks;
        let mut global = Vec::new();
        for position in step * global_rows..(step + 1) * global_rows {
            if self.epoch != position / count {
                self.order = permutation(count, self.seed, position / count)?;
                self.epoch = position / count;
            }
            global.push(&self.training[self.order[position % count]]);
        }
        let Batch { inputs, target_count } = self.collate(&global[self.rank * self.rows..][..self.rows]);
        let global_targets: usize = global.iter().map(|example| example.target_count()).sum();
        Ok(LocalBatch {
            inputs,
            global_tokens: global.iter().map(|example| example.tokens.len()).sum(),
            loss_weight: (target_count * self.ranks) as f32 / global_targets as f32,
        })
    }

    /// The held-out batches of this rank.
    pub fn held_out(&self) -> impl Iterator<Item = Batch> {
        let local = self.held_out.chunks(self.rows).skip(self.rank).step_by(self.ranks);
        local.map(|examples| self.collate(&Vec::from_iter(examples)))
    }

    /// A batch that is always the same.
    pub fn sample(&self) -> Batch {
        self.collate(&Vec::from_iter(self.training.iter().take(self.rows)))
    }

    /// Placeholders for the largest inputs that a step can have. They take no memory.
    pub fn largest(&self) -> Inputs {
        let zeros = || Array::zeros(&[self.rows, padded_length(&self.training)], DType::I32);
        (zeros(), zeros())
    }

    /// Pads on the right, where causal attention hides the padding from every real token.
    fn collate(&self, examples: &[&Example]) -> Batch {
        let length = padded_length(examples.iter().copied());
        let mut tokens = vec![0; self.rows * length];
        let mut targets = vec![IGNORED; self.rows * length];
        for (row, example) in examples.iter().enumerate() {
            let start = row * length;
            for (position, &token) in example.tokens.iter().take(length).enumerate() {
                tokens[start + position] = token as i32;
            }
            for position in example.learnt.iter().cloned().flatten() {
                targets[start + position - 1] = example.tokens[position] as i32;
            }
        }
        let shape = [self.rows, length];
        Batch {
            inputs: (Array::from_slice(&tokens, &shape), Array::from_slice(&targets, &shape)),
            target_count: examples.iter().map(|example| example.target_count()).sum(),
        }
    }
}

/// The length bucket of the longest example less its last token. With four buckets to each doubling, few shapes compile.
fn padded_length<'a>(examples: impl IntoIterator<Item = &'a Example>) -> usize {
    let longest = examples.into_iter().map(|example| example.tokens.len() - 1).max().unwrap_or(1);
    longest.next_multiple_of((longest.next_power_of_two() / 8).max(LENGTH_STEP))
}

fn permutation(count: usize, seed: u64, epoch: usize) -> Result<Vec<usize>> {
    let order = Device::cpu().scope(|| random::permutation(&random::fold_in(&random::key(seed), epoch), count));
    Ok(order.astype(DType::I32).to_vec::<i32>()?.into_iter().map(|index| index as usize).collect())
}
