//! Made-up weights, which are enough to measure speed.

use ferrofuse::{Array, DType, Format, Quantized, random, s};
use ferrofuse_nn::Weight;

/// A weight with the shape, the type and the affine format of `blank`. No dense one is made on the way to a packed one.
pub(crate) fn weight_like(blank: &Weight, seed: u64) -> Weight {
    let Some(Format::Affine { bits, group }) = blank.quantized().map(Quantized::format) else {
        return array_like(&blank.dense(), seed).into();
    };
    let shape = blank.shape();
    let (rows, depth) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
    let (count, words) = (rows.iter().product::<usize>(), depth / 32 * bits);
    let factors = random::bits(&random::key(seed), &[1, count + words]) | 1;
    let product = factors.slice(s![.., ..count]).t() * factors.slice(s![.., count..]);
    let codes = (&product ^ (&product >> 16)).reshape([rows, &[words]].concat());

    let span = (12.0 / depth as f32).sqrt();
    let each = |value: f32| Array::full([rows, &[depth / group]].concat(), value).astype(blank.dtype());
    Quantized::from_affine(codes, each(span / ((1 << bits) - 1) as f32), each(-span / 2.0), bits, group).into()
}

/// Uniform weights that keep activations near unit size. Vectors, which are norms and biases, stay as they are.
pub(crate) fn array_like(blank: &Array, seed: u64) -> Array {
    if blank.ndim() < 2 {
        return blank.clone();
    }
    // The fraction of a product of two random numbers costs far less than a random number for each element.
    let (rows, columns) = (blank.size() / blank.dim(-1), blank.dim(-1));
    let factors = random::uniform(&random::key(seed), &[1, rows + columns], DType::F32) * 60.0 + 4.0;
    let product = factors.slice(s![.., ..rows]).t() * factors.slice(s![.., rows..]);
    let centred = &product - product.astype(DType::I32) - 0.5;
    (centred * (12.0 / columns as f32).sqrt()).astype(blank.dtype()).reshape(blank.shape())
}
