//! Runs one plan repeatedly, as a single recording (on CUDA, a graph) whenever its buffers have their last addresses.
//!
//! Weights and state keep their addresses. A small input or result that moves is *staged*: the plan gets a staging
//! buffer for it, and the value is copied in or out. If a large one moves, the kernels are launched one by one.

use std::sync::Arc;

use super::debug::DEBUG;
use super::executable::{Executable, starts};
use super::pool::{Buffer, RecordingCell};
use super::queue::{Queue, Scratch};
use crate::Result;

/// The largest buffer that is cheaper to copy than to record anew for.
const MAX_STAGED: usize = 1 << 20;

/// What a plan does with an external buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Read,
    Updated,
    Written,
}

pub(super) struct Replay {
    executable: Executable,
    externals: Vec<External>,
    scratch: Arc<Scratch>,
    /// The allocations that the last run was bound to.
    last: Vec<u64>,
    /// The allocations that the recording is bound to.
    recorded: Vec<u64>,
    recording: Arc<RecordingCell>,
}

struct External {
    role: Role,
    staging: Option<Arc<Buffer>>,
}

impl Replay {
    pub fn new(queue: &Queue, executable: Executable, inputs: Vec<Role>) -> Replay {
        let roles = inputs.into_iter().chain(executable.fresh.iter().map(|_| Role::Written));
        let externals = roles.map(|role| External { role, staging: None }).collect();
        Replay {
            executable,
            externals,
            scratch: queue.scratch(),
            last: Vec::new(),
            recorded: Vec::new(),
            recording: Arc::default(),
        }
    }

    pub fn role(&self, external: usize) -> Role {
        self.externals[external].role
    }

    /// Queues one run on the plan's inputs, and returns the buffer of each kept value.
    pub fn run(&mut self, queue: &Queue, mut buffers: Vec<Arc<Buffer>>) -> Result<Vec<Arc<Buffer>>> {
        for &bytes in &self.executable.fresh {
            buffers.push(queue.allocate(bytes)?);
        }
        let arenas = self.arenas(queue)?;
        let bound = self.bind(queue, &buffers)?;
        for (external, buffer) in self.externals.iter().zip(&buffers) {
            if let External { role: Role::Read, staging: Some(staging) } = external {
                queue.backend.copy(&buffer.at(0), &staging.at(0), buffer.bytes)?;
            }
        }
        self.launch(queue, &bound, &arenas)?;
        for (external, buffer) in self.externals.iter().zip(&buffers) {
            if let External { role: Role::Written, staging: Some(staging) } = external {
                queue.backend.copy(&staging.at(0), &buffer.at(0), staging.bytes)?;
            }
        }
        Ok(self.executable.kept.iter().map(|&external| buffers[external].clone()).collect())
    }

    /// The queue's shared arenas, grown to what this plan needs.
    fn arenas(&self, queue: &Queue) -> Result<Vec<Arc<Buffer>>> {
        let mut shared = self.scratch.lock();
        let sizes = &self.executable.arenas.sizes;
        for (index, &bytes) in sizes.iter().enumerate() {
            if shared.get(index).is_none_or(|arena| arena.bytes < bytes) {
                shared.truncate(index);
                shared.push(queue.allocate(bytes)?);
            }
        }
        Ok(shared[..sizes.len()].to_vec())
    }

    /// The buffers that the kernels use: the given ones, or their staging buffers.
    fn bind(&mut self, queue: &Queue, buffers: &[Arc<Buffer>]) -> Result<Vec<Arc<Buffer>>> {
        let mut bound = Vec::with_capacity(buffers.len());
        for (index, (external, buffer)) in self.externals.iter_mut().zip(buffers).enumerate() {
            let moved = self.last.get(index).is_some_and(|&last| last != buffer.id());
            if moved && external.staging.is_none() && external.role != Role::Updated && buffer.bytes <= MAX_STAGED {
                external.staging = Some(queue.allocate(buffer.bytes)?);
            }
            bound.push(external.staging.as_ref().unwrap_or(buffer).clone());
        }
        Ok(bound)
    }

    /// Replays the recording if it fits, records if these buffers were also the last ones, and else just launches.
    fn launch(&mut self, queue: &Queue, bound: &[Arc<Buffer>], arenas: &[Arc<Buffer>]) -> Result<()> {
        let ids: Vec<u64> = bound.iter().chain(arenas).map(|buffer| buffer.id()).collect();
        if ids != self.recorded && ids == self.last && !DEBUG.time {
            let recording = queue.record(self.executable.commands(&starts(bound), &starts(arenas)))?.into();
            self.recording = Arc::new(RecordingCell::new(Some(recording)));
            self.recorded = ids.clone();
            bound.iter().chain(arenas).for_each(|buffer| buffer.add_recording(&self.recording));
        }
        let recording = self.recording.lock().clone().filter(|_| ids == self.recorded);
        self.last = ids;
        let Some(recording) = recording else { return self.executable.run(queue, bound, arenas) };
        self.executable.count_launches(queue);
        queue.submit(&recording)
    }
}
