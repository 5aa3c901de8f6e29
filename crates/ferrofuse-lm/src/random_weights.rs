//! Random weights, which are enough to measure speed.

use ferrofuse::{Array, DType, Format, Quantized, random, s};
use ferrofuse_nn::Weight;

/// About the root mean square of random 4-bit floats, and of random 8-bit ones that are below 256.
const FP4_RMS: f32 = 3.0;
const FP8_RMS: f32 = 64.0;

/// A weight with the shape, the type and the format of `like`. A quantised one is generated directly, without a dense
/// one.
pub(crate) fn weight_like(like: &Weight, seed: u64) -> Weight {
    let Some(format) = like.quantized().map(Quantized::format) else {
        return array_like(&like.dense(), seed).into();
    };
    let random_words = |shape: &[usize]| {
        let (count, words) = (shape[..shape.len() - 1].iter().product::<usize>(), shape[shape.len() - 1]);
        let factors = random::bits(&random::key(seed), &[1, count + words]) | 1;
        let product = factors.slice(s![.., ..count]).t() * factors.slice(s![.., count..]);
        (&product ^ (&product >> 16)).reshape(shape)
    };
    packed(format, &like.shape(), like.dtype(), &random_words).into()
}

/// A weight of zero codes, in a format that a folder's config can name.
pub(crate) fn packed_zeros(format: Format, shape: &[usize], dtype: DType) -> Quantized {
    packed(format, shape, dtype, &|shape| Array::zeros(shape, DType::U32))
}

/// A weight with these `u32` words, and with scales that keep activations near unit variance if the words are random.
fn packed(format: Format, shape: &[usize], dtype: DType, words: &dyn Fn(&[usize]) -> Array) -> Quantized {
    let (rows, columns) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
    let blocks = columns / format.block_values();
    let rms = (columns as f32).sqrt().recip();
    let words = words(&[rows, &[blocks * format.block_words()]].concat());
    let filled = |count: usize, value: f32, dtype: DType| Array::full([rows, &[count]].concat(), value).astype(dtype);
    let exponents = |scale: f32| filled(blocks, 127.0 + scale.log2().round(), DType::U8);
    // Without the lowest bit of its exponent, no 8-bit float is NaN.
    let finite = (&words & 0xf7f7_f7f7u32).astype(format.word());
    let packed = match format {
        Format::Affine { bits, group } => {
            let span = 12f32.sqrt() * rms;
            let [scales, biases] =
                [span / ((1 << bits) - 1) as f32, -span / 2.0].map(|term| filled(blocks, term, dtype));
            Quantized::from_affine(words, scales, biases, bits, group)
        }
        Format::Mxfp4Planar => Quantized::from_scaled(words, exponents(rms / FP4_RMS), format),
        Format::Mxfp8 => Quantized::from_scaled(finite, exponents(rms / FP8_RMS), format),
        Format::NVFP4 => Quantized::from_scaled(finite, filled(1, rms / FP4_RMS / FP8_RMS, DType::F32), format),
        _ => Quantized::from_scaled(finite, filled(blocks, rms / FP8_RMS, DType::F32), format),
    };
    packed.astype(dtype)
}

/// Uniform weights that keep activations near unit variance. Vectors, which are norms and biases, stay as they are.
pub(crate) fn array_like(like: &Array, seed: u64) -> Array {
    if like.ndim() < 2 {
        return like.clone();
    }
    // The fraction of a product of two random numbers costs far less than a random number for each element.
    let (rows, columns) = (like.size() / like.dim(-1), like.dim(-1));
    let factors = random::uniform(&random::key(seed), &[1, rows + columns], DType::F32) * 60.0 + 4.0;
    let product = factors.slice(s![.., ..rows]).t() * factors.slice(s![.., rows..]);
    let centred = &product - product.astype(DType::I32) - 0.5;
    (centred * (12.0 / columns as f32).sqrt()).astype(like.dtype()).reshape(like.shape())
}
