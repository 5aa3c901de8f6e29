// The squares of a dense product, each within one matrix of the batch.

struct Square { batch: u32, row: u32, column: u32, rhs_start: u32 }

fn square_of(group: u32) -> Square {
    var rest = group;
    let row = take_digit(&rest, divide_up(args.rows, SIDE)) * SIDE;
    let column = take_digit(&rest, divide_up(args.columns, SIDE)) * SIDE;
    return Square(rest, row, column, rhs_at(rest, 0u, 0u, chosen(rest), 0u) - rhs_at(rest, 0u, 0u, 0u, 0u));
}

// How many elements of a run lie inside its operand.
fn run_length(start: vec2<u32>, lines: u32, is_deep: bool) -> u32 {
    if IS_WHOLE {
        return 8u;
    }
    let left = vec2(remaining(lines, start.x), remaining(args.depth, start.y));
    return select(0u, select(left.x, left.y, is_deep), left.x > 0u && left.y > 0u);
}

fn lhs_run(square: Square, step: u32, index: u32) -> Eight {
    let start = run_start(index, LHS_DEEP) + vec2(square.row, step);
    return load8_lhs(lhs_at(square.batch, start.x, 0u, start.y), run_length(start, args.rows, LHS_DEEP));
}

fn rhs_run(square: Square, step: u32, index: u32) -> Eight {
    let start = run_start(index, RHS_DEEP) + vec2(square.column, step);
    let at = square.rhs_start + rhs_at(square.batch, 0u, start.x, 0u, start.y);
    return load8_rhs(at, run_length(start, args.columns, RHS_DEEP));
}

fn put(square: Square, row: u32, column: u32, value: f32) {
    let place = vec2(square.row + row, square.column + column);
    if IS_WHOLE || (place.x < args.rows && place.y < args.columns) {
        store_out(out_at(square.batch, place.x, place.y), rounded(value));
    }
}

fn run(group: u32, thread: u32) { multiply(square_of(group), thread); }
