//! Pipeline parallelism: each rank runs a contiguous range of layers, in proportion to its free memory.

use std::iter::repeat_n;

use ferrofuse::Device;
use ferrofuse::distributed::Placement;
use ferrofuse_nn::Module;

use super::ParameterStages;
use crate::ranks::Ranks;
use crate::{Error, Model, Result};

/// The rank of each stage, for a model that declares `states` layer states.
pub(super) fn places(
    ranks: &Ranks,
    model: &Model,
    stages: &ParameterStages,
    states: usize,
    device: &Device,
) -> Result<Vec<Placement>> {
    // A layer may declare several states. Splitting between those would work, but would send more data.
    let layers = model.config.optional_size("num_hidden_layers")?.filter(|&layers| states.is_multiple_of(layers));
    let (layers, size) = (layers.unwrap_or(states), ranks.group().size());
    if size > layers + 1 {
        return Err(Error::Unsupported(format!(
            "this model cannot be split among {size} ranks, as it has {layers} layers; use at most {} ranks",
            layers + 1
        )));
    }
    let states_per_layer = states / layers.max(1);
    // The first part is the embedding and the head, and the others are the layers.
    let mut bytes = vec![0.0; 1 + layers];
    for (name, parameter) in model.decoder().parameters() {
        bytes[stages[&name].first().map_or(0, |stage| stage.div_ceil(states_per_layer))] += parameter.nbytes() as f64;
    }
    let room = ranks.gather(&rounded(device.available_memory().or(device.total_memory()).unwrap_or(1)))?;
    let mut counts = balance(&bytes, &room);
    // Rank 0's first part is not a layer.
    counts[0] -= 1;
    Ok(super::after_rank_0(
        counts
            .into_iter()
            .enumerate()
            .flat_map(|(rank, count)| repeat_n(Placement::Rank(rank), count * states_per_layer)),
    ))
}

/// Rounds down to four significant bits, so that equal devices get the same layers run after run.
fn rounded(bytes: u64) -> u64 {
    let dropped = bytes.max(1).ilog2().saturating_sub(3);
    bytes.max(1) >> dropped << dropped
}

/// Partitions the parts into one contiguous, non-empty run for each rank, and returns the length of each run.
fn balance(bytes: &[f64], room: &[u64]) -> Vec<usize> {
    #[derive(Clone)]
    struct Partition {
        cost: f64,
        counts: Vec<usize>,
    }

    let prefix_sums: Vec<f64> = (0..=bytes.len()).map(|end| bytes[..end].iter().sum()).collect();
    // Dynamic programming: `best[n]` is the cheapest partition of the first `n` parts among the ranks so far.
    let mut best: Vec<Option<Partition>> = vec![None; prefix_sums.len()];
    best[0] = Some(Partition { cost: 0.0, counts: Vec::new() });
    for &room in room {
        let mut next: Vec<Option<Partition>> = vec![None; best.len()];
        for (start, earlier) in best.iter().enumerate() {
            let Some(earlier) = earlier else { continue };
            for end in start + 1..best.len() {
                // With so high a power the fullest rank dominates the cost, and the others are evened out after it.
                let load = (prefix_sums[end] - prefix_sums[start]) / room as f64;
                let cost = earlier.cost + room as f64 * load.powi(8);
                if next[end].as_ref().is_none_or(|known| cost < known.cost) {
                    next[end] = Some(Partition { cost, counts: [&earlier.counts[..], &[end - start]].concat() });
                }
            }
        }
        best = next;
    }
    best.pop().flatten().expect("there are at least as many parts as ranks").counts
}
