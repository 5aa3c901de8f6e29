//! Batched matrix products.

use ferrofuse_ir::{Access, BinaryOp, Body, DType, Expr, Indirect, Layout, Matmul, ReduceOp, Store, Tensor};

use super::{CHUNK_TERMS, matvec};
use crate::plan::{Grid, Misfit, Operand, Planner, Role, Tile};
use crate::shader::{Shader, fill, narrowed};
use crate::target::{MATVEC_ROWS, THREADS, Target};

/// Up to this many rows or columns, most of a square would be padding.
const THIN: usize = 4;

/// The greatest depth that one workgroup sums by itself.
const MOST_DEPTH: i64 = 1 << 18;

/// The squares that are enough to fill a large GPU.
const MANY_SQUARES: usize = 128;

/// The common axes are the batch, the rows and the columns. `lhs` adds the depth, and `rhs` the choices and the depth.
pub(crate) fn plan(planner: &mut Planner, op: &Matmul) -> Result<(), Misfit> {
    let (left, right): (Vec<_>, Vec<_>) = (op.lhs.layout.axes().collect(), op.rhs.layout.axes().collect());
    let ([batch @ .., rows, depth], [leading @ .., down, columns]) = (&left[..], &right[..]) else {
        return Err(Misfit::Bindings);
    };
    let repeated = |axes: &[(usize, i64)]| axes.iter().map(|&(size, _)| (size, 0)).collect::<Vec<_>>();
    let (rhs_batch, choices) =
        if op.routing.is_some() { (repeated(batch), leading[0]) } else { (leading.into(), (1, 0)) };
    let shape: Vec<usize> = batch.iter().chain([rows, columns]).map(|&(size, _)| size).collect();

    let lhs = Operand::new("lhs", Role::Read8, &op.lhs, [batch, &[*rows, (columns.0, 0), *depth]].concat());
    let rhs =
        Operand::new("rhs", Role::Read8, &op.rhs, rhs_batch.into_iter().chain([(rows.0, 0), *columns, choices, *down]));
    let out = Operand::packed("out", Role::Write, op.out, &shape, &Vec::from_iter(0..shape.len()));
    let choice = op.routing.as_ref().map(|choice| {
        Operand::new("choice", Role::Read, choice, choice.layout.axes().chain(repeated(&[*rows, *columns])))
    });
    planner.tiled(&Tile::new(shape.len(), [lhs, rhs, out].into_iter().chain(choice)), &plan_tile)
}

/// The sizes of a tile.
struct Product {
    /// The number of batch axes.
    rank: usize,
    batch: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    /// Whether the depth is the contiguous axis, of the left and of the right operand.
    deep: [bool; 2],
}

