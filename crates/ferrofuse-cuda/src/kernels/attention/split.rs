//! Plans the split-KV kernels, whose blocks can divide the keys of a few queries: `decode.cu`, `wide.cu` and
//! `general.cu`.

use super::{CACHE, MAX_DECODE_ROWS, Problem, RUN};
use crate::kernels::sequence::{FRAGMENTS, HOPPER, shared_tile_bytes};
use crate::plan::{Arg, Dispatch, LaunchPlan, Place};

const WARPS: usize = 4;

/// The most blocks that share a set of rows. With more, the last one spends too long on the merge.
const MAX_SPLITS: usize = 64;

/// The same where the merge is a launch of its own.
const MAX_SPLITS_WIDE: usize = 128;

/// The scratch memory past which a long sequence gets no more blocks than those that fill the card.
const SCRATCH_BYTES: usize = 128 << 20;

/// The rounds past which a sequence is split further even when the card is full.
const MANY_ROUNDS: usize = 32;

/// The largest thread block cluster that every sm_90a card can hold.
const CLUSTER: usize = 8;

/// The longest 8-bit cache whose blocks form clusters.
const MAX_CLUSTERED_Q8_KEYS: usize = 8192;

/// The launch configuration of one of the kernels.
struct Config<'a> {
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
    busy_blocks: usize,
    /// Whether `merge.cu` merges the results of blocks that share rows, and not the last of those.
    has_merge_kernel: bool,
}

/// The bytes of a `Partial`.
fn partial_bytes(rows: usize, value_width: usize) -> usize {
    (rows * (4 * value_width + 8)).next_multiple_of(16)
}

pub fn general(problem: &Problem) -> LaunchPlan {
    let (rows, keys) = (16, 32);
    let widths = [problem.key_size, problem.value_size].map(|size| size.next_multiple_of(32));
    let (part, resident) = if problem.is_wide() { (128, 2) } else { (widths[0].max(widths[1]), 4) };
    let config = Config {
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
        busy_blocks: resident,
        has_merge_kernel: false,
    };
    launch(problem, &config)
}

pub fn decode(problem: &Problem) -> LaunchPlan {
    let widths = [problem.key_size.next_multiple_of(32), problem.value_size.next_multiple_of(64)];
    let narrow = widths[0].max(widths[1]) <= 128;
    let max_rows = if narrow { 16 } else { 8 };
    let rows = if problem.queries == 1 { problem.rows_per_kv_head().min(max_rows) } else { max_rows };
    // Clusters pack badly, so there is room to spare where the registers allow it.
    let (resident, busy_blocks) = if narrow && rows <= 8 { (4, 3) } else { (2, 2) };

    // Converting a long 8-bit cache is bound by arithmetic, which clusters spread unevenly over the multiprocessors.
    let is_compute_bound = problem.op.scales.is_some() && problem.op.capacity() > MAX_CLUSTERED_Q8_KEYS;
    let is_small = sets(problem, rows) * CLUSTER <= problem.target.multiprocessors * busy_blocks;
    let clustered = problem.target.arch >= 90 && is_small && !is_compute_bound;
    let partial_bytes = partial_bytes(rows, widths[1]);
    let (cluster, inbox_bytes, cluster_files): (_, _, &[_]) = match clustered {
        true => (CLUSTER, CLUSTER * partial_bytes + 16, &[HOPPER, include_str!("cluster.cu")]),
        false => (1, 0, &[]),
    };
    let config = Config {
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
        busy_blocks,
        has_merge_kernel: false,
    };
    launch(problem, &config)
}

