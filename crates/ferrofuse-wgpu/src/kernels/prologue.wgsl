// The input of a matrix-vector product, which each workgroup computes for itself.
//
// Element `i` lies in bank `i % 8` at place `i / 8`, so that threads which read eight elements each do not collide.
const PITCH = (ROWS * DEPTH + 7u) / 8u;
var<workgroup> computed: array<f32, 8u * PITCH>;

fn store_local(at: u32, value: f32) { computed[at % 8u * PITCH + at / 8u] = value; }

fn load_computed(first: u32, offset: u32, valid: u32) -> f32 {
    let is_valid = offset < valid;
    let at = select(0u, first, is_valid);
    let aligned = offset * PITCH + at / 8u;
    let unaligned = select(0u, (at + offset) % 8u * PITCH + (at + offset) / 8u, is_valid);
    return select(0.0, computed[select(unaligned, aligned, DEPTH % 8u == 0u)], is_valid);
}

fn input(row: u32, at: u32, valid: u32) -> Eight {
    let first = row * DEPTH + at;
    return Eight(
        load_computed(first, 0u, valid), load_computed(first, 1u, valid),
        load_computed(first, 2u, valid), load_computed(first, 3u, valid),
        load_computed(first, 4u, valid), load_computed(first, 5u, valid),
        load_computed(first, 6u, valid), load_computed(first, 7u, valid),
    );
}

fn prologue(thread: u32) {
    for (var round = 0u; round < PROLOGUE_ROUNDS; round++) {
        run_rows(round, thread);
    }
    workgroupBarrier();
}
