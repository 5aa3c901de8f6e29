// Eight aligned floats. Loading without a branch lets the compiler start several loads before it waits for one.
fn load8_$name(at: u32, valid: u32) -> Eight {
    let index = select(0u, at / 4u, valid > 0u);
    let low = select(vec4(0u), fetch_$name(index), valid > 0u);
    let high = select(vec4(0u), fetch_$name(index + u32(valid > 0u)), valid > 0u);
    return Eight(bitcast<vec4<f32>>(low), bitcast<vec4<f32>>(high));
}
