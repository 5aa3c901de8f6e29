// The tiles of a convolution, each within one group of channels.

struct Tile { group: u32, row: u32, column: u32 }

fn put(tile: Tile, row: u32, column: u32, value: f32) {
    let place = vec2(tile.row + row, tile.column + column);
    if place.x < args.rows && place.y < args.columns {
        store_out(place.x * args.width + tile.group * args.columns + place.y, rounded(value));
    }
}

fn lhs_run(tile: Tile, step: u32, index: u32) -> Eight {
    return lhs_eight(tile.group, run_start(index, LHS_K_MAJOR) + vec2(tile.row, step));
}

fn rhs_run(tile: Tile, step: u32, index: u32) -> Eight {
    return rhs_eight(tile.group, run_start(index, RHS_K_MAJOR) + vec2(tile.column, step));
}

fn run(group: u32, thread: u32) {
    var rest = group;
    let column = divmod(&rest, divide_up(args.columns, TILE)) * TILE;
    let row = divmod(&rest, divide_up(args.rows, TILE)) * TILE;
    multiply(Tile(rest, row, column), thread);
}
