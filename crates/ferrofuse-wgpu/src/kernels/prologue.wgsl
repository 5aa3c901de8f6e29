// The input of a matrix-vector product, which each workgroup computes for itself.
//
// Four spare words follow every PAD_EVERY elements, so that threads which read a run each have no bank conflicts, and
// can read it in aligned vectors.
var<workgroup> computed: array<f32, COMPUTED + COMPUTED / PAD_EVERY * 4u>;
// Only the first workgroup stores what the prologue leaves in memory.
var<private> is_first_group: bool;

fn padded(at: u32) -> u32 { return at + at / PAD_EVERY * 4u; }

fn store_local(at: u32, value: f32) { computed[padded(at)] = value; }

fn load_computed(first: u32, offset: u32, valid: u32) -> f32 {
    let is_valid = offset < valid;
    let aligned = padded(select(0u, first, valid > 0u)) + offset;
    let unaligned = padded(select(0u, first + offset, is_valid));
    return select(0.0, computed[select(unaligned, aligned, DEPTH % 8u == 0u)], is_valid);
}

fn input_start(row: u32) -> u32 { return row * DEPTH; }

fn input(first: u32, valid: u32) -> Eight {
    return Eight(
        load_computed(first, 0u, valid), load_computed(first, 1u, valid),
        load_computed(first, 2u, valid), load_computed(first, 3u, valid),
        load_computed(first, 4u, valid), load_computed(first, 5u, valid),
        load_computed(first, 6u, valid), load_computed(first, 7u, valid),
    );
}

fn prologue(group: u32, thread: u32) {
    is_first_group = group == 0u;
    for (var round = 0u; round < PROLOGUE_ROUNDS; round++) {
        run_rows(round, thread);
    }
    workgroupBarrier();
}
