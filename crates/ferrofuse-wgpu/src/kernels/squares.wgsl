// What the matmul kernels share. A workgroup computes a square of SIDE outputs, SLAB steps of the depth at a time.
//
// With IN_CHUNKS, the sums start from zero again after each CHUNK steps, and are added to those of the earlier chunks.
//
// A *line* is a row of the left operand or a column of the right one. An operand is *deep* if its lines are
// contiguous; otherwise neighbouring lines are.

// The line and the step at which run number `index` of a slab starts. A run is eight contiguous elements.
fn run_start(index: u32, is_deep: bool) -> vec2<u32> {
    let deep = vec2(index / (SLAB / 8u), index % (SLAB / 8u) * 8u);
    return select(vec2(index % (SIDE / 8u) * 8u, index / (SIDE / 8u)), deep, is_deep);
}
