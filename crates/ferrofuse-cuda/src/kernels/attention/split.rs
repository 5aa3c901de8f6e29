//! Plans the two kernels whose blocks can share the keys of a few queries: `decode.cu` and `general.cu`.

use super::{Problem, RUN};
use crate::kernels::sequence::{FRAGMENTS, tune};
use crate::plan::{Arg, Dispatch, Place, Plan};

/// The most blocks that share a set of rows. With more, the last one spends too long on the merge.
const MOST_SHARING: usize = 64;

/// The shape of one of the two kernels.
struct Shape<'a> {
    entry: &'static str,
    files: &'a [&'a str],
    constants: &'a [(&'a str, usize)],
    warps: usize,
    shared_bytes: usize,
    /// The rows of a block.
    rows: usize,
    /// The padded sizes of a key and a value.
    widths: [usize; 2],
    /// The keys that a block takes before another one is worth the merge.
    split_keys: usize,
    /// The blocks for each multiprocessor that keep the card busy.
    resident: usize,
}

/// The bytes of a `Partial`.
fn partial_bytes(rows: usize, value_width: usize) -> usize {
    (rows * (4 * value_width + 8)).next_multiple_of(16)
}

pub fn general(problem: &Problem) -> Plan {
    let (rows, keys) = (16, 32);
    let widths = [problem.key_size, problem.value_size].map(|size| size.next_multiple_of(32));
    let shape = Shape {
        entry: "attention_general",
        files: &[include_str!("general.cu")],
        constants: &[],
        warps: 4,
        shared_bytes: 4 * (rows * widths[0] + keys * (widths[0].max(widths[1]) + 4)),
        rows,
        widths,
        split_keys: 2 * keys,
        resident: 4,
    };
    launch(problem, &shape)
}

pub fn decode(problem: &Problem) -> Plan {
    let warps = tune("warps", 8);
    let widths = [problem.key_size.next_multiple_of(32), problem.value_size.next_multiple_of(64)];
    let width = widths[0].max(widths[1]);
    let shared_bytes = |rows| 32 * widths[0] + warps * partial_bytes(rows, widths[1]);
    let mut rows = if width <= 128 { 16 } else { 8 };
    if problem.queries == 1 {
        rows = rows.min(problem.rows_per_key_head());
    }
    while shared_bytes(rows) > problem.target.shared_bytes {
        rows = rows.div_ceil(2);
    }
    let step_keys = problem.run(tune("step", if width <= 64 { 2 * RUN } else { RUN }));
    let resident = tune("resident", if width <= 128 && rows <= 8 { 2 } else { 1 });
    let shape = Shape {
        entry: "attention_decode",
        files: &[FRAGMENTS, include_str!("decode.cu")],
        constants: &[("WARPS", warps), ("STEP_KEYS", step_keys), ("RESIDENT", resident)],
        warps,
        shared_bytes: shared_bytes(rows),
        rows,
        widths,
        split_keys: warps * step_keys * tune("rounds", 2),
        resident: tune("fill", 1),
    };
    launch(problem, &shape)
}

fn launch(problem: &Problem, shape: &Shape) -> Plan {
    let sets = problem.batch * problem.kv_heads * problem.rows_per_key_head().div_ceil(shape.rows);
    let room = (problem.target.multiprocessors * shape.resident).min(Plan::COUNTERS) / sets;
    let sharing = room.min(problem.op.capacity().div_ceil(shape.split_keys)).clamp(1, MOST_SHARING);
    let mut plan = Plan::default();
    let scratch = match sharing {
        1 => Arg::NULL,
        _ => plan.scratch(sets * sharing * partial_bytes(shape.rows, shape.widths[1])).into(),
    };
    let constants = [
        ("ROWS", shape.rows),
        ("KEY_WIDTH", shape.widths[0]),
        ("VALUE_WIDTH", shape.widths[1]),
        ("SPLIT_KEYS", shape.split_keys),
        ("SHARED_BYTES", shape.shared_bytes),
    ];
    let files = [&[include_str!("split.cu")], shape.files].concat();
    plan.dispatch(Dispatch {
        source: problem.source(&[&constants, shape.constants].concat(), &files),
        entry: shape.entry,
        grid: [sets, sharing, 1],
        threads: 32 * shape.warps,
        shared_bytes: shape.shared_bytes,
        args: vec![problem.argument(), scratch, Place::Counters.into()],
    });
    plan
}
