//! An LRU cache of the plans of small graphs, which take longer to plan than to run.

use std::hash::{Hash, Hasher};
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use super::region::RegionPlan;
use crate::Result;
use crate::graph::{Mark, Op};

/// The nodes of the largest graph whose plan is kept.
pub(super) const MAX_NODES: usize = 1024;
/// How many plans a stream keeps.
const MAX_PLANS: NonZeroUsize = NonZeroUsize::new(128).unwrap();

pub(super) struct PlanCache(Mutex<LruCache<Vec<u64>, Entry, FxBuildHasher>>);

struct Entry {
    plan: Arc<RegionPlan>,
    /// A key names the objects that ops share by their addresses, which no other object may get while it is in use.
    _ops: Vec<Op>,
}

/// Everything that a plan depends on, serialised in full, so that equal keys mean equal graphs.
pub(super) struct Key(Vec<u64>);

impl Key {
    pub fn with_capacity(nodes: usize) -> Key {
        Key(Vec::with_capacity(12 * nodes))
    }

    pub fn add(&mut self, part: impl Hash) {
        part.hash(self);
    }

    pub fn add_op(&mut self, op: &Op) {
        self.add(as_planned(op));
    }
}

/// All marks but one are the same to the compiler, and some hold closures that must not be kept alive.
fn as_planned(op: &Op) -> &Op {
    match op {
        Op::Mark(mark) if *mark != Mark::NoCse => &Op::Mark(Mark::Identity),
        _ => op,
    }
}

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            self.0.push(chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    fn write_usize(&mut self, word: usize) {
        self.0.push(word as u64);
    }

    fn write_u64(&mut self, word: u64) {
        self.0.push(word);
    }

    fn finish(&self) -> u64 {
        std::hash::BuildHasher::hash_one(&FxBuildHasher, &self.0)
    }
}

impl Default for PlanCache {
    fn default() -> PlanCache {
        PlanCache(Mutex::new(LruCache::with_hasher(MAX_PLANS, FxBuildHasher)))
    }
}

impl PlanCache {
    /// The plan that was kept for a graph of these `ops`, or else a new one.
    pub fn find_or_make<'a>(
        &self,
        Key(key): Key,
        ops: impl Iterator<Item = &'a Op>,
        make: impl FnOnce() -> Result<RegionPlan>,
    ) -> Result<Arc<RegionPlan>> {
        let mut plans = self.0.lock();
        if let Some(entry) = plans.get(&key) {
            return Ok(entry.plan.clone());
        }
        let plan = Arc::new(make()?);
        plans.put(key, Entry { plan: plan.clone(), _ops: ops.map(as_planned).cloned().collect() });
        Ok(plan)
    }
}
