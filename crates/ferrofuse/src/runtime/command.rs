//! What a plan gives to a queue: launches, and the steps between them that no recording of a back end can hold.

use std::sync::Arc;

use ferrofuse_ir::{Binding, Dims, Launch, Param, Program, Recording};

use super::queue::Queue;
use crate::graph::{CustomOp, Shared};
use crate::{DType, Device, HostArray, Result};

/// One piece of work, bound to memory.
#[derive(Clone)]
pub(crate) enum Command {
    Launch(Launch),
    Replay(Recording),
    Copy {
        from: Binding,
        to: Binding,
        bytes: usize,
    },
    /// A copy that starts after the commands before it, and runs concurrently with those after it.
    Prefetch {
        from: Binding,
        to: Binding,
        bytes: usize,
    },
    /// Makes later commands wait for those copies.
    AwaitPrefetches,
    /// These commands, repeated this many times.
    Repeat(usize, Vec<Command>),
    /// A host function on its inputs and then its results.
    Host(Arc<CustomCall>, Vec<Binding>),
}

/// The counterpart of a compiled kernel for a [`Custom`](crate::Custom) op.
pub(crate) trait Routine: Send + Sync {
    /// The bytes of scratch memory that a run needs.
    fn workspace(&self) -> usize {
        0
    }

    /// How many kernels the device runs for it.
    fn launches(&self) -> usize {
        0
    }

    /// The labels of the kernels inside it, if kernels are timed.
    fn labels(&self) -> Vec<&str> {
        Vec::new()
    }

    /// One run on the inputs, which it only reads, and then the results. Each is row-major.
    fn commands(&self, bindings: Vec<Binding>, workspace: Option<Binding>) -> Vec<Command>;
}

impl Routine for Program {
    fn workspace(&self) -> usize {
        self.workspace
    }

    fn launches(&self) -> usize {
        self.device_launches
    }

    fn commands(&self, bindings: Vec<Binding>, workspace: Option<Binding>) -> Vec<Command> {
        vec![Command::Launch(Launch { program: self.clone(), bindings, workspace })]
    }
}

/// A [`Custom`](crate::Custom) op with the shape and type of each input and result.
pub(crate) struct CustomCall {
    pub op: Shared<CustomOp>,
    pub inputs: Vec<(Dims, DType)>,
    pub results: Vec<(Dims, DType)>,
}

impl CustomCall {
    /// The op's own routine for this device, or else its host function.
    pub(super) fn routine(self: &Arc<Self>, device: &Device) -> Result<Box<dyn Routine>> {
        let params = |arrays: &[(Dims, DType)]| arrays.iter().map(param).collect::<Vec<_>>();
        let own = match &*self.op {
            CustomOp::Queued(op) => op.routine(device, &params(&self.inputs), &params(&self.results))?,
            CustomOp::Host(_) => None,
        };
        Ok(own.unwrap_or_else(|| Box::new(self.clone())))
    }

    fn run_on_host(&self, queue: &Queue, bindings: &[Binding]) -> Result<()> {
        let bytes = self.inputs.iter().chain(&self.results).map(|array| param(array).bytes());
        let ranges: Vec<(&Binding, usize)> = bindings.iter().zip(bytes).collect();
        let (read, written) = ranges.split_at(self.inputs.len());
        let mut outcome = Ok(());
        queue.backend.on_host(read, written, &mut |inputs, results| {
            outcome = self.op.run(&described(&self.inputs, inputs), &mut described(&self.results, results));
        })?;
        outcome
    }
}

impl Routine for Arc<CustomCall> {
    fn commands(&self, bindings: Vec<Binding>, _: Option<Binding>) -> Vec<Command> {
        vec![Command::Host(self.clone(), bindings)]
    }
}

fn param((shape, dtype): &(Dims, DType)) -> Param {
    Param::bound(*dtype, shape.iter().product())
}

fn described<Bytes>(arrays: &[(Dims, DType)], bytes: Vec<Bytes>) -> Vec<HostArray<'_, Bytes>> {
    arrays.iter().zip(bytes).map(|((shape, dtype), bytes)| HostArray { shape, dtype: *dtype, bytes }).collect()
}

impl Queue {
    /// Queues commands. It waits only at a host function.
    pub(super) fn submit(&self, commands: &[Command]) -> Result<()> {
        commands.iter().try_for_each(|command| match command {
            Command::Launch(launch) => Ok(self.backend.launch(launch)?),
            Command::Replay(recording) => Ok(self.backend.replay(recording)?),
            Command::Copy { from, to, bytes } => Ok(self.backend.copy(from, to, *bytes)?),
            Command::Prefetch { from, to, bytes } => {
                self.prefetch_stream()?.wait_for_stream(&*self.backend, &self.backend.fence()?)?;
                Ok(self.prefetch_stream()?.copy(from, to, *bytes)?)
            }
            Command::AwaitPrefetches => {
                Ok(self.backend.wait_for_stream(self.prefetch_stream()?, &self.prefetch_stream()?.fence()?)?)
            }
            Command::Repeat(count, body) => (0..*count).try_for_each(|_| self.submit(body)),
            Command::Host(call, bindings) => call.run_on_host(self, bindings),
        })
    }

    /// The same work, with each run of launches as one recording.
    pub(super) fn record(&self, commands: Vec<Command>) -> Result<Vec<Command>> {
        let (mut recorded, mut launches) = (Vec::new(), Vec::new());
        let mut commands = commands.into_iter().peekable();
        while let Some(command) = commands.next() {
            match command {
                Command::Launch(launch) => {
                    launches.push(launch);
                    if !matches!(commands.peek(), Some(Command::Launch(_))) {
                        recorded.push(Command::Replay(self.backend.record(std::mem::take(&mut launches))?));
                    }
                }
                Command::Repeat(count, body) => recorded.push(Command::Repeat(count, self.record(body)?)),
                other => recorded.push(other),
            }
        }
        Ok(recorded)
    }
}
