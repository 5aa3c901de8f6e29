//! Each layer on values that can be worked out by hand.

use ferrofuse::{Array, DType, s};
use ferrofuse_nn::{Embedding, Linear, RmsNorm};

fn array(values: &[f32], shape: &[usize]) -> Array {
    Array::from_slice(values, shape)
}

fn values(array: Array) -> Vec<f32> {
    array.to_vec().unwrap()
}

#[test]
fn linear_multiplies_by_the_transposed_weight() {
    let linear = Linear::new(array(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2]), Some(array(&[0.5, 0.0, -1.0], &[3])));
    assert_eq!(values(linear.forward(&array(&[1.0, 10.0], &[1, 2]))), [21.5, 43.0, 64.0]);
    assert!(linear.forward(&array(&[1.0], &[1, 1])).check().is_err());
}

#[test]
fn each_row_chooses_a_layer_of_a_stack() {
    let stack = Linear::new(array(&[1.0, 2.0, 3.0, 4.0], &[2, 1, 2]), None);
    let (x, choices) = (array(&[1.0, 10.0], &[1, 2]), Array::from_slice(&[1, 0, 1], &[3]));
    assert_eq!(values(stack.forward_routed(&x, &choices)), [43.0, 21.0, 43.0]);
}

#[test]
fn an_embedding_looks_up_and_scores() {
    let embedding = Embedding::new(array(&[1.0, 2.0, 3.0, 4.0], &[2, 2]));
    assert_eq!(values(embedding.forward(&Array::from_slice(&[1, 0], &[1, 2]))), [3.0, 4.0, 1.0, 2.0]);
    assert_eq!(values(embedding.as_linear(&array(&[1.0, 10.0], &[1, 2]))), [21.0, 43.0]);
}

#[test]
fn both_norms_start_with_a_scale_of_one() {
    for norm in [RmsNorm::new(2, 0.0, DType::F32), RmsNorm::zero_centered(2, 0.0, DType::F32)] {
        let normed = values(norm.forward(&array(&[1.0, -7.0], &[2])));
        assert!((normed[0] - 0.2).abs() < 1e-6 && (normed[1] + 1.4).abs() < 1e-6, "{normed:?}");
    }
}

#[test]
fn an_unknown_id_gives_nan_and_never_another_row() {
    let table = Array::arange(300).astype(DType::F32).expand_dims(1).broadcast_to(&[300, 64]);
    let first_column = |embedding: &Embedding, ids: Array| values(embedding.forward(&ids).slice(s![.., 0]));
    for embedding in [Embedding::new(table.clone()), Embedding::new(table.quantize(4, 64))] {
        let unknown = [
            Array::from([300, 312, -1, i32::MAX, i32::MIN]),
            Array::from([300, u32::MAX]),
            Array::from([-1i8]),
            Array::from([(1i64 << 32) + 1]),
        ];
        assert!(unknown.into_iter().flat_map(|ids| first_column(&embedding, ids)).all(f32::is_nan));
        assert_eq!(first_column(&embedding, Array::from([0u8, 255])), [0.0, 255.0]);
        let mixed = first_column(&embedding, Array::from([299, 300]));
        assert!(mixed[0] == 299.0 && mixed[1].is_nan());
    }
}
