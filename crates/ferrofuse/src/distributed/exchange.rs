//! The one primitive that crosses ranks.

use std::sync::Arc;

use ferrofuse_ir::Param;

use super::Group;
use super::group::next_length;
use super::mpi::Tag;
use super::ops::{all_sum, collective, recv_like, reduce_scatter, send, stacked};
use crate::error::ensure;
use crate::graph::QueuedCustom;
use crate::ops::literal;
use crate::runtime::Routine;
use crate::{Array, Custom, DType, Device, HostArray, Result, s, r#where};

/// How the result on each rank follows from the inputs of all.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    /// All-gather: the inputs along a new first axis.
    Gather,
    /// Part `i` of the first axis is this rank's part of the input of rank `i`. Only MPI has it.
    AllToAll,
    /// All-reduce by a sum. Only NCCL has it.
    Sum,
    /// Reduce-scatter: the sum of this rank's parts of the first axis, without that axis. Only NCCL has it.
    SumScatter,
    /// The input of this rank. That of any other is not read, and may have any shape.
    Broadcast(usize),
    /// The input, which also goes to this rank.
    Send(usize),
    /// What this rank sends. The input is not read: it only ties the result to a transform.
    Receive(usize),
}

/// A sequence of exchanges that the ranks match up by their order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Channel {
    Collectives,
    To(usize),
    From(usize),
}

impl Kind {
    fn channel(self) -> Channel {
        match self {
            Kind::Send(to) => Channel::To(to),
            Kind::Receive(from) => Channel::From(from),
            _ => Channel::Collectives,
        }
    }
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

    pub fn apply(mut self, input: &Array) -> Result<Array> {
        if self.shape.contains(&0) {
            return input.device().scope(|| Array::zeros(self.shape, self.dtype)).checked();
        }
        let is_complex = self.dtype == DType::C64;
        if is_complex {
            self.shape.push(2);
            self.dtype = DType::F32;
        }
        Ok(Array::custom_on_queue(self, &[input.lowered()])?.remove(0).raised(is_complex))
    }

    /// [`Exchange::apply`], such that evaluating the result first runs what is pending on its channel, and the pending
    /// collectives. Under a transform only the graph itself gives the order.
    ///
    /// A receive does not wait for an earlier send, so two ranks can swap arrays by evaluating them in opposite orders.
    pub fn apply_in_order(self, input: &Array) -> Result<Array> {
        if input.0.trace().is_some() || self.shape.contains(&0) {
            return self.apply(input);
        }
        let (group, channel) = (self.group.clone(), self.kind.channel());
        let mut pending = Vec::new();
        for (other, node) in group.0.latest.lock().iter() {
            if [channel, Channel::Collectives].contains(other) {
                pending.extend(node.upgrade().map(Array));
            }
        }
        pending.retain(|array| array.0.storage().is_none());
        let result = self.apply(&input.depends(&pending))?;
        if result.0.trace().is_none() {
            let mut latest = group.0.latest.lock();
            latest.retain(|(other, _)| *other != channel);
            // The handle of a complex array may be dropped while its pairs are still pending.
            latest.push((channel, Arc::downgrade(&result.lowered().0)));
        }
        Ok(result)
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
        self.group.with_mpi(peer, result.len(), |comm, pause| match self.kind {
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
            Kind::Gather => reduce_scatter(cotangent, group)?,
            Kind::AllToAll => collective(Kind::AllToAll, cotangent, cotangent.shape(), group)?,
            Kind::Sum | Kind::Broadcast(_) => all_sum(cotangent, group),
            Kind::SumScatter => stacked(cotangent, group)?,
            Kind::Send(to) => cotangent + recv_like(cotangent, to, group),
            Kind::Receive(from) => send(cotangent, from, group),
        };
        if self.reads_input() {
            return Ok(vec![Some(pulled.checked()?)]);
        }
        // The gradient is zero, but must depend on the exchange, which the other ranks wait for. A product with 0 would
        // turn an infinite cotangent into NaN.
        let zero = r#where(&Array::scalar(false), first_element(&pulled), literal(0));
        Ok(vec![Some(zero.astype(input.dtype()).sum(..).broadcast_to(input.shape()).checked()?)])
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

/// The first element as a vector, which is empty if the array is.
pub(super) fn first_element(x: &Array) -> Array {
    x.flatten().slice(s![..1])
}
