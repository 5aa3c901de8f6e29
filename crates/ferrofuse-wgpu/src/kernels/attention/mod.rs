//! Scaled dot-product attention over a paged KV cache.

mod merge;

use ferrofuse_ir::{Attention, DType, ReduceOp, ScoreBody, ScoreExpr, Tensor};

use self::merge::Merge;
use super::team_for;
use crate::plan::{Grid, Operand, OverLimit, Planner, Region, Role};
use crate::shader::{Combine, Shader, arithmetic, inner_trips, narrowed};
use crate::target::THREADS;

/// Up to this many queries, each query of each head gets whole workgroups.
const FEW_QUERIES: usize = 4;

/// The workgroups that are enough to fill a large GPU.
const MANY_GROUPS: usize = 512;

/// The most bytes of partial results that split-KV may use to fill it.
const PARTIAL_BYTES: usize = 4 << 20;

/// In decode, up to this many trips through the keys take less time than the dispatch that merges splits.
const MAX_UNSPLIT_TRIPS: usize = 4;

/// The fewest trips for which a workgroup with several rows to a team is started.
const MIN_TRIPS: usize = 4;

/// The names of a score body's tables.
const TABLES: [&str; Attention::MAX_TABLES] =
    ["table0", "table1", "table2", "table3", "table4", "table5", "table6", "table7"];

/// The common axes are the batch, the KV heads, the queries, and the heads that share a KV head.
pub(crate) fn plan(planner: &mut Planner, op: &Attention) -> Result<(), OverLimit> {
    let ([batch, heads, queries, _], [_, kv_heads, _, value_size]) = (op.q.dims(), op.v.dims());
    let gqa_group = heads / kv_heads;
    let by_query = |name, role, tensor: &Tensor| {
        let [b, h, q] = tensor.strides();
        let common = [(batch, b), (kv_heads, h * gqa_group as i64), (queries, q), (gqa_group, h)];
        Operand::new(name, role, tensor, common.into_iter().chain(tensor.layout.axes().skip(3)))
    };
    let paged = |name, role, tensor: &Tensor| {
        let ([pages], [p, h]) = (tensor.dims(), tensor.strides());
        let (sequences, pages) = if op.page_table.is_some() { ((batch, 0), (pages, p)) } else { ((batch, p), (1, 0)) };
        let leading = [sequences, (kv_heads, h), (queries, 0), (gqa_group, 0), pages];
        let own = tensor
            .layout
            .axes()
            .enumerate()
            .skip(2)
            .map(|(axis, (size, stride))| (size, if axis == 3 { 1 } else { stride }));
        Operand::new(name, role, tensor, leading.into_iter().chain(own))
    };
    let by_sequence = |name, tensor: &Tensor| {
        let (axes, repeats) = (|| tensor.layout.axes(), [(kv_heads, 0), (queries, 0), (gqa_group, 0)]);
        Operand::new(name, Role::Read, tensor, axes().take(1).chain(repeats).chain(axes().skip(1)))
    };

    let result = |name, param, size| {
        Operand::contiguous(
            name,
            Role::Write,
            param,
            &[batch, queries, kv_heads, gqa_group, 1, size],
            &[0, 2, 1, 3, 4, 5],
        )
    };
    let scales = ["key_scales", "value_scales"].into_iter().zip(op.scales.iter().flatten());
    let operands = [result("out", op.out, value_size), by_query("q", Role::Read8, &op.q)]
        .into_iter()
        .chain([paged("k", Role::Read8, &op.k), paged("v", Role::Read8, &op.v)])
        .chain(scales.map(|(name, scales)| paged(name, Role::Read, scales)))
        .chain(op.page_table.as_ref().map(|table| by_sequence("table", table)))
        .chain(op.lengths.as_ref().map(|lengths| by_sequence("lengths", lengths)))
        .chain(op.mask.as_ref().map(|mask| by_query("mask", Role::Read, mask)))
        .chain(op.sinks.as_ref().map(|sinks| by_query("sinks", Role::Read, sinks)))
        .chain(TABLES.into_iter().zip(&op.tables).map(|(name, table)| by_query(name, Role::Read, table)))
        .chain(op.log_sum_exp.map(|param| result("log_sum_exp", param, 1)));
    planner.fit(&Region::new(4, operands), &|planner, region| plan_region(planner, op, region))
}

