// A tiled matrix product by multiply-adds. Each of 16 by 16 threads keeps SPAN by SPAN blocks of 4 by 4 sums.
//
// A slab lies in workgroup memory as blocks of 4 lines by 4 steps, whose four vectors run the way that the operand
// does. A transposition in registers costs nothing.
const BLOCKS = SIDE / 4u;
const SPAN = SIDE / 64u;
const SLAB_VECTORS = SLAB * BLOCKS;
var<workgroup> slabs: array<vec4<f32>, 2u * SLAB_VECTORS>;

fn keep_run(slab: u32, thread: u32, is_deep: bool, run: Eight) {
    let start = run_start(thread, is_deep);
    let at = slab * SLAB_VECTORS + (start.y + select(0u, start.x % 4u, is_deep)) * BLOCKS + start.x / 4u;
    slabs[at] = run[0];
    slabs[at + select(1u, 4u * BLOCKS, is_deep)] = run[1];
}

// A block whose columns are steps.
fn block_of(slab: u32, block: u32, step: u32, is_deep: bool) -> mat4x4<f32> {
    let at = slab * SLAB_VECTORS + step * BLOCKS + block;
    let kept = mat4x4(slabs[at], slabs[at + BLOCKS], slabs[at + 2u * BLOCKS], slabs[at + 3u * BLOCKS]);
    if is_deep {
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

fn put_row(square: Square, row: u32, column: u32, sums: vec4<f32>) {
    put(square, row, column, sums.x);
    put(square, row, column + 1u, sums.y);
    put(square, row, column + 2u, sums.z);
    put(square, row, column + 3u, sums.w);
}

fn multiply(square: Square, thread: u32) {
    var sums = array<mat4x4<f32>, SPAN * SPAN>();
    var earlier = array<mat4x4<f32>, SPAN * SPAN>();
    var next = array(lhs_run(square, 0u, thread), rhs_run(square, 0u, thread));
    for (var first = 0u; first < args.depth; first += SLAB) {
        keep_run(0u, thread, LHS_DEEP, next[0]);
        keep_run(1u, thread, RHS_DEEP, next[1]);
        workgroupBarrier();
        // The next slab travels while this one is multiplied.
        if first + SLAB < args.depth {
            next = array(lhs_run(square, first + SLAB, thread), rhs_run(square, first + SLAB, thread));
        }
        for (var step = 0u; step < SLAB; step += 4u) {
            for (var index = 0u; index < SPAN * SPAN; index++) {
                let left = block_of(0u, thread / 16u + index / SPAN * 16u, step, LHS_DEEP);
                let right = block_of(1u, thread % 16u + index % SPAN * 16u, step, RHS_DEEP);
                sums[index] = add_block(sums[index], left, right);
            }
        }
        if IN_CHUNKS && (first + SLAB) % CHUNK == 0u {
            for (var index = 0u; index < SPAN * SPAN; index++) {
                earlier[index] += sums[index];
                sums[index] = mat4x4<f32>();
            }
        }
        workgroupBarrier();
    }
    for (var index = 0u; index < SPAN * SPAN; index++) {
        if IN_CHUNKS {
            sums[index] += earlier[index];
        }
        let row = thread / 16u * 4u + index / SPAN * 64u;
        let column = thread % 16u * 4u + index % SPAN * 64u;
        put_row(square, row, column, sums[index][0]);
        put_row(square, row + 1u, column, sums[index][1]);
        put_row(square, row + 2u, column, sums[index][2]);
        put_row(square, row + 3u, column, sums[index][3]);
    }
}
