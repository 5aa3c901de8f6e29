//! Products of many rows with packed or routed weights, in tiles.
//!
//! Weights are dequantised as a tile is loaded into workgroup memory. A *row tile* is the rows of one output tile: with
//! a routing, rows that go to the same expert.

use ferrofuse_ir::{Block, DType, Packing, ReduceOp, Tensor};

use super::matmul::{Sizes, declare_routing, line_tensors};
use super::packed::{self, RUN};
use super::team_for;
use super::tiles::TileLoop;
use crate::plan::{Grid, Operand, OverLimit, Planner, Region, Role};
use crate::shader::{Combine, MAX_ELEMENTS, Shader};
use crate::target::{THREADS, Target};

/// From this many rows in each matrix of the batch, they fill tiles well enough without being grouped.
const ENOUGH_ROWS: usize = 64;

/// The most experts that rows are grouped by. Each of them reads the whole routing.
const MAX_EXPERTS: usize = 1024;

/// Whether the workgroup memory holds a tile's tables of rows and factors as well as its operands.
pub(super) fn is_possible(target: &Target) -> bool {
    target.shared_bytes >= 32 << 10
}

/// Whether a product gains from grouping its rows by expert.
pub(super) fn groups_rows(sizes: &Sizes) -> bool {
    sizes.is_routed && sizes.rows < ENOUGH_ROWS && sizes.experts < sizes.batch.min(MAX_EXPERTS + 1)
}

/// Plans a region whose operands are both contiguous along the depth.
pub(super) fn plan(planner: &mut Planner, region: &Region, sizes: &Sizes) -> Result<(), OverLimit> {
    let &Sizes { rank, batch, rows, columns, depth, experts, format, .. } = sizes;
    let dtype = planner.dtype(region.operands[0].tensor.param);
    let is_grouped = groups_rows(sizes);
    let row_tiles = |side: usize| if is_grouped { batch * rows / side + experts } else { batch * rows.div_ceil(side) };
    // Packed weights may be rounded, so bf16 can go through half floats, once each line is scaled into their range.
    let is_scaled = format.is_some() && dtype == DType::BF16 && planner.target.matrix_side == Some(16);
    let typical_rows = if is_grouped { batch * rows / experts } else { rows };
    let count = |side: usize| row_tiles(side) * columns.div_ceil(side);
    let operand_dtype = if is_scaled { DType::F16 } else { dtype };
    let tile_loop = TileLoop::new(planner.target, operand_dtype, [true; 2], typical_rows.min(columns), count(128));
    let side = tile_loop.side;
    if (row_tiles(side) * side).max(experts * columns) > MAX_ELEMENTS / THREADS * 8 {
        return Err(OverLimit::Bindings);
    }

    let members = is_grouped.then(|| group_rows(planner, region, sizes, side, row_tiles(side))).transpose()?;
    let (matrix, packing) = line_tensors(region, sizes);
    let factors = match packing.as_ref().filter(|_| is_scaled) {
        Some(packing) => Some([row_factors(planner, region, sizes)?, line_factors(planner, sizes, &matrix, packing)?]),
        None => None,
    };

    let mut shader = Shader::new(planner);
    let is_weight = |operand: &&Operand| format.is_some() && !["lhs", "out", "routing"].contains(&operand.name);
    region.operands.iter().filter(|operand| !is_weight(operand)).for_each(|operand| operand.declare(&mut shader, rank));
    tile_loop.declare(&mut shader, dtype, depth);
    declare_routing(&mut shader, sizes);
    shader.sizes(&[("rows", rows), ("columns", columns), ("depth", depth), ("row_tiles", row_tiles(side))]);
    shader.flag("IS_WHOLE", depth.is_multiple_of(tile_loop.tile_k));
    shader.flag("IS_SCALED", is_scaled);
    match &packing {
        Some(packing) => packed::declare_eights(&mut shader, "weights", &matrix, packing),
        None => shader.function(
            "weights(expert: u32, line: u32, at: u32) -> Eight",
            "load8_rhs(rhs_at(0u, 0u, line, expert, at), valid_from(at))",
        ),
    }
    let member = if let Some(members) = members {
        declare_list(&mut shader, "members", Role::Read, members);
        "bitcast<u32>(load_members(members_at(row_tile * TILE + index)))".into()
    } else {
        let (matrix, row) =
            ("row_tile / divide_up(args.rows, TILE)", "row_tile % divide_up(args.rows, TILE) * TILE + index");
        format!("select(NO_ROW, {matrix} * args.rows + {row}, {row} < args.rows)")
    };
    shader.function("member(row_tile: u32, index: u32) -> u32", &member);
    for (index, name) in ["row_factor", "line_factor"].into_iter().enumerate() {
        let factor = factors.as_ref().map_or("1.0".into(), |factors| {
            declare_list(&mut shader, name, Role::Read, factors[index].clone());
            format!("load_{name}({name}_at(index))")
        });
        shader.function(&format!("{name}(index: u32) -> f32"), &factor);
    }
    shader.declare(include_str!("linear.wgsl"));
    planner.push(shader.finish(&tile_loop.kernel, tile_loop.grid(count(side), depth))?);
    Ok(())
}

