//! The ranks after the first. Each keeps a runner for every engine of rank 0, and runs the work that rank 0 broadcasts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use super::budget::{Budget, UnitBytes};
use super::packing::Packer;
use super::runner::Runner;
use super::work::Work;
use crate::ranks::Ranks;
use crate::{Error, Model, Result};

/// What one rank of a model holds, from [`Model::usage`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankUsage {
    /// The name of its device.
    pub device: String,
    /// The bytes of its weights.
    pub weight_bytes: u64,
    /// The most bytes that its device has held at once.
    pub peak_bytes: u64,
}

/// A message from rank 0. `W` is [`Work`] or a reference to it, and a `u64` is a runner's id.
#[derive(Serialize, Deserialize)]
enum Command<W = Work> {
    /// The packer is rank 0's, since all ranks must give a pass the same shape, whatever their devices.
    Open(u64, Budget, Packer),
    Reserve(u64, usize),
    Start {
        runner: u64,
        work: W,
        is_steady: bool,
    },
    Close(u64),
    GatherUnitBytes,
    GatherUsage,
}

/// Rank 0's handle on the other ranks' copies of a runner.
pub(super) struct Followers {
    ranks: Arc<Ranks>,
    runner: u64,
}

impl Followers {
    /// `None` unless this is rank 0 of several.
    pub fn open(model: &Model, budget: Budget, packer: Packer) -> Option<Followers> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let ranks = model.ranks.clone().filter(|ranks| ranks.group().rank() == 0)?;
        let runner = OPENED.fetch_add(1, Ordering::Relaxed);
        broadcast_locked(&ranks, &Command::Open(runner, budget, packer));
        Some(Followers { ranks, runner })
    }

    pub fn reserve(&self, end: usize) {
        self.ranks.broadcast(&<Command>::Reserve(self.runner, end));
    }

    pub fn start(&self, work: &Work, is_steady: bool) {
        self.ranks.broadcast(&Command::Start { runner: self.runner, work, is_steady });
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        broadcast_locked(&self.ranks, &Command::Close(self.runner));
    }
}

fn broadcast_locked(ranks: &Ranks, command: &Command) {
    let _lock = ranks.lock();
    ranks.broadcast(command);
}

impl Model {
    /// What each rank holds. Without [`LoadOptions::parallel`](crate::LoadOptions::parallel) there is one.
    pub fn usage(&self) -> Result<Vec<RankUsage>> {
        let (device, weight_bytes) = (self.device(), self.weight_bytes());
        let own = RankUsage { device: device.to_string(), weight_bytes, peak_bytes: device.memory().peak as u64 };
        self.gather(&Command::GatherUsage, own)
    }

    /// The largest pages and states of any rank's cache, and the least free memory of any rank's device.
    pub(super) fn unit_and_free_bytes(&self) -> Result<(UnitBytes, Option<u64>)> {
        let all =
            self.gather(&Command::GatherUnitBytes, (UnitBytes::on_this_rank(self), self.device().available_memory()))?;
        let unit = all.iter().fold(all[0].0, |largest, (unit, _)| largest.max(*unit));
        Ok((unit, all.iter().filter_map(|&(_, free)| free).min()))
    }

    fn gather<T: Serialize + serde::de::DeserializeOwned>(&self, command: &Command, own: T) -> Result<Vec<T>> {
        let Some(ranks) = &self.ranks else { return Ok(vec![own]) };
        let _lock = ranks.lock();
        ranks.broadcast(command);
        ranks.gather(&own)
    }
}

/// Runs the commands of rank 0, until that drops the model.
pub(crate) fn follow(model: &Model, ranks: &Ranks) -> Result<()> {
    const OPENED: &str = "rank 0 opens a runner before it uses it";
    let mut runners = HashMap::new();
    loop {
        match ranks.receive::<Command>()? {
            Command::Open(id, budget, packer) => drop(runners.insert(id, Runner::with_packer(model, budget, packer)?)),
            Command::Reserve(id, end) => runners.get_mut(&id).expect(OPENED).reserve(end)?,
            Command::Start { runner, work, is_steady } => {
                start(runners.get_mut(&runner).expect(OPENED), work, is_steady)?
            }
            Command::Close(id) => drop(runners.remove(&id)),
            Command::GatherUnitBytes => drop(model.unit_and_free_bytes()?),
            Command::GatherUsage => drop(model.usage()?),
        }
    }
}

/// Queues the part of some work that touches the layers or the cache. Sampling is rank 0's alone.
fn start(runner: &mut Runner, work: Work, is_steady: bool) -> Result<()> {
    match work {
        Work::CopyPage { pool, from, to } => runner.memory().cache.copy_page(pool, from, to),
        Work::ClearPages(pool, pages) => runner.memory().cache.clear_pages(pool, &pages),
        Work::Resume { slot, snapshot } => runner.resume(slot, snapshot),
        Work::Snapshot { slot, snapshot } => runner.snapshot(slot, snapshot),
        Work::Forward { decodes, .. } if is_steady => runner.decode_unpadded(&decodes),
        Work::Forward { decodes, prefills } => runner.forward(decodes, prefills).map(drop),
        Work::Recall { .. } => Ok(()),
        Work::Verify(_) => Err(Error::Unsupported(Ranks::NO_DRAFTS.to_owned())),
    }
}
