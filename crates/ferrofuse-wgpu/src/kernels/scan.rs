//! Running sums, products, minima and maxima.

use ferrofuse_ir::Scan;

use super::{BUSY_THREADS, team_for};
use crate::plan::{Grid, Operand, OverLimit, Planner, Region, Role};
use crate::shader::{fill, literal, operation, register};

/// The common axes are the outer and the inner one.
pub(crate) fn plan(planner: &mut Planner, op: &Scan) -> Result<(), OverLimit> {
    let (order, dtype) = ([0, 2, 1], planner.dtype(op.out));
    let input = Operand::new("input", Role::Read, &op.input, op.input.layout.select(order).axes());
    let out = Operand::contiguous("out", Role::Write, op.out, &op.input.layout.shape, &order);
    planner.fit(&Region::new(2, [input, out]), &|planner, region| {
        let [outer, inner, length] = region.dims();
        let lines = outer * inner;
        let team = if inner > 1 && lines >= BUSY_THREADS { 1 } else { team_for(length, 16) };
        let mut shader = region.shader(planner);
        shader.constants(&[("TEAM", team)]);
        shader.sizes(&[("lines", lines), ("inner", inner), ("length", length)]);
        let (element, combine) = (register(dtype), operation(op.op.binary(), dtype));
        shader.function(&format!("identity() -> {element}"), &literal(op.op.identity(dtype)));
        shader.function(&format!("combine(a: {element}, b: {element}) -> {element}"), &format!("{combine}(a, b)"));
        let bits = if dtype.size() == 8 { "u64" } else { "u32" };
        let kernel = fill(include_str!("scan.wgsl"), &[("element", element.name()), ("bits", bits)]);
        let grid = Grid::of_teams(lines, team, 2 * length.div_ceil(team) + team);
        planner.push(shader.finish(&kernel, grid)?);
        Ok(())
    })
}
