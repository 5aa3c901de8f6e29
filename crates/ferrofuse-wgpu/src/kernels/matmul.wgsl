// The tiles of a dense product, each within one matrix of the batch.

struct Tile { batch: u32, row: u32, column: u32, rhs_start: u32 }

fn tile_of(group: u32) -> Tile {
    var rest = group;
    let row = divmod(&rest, divide_up(args.rows, TILE)) * TILE;
    let column = divmod(&rest, divide_up(args.columns, TILE)) * TILE;
    return Tile(rest, row, column, rhs_at(rest, 0u, 0u, expert_of(rest), 0u) - rhs_at(rest, 0u, 0u, 0u, 0u));
}

// How many elements of a run lie inside its operand.
fn run_length(start: vec2<u32>, lines: u32, is_k_major: bool) -> u32 {
    if IS_WHOLE {
        return 8u;
    }
    let left = vec2(remaining(lines, start.x), remaining(args.depth, start.y));
    return select(0u, select(left.x, left.y, is_k_major), left.x > 0u && left.y > 0u);
}

fn lhs_run(tile: Tile, step: u32, index: u32) -> Eight {
    let start = run_start(index, LHS_K_MAJOR) + vec2(tile.row, step);
    return load8_lhs(lhs_at(tile.batch, start.x, 0u, start.y), run_length(start, args.rows, LHS_K_MAJOR));
}

fn rhs_run(tile: Tile, step: u32, index: u32) -> Eight {
    let start = run_start(index, RHS_K_MAJOR) + vec2(tile.column, step);
    let at = tile.rhs_start + rhs_at(tile.batch, 0u, start.x, 0u, start.y);
    return load8_rhs(at, run_length(start, args.columns, RHS_K_MAJOR));
}

fn put(tile: Tile, row: u32, column: u32, value: f32) {
    let place = vec2(tile.row + row, tile.column + column);
    if IS_WHOLE || (place.x < args.rows && place.y < args.columns) {
        store_out(out_at(tile.batch, place.x, place.y), rounded(value));
    }
}

fn run(group: u32, thread: u32) { multiply(tile_of(group), thread); }
