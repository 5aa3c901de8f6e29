//! Scaled dot-product attention over pages of keys and values.

use ferrofuse_ir::{Access, Attention, BinaryOp, Body, DType, Expr, ReduceOp, Scalar, Store, Tensor, UnaryOp};

use super::team_for;
use crate::plan::{Grid, Misfit, Operand, Planner, Role, Tile};
use crate::shader::{Combine, Shader, narrowed};
use crate::target::THREADS;

/// Up to this many queries, each query of each head gets whole workgroups.
const FEW_QUERIES: usize = 4;

/// The workgroups that are enough to fill a large GPU.
const MANY_GROUPS: usize = 512;

/// The most bytes of partial results that are spent on filling it.
const PARTIAL_BYTES: usize = 4 << 20;

/// The fewest trips through its keys for which a workgroup is started.
const LEAST_TRIPS: usize = 4;

/// The common axes are the batch, the key heads, the queries, and the heads that share a key head.
pub(crate) fn plan(planner: &mut Planner, op: &Attention) -> Result<(), Misfit> {
    let ([batch, heads, queries, _], [_, key_heads, _, value_size]) = (op.q.dims(), op.v.dims());
    let members = heads / key_heads;
    let by_query = |name, role, tensor: &Tensor| {
        let ([.., last], [b, h, q, c]) = (tensor.dims::<4>(), tensor.strides());
        Operand::new(
            name,
            role,
            tensor,
            [(batch, b), (key_heads, h * members as i64), (queries, q), (members, h), (last, c)],
        )
    };
    let paged = |name, tensor: &Tensor| {
        let ([pages, _, slots, size], [p, h, s, _]) = (tensor.dims(), tensor.strides());
        let (sequences, pages) = if op.page_table.is_some() { ((batch, 0), (pages, p)) } else { ((batch, p), (1, 0)) };
        Operand::new(
            name,
            Role::Read8,
            tensor,
            [sequences, (key_heads, h), (queries, 0), (members, 0), pages, (slots, s), (size, 1)],
        )
    };
    let by_sequence = |name, tensor: &Tensor| {
        let (axes, repeats) = (|| tensor.layout.axes(), [(key_heads, 0), (queries, 0), (members, 0)]);
        Operand::new(name, Role::Read, tensor, axes().take(1).chain(repeats).chain(axes().skip(1)))
    };

    let shape = [batch, queries, key_heads, members, 1, value_size];
    let out = Operand::packed("out", Role::Write, op.out, &shape, &[0, 2, 1, 3, 4, 5]);
    let operands = [out, by_query("q", Role::Read8, &op.q), paged("k", &op.k), paged("v", &op.v)].into_iter();
    let operands = operands
        .chain(op.page_table.as_ref().map(|table| by_sequence("table", table)))
        .chain(op.lengths.as_ref().map(|lengths| by_sequence("lengths", lengths)))
        .chain(op.mask.as_ref().map(|mask| by_query("mask", Role::Read, mask)));
    planner.tiled(&Tile::new(4, operands), &|planner, tile| plan_tile(planner, op, tile))
}

fn plan_tile(planner: &mut Planner, op: &Attention, tile: &Tile) -> Result<(), Misfit> {
    let ([batch, heads, queries, members, _, value_size], [_, _, all_queries, key_size]) = (tile.dims(), op.q.dims());
    let team = team_for(key_size.max(value_size), 8);
    let (slots, streams) = if all_queries <= FEW_QUERIES { (1, THREADS / team) } else { (4, 1) };
    let blocks = batch * heads * (queries * members).div_ceil(THREADS / team / streams * slots);
    let reach = op.window.filter(|_| op.causal).map_or(usize::MAX, |window| window.saturating_add(queries));
    let trips = op.capacity().min(reach).div_ceil(4 * streams);
    let parts = if trips > 2 * LEAST_TRIPS { (trips / LEAST_TRIPS).min(MANY_GROUPS / blocks) } else { 1 };
    let part_bytes = batch * heads * queries * members * (value_size + 2) * size_of::<f32>();
    let parts = parts.min(planner.target.binding_bytes.min(PARTIAL_BYTES) / part_bytes);
    let inner_trips = 5 + slots;
    let parts = parts.max((trips * inner_trips).div_ceil(planner.target.trips() / 2));

    let (mut tile, out) = (tile.clone(), &tile.operands[0].tensor);
    if parts > 1 {
        tile.operands[0].tensor =
            planner.temporary(DType::F32, &[batch, heads, queries, members, parts, value_size + 2]);
    }
    let written = &tile.operands[0].tensor;

    let mut shader = tile.shader(planner);
    shader.constants(&[("TEAM", team), ("SLOTS", slots), ("STREAMS", streams), ("MEMBERS", members)]);
    shader.constants(&[("KEY_SIZE", key_size), ("VALUE_SIZE", value_size)]);
    shader.sizes(&[
        ("heads", heads),
        ("queries", queries),
        ("queries_left", all_queries - tile.origin[2]),
        ("parts", parts),
    ]);
    shader.flag("IN_PARTS", parts > 1);
    shader.function("rounded(x: f32) -> f32", &narrowed(planner.dtype(written.param), "x"));
    shader.team_function("team_sum", Combine::Sums, 1..team);
    shader.team_function("streams_sum", Combine::Sums, team..team * streams);
    shader.team_function("streams_max", Combine::Elements(ReduceOp::Max, DType::F32), team..team * streams);
    declare_options(&mut shader, op, op.mask.as_ref().map(|mask| planner.dtype(mask.param)));

    let trips = trips.div_ceil(parts);
    let grid = Grid { groups: blocks * parts, threads: THREADS, work: trips * slots * 256, trips: trips * inner_trips };
    planner.push(shader.finish(include_str!("attention.wgsl"), grid)?);
    if parts > 1 { planner.map(&merge_parts(written, out, planner.dtype(out.param))) } else { Ok(()) }
}

