// The tiles of a linear layer. The rows of a tile may lie anywhere in the batch, as long as they go to one expert.
//
// Spare rows and columns repeat a real one, and are not stored.
const NO_ROW = 0xffffffffu;

struct Tile { column: u32, expert: u32 }

// For each row of the tile, where its input and its results start.
var<workgroup> input_starts: array<u32, TILE>;
var<workgroup> result_starts: array<u32, TILE>;
// If IS_SCALED, the power of two that each row, and then each column, is multiplied by.
var<workgroup> factors: array<f32, 2u * TILE>;
var<workgroup> leading_row: u32;

fn times_factor(numbers: Eight, index: u32) -> Eight {
    if IS_SCALED {
        return numbers * factors[index];
    }
    return numbers;
}

fn inverse_factor(index: u32) -> f32 { return bitcast<f32>((254u << 23u) - bitcast<u32>(factors[index])); }

fn valid_from(step: u32) -> u32 { return select(remaining(args.depth, step), 8u, IS_WHOLE); }

fn lhs_run(tile: Tile, step: u32, index: u32) -> Eight {
    let start = run_start(index, true) + vec2(0u, step);
    return times_factor(load8_lhs(input_starts[start.x] + start.y, valid_from(start.y)), start.x);
}

fn rhs_run(tile: Tile, step: u32, index: u32) -> Eight {
    let start = run_start(index, true) + vec2(0u, step);
    let line = min(tile.column + start.x, args.columns - 1u);
    return times_factor(weights(tile.expert, line, start.y), TILE + start.x);
}

fn put(tile: Tile, row: u32, column: u32, sum: f32) {
    if result_starts[row] != NO_ROW && tile.column + column < args.columns {
        var value = sum;
        if IS_SCALED {
            value = sum * inverse_factor(TILE + column) * inverse_factor(row);
        }
        store_out(result_starts[row] + column, rounded(value));
    }
}

fn run(group: u32, thread: u32) {
    var rest = group;
    let row_tile = divmod(&rest, args.row_tiles);
    let column = rest * TILE;
    if thread == 0u {
        leading_row = member(row_tile, 0u);
    }
    let first = workgroupUniformLoad(&leading_row);
    if first == NO_ROW {
        return;
    }
    let expert = expert_of(first / args.rows);
    if thread < TILE {
        let wanted = member(row_tile, thread);
        let row = select(wanted, first, wanted == NO_ROW);
        input_starts[thread] = lhs_at(row / args.rows, row % args.rows, 0u, 0u);
        result_starts[thread] = select(out_at(row / args.rows, row % args.rows, column), NO_ROW, wanted == NO_ROW);
        factors[thread] = row_factor(row);
        factors[TILE + thread] = line_factor(expert * args.columns + min(column + thread, args.columns - 1u));
    }
    workgroupBarrier();
    multiply(Tile(column, expert), thread);
}
