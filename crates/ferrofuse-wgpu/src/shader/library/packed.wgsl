// What the bits of packed weights stand for.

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