/// The plan of `wide.cu`, unless its smallest tiles do not fit in shared memory.
pub fn wide(problem: &Problem) -> Option<LaunchPlan> {
    let warps = 8;
    let widths = [problem.key_size.next_multiple_of(16), problem.value_size.next_multiple_of(16 * warps)];
    let keys_are_values = problem.keys_are_values() && widths[1] <= widths[0];
    let bytes = |(rows, keys): (usize, usize)| {
        let tiles =
            shared_tile_bytes(rows + keys, widths[0]) + shared_tile_bytes(keys, widths[usize::from(!keys_are_values)]);
        let products = 16 * 16 * warps / keys * (keys + 8);
        tiles + shared_tile_bytes(rows, keys) + 4 * (products + rows)
    };
    let wanted_rows = problem.rows_per_kv_head().next_power_of_two().max(16);
    let tiles = [(64, 32), (64, 16), (32, 32), (32, 16), (16, 32), (16, 16)];
    let (rows, keys) =
        tiles.into_iter().find(|&tile| tile.0 <= wanted_rows && bytes(tile) <= problem.target.shared_bytes)?;
    let shared_bytes = bytes((rows, keys));
    let resident = if rows <= 32 && 2 * shared_bytes < problem.target.shared_bytes { 2 } else { 1 };
    let config = Config {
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
        busy_blocks: resident,
        has_merge_kernel: true,
    };
    Some(launch(problem, &config))
}

/// The sets of `rows` rows, each of which a block takes or several share.
fn sets(problem: &Problem, rows: usize) -> usize {
    problem.batch * problem.kv_heads * problem.rows_per_kv_head().div_ceil(rows)
}

/// The clusters for each set of rows that fill the card, and those that a sequence of the whole capacity gets.
fn clusters(problem: &Problem, config: &Config, sets: usize) -> (usize, usize) {
    let rounds = problem.op.capacity().div_ceil(config.round_keys * config.cluster);
    if rounds <= config.few_rounds || sets > LaunchPlan::COUNTERS {
        return (1, 1);
    }
    let max_splits = rounds.min(if config.has_merge_kernel { MAX_SPLITS_WIDE } else { MAX_SPLITS / config.cluster });
    let filling_splits =
        (problem.target.multiprocessors * config.busy_blocks / (sets * config.cluster)).clamp(1, max_splits);
    // Each block that may share needs scratch memory, which for many queries would come to a score matrix.
    let few_queries = problem.rows_per_kv_head() <= MAX_DECODE_ROWS;
    let affordable = SCRATCH_BYTES / (sets * partial_bytes(config.rows, config.widths[1]));
    (
        filling_splits,
        if few_queries {
            rounds.div_ceil(MANY_ROUNDS).min(affordable).clamp(filling_splits, max_splits)
        } else {
            filling_splits
        },
    )
}

fn launch(problem: &Problem, config: &Config) -> LaunchPlan {
    let sets = sets(problem, config.rows);
    let (filling_splits, clusters) = clusters(problem, config, sets);
    let mut plan = LaunchPlan::default();
    let scratch = match clusters {
        1 => Arg::NULL,
        _ => plan.scratch(sets * clusters * partial_bytes(config.rows, config.widths[1])).into(),
    };
    let constants = [
        ("WARPS", config.warps),
        ("BLOCKS_PER_SM", config.resident),
        ("ROWS", config.rows),
        ("KEY_WIDTH", config.widths[0]),
        ("VALUE_WIDTH", config.widths[1]),
        ("ROUND_KEYS", config.round_keys),
        ("FEW_ROUNDS", config.few_rounds),
        ("MANY_ROUNDS", MANY_ROUNDS),
        ("CLUSTER", config.cluster),
        ("SHARED_BYTES", config.shared_bytes),
    ];
    let source = |own_constants: &[(&str, usize)], own_files: &[&str]| {
        problem.source(&[&constants, own_constants].concat(), &[&[include_str!("split.cu")], own_files].concat())
    };
    let [filling_splits, max_splits] = [filling_splits, clusters].map(|clusters| clusters * config.cluster);
    let args = vec![
        problem.argument(),
        Arg::Struct(vec![scratch, Place::Counters.into(), Arg::int(filling_splits), Arg::int(max_splits)]),
    ];
    plan.dispatch(Dispatch {
        source: source(config.constants, config.files),
        entry: config.entry,
        grid: [sets, max_splits, 1],
        threads: 32 * config.warps,
        shared_bytes: config.shared_bytes,
        args: args.clone(),
    });
    if config.has_merge_kernel && max_splits > 1 {
        let threads = config.widths[1] / 4;
        let source = source(&[("THREADS", threads)], &[include_str!("merge.cu")]);
        plan.dispatch(Dispatch {
            source,
            entry: "attention_merge",
            grid: [sets, config.rows, 1],
            threads,
            shared_bytes: 0,
            args,
        });
    }
    plan
}
