// What the tiled matmul kernels share. A workgroup computes TILE by TILE outputs, TILE_K steps of the depth (K) at a
// time.
//
// With IN_CHUNKS, the sums start from zero again after each CHUNK steps, and are added to those of the earlier chunks.
//
// A *line* is a row of the left operand or a column of the right one. An operand is *K-major* if its lines are
// contiguous; otherwise neighbouring lines are.

// The line and the step at which run number `index` of a K tile starts. A run is eight contiguous elements.
fn run_start(index: u32, is_k_major: bool) -> vec2<u32> {
    let k_major = vec2(index / (TILE_K / 8u), index % (TILE_K / 8u) * 8u);
    return select(vec2(index % (TILE / 8u) * 8u, index / (TILE / 8u)), k_major, is_k_major);
}
