//! Batched matrix products.

use ferrofuse_ir::{Access, BinaryOp, Body, DType, Expr, Format, Indirect, Matmul, Packing, ReduceOp, Store, Tensor};

use super::squares::Squares;
use super::{linear, matvec};
use crate::plan::{Misfit, Operand, Planner, Role, Tile};
use crate::shader::Shader;

/// Up to this many rows or columns, most of a square would be padding.
const THIN: usize = 4;

/// The greatest depth that one workgroup sums by itself.
const MOST_DEPTH: i64 = 1 << 18;

/// The names of the operands that lie beside a packed one.
const BESIDE: [&str; 2] = ["scales", "biases"];

/// The common axes are the batch, the rows and the columns. `lhs` adds the depth, and `rhs` the choices and the depth.
///
/// With a packing, `rhs` has words in place of the depth, and the arrays beside it have its axes too.
pub(crate) fn plan(planner: &mut Planner, op: &Matmul, packing: Option<&Packing>) -> Result<(), Misfit> {
    let left: Vec<_> = op.lhs.layout.axes().collect();
    let [batch @ .., rows, depth] = &left[..] else { return Err(Misfit::Bindings) };
    let width = op.rhs.layout.shape[op.rhs.layout.shape.len() - 1];
    let repeated = |axes: &[(usize, i64)]| axes.iter().map(|&(size, _)| (size, 0)).collect::<Vec<_>>();
    let right = |name, tensor: &Tensor| {
        let axes: Vec<_> = tensor.layout.axes().collect();
        let (leading, matrix) = axes.split_at(axes.len() - 2);
        let (batch, choices) =
            if op.routing.is_some() { (repeated(batch), leading[0]) } else { (leading.into(), (1, 0)) };
        Operand::new(name, Role::Read8, tensor, batch.into_iter().chain([(rows.0, 0), matrix[1], choices, matrix[0]]))
    };
    let shape: Vec<usize> = batch.iter().chain([rows]).map(|&(size, _)| size).chain([width]).collect();

    let lhs = Operand::new("lhs", Role::Read8, &op.lhs, [batch, &[*rows, (width, 0), *depth]].concat());
    let out = Operand::packed("out", Role::Write, op.out, &shape, &Vec::from_iter(0..shape.len()));
    let choice = op.routing.as_ref().map(|choice| {
        Operand::new("choice", Role::Read, choice, choice.layout.axes().chain([(rows.0, 0), (width, 0)]))
    });
    let beside = packing.iter().flat_map(|packing| &packing.scales_and_biases).zip(BESIDE);
    let beside = beside.map(|(tensor, name)| right(name, &tensor.transposed()));
    let tile = Tile::new(shape.len(), [lhs, right("rhs", &op.rhs), out].into_iter().chain(choice).chain(beside));
    planner.tiled(&tile, &|planner, tile| plan_tile(planner, tile, packing.map(|packing| packing.format)))
}

/// The sizes of a tile, and the form of its operands.
pub(super) struct Sizes {
    /// The number of batch axes.
    pub rank: usize,
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// The matrices that a routing chooses from; 1 without one.
    pub choices: usize,
    pub is_routed: bool,
    /// The format of the right operand, if it is packed.
    pub format: Option<Format>,
    /// Whether the depth is the contiguous axis, of the left and of the right operand.
    deep: [bool; 2],
}

fn plan_tile(planner: &mut Planner, tile: &Tile, format: Option<Format>) -> Result<(), Misfit> {
    let [lhs, rhs, out] = std::array::from_fn(|index| &tile.operands[index].tensor);
    let rank = tile.origin.len() - 2;
    let [rows, columns, depth] = std::array::from_fn(|axis| lhs.layout.shape[rank + axis]);
    let deep = [lhs, rhs].map(|tensor| tensor.layout.strides.last() == Some(&1));
    let (batch, choices) = (lhs.layout.shape[..rank].iter().product(), rhs.layout.shape[rank + 2]);
    let is_routed = tile.find("choice").is_some();
    let sizes = Sizes { rank, batch, rows, columns, depth, choices, is_routed, format, deep };

    let (is_few, has_room) =
        (matvec::suits(batch * rows, is_routed.then_some(choices)), linear::is_possible(planner.target));
    if format.is_some() {
        if is_few || !has_room {
            return as_matvec(planner, tile, &sizes);
        }
        return match planner.scope(|planner| linear::plan(planner, tile, &sizes)) {
            Err(Misfit::Trips) => as_matvec(planner, tile, &sizes),
            outcome => outcome,
        };
    }
    // Only a reduction can be cut along the depth.
    let is_too_deep = depth as i64 > planner.binding_elements(lhs.param).min(MOST_DEPTH);
    let is_linear = deep == [true; 2] && !is_too_deep;
    if is_linear && batch == 1 && !is_routed && is_few {
        return as_matvec(planner, tile, &sizes);
    }
    let gains_by_groups = is_linear && has_room && !is_few && columns > THIN && linear::groups_rows(&sizes);
    if gains_by_groups && planner.scope(|planner| linear::plan(planner, tile, &sizes)).is_ok() {
        return Ok(());
    }
    if rows.min(columns) <= THIN || depth == 1 || is_too_deep {
        return planner.map(&as_reduction(planner.dtype(out.param), tile));
    }
    match in_squares(planner, tile, &sizes) {
        Err(Misfit::Trips) => planner.map(&as_reduction(planner.dtype(out.param), tile)),
        outcome => outcome,
    }
}

