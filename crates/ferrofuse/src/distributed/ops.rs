//! The collectives, as compositions of an [`Exchange`] and ordinary ops.
//!
//! Over MPI only bytes are moved, and each rank combines them in the order of the ranks. So every type works, half types
//! are summed in `f32`, and all ranks get the same bits.

use super::Group;
use super::exchange::{Exchange, Kind, first_element};
use crate::error::ensure;
use crate::{Array, DType, Result, Shape, s, shape};

/// Up to this size an all-reduce is one all-gather. A larger one is a reduce-scatter and then an all-gather.
const SMALL_BYTES: usize = 64 << 10;

/// An all-reduce: the sum of all ranks' arrays, on every rank. Integers wrap, and for `Bool` it is a logical or.
///
/// The gradient is the sum of all ranks' cotangents.
#[track_caller]
pub fn all_sum(x: &Array, group: &Group) -> Array {
    Array::op("all_sum", &[x], || {
        if group.sums_natively(x) {
            collective(Kind::Sum, x, x.shape(), group)
        } else {
            all_reduce(x, group, sum_in_order)
        }
    })
}

/// The element-wise maximum of all ranks' arrays, on every rank.
#[track_caller]
pub fn all_max(x: &Array, group: &Group) -> Array {
    Array::op("all_max", &[x], || all_extreme(x, group, |parts| parts.max(0)))
}

/// The element-wise minimum of all ranks' arrays, on every rank.
#[track_caller]
pub fn all_min(x: &Array, group: &Group) -> Array {
    Array::op("all_min", &[x], || all_extreme(x, group, |parts| parts.min(0)))
}

/// All ranks' arrays joined along the first axis, in the order of the ranks. Scalars become a vector.
#[track_caller]
pub fn all_gather(x: &Array, group: &Group) -> Array {
    Array::op("all_gather", &[x], || {
        let stacked = stacked(x, group)?;
        Ok(if x.ndim() == 0 { stacked } else { stacked.flatten_axes(0, 1) })
    })
}

/// A reduce-scatter: this rank's equal part of the first axis of [`all_sum`].
#[track_caller]
pub fn sum_scatter(x: &Array, group: &Group) -> Array {
    Array::op("sum_scatter", &[x], || {
        let size = group.size();
        let divides = x.ndim() > 0 && x.dim(0).is_multiple_of(size);
        ensure!(divides, Shape, "the first axis must divide among the {size} ranks");
        reduce_scatter(&x.reshape([&[size, x.dim(0) / size], &x.shape()[1..]].concat()), group)
    })
}

/// The array of the rank `root`, on every rank. The others give one of the same shape and type.
#[track_caller]
pub fn broadcast(x: &Array, root: usize, group: &Group) -> Array {
    Array::op("broadcast", &[x], || {
        ensure!(root < group.size(), Value, "a group of {} has no rank {root}", group.size());
        if group.is_local_for(x) { Ok(x.clone()) } else { collective(Kind::Broadcast(root), x, x.shape(), group) }
    })
}

/// The array itself, whose evaluation sends it to another rank. That may wait until the other receives it.
///
/// Its gradient includes what comes back from the other's [`recv_like`], so a loss must then use the result.
#[track_caller]
pub fn send(x: &Array, to: usize, group: &Group) -> Array {
    Array::op("send", &[x], || {
        check_peer(to, group)?;
        Exchange::new(Kind::Send(to), x.shape(), x.dtype(), group).apply_in_order(x)
    })
}

/// The next array that another rank sends to this one, on the current device.
#[track_caller]
pub fn recv(shape: impl Shape, dtype: DType, from: usize, group: &Group) -> Array {
    Array::op("recv", &[], || recv_like(&Array::zeros(shape, dtype), from, group).checked())
}

