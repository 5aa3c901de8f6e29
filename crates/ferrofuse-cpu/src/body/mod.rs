//! Fused bodies as bytecode for a vector machine.
//!
//! The index space is cut into blocks of points (`space`). Each value of a block lives in a register that has a lane
//! for each point, and is small enough for the L1 cache. A body is lowered (`lower`) to steps, each of which is one
//! precompiled loop over registers (`access`, `arithmetic`, `convert`, `reduce`).

mod access;
mod allocator;
mod arithmetic;
mod bytecode;
mod convert;
mod lower;
mod pattern;
mod reduce;
mod register;
mod rows;
mod space;
mod step;

pub(crate) use bytecode::Bytecode;
pub(crate) use rows::RowBytecode;
