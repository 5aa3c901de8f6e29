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
    /// The targets that count.
    pub weight: usize,
}

/// One rank's batch for a step.
pub(super) struct Share {
    pub inputs: Inputs,
    /// The tokens of all ranks, without padding.
    pub tokens: usize,
    /// Its targets that count, over the mean of those of all ranks.
    pub weight: f32,
}

pub(super) struct Batches {
    training: Vec<Example>,
    held_out: Vec<Example>,
    /// Those of one rank.
    rows: usize,
    rank: usize,
    ranks: usize,
    seed: u64,
    /// The latest pass over the examples, and its order.
    pass: (usize, Vec<usize>),
}

impl Batches {
    pub fn new(examples: Vec<Example>, settings: &Settings, group: Option<&Group>) -> Result<Batches> {
        let (count, seed) = (examples.len(), settings.seed);
        let held = ((count as f64 * settings.held_out) as usize).min(MAX_HELD_OUT).min(count - 1);
        let mut ranked: Vec<(usize, Example)> = shuffled(count, seed, 0)?.into_iter().zip(examples).collect();
        ranked.sort_by_key(|&(rank, _)| rank);
        let mut training: Vec<Example> = ranked.into_iter().map(|(_, example)| example).collect();
        let mut held_out = training.split_off(count - held);
        held_out.sort_by_key(|example| example.tokens.len());
        let (rank, ranks) = group.map_or((0, 1), |group| (group.rank(), group.size()));
        Ok(Batches {
            pass: (0, (0..training.len()).collect()),
            training,
            held_out,
            rows: settings.batch,
            rank,
            ranks,
            seed,
        })
    }

    /// How many examples are trained on, and how many are held out.
    pub fn counts(&self) -> (usize, usize) {
        (self.training.len(), self.held_out.len())
    }

    /// The batch of a step, counted from 0. Each pass over the examples has a new order.
    ///
    /// The ranks together have the examples that one process with all of their rows would.
    pub fn at(&mut self, step: usize) -> Result<Share> {
        let (count, rows, mut chosen) = (self.training.len(), self.rows * self.ranks, Vec::new());
        for position in step * rows..(step + 1) * rows {
            if self.pass.0 != position / count {
                self.pass = (position / count, shuffled(count, self.seed, position / count)?);
            }
            chosen.push(&self.training[self.pass.1[position % count]]);
        }
        let Batch { inputs, weight } = self.pack(&chosen[self.rank * self.rows..][..self.rows]);
        let tokens = chosen.iter().map(|example| example.tokens.len()).sum();
        let total: usize = chosen.iter().map(|example| example.weight()).sum();
        Ok(Share { inputs, tokens, weight: (weight * self.ranks) as f32 / total as f32 })
    }

    /// This rank's share of them.
    pub fn held_out(&self) -> impl Iterator<Item = Batch> {
        let own = self.held_out.chunks(self.rows).skip(self.rank).step_by(self.ranks);
        own.map(|examples| self.pack(&Vec::from_iter(examples)))
    }

    /// A batch that is always the same.
    pub fn sample(&self) -> Batch {
        self.pack(&Vec::from_iter(self.training.iter().take(self.rows)))
    }

    /// Stand-ins for the largest inputs that a step can have. They take no memory.
    pub fn largest(&self) -> Inputs {
        let zeros = || Array::zeros(&[self.rows, padded_length(&self.training)], DType::I32);
        (zeros(), zeros())
    }

    /// Padding goes at the end, where no real token sees it.
    fn pack(&self, examples: &[&Example]) -> Batch {
        let shape = [self.rows, padded_length(examples.iter().copied())];
        let (mut tokens, mut targets) = (vec![0; shape[0] * shape[1]], vec![IGNORED; shape[0] * shape[1]]);
        for ((example, tokens), targets) in
            examples.iter().zip(tokens.chunks_mut(shape[1])).zip(targets.chunks_mut(shape[1]))
        {
            tokens.iter_mut().zip(&example.tokens).for_each(|(slot, &token)| *slot = token as i32);
            example.learnt.iter().cloned().flatten().for_each(|at| targets[at - 1] = example.tokens[at] as i32);
        }
        Batch {
            inputs: (Array::from_slice(&tokens, &shape), Array::from_slice(&targets, &shape)),
            weight: examples.iter().map(|example| example.weight()).sum(),
        }
    }
}

/// Room for the longest example less its last token. There are four sizes to each doubling, so few steps are compiled.
fn padded_length<'a>(examples: impl IntoIterator<Item = &'a Example>) -> usize {
    let longest = examples.into_iter().map(|example| example.tokens.len() - 1).max().unwrap_or(1);
    longest.next_multiple_of((longest.next_power_of_two() / 8).max(LENGTH_STEP))
}

fn shuffled(count: usize, seed: u64, pass: usize) -> Result<Vec<usize>> {
    let order = Device::cpu().scope(|| random::permutation(&random::fold_in(&random::key(seed), pass), count));
    Ok(order.astype(DType::I32).to_vec::<i32>()?.into_iter().map(|index| index as usize).collect())
}
