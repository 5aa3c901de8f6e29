// Where the element at a line and a step lies, and 1 unless it is in the padding or past the matrix. Sums wrap, so a
// negative index is a large one.
fn $name_locate(group: u32, at: vec2<u32>) -> vec2<u32> {
    var line = at.x;
    var step = at.y;
    var place = $origin;
    $digits
    let is_inside = at.x < args.$lines && at.y < args.depth && all(place.yzw < vec3($extents));
    return vec2(place.x + group * $group_stride, u32(is_inside));
}

// A run that starts at a line and a step. Unless it is aligned, each element is found on its own.
fn $name_eight(group: u32, start: vec2<u32>) -> Eight {
    if $aligned {
        let place = $name_locate(group, start);
        return load8_$name(place.x, 8u * place.y);
    }
    var eight = Eight();
    for (var index = 0u; index < 8u; index++) {
        let place = $name_locate(group, start + select(vec2(index, 0u), vec2(0u, index), $k_major));
        eight[index / 4u][index % 4u] = load8_$name(place.x, place.y)[0].x;
    }
    return eight;
}
