//! Sums of many equal terms, whose rounding errors all point one way, stay within 2e-5.

use ferrofuse::{Array, DType};

use crate::support::{assert_close, evaluated, floats};

const TERM: f32 = 0.1;

fn filled(shape: &[usize]) -> Array {
    evaluated(Array::full(shape, TERM) * Array::ones(shape, DType::F32))
}

#[track_caller]
fn assert_sums_of_squares(got: &Array, terms: usize) {
    let want = (f64::from(TERM).powi(2) * terms as f64) as f32;
    assert_close(&floats(got), &vec![want; got.size()], 2e-5);
}

#[test]
fn a_dot_product() {
    for length in [300_000, 30_000_001] {
        let x = filled(&[length]);
        assert_sums_of_squares(&x.matmul(&x), length);
        assert_sums_of_squares(&(&x * &x).sum(..), length);
    }
}

#[test]
fn products_of_few_and_many_rows_in_each_layout() {
    for (rows, columns, depth) in [(3, 5, 1_000_003), (9, 7, 1_000_003), (50, 20, 20_000)] {
        let lefts = [filled(&[rows, depth]), filled(&[depth, rows]).t()];
        for right in [filled(&[depth, columns]), filled(&[columns, depth]).t()] {
            lefts.iter().for_each(|left| assert_sums_of_squares(&left.matmul(&right), depth));
        }
    }
}

#[test]
fn products_in_a_batch_and_with_chosen_matrices() {
    let depth = 1_000_003;
    let (x, matrices) = (filled(&[2, 1, depth]), filled(&[2, 2, depth]).swapaxes(1, 2));
    assert_sums_of_squares(&x.matmul(&matrices), depth);
    assert_sums_of_squares(&x.gather_matmul(&matrices, &Array::from([1, 0])), depth);
}

/// Each sum differs, so that one whose parts are mixed up with another's shows. Small integers add exactly.
#[test]
fn the_parts_of_long_sums_stay_apart() {
    for (rows, columns, depth) in [(5, 7, 100_001), (50, 9, 100_001), (70, 66, 2100)] {
        let counting = |count: usize| (Array::arange(count) % 11 + 1).astype(DType::F32).expand_dims(1);
        let [left, right] = [rows, columns].map(|count| evaluated(counting(count) * Array::ones(&[depth], DType::F32)));
        let sum = |at: usize| ((at / columns % 11 + 1) * (at % columns % 11 + 1) * depth) as f32;
        assert_eq!(floats(&left.matmul(&right.t())), (0..rows * columns).map(sum).collect::<Vec<_>>());
    }
}
