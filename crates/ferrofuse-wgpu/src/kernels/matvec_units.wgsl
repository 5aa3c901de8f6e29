// What the epilogues of a matrix-vector product share. A thread multiplies a line one *unit* at a time: a `Run` if any
// weight is packed, and else an `Eight`.

// How many elements of an `Eight` lie within the depth.
fn valid_in(unit: u32) -> u32 { return select(remaining(DEPTH, unit * 8u), 8u, DEPTH % (8u * TEAM) == 0u); }

// The inputs that a run multiplies, in the row that begins at `start`.
fn run_inputs(start: u32, unit: u32, gap: u32) -> array<Eight, 4> {
    let at = start + run_origin(unit, gap);
    return array(input(at, 8u), input(at + 8u, 8u), input(at + gap, 8u), input(at + gap + 8u, 8u));
}

// The sums from number `first` on.
fn rotated(sums: vec4<f32>, first: u32) -> vec4<f32> {
    let by_pairs = select(sums, sums.zwxy, (first & 2u) != 0u);
    return select(by_pairs, by_pairs.yzwx, (first & 1u) != 0u);
}