fn with_axes(tensor: &Tensor, axes: impl IntoIterator<Item = usize>) -> Tensor {
    Tensor { param: tensor.param, layout: tensor.layout.select(axes) }
}

/// The right operand of a tile as `[choices, columns, depth]`, and its packing.
pub(super) fn line_tensors(tile: &Tile, sizes: &Sizes) -> (Tensor, Option<Packing>) {
    let lines = |tensor: &Tensor| with_axes(tensor, [sizes.rank + 2, sizes.rank + 1, sizes.rank + 3]);
    let beside = BESIDE.iter().filter_map(|name| tile.find(name)).map(lines).collect();
    (lines(&tile.operands[1].tensor), sizes.format.map(|format| Packing { format, scales_and_biases: beside }))
}

/// Plans a tile whose batch meets the same matrices, but for a routing, as a matrix-vector product.
fn as_matvec(planner: &mut Planner, tile: &Tile, sizes: &Sizes) -> Result<(), Misfit> {
    let (lhs, out, rank) = (&tile.operands[0].tensor, &tile.operands[2].tensor, sizes.rank);
    let Some(layout) = out.layout.reshape(&[sizes.batch * sizes.rows, sizes.columns]) else {
        // Cutting has left the rows of the result unevenly spaced.
        let outermost = out.layout.shape.iter().position(|&size| size > 1).unwrap_or(0);
        return planner.in_pieces(tile, outermost, 1, &|planner, tile| plan_tile(planner, tile, sizes.format));
    };
    let input = with_axes(lhs, (0..=rank).chain([rank + 2]));
    let routing = tile.find("choice").map(|choice| with_axes(choice, 0..rank));
    matvec::plain(planner, (input, routing), line_tensors(tile, sizes), Tensor { param: out.param, layout })
}

/// The product as a body whose rows run along the depth.
fn as_reduction(dtype: DType, tile: &Tile) -> Body {
    let [lhs, rhs, out] = std::array::from_fn(|index| &tile.operands[index].tensor);
    let common = tile.origin.len();
    let mut body = Body { dims: lhs.layout.shape.clone(), row_axes: 1, ..Body::default() };
    let once_a_row = |tensor: &Tensor| {
        let mut access = Access::direct(tensor.param, tensor.layout.clone());
        access.at.strides.push(0);
        access
    };
    let mut right = Access::direct(rhs.param, rhs.layout.select((0..common).chain([common + 1])));
    if let Some(choice) = tile.find("choice") {
        let index = body.push(DType::I32, Expr::Load(once_a_row(choice)));
        right.indirect.push(Indirect { index, stride: rhs.layout.strides[common], extent: rhs.layout.shape[common] });
    }
    let [a, b] = [Access::direct(lhs.param, lhs.layout.clone()), right].map(|access| {
        let element = body.push(dtype, Expr::Load(access));
        body.push(DType::F32, Expr::Cast(element))
    });
    let term = body.push(DType::F32, Expr::Binary(BinaryOp::Mul, a, b));
    let sum = body.push(DType::F32, Expr::Reduce(ReduceOp::Sum, term));
    let value = body.push(dtype, Expr::Cast(sum));
    body.stores.push(Store { to: once_a_row(out), value });
    body
}

fn in_squares(planner: &mut Planner, tile: &Tile, sizes: &Sizes) -> Result<(), Misfit> {
    let &Sizes { rank, batch, rows, columns, depth, deep, .. } = sizes;
    let dtype = planner.dtype(tile.operands[1].tensor.param);
    let count = |side: usize| batch * rows.div_ceil(side) * columns.div_ceil(side);
    let squares = Squares::new(planner.target, dtype, deep, rows.min(columns), count(128));
    let Squares { side, slab, .. } = squares;

    let mut shader = Shader::new(planner);
    tile.operands.iter().for_each(|operand| operand.declare(&mut shader, rank));
    squares.declare(&mut shader, dtype, depth);
    declare_choice(&mut shader, sizes);
    shader.sizes(&[("rows", rows), ("columns", columns), ("depth", depth)]);
    shader.flag("IS_WHOLE", rows % side == 0 && columns % side == 0 && depth % slab == 0);
    shader.declare(include_str!("matmul_tiles.wgsl"));
    planner.push(shader.finish(&squares.kernel, squares.grid(count(side), depth))?);
    Ok(())
}

/// Declares `chosen(batch)`, the matrix that one of the batch meets.
pub(super) fn declare_choice(shader: &mut Shader, sizes: &Sizes) {
    shader.sizes(&[("choices", sizes.choices)]);
    let routed = "clamp_index_i32(load_choice(choice_at(batch, 0u, 0u)), args.choices)";
    shader.function("chosen(batch: u32) -> u32", if sizes.is_routed { routed } else { "0u" });
}
