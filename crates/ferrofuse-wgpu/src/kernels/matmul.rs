//! Batched matrix products.

use ferrofuse_ir::{Access, Body, DType, Expr, Format, Indirect, Matmul, Packing, Tensor};

use super::tiles::TileLoop;
use super::{linear, matvec};
use crate::plan::{Operand, OverLimit, Planner, Region, Role};
use crate::shader::Shader;

/// Up to this many rows or columns, most of a tile would be padding.
const THIN: usize = 4;

/// The greatest depth that one workgroup sums by itself.
const MAX_DEPTH: i64 = 1 << 18;

/// The names of the external scales and biases of a packed operand.
const EXTERNAL: [&str; 2] = ["scales", "biases"];

/// The common axes are the batch, the rows and the columns. `lhs` adds the depth, and `rhs` the experts and the depth.
///
/// With a packing, `rhs` has words in place of the depth, and its scales and biases have its axes too.
pub(crate) fn plan(planner: &mut Planner, op: &Matmul, packing: Option<&Packing>) -> Result<(), OverLimit> {
    let left: Vec<_> = op.lhs.layout.axes().collect();
    let [batch @ .., rows, depth] = &left[..] else { return Err(OverLimit::Bindings) };
    let width = op.rhs.layout.shape[op.rhs.layout.shape.len() - 1];
    let repeated = |axes: &[(usize, i64)]| axes.iter().map(|&(size, _)| (size, 0)).collect::<Vec<_>>();
    let right = |name, tensor: &Tensor| {
        let axes: Vec<_> = tensor.layout.axes().collect();
        let (leading, matrix) = axes.split_at(axes.len() - 2);
        let (batch, experts) =
            if op.routing.is_some() { (repeated(batch), leading[0]) } else { (leading.into(), (1, 0)) };
        Operand::new(name, Role::Read8, tensor, batch.into_iter().chain([(rows.0, 0), matrix[1], experts, matrix[0]]))
    };
    let shape: Vec<usize> = batch.iter().chain([rows]).map(|&(size, _)| size).chain([width]).collect();

    let lhs = Operand::new("lhs", Role::Read8, &op.lhs, [batch, &[*rows, (width, 0), *depth]].concat());
    let out = Operand::contiguous("out", Role::Write, op.out, &shape, &Vec::from_iter(0..shape.len()));
    let routing = op.routing.as_ref().map(|routing| {
        Operand::new("routing", Role::Read, routing, routing.layout.axes().chain([(rows.0, 0), (width, 0)]))
    });
    let external = packing.iter().flat_map(|packing| &packing.scales_and_biases).zip(EXTERNAL);
    let external = external.map(|(tensor, name)| right(name, &tensor.transposed()));
    let region = Region::new(shape.len(), [lhs, right("rhs", &op.rhs), out].into_iter().chain(routing).chain(external));
    planner.fit(&region, &|planner, region| plan_region(planner, region, packing.map(|packing| packing.format)))
}

/// The sizes of a region, and the form of its operands.
pub(super) struct Sizes {
    /// The number of batch axes.
    pub rank: usize,
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// The matrices that a routing chooses from; 1 without one.
    pub experts: usize,
    pub is_routed: bool,
    /// The format of the right operand, if it is packed.
    pub format: Option<Format>,
    /// Whether the depth is the contiguous axis, of the left and of the right operand.
    k_major: [bool; 2],
}

fn plan_region(planner: &mut Planner, region: &Region, format: Option<Format>) -> Result<(), OverLimit> {
    let [lhs, rhs, out] = std::array::from_fn(|index| &region.operands[index].tensor);
    let rank = region.origin.len() - 2;
    let [rows, columns, depth] = std::array::from_fn(|axis| lhs.layout.shape[rank + axis]);
    let k_major = [lhs, rhs].map(|tensor| tensor.layout.strides.last() == Some(&1));
    let (batch, experts) = (lhs.layout.shape[..rank].iter().product(), rhs.layout.shape[rank + 2]);
    let is_routed = region.find("routing").is_some();
    let sizes = Sizes { rank, batch, rows, columns, depth, experts, is_routed, format, k_major };

    let (has_few_rows, has_room) =
        (matvec::suits(batch * rows, is_routed.then_some(experts)), linear::is_possible(planner.target));
    if format.is_some() {
        if has_few_rows || !has_room {
            return as_matvec(planner, region, &sizes);
        }
        return match planner.scope(|planner| linear::plan(planner, region, &sizes)) {
            Err(OverLimit::Trips) => as_matvec(planner, region, &sizes),
            outcome => outcome,
        };
    }
    // Only a reduction can be cut along the depth.
    let is_too_deep = depth as i64 > planner.binding_elements(lhs.param).min(MAX_DEPTH);
    let is_linear = k_major == [true; 2] && !is_too_deep;
    if is_linear && batch == 1 && !is_routed && has_few_rows {
        return as_matvec(planner, region, &sizes);
    }
    let gains_by_groups = is_linear && has_room && !has_few_rows && columns > THIN && linear::groups_rows(&sizes);
    if gains_by_groups && planner.scope(|planner| linear::plan(planner, region, &sizes)).is_ok() {
        return Ok(());
    }
    if rows.min(columns) <= THIN || depth == 1 || is_too_deep {
        return planner.map(&as_reduction(planner.dtype(out.param), region));
    }
    match in_tiles(planner, region, &sizes) {
        Err(OverLimit::Trips) => planner.map(&as_reduction(planner.dtype(out.param), region)),
        outcome => outcome,
    }
}

