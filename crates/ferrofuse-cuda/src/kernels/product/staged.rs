//! The kernels for packed or routed weights, which stage them in shared memory.

use super::config::{Config, Problem};
use super::routing::{self, Routing};
use super::{has_tensor_cores, streamed, tiled};
use crate::kernels::packed::{Decoders, Grids};
use crate::kernels::sequence::{self, FRAGMENTS, HOPPER};
use crate::plan::defines;

/// The most rows that `streamed.cu` takes without a routing: those of one tensor-core instruction.
const STREAMED_ROWS: usize = 8;
/// The mean rows for each expert from which `tiled.cu` takes over.
const TILED_ROWS_OF_EXPERT: usize = 6;

/// Decoders read whole chunks and whole words, and so a little past the last stage.
const SLACK_BYTES: usize = 512;

/// The shared memory that a block of so many threads and channels needs besides its buffers and stages: for the driver,
/// a prologue's reductions, a list of rows, the sources of its lines, and the grids.
pub fn reserved_bytes(decoders: &Decoders, grids: &Grids, threads: usize, channels: usize) -> usize {
    2048 + 8 * threads + decoders.sources_bytes(channels) + grids.bytes() + SLACK_BYTES
}

pub fn config(problem: &Problem, decoders: &Decoders) -> Config {
    let Problem { op, dtype, routing, target, .. } = *problem;
    let tensor_cores = has_tensor_cores(dtype, target.arch);
    let has_many_rows = match routing {
        Routing::Unrouted => op.rows() > STREAMED_ROWS,
        Routing::Grouped => op.rows() >= TILED_ROWS_OF_EXPERT * routing::experts(op),
        Routing::ByToken { .. } | Routing::Scanned => false,
    };
    let (mut config, span, grids) = if tensor_cores && has_many_rows {
        tiled::config(problem, decoders)
    } else {
        streamed::config(problem, decoders)
    };
    config.preamble += &defines(&[("TENSOR_CORES", &u8::from(tensor_cores))]);
    config.preamble += &sequence::source(dtype, &[], &[FRAGMENTS, if target.arch >= 90 { HOPPER } else { "" }]);
    let grids_start = (config.shared_bytes + SLACK_BYTES).next_multiple_of(16);
    config.preamble += &decoders.source(span, &grids.source(grids_start));
    config.shared_bytes = grids_start + grids.bytes();
    config
}
