//! Checks an op, and its gradient, against a definition that is written as loops over `f64`.

use ferrofuse::{Array, DType, Device, grad};

use crate::support::{floats, noise};

/// Those of `f64`, `f32`, `f16` and `bf16` that the device has, each with its tolerance.
pub fn float_types(tolerances: [f64; 4]) -> impl Iterator<Item = (DType, f64)> {
    let all = [DType::F64, DType::F32, DType::F16, DType::BF16].into_iter().zip(tolerances);
    all.filter(|&(dtype, _)| Device::current().supports(dtype))
}

#[track_caller]
fn doubles(array: &Array) -> Vec<f64> {
    if array.dtype() == DType::F64 {
        array.to_vec().unwrap()
    } else {
        floats(array).into_iter().map(f64::from).collect()
    }
}

/// The elements of each array.
pub fn doubles_of(arrays: &[Array]) -> Vec<Vec<f64>> {
    arrays.iter().map(doubles).collect()
}

/// Asserts that no element is off by more than `tolerance` times the largest expected one, or times 1 if that is more.
#[track_caller]
pub fn assert_near(got: &Array, want: &[f64], tolerance: f64) {
    let (values, scale) = (doubles(got), want.iter().fold(1.0, |most: f64, value| most.max(value.abs())));
    assert_eq!(values.len(), want.len());
    for (index, (value, want)) in values.iter().zip(want).enumerate() {
        assert!((value - want).abs() <= tolerance * scale, "element {index} of {got:?} is {value}, not {want}");
    }
}

/// Compares the gradient of a weighted sum of the results of `op` with central differences of `definition`, which gives
/// all of their elements in one list. Each input is moved along a random direction.
#[track_caller]
pub fn check_gradients(
    inputs: &[Array],
    op: impl Fn(&[Array]) -> Vec<Array>,
    definition: impl Fn(&[Vec<f64>]) -> Vec<f64>,
    tolerance: f64,
) {
    const STEP: f64 = 1e-5;
    let (values, results) = (doubles_of(inputs), op(inputs));
    // These are exact in every float type.
    let weights = |count: usize| noise(count, 77).into_iter().map(|weight| (weight * 16.0).round() / 16.0);
    let weigh = |x: &Array| (x * Array::from_slice(&Vec::from_iter(weights(x.size())), x.shape())).sum(..);
    let gradients = grad(|x: &Vec<Array>| op(x).iter().map(weigh).reduce(|a, b| a + b).unwrap())(&inputs.to_vec());
    let all_weights: Vec<f32> = results.iter().flat_map(|x| weights(x.size())).collect();
    let dot = |a: &[f64], b: &[f32]| a.iter().zip(b).map(|(a, &b)| a * f64::from(b)).sum::<f64>();

    ferrofuse::eval(&gradients).unwrap();
    for (input, gradient) in doubles_of(&gradients).iter().enumerate() {
        assert_eq!(
            (gradients[input].shape(), gradients[input].dtype()),
            (inputs[input].shape(), inputs[input].dtype())
        );
        let direction = noise(gradient.len(), 90 + input as u64);
        let loss = |step: f64| {
            let mut moved = values.clone();
            moved[input].iter_mut().zip(&direction).for_each(|(value, &d)| *value += step * f64::from(d));
            dot(&definition(&moved), &all_weights)
        };
        let (got, want) = (dot(gradient, &direction), (loss(STEP) - loss(-STEP)) / (2.0 * STEP));
        let norm = gradient.iter().map(|g| g * g).sum::<f64>().sqrt().max(1e-2);
        assert!((got - want).abs() <= tolerance * norm, "input {input}, {:?}: {got} is not {want}", inputs[input]);
    }
}

/// The gradient of the squared norm of the gradient of the squared norm of `op`.
pub fn second_derivative(op: impl Fn(&Array) -> Array, x: &Array) -> Array {
    grad(|x: &Array| grad(|x: &Array| op(x).square().sum(..))(x).square().sum(..))(x)
}