fn with_axes(tensor: &Tensor, axes: impl IntoIterator<Item = usize>) -> Tensor {
    Tensor { param: tensor.param, layout: tensor.layout.select(axes) }
}

/// The right operand of a region as `[experts, columns, depth]`, and its packing.
pub(super) fn line_tensors(region: &Region, sizes: &Sizes) -> (Tensor, Option<Packing>) {
    let lines = |tensor: &Tensor| with_axes(tensor, [sizes.rank + 2, sizes.rank + 1, sizes.rank + 3]);
    let external = EXTERNAL.iter().filter_map(|name| region.find(name)).map(lines).collect();
    (lines(&region.operands[1].tensor), sizes.format.map(|format| Packing { format, scales_and_biases: external }))
}

/// Plans a region whose batch shares its matrices, or is routed, as a matrix-vector product.
fn as_matvec(planner: &mut Planner, region: &Region, sizes: &Sizes) -> Result<(), OverLimit> {
    let (lhs, out, rank) = (&region.operands[0].tensor, &region.operands[2].tensor, sizes.rank);
    let Some(layout) = out.layout.reshape(&[sizes.batch * sizes.rows, sizes.columns]) else {
        // Cutting has left the rows of the result unevenly spaced.
        let outermost = out.layout.shape.iter().position(|&size| size > 1).unwrap_or(0);
        return planner.in_pieces(region, outermost, 1, &|planner, region| plan_region(planner, region, sizes.format));
    };
    let input = with_axes(lhs, (0..=rank).chain([rank + 2]));
    let routing = region.find("routing").map(|routing| with_axes(routing, 0..rank));
    matvec::plain(planner, (input, routing), line_tensors(region, sizes), Tensor { param: out.param, layout })
}

/// The product as a body whose rows run along the depth.
fn as_reduction(dtype: DType, region: &Region) -> Body {
    let [lhs, rhs, out] = std::array::from_fn(|index| &region.operands[index].tensor);
    let common = region.origin.len();
    let mut body = Body { dims: lhs.layout.shape.clone(), row_axes: 1, ..Body::default() };
    let once_a_row = |tensor: &Tensor| {
        let mut access = Access::direct(tensor.param, tensor.layout.clone());
        access.at.strides.push(0);
        access
    };
    let mut right = Access::direct(rhs.param, rhs.layout.select((0..common).chain([common + 1])));
    if let Some(routing) = region.find("routing") {
        let index = body.push(DType::I32, Expr::Load(once_a_row(routing)));
        right.indirect.push(Indirect { index, stride: rhs.layout.strides[common], extent: rhs.layout.shape[common] });
    }
    body.store_dot(dtype, [Access::direct(lhs.param, lhs.layout.clone()), right], once_a_row(out));
    body
}

fn in_tiles(planner: &mut Planner, region: &Region, sizes: &Sizes) -> Result<(), OverLimit> {
    let &Sizes { rank, batch, rows, columns, depth, k_major, .. } = sizes;
    let dtype = planner.dtype(region.operands[1].tensor.param);
    let count = |side: usize| batch * rows.div_ceil(side) * columns.div_ceil(side);
    let tile_loop = TileLoop::new(planner.target, dtype, k_major, rows.min(columns), count(128));
    let TileLoop { side, tile_k, .. } = tile_loop;

    let mut shader = Shader::new(planner);
    region.operands.iter().for_each(|operand| operand.declare(&mut shader, rank));
    tile_loop.declare(&mut shader, dtype, depth);
    declare_routing(&mut shader, sizes);
    shader.sizes(&[("rows", rows), ("columns", columns), ("depth", depth)]);
    shader.flag("IS_WHOLE", rows % side == 0 && columns % side == 0 && depth % tile_k == 0);
    shader.declare(include_str!("matmul.wgsl"));
    planner.push(shader.finish(&tile_loop.kernel, tile_loop.grid(count(side), depth))?);
    Ok(())
}

/// Declares `expert_of(batch)`, the matrix that a member of the batch is routed to.
pub(super) fn declare_routing(shader: &mut Shader, sizes: &Sizes) {
    shader.sizes(&[("experts", sizes.experts)]);
    let routed = "clamp_index_i32(load_routing(routing_at(batch, 0u, 0u)), args.experts)";
    shader.function("expert_of(batch: u32) -> u32", if sizes.is_routed { routed } else { "0u" });
}
