// Eight aligned signed bytes, as floats.
fn load8_$name(at: u32, valid: u32) -> Eight {
    let words = select(vec4(0u), fetch_$name(select(0u, at / 16u, valid > 0u)), valid > 0u);
    let own = bitcast<vec2<i32>>(select(words.xy, words.zw, (at & 8u) != 0u));
    let shifts = vec4(24u, 16u, 8u, 0u);
    return Eight(vec4<f32>((vec4(own.x) << shifts) >> vec4(24u)), vec4<f32>((vec4(own.y) << shifts) >> vec4(24u)));
}
