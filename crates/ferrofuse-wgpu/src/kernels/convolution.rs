//! Convolutions: the tiles of a matrix product with gathered operands, or a reduction where those do not suit.

use ferrofuse_ir::{Addressing, Convolution, Position, Product, Tensor};

use super::tiles::TileLoop;
use crate::plan::{OverLimit, Planner};
use crate::shader::{MAX_ELEMENTS, Shader, Use, fill};

/// Up to this many rows or columns in a group, most of a tile would be padding.
const THIN: usize = 4;

/// The greatest depth that one workgroup sums by itself.
const MAX_DEPTH: usize = 1 << 14;

/// Plans the product itself, without its epilogue.
pub(super) fn plan(planner: &mut Planner, op: &Product, convolution: &Convolution) -> Result<(), OverLimit> {
    let [rows, columns, depth] = convolution.sizes();
    let suits_tiles = rows.min(columns) > THIN && depth <= MAX_DEPTH;
    if suits_tiles && planner.scope(|planner| in_tiles(planner, op, convolution)).is_ok() {
        return Ok(());
    }
    planner.map(&convolution.as_reduction(op, planner.dtype(op.input.param)))
}

fn in_tiles(planner: &mut Planner, op: &Product, convolution: &Convolution) -> Result<(), OverLimit> {
    let ([rows, columns, depth], groups) = (convolution.sizes(), convolution.groups);
    let (dtype, [lhs, rhs]) = (planner.dtype(op.input.param), convolution.addressing(op));
    if lhs.max_padded_index().max(rhs.max_padded_index()) > MAX_ELEMENTS {
        return Err(OverLimit::Bindings);
    }
    let count = |side: usize| groups * rows.div_ceil(side) * columns.div_ceil(side);
    let k_major = [&lhs, &rhs].map(Addressing::is_depth_major);
    let tile_loop = TileLoop::new(planner.target, dtype, k_major, rows.min(columns), count(128));

    let mut shader = Shader::new(planner);
    declare_operand(&mut shader, ("lhs", "rows"), &op.input, &lhs);
    declare_operand(&mut shader, ("rhs", "columns"), &op.weights[0].matrix, &rhs);
    shader.view("out", op.weights[0].result, (0, (rows * groups * columns) as i64 - 1), &[Use::Store]);
    tile_loop.declare(&mut shader, dtype, depth);
    shader.sizes(&[("rows", rows), ("columns", columns), ("depth", depth), ("width", groups * columns)]);
    shader.declare(include_str!("convolution.wgsl"));
    planner.push(shader.finish(&tile_loop.kernel, tile_loop.grid(count(tile_loop.side), depth))?);
    Ok(())
}

/// Declares `NAME_eight`, for an operand with `args.LINES` lines.
fn declare_operand(shader: &mut Shader, (name, lines): (&str, &str), tensor: &Tensor, addressing: &Addressing) {
    let aligned = addressing.vector_width(8) == 8;
    let view = shader.view(name, tensor.param, tensor.layout.span(), &[Use::Load8 { aligned }]);
    let offset = shader.offset(view, addressing.origin.offset);
    let origin = format!("vec4({offset}, {})", padded(shader, addressing.origin));
    let extents = std::array::from_fn(|axis| addressing.extents.get(axis).map_or(1, |&extent| extent as i64));
    let extents = padded(shader, Position { offset: 0, padded: extents });
    let group_stride = shader.word(addressing.group_stride);

    let mut digits = String::new();
    for (number, of_number) in [("line", &addressing.lines), ("step", &addressing.depth)] {
        for &(size, step) in of_number.iter().rev() {
            let (size, offset, padded) = (shader.word(size as i64), shader.word(step.offset), padded(shader, step));
            digits += &format!("place += divmod(&{number}, {size}) * vec4({offset}, {padded});\n");
        }
    }
    let substitutions = [
        ("name", name),
        ("lines", lines),
        ("k_major", &addressing.is_depth_major().to_string()),
        ("aligned", &aligned.to_string()),
        ("origin", &origin),
        ("extents", &extents),
        ("group_stride", &group_stride),
        ("digits", &digits),
    ];
    shader.declare(&fill(include_str!("convolution_operand.wgsl"), &substitutions));
}

/// The indices on the padded axes, as three words.
fn padded(shader: &mut Shader, position: Position) -> String {
    position.padded.map(|index| shader.word(index)).join(", ")
}
