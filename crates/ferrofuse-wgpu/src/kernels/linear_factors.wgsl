// For each line, the power of two that brings its largest magnitude between 2^14 and 2^15, near the top of an f16.
fn run(group: u32, thread: u32) {
    let wanted = (group * THREADS + thread) / TEAM;
    let line = min(wanted, args.lines - 1u);
    var largest = 0u;
    for (var unit = thread % TEAM; unit < args.units; unit += TEAM) {
        let bits = bitcast<vec4<u32>>(bounds(line, unit)) & vec4(0x7fffffffu);
        largest = max(largest, max(max(bits.x, bits.y), max(bits.z, bits.w)));
    }
    let exponent = team_max(thread, largest) >> 23u;
    if thread % TEAM == 0u && wanted < args.lines {
        store_found(found_at(line), bitcast<f32>(min(2u * 127u + 14u - exponent, 253u) << 23u));
    }
}

fn larger(numbers: Eight) -> vec4<f32> { return max(abs(numbers[0]), abs(numbers[1])); }

fn run_bounds(weights: Run, max_code: f32) -> vec4<f32> {
    return (abs(weights.scales) * max_code + abs(weights.biases)).xyxy;
}
