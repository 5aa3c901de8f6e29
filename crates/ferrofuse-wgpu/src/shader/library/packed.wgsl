// Dequantisation of packed weights.

// Four entries of a codebook of sixteen signed bytes.
fn look_up(codebook: vec4<u32>, codes: vec4<u32>) -> vec4<f32> {
    let is_odd = (codes & vec4(4u)) != vec4(0u);
    let low = select(codebook.xxxx, codebook.yyyy, is_odd);
    let words = select(low, select(codebook.zzzz, codebook.wwww, is_odd), codes >= vec4(8u));
    return vec4<f32>(bitcast<vec4<i32>>(words << (24u - codes % 4u * 8u)) >> vec4(24u));
}

fn signed_bytes(word: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

// Negates number `n` if bit `n` is set.
fn negate_by(numbers: vec4<f32>, signs: u32) -> vec4<f32> {
    return select(numbers, -numbers, (vec4(signs) & vec4(1u, 2u, 4u, 8u)) != vec4(0u));
}

// Seven bits, and above them the one that makes the count of set bits even.
fn with_even_parity(seven: u32) -> u32 { return seven | (countOneBits(seven) << 7u); }

fn from_e8m0(exponent: u32) -> f32 { return bitcast<f32>(max(exponent << 23u, 0x400000u)); }

// The exponent's bias goes from 7 to 127. Subnormal ones are converted as integers, which no device flushes to zero.
fn from_e4m3(bits: vec4<u32>) -> vec4<f32> {
    let magnitudes = bits & vec4(0x7fu);
    let normal = bitcast<vec4<f32>>((magnitudes << vec4(20u)) + vec4(120u << 23u));
    let numbers = select(normal, vec4<f32>(magnitudes) * 0x1p-9f, magnitudes < vec4(8u));
    return select(numbers, -numbers, bits != magnitudes);
}

// Four codes that lie `stride` bits apart, less their zero point. Each becomes part of the mantissa of a float in which
// its lowest bit stands for 1. That takes a bitwise operation and a subtraction, where a conversion is often slower.
// `args.zero` keeps the powers in registers: an instruction holds only one constant, and the mask is one.
fn four_codes(word: u32, stride: u32, width: u32, zero: f32) -> vec4<f32> {
    let places = vec4(0u, stride, 0u, stride);
    let powers = (vec4(150u + args.zero) - places) << vec4(23u);
    let codes = vec2(word, word >> (2u * stride)).xxyy & (vec4((1u << width) - 1u) << places);
    return bitcast<vec4<f32>>(codes | powers) - (bitcast<vec4<f32>>(powers) + zero);
}

// The 32 bits that start `shift` bits into a pair of words.
fn funnel_shift(low: u32, high: u32, shift: u32) -> u32 { return (low >> shift) | ((high << 1u) << (31u - shift)); }

// `words[index % 4]`. A computed index could move the vector out of the registers.
fn pick_word(words: vec4<u32>, index: u32) -> u32 {
    let pair = select(words.xy, words.zw, (index & 2u) != 0u);
    return select(pair.x, pair.y, (index & 1u) != 0u);
}

// 32 weights, as two halves of 16 codes with a scale and a bias for each half.
struct Run { codes: array<Eight, 4>, scales: vec2<f32>, biases: vec2<f32> }

// Where the first half of run number `unit` starts, if the second starts `gap` numbers later.
fn run_origin(unit: u32, gap: u32) -> u32 { return unit / (gap / 16u) * 2u * gap + unit % (gap / 16u) * 16u; }

fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn dot_sixteen(a: Eight, b: Eight, x: Eight, y: Eight) -> f32 {
    return add_dot(add_dot(add_dot(dot(a[0], x[0]), a[1], x[1]), b[0], y[0]), b[1], y[1]);
}

// The product of a run with its inputs, but for the biases.
fn dot_run(weights: Run, x: array<Eight, 4>) -> f32 {
    let low = dot_sixteen(weights.codes[0], weights.codes[1], x[0], x[1]);
    return dot(weights.scales, vec2(low, dot_sixteen(weights.codes[2], weights.codes[3], x[2], x[3])));
}

// What the biases of a run are multiplied by.
fn half_sums(x: array<Eight, 4>) -> vec2<f32> {
    let low = x[0] + x[1];
    let high = x[2] + x[3];
    return vec2(dot(low[0] + low[1], vec4(1.0)), dot(high[0] + high[1], vec4(1.0)));
}
