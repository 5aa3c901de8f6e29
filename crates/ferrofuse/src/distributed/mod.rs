//! Arrays across processes: one process for each device, started by `mpirun` or `srun`.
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
//! Collectives are lazy ops. They run in the order in which the program made them, so every rank must make the same
//! ones in the same order, and evaluate them. Their derivatives are those of the sum of all ranks' losses.

mod exchange;
mod group;
mod launch;
mod library;
mod mpi;
mod nccl;
mod ops;
mod stages;
mod watchdog;

pub use group::{Group, Traffic, init};
pub use launch::Launch;
pub use ops::{all_gather, all_max, all_min, all_sum, broadcast, recv, recv_like, send, sum_scatter};
pub use stages::{Placement, Stages};
pub use watchdog::abort;
