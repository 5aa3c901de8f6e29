// A tiled matrix product by cooperative matrices. Each of 4 by 2 subgroups keeps 2 by 4 matrices of sums.
//
// A K tile is stored in workgroup memory with each line contiguous, in cells of CELL elements.
alias Left = coop_mat$shape<$element, A>;
alias Right = coop_mat$shape<$element, B>;
alias Sums = coop_mat$shape<f32, C>;

const EDGE = TILE / 8u;
const RUNS = TILE * TILE_K / 8u / THREADS;
// Lines start 16 bytes further apart than they need to, which avoids bank conflicts.
const PITCH = (TILE_K + EDGE / 2u) / CELL;
var<workgroup> shared_tiles: array<$cell, 2u * TILE * PITCH>;
var<workgroup> staging: array<f32, 8u * EDGE * EDGE>;

fn stage_run(operand: u32, index: u32, is_k_major: bool, run: Eight) {
    let start = run_start(index, is_k_major);
    let at = (operand * TILE + start.x) * PITCH + start.y / CELL;
    for (var offset = 0u; offset < 8u / CELL; offset++) {
        shared_tiles[at + offset * select(PITCH, 1u, is_k_major)] = $cell($part);
    }
}

fn runs_of(tile: Tile, step: u32, thread: u32) -> array<Eight, 2u * RUNS> {
    var runs: array<Eight, 2u * RUNS>;
    for (var index = 0u; index < RUNS; index++) {
        runs[2u * index] = lhs_run(tile, step, index * THREADS + thread);
        runs[2u * index + 1u] = rhs_run(tile, step, index * THREADS + thread);
    }
    return runs;
}

// The thread's share of each matrix of sums, summed over the chunks so far. Metal cannot add two cooperative matrices.
const SHARE = EDGE * EDGE / 32u;
var<private> totals: array<f32, 8u * SHARE>;

// Stores the subgroup's matrix of sums with this number, which it has just written to `staging`. A later chunk stores
// it again.
fn put_matrix(tile: Tile, row: u32, column: u32, number: u32, thread: u32) {
    workgroupBarrier();
    for (var part = 0u; part < SHARE; part++) {
        let index = part * 32u + thread % 32u;
        var sum = staging[thread / 32u * EDGE * EDGE + index];
        if IN_CHUNKS {
            sum += totals[number * SHARE + part];
            totals[number * SHARE + part] = sum;
        }
        put(tile, row + index / EDGE, column + index % EDGE, sum);
    }
    workgroupBarrier();
}

fn multiply(tile: Tile, thread: u32) {
    let row = thread / 64u * 2u * EDGE;
    let column = thread / 32u % 2u * 4u * EDGE;
    var next = runs_of(tile, 0u, thread);
    for (var start = 0u; start < args.depth; start += CHUNK) {
        let end = min(start + CHUNK, args.depth);
        // The sums start from zeros in memory, since Metal does not say what a matrix holds by default.
        staging[thread] = 0.0;
        workgroupBarrier();
        $declare
        for (var first = start; first < end; first += TILE_K) {
            for (var index = 0u; index < RUNS; index++) {
                stage_run(0u, index * THREADS + thread, LHS_K_MAJOR, next[2u * index]);
                stage_run(1u, index * THREADS + thread, RHS_K_MAJOR, next[2u * index + 1u]);
            }
            workgroupBarrier();
            // With no branch around them, these loads can overlap the matrix products. The last K tile is loaded twice.
            next = runs_of(tile, select(first, first + TILE_K, first + TILE_K < args.depth), thread);
            for (var step = 0u; step < TILE_K / CELL; step += EDGE / CELL) {
                let left = row * PITCH + step;
                let right = (TILE + column) * PITCH + step;
                let left0 = coopLoadT<Left>(&shared_tiles[left], PITCH);
                let left1 = coopLoadT<Left>(&shared_tiles[left + EDGE * PITCH], PITCH);
                let right0 = coopLoad<Right>(&shared_tiles[right], PITCH);
                let right1 = coopLoad<Right>(&shared_tiles[right + EDGE * PITCH], PITCH);
                let right2 = coopLoad<Right>(&shared_tiles[right + 2u * EDGE * PITCH], PITCH);
                let right3 = coopLoad<Right>(&shared_tiles[right + 3u * EDGE * PITCH], PITCH);
                $multiply
            }
            workgroupBarrier();
        }
        $store
    }
}
