// Decodes a packed matrix eight numbers at a time. Such a run lies within one group of one block.

// At least `count` bits, from the one that lies `bit` bits after the element `start`.
fn bits_$name(start: u32, bit: u32, count: u32, may_cross: bool) -> u32 {
    let first = start % $eachu * 8u + bit;
    let word = start / $eachu + first / 32u;
    let shift = first % 32u;
    let low = fetch_$view(word) >> shift;
    if !may_cross {
        return low;
    }
    return low | ((fetch_$view(word + (shift + count - 1u) / 32u) << 1u) << (31u - shift));
}

fn codes_$name(start: u32, block: u32, index: u32) -> vec4<f32> { return $codes; }

fn $name(column: u32, wanted: u32, valid: u32) -> Eight {
    let at = select(0u, wanted, valid > 0u);
    let start = $start;
    let block_number = at / $valuesu;
    let block = block_number * $bitsu;
    let index = at % $valuesu;
    let group = index / $groupu;
    let scale = select(0.0, $scale, valid > 0u);
    let bias = select(0.0, $bias, valid > 0u);
    return Eight(scale * codes_$name(start, block, index) + bias, scale * codes_$name(start, block, index + 4u) + bias);
}
