//! Plans the kernels whose blocks can share the keys of a few queries: `decode.cu`, `wide.cu` and `general.cu`.

use super::{CACHE, MOST_DECODE_ROWS, Problem, RUN};
use crate::kernels::sequence::{FRAGMENTS, HOPPER, staged_bytes};
use crate::plan::{Arg, Dispatch, Place, Plan};

const WARPS: usize = 4;

/// The most blocks that share a set of rows. With more, the last one spends too long on the merge.
const MOST_SHARING: usize = 64;

/// The same where the merge is a launch of its own.
const MOST_SHARING_WIDE: usize = 128;

/// The scratch memory past which a long sequence gets no more blocks than those that fill the card.
const SCRATCH_BYTES: usize = 128 << 20;

/// The rounds past which a block gets help even when the card is full.
const MANY_ROUNDS: usize = 32;

/// The largest cluster that every sm_90a card can hold.
const CLUSTER: usize = 8;

/// The shape of one of the kernels.
struct Shape<'a> {
    entry: &'static str,
    files: &'a [&'a str],
    /// The constants that only this kernel has.
    constants: &'a [(&'a str, usize)],
    warps: usize,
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
    /// Whether `merge.cu` merges the results of blocks that share rows, and not the last of those.
    merges_apart: bool,
}

/// The bytes of a `Partial`.
fn partial_bytes(rows: usize, value_width: usize) -> usize {
    (rows * (4 * value_width + 8)).next_multiple_of(16)
}

pub fn general(problem: &Problem) -> Plan {
    let (rows, keys) = (16, 32);
    let widths = [problem.key_size, problem.value_size].map(|size| size.next_multiple_of(32));
    let (part, resident) = if problem.is_wide() { (128, 2) } else { (widths[0].max(widths[1]), 4) };
    let shape = Shape {
        entry: "attention_general",
        files: &[include_str!("general.cu")],
        constants: &[("PART", part)],
        warps: WARPS,
        shared_bytes: partial_bytes(rows, widths[1]).max(4 * (rows * widths[0] + keys * (part + 4))),
        rows,
        widths,
        round_keys: keys,
        few_rounds: 1,
        cluster: 1,
        resident,
        busy: resident,
        merges_apart: false,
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
        files: &[&[FRAGMENTS, CACHE], cluster_files, &[include_str!("decode.cu")]].concat(),
        constants: &[],
        warps: WARPS,
        shared_bytes: 32 * widths[0] + WARPS * partial_bytes + inbox_bytes,
        rows,
        widths,
        round_keys: WARPS * RUN,
        few_rounds: 3,
        cluster,
        resident,
        busy,
        merges_apart: false,
    };
    launch(problem, &shape)
}

/// The plan of `wide.cu`, unless its smallest tiles do not fit in shared memory.
pub fn wide(problem: &Problem) -> Option<Plan> {
    let warps = 8;
    let widths = [problem.key_size.next_multiple_of(16), problem.value_size.next_multiple_of(16 * warps)];
    let keys_are_values = problem.keys_are_values() && widths[1] <= widths[0];
    let bytes = |(rows, keys): (usize, usize)| {
        let tiles = staged_bytes(rows + keys, widths[0]) + staged_bytes(keys, widths[usize::from(!keys_are_values)]);
        let products = 16 * 16 * warps / keys * (keys + 8);
        tiles + staged_bytes(rows, keys) + 4 * (products + rows)
    };
    let wanted_rows = problem.rows_per_key_head().next_power_of_two().max(16);
    let tiles = [(64, 32), (64, 16), (32, 32), (32, 16), (16, 32), (16, 16)];
    let (rows, keys) =
        tiles.into_iter().find(|&tile| tile.0 <= wanted_rows && bytes(tile) <= problem.target.shared_bytes)?;
    let shared_bytes = bytes((rows, keys));
    let resident = if rows <= 32 && 2 * shared_bytes < problem.target.shared_bytes { 2 } else { 1 };
    let shape = Shape {
        entry: "attention_wide",
        files: &[FRAGMENTS, CACHE, include_str!("wide.cu")],
        constants: &[("KEYS_ARE_VALUES", keys_are_values.into())],
        warps,
        shared_bytes,
        rows,
        widths,
        round_keys: keys,
        few_rounds: 1,
        cluster: 1,
        resident,
        busy: resident,
        merges_apart: true,
    };
    Some(launch(problem, &shape))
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
    let most = rounds.min(if shape.merges_apart { MOST_SHARING_WIDE } else { MOST_SHARING / shape.cluster });
    let enough = (problem.target.multiprocessors * shape.busy / (sets * shape.cluster)).clamp(1, most);
    // Each block that may share needs scratch memory, which for many queries would come to a score matrix.
    let few_queries = problem.rows_per_key_head() <= MOST_DECODE_ROWS;
    let affordable = SCRATCH_BYTES / (sets * partial_bytes(shape.rows, shape.widths[1]));
    (enough, if few_queries { rounds.div_ceil(MANY_ROUNDS).min(affordable).clamp(enough, most) } else { enough })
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
        ("WARPS", shape.warps),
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
    let source = |own_constants: &[(&str, usize)], own_files: &[&str]| {
        problem.source(&[&constants, own_constants].concat(), &[&[include_str!("split.cu")], own_files].concat())
    };
    let [enough, most] = [enough, clusters].map(|clusters| clusters * shape.cluster);
    let args =
        vec![problem.argument(), Arg::Struct(vec![scratch, Place::Counters.into(), Arg::int(enough), Arg::int(most)])];
    plan.dispatch(Dispatch {
        source: source(shape.constants, shape.files),
        entry: shape.entry,
        grid: [sets, most, 1],
        threads: 32 * shape.warps,
        shared_bytes: shape.shared_bytes,
        args: args.clone(),
    });
    if shape.merges_apart && most > 1 {
        let threads = shape.widths[1] / 4;
        let source = source(&[("THREADS", threads)], &[include_str!("merge.cu")]);
        plan.dispatch(Dispatch {
            source,
            entry: "attention_merge",
            grid: [sets, shape.rows, 1],
            threads,
            shared_bytes: 0,
            args,
        });
    }
    plan
}