/// Declares what follows from the optional operands and settings.
fn declare_options(shader: &mut Shader, op: &Attention, mask: Option<DType>) {
    let [pages, _, page_size, _] = op.k.dims();
    shader.flag("IS_CAUSAL", op.causal);
    shader.flag("HAS_WINDOW", op.window.is_some());
    shader.sizes(&[("window", op.window.unwrap_or(0).min(1 << 30)), ("capacity", op.capacity()), ("pages", pages)]);
    let scale = shader.scalar(op.scale);
    shader.function("scale() -> f32", &scale);

    let length = "clamp_index_i32(load_lengths(lengths_at(batch, 0u, 0u, 0u)), args.capacity + 1u)";
    shader.function("length_of(batch: u32) -> u32", if op.lengths.is_some() { length } else { "args.capacity" });

    let page = format!("clamp_index_i32(load_table(table_at(batch, 0u, 0u, 0u, key / {page_size}u)), args.pages)");
    let place =
        if op.page_table.is_some() { format!("vec2({page}, key % {page_size}u)") } else { "vec2(0u, key)".into() };
    shader.function("place_of(batch: u32, key: u32) -> vec2<u32>", &place);

    let entry = "load_mask(mask_at(slot.batch, slot.head, slot.query, slot.member, key))";
    let bias = match mask {
        None => "0u".into(),
        Some(DType::Bool) => format!("select(HIDDEN, 0u, {entry})"),
        Some(_) => format!("encode_f32({entry})"),
    };
    shader.function("bias(slot: Slot, key: u32) -> u32", &bias);
}

/// A body that brings the running sums of each part of the keys to one top score, and divides.
fn merge_parts(parts: &Tensor, out: &Tensor, dtype: DType) -> Body {
    let order = [0, 1, 2, 3, 5, 4];
    let (mut from, mut to) = (parts.layout.select(order), out.layout.select(order));
    (from.shape[4], to.strides[5]) = (to.shape[4], 0);
    let mut body = Body { dims: from.shape.clone(), row_axes: 1, ..Body::default() };
    let mut float = |expr| body.push(DType::F32, expr);

    let values = float(Expr::Load(Access::direct(parts.param, from.clone())));
    let [tops, totals] = [0, 1].map(|behind| {
        let mut access = Access::direct(parts.param, from.clone());
        (access.at.offset, access.at.strides[4]) = (to.shape[4] as i64 + behind, 0);
        float(Expr::Load(access))
    });
    let top = float(Expr::Reduce(ReduceOp::Max, tops));
    let below = float(Expr::Binary(BinaryOp::Sub, tops, top));
    let fade = float(Expr::Unary(UnaryOp::Exp, below));
    let [sum, total] = [values, totals].map(|each| {
        let faded = float(Expr::Binary(BinaryOp::Mul, each, fade));
        float(Expr::Reduce(ReduceOp::Sum, faded))
    });
    // The total is at least 1 unless no key was seen, and then the sum is 0.
    let least = float(Expr::Const(Scalar::from_f64(DType::F32, 0.5)));
    let divisor = float(Expr::Binary(BinaryOp::Max, total, least));
    let mean = float(Expr::Binary(BinaryOp::Div, sum, divisor));
    let value = body.push(dtype, Expr::Cast(mean));
    body.stores.push(Store { to: Access::direct(out.param, to), value });
    body
}
