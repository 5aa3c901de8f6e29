//! The one primitive that crosses ranks.

use ferrofuse_ir::Param;

use super::Group;
use super::group::next_length;
use super::mpi::Tag;
use super::ops::{all_sum, collective, recv_like, send, stacked, summed_part};
use crate::error::ensure;
use crate::graph::QueuedCustom;
use crate::runtime::Routine;
use crate::{Array, Custom, DType, Device, HostArray, Result, s};

/// How the result on each rank follows from the inputs of all.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    /// The inputs along a new first axis.
    Gather,
    /// Part `i` of the first axis is this rank's part of the input of rank `i`. Only MPI has it.
    AllToAll,
    /// Only NCCL has it.
    Sum,
    /// The sum of this rank's parts of the first axis, without that axis. Only NCCL has it.
    SumScatter,
    /// The input of this rank. That of any other is not read, and may have any shape.
    Broadcast(usize),
    /// The input, which also goes to this rank.
    Send(usize),
    /// What this rank sends. The input is not read: it only ties the result to a transform.
    Receive(usize),
}

/// An op of one input, with a result of this shape and type.
pub(super) struct Exchange {
    kind: Kind,
    shape: Vec<usize>,
    dtype: DType,
    group: Group,
}

impl Exchange {
    pub fn new(kind: Kind, shape: &[usize], dtype: DType, group: &Group) -> Exchange {
        Exchange { kind, shape: shape.to_vec(), dtype, group: group.clone() }
    }

    pub fn apply(self, input: &Array) -> Result<Array> {
        if self.shape.contains(&0) {
            return input.device().scope(|| Array::zeros(self.shape, self.dtype)).checked();
        }
        let is_complex = self.dtype == DType::C64;
        let pairs = || Exchange::new(self.kind, &[&self.shape[..], &[2]].concat(), DType::F32, &self.group);
        let exchange = if is_complex { pairs() } else { self };
        Ok(Array::custom_on_queue(exchange, &[input.lowered()])?.remove(0).raised(is_complex))
    }

    fn reads_input(&self) -> bool {
        match self.kind {
            Kind::Broadcast(root) => root == self.group.rank(),
            kind => !matches!(kind, Kind::Receive(_)),
        }
    }
}

impl QueuedCustom for Exchange {
    fn routine(&self, device: &Device, inputs: &[Param], results: &[Param]) -> Result<Option<Box<dyn Routine>>> {
        self.group.nccl_for(device).map(|nccl| nccl.routine(self.kind, inputs[0], results[0])).transpose()
    }
}

impl Custom for Exchange {
    fn name(&self) -> &'static str {
        match self.kind {
            Kind::Gather => "all_gather",
            Kind::AllToAll => "all_to_all",
            Kind::Sum => "all_sum",
            Kind::SumScatter => "sum_scatter",
            Kind::Broadcast(_) => "broadcast",
            Kind::Send(_) => "send",
            Kind::Receive(_) => "recv",
        }
    }

    fn results(&self, _: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>> {
        Ok(vec![(self.shape.clone(), self.dtype)])
    }

    fn is_ordered(&self) -> bool {
        true
    }

    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        let (input, result) = (inputs[0].bytes, &mut *results[0].bytes);
        {
            let mut traffic = self.group.0.traffic.lock();
            traffic.calls += 1;
            traffic.bytes += if self.reads_input() { input.len() as u64 } else { 0 };
        }
        let peer = if let Kind::Send(peer) | Kind::Receive(peer) = self.kind { Some(peer) } else { None };
        self.group.with_mpi(peer, |comm, pause| match self.kind {
            Kind::Gather => comm.all_gather(input, result, pause),
            Kind::AllToAll => comm.all_to_all(input, result, pause),
            Kind::Broadcast(root) => {
                if root == comm.rank {
                    result.copy_from_slice(input);
                }
                comm.broadcast(result, root, pause)
            }
            Kind::Send(to) => comm.send(input, to, Tag::Array, pause).map(|()| result.copy_from_slice(input)),
            Kind::Receive(from) => {
                let (sent, wanted) = (next_length(comm, from, Tag::Array, pause)?, result.len());
                ensure!(
                    sent == wanted,
                    Shape,
                    "rank {from} sent an array of {sent} bytes, where {wanted} were expected"
                );
                comm.receive(result, from, Tag::Array, pause)
            }
            Kind::Sum | Kind::SumScatter => unreachable!("only arrays that NCCL carries are summed on the way"),
        });
        Ok(())
    }

    fn vjp(
        &self,
        inputs: &[Array],
        _: &[Array],
        cotangents: &[Option<Array>],
        _: &[bool],
    ) -> Result<Vec<Option<Array>>> {
        let (input, group) = (&inputs[0], &self.group);
        let Some(cotangent) = &cotangents[0] else { return Ok(vec![None]) };
        let pulled = match self.kind {
            Kind::Gather => summed_part(cotangent, group)?,
            Kind::AllToAll => collective(Kind::AllToAll, cotangent, cotangent.shape(), group)?,
            Kind::Sum | Kind::Broadcast(_) => all_sum(cotangent, group),
            Kind::SumScatter => stacked(cotangent, group)?,
            Kind::Send(to) => cotangent + recv_like(cotangent, to, group),
            Kind::Receive(from) => send(cotangent, from, group),
        };
        // An input that is not read has no gradient, but the other ranks wait for this one's part in theirs.
        let zeros = || (first_element(&pulled) * 0.0).astype(input.dtype()).sum(..).broadcast_to(input.shape());
        Ok(vec![Some(if self.reads_input() { pulled.clone() } else { zeros() }.checked()?)])
    }

    fn vmap(&self, inputs: &[Array], _: &[bool]) -> Result<Vec<Array>> {
        // An axis of ranks stays the first.
        let input_has_ranks = matches!(self.kind, Kind::AllToAll | Kind::SumScatter);
        let result_has_ranks = matches!(self.kind, Kind::AllToAll | Kind::Gather);
        let mut shape = self.shape.clone();
        shape.insert(result_has_ranks.into(), inputs[0].dim(0));
        let input = if input_has_ranks { inputs[0].swapaxes(0, 1) } else { inputs[0].clone() };
        let result = Exchange::new(self.kind, &shape, self.dtype, &self.group).apply(&input)?;
        Ok(vec![if result_has_ranks { result.swapaxes(0, 1) } else { result }])
    }
}

/// As a vector, which is empty if the array is.
pub(super) fn first_element(x: &Array) -> Array {
    x.flatten().slice(s![..1])
}