/// [`recv`] with the shape, the type and the device of an array. A gradient for that array sends the cotangent back.
#[track_caller]
pub fn recv_like(like: &Array, from: usize, group: &Group) -> Array {
    Array::op("recv_like", &[like], || {
        check_peer(from, group)?;
        let exchange = Exchange::new(Kind::Receive(from), like.shape(), like.dtype(), group);
        exchange.apply_in_order(&first_element(like))
    })
}

fn check_peer(peer: usize, group: &Group) -> Result<()> {
    ensure!(peer < group.size(), Value, "a group of {} has no rank {peer}", group.size());
    ensure!(peer != group.rank(), Value, "rank {peer} cannot send to itself");
    Ok(())
}

fn all_extreme(x: &Array, group: &Group, combine: fn(&Array) -> Array) -> Result<Array> {
    // Checked here, so that a group of one refuses what a larger group would.
    ensure!(!x.is_complex(), DType, "complex numbers have no order");
    all_reduce(x, group, combine)
}

/// `combine` takes one array for each rank along a first axis.
fn all_reduce(x: &Array, group: &Group, combine: fn(&Array) -> Array) -> Result<Array> {
    let size = group.size();
    if group.is_local_for(x) {
        return Ok(x.clone());
    }
    if size <= 2 || x.nbytes() <= SMALL_BYTES || group.nccl_for(x.device()).is_some() {
        return Ok(combine(&stacked(x, group)?));
    }
    // Each rank combines one part, so it sends twice the array, however many ranks there are.
    let padding = x.size().next_multiple_of(size) - x.size();
    let parts = x.flatten().pad(&[(0, padding)]).reshape(shape![size, -1]);
    let own = combine(&collective(Kind::AllToAll, &parts, parts.shape(), group)?);
    Ok(stacked(&own, group)?.flatten().slice(s![..x.size()]).reshape(x.shape()))
}

/// All ranks' arrays along a new first axis.
pub(super) fn stacked(x: &Array, group: &Group) -> Result<Array> {
    let shape = [&[group.size()], x.shape()].concat();
    if group.is_local_for(x) { x.broadcast_to(shape).checked() } else { collective(Kind::Gather, x, &shape, group) }
}

/// A reduce-scatter: the sum of all ranks' `parts[rank]`, where the first axis has one part for each rank.
pub(super) fn reduce_scatter(parts: &Array, group: &Group) -> Result<Array> {
    if group.is_local_for(parts) {
        parts.slice(s![0]).checked()
    } else if group.sums_natively(parts) {
        collective(Kind::SumScatter, parts, &parts.shape()[1..], group)
    } else if group.nccl_for(parts.device()).is_some() {
        sum_in_order(&stacked(parts, group)?.slice(s![.., group.rank()])).checked()
    } else {
        sum_in_order(&collective(Kind::AllToAll, parts, parts.shape(), group)?).checked()
    }
}

/// The sum along the first axis, term by term. A reduction would leave the order of its terms to the kernel that it is fused into.
fn sum_in_order(parts: &Array) -> Array {
    if parts.dtype() == DType::Bool {
        return parts.any(0);
    }
    let wide = if parts.dtype().is_half() { parts.astype(DType::F32) } else { parts.clone() };
    let mut sum = wide.slice(s![0]);
    for rank in 1..parts.dim(0) {
        sum += wide.slice(s![rank]);
    }
    sum.astype(parts.dtype())
}

/// An exchange among all ranks.
pub(super) fn collective(kind: Kind, x: &Array, shape: &[usize], group: &Group) -> Result<Array> {
    Exchange::new(kind, shape, x.dtype(), group).apply_in_order(x)
}

impl Group {
    /// Whether nothing has to move. NCCL runs a group of one only where it was asked to.
    fn is_local_for(&self, x: &Array) -> bool {
        x.size() == 0 || (self.size() == 1 && self.nccl_for(x.device()).is_none())
    }

    fn sums_natively(&self, x: &Array) -> bool {
        x.size() > 0 && x.dtype().is_float() && self.nccl_for(x.device()).is_some()
    }
}
