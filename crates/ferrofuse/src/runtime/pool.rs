//! A caching allocator: keeps freed device memory for reuse, and counts what is in use.
//!
//! A queue runs its work in order, so a buffer can be handed out again as soon as the host has dropped it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use ferrofuse_ir::{Backend, BackendError, Binding, Memory};
use parking_lot::Mutex;

use super::command::Command;
use crate::Result;
use crate::error::bail;
use crate::ordering::argsort;

/// This many bytes may stay cached, however few have been in use.
const CACHE_FLOOR: usize = 64 << 20;

/// The bytes that a device's arrays take, from [`Device::memory`](crate::Device::memory).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// Held by arrays and compiled functions.
    pub active: usize,
    /// Freed, and kept for reuse.
    pub cached: usize,
    /// The most that has been active since [`Device::reset_peak`](crate::Device::reset_peak).
    pub peak: usize,
    /// Held in the host's memory by [offloaded](crate::Array::offload) arrays, and not counted in the other fields.
    pub offloaded: usize,
}

pub(super) struct Pool(Mutex<State>);

struct State {
    usage: MemoryUsage,
    /// The peak that no reset lowers.
    high_water: usize,
    cache_limit: usize,
    memory_limit: usize,
    /// By size, and then by the time of release, latest first.
    cache: BTreeMap<(usize, u64), Arc<Block>>,
    /// Counts down with each release.
    clock: u64,
}

/// Device memory that returns to its pool when it is dropped.
pub(crate) struct Buffer {
    block: Arc<Block>,
    pool: Arc<Pool>,
    /// The bytes that were asked for.
    pub bytes: usize,
    /// Whether its own queue is the only one to use it, and may write to it.
    private: AtomicBool,
    /// Whether it is in the host's memory.
    pub is_offloaded: bool,
}

/// One allocation of the back end.
struct Block {
    id: u64,
    memory: Memory,
    recordings: Mutex<Vec<Weak<RecordingCell>>>,
}

/// Holds a recording until an allocation that it uses is freed, so that recordings never keep memory alive.
pub(super) type RecordingCell = Mutex<Option<Arc<[Command]>>>;

impl Pool {
    pub fn new() -> Arc<Pool> {
        Arc::new(Pool(Mutex::new(State {
            usage: MemoryUsage::default(),
            high_water: 0,
            cache_limit: usize::MAX,
            memory_limit: usize::MAX,
            cache: BTreeMap::new(),
            clock: u64::MAX,
        })))
    }

    pub fn allocate(self: &Arc<Pool>, backend: &dyn Backend, bytes: usize) -> Result<Arc<Buffer>> {
        let size = bytes.next_multiple_of(Binding::ALIGNMENT);
        let mut state = self.0.lock();
        let MemoryUsage { active, .. } = state.usage;
        if active.saturating_add(size) > state.memory_limit {
            bail!(OutOfMemory, "{size} bytes beside the {active} in use pass the limit of {}", state.memory_limit);
        }
        let block = match state.take_cached(size) {
            Some(block) => block,
            None => Block::new(state.allocate(backend, size)?),
        };
        Ok(self.activate(&mut state, block, bytes, true))
    }

    /// Pinned host memory that kernels can read. It is written once, and never reused.
    pub fn allocate_on_host(self: &Arc<Pool>, backend: &dyn Backend, bytes: usize) -> Result<Arc<Buffer>> {
        let size = bytes.next_multiple_of(Binding::ALIGNMENT);
        let attempt = backend.allocate_on_host(size);
        if let Err(BackendError::OutOfMemory(_)) = attempt {
            let pinned = self.usage().offloaded;
            bail!(OutOfMemory, "out of memory: the host cannot pin {size} bytes beside the {pinned} that it has");
        }
        let (block, private) = (Block::new(attempt?), AtomicBool::new(false));
        self.0.lock().usage.offloaded += size;
        Ok(Arc::new(Buffer { block, pool: self.clone(), bytes, private, is_offloaded: true }))
    }

    /// Counts read-only memory that the back end did not allocate.
    pub fn adopt(self: &Arc<Pool>, memory: Memory) -> Arc<Buffer> {
        let bytes = memory.bytes;
        self.activate(&mut self.0.lock(), Block::new(memory), bytes, false)
    }