fn plan_region(planner: &mut Planner, op: &Attention, region: &Region) -> Result<(), OverLimit> {
    let ([batch, heads, queries, gqa_group, _, value_size], [_, _, all_queries, key_size]) =
        (region.dims(), op.q.dims());
    let team = team_for(key_size.max(value_size), 8);
    let (rows, streams) = if all_queries <= FEW_QUERIES { (1, THREADS / team) } else { (4, 1) };
    let blocks = batch * heads * (queries * gqa_group).div_ceil(THREADS / team / streams * rows);
    let reach = op.window.filter(|_| op.causal).map_or(usize::MAX, |window| window.saturating_add(queries));
    let trips = op.capacity().min(reach).div_ceil(4 * streams);
    let (max_unsplit, min_trips) = if rows == 1 { (MAX_UNSPLIT_TRIPS, 1) } else { (2 * MIN_TRIPS, MIN_TRIPS) };
    let splits = if trips > max_unsplit { (trips / min_trips).min(MANY_GROUPS / blocks) } else { 1 };
    let split_bytes = batch * heads * queries * gqa_group * (value_size + 2) * size_of::<f32>();
    let splits = splits.min(planner.target.binding_bytes.min(PARTIAL_BYTES) / split_bytes);
    let each_trip = 5 + rows * (1 + 4 * op.score.as_ref().map_or(0, score_trips));
    let splits = splits.max((trips * each_trip).div_ceil(planner.target.trips() / 2));

    let (mut region, out, log_sum_exp) = (region.clone(), &region.operands[0].tensor, region.find("log_sum_exp"));
    if splits > 1 {
        region.operands.retain(|operand| operand.name != "log_sum_exp");
        region.operands[0].tensor =
            planner.temporary(DType::F32, &[batch, heads, queries, gqa_group, splits, value_size + 2]);
    }
    let written = &region.operands[0].tensor;

    let mut shader = region.shader(planner);
    shader.constants(&[("TEAM", team), ("TEAM_ROWS", rows), ("STREAMS", streams), ("GQA_GROUP", gqa_group)]);
    shader.constants(&[("KEY_SIZE", key_size), ("VALUE_SIZE", value_size)]);
    shader.sizes(&[
        ("heads", heads),
        ("queries", queries),
        ("queries_left", all_queries - region.origin[2]),
        ("splits", splits),
    ]);
    shader.flag("IS_SPLIT", splits > 1);
    shader.function("rounded(x: f32) -> f32", &narrowed(planner.dtype(written.param), "x"));
    shader.team_function("team_sum", Combine::Sums, 1..team);
    shader.team_function("streams_sum", Combine::Sums, team..team * streams);
    shader.team_function("streams_max", Combine::Elements(ReduceOp::Max, DType::F32), team..team * streams);
    declare_options(&mut shader, op, op.mask.as_ref().map(|mask| planner.dtype(mask.param)));
    declare_score(&mut shader, op);
    let store = "store_log_sum_exp(log_sum_exp_at(row.batch, row.head, row.query, row.gqa_head, 0u, 0u), \
                 softmax.max_score + log_f32(softmax.total));";
    let store = if log_sum_exp.is_some() && splits == 1 { store } else { "" };
    shader.declare(&format!("fn write_log_sum_exp(row: QueryRow, softmax: OnlineSoftmax) {{ {store} }}\n"));

    let trips = trips.div_ceil(splits);
    let grid = Grid { groups: blocks * splits, threads: THREADS, work: trips * rows * 256, trips: trips * each_trip };
    planner.push(shader.finish(include_str!("attention.wgsl"), grid)?);
    if splits > 1 {
        planner.map(&Merge::new(written, out).output(planner.dtype(out.param)))?;
        log_sum_exp.into_iter().try_for_each(|result| planner.map(&Merge::new(written, result).log_sum_exp()))?;
    }
    Ok(())
}

