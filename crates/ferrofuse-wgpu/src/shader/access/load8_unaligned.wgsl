// Up to eight floats from any position, one by one.
fn load4_$name(at: u32, valid: u32) -> vec4<f32> {
    let wanted = vec4(0u, 1u, 2u, 3u) < vec4(valid);
    let each = select(vec4(0u), at + vec4(0u, 1u, 2u, 3u), wanted);
    let loaded = vec4(load_$name(each.x), load_$name(each.y), load_$name(each.z), load_$name(each.w));
    return select(vec4(0.0), vec4<f32>(loaded), wanted);
}
fn load8_$name(at: u32, valid: u32) -> Eight {
    return Eight(load4_$name(at, valid), load4_$name(at + 4u, remaining(valid, 4u)));
}
