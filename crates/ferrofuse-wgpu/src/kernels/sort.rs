//! The stable order of rows.

use ferrofuse_ir::{DType, Sort, Tensor};

use super::BUSY_THREADS;
use crate::plan::{Grid, Operand, OverLimit, Planner, Region, Role};
use crate::shader::{MAX_ELEMENTS, Shader, register};

/// The sorted runs that one pass joins.
const WAYS: usize = 8;

/// The longest row, such as a router's scores, that is sorted by comparing all pairs if there are threads to spare.
const SHORT: usize = 256;

/// The common axis is that of the rows.
pub(crate) fn plan(planner: &mut Planner, op: &Sort) -> Result<(), OverLimit> {
    let input = Operand { name: "input", role: Role::Read, tensor: op.input.clone() };
    let order = Operand::contiguous("order", Role::Write, op.order, &op.input.layout.shape, &[0, 1]);
    planner.fit(&Region::new(1, [input, order]), &plan_region)
}

/// The passes write to the result and to a temporary in turn, so that the last one writes to the result.
fn plan_region(planner: &mut Planner, region: &Region) -> Result<(), OverLimit> {
    let [rows, length] = region.dims();
    if rows * length > MAX_ELEMENTS {
        return Err(OverLimit::Bindings);
    }
    if length <= SHORT && rows * length <= BUSY_THREADS {
        let grid = Grid::of_teams(rows * length, 1, length);
        planner.push(shader(planner, region).finish(include_str!("sort_short.wgsl"), grid)?);
        return Ok(());
    }
    let passes = (length - 1).checked_ilog(WAYS).map_or(1, |last| last + 1);
    let orders = [region.operands[1].tensor.clone(), planner.temporary(DType::I32, &[rows, length])];
    (0..passes).try_for_each(|pass| {
        let [to, from] = [1, 0].map(|later| &orders[(passes - pass + later) as usize % 2]);
        merge(planner, &region.operands[0], (pass > 0).then_some(from), to, WAYS.pow(pass))
    })
}

/// A shader with the operands of a region, of which the first is the input, and with its sizes and `precedes(a, b)`.
fn shader<'p>(planner: &'p Planner, region: &Region) -> Shader<'p> {
    let ([rows, length], element) = (region.dims(), register(planner.dtype(region.operands[0].tensor.param)));
    let mut shader = region.shader(planner);
    shader.sizes(&[("rows", rows), ("length", length)]);
    shader.declare(&format!("alias Element = {element};\n"));
    shader.function("precedes(a: Element, b: Element) -> bool", &format!("precedes_{element}(a, b)"));
    shader
}

/// One pass, over sorted runs of length `run` in the order `from`, or in the input's own order.
fn merge(
    planner: &mut Planner,
    input: &Operand,
    from: Option<&Tensor>,
    to: &Tensor,
    run: usize,
) -> Result<(), OverLimit> {
    let [rows, length] = to.dims();
    let order = Operand { name: "order", role: Role::Write, tensor: to.clone() };
    let before = from.map(|from| Operand { name: "before", role: Role::Read, tensor: from.clone() });
    let mut shader = shader(planner, &Region::new(1, [input.clone(), order].into_iter().chain(before)));
    shader.constants(&[("WAYS", WAYS)]);
    shader.sizes(&[("run", run)]);
    let position = if from.is_some() { "u32(load_before(before_at(row, index)))" } else { "index" };
    shader.function("position(row: u32, index: u32) -> u32", position);
    let grid = Grid::of_teams(rows * length, 1, 2 * WAYS * (run.ilog2() as usize + 2));
    planner.push(shader.finish(include_str!("sort.wgsl"), grid)?);
    Ok(())
}
