//! Plans the two kernels whose blocks can share the keys of a few queries: `decode.cu` and `general.cu`.

use super::{MOST_DECODE_ROWS, Problem, RUN};
use crate::kernels::sequence::{FRAGMENTS, HOPPER};
use crate::plan::{Arg, Dispatch, Place, Plan};

const WARPS: usize = 4;

/// The most blocks that share a set of rows. With more, the last one spends too long on the merge.
const MOST_SHARING: usize = 64;

/// The rounds past which a block gets help even when the card is full.
const MANY_ROUNDS: usize = 32;

/// The largest cluster that every sm_90a card can hold.
const CLUSTER: usize = 8;

/// The shape of one of the two kernels.
struct Shape<'a> {
    entry: &'static str,
    files: &'a [&'a str],
    shared_bytes: usize,
    /// The rows of a block.
    rows: usize,
    /// The padded sizes of a key and a value.
    widths: [usize; 2],
    /// The keys that a block takes at a time.
    round_keys: usize,
    /// The rounds that take no longer than a merge through global memory.
    few_rounds: usize,
    /// The blocks that merge through shared memory.
    cluster: usize,
    /// The blocks that a multiprocessor must have registers for.
    resident: usize,
    /// The blocks for each multiprocessor that keep the card busy.
    busy: usize,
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
        shared_bytes: 4 * (rows * widths[0] + keys * (widths[0].max(widths[1]) + 4)),
        rows,
        widths,
        round_keys: keys,
        few_rounds: 1,
        cluster: 1,
        resident: 4,
        busy: 4,
    };
    launch(problem, &shape)
}

pub fn decode(problem: &Problem) -> Plan {
    let widths = [problem.key_size.next_multiple_of(32), problem.value_size.next_multiple_of(64)];
    let narrow = widths[0].max(widths[1]) <= 128;
    let most_rows = if narrow { 16 } else { 8 };
    let rows = if problem.queries == 1 { problem.rows_per_key_head().min(most_rows) } else { most_rows };
    // Clusters pack badly, so there is room to spare where the registers allow it.
    let (resident, busy) = if narrow && rows <= 8 { (4, 3) } else { (2, 2) };

    let clustered = problem.target.arch >= 90 && sets(problem, rows) * CLUSTER <= problem.target.multiprocessors * busy;
    let partial_bytes = partial_bytes(rows, widths[1]);
    let (cluster, inbox_bytes, cluster_files): (_, _, &[_]) = match clustered {
        true => (CLUSTER, CLUSTER * partial_bytes + 16, &[HOPPER, include_str!("cluster.cu")]),
        false => (1, 0, &[]),
    };
    let shape = Shape {
        entry: "attention_decode",
        files: &[&[FRAGMENTS], cluster_files, &[include_str!("decode.cu")]].concat(),
        shared_bytes: 32 * widths[0] + WARPS * partial_bytes + inbox_bytes,
        rows,
        widths,
        round_keys: WARPS * RUN,
        few_rounds: 3,
        cluster,
        resident,
        busy,
    };
    launch(problem, &shape)
}

/// The sets of `rows` rows, each of which a block takes or several share.
fn sets(problem: &Problem, rows: usize) -> usize {
    problem.batch * problem.kv_heads * problem.rows_per_key_head().div_ceil(rows)
}

/// The clusters for each set of rows that fill the card, and those that a sequence of the whole capacity gets.
fn clusters(problem: &Problem, shape: &Shape, sets: usize) -> (usize, usize) {
    let rounds = problem.op.capacity().div_ceil(shape.round_keys * shape.cluster);
    if rounds <= shape.few_rounds || sets > Plan::COUNTERS {
        return (1, 1);
    }
    let most = rounds.min(MOST_SHARING / shape.cluster);
    let enough = (problem.target.multiprocessors * shape.busy / (sets * shape.cluster)).clamp(1, most);
    // Each block that may share needs scratch memory, which for many queries would come to a score matrix.
    let few_queries = problem.rows_per_key_head() <= MOST_DECODE_ROWS;
    (enough, if few_queries { rounds.div_ceil(MANY_ROUNDS).clamp(enough, most) } else { enough })
}

fn launch(problem: &Problem, shape: &Shape) -> Plan {
    let sets = sets(problem, shape.rows);
    let (enough, clusters) = clusters(problem, shape, sets);
    let mut plan = Plan::default();
    let scratch = match clusters {
        1 => Arg::NULL,
        _ => plan.scratch(sets * clusters * partial_bytes(shape.rows, shape.widths[1])).into(),
    };
    let constants = [
        ("WARPS", WARPS),
        ("RESIDENT", shape.resident),
        ("ROWS", shape.rows),
        ("KEY_WIDTH", shape.widths[0]),
        ("VALUE_WIDTH", shape.widths[1]),
        ("ROUND_KEYS", shape.round_keys),
        ("FEW_ROUNDS", shape.few_rounds),
        ("MANY_ROUNDS", MANY_ROUNDS),
        ("CLUSTER", shape.cluster),
        ("SHARED_BYTES", shape.shared_bytes),
    ];
    let files = [&[include_str!("split.cu")], shape.files].concat();
    plan.dispatch(Dispatch {
        source: problem.source(&constants, &files),
        entry: shape.entry,
        grid: [sets, clusters * shape.cluster, 1],
        threads: 32 * WARPS,
        shared_bytes: shape.shared_bytes,
        args: vec![
            problem.argument(),
            Arg::Struct(vec![scratch, Place::Counters.into(), Arg::int(enough * shape.cluster)]),
        ],
    });
    plan
}