/// Declares a tensor with one axis.
fn declare_list(shader: &mut Shader, name: &'static str, role: Role, tensor: Tensor) {
    Operand { name, role, tensor }.declare(shader, 1);
}

/// The rows of each row tile, by their number in the whole batch.
fn group_rows(
    planner: &mut Planner,
    region: &Region,
    sizes: &Sizes,
    side: usize,
    row_tiles: usize,
) -> Result<Tensor, OverLimit> {
    let (members, all_rows) = (planner.temporary(DType::I32, &[row_tiles * side]), sizes.batch * sizes.rows);
    let mut shader = Shader::new(planner);
    let routing = region.operands.iter().filter(|operand| operand.name == "routing");
    routing.for_each(|operand| operand.declare(&mut shader, sizes.rank));
    declare_routing(&mut shader, sizes);
    declare_list(&mut shader, "members", Role::Write, members.clone());
    shader.constants(&[("TILE", side)]);
    shader.sizes(&[("rows", sizes.rows), ("all_rows", all_rows)]);
    let grid = Grid::of_teams(sizes.experts, THREADS, THREADS + 2 * all_rows.div_ceil(THREADS) + 1);
    planner.push(shader.finish(include_str!("linear_groups.wgsl"), grid)?);
    Ok(members)
}

/// The factor of each row of the input.
fn row_factors(planner: &mut Planner, region: &Region, sizes: &Sizes) -> Result<Tensor, OverLimit> {
    factors(planner, sizes.batch * sizes.rows, sizes.depth / 8, |shader| {
        region.operands[0].declare(shader, sizes.rank + 1);
        "larger(load8_lhs(lhs_at(line, 0u, unit * 8u), 8u))".into()
    })
}

/// The factor of each line of each packed matrix, from the largest numbers that its scales allow.
fn line_factors(planner: &mut Planner, sizes: &Sizes, matrix: &Tensor, packing: &Packing) -> Result<Tensor, OverLimit> {
    factors(planner, sizes.experts * sizes.columns, sizes.depth / RUN, |shader| {
        packed::declare_runs(shader, "runs", matrix, packing);
        let (columns, max_code) = (shader.word(sizes.columns as i64), Block::of(packing.format).codes.max_magnitude());
        format!("run_bounds(runs(line / {columns}, line % {columns}, unit), {max_code:?})")
    })
}

/// The factors of some lines. `bounds` gives the expression for four numbers as large as any in a `unit` of a `line`.
fn factors(
    planner: &mut Planner,
    lines: usize,
    units: usize,
    bounds: impl FnOnce(&mut Shader) -> String,
) -> Result<Tensor, OverLimit> {
    let (found, team) = (planner.temporary(DType::F32, &[lines]), team_for(units, 4).min(32));
    let mut shader = Shader::new(planner);
    let bounds = bounds(&mut shader);
    shader.function("bounds(line: u32, unit: u32) -> vec4<f32>", &bounds);
    declare_list(&mut shader, "found", Role::Write, found.clone());
    shader.team_function("team_max", Combine::Elements(ReduceOp::Max, DType::U32), 1..team);
    shader.constants(&[("TEAM", team)]);
    shader.sizes(&[("lines", lines), ("units", units)]);
    let grid = Grid::of_teams(lines, team, units.div_ceil(team));
    planner.push(shader.finish(include_str!("linear_factors.wgsl"), grid)?);
    Ok(found)
}
