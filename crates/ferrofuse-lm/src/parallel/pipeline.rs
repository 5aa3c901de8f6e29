//! Pipeline parallelism: each rank runs some layers in a row, as many as its share of the free memory holds.

use std::iter::repeat_n;

use ferrofuse::Device;
use ferrofuse::distributed::Placement;
use ferrofuse_nn::Module;

use super::Stages;
use crate::ranks::Ranks;
use crate::{Error, Model, Result};

/// The place of each stage of a model with so many `states`.
pub(super) fn places(
    ranks: &Ranks,
    model: &Model,
    stages: &Stages,
    states: usize,
    device: &Device,
) -> Result<Vec<Placement>> {
    // A layer may keep several states. Cutting between those would work, but send more.
    let layers = model.config.optional_size("num_hidden_layers")?.filter(|&layers| states.is_multiple_of(layers));
    let (layers, size) = (layers.unwrap_or(states), ranks.group().size());
    if size > layers + 1 {
        return Err(Error::Unsupported(format!(
            "this model cannot be split among {size} ranks, as it has {layers} layers; use at most {} ranks",
            layers + 1
        )));
    }
    let each = states / layers.max(1);
    let mut bytes = vec![0.0; 1 + layers];
    for (name, parameter) in model.decoder().parameters() {
        bytes[stages[&name].first().map_or(0, |stage| stage.div_ceil(each))] += parameter.nbytes() as f64;
    }
    let room = ranks.gather(&rounded(device.available_memory().or(device.total_memory()).unwrap_or(1)))?;
    let mut counts = balance(&bytes, &room);
    counts[0] -= 1;
    Ok(super::after_rank_0(
        counts.into_iter().enumerate().flat_map(|(rank, count)| repeat_n(Placement::Rank(rank), count * each)),
    ))
}

/// Down to four significant bits, so that equal devices get the same layers run after run.
fn rounded(bytes: u64) -> u64 {
    let dropped = bytes.max(1).ilog2().saturating_sub(3);
    bytes.max(1) >> dropped << dropped
}

/// How many of the parts, in their order, go to each rank. Each gets at least one.
fn balance(bytes: &[f64], room: &[u64]) -> Vec<usize> {
    let ends: Vec<f64> = (0..=bytes.len()).map(|end| bytes[..end].iter().sum()).collect();
    // With so high a power, the fullest rank decides, and the others are evened out after it.
    let cost = |rank: usize, start: usize, end: usize| {
        room[rank] as f64 * ((ends[end] - ends[start]) / room[rank] as f64).powi(8)
    };
    // For each number of parts, the cheapest way to deal them to the ranks so far.
    let mut best: Vec<Option<(f64, Vec<usize>)>> = vec![None; ends.len()];
    best[0] = Some((0.0, Vec::new()));
    for rank in 0..room.len() {
        let extended = |end: usize| {
            let ways = (0..end).filter_map(|start| Some((best[start].as_ref()?.0 + cost(rank, start, end), start)));
            let (cost, start) = ways.min_by(|a, b| a.0.total_cmp(&b.0))?;
            Some((cost, [&best[start].as_ref()?.1[..], &[end - start]].concat()))
        };
        best = (0..ends.len()).map(extended).collect();
    }
    best.pop().flatten().expect("there are as many parts as ranks").1
}