    fn activate(self: &Arc<Pool>, state: &mut State, block: Arc<Block>, bytes: usize, private: bool) -> Arc<Buffer> {
        state.usage.active += block.memory.bytes;
        state.usage.peak = state.usage.peak.max(state.usage.active);
        state.high_water = state.high_water.max(state.usage.active);
        Arc::new(Buffer { block, pool: self.clone(), bytes, private: AtomicBool::new(private), is_offloaded: false })
    }

    pub fn usage(&self) -> MemoryUsage {
        self.0.lock().usage
    }

    pub fn reset_peak(&self) {
        let usage = &mut self.0.lock().usage;
        usage.peak = usage.active;
    }

    pub fn set_cache_limit(&self, bytes: usize) {
        let mut state = self.0.lock();
        state.cache_limit = bytes;
        state.trim_cache(bytes);
    }

    pub fn set_memory_limit(&self, bytes: usize) {
        self.0.lock().memory_limit = bytes;
    }

    pub fn memory_limit(&self) -> Option<usize> {
        Some(self.0.lock().memory_limit).filter(|&limit| limit != usize::MAX)
    }

    pub fn clear_cache(&self) {
        self.0.lock().trim_cache(0);
    }
}

impl State {
    /// The smallest cached block that holds `size` bytes and wastes little.
    fn take_cached(&mut self, size: usize) -> Option<Arc<Block>> {
        let (&key, _) = self.cache.range((size, 0)..=(size.saturating_add(size / 16), u64::MAX)).next()?;
        self.usage.cached -= key.0;
        self.cache.remove(&key)
    }

    /// New memory. The cache shrinks first, so that the pool stays within one and a half times its greatest need.
    fn allocate(&mut self, backend: &dyn Backend, size: usize) -> Result<Memory> {
        let active = self.usage.active.saturating_add(size);
        let need = self.high_water.max(active);
        self.trim_cache((need - active + need / 2).max(CACHE_FLOOR).min(self.memory_limit - active));
        let attempt = backend.allocate(size).or_else(|_| {
            self.trim_cache(0);
            backend.wait(&backend.fence()?)?;
            backend.allocate(size)
        });
        if let Err(BackendError::OutOfMemory(_)) = attempt {
            let (name, active) = (&backend.capabilities().description, self.usage.active);
            bail!(OutOfMemory, "out of memory: no room for {size} bytes beside the {active} in use on {name}");
        }
        Ok(attempt?)
    }

    /// Frees the least recently used blocks, until at most `limit` bytes are cached.
    fn trim_cache(&mut self, limit: usize) {
        if self.usage.cached <= limit {
            return;
        }
        let keys: Vec<(usize, u64)> = self.cache.keys().copied().collect();
        let times: Vec<u64> = keys.iter().map(|&(_, time)| time).collect();
        let mut newest_first = argsort(&times);
        while self.usage.cached > limit
            && let Some(key) = newest_first.pop().map(|at| keys[at])
        {
            self.cache.remove(&key);
            self.usage.cached -= key.0;
        }
    }
}

impl Block {
    fn new(memory: Memory) -> Arc<Block> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Block { id: NEXT.fetch_add(1, Ordering::Relaxed), memory, recordings: Mutex::default() })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.recordings.get_mut().iter().filter_map(Weak::upgrade).for_each(|cell| *cell.lock() = None);
    }
}

impl Buffer {
    /// Identifies the allocation. No id is ever reused.
    pub(super) fn id(&self) -> u64 {
        self.block.id
    }

    pub(super) fn at(&self, offset: usize) -> Binding {
        Binding { memory: self.block.memory.clone(), offset }
    }

    pub(super) fn is_private(&self) -> bool {
        self.private.load(Ordering::Relaxed)
    }

    /// From now on the buffer is neither overwritten nor reused, so other queues may read it.
    pub(super) fn retire(&self) {
        self.private.store(false, Ordering::Relaxed);
    }

    pub(super) fn add_recording(&self, cell: &Arc<RecordingCell>) {
        let mut recordings = self.block.recordings.lock();
        recordings.retain(|known| known.strong_count() > 0);
        recordings.push(Arc::downgrade(cell));
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (size, mut state) = (self.block.memory.bytes, self.pool.0.lock());
        if self.is_offloaded {
            state.usage.offloaded -= size;
            return;
        }
        state.usage.active -= size;
        if self.is_private() && state.usage.cached + size <= state.cache_limit {
            state.usage.cached += size;
            state.clock -= 1;
            let key = (size, state.clock);
            state.cache.insert(key, self.block.clone());
        }
    }
}
