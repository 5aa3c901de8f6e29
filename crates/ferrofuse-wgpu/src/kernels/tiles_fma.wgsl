// A tiled matrix product by multiply-adds. Each of 16 by 16 threads keeps SPAN by SPAN blocks of 4 by 4 sums.
//
// A K tile is stored in workgroup memory as blocks of 4 lines by 4 steps, whose four vectors run the way that the
// operand does. A transposition in registers costs nothing.
const BLOCKS = TILE / 4u;
const SPAN = TILE / 64u;
const TILE_VECTORS = TILE_K * BLOCKS;
var<workgroup> shared_tiles: array<vec4<f32>, 2u * TILE_VECTORS>;

fn stage_run(operand: u32, thread: u32, is_k_major: bool, run: Eight) {
    let start = run_start(thread, is_k_major);
    let at = operand * TILE_VECTORS + (start.y + select(0u, start.x % 4u, is_k_major)) * BLOCKS + start.x / 4u;
    shared_tiles[at] = run[0];
    shared_tiles[at + select(1u, 4u * BLOCKS, is_k_major)] = run[1];
}

// A block whose columns are steps.
fn block_of(operand: u32, block: u32, step: u32, is_k_major: bool) -> mat4x4<f32> {
    let at = operand * TILE_VECTORS + step * BLOCKS + block;
    let kept = mat4x4(
        shared_tiles[at], shared_tiles[at + BLOCKS], shared_tiles[at + 2u * BLOCKS], shared_tiles[at + 3u * BLOCKS]
    );
    if is_k_major {
        return transpose(kept);
    }
    return kept;
}

fn add_row(sums: vec4<f32>, row: vec4<f32>, right: mat4x4<f32>) -> vec4<f32> {
    let half = fma(right[1], vec4(row.y), fma(right[0], vec4(row.x), sums));
    return fma(right[3], vec4(row.w), fma(right[2], vec4(row.z), half));
}

fn add_block(sums: mat4x4<f32>, left: mat4x4<f32>, right: mat4x4<f32>) -> mat4x4<f32> {
    let rows = transpose(left);
    return mat4x4(
        add_row(sums[0], rows[0], right), add_row(sums[1], rows[1], right),
        add_row(sums[2], rows[2], right), add_row(sums[3], rows[3], right),
    );
}

fn put_row(tile: Tile, row: u32, column: u32, sums: vec4<f32>) {
    put(tile, row, column, sums.x);
    put(tile, row, column + 1u, sums.y);
    put(tile, row, column + 2u, sums.z);
    put(tile, row, column + 3u, sums.w);
}

fn multiply(tile: Tile, thread: u32) {
    var sums = array<mat4x4<f32>, SPAN * SPAN>();
    var totals_so_far = array<mat4x4<f32>, SPAN * SPAN>();
    var next = array(lhs_run(tile, 0u, thread), rhs_run(tile, 0u, thread));
    for (var first = 0u; first < args.depth; first += TILE_K) {
        stage_run(0u, thread, LHS_K_MAJOR, next[0]);
        stage_run(1u, thread, RHS_K_MAJOR, next[1]);
        workgroupBarrier();
        // The next K tile is prefetched into registers while this one is multiplied.
        if first + TILE_K < args.depth {
            next = array(lhs_run(tile, first + TILE_K, thread), rhs_run(tile, first + TILE_K, thread));
        }
        for (var step = 0u; step < TILE_K; step += 4u) {
            for (var index = 0u; index < SPAN * SPAN; index++) {
                let left = block_of(0u, thread / 16u + index / SPAN * 16u, step, LHS_K_MAJOR);
                let right = block_of(1u, thread % 16u + index % SPAN * 16u, step, RHS_K_MAJOR);
                sums[index] = add_block(sums[index], left, right);
            }
        }
        if IN_CHUNKS && (first + TILE_K) % CHUNK == 0u {
            for (var index = 0u; index < SPAN * SPAN; index++) {
                totals_so_far[index] += sums[index];
                sums[index] = mat4x4<f32>();
            }
        }
        workgroupBarrier();
    }
    for (var index = 0u; index < SPAN * SPAN; index++) {
        if IN_CHUNKS {
            sums[index] += totals_so_far[index];
        }
        let row = thread / 16u * 4u + index / SPAN * 64u;
        let column = thread % 16u * 4u + index % SPAN * 64u;
        put_row(tile, row, column, sums[index][0]);
        put_row(tile, row + 1u, column, sums[index][1]);
        put_row(tile, row + 2u, column, sums[index][2]);
        put_row(tile, row + 3u, column, sums[index][3]);
    }
}
