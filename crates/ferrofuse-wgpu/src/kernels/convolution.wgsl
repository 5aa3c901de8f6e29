// The squares of a convolution, each within one group of channels.

struct Square { group: u32, row: u32, column: u32 }

fn put(square: Square, row: u32, column: u32, value: f32) {
    let place = vec2(square.row + row, square.column + column);
    if place.x < args.rows && place.y < args.columns {
        store_out(place.x * args.width + square.group * args.columns + place.y, rounded(value));
    }
}

fn lhs_run(square: Square, step: u32, index: u32) -> Eight {
    return lhs_eight(square.group, run_start(index, LHS_DEEP) + vec2(square.row, step));
}

fn rhs_run(square: Square, step: u32, index: u32) -> Eight {
    return rhs_eight(square.group, run_start(index, RHS_DEEP) + vec2(square.column, step));
}

fn run(group: u32, thread: u32) {
    var rest = group;
    let column = take_digit(&rest, divide_up(args.columns, SIDE)) * SIDE;
    let row = take_digit(&rest, divide_up(args.rows, SIDE)) * SIDE;
    multiply(Square(rest, row, column), thread);
}
