//! Indexed updates that may collide.

use ferrofuse_ir::{Layout, Scatter, Tensor};

use super::BUSY_THREADS;
use crate::plan::{Grid, Operand, OverLimit, Planner, Region, Role};
use crate::shader::{operation, register};

/// The updates of a line that one dispatch applies, one after the other.
const MAX_UPDATES: usize = 1 << 15;

/// The common axes are the outer one, the inner one and that of the updates.
pub(crate) fn plan(planner: &mut Planner, op: &Scatter) -> Result<(), OverLimit> {
    let [outer, count, inner] = op.indices.dims();
    let read = |name, tensor: &Tensor| Operand::new(name, Role::Read, tensor, tensor.layout.select([0, 2, 1]).axes());
    let target = Tensor { param: op.target, layout: Layout::contiguous(&[outer, op.extent, inner]) };
    let [line, along, _] = target.strides();
    let into = Operand::new("into", Role::Update, &target, [(outer, line), (inner, 1), (count, 0), (op.extent, along)]);
    let region = Region::new(3, [into, read("indices", &op.indices), read("updates", &op.updates)]);
    planner.in_pieces(&region, 2, MAX_UPDATES, &|planner, region| plan_region(planner, op, region))
}

fn plan_region(planner: &mut Planner, op: &Scatter, region: &Region) -> Result<(), OverLimit> {
    let [outer, inner, count, extent] = region.dims();
    let (dtype, kind) = (planner.dtype(op.target), planner.dtype(op.indices.param));
    // Every owner reads every index, so owners pay only while the device has threads to spare.
    let spare = if planner.target.software { 32 } else { BUSY_THREADS } / (outer * inner);
    let owners = 1 << spare.min(extent).min(count).max(1).ilog2();

    let mut shader = region.shader(planner);
    shader.sizes(&[("outer", outer), ("inner", inner), ("count", count), ("extent", extent), ("owners", owners)]);
    let within = format!("is_within_{kind}(load_indices(at), args.extent)");
    shader.function("index_of(at: u32) -> u32", &format!("select(args.extent, u32(load_indices(at)), {within})"));
    let element = register(dtype);
    let combined = op.combine.map_or("update".into(), |op| format!("{}(old, update)", operation(op.binary(), dtype)));
    shader.function(&format!("combine(old: {element}, update: {element}) -> {element}"), &combined);
    planner.push(shader.finish(include_str!("scatter.wgsl"), Grid::of_teams(outer * owners * inner, 1, count))?);
    Ok(())
}
