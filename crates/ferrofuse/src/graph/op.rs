//! The primitives. Every other op is a composition of these.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use ferrofuse_ir::{BinaryOp, Body, Dims, Format, ReduceOp, Scalar, Slide, UnaryOp};

use super::{AttentionParams, CustomOp, HostSource, Mark};
use crate::runtime::Function;
use crate::slice::Window;

/// How a node follows from its inputs. The node holds the shape and the type of the result.
///
/// Primitives neither broadcast nor promote: the ops that build them have done that. No input or result is empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// One value everywhere, which kernels take as an argument.
    Constant(Scalar),
    /// One value everywhere that never varies between calls, so kernels may hold it in their code.
    Literal(Scalar),
    /// Each element's row-major position, as `I32` or `I64`.
    Iota,
    /// Row-major bytes on the host, fetched when the node is evaluated.
    Host(Shared<dyn HostSource>),
    /// An input of a function being traced, which has no value.
    Placeholder,

    /// The input, in row-major memory of its own.
    Copy,
    /// A function of each element.
    Unary(UnaryOp),
    /// A function of each pair of elements.
    Binary(BinaryOp),
    /// [`Op::Binary`] with an [`Op::Constant`] on the right, as one node. It is never traced, so transforms skip it.
    WithConstant(BinaryOp, Scalar),
    /// `[condition, where true, where false]`.
    Select,
    /// Each element converted to the node's type.
    Cast,
    /// Each element's bits as the node's type.
    Bitcast,

    /// The same elements in the node's shape.
    Reshape,
    /// Axis `i` is the input's axis `order[i]`.
    Transpose(Dims),
    /// Axes of size 1 repeated, and leading ones added.
    Broadcast,
    /// A window of the input, of the same rank.
    Slice(Box<Window>),

    /// The input reduced along these axes, in ascending order, which keep size 1. Not for half types.
    Reduce(ReduceOp, Dims),
    /// The inclusive scan along the middle of three axes. Not for half types.
    Scan(ReduceOp),
    /// The stable ascending order along the last of two axes, as `I32`.
    ArgSort,
    /// `[rows, length]` of `f32` or a half type to this many of each row's largest elements and their `I32` positions.
    TopK(usize),

    /// `[source, indices..]`, all of one rank, with an `I32` or `I64` array of the node's shape for each of these axes.
    /// Along them an element comes from the position that its index names, clamped; along the others from its own.
    Gather(Dims),
    /// `[base, update, indices..]`: the base with each element of the update where [`Op::Gather`] would find it.
    /// The positions are distinct; those outside the base are dropped.
    Put(Dims),
    /// `[base, update]`: the base with the update in this window.
    SliceUpdate(Box<Window>),
    /// `[base, indices, updates]`, each of three axes, as [`ferrofuse_ir::Scatter`] defines it.
    Scatter(Option<ReduceOp>),

    /// `[lhs, rhs]` with the same batch axes, or `[lhs, rhs, routing]`, as [`ferrofuse_ir::Matmul`] defines it.
    Matmul,
    /// `[input, words]`, then any scales and biases that are stored outside the blocks, and then `routing` if there is one, as
    /// [`ferrofuse_ir::Product`] defines it. Only where the device has a kernel for it.
    PackedMatmul(Format),
    /// `[image, filters]`, as [`ferrofuse_ir::Product::convolution`] defines it.
    Convolution(Box<[Slide]>),
    /// `[cotangent, image]`, as [`ferrofuse_ir::Product::filter_gradient`] defines it.
    FilterGradient(Box<[Slide]>),
    /// [`AttentionInputs`](super::AttentionInputs) to `out`, or to `[out, log_sum_exp]`, as [`ferrofuse_ir::Attention`]
    /// defines it.
    Attention(Box<AttentionParams>),
    /// `[q, k, v, g, beta, state]` and any slots to `[out, state]`, as [`ferrofuse_ir::DeltaRule`] defines it.
    DeltaRule { normalizes: bool },
    /// A kernel of the user's own, with several results. The body's parameters are the inputs and then the results. An
    /// input's first axes are those of the body, and its last are named by the indirect parts of its load.
    Kernel(Shared<Body>),
    /// An op with rules of its own, and several results.
    Custom(Shared<CustomOp>),

    /// The last input, with an annotation for the transforms. The inputs before it are scheduled first, but not read.
    Mark(Mark),
    /// One result of the input, a node with several.
    Output(usize),
    /// The input on the node's device.
    Transfer,
    /// These bytes, or else the input, in pinned host memory that the node's device can read. It is never traced.
    Offload(Option<Shared<dyn HostSource>>),
    /// A compiled function of these arguments, with several results.
    Call(Shared<Function>),
}

impl Op {
    /// Whether it is, or runs, an op for which [`Custom::is_ordered`](super::Custom::is_ordered) holds.
    pub fn is_ordered(&self) -> bool {
        match self {
            Op::Custom(op) => op.is_ordered(),
            Op::Call(function) => function.is_ordered,
            _ => false,
        }
    }
}

/// An object that several nodes refer to, equal only to itself.
pub(crate) struct Shared<T: ?Sized>(pub Arc<T>);

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Shared(self.0.clone())
    }
}

impl<T: ?Sized> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: ?Sized> Eq for Shared<T> {}

impl<T: ?Sized> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).addr().hash(state);
    }
}

impl<T: ?Sized> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