/// Declares what follows from the optional operands and settings.
fn declare_options(shader: &mut Shader, op: &Attention, mask: Option<DType>) {
    let [pages, _, page_size, _] = op.k.dims();
    shader.flag("IS_CAUSAL", op.causal);
    shader.flag("HAS_WINDOW", op.window.is_some());
    shader.sizes(&[("window", op.window.unwrap_or(0).min(1 << 30)), ("capacity", op.capacity()), ("pages", pages)]);

    let length = "clamp_index_i32(load_lengths(lengths_at(batch, 0u, 0u, 0u)), args.capacity + 1u)";
    shader.function("length_of(batch: u32) -> u32", if op.lengths.is_some() { length } else { "args.capacity" });

    let page = format!("clamp_index_i32(load_table(table_at(batch, 0u, 0u, 0u, key / {page_size}u)), args.pages)");
    let slot =
        if op.page_table.is_some() { format!("vec2({page}, key % {page_size}u)") } else { "vec2(0u, key)".into() };
    shader.function("slot_of(batch: u32, key: u32) -> vec2<u32>", &slot);

    let entry = "load_mask(mask_at(row.batch, row.head, row.query, row.gqa_head, key))";
    let bias = match mask {
        None => "0u".into(),
        Some(DType::Bool) => format!("select(MASKED, 0u, {entry})"),
        Some(_) => format!("encode_f32({entry})"),
    };
    shader.function("bias(row: QueryRow, key: u32) -> u32", &bias);

    let sink = "encode_f32(load_sinks(sinks_at(row.batch, row.head, row.query, row.gqa_head)))";
    shader.function("sink(row: QueryRow) -> u32", if op.sinks.is_some() { sink } else { "MASKED" });

    for (name, cache) in [("key", "k"), ("value", "v")] {
        let slot = "batch, head, 0u, 0u, slot.x, slot.y";
        let scale = if op.scales.is_some() {
            format!(" * load_{name}_scales({name}_scales_at({slot}))")
        } else {
            String::new()
        };
        shader.function(
            &format!("{name}_of(batch: u32, head: u32, slot: vec2<u32>, channel: u32, valid: u32) -> Eight"),
            &format!("load8_{cache}({cache}_at({slot}, channel), valid){scale}"),
        );
    }
}

/// Declares `scores_of`, which scales a query's products with four keys and applies any score body.
fn declare_score(shader: &mut Shader, op: &Attention) {
    let signature = "scores_of(row: QueryRow, position: i32, keys: vec4<u32>, products: vec4<f32>) -> vec4<f32>";
    let scale = shader.scalar(op.scale);
    shader.flag("HAS_SCORE_BODY", op.score.is_some());
    let Some(body) = &op.score else { return shader.function(signature, &format!("products * {scale}")) };
    let mut code = String::from("fn modified(row: QueryRow, position: i32, key: u32, score: f32) -> f32 {\n");
    for (number, &(dtype, ref expr)) in body.instrs.iter().enumerate() {
        let expression = match *expr {
            ScoreExpr::Score => "score".into(),
            ScoreExpr::QueryPosition => "position".into(),
            ScoreExpr::KeyPosition => "i32(key)".into(),
            ScoreExpr::Lookup { table, index } => {
                let (name, entries) = (TABLES[table], shader.word(op.tables[table].layout.shape[3] as i64));
                let entry = format!("clamp_index_i32({index}, {entries})");
                format!("load_{name}({name}_at(row.batch, row.head, row.query, row.gqa_head, {entry}))")
            }
            ScoreExpr::Arithmetic(ref expr) => arithmetic(shader, dtype, expr, |value| body.dtype(value)),
        };
        code += &format!("let v{number} = {expression};\n");
    }
    shader.declare(&format!("{code}return {};\n}}\n", body.result));
    let each = ["x", "y", "z", "w"].map(|key| format!("modified(row, position, keys.{key}, products.{key} * {scale})"));
    shader.function(signature, &format!("vec4({})", each.join(", ")));
}

/// A bound on the loop iterations inside the library functions that a score body calls.
fn score_trips(body: &ScoreBody) -> usize {
    let trips = |&(dtype, ref expr): &(DType, ScoreExpr)| match expr {
        ScoreExpr::Arithmetic(expr) => inner_trips(dtype, expr),
        _ => 0,
    };
    body.instrs.iter().map(trips).sum()
}
