//! Ops whose shape depends on values, against loops on the host.

use ferrofuse::{Array, DType, ErrorKind, compile, grad, vmap};

use crate::support::{floats, noise, noisy};

fn integers(array: &Array) -> Vec<i32> {
    array.to_vec().unwrap()
}

#[test]
fn a_mask_finds_and_selects_its_elements_in_order() {
    let (x, values) = (noisy(&[3, 7, 50], 1), noise(1050, 1));
    let (mask, found) = (x.greater(0.3), (0..1050).filter(|&at| values[at as usize] > 0.3));
    let selected: Vec<f32> = found.clone().map(|at| values[at as usize]).collect();
    assert_eq!(integers(&mask.argwhere()), found.flat_map(|at| [at / 350, at / 50 % 7, at % 50]).collect::<Vec<_>>());
    assert_eq!(floats(&x.masked_select(&mask)), selected);
    assert_eq!(floats(&x.gather(.., &mask.nonzero().iter().collect::<Vec<_>>())), selected);
    let rows = x.masked_select(&Array::from([false, true, true]));
    assert_eq!((rows.shape(), &floats(&rows)[..]), (&[2, 7, 50][..], &values[350..]));
    let gradient = grad(|x: &Array| x.masked_select(&x.greater(0.3)).sum(..))(&x);
    assert_eq!(floats(&gradient), floats(&mask));
}

#[test]
fn unique_values_come_with_their_indices_and_counts() {
    let x = Array::from([[2.0, f32::NAN, -0.0], [0.0, 2.0, f32::NAN], [-1.0, 2.0, 7.0]]);
    let (values, first, inverse, counts) = x.unique_all();
    assert_eq!(format!("{:?}", floats(&values)), "[-1.0, -0.0, 2.0, 7.0, NaN]");
    assert_eq!((integers(&first), integers(&counts)), (vec![6, 2, 0, 8, 1], vec![1, 2, 3, 1, 2]));
    assert_eq!((inverse.shape(), integers(&inverse)), (x.shape(), vec![2, 4, 1, 1, 2, 4, 0, 2, 3]));
}

#[test]
fn nothing_found_is_empty_and_an_unknown_value_is_an_error() {
    let (zeros, empty) = (Array::zeros(&[2, 3], DType::I32), Array::zeros(&[0, 3], DType::I32));
    assert_eq!([zeros.argwhere().shape(), empty.argwhere().shape()], [[0, 2]; 2]);
    assert_eq!((Array::scalar(5).argwhere().shape(), empty.unique().shape()), (&[1, 0][..], &[0][..]));
    assert_eq!(zeros.masked_select(&Array::from([true; 3])).check().unwrap_err().kind(), ErrorKind::Shape);
    for result in [compile(Array::unique).call(&zeros), vmap(|x: &Array| x.nonzero().remove(0))(&zeros)] {
        assert_eq!(result.check().unwrap_err().kind(), ErrorKind::Transform);
    }
}