fn plan_tile(planner: &mut Planner, tile: &Tile) -> Result<(), Misfit> {
    let [lhs, rhs, out] = std::array::from_fn(|index| &tile.operands[index].tensor);
    let rank = tile.origin.len() - 2;
    let [rows, columns, depth] = std::array::from_fn(|axis| lhs.layout.shape[rank + axis]);
    let deep = [lhs, rhs].map(|tensor| tensor.layout.strides.last() == Some(&1));
    let product = Product { rank, batch: lhs.layout.shape[..rank].iter().product(), rows, columns, depth, deep };

    let is_single = product.batch == 1 && tile.find("choice").is_none();
    // Only a reduction can be cut along the depth.
    let is_too_deep = depth as i64 > planner.binding_elements(lhs.param).min(MOST_DEPTH);
    if is_single && rows <= MATVEC_ROWS && deep == [true; 2] && !is_too_deep {
        let pick =
            |tensor: &Tensor, axes: [usize; 2]| Tensor { param: tensor.param, layout: tensor.layout.select(axes) };
        let (input, matrix) = (pick(lhs, [rank, rank + 2]), pick(rhs, [rank + 1, rank + 3]));
        return matvec::plain(planner, input, (matrix, None), pick(out, [rank, rank + 1]));
    }
    if rows.min(columns) <= THIN || depth == 1 || is_too_deep {
        return planner.map(&as_reduction(planner.dtype(out.param), tile));
    }
    match in_squares(planner, tile, &product) {
        Err(Misfit::Trips) => planner.map(&as_reduction(planner.dtype(out.param), tile)),
        outcome => outcome,
    }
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

fn in_squares(planner: &mut Planner, tile: &Tile, product: &Product) -> Result<(), Misfit> {
    let &Product { rank, batch, rows, columns, depth, deep } = product;
    let Tensor { param, layout: Layout { shape: rhs_shape, .. } } = &tile.operands[1].tensor;
    let dtype = planner.dtype(*param);
    let squares = |side: usize| batch * rows.div_ceil(side) * columns.div_ceil(side);
    let (side, slab, kernel) = match matrix_edge(planner.target, dtype) {
        Some(edge) => (8 * edge, 32, with_matrices(edge)),
        None if rows.min(columns) >= 128 && squares(128) >= MANY_SQUARES => {
            (128, 16, include_str!("matmul.wgsl").into())
        }
        None => (64, 32, include_str!("matmul.wgsl").into()),
    };

    let mut shader = Shader::new(planner);
    tile.operands.iter().for_each(|operand| operand.declare(&mut shader, rank));
    // A result of a half type hides the rounding of a longer chunk.
    let chunk = if dtype == DType::F32 { CHUNK_TERMS } else { 16 * CHUNK_TERMS };
    shader.constants(&[("SIDE", side), ("SLAB", slab), ("CHUNK", chunk)]);
    shader.flag("IN_CHUNKS", depth > chunk);
    shader.sizes(&[("rows", rows), ("columns", columns), ("depth", depth), ("choices", rhs_shape[rank + 2])]);
    shader.flag("LHS_DEEP", deep[0]);
    shader.flag("RHS_DEEP", deep[1]);
    shader.flag("IS_WHOLE", rows % side == 0 && columns % side == 0 && depth % slab == 0);
    shader.function("rounded(x: f32) -> f32", &narrowed(dtype, "x"));
    let chosen = tile.find("choice").map(|_| "clamp_index_i32(load_choice(choice_at(batch, 0u, 0u)), args.choices)");
    shader.function("chosen(batch: u32) -> u32", chosen.unwrap_or("0u"));
    shader.declare(include_str!("matmul_tiles.wgsl"));

    let work = side * side * depth / THREADS;
    let grid = Grid { groups: squares(side), threads: THREADS, work, trips: 2 * depth };
    planner.push(shader.finish(&kernel, grid)?);
    Ok(())
}

/// The edge of the cooperative matrices that hold this type exactly, if the target has any.
fn matrix_edge(target: &Target, dtype: DType) -> Option<usize> {
    target.matrix_side.filter(|&edge| (edge == 8 || dtype == DType::F16) && target.shared_bytes >= 32 << 10)
}

/// The kernel for cooperative matrices. WGSL has no arrays of them, so the eight sums are spelled out.
fn with_matrices(edge: usize) -> String {
    let each = |statement: &str| -> String {
        let one = |index: usize| fill(statement, &[("i", &(index / 4).to_string()), ("j", &(index % 4).to_string())]);
        (0..8).map(one).collect()
    };
    let store = "coopStoreT(sums$i$j, &patches[thread / 32u * EDGE * EDGE], EDGE);\n\
                 put_patch(square, row + $iu * EDGE, column + $ju * EDGE, $iu * 4u + $ju, thread);\n";
    fill(
        include_str!("matmul_matrices.wgsl"),
        &[
            ("shape", &format!("{edge}x{edge}")),
            ("element", if edge == 8 { "f32" } else { "f16" }),
            ("declare", &each("var sums$i$j = coopLoadT<Sums>(&patches[0], EDGE);\n")),
            ("multiply", &each("sums$i$j = coopMultiplyAdd(left$i, right$j, sums$i$j);\n")),
            ("store", &each(store)),
        ],
    )
}
