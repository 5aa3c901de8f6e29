//! The norms of `fast`, and their gradients, against their formulas in `f64`.

use ferrofuse::fast::{layer_norm, rms_norm};
use ferrofuse::{Array, DType};

use crate::oracle::{assert_near, check_gradients, doubles_of, float_types};
use crate::support::{floats, launches, noisy, on_own_stream};

const EPS: f32 = 0.015625;

/// The norm of `[x, weight, bias]`; only a `centered` one subtracts the mean and adds the bias.
fn by_formula(inputs: &[Vec<f64>], centered: bool) -> Vec<f64> {
    let (size, flag) = (inputs[1].len(), f64::from(u8::from(centered)));
    let normalize = |row: &[f64]| {
        let mean = flag * row.iter().sum::<f64>() / size as f64;
        let deviation = (row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / size as f64 + f64::from(EPS)).sqrt();
        Vec::from_iter((0..size).map(|at| (row[at] - mean) / deviation * inputs[1][at] + flag * inputs[2][at]))
    };
    inputs[0].chunks(size).flat_map(normalize).collect()
}

fn run(x: &[Array], centered: bool) -> Array {
    if centered { layer_norm(&x[0], &x[1], &x[2], EPS) } else { rms_norm(&x[0], &x[1], EPS) }
}

#[test]
fn values_and_gradients_equal_the_formulas() {
    for (dtype, tolerance) in float_types([1e-7, 1e-5, 2e-3, 1e-2]) {
        let inputs = [noisy(&[301, 3], 1).t() + 2, noisy(&[301], 2), noisy(&[301], 3)].map(|x| x.astype(dtype));
        for centered in [false, true] {
            assert_eq!(run(&inputs, centered).dtype(), dtype);
            assert_near(&run(&inputs, centered), &by_formula(&doubles_of(&inputs), centered), tolerance);
            check_gradients(&inputs, |x| vec![run(x, centered)], |x| by_formula(x, centered), tolerance);
        }
    }
}

#[test]
fn each_norm_is_one_kernel() {
    on_own_stream(|_| {
        let inputs = [noisy(&[40, 512], 1), noisy(&[512], 2), noisy(&[512], 3)];
        assert_eq!([false, true].map(|centered| launches(&run(&inputs, centered))), [1, 1]);
    });
}

#[test]
fn empty_and_bad_arguments() {
    assert_eq!(floats(&layer_norm(&Array::zeros(&[2, 0], DType::F16), None, None, EPS)), [0.0; 0]);
    let (x, message) = (noisy(&[2, 4], 1), |array: Array| array.check().unwrap_err().message().to_owned());
    assert!(message(layer_norm(&x, None, &noisy(&[2], 1), EPS)).contains("the bias must be [4]"));
    assert!(message(rms_norm(&x, None, f32::NAN)).contains("eps"));
    assert!(message(rms_norm(&Array::scalar(1.0f32), None, EPS)).contains("axis"));
}
