//! Arrays across processes: one process for each device, started by `mpirun` or `srun`. It needs the feature
//! `distributed`, which `ferrofuse-nn` and `ferrofuse-lm` turn on.
//!
//! NCCL carries arrays between NVIDIA cards, and MPI all else. Both are loaded at run time, and a program that is
//! started by itself needs neither: it is a group of one, in which the collectives do nothing.
//!
//! ```
//! use ferrofuse::{Array, distributed};
//!
//! let world = distributed::init()?;
//! let count = distributed::all_sum(&Array::scalar(1i32), &world);
//! assert_eq!(count.item::<i32>()? as usize, world.size());
//! # Ok::<(), ferrofuse::Error>(())
//! ```
//!
//! Collectives are lazy ops. Every rank must make the same ones in the same order, and evaluate them. They run in that
//! order, as do the sends to one rank and the receives from one. Those that were made under `grad` or `vmap` keep that
//! order only within one evaluation, so all ranks must evaluate such results together.
//!
//! Their derivatives are those of the sum of all ranks' losses.

mod exchange;
mod group;
mod library;
mod mpi;
mod nccl;
mod ops;
mod stages;
mod watchdog;

pub use group::{Group, Traffic, init};
pub use ops::{all_gather, all_max, all_min, all_sum, broadcast, recv, recv_like, send, sum_scatter};
pub use stages::{Placement, Stages};
pub use watchdog::abort;

pub use crate::launch::Launch;
