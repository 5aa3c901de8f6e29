// Eight aligned half floats, in one load.
fn load8_$name(at: u32, valid: u32) -> Eight {
    return unpack_$dtype(select(vec4(0u), fetch_$name(select(0u, at / 8u, valid > 0u)), valid > 0u));
}
