// A tiled matrix product by cooperative matrices. Each of 4 by 2 subgroups keeps 2 by 4 matrices of sums.
//
// A slab lies in workgroup memory with each line contiguous, in cells of CELL elements.
alias Left = coop_mat$shape<$element, A>;
alias Right = coop_mat$shape<$element, B>;
alias Sums = coop_mat$shape<f32, C>;

const EDGE = SIDE / 8u;
const RUNS = SIDE * SLAB / 8u / THREADS;
// Lines start 16 bytes further apart than they need to, which spreads them over the banks.
const PITCH = (SLAB + EDGE / 2u) / CELL;
var<workgroup> slabs: array<$cell, 2u * SIDE * PITCH>;
var<workgroup> patches: array<f32, 8u * EDGE * EDGE>;

fn keep_run(slab: u32, index: u32, is_deep: bool, run: Eight) {
    let start = run_start(index, is_deep);
    let at = (slab * SIDE + start.x) * PITCH + start.y / CELL;
    for (var offset = 0u; offset < 8u / CELL; offset++) {
        slabs[at + offset * select(PITCH, 1u, is_deep)] = $cell($part);
    }
}

fn runs_of(square: Square, step: u32, thread: u32) -> array<Eight, 2u * RUNS> {
    var runs: array<Eight, 2u * RUNS>;
    for (var index = 0u; index < RUNS; index++) {
        runs[2u * index] = lhs_run(square, step, index * THREADS + thread);
        runs[2u * index + 1u] = rhs_run(square, step, index * THREADS + thread);
    }
    return runs;
}

// The thread's share of each patch, summed over the chunks so far. Metal cannot add two cooperative matrices.
const SHARE = EDGE * EDGE / 32u;
var<private> totals: array<f32, 8u * SHARE>;

// Stores the subgroup's patch of sums with this number, which it has just written. A later chunk stores it again.
fn put_patch(square: Square, row: u32, column: u32, number: u32, thread: u32) {
    workgroupBarrier();
    for (var part = 0u; part < SHARE; part++) {
        let index = part * 32u + thread % 32u;
        var sum = patches[thread / 32u * EDGE * EDGE + index];
        if IN_CHUNKS {
            sum += totals[number * SHARE + part];
            totals[number * SHARE + part] = sum;
        }
        put(square, row + index / EDGE, column + index % EDGE, sum);
    }
    workgroupBarrier();
}

fn multiply(square: Square, thread: u32) {
    let row = thread / 64u * 2u * EDGE;
    let column = thread / 32u % 2u * 4u * EDGE;
    var next = runs_of(square, 0u, thread);
    for (var start = 0u; start < args.depth; start += CHUNK) {
        let end = min(start + CHUNK, args.depth);
        // The sums start from zeros in memory, since Metal does not say what a matrix holds by default.
        patches[thread] = 0.0;
        workgroupBarrier();
        $declare
        for (var first = start; first < end; first += SLAB) {
            for (var index = 0u; index < RUNS; index++) {
                keep_run(0u, index * THREADS + thread, LHS_DEEP, next[2u * index]);
                keep_run(1u, index * THREADS + thread, RHS_DEEP, next[2u * index + 1u]);
            }
            workgroupBarrier();
            // With no branch around them, these loads can travel while matrices multiply. The last slab comes twice.
            next = runs_of(square, select(first, first + SLAB, first + SLAB < args.depth), thread);
            for (var step = 0u; step < SLAB / CELL; step += EDGE / CELL) {
                let left = row * PITCH + step;
                let right = (SIDE + column) * PITCH + step;
                let left0 = coopLoadT<Left>(&slabs[left], PITCH);
                let left1 = coopLoadT<Left>(&slabs[left + EDGE * PITCH], PITCH);
                let right0 = coopLoad<Right>(&slabs[right], PITCH);
                let right1 = coopLoad<Right>(&slabs[right + EDGE * PITCH], PITCH);
                let right2 = coopLoad<Right>(&slabs[right + 2u * EDGE * PITCH], PITCH);
                let right3 = coopLoad<Right>(&slabs[right + 3u * EDGE * PITCH], PITCH);
                $multiply
            }
            workgroupBarrier();
        }
        $store
    }
}
