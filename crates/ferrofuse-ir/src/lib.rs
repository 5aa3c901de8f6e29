//! The kernel IR and the back-end interface of ferrofuse.
//!
//! The compiler in `ferrofuse` turns a lazy graph into [`Kernel`]s; a [`Backend`] compiles and runs them. This crate
//! is the contract between the two. Programs use it through `ferrofuse`, which re-exports what is meant for them.
//!
//! | term | meaning |
//! | --- | --- |
//! | [anchor](Anchor) | the main operation of a kernel, around which others are fused |
//! | [body](Body) | an SSA program that runs at each *point* of an index space |
//! | [product](Product) | a matmul with its prologue and epilogues; its *rows*, *width* and *depth* are M, N and K |
//! | line | the K elements of one row of the input, or of one output column of a weight |
//! | routing | the expert of a mixture of experts that each row is multiplied by |
//! | [packed](Packing) | quantised, in the blocks of a [`Format`] |

#![forbid(unsafe_code)]

mod anchor;
mod apply;
mod backend;
mod body;
#[cfg(feature = "conformance")]
pub mod conformance;
mod convolution;
mod delta_scratch;
mod dtype;
mod format;
mod interpret;
mod kernel;
mod layout;
mod ops;
mod packed;
mod print;
mod product;
mod scalar;
mod score;
mod unroll;
mod verify;

pub use anchor::{Attention, DeltaRule, Scan, Scatter, Sort, Tensor};
pub use backend::{
    Backend, BackendError, Binding, Capabilities, Fence, Handle, HostBytes, HostFunction, Launch, Memory, Program,
    Recording, Result,
};
pub use body::{Access, Affine, Body, Expr, Indirect, Instr, Store, Value};
pub use convolution::{Addressing, Convolution, Digit, Gather, Position, Slide};
pub use delta_scratch::{DeltaRuleSizes, ScratchBuffer, ScratchError, ScratchPlan, ScratchRole};
pub use dtype::{DType, Kind};
pub use format::{Bits, Block, Encoding, Factor, Field, Format, Grid, Run, Signs, Term, e8m0};
pub use interpret::Interpreter;
pub use kernel::{Anchor, Kernel, Param, ParamId};
pub use layout::{Dims, Layout, Strides};
pub use ops::{BinaryOp, ReduceOp, UnaryOp};
pub use packed::Packing;
pub use product::{FusedRows, Matmul, Product, Weight};
pub use scalar::Scalar;
pub use score::{ScoreBody, ScoreExpr};
pub use verify::VerifyError;
